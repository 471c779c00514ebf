"""The archive: completed instants that were moved off the active timeline.

From table version 8 on it is Hudi's LSM timeline: Parquet history files in levels, listed by a
numbered manifest. In version 6 it is a series of numbered log files of Avro records.

This module has the reader (`Archive`), then the writer (`copy_to_archive`), then the codecs of both
formats. `services.archive` decides what to move.
"""

from __future__ import annotations

import io
import json
import re
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, takewhile
from typing import Any, NamedTuple, TypeVar, cast

import fastavro
import pyarrow as pa
import pyarrow.parquet as pq

from hudi_flight_engine.config.table_config import TableConfig
from hudi_flight_engine.errors import as_corrupt
from hudi_flight_engine.format import timeline_records
from hudi_flight_engine.format.log_blocks import BlockType, Header, frame_block, scan_blocks
from hudi_flight_engine.format.timeline_records import Record, decode_record
from hudi_flight_engine.runtime.cache import cached_property
from hudi_flight_engine.storage.base import Storage, join_path
from hudi_flight_engine.timeline.instants import (
    CLEAN,
    END_OF_TIME,
    REPLACE_COMMIT,
    SAVEPOINT,
    ActiveTimeline,
    Instant,
    InstantState,
    MissingInstantError,
)

_VERSION_FILE = "_version_"
_MANIFEST_PREFIX = "manifest_"
_LOG_PREFIX = ".commits_.archive."

_RECORD_FIELDS = ("hoodieReplaceCommitMetadata", "hoodieCommitMetadata", "hoodieCleanMetadata")
_RECORD_FIELD_BY_ACTION = {
    REPLACE_COMMIT: "hoodieReplaceCommitMetadata",
    CLEAN: "hoodieCleanMetadata",
}
_INSTANT_COLUMNS = ["instantTime", "completionTime", "action"]
_HISTORY_TYPES: dict[str, pa.DataType] = {
    **dict.fromkeys(_INSTANT_COLUMNS, pa.string()),
    "metadata": pa.binary(),
    "plan": pa.binary(),
}
_HISTORY_SCHEMA = pa.schema(_HISTORY_TYPES).append(pa.field("version", pa.int32(), nullable=False))
_BLOCK_VERSION = 3

Decoded = TypeVar("Decoded")
_FileKey = tuple[str, int]

_ATTEMPTS = 5

_CACHED_INSTANTS = 10_000
_MAX_LATE_COMMITS = 16
"""How many files in a row may each hold just a commit that was archived late."""

_FILES_TO_MERGE = 10
_TOP_LEVEL = 2
"""Files are read whole, so they stop growing at about a hundred batches."""
_MANIFESTS_KEPT = 3
_LOG_TOKEN = "1-0-1"


class ArchiveMovedError(MissingInstantError):
    """Another archiver got in first, so the work must be planned again."""

    def __init__(self) -> None:
        super().__init__("another writer archived the timeline meanwhile")


class ArchiveManifest(NamedTuple):
    """The files that make up the archive."""

    number: int
    """The number of the manifest file, or in version 6, of the last log."""
    sizes: dict[str, int]
    """The size of each file by its name, oldest first."""


class _IndexCache:
    """The instants in the archive's files, by each file's name and size. Threads share it.

    Only the files that were used last are held. Of all others it remembers the range of times, so
    that a search can pass them by.
    """

    def __init__(self) -> None:
        self.bounds: dict[_FileKey, tuple[str, str]] = {}
        """The least and the greatest requested time in each file that has been read."""
        self._indexes: dict[_FileKey, dict[str, Instant]] = {}

    def get(self, key: _FileKey, load: Callable[[], dict[str, Instant]]) -> dict[str, Instant]:
        index = self._indexes.pop(key, None)
        if index is None:
            index = load()
            self.bounds[key] = min(index, default=END_OF_TIME), max(index, default="")
            count = len(index)
            for other, held in reversed(list(self._indexes.items())):
                if (count := count + len(held)) > _CACHED_INSTANTS:
                    self._indexes.pop(other, None)
        self._indexes[key] = index
        return index

    def keep_only(self, keys: Iterable[_FileKey]) -> None:
        for key in set(self.bounds).difference(keys):
            self.bounds.pop(key, None)
            self._indexes.pop(key, None)


