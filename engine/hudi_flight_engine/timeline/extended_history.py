"""The extended history: old data files that a clean has moved to where Hudi's readers do not look.

To Hudi such files are cleaned. So archival may pass the commits that replaced them, and listings
and the metadata table do not grow with them. Our own reads of the past still find them.

    .hoodie/.flight/history/
        TIME.json              which snapshots can be read; the newest such record counts
        TIME-UUID.parquet      the index: each moved file, and the commits between which it was live
        files/PARTITION/NAME   the files

A record is committed before its files are moved or deleted. `services.thinning` chooses what stays.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from datetime import timedelta
from typing import NamedTuple, TypeVar

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from hudi_flight_engine.errors import as_corrupt
from hudi_flight_engine.format.file_names import parse_file_name
from hudi_flight_engine.storage.base import ByteRange, Storage, join_path
from hudi_flight_engine.timeline.file_system_view import FileListing
from hudi_flight_engine.timeline.history import TableHistory
from hudi_flight_engine.timeline.instants import END_OF_TIME, MissingInstantError
from hudi_flight_engine.timeline.times import BEGINNING, format_time, wall_time

HISTORY_FOLDER = ".hoodie/.flight/history"
MOVED_FOLDER = f"{HISTORY_FOLDER}/files"

_INDEX_TYPES: dict[str, pa.DataType] = {
    "path": pa.string(),
    "size": pa.int64(),
    "written": pa.int64(),
    "superseded_requested": pa.int64(),
    "superseded_completed": pa.int64(),
}
INDEX_SCHEMA = pa.schema(_INDEX_TYPES)
"""The times are instant times, as `time_number` gives them."""

_RECORD_SUFFIX = ".json"
_ATTEMPTS = 5
_REMEDY = f"restore it, or give up the extended history by deleting the folder {HISTORY_FOLDER}"

Result = TypeVar("Result")


class Span(NamedTuple):
    """A run of snapshots: those that see a first commit, and no commit requested after `until`.

    Commits may complete out of order, so both times of the first one matter.
    """

    requested: str = BEGINNING
    completed: str = BEGINNING
    until: str = END_OF_TIME


@dataclass(frozen=True)
class ExtendedHistory:
    """Which snapshots of a table can be read, and what is stored for that beyond Hudi's history."""

    spans: Sequence[Span]
    """The snapshots that can be read, savepoints apart, oldest first. The last span is endless."""
    time: str = ""
    """When this was recorded; empty if the table has never had an extended history."""
    index: str = ""
    """The name of the index file."""
    num_files: int = 0
    stored_bytes: int = 0
    first_superseded: str = END_OF_TIME
    """When the file that will expire first was superseded."""

    @classmethod
    def load(cls, storage: Storage, history: TableHistory) -> ExtendedHistory:
        """Read the newest record. With none, the usable snapshots are those that Hudi retains."""
        for attempts_left in reversed(range(_ATTEMPTS)):
            name = max(list_records(storage), default=None)
            try:
                recorded = _read_record(storage, name) if name else None
                break
            except MissingInstantError:  # a newer record has replaced it
                if not attempts_left:
                    raise
        if recorded is None:
            return cls([_span_from(history, history.earliest_retained)])
        return replace(recorded, spans=_without_foreign_cleans(recorded, history))

    @property
    def earliest(self) -> str | None:
        """The earliest time that can be read; None if no history has expired."""
        return self.usable_times()[0][0]

    def usable_times(self) -> list[tuple[str | None, str | None]]:
        """List the first and last time of each span. None is the beginning, or the present."""
        return [
            (
                None if span.requested == BEGINNING else span.requested,
                None if span.until == END_OF_TIME else span.until,
            )
            for span in self.spans
        ]

    def read_index(self, storage: Storage) -> pa.Table:
        """Read the index. Raises `MissingInstantError` if a newer one has replaced it."""
        if not self.index:
            return INDEX_SCHEMA.empty_table()

        def decode(data: bytes) -> pa.Table:
            file = pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True)
            return file.read(INDEX_SCHEMA.names, use_threads=False)

        return _read_file(storage, self.index, decode)

    def list_files(self, storage: Storage, requested: str, completed: str) -> FileListing:
        """List the moved files that the commits up to these two times had not superseded."""
        is_live = (pc.field("superseded_requested") > time_number(requested)) | (
            pc.field("superseded_completed") > time_number(completed)
        )
        live = self.read_index(storage).filter(is_live).to_pydict()
        listed: dict[str, dict[str, int]] = {}
        for path, size in zip(live["path"], live["size"], strict=True):
            partition, _, name = path.rpartition("/")
            listed.setdefault(partition, {})[name] = size
        return listed

    def store(self, storage: Storage) -> None:
        path = join_path(HISTORY_FOLDER, self.time + _RECORD_SUFFIX)
        storage.create(path, json.dumps(asdict(self)).encode())

    def delete_older(self, storage: Storage) -> None:
        """Delete the earlier records, and the indexes that were written before this one."""
        names = storage.listing(HISTORY_FOLDER).files
        older = (name for name in names if BEGINNING <= name < self.time and name != self.index)
        storage.delete(join_path(HISTORY_FOLDER, name) for name in older)


