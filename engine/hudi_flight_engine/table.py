"""The front door: one Hudi table."""

from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from functools import cache, partial
from typing import Unpack

import pyarrow as pa

from hudi_flight_engine.cdc.changes import open_changes
from hudi_flight_engine.cdc.feed import Feed
from hudi_flight_engine.commit.context import TableContext
from hudi_flight_engine.commit.idempotency import WriteResult
from hudi_flight_engine.config.property_rules import TableDefinition
from hudi_flight_engine.config.table_config import ADOPTED
from hudi_flight_engine.read import description
from hudi_flight_engine.read.description import Description, SliceFiles, TimelineEntry
from hudi_flight_engine.read.plan import Filter, ReadRequest, ScanSplit, plan_read
from hudi_flight_engine.read.scan import Scan, open_scan
from hudi_flight_engine.runtime.forking import init_per_process
from hudi_flight_engine.runtime.runtime import Runtime
from hudi_flight_engine.runtime.spool import RowData, RowSource, spool_stream
from hudi_flight_engine.services.archive import ArchiveResult, archive
from hudi_flight_engine.services.clean import CleanResult, clean
from hudi_flight_engine.services.cluster import ClusteringResult, cluster
from hudi_flight_engine.services.erase import EraseResult, dry_run_erase, erase
from hudi_flight_engine.services.erase_search import ErasureSearch
from hudi_flight_engine.services.index import IndexResult, apply_index_properties, update_indexes
from hudi_flight_engine.services.restore import restore
from hudi_flight_engine.services.retry import run_service, with_retries
from hudi_flight_engine.services.savepoint import SavepointResult, remove_savepoint, savepoint
from hudi_flight_engine.services.scheduling import CompactionRequests
from hudi_flight_engine.services.verify.checks import verify
from hudi_flight_engine.services.verify.report import Verification
from hudi_flight_engine.staging import StagedTransactions
from hudi_flight_engine.storage.base import Storage
from hudi_flight_engine.storage.locations import Location, folder_name, open_storage
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.timeline.table_properties import read_properties
from hudi_flight_engine.timeline.times import TimeLike
from hudi_flight_engine.transaction import Derive, Derived
from hudi_flight_engine.write.by_filter import plan_delete_where, plan_update
from hudi_flight_engine.write.compactor import CompactionResult
from hudi_flight_engine.write.coordinator import WriteCoordinator
from hudi_flight_engine.write.definition import Alteration, alter_table, create_table
from hudi_flight_engine.write.request import (
    ANONYMOUS_AUTHOR,
    Advance,
    Author,
    CommitOptions,
    RequestOptions,
    SchemaOptions,
    WriteOptions,
    WriteRequest,
    WriteRows,
    rows_call,
)
from hudi_flight_engine.write.stream import BatchWrite, StreamResult
from hudi_flight_engine.write.upsert import plan_delete_keys

Names = str | Sequence[str]


