"""Erasure: deleting rows, and every stored version of them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence, Set
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.arrow.arrays import (
    AnyArray,
    Mask,
    group_positions,
    min_max,
    take,
    to_mask,
    top_level_columns,
    with_column,
)
from hudi_flight_engine.commit.conflicts import RetryableConflictError
from hudi_flight_engine.commit.context import TableContext
from hudi_flight_engine.commit.idempotency import WriteResult
from hudi_flight_engine.commit.rollback import is_dead, may_roll_back, roll_back_dead_writes
from hudi_flight_engine.config.table_config import TableConfig
from hudi_flight_engine.errors import (
    ConflictError,
    CorruptError,
    InvalidRequestError,
    NotFoundError,
    SchemaMismatchError,
    UnsupportedError,
    as_corrupt,
)
from hudi_flight_engine.expr import Predicate, parse_filter
from hudi_flight_engine.format.avro_reader import decode_data_block
from hudi_flight_engine.format.base_files import open_parquet
from hudi_flight_engine.format.file_names import BaseName, LogName, parse_file_name
from hudi_flight_engine.format.log_blocks import BlockType, Header, read_blocks
from hudi_flight_engine.metadata.indexes import MaintainedIndexes
from hudi_flight_engine.metadata.partitions import declared_indexes
from hudi_flight_engine.read.decoder import LogFileBlock, MissingFileError
from hudi_flight_engine.read.file_group_reader import open_slice
from hudi_flight_engine.read.plan import Filter
from hudi_flight_engine.read.pruning import list_matching_slices
from hudi_flight_engine.read.reader import SnapshotReader
from hudi_flight_engine.schema.columns import RECORD_KEY
from hudi_flight_engine.schema.projection import plan_projection
from hudi_flight_engine.schema.table_schema import TableSchema
from hudi_flight_engine.services.clean import clean
from hudi_flight_engine.services.index import rebuild_indexes
from hudi_flight_engine.services.retry import run_service, with_retries
from hudi_flight_engine.storage.base import Storage, join_path
from hudi_flight_engine.timeline.commit_metadata import RowCounts
from hudi_flight_engine.timeline.file_system_view import (
    DataFile,
    FileGroupId,
    FileListing,
    FileSlice,
    FileSystemView,
    list_folders,
)
from hudi_flight_engine.timeline.instants import CLEAN, COMPACTION
from hudi_flight_engine.timeline.retention import savepointed_paths, snapshot_paths
from hudi_flight_engine.timeline.snapshot import InstantRange, Snapshot
from hudi_flight_engine.timeline.state import TableState
from hudi_flight_engine.write.batch import parse_keys
from hudi_flight_engine.write.committer import CompactionPendingError
from hudi_flight_engine.write.coordinator import WriteCoordinator
from hudi_flight_engine.write.fingerprint import compute_fingerprint
from hudi_flight_engine.write.plan import FileGroupEdit, WritePlan
from hudi_flight_engine.write.request import Author, RequestOptions, ServiceChange, WriteRequest
from hudi_flight_engine.write.staged_files import StagedFiles
from hudi_flight_engine.write.target import WriteTarget


class KeySet:
    def __init__(self, config: TableConfig, found: Iterable[tuple[str, AnyArray]]) -> None:
        """`found` has keys with their partition, in any number of pieces."""
        self._is_table_wide = config.global_keys or not config.partition_by
        pieces: dict[str, list[Any]] = defaultdict(list)
        for partition, keys in found:
            pieces[self._scope(partition)].append(pc.unique(keys))
        self._keys: dict[str, AnyArray] = {
            scope: pc.unique(pa.chunked_array(own)).drop_null() for scope, own in pieces.items()
        }

    def __len__(self) -> int:
        return sum(map(len, self._keys.values()))

    def of(self, partition: str) -> AnyArray:
        return self._keys.get(self._scope(partition), pa.array([], pa.string()))

    def has(self, partition: str, keys: AnyArray) -> Mask:
        return to_mask(pc.is_in(keys, value_set=self.of(partition)))

    def _scope(self, partition: str) -> str:
        return "" if self._is_table_wide else partition


_CHANGE_LOG = ".cdc"


@dataclass(frozen=True)
class StoredFile:
    partition: str
    name: BaseName | LogName
    size: int
    is_change_log: bool

    @property
    def path(self) -> str:
        return join_path(self.partition, f"{self.name}{_CHANGE_LOG * self.is_change_log}")

    @property
    def group(self) -> FileGroupId:
        return self.partition, self.name.file_id


def stored_files(listed: FileListing) -> list[StoredFile]:
    return [
        StoredFile(partition, name, size, text.endswith(_CHANGE_LOG))
        for partition, files in sorted(listed.items())
        for text, size in sorted(files.items())
        if (name := parse_file_name(text.removesuffix(_CHANGE_LOG)))
    ]


def rows_of(
    target: WriteTarget,
    file: StoredFile,
    columns: Sequence[str],
    predicate: Predicate | None = None,
) -> Iterator[pa.Table]:
    """Outdated and rolled back ones too. The predicate only skips chunks of a base file."""
    reader = target.reader
    if file.is_change_log:
        yield from _images(target, file)
    elif isinstance(file.name, BaseName):
        base = DataFile(file.partition, file.name, file.size)
        for chunk in reader.chunks(base, predicate):
            yield from reader.read_base_rows(base, chunk, columns)
    else:
        for block in _blocks(reader, file):
            if not block.holds_deletes:
                yield reader.read_block_rows(block, columns)


def keys_of(target: WriteTarget, file: StoredFile, among: Predicate) -> Iterator[AnyArray]:
    """Those of its rows and of its tombstones."""
    yield from (rows[RECORD_KEY] for rows in rows_of(target, file, [RECORD_KEY], among))
    for block in _blocks(target.reader, file):
        if block.holds_deletes:
            yield target.reader.decoder.block_deletes(block).keys


def as_stored(target: WriteTarget, rows: pa.Table, written_at: str) -> pa.Table:
    """Rows that lie outside the data files, with all of the table's columns and their keys."""
    names = target.reader.full_schema.names
    rows = plan_projection(target.schema, rows.schema, written_at, names).apply(rows)
    if not target.config.key:
        return rows
    return with_column(rows, RECORD_KEY, target.keys.record_keys(rows, strict=False))