class Archive:
    """A reader of a table's archive.

    It reads on first use and newest file first, since most requests need little or none of it.
    Threads share it; at worst two decode the same file.
    """

    def __init__(
        self, storage: Storage, config: TableConfig, earlier: Archive | None = None
    ) -> None:
        """Files that `earlier` has decoded are not read again."""
        self.storage = storage
        self.folder = config.archive_folder
        self.uses_logs = config.version <= 6
        self._manifest: ArchiveManifest | None = None
        is_same = earlier is not None and earlier.folder == self.folder
        self._indexes: _IndexCache = earlier._indexes if earlier and is_same else _IndexCache()
        self._last_file: Mapping[Instant, Record | bytes] = {}
        """The contents of the file that `record` read last."""

    @property
    def manifest(self) -> ArchiveManifest:
        manifest = self._manifest
        if manifest is None:
            manifest = self._manifest = self._retry_after_merge(self._read_manifest)
            self._indexes.keep_only(manifest.sizes.items())
        return manifest

    @property
    def has_gaps(self) -> bool:
        """Whether some of a version 6 archive's logs are gone. Later versions list their files."""
        return self.uses_logs and len(self.manifest.sizes) < self.manifest.number

    @cached_property
    def instants(self) -> list[Instant]:
        """All archived instants, by requested time. This reads the whole archive."""
        return sorted(self.newest_first(), key=lambda instant: instant.requested)

    def newest_first(self, until: str = END_OF_TIME) -> Iterator[Instant]:
        """Iterate over the instants requested by `until`, latest completion first.

        That is nearly the order of the files. But a savepointed commit is archived late, in a file
        of its own, so an instant waits until the next larger file shows that none is newer.
        """
        seen: set[str] = set()  # a crash can leave an instant in two files
        waiting: list[Instant] = []
        for _, index in self._newest_files("", until):
            if len(index) > 1 or len(waiting) >= _MAX_LATE_COMMITS:
                newest = next(iter(index.values())).effective
                while waiting and waiting[-1].effective >= newest:
                    yield waiting.pop()
            waiting += (one for time, one in index.items() if time <= until and time not in seen)
            waiting.sort(key=lambda instant: instant.effective)
            seen.update(index)
        yield from reversed(waiting)

    def find(self, time: str) -> Instant | None:
        """Find the instant that was requested at this time."""
        found = self._find_file(time)
        return found[1][time] if found else None

    def stale_files(self, timeline: ActiveTimeline) -> set[str]:
        """The requested and inflight files that a stalled writer made for archived instants."""
        old = (time for time in timeline.pending if time < timeline.start)
        archived = tuple(f"{time}." for time in old if self.find(time))
        return {name for name in timeline.names if name.startswith(archived)} if archived else set()

    def left_behind(self, timeline: ActiveTimeline) -> list[Instant]:
        """The archived commits whose completed files are yet to be deleted, or were written again.

        They must not count as active, since what superseded their files may be archived too.
        """
        early = takewhile(lambda one: one.requested < timeline.start, timeline.commits.values())
        unsaved = (one for one in early if one.requested not in timeline.savepoints)
        return [one for one in unsaved if self.find(one.requested)]

    def record(self, instant: Instant) -> Record | None:
        """The decoded contents of an archived instant; None if it is not there."""
        content = self._last_file.get(instant)
        if content is None:
            self._last_file = contents = self._retry_after_merge(
                lambda: self._read_file_holding(instant)
            )
            content = contents.get(instant)
        return decode_record(content, self.folder) if isinstance(content, bytes) else content

    def read(self, name: str, decode: Callable[[bytes], Decoded]) -> Decoded:
        """Read and decode one of the archive's files."""
        path = join_path(self.folder, name)
        try:
            data = self.storage.read(path)
        except FileNotFoundError:
            raise MissingInstantError(f"{path} is missing") from None
        # The Parquet, Avro and JSON parsers each raise errors of their own.
        with as_corrupt(f"{path} is damaged", Exception):
            return decode(data)

    def _read_manifest(self) -> ArchiveManifest:
        sizes = self.storage.listing(self.folder).files
        if self.uses_logs:
            numbers = _parse_numbers(_LOG_PREFIX, sizes)
            logs = {name: sizes[name] for name in sorted(numbers, key=numbers.__getitem__)}
            return ArchiveManifest(max(numbers.values(), default=0), logs)
        # A manifest counts from the moment it is there; the version file may lag behind.
        number = max(_parse_numbers(_MANIFEST_PREFIX, sizes).values(), default=0)
        if not number and _VERSION_FILE in sizes:
            number = self.read(_VERSION_FILE, int)
        if not number:
            return ArchiveManifest(0, {})
        return ArchiveManifest(number, self.read(f"{_MANIFEST_PREFIX}{number}", _decode_manifest))

    def _find_file(self, time: str) -> tuple[str, dict[str, Instant]] | None:
        """Find the file that has the instant of this time. Returns its name and its instants."""

        def is_named_for(name: str) -> bool:  # only a hint, since Spark's names go by completion
            first, _, rest = name.partition("_")
            return not self.uses_logs and first <= time <= rest

        searches = self._newest_files(time, time, is_named_for), self._newest_files(time, time)
        return next((file for file in chain(*searches) if time in file[1]), None)

    def _newest_files(
        self, first: str, last: str, is_wanted: Callable[[str], bool] = lambda name: True
    ) -> Iterator[tuple[str, dict[str, Instant]]]:
        """Yield the files that may have instants between two times, newest first.

        Each comes as its name and its instants by time. If an archiver merges files meanwhile, this
        starts again, so instants may come twice.
        """
        for attempts_left in reversed(range(_ATTEMPTS)):
            try:
                for key in reversed(self.manifest.sizes.items()):
                    least, greatest = self._indexes.bounds.get(key, (first, last))
                    if least <= last and first <= greatest and is_wanted(name := key[0]):
                        yield name, self._indexes.get(key, partial(self._read_index, name))
                return
            except MissingInstantError:
                self._manifest = None
                if not attempts_left:
                    raise

    def _read_index(self, name: str) -> dict[str, Instant]:
        found = self.read(name, _decode_log if self.uses_logs else _decode_history_instants)
        ordered = sorted(found, key=lambda instant: instant.effective, reverse=True)
        return {one.requested: one for one in ordered if one.action != SAVEPOINT}

    def _read_file_holding(self, instant: Instant) -> Mapping[Instant, Record | bytes]:
        if (found := self._find_file(instant.requested)) is None:
            return {}
        if self.uses_logs:
            return self.read(found[0], _decode_log)
        return {one.instant: one.content for one in self.read(found[0], _decode_history)}

    def _retry_after_merge(self, read: Callable[[], Decoded]) -> Decoded:
        """Call `read`, and again with a new manifest if an archiver has merged its files away."""
        for _ in range(_ATTEMPTS - 1):
            try:
                return read()
            except MissingInstantError:
                self._manifest = None
        return read()


