"""Erasure: deleting rows, and every stored version of them.

1. Search all files, those of the extended history too, for the rows (`erase_search`).
2. Commit a rewrite of each live file slice that holds a version of them.
3. Delete the staged parts and the old files that hold them, which expires earlier history.
4. Build the indexes anew.

After a failure at any point, running the same erasure again finishes it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence, Set
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial

import pyarrow as pa

from hudi_flight_engine.arrow.arrays import Mask
from hudi_flight_engine.commit.conflicts import RetryableConflictError
from hudi_flight_engine.commit.context import TableContext
from hudi_flight_engine.commit.idempotency import WriteResult
from hudi_flight_engine.commit.rollback import is_dead, may_roll_back, roll_back_dead_writes
from hudi_flight_engine.errors import ConflictError, InvalidRequestError, NotFoundError
from hudi_flight_engine.format.file_names import LogName
from hudi_flight_engine.metadata.indexes import MaintainedIndexes
from hudi_flight_engine.metadata.partitions import declared_indexes
from hudi_flight_engine.read.file_group_reader import open_slice
from hudi_flight_engine.schema.columns import RECORD_KEY
from hudi_flight_engine.services.cache_trimming import clear_caches
from hudi_flight_engine.services.clean import clean, finish_cleans
from hudi_flight_engine.services.erase_search import (
    UNREADABLE_ERRORS,
    ErasureSearch,
    RecordKeySet,
    SearchResult,
    StoredFile,
    parse_stored_files,
    to_table_schema,
)
from hudi_flight_engine.services.index import rebuild_indexes
from hudi_flight_engine.storage.base import Storage
from hudi_flight_engine.timeline.commit_metadata import RowCounts
from hudi_flight_engine.timeline.extended_history import MOVED_FOLDER, moved_path
from hudi_flight_engine.timeline.file_system_view import (
    FileListing,
    FileSlice,
    FileSystemView,
    list_folders,
    merge_file_listings,
)
from hudi_flight_engine.timeline.instants import CLEAN, COMPACTION
from hudi_flight_engine.timeline.retention import savepointed_paths, snapshot_paths
from hudi_flight_engine.timeline.snapshot import InstantRange, Snapshot
from hudi_flight_engine.timeline.state import TableState
from hudi_flight_engine.write.committer import CompactionPendingError
from hudi_flight_engine.write.coordinator import WriteCoordinator
from hudi_flight_engine.write.plan import FileGroupEdit, WritePlan, WriteTarget
from hudi_flight_engine.write.recovery import run_service, with_retries
from hudi_flight_engine.write.request import (
    Author,
    RequestOptions,
    ServiceChange,
    WriteRequest,
    compute_fingerprint,
)
from hudi_flight_engine.write.staged_files import StagedFiles

_CACHE_WARNING = "out of reach: this server's disk cache, which cannot be changed; see its log"


@dataclass(frozen=True)
class EraseResult(WriteResult):
    """What an erasure deleted. Its `warnings` say which copies were out of reach."""

    num_files: int = 0
    """How many files held a version of the rows, staged parts included."""
    earliest_retained: str | None = None
    """The earliest time that can still be read; None if no history has expired."""


def erase(
    context: TableContext,
    coordinator: WriteCoordinator,
    search: ErasureSearch,
    options: RequestOptions,
    arguments: object,
    author: Author,
) -> EraseResult:
    """Erase the rows that `search` finds.

    `arguments` are the filter or the keys as they were given, for the request's fingerprint.
    """
    change = _EraseChange(search)
    request = WriteRequest(
        change, **options, fingerprint=compute_fingerprint("erase", arguments), author=author
    )
    with context.clustering_mutex, ExitStack() as on_failure:
        on_failure.callback(clear_caches, context)  # they hold copies of the rows too
        run_service(context, partial(_search_in_advance, search))
        written = coordinator.write(request)
        erasure = _prepare(context, search) if written.duplicate else change.erasure
        # Staged parts go first: a second run could not find them once the data files are gone.
        parts = _find_staged_parts(erasure)
        for transaction, part in parts:
            StagedFiles(context.storage).remove_part(transaction, part)
        StagedFiles(context.storage).remove_workspaces()  # they may hold copies of the rows
        run_service(context, partial(erasure.remove_files, commit=written.requested_time))
        rebuild_indexes(context)
        on_failure.pop_all()
    if not clear_caches(context):
        written = replace(written, warnings=(*written.warnings, _CACHE_WARNING))
    return _build_result(written, erasure, parts)


def dry_run_erase(context: TableContext, search: ErasureSearch) -> EraseResult:
    """Report what `erase` would do, and change nothing."""
    erasure = _prepare(context, search, dry_run=True)
    counts = erasure.plan().counts
    return _build_result(WriteResult(None, None, *counts), erasure, _find_staged_parts(erasure))


class _EraseChange(ServiceChange):
    """The commit of an erasure. `erasure` is what its last attempt found."""

    erasure: _Erasure

    def __init__(self, search: ErasureSearch) -> None:
        self._search = search

    def plan(self, target: WriteTarget) -> WritePlan:
        self.erasure = _Erasure.prepare(target, self._search)
        return self.erasure.plan()


@dataclass(frozen=True)
class _Erasure:
    """One attempt's findings: the commit that it needs, and the files to delete afterwards."""

    target: WriteTarget
    found: SearchResult
    committed: list[StoredFile]
    """The data files that hold the rows, and that only a clean may delete."""
    uncommitted: list[StoredFile]
    """The other files that hold them: change logs, and what failed writes left."""

    @classmethod
    def prepare(
        cls, target: WriteTarget, search: ErasureSearch, *, dry_run: bool = False
    ) -> _Erasure:
        """Search the table's files, and refuse if anything would keep a copy of the rows."""
        state = target.snapshot.state
        listed = list_folders(state.storage)
        everywhere = _with_moved_files(state.storage, listed)
        _check_no_pending_writes(target.context, state, dry_run=dry_run)
        found = search.run(target, parse_stored_files(everywhere))

        known = {file.path for file in state.files_in(everywhere).all_files()}
        paths = {file.path for file in found.files_with_rows}
        _check_not_savepointed(state, state.files_in(listed), paths)
        committed = [file for file in found.files_with_rows if file.path in known]
        uncommitted = [file for file in found.files_with_rows if file.path not in known]
        return cls(target, found, committed, uncommitted)

    def plan(self) -> WritePlan:
        """Plan the commit that rewrites every live file slice that holds a version of the rows."""
        target, to_delete = self.target, self.found.to_delete
        slices = {one.group: one for one in target.snapshot.all_slices()}
        groups = {
            file.group
            for file in self.found.files_with_rows
            if file.group in slices and _is_part_of(file, slices[file.group])
        }
        rewritten = [slices[group] for group in sorted(groups)]
        edits = [
            FileGroupEdit(
                *one.group,
                one,
                outdated=partial(_mark_rows, to_delete, one.partition),
                logs_changes=False,
            )
            for one in rewritten
        ]
        deletes = sum(target.runtime.map(partial(_count_rows, target, to_delete), rewritten))
        # Indexes cannot be searched. A commit drops those that will not be built anew.
        config, schema = target.config, target.schema
        maintained = MaintainedIndexes.load(target.context.storage, config, schema).names
        is_needed = bool(self.committed or declared_indexes(config, maintained))
        return WritePlan("DELETE", edits, RowCounts(deletes=deletes), even_if_empty=is_needed)

    def remove_files(self, context: TableContext, commit: str | None) -> None:
        """Delete the old files that hold the rows, which expires all history before `commit`.

        That commit carried the plan out: just now, or before a failure cut the erasure short.
        """
        live = {file.path for one in Snapshot(context.current()).all_slices() for file in one.files}
        context.storage.delete(file.path for file in self.uncommitted)
        context.storage.delete(moved_path(file.path) for file in self.uncommitted)
        old = [one for one in self.committed if one.name.instant < (commit or "")]
        old = [one for one in old if one.path not in live]
        if commit and old:
            clean(context, retain_commits=1, up_to=commit)
        else:  # a clean that was cut short may have left versions that the filter does not match
            finish_cleans(context)
        _check_gone(context, old)