def _blocks(reader: SnapshotReader, file: StoredFile) -> Iterator[LogFileBlock]:
    if isinstance(file.name, LogName) and not file.is_change_log:
        log = DataFile(file.partition, file.name, file.size)
        for block in reader.decoder.contents(log).blocks:
            if block.frame.type in (BlockType.AVRO, BlockType.PARQUET, BlockType.DELETE):
                yield block
            elif block.frame.type != BlockType.COMMAND:
                raise CorruptError(f"{file.path} is damaged at byte {block.frame.start}")


def _images(target: WriteTarget, file: StoredFile) -> Iterator[pa.Table]:
    """The rows before and after each change. Some modes keep only the key."""
    for instant, changes in _changes(target.context.storage, file):
        for side in {"before", "after"}.intersection(changes.column_names):
            images = pa.Table.from_struct_array(pc.drop_null(changes[side]))
            yield as_stored(target, images, instant)
        if "record_key" in changes.column_names:
            keys = pa.table({RECORD_KEY: changes["record_key"]})
            names = target.reader.full_schema.names
            yield plan_projection(target.schema, keys.schema, instant, names).apply(keys)


def _changes(storage: Storage, file: StoredFile) -> Iterator[tuple[str, pa.Table]]:
    data = storage.read(file.path)
    for block in read_blocks(data, file.path):
        content = data[block.start : block.end]
        with as_corrupt(f"{file.path} is damaged or cut short", ValueError, KeyError, OSError):
            if block.type == BlockType.PARQUET:
                yield block.instant, open_parquet(pa.BufferReader(content)).read(use_threads=False)
            else:
                yield block.instant, decode_data_block(content, block.header[Header.SCHEMA])


KeysToErase = Sequence[tuple[str, str | None]]

UNREADABLE = (CorruptError, SchemaMismatchError, UnsupportedError)
"""What cannot be searched is taken to hold the rows."""


@dataclass(frozen=True)
class SearchResult:
    predicate: Predicate | None
    doomed: KeySet
    """The keys whose present rows go."""
    traced: KeySet
    """Those whose old versions go. A row that no longer matches stays, without its past."""
    holders: list[StoredFile]

    def occur_in(self, target: WriteTarget, rows: pa.Table) -> bool:
        """For rows that are not in a partition yet."""
        if self.predicate and to_mask(self.predicate.evaluate(rows)).any():
            return True
        if not target.config.key:
            return False
        paths, codes = target.keys.partition_paths(rows)
        return any(
            self.traced.has(paths[code], take(rows.select([RECORD_KEY]), own)[RECORD_KEY]).any()
            for code, own in group_positions(codes)
        )