def copy_to_archive(
    archive: Archive, timeline: ActiveTimeline, instants: Sequence[Instant]
) -> None:
    """Add completed instants to the archive. They stay on the active timeline too.

    Of archivers that race, only one can create the next numbered file; the others get
    `ArchiveMovedError`. `archive` must be newly made, and is out of date afterwards.
    """
    number, sizes = archive.manifest
    new = [_read_entry(archive, timeline, one) for one in _not_yet_archived(archive, instants)]
    if archive.manifest.number != number:
        raise ArchiveMovedError
    if archive.uses_logs:
        contents = {one.instant: decode_record(one.content, one.instant.file_name) for one in new}
        if contents:
            _create_next_file(
                archive, f"{_LOG_PREFIX}{number + 1}_{_LOG_TOKEN}", _encode_log(contents)
            )
        return
    if new:
        number += 1
        sizes = _merge_one_level(archive, sizes) | _write_history(archive, new, level=0)
        _create_next_file(archive, f"{_MANIFEST_PREFIX}{number}", _encode_manifest(sizes))
    _make_current(archive, number, sizes)


def pending_state_files(timeline: ActiveTimeline, instants: Sequence[Instant]) -> list[Instant]:
    """The requested and inflight files that these instants went through."""
    times = sorted({instant.requested for instant in instants})
    # The requested file, which holds the plan, is the last to be deleted.
    return [one for time in times for one in reversed(timeline.pending_states(time))]


