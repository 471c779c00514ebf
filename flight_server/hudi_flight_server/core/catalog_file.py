"""The catalog file, in which a warehouse keeps its views and the schemas that were created.

All lie in one file, so that a rename or a drop of several views is one atomic write, and a copy of
the file is a consistent backup. Tables are not in it: their folders say which exist.
"""

from __future__ import annotations

import json
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from hudi_flight_engine import Runtime
from hudi_flight_engine.errors import ConflictError, CorruptError, TooLargeError, UnsupportedError
from hudi_flight_engine.spi import Storage

CATALOG_FILE = ".catalog.json"
_FORMAT_VERSION = 1
_MAX_BYTES = 32 << 20
_REMEMBERED_CHANGES = 1000
_MAX_SWAPS = 100
_PAUSE_SECONDS = 0.02


@dataclass(frozen=True, kw_only=True)
class View:
    """A query that is stored under a name."""

    name: str
    sql: str
    """The query as it was written, but with the full name of each table and view."""
    columns: Sequence[str]
    query_columns: Sequence[str]
    """The query's own name for each column, by which it is found again when a table changes."""
    reads: Sequence[str] = ()
    """The tables and views that the query names."""
    comment: str | None = None
    column_comments: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> View:
        """Read a view from JSON. Raises `TypeError`, `ValueError` or `AttributeError` if bad."""
        view = cls(**fields)
        texts = [view.name, view.sql, view.comment or "", *view.column_comments.values()]
        "".join([*texts, *view.columns, *view.query_columns, *view.reads]).encode()  # all are text
        if not 0 < len(view.columns) == len(view.query_columns):
            raise ValueError("not a view")
        return view


@dataclass(frozen=True)
class CatalogContents:
    """What the catalog file holds."""

    views: dict[str, View] = field(default_factory=dict)
    schemas: set[str] = field(default_factory=set)
    """Those that were created. Any other schema exists for as long as it holds something."""
    changes: Sequence[str] = ()
    """The ids of the latest changes, by which a repeat knows that it has taken effect."""


class CatalogFile:
    """Reads and changes the catalog file of a warehouse."""

    def __init__(self, storage: Storage, runtime: Runtime) -> None:
        self._storage = storage
        self._runtime = runtime
        self._mutex = threading.Lock()  # so that a server's own requests spoil no swap
        self._last_decoded: tuple[bytes | None, CatalogContents] = None, CatalogContents()

    def read(self) -> CatalogContents:
        """Return what is stored now. Callers share the result, and must not change it."""
        return self._load()[0]

    def update(self, change: Callable[[CatalogContents], None], id: str | None) -> bool:
        """Apply a change to a copy of the contents, and store that. Return whether it is a repeat.

        Call it inside `Warehouse.reserving`, which on a disk is what keeps other servers out.
        """
        self._storage.check_safe_to_write()
        id = id or self._runtime.new_uuid()
        with self._mutex:
            for attempt in range(_MAX_SWAPS):
                old, tag = self._load()
                if id in old.changes:
                    return attempt == 0  # later, it is our own swap, whose reply was lost
                changes = [*old.changes, id][-_REMEMBERED_CHANGES:]
                change(new := CatalogContents(dict(old.views), set(old.schemas), changes))
                if self._store(_encode(new), tag):
                    return False
                self._runtime.sleep(min(attempt, 10) * _PAUSE_SECONDS)
        raise ConflictError("other servers keep changing the views and schemas; try again")

    def _load(self) -> tuple[CatalogContents, str | None]:
        data, tag = None, None
        if self._storage.is_local:
            with suppress(FileNotFoundError):
                data = self._storage.read(CATALOG_FILE)
        elif found := self._storage.load(CATALOG_FILE):
            data, tag = found
        last_data, contents = self._last_decoded
        if data != last_data:
            contents = CatalogContents() if data is None else _decode(data)
            self._last_decoded = data, contents
        return contents, tag

    def _store(self, data: bytes, tag: str | None) -> bool:
        if not self._storage.is_local:
            return self._storage.swap(CATALOG_FILE, data, tag) is not None
        self._storage.replace(CATALOG_FILE, data)  # a disk's `swap` would not survive a power cut
        return True


def _encode(contents: CatalogContents) -> bytes:
    stored = {
        "version": _FORMAT_VERSION,
        "schemas": sorted(contents.schemas),
        "views": [vars(view) for _, view in sorted(contents.views.items())],
        "changes": contents.changes,
    }
    data = json.dumps(stored).encode()
    if len(data) > _MAX_BYTES:
        raise TooLargeError(f"the views of a warehouse may take {_MAX_BYTES >> 20} MiB; drop some")
    return data


def _decode(data: bytes) -> CatalogContents:
    try:
        stored = json.loads(data)
        if stored["version"] > _FORMAT_VERSION:
            raise UnsupportedError(
                f"the warehouse's {CATALOG_FILE} is from a later release; upgrade this server"
            )
        views = {view.name: view for view in map(View.from_fields, stored["views"])}
        return CatalogContents(views, set(map(str, stored["schemas"])), list(stored["changes"]))
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise CorruptError(
            f"the warehouse's {CATALOG_FILE} is damaged; put a backup in its place, or delete it "
            "and create the views again"
        ) from error