class ErasureSearch:
    """Files never change, so a second search reads only the new ones."""

    def __init__(self, filter: Filter | None, keys: KeysToErase | None, now: datetime) -> None:
        if (filter is None) == (keys is None):
            raise InvalidRequestError("an erasure takes exactly one of a filter and keys")
        if filter is not None and not filter:
            raise InvalidRequestError('the filter is empty; to match every row, say "true"')
        self._filter = filter
        self._keys = keys or ()
        self._now = now
        self._schema: TableSchema | None = None
        self._matches: dict[StoredFile | FileSlice, AnyArray | None] = {}
        """The keys of the matching rows; None for a file that cannot be read."""
        self._holds: dict[StoredFile, tuple[AnyArray, bool]] = {}
        """The keys that were looked for, and whether any was there."""

    def run(self, target: WriteTarget, files: list[StoredFile]) -> SearchResult:
        if target.schema != self._schema:
            self._schema, self._matches = target.schema, {}
        predicate = None
        if self._filter is None:
            doomed = traced = KeySet(target.config, _given(target, self._keys))
        else:
            predicate = parse_filter(self._filter, target.reader.full_schema, now=self._now)
            doomed, traced = self._matching_keys(target, predicate, files)

        holds = target.runtime.map(partial(self._is_holder, target, traced), files)
        holders = [file for file, it_does in zip(files, holds, strict=True) if it_does]
        if not target.config.key:  # then a change log does not tell which rows it is about
            groups = {file.group for file in holders}
            logs = [file for file in files if file.is_change_log and file.group in groups]
            holders = list(dict.fromkeys([*holders, *logs]))
        return SearchResult(predicate, doomed, traced, holders)

    def _matching_keys(
        self, target: WriteTarget, predicate: Predicate, files: list[StoredFile]
    ) -> tuple[KeySet, KeySet]:
        """Those that match now, and those that match in any version."""
        columns = top_level_columns(RECORD_KEY, *sorted(predicate.columns))

        def read(source: StoredFile | FileSlice) -> "AnyArray | None":
            if isinstance(source, FileSlice):
                pieces = open_slice(target.reader, source, columns, predicate)
                return _keys_where(predicate, (rows for piece in pieces for rows in piece))
            try:
                return _keys_where(predicate, rows_of(target, source, columns, predicate))
            except (MissingFileError, FileNotFoundError):
                return _keys_where(predicate, ())
            except UNREADABLE:
                return None

        def matches(sources: Sequence[StoredFile | FileSlice]) -> list[tuple[str, AnyArray]]:
            new = [source for source in sources if source not in self._matches]
            self._matches.update(zip(new, target.runtime.map(read, new), strict=True))
            found = ((source.partition, self._matches[source]) for source in sources)
            return [(partition, keys) for partition, keys in found if keys is not None]

        present = matches(list_matching_slices(target.reader, predicate))
        return KeySet(target.config, present), KeySet(target.config, present + matches(files))

    def _is_holder(self, target: WriteTarget, traced: KeySet, file: StoredFile) -> bool:
        if file in self._matches and ((matches := self._matches[file]) is None or len(matches)):
            return True
        wanted = traced.of(file.partition)
        if len(wanted) == 0:
            return False
        if file not in self._holds or self._holds[file][0] != wanted:
            self._holds[file] = wanted, _holds_any(target, file, traced)
        return self._holds[file][1]


def _given(target: WriteTarget, keys: KeysToErase) -> Iterator[tuple[str, AnyArray]]:
    record_keys, paths, codes = parse_keys(target.config, keys)
    return ((paths[code], record_keys.take(own)) for code, own in group_positions(codes))


def _keys_where(predicate: Predicate, tables: Iterable[pa.Table]) -> AnyArray:
    matching = (rows[RECORD_KEY].filter(predicate.evaluate(rows)) for rows in tables)
    return pa.chunked_array([chunk for keys in matching for chunk in keys.chunks], pa.string())


def _holds_any(target: WriteTarget, file: StoredFile, traced: KeySet) -> bool:
    least, greatest = min_max(traced.of(file.partition))
    between = [[RECORD_KEY, ">=", least], [RECORD_KEY, "<=", greatest]]
    among = parse_filter(between, target.reader.full_schema)
    try:
        return any(traced.has(file.partition, keys).any() for keys in keys_of(target, file, among))
    except (MissingFileError, FileNotFoundError):
        return False
    except UNREADABLE:
        return True


