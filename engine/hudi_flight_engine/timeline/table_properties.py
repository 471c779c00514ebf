"""Loading and storing a table's properties.

When Spark SQL registers a table, Hudi 0.15 and 1.0 write `hoodie.properties` anew with only the
properties that describe its layout. The others, such as the scope of keys and the retention, are
therefore also kept in a copy, which supplies them if that happens.
"""

from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache

from hudi_flight_engine.config.properties_file import parse_properties, render_properties
from hudi_flight_engine.config.property_rules import job_settings
from hudi_flight_engine.config.table_config import CREATED_HERE, PROPERTIES_FILE, TableConfig
from hudi_flight_engine.errors import NotFoundError
from hudi_flight_engine.storage.base import Storage

SETTINGS_COPY = ".hoodie/.flight/settings.properties"

# Hudi deletes the file while it rewrites it, and keeps a copy meanwhile.
_PLACES = (PROPERTIES_FILE, f"{PROPERTIES_FILE}.backup", PROPERTIES_FILE)


class ConfigLoader:
    """Reads a table's properties, and the copy of its settings only when they have changed."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._last: tuple[bytes, TableConfig] | None = None

    @property
    def relies_on_copy(self) -> bool:
        """Whether the file had lost its settings when it was last read."""
        last = self._last
        return last is not None and last[1] != _parsed(last[0])

    def load(self) -> TableConfig:
        data, last = read_properties(self._storage), self._last
        if data is None:
            raise NotFoundError(f"no Hudi table there: {PROPERTIES_FILE} is missing")
        if last is None or last[0] != data:
            last = self._last = data, self._with_lost_settings(_parsed(data))
        return last[1]

    def _with_lost_settings(self, stored: TableConfig) -> TableConfig:
        # Registering a table also names its database.
        if CREATED_HERE in stored.properties or not stored.text("hoodie.database.name"):
            return stored
        return TableConfig({**_read_copy(self._storage), **stored.properties})


def load_config(storage: Storage) -> TableConfig:
    return ConfigLoader(storage).load()


def check_not_dropped(storage: Storage) -> None:
    """A drop takes the properties first, so what was found before this passes was whole."""
    if read_properties(storage) is None:
        raise NotFoundError("the table was dropped")


@lru_cache(maxsize=256)
def _parsed(data: bytes) -> TableConfig:
    """Each request reads the file, and it seldom changes."""
    config = TableConfig(parse_properties(data))
    config.check_readable()
    return config


def read_properties(storage: Storage) -> bytes | None:
    found = None
    for path in _PLACES:
        try:
            found = storage.read(path)
        except FileNotFoundError:
            continue
        if found:
            break
    return found


def store_config(storage: Storage, properties: Mapping[str, str]) -> TableConfig:
    store_settings_copy(storage, properties)
    storage.replace(PROPERTIES_FILE, render_properties(properties))
    return TableConfig(properties)


def store_settings_copy(storage: Storage, properties: Mapping[str, str]) -> None:
    if is_settings_copy_stale(storage, properties):
        storage.replace(SETTINGS_COPY, render_properties(job_settings(properties)))


def is_settings_copy_stale(storage: Storage, properties: Mapping[str, str]) -> bool:
    """A table that was neither made nor altered here needs none."""
    return CREATED_HERE in properties and _read_copy(storage) != job_settings(properties)


def _read_copy(storage: Storage) -> dict[str, str]:
    with suppress(FileNotFoundError):
        return parse_properties(storage.read(SETTINGS_COPY))
    return {}