class _ArchiveEntry(NamedTuple):
    """A completed instant, with the contents of its completed and requested files."""

    instant: Instant
    content: bytes
    plan: bytes


def _not_yet_archived(archive: Archive, instants: Sequence[Instant]) -> list[Instant]:
    missing = set(instants)
    oldest = min(instant.effective for instant in instants)
    for archived in archive.newest_first():
        if archived.is_commit and archived.effective < oldest:
            break
        missing.discard(archived)
    return [instant for instant in instants if instant in missing]


def _read_entry(archive: Archive, timeline: ActiveTimeline, instant: Instant) -> _ArchiveEntry:
    storage, plan = archive.storage, b""
    try:
        for one in pending_state_files(timeline, [instant]):
            if one.state is InstantState.REQUESTED:
                plan = storage.read(timeline.path(one))
        return _ArchiveEntry(instant, storage.read(timeline.path(instant)), plan)
    except FileNotFoundError:
        raise ArchiveMovedError from None


def _write_history(
    archive: Archive, entries: Sequence[_ArchiveEntry], level: int
) -> dict[str, int]:
    """Write entries as a history file. Returns the names and sizes of the files that hold them."""
    name = _history_file_name([entry.instant for entry in entries], level)
    data = _encode_history(entries)
    try:
        archive.storage.create(join_path(archive.folder, name), data)
    except FileExistsError:
        # Another attempt wrote this file, and it may be in use. It has the same first and last
        # instants, but may lack some cleans in between.
        data = archive.read(name, bytes)
        present = {entry.instant for entry in archive.read(name, _decode_history)}
        if rest := [entry for entry in entries if entry.instant not in present]:
            return {name: len(data)} | _write_history(archive, rest, level)
    return {name: len(data)}


def _merge_one_level(archive: Archive, sizes: dict[str, int]) -> dict[str, int]:
    """Merge the files of a full level into one. Returns the archive's files afterwards.

    Only one level is merged at a time, since only a file that some manifest has listed is ever
    deleted.
    """
    for level in reversed(range(_TOP_LEVEL)):
        names = [name for name in sizes if _history_level(name) == level]
        if len(names) >= _FILES_TO_MERGE:
            found = (entry for name in names for entry in archive.read(name, _decode_history))
            entries = list({entry.instant: entry for entry in found}.values())
            others = {name: size for name, size in sizes.items() if name not in names}
            return others | _write_history(archive, entries, level + 1)
    return sizes


def _create_next_file(archive: Archive, name: str, data: bytes) -> None:
    try:
        archive.storage.create(join_path(archive.folder, name), data)
    except FileExistsError:
        raise ArchiveMovedError from None


def _make_current(archive: Archive, number: int, sizes: Mapping[str, int]) -> None:
    """Point Spark to the manifest, and delete what only much older ones list."""
    storage, folder = archive.storage, archive.folder
    numbers = _parse_numbers(_MANIFEST_PREFIX, storage.names(folder))
    if max(numbers.values(), default=0) != number:
        raise ArchiveMovedError  # ours came so late that its number was free again
    storage.replace(join_path(folder, _VERSION_FILE), str(number).encode())

    listed: dict[str, set[str]] = {}
    for name in numbers:
        with suppress(MissingInstantError):
            listed[name] = set(archive.read(name, _decode_manifest))
    old = sorted(name for name in listed if numbers[name] <= number - _MANIFESTS_KEPT)
    kept = set(sizes).union(*(names for name, names in listed.items() if name not in old))
    unused = {name for manifest in old for name in listed[manifest]} - kept
    storage.delete(join_path(folder, name) for name in sorted(unused))
    storage.delete(join_path(folder, name) for name in old)


def _parse_numbers(prefix: str, names: Iterable[str]) -> dict[str, int]:
    """The number of each file whose name is this prefix, a number and perhaps a write token."""
    pattern = re.compile(rf"{re.escape(prefix)}(\d+)(_\d+-\d+-\d+)?")
    return {name: int(match[1]) for name in names if (match := pattern.fullmatch(name))}