def check_at_rest(context: TableContext, planned: TableState, *, dry_run: bool) -> None:
    """Called after listing the files, it proves that none of them is still being written."""
    now = context.current()
    if now.timeline.commits != planned.timeline.commits:
        raise RetryableConflictError("another writer committed while the files were being listed")
    for time, instant in now.timeline.pending.items():
        # A real run finishes or rolls back these itself.
        is_ours_to_end = dry_run and (
            instant.action == COMPACTION
            or (is_dead(context, now, instant) and may_roll_back(context, now, time))
        )
        if instant.action != CLEAN and not is_ours_to_end:
            error = (
                CompactionPendingError if instant.action == COMPACTION else RetryableConflictError
            )
            raise error(f"the {instant.action} {time} is pending, and may hold copies of the rows")


def check_not_saved(state: TableState, index: FileSystemView, paths: Set[str]) -> None:
    if paths.isdisjoint(savepointed_paths(state, index)):
        return

    def keeps_one(time: str) -> bool:
        return not paths.isdisjoint(
            snapshot_paths(index, Snapshot(state, InstantRange(requested=time)))
        )

    times = sorted(state.timeline.savepoints)
    named = ", ".join(list(filter(keeps_one, times)) or times)
    raise InvalidRequestError(
        f"a savepoint keeps files that hold these rows; remove it first ({named})"
    )


@dataclass(frozen=True)
class Erasure:
    target: WriteTarget
    findings: SearchResult
    committed: list[StoredFile]
    """The data files that hold the rows, and that only a clean may delete."""
    loose: list[StoredFile]
    """Change logs, and what failed writes left."""

    @classmethod
    def prepare(
        cls, target: WriteTarget, search: ErasureSearch, *, dry_run: bool = False
    ) -> "Erasure":
        state = target.snapshot.state
        listed = list_folders(state.storage)
        check_at_rest(target.context, state, dry_run=dry_run)
        findings = search.run(target, stored_files(listed))

        index = state.files_in(listed)
        known = {
            file.path for partition in index.partitions for file in index.in_partition(partition)
        }
        check_not_saved(state, index, {file.path for file in findings.holders})
        committed = [file for file in findings.holders if file.path in known]
        loose = [file for file in findings.holders if file.path not in known]
        return cls(target, findings, committed, loose)

    def plan(self) -> WritePlan:
        target, doomed = self.target, self.findings.doomed
        slices = {one.group: one for one in target.snapshot.all_slices()}
        groups = {
            file.group
            for file in self.findings.holders
            if file.group in slices and _is_part_of(file, slices[file.group])
        }
        rewritten = [slices[group] for group in sorted(groups)]
        edits = [
            FileGroupEdit(
                *one.group, one, outdated=partial(_has, doomed, one.partition), logs_changes=False
            )
            for one in rewritten
        ]
        deletes = sum(target.runtime.map(partial(_count, target, doomed), rewritten))
        # Indexes cannot be searched. A commit drops those that will not be built anew.
        config, schema = target.config, target.schema
        kept = MaintainedIndexes.of(target.context.storage, config, schema, schema).names
        is_needed = bool(self.committed or declared_indexes(config, kept))
        return WritePlan("DELETE", edits, RowCounts(deletes=deletes), even_if_empty=is_needed)

    def remove_files(self, context: TableContext, commit: str | None) -> None:
        """`commit` carried the plan out: just now, or before a failure cut the erasure short."""
        live = {file.path for one in Snapshot(context.current()).all_slices() for file in one.files}
        context.storage.delete(file.path for file in self.loose)
        old = [one for one in self.committed if one.name.instant < (commit or "")]
        old = [one for one in old if one.path not in live]
        # Even with nothing found, a clean that was cut short may have left other versions.
        if up_to := commit if old else context.current().history.earliest_retained:
            clean(context, retain_commits=1, up_to=up_to)
        _check_gone(context, old)


def _is_part_of(file: StoredFile, current: FileSlice) -> bool:
    """Spark's listings also give a slice its change logs, and the logs of failed writes."""
    if isinstance(file.name, LogName) and file.name.instant >= current.base_instant:
        return True
    return any(file.path == one.path for one in current.files)


def _has(doomed: KeySet, partition: str, rows: pa.Table) -> Mask:
    return doomed.has(partition, rows[RECORD_KEY])


def _count(target: WriteTarget, doomed: KeySet, one: FileSlice) -> int:
    pieces = open_slice(target.reader, one, [RECORD_KEY])
    return sum(int(_has(doomed, one.partition, rows).sum()) for piece in pieces for rows in piece)


def _check_gone(context: TableContext, files: Sequence[StoredFile]) -> None:
    present = {one.path for one in stored_files(list_folders(context.storage))} if files else ()
    for file in files:
        if file.path in present:
            raise ConflictError(
                f"the rows are deleted, but a write or savepoint that began meanwhile keeps "
                f"{file.path}; erase them again"
            )