def _search_in_advance(search: ErasureSearch, context: TableContext) -> None:
    """Do most of the reading before the write is queued, so that no other write waits for it."""
    roll_back_dead_writes(context, context.current())
    target = WriteTarget(context, Snapshot(context.current()))
    memory = context.runtime.memory
    with memory.reserve_once(memory.working_bytes):
        search.run(target, _list_stored_files(context.storage))


def _list_stored_files(storage: Storage) -> list[StoredFile]:
    return parse_stored_files(_with_moved_files(storage, list_folders(storage)))


def _with_moved_files(storage: Storage, in_place: FileListing) -> FileListing:
    """Add the extended history. It is listed second, so a file on its way is not missed."""
    return merge_file_listings(in_place, list_folders(storage, MOVED_FOLDER))


def _prepare(context: TableContext, search: ErasureSearch, *, dry_run: bool = False) -> _Erasure:
    """Run `_Erasure.prepare` on the latest snapshot, outside the write queue."""

    def attempt(snapshot: Snapshot) -> _Erasure:
        return _Erasure.prepare(WriteTarget(context, snapshot), search, dry_run=dry_run)

    return with_retries(context, attempt, may_hold_lock=not dry_run)


def _check_no_pending_writes(context: TableContext, planned: TableState, *, dry_run: bool) -> None:
    """Raise if any of the files that were just listed may still be being written."""
    now = context.current()
    if now.timeline.commits != planned.timeline.commits:
        raise RetryableConflictError("another writer committed while the files were being listed")
    for time, instant in now.timeline.pending.items():
        # A real run finishes or rolls back these itself.
        would_be_settled = dry_run and (
            instant.action == COMPACTION
            or (is_dead(context, now, instant) and may_roll_back(context, now, time))
        )
        if instant.action != CLEAN and not would_be_settled:
            error = (
                CompactionPendingError if instant.action == COMPACTION else RetryableConflictError
            )
            raise error(f"the {instant.action} {time} is pending, and may hold copies of the rows")