def write_index(storage: Storage, name: str, index: pa.Table) -> None:
    output = pa.BufferOutputStream()
    pq.write_table(index, output, compression="zstd", write_page_checksum=True)
    storage.replace(join_path(HISTORY_FOLDER, name), memoryview(output.getvalue()))


def list_records(storage: Storage) -> list[str]:
    """List the names of the records. There are several only while a clean is unfinished."""
    return [name for name in storage.names(HISTORY_FOLDER) if name.endswith(_RECORD_SUFFIX)]


def moved_path(path: str) -> str:
    """Where a data file lies once it has been moved."""
    return join_path(MOVED_FOLDER, path)


def time_number(time: str) -> int:
    """Turn an instant time into a number that sorts alike. Old instants have no milliseconds."""
    return int(time[: len(BEGINNING)].ljust(len(BEGINNING), "0"))


def intersect_spans(these: Iterable[Span], those: Sequence[Span]) -> list[Span]:
    """Find the snapshots that are in both, oldest first, with overlapping spans joined."""
    common = (
        Span(max(a.requested, b.requested), max(a.completed, b.completed), min(a.until, b.until))
        for a in these
        for b in those
    )
    joined: list[Span] = []
    for span in sorted(one for one in common if one.requested <= one.until):
        if joined and span.requested <= joined[-1].until and span.completed >= joined[-1].completed:
            joined[-1] = joined[-1]._replace(until=max(span.until, joined[-1].until))
        else:
            joined.append(span)
    return joined


class DataFileReader:
    """Reads a data file by its path in the table, whether or not it has been moved.

    A file is in the extended history before it is gone from its partition. So by looking there
    second, even a read that races the move finds it.
    """

    def __init__(self, storage: Storage, staged_paths: Mapping[str, str] | None = None) -> None:
        self._storage = storage
        self._staged_paths = staged_paths or {}
        self.is_local = storage.is_local

    def read(self, path: str) -> bytes:
        return self._in_either_place(self._storage.read, path)

    def read_ranges(self, path: str, ranges: Sequence[ByteRange]) -> list[bytes]:
        return self._in_either_place(lambda place: self._storage.read_ranges(place, ranges), path)

    def open(self, path: str) -> pa.NativeFile:
        return self._in_either_place(self._storage.open, path)

    def _in_either_place(self, read: Callable[[str], Result], path: str) -> Result:
        if path in self._staged_paths:
            return read(self._staged_paths[path])
        with suppress(FileNotFoundError):
            return read(path)
        return read(moved_path(path))


def _read_record(storage: Storage, name: str) -> ExtendedHistory:
    def decode(data: bytes) -> ExtendedHistory:
        fields = json.loads(data)
        return ExtendedHistory(**fields | {"spans": [Span(*span) for span in fields["spans"]]})

    return _read_file(storage, name, decode)


def _read_file(storage: Storage, name: str, decode: Callable[[bytes], Result]) -> Result:
    path = join_path(HISTORY_FOLDER, name)
    try:
        data = storage.read(path)
    except FileNotFoundError:
        raise MissingInstantError(f"{path} is missing; {_REMEDY}") from None
    with as_corrupt(f"{path} is damaged; {_REMEDY}", Exception):
        return decode(data)


def _without_foreign_cleans(recorded: ExtendedHistory, history: TableHistory) -> Sequence[Span]:
    """Take out the snapshots that cleans since the record have broken.

    Each of ours leaves a record, so these are another engine's, and deleted what we would have
    moved. Snapshots from before their oldest file was written are still whole.
    """
    spans = recorded.spans
    for clean in history.cleans_since(recorded.time):
        names = filter(None, map(parse_file_name, history.files_deleted_by(clean)))
        if oldest := min((name.instant for name in names), default=None):
            before = Span(until=format_time(wall_time(oldest) - timedelta(milliseconds=1)))
            retained = history.earliest_retained_by(clean) or clean.requested
            spans = intersect_spans([before, _span_from(history, retained)], spans)
    return spans


def _span_from(history: TableHistory, time: str) -> Span:
    """The snapshots that see the commit that was requested at this time; all, if it is empty."""
    return Span(time, history.completion(time)) if time else Span()