class Table:
    """Safe across threads and forks. Every call sees what any writer has committed by then.

    Keep the object: it holds what makes later calls fast. Each write is one commit, or none.
    """

    def __init__(self, storage: Storage, runtime: Runtime | None = None) -> None:
        """Use `open` or `create`."""
        self._context = TableContext(storage, runtime or _default_runtime())
        self._writers = _Writers(self._context)
        self._author = ANONYMOUS_AUTHOR

    @classmethod
    def open(
        cls,
        location: Location,
        *,
        storage_options: Mapping[str, str] | None = None,
        runtime: Runtime | None = None,
    ) -> "Table":
        table = cls(_storage(location, storage_options, runtime), runtime)
        table._context.loader.read_config()
        return table

    @staticmethod
    def exists(location: Location, *, storage_options: Mapping[str, str] | None = None) -> bool:
        return read_properties(open_storage(location, storage_options)) is not None

    @classmethod
    def create(
        cls,
        location: Location,
        schema: pa.Schema,
        *,
        type: str = "mor",
        key: Names = (),
        partition_by: Names = (),
        ordering: Names = (),
        global_keys: bool = False,
        table_version: int = 9,
        properties: Mapping[str, str] | None = None,
        storage_options: Mapping[str, str] | None = None,
        runtime: Runtime | None = None,
        author: Author = ANONYMOUS_AUTHOR,
    ) -> "Table":
        """Make a table, named after its folder. `author` is that of its first commit only."""
        layout = TableDefinition(
            folder_name(location),
            type,
            table_version,
            _listed(key),
            _listed(partition_by),
            _listed(ordering),
            global_keys,
        )
        table = cls(_storage(location, storage_options, runtime), runtime)
        create_table(table._context, layout, schema, properties or {}, author.name)
        apply_index_properties(table._context, properties or {})
        return table

    def on_behalf_of(self, author: Author) -> "Table":
        """The same table, with all its warm state, as a handle whose writes are this author's."""
        handle = copy(self)
        handle._author = author
        return handle

    def scan(
        self,
        *,
        query: str = "snapshot",
        as_of: TimeLike | None = None,
        start: TimeLike | None = None,
        end: TimeLike | None = None,
        columns: Sequence[str] | None = None,
        filter: Filter | None = None,
        limit: int | None = None,
        meta_fields: bool = False,
        part: str | ScanSplit | None = None,
    ) -> Scan:
        """Plan a `snapshot`, `read_optimized`, `incremental` or `changes` read. No row is read."""
        split = ScanSplit.parse(part) if isinstance(part, str) else part
        request = ReadRequest(query, as_of, start, end, columns, filter, limit, meta_fields, split)
        context = self._context
        if query == "changes":
            return open_changes(context.current(), request, context.runtime, context.current)
        return open_scan(context.current(), request, context.runtime, context.current)

    def follow(
        self,
        *,
        query: str = "changes",
        start: TimeLike | None = None,
        resume: bool = False,
        columns: Sequence[str] | None = None,
        filter: Filter | None = None,
        meta_fields: bool = False,
    ) -> Feed:
        """Commits as they come. With `resume`, `start` must be a checkpoint of this very table."""
        request = ReadRequest(query, None, start, None, columns, filter, None, meta_fields)
        context = self._context
        return Feed(request, resume, context.runtime, context.current, context.watcher)

    def append(self, data: RowSource, **options: Unpack[WriteOptions]) -> WriteResult:
        """Add rows without looking their keys up, so a key may come to be there twice."""
        return self._write_rows("append", data, False, options)

    def upsert(
        self, data: RowSource, *, partial: bool = False, **options: Unpack[WriteOptions]
    ) -> WriteResult:
        """Insert or replace rows by key. With `partial`, columns not sent keep their values."""
        return self._write_rows("upsert", data, partial, options)

    def overwrite(self, data: RowSource, **options: Unpack[WriteOptions]) -> WriteResult:
        """Replace the partitions that the rows belong to."""
        return self._write_rows("overwrite", data, False, options)

    def overwrite_table(self, data: RowSource, **options: Unpack[WriteOptions]) -> WriteResult:
        """Replace every row."""
        return self._write_rows("overwrite_table", data, False, options)

    def delete(self, data: RowSource, **options: Unpack[CommitOptions]) -> WriteResult:
        """Delete by the rows' keys. If they have an ordering value, a newer row stays."""
        with spool_stream(data, self._context.runtime.memory) as rows:
            return self._writers.coordinator.write(
                WriteRequest.of(WriteRows("delete", rows), self._author, options, "delete", rows)
            )

    def delete_keys(
        self, keys: Sequence[tuple[str, str | None]], **options: Unpack[CommitOptions]
    ) -> WriteResult:
        """Delete by record key and partition path, as the meta columns spell them."""
        plan = partial(plan_delete_keys, keys=keys)
        return self._writers.coordinator.write(
            WriteRequest.of(plan, self._author, options, "delete_keys", keys)
        )

    def delete_where(self, filter: Filter, **options: Unpack[CommitOptions]) -> WriteResult:
        plan = partial(plan_delete_where, condition=filter)
        return self._writers.coordinator.write(
            WriteRequest.of(plan, self._author, options, "delete_where", filter)
        )

    def update(
        self, set: Mapping[str, str], filter: Filter | None = None, **options: Unpack[CommitOptions]
    ) -> WriteResult:
        """Give columns the values of SQL expressions, in the rows that match."""
        plan = partial(plan_update, values=set, condition=filter)
        return self._writers.coordinator.write(
            WriteRequest.of(plan, self._author, options, "update", set, filter)
        )

    def write_derived(
        self,
        derive: Derive,
        *,
        needed_bytes: int = 0,
        request_id: str | None = None,
        fingerprint: str = "",
    ) -> WriteResult:
        """Write what follows from the table's rows. If they change first, derive it again.

        With a `request_id`, the `fingerprint` must differ between any two different requests.
        """
        plan = Derived(derive, needed_bytes, self._context.runtime)
        return self._writers.coordinator.write(
            WriteRequest.of(plan, self._author, {"request_id": request_id}, "derive", fingerprint)
        )

    def write_batches(
        self,
        operation: str,
        data: RowData,
        batches: Sequence[tuple[int, int | None]],
        *,
        writer_id: str | None = None,
        message: str | None = None,
        partial: bool = False,
        **options: Unpack[SchemaOptions],
    ) -> Iterator[StreamResult]:
        """Apply the batches in `data`, each given as its number of rows and its sequence, in order.

        They share a commit where they can. Each commit is made when its result is asked for.
        """
        rows = WriteRows(operation, data, partial, **options)
        return BatchWrite(
            self._context, self._writers.coordinator, rows, writer_id, message, self._author
        ).run(batches)

    def restore(
        self, as_of: TimeLike, *, dry_run: bool = False, **options: Unpack[CommitOptions]
    ) -> WriteResult:
        """Make the rows what they were at that time, with one new commit. History stays."""
        return restore(
            self._context, self._writers.coordinator, as_of, dry_run, options, self._author
        )

    def erase(
        self,
        filter: Filter | None = None,
        *,
        keys: Sequence[tuple[str, str | None]] | None = None,
        dry_run: bool = False,
        **options: Unpack[RequestOptions],
    ) -> EraseResult:
        """Delete rows and every stored version of them. If there are any, history expires."""
        context = self._context
        search = ErasureSearch(filter, keys, context.runtime.clock())
        if dry_run:
            return dry_run_erase(context, search)
        return erase(
            context, self._writers.coordinator, search, options, (filter, keys), self._author
        )

    def begin(self, transaction: str | None = None) -> str:
        """Open a staged transaction, and return its id."""
        return self._writers.staging.begin(transaction)

    def stage(
        self,
        transaction: str,
        operation: str,
        data: RowSource,
        *,
        partial: bool = False,
        **options: Unpack[SchemaOptions],
    ) -> str:
        """Store rows for a later `commit`, from any process, and return the part's id."""
        with spool_stream(data, self._context.runtime.memory) as rows:
            return self._writers.staging.stage(
                transaction, WriteRows(operation, rows, partial, **options)
            )

    def commit(
        self,
        transaction: str,
        parts: Sequence[str],
        *,
        message: str | None = None,
        writer_id: str | None = None,
        sequence: int | None = None,
        advance: Advance | None = None,
    ) -> WriteResult:
        """Write these parts, in this order, as one commit. Other parts are thrown away."""
        options = CommitOptions(
            message=message, writer_id=writer_id, sequence=sequence, advance=advance
        )
        return self._writers.staging.commit(transaction, _listed(parts), options, self._author)

    def abort(self, transaction: str) -> None:
        self._writers.staging.abort(transaction)

    def compact(self, *, wait: bool = True) -> CompactionResult:
        """Merge all logs into base files. Without `wait`, returns once that is planned."""
        return self._writers.compactions.run() if wait else self._writers.compactions.start()

    def await_compaction(self) -> None:
        """Wait until none is running. Raises the error of one that was not waited for."""
        self._writers.compactions.wait()

    def adopt(self, *, undo: bool = False) -> None:
        """Let background services work on a table that another engine made, or stop them."""
        self.alter(properties={ADOPTED: "false" if undo else "true"})
        if not undo:
            self._writers.coordinator.maintainer.start()

    def stop_maintenance(self) -> None:
        """Wait for this object's background work, and start no more, as before a drop."""
        self._writers.coordinator.maintainer.stop()
        self._writers.compactions.stop()

    def verify(self) -> Verification:
        """Read the whole table, and report damage and duplicate keys. Nothing is changed."""
        return verify(self._context.storage, self._context.runtime)

    def cluster(self, *, sort_by: Names = ()) -> ClusteringResult:
        """Put the rows of each partition's small file groups together, sorted if asked."""
        return cluster(self._context, _listed(sort_by))

    def index(self, build: Names | None = None, *, drop: Names = ()) -> IndexResult:
        """Build indexes of the metadata table, anew if they are there, or drop them.

        With no argument, it builds the statistics and any record index that the table has.
        """
        return update_indexes(
            self._context, None if build is None else _listed(build), _listed(drop)
        )

    def clean(
        self,
        *,
        retain_commits: int | None = None,
        retain_hours: float | None = None,
        dry_run: bool = False,
    ) -> CleanResult:
        """Delete the files of old history. Arguments that are given replace the table's policy."""
        work = partial(
            clean, retain_commits=retain_commits, retain_hours=retain_hours, dry_run=dry_run
        )
        return work(self._context) if dry_run else run_service(self._context, work)

    def archive(self) -> ArchiveResult:
        """Move old instants off the active timeline. They stay readable until they are cleaned."""
        return run_service(self._context, archive)

    def savepoint(
        self, as_of: TimeLike | None = None, *, message: str | None = None
    ) -> SavepointResult:
        """Keep the snapshot of this time, or the latest one, from being cleaned."""
        return run_service(self._context, partial(savepoint, as_of=as_of, message=message))

    def remove_savepoint(self, as_of: TimeLike) -> SavepointResult:
        return run_service(self._context, partial(remove_savepoint, as_of=as_of))

    def alter(
        self,
        *,
        add: Mapping[str, pa.DataType] | None = None,
        drop: Sequence[str] = (),
        rename: Mapping[str, str] | None = None,
        retype: Mapping[str, pa.DataType] | None = None,
        move: Mapping[str, str | None] | None = None,
        properties: Mapping[str, str | None] | None = None,
    ) -> tuple[str, ...]:
        """Change columns and properties without rewriting any file. Returns warnings."""
        change = Alteration(add, _listed(drop), rename, retype, move, properties or {})
        warnings = with_retries(
            self._context, partial(alter_table, self._context, change, self._author.name)
        )
        apply_index_properties(self._context, change.properties)
        return warnings

    def describe(self) -> Description:
        snapshot, maintainer = (
            Snapshot(self._context.current()),
            self._writers.coordinator.maintainer,
        )
        return description.describe(snapshot, maintainer.last_error, maintainer.warnings(snapshot))

    def backlog(self) -> dict[str, int]:
        """As in `describe`, but as of this object's last call, and so with no look at storage."""
        state = self._context.loader.last_seen
        found = description.backlog(Snapshot(state)) if state else {}
        return found | {
            "failing_tables": int(self._writers.coordinator.maintainer.last_error is not None)
        }

    def timeline(
        self, *, archived: bool = False, pending: bool = False, limit: int | None = None
    ) -> list[TimelineEntry]:
        """Oldest first; with a limit, the newest instants."""
        history = self._context.current().history
        return description.timeline_entries(
            history, archived=archived, pending=pending, limit=limit
        )

    def file_slices(
        self, *, as_of: TimeLike | None = None, filter: Filter | None = None
    ) -> list[SliceFiles]:
        """The files of the partitions that may hold matching rows."""
        request = ReadRequest(as_of=as_of, filter=filter)
        plan = plan_read(self._context.current(), request, self._context.runtime)
        return plan.list_files()

    def partitions(
        self, *, as_of: TimeLike | None = None, filter: Filter | None = None
    ) -> list[str]:
        slices = self.file_slices(as_of=as_of, filter=filter)
        return list(dict.fromkeys(one.partition_path for one in slices))

    def _write_rows(
        self, operation: str, data: RowSource, partial: bool, options: WriteOptions
    ) -> WriteResult:
        with spool_stream(data, self._context.runtime.memory) as rows:
            return self._writers.coordinator.write(
                rows_call(self._author, operation, rows, partial, options)
            )


class _Writers:
    """What writes to one table in this process. A forked child gets its own."""

    def __init__(self, context: TableContext) -> None:
        self._context = context
        init_per_process(self._start)

    def _start(self) -> None:
        self.coordinator = WriteCoordinator(self._context)
        self.staging = StagedTransactions(self._context, self.coordinator)
        self.compactions = CompactionRequests(self._context, self.coordinator.maintainer)


@cache
def _default_runtime() -> Runtime:
    return Runtime()


def _storage(
    location: Location, options: Mapping[str, str] | None, runtime: Runtime | None
) -> Storage:
    return open_storage(location, options, single_writer=bool(runtime and runtime.single_writer))


def _listed(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