@dataclass(frozen=True)
class EraseResult(WriteResult):
    """`warnings` say what was out of reach."""

    num_files: int = 0
    """Those that held a version of the rows, staged parts included."""
    earliest_retained: str | None = None
    """The earliest time that can still be read; None if no history has expired."""


class _EraseChange(ServiceChange):
    """The commit of an erasure. `erasure` is what its last attempt found."""

    erasure: Erasure

    def __init__(self, search: ErasureSearch) -> None:
        self._search = search

    def plan(self, target: WriteTarget) -> WritePlan:
        self.erasure = Erasure.prepare(target, self._search)
        return self.erasure.plan()


def erase(
    context: TableContext,
    writer: WriteCoordinator,
    search: ErasureSearch,
    options: RequestOptions,
    arguments: object,
    author: Author,
) -> EraseResult:
    """`arguments` are the filter or the keys, as they were given."""
    change = _EraseChange(search)
    call = WriteRequest(
        change, **options, fingerprint=compute_fingerprint("erase", arguments), author=author
    )
    with context.clustering_mutex, ExitStack() as afterwards:
        afterwards.callback(context.runtime.memory.evict_owner, context.current().incarnation)
        run_service(context, partial(_search_ahead, search))
        written = writer.write(call)
        # The write may have loaded the table anew.
        afterwards.callback(context.runtime.memory.evict_owner, context.current().incarnation)
        erasure = _prepare(context, search) if written.duplicate else change.erasure
        # First, since the data files are what tells the rows' keys to a second run.
        parts = _staged_holders(erasure)
        for transaction, part in parts:
            StagedFiles(context.storage).remove_part(transaction, part)
        run_service(context, partial(erasure.remove_files, commit=written.requested_time))
        rebuild_indexes(context)
    return _result(written, erasure, parts)


def dry_run_erase(context: TableContext, search: ErasureSearch) -> EraseResult:
    erasure = _prepare(context, search, dry_run=True)
    counts = erasure.plan().counts
    return _result(WriteResult(None, None, *counts), erasure, _staged_holders(erasure))


def _search_ahead(search: ErasureSearch, context: TableContext) -> None:
    """Most of the reading is done here, where no write waits for it."""
    roll_back_dead_writes(context, context.current())
    target = _target(context, Snapshot(context.current()))
    memory = context.runtime.memory
    with memory.reserve_once(memory.working_bytes):
        search.run(target, stored_files(list_folders(context.storage)))


def _prepare(context: TableContext, search: ErasureSearch, *, dry_run: bool = False) -> Erasure:
    def attempt(snapshot: Snapshot) -> Erasure:
        return Erasure.prepare(_target(context, snapshot), search, dry_run=dry_run)

    return with_retries(context, attempt, may_hold_lock=not dry_run)


def _target(context: TableContext, snapshot: Snapshot) -> WriteTarget:
    return WriteTarget(context, snapshot, snapshot.schema)


def _staged_holders(erasure: Erasure) -> list[tuple[str, str]]:
    context = erasure.target.context
    target = _target(context, Snapshot(context.current()))  # the plan's files may be cleaned by now
    files, now = StagedFiles(context.storage), target.snapshot.checkpoint

    def holds(transaction: str, part: str) -> bool:
        try:
            tables = (as_stored(target, rows, now) for rows in files.tables(transaction, part))
            return any(erasure.findings.occur_in(target, rows) for rows in tables)
        except NotFoundError:
            return False
        except (*UNREADABLE, InvalidRequestError):
            return True

    return [one for one in files.all_parts() if holds(*one)]


def _result(written: WriteResult, erasure: Erasure, parts: list[tuple[str, str]]) -> EraseResult:
    warnings = tuple(_warnings(erasure, sorted({transaction for transaction, _ in parts})))
    return EraseResult(
        **asdict(replace(written, warnings=(*warnings, *written.warnings))),
        num_files=len(erasure.findings.holders) + len(parts),
        earliest_retained=erasure.target.context.current().history.earliest_retained or None,
    )


def _warnings(erasure: Erasure, transactions: list[str]) -> Iterator[str]:
    target = erasure.target
    for name in transactions:
        yield f'the transaction "{name}" loses the parts that hold the rows'
    if erasure.committed:
        yield "all history before the erasure expires"
    if target.config.partition_by:
        yield "out of reach: the names of partition folders, which the timeline repeats"
    if not target.context.storage.is_local:
        yield "out of reach: old object versions and soft-deleted objects that the store keeps"
    yield "out of reach: backups, dropped tables in the trash, and other servers' caches"
