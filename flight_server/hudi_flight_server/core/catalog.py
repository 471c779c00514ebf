"""The catalog."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from threading import Condition

import pyarrow as pa

from hudi_flight.protocol.requests import TableSettings
from hudi_flight_engine import Runtime, Table
from hudi_flight_engine.write.request import ANONYMOUS_AUTHOR, Author


class ReadWriteLock:
    """Many may pass at once, or one alone. One who waits to be alone goes before newcomers."""

    def __init__(self) -> None:
        self._changed = Condition()
        self._passing = 0
        self._closed = False

    @contextmanager
    def shared(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._closed)
            self._passing += 1
        try:
            yield
        finally:
            with self._changed:
                self._passing -= 1
                self._changed.notify_all()

    @contextmanager
    def alone(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._closed)
            self._closed = True
            self._changed.wait_for(lambda: self._passing == 0)
        try:
            yield
        finally:
            with self._changed:
                self._closed = False
                self._changed.notify_all()


def new_table(
    folder: str | Path,
    schema: pa.Schema,
    settings: TableSettings,
    runtime: Runtime,
    storage_options: Mapping[str, str] | None = None,
    author: Author = ANONYMOUS_AUTHOR,
) -> Table:
    return Table.create(
        folder,
        schema,
        type=settings.type,
        key=settings.key,
        partition_by=settings.partition_by,
        ordering=settings.ordering,
        global_keys=settings.global_keys,
        table_version=settings.table_version,
        properties=settings.properties,
        storage_options=storage_options,
        runtime=runtime,
        author=author,
    )