def _decode_manifest(data: bytes) -> dict[str, int]:
    """Decode a manifest into the names and sizes of its files, oldest first."""
    sizes = {file["fileName"]: file.get("fileLen", 0) for file in json.loads(data)["files"]}
    return dict(sorted(sizes.items(), key=lambda item: item[0].split("_")[1::-1]))


def _encode_manifest(sizes: Mapping[str, int]) -> bytes:
    files = [{"fileName": name, "fileLen": size} for name, size in sizes.items()]
    return json.dumps({"files": files}).encode()


def _history_file_name(instants: Sequence[Instant], level: int) -> str:
    times = [instant.requested for instant in instants]
    return f"{min(times)}_{max(times)}_{level}.parquet"


def _history_level(name: str) -> int:
    return int(name.removesuffix(".parquet").rpartition("_")[2])


def _decode_history_instants(data: bytes) -> list[Instant]:
    columns = _read_history_columns(data, _INSTANT_COLUMNS)
    return [
        Instant(requested, action, InstantState.COMPLETED, completed or "")
        for requested, completed, action in zip(*columns, strict=True)
    ]


def _decode_history(data: bytes) -> list[_ArchiveEntry]:
    columns = _read_history_columns(data, ["metadata", "plan"])
    return [
        _ArchiveEntry(instant, content or b"", plan or b"")
        for instant, content, plan in zip(_decode_history_instants(data), *columns, strict=True)
    ]


def _encode_history(entries: Iterable[_ArchiveEntry]) -> bytes:
    rows = [
        (instant.requested, instant.completed, instant.action, content, plan or None, 1)
        for instant, content, plan in entries
    ]
    columns = dict(zip(_HISTORY_SCHEMA.names, map(list, zip(*rows, strict=True)), strict=True))
    output = pa.BufferOutputStream()
    pq.write_table(
        pa.table(columns, _HISTORY_SCHEMA), output, compression="gzip", store_schema=False
    )
    return output.getvalue().to_pybytes()


def _decode_log(data: bytes) -> dict[Instant, Record]:
    """Decode a version 6 archive log into its completed instants and their contents."""
    return {
        Instant(entry["commitTime"], entry["actionType"], InstantState.COMPLETED): next(
            filter(None, map(entry.get, _RECORD_FIELDS)), {}
        )
        for entry in _read_log_entries(data)
        if entry.get("actionState") in (None, "COMPLETED")
    }


def _encode_log(contents: Mapping[Instant, Record]) -> bytes:
    schema = fastavro.parse_schema(timeline_records.ARCHIVED_ENTRY)
    parts = [struct.pack(">ii", _BLOCK_VERSION, len(contents))]
    for instant, record in contents.items():
        entry = {
            _RECORD_FIELD_BY_ACTION.get(instant.action, "hoodieCommitMetadata"): record,
            "commitTime": instant.requested,
            "actionType": instant.action,
            "actionState": "COMPLETED",
            "stateTransitionTime": instant.requested,
            "version": 1,
        }
        datum = io.BytesIO()
        fastavro.schemaless_writer(datum, schema, entry)
        parts += [struct.pack(">i", datum.tell()), datum.getvalue()]
    header = {Header.SCHEMA: json.dumps(timeline_records.ARCHIVED_ENTRY)}
    return frame_block(BlockType.AVRO, header, b"".join(parts))


def _read_history_columns(data: bytes, names: list[str]) -> list[list[Any]]:
    table = pq.ParquetFile(pa.BufferReader(data)).read(names, use_threads=False)
    if "plan" not in table.column_names:  # which no reader needs
        table = table.append_column("plan", pa.nulls(table.num_rows))
    return [table[name].to_pylist() for name in names]


def _read_log_entries(data: bytes) -> Iterator[Record]:
    # An archiver that died mid-block left its instants on the active timeline.
    for block in scan_blocks(data):
        if block.type != BlockType.AVRO:
            continue
        schema = fastavro.parse_schema(json.loads(block.header[Header.SCHEMA]))
        content = io.BytesIO(data[block.start : block.end])
        _, count = struct.unpack(">ii", content.read(8))
        for _ in range(count):
            content.read(4)  # the entry's length
            yield cast(Record, fastavro.schemaless_reader(content, schema))