def _check_not_savepointed(state: TableState, view: FileSystemView, paths: Set[str]) -> None:
    if paths.isdisjoint(savepointed_paths(state, view)):
        return

    def keeps_one(time: str) -> bool:
        return not paths.isdisjoint(
            snapshot_paths(view, Snapshot(state, InstantRange(requested=time)))
        )

    times = sorted(state.timeline.savepoints)
    named = ", ".join(list(filter(keeps_one, times)) or times)
    raise InvalidRequestError(
        f"a savepoint keeps files that hold these rows; remove it first ({named})"
    )


def _is_part_of(file: StoredFile, current: FileSlice) -> bool:
    """Whether a file is part of a live slice, for us or for Spark.

    Spark's listings also give a slice its change logs, and the logs of failed writes.
    """
    if isinstance(file.name, LogName) and file.name.instant >= current.base_instant:
        return True
    return any(file.path == one.path for one in current.files)


def _mark_rows(to_delete: RecordKeySet, partition: str, rows: pa.Table) -> Mask:
    return to_delete.has(partition, rows[RECORD_KEY])


def _count_rows(target: WriteTarget, to_delete: RecordKeySet, one: FileSlice) -> int:
    pieces = open_slice(target.reader, one, [RECORD_KEY])
    return sum(
        int(_mark_rows(to_delete, one.partition, rows).sum()) for piece in pieces for rows in piece
    )


def _check_gone(context: TableContext, files: Sequence[StoredFile]) -> None:
    """Raise if any of these files, which the clean should have deleted, is still there."""
    if not files:
        return
    present = {one.path for one in _list_stored_files(context.storage)}
    for file in files:
        if file.path in present:
            raise ConflictError(
                f"the rows are deleted, but a write or savepoint that began meanwhile keeps "
                f"{file.path}; erase them again"
            )


def _find_staged_parts(erasure: _Erasure) -> list[tuple[str, str]]:
    """Find the parts of staged transactions that hold the rows, each with its transaction."""
    context = erasure.target.context
    # On a new snapshot, since the files that the erasure was planned on may be cleaned by now.
    target = WriteTarget(context, Snapshot(context.current()))
    files, now = StagedFiles(context.storage), target.snapshot.checkpoint

    def holds(transaction: str, part: str) -> bool:
        try:
            tables = (
                to_table_schema(target, rows, now) for rows in files.tables(transaction, part)
            )
            return any(erasure.found.matches_any(target, rows) for rows in tables)
        except NotFoundError:
            return False
        except (*UNREADABLE_ERRORS, InvalidRequestError):
            return True

    return [one for one in files.all_parts() if holds(*one)]


def _build_result(
    written: WriteResult, erasure: _Erasure, parts: list[tuple[str, str]]
) -> EraseResult:
    warnings = tuple(_list_warnings(erasure, sorted({transaction for transaction, _ in parts})))
    return EraseResult(
        **asdict(replace(written, warnings=(*warnings, *written.warnings))),
        num_files=len(erasure.found.files_with_rows) + len(parts),
        earliest_retained=erasure.target.context.current().extended_history().earliest,
    )


def _list_warnings(erasure: _Erasure, transactions: list[str]) -> Iterator[str]:
    target = erasure.target
    for name in transactions:
        yield f'the transaction "{name}" loses the parts that hold the rows'
    if erasure.committed:
        yield "all history before the erasure expires"
    if target.config.partition_by:
        yield "out of reach: the names of partition folders, which the timeline repeats"
    if not target.context.storage.is_local:
        yield "out of reach: old object versions and soft-deleted objects that the store keeps"
    yield "out of reach: backups, dropped tables in the trash, and other servers' memory"
