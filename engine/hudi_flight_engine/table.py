"""`Table`, the engine's public interface. Each method hands its work to one module below."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cache, partial
from itertools import chain, islice
from typing import TypeVar, Unpack, cast

import pyarrow as pa

from hudi_flight_engine.cdc.changes import open_changes
from hudi_flight_engine.cdc.feed import Feed
from hudi_flight_engine.commit.context import TableContext
from hudi_flight_engine.commit.idempotency import IdempotencyLog, WriteResult
from hudi_flight_engine.config.property_rules import TableDefinition
from hudi_flight_engine.config.table_config import ADOPTED
from hudi_flight_engine.errors import AlreadyExistsError
from hudi_flight_engine.iceberg.export import IcebergExporter, IcebergMetadata
from hudi_flight_engine.read import description
from hudi_flight_engine.read.description import Description, SliceFiles, TimelineEntry
from hudi_flight_engine.read.lookup import open_read
from hudi_flight_engine.read.plan import Filter, LatestReader, ScanRequest, ScanSplit, plan_read
from hudi_flight_engine.read.scan import Scan
from hudi_flight_engine.read.table_size import TableSize, measure_table
from hudi_flight_engine.runtime.forking import init_per_process
from hudi_flight_engine.runtime.runtime import Runtime
from hudi_flight_engine.runtime.spool import RowData, RowSource, Spool, spool_stream
from hudi_flight_engine.schema.attributes import AttributeChanges
from hudi_flight_engine.schema.coercion import UntypedColumnError
from hudi_flight_engine.schema.labels import has_labels
from hudi_flight_engine.services.archive import ArchiveResult, archive
from hudi_flight_engine.services.cache_trimming import clear_caches, keep_trimming, trim_caches
from hudi_flight_engine.services.clean import CleanResult, clean
from hudi_flight_engine.services.clone.claim import discard_unfinished_clone
from hudi_flight_engine.services.clone.table_copy import CloneResult, clone
from hudi_flight_engine.services.cluster import ClusteringResult, cluster
from hudi_flight_engine.services.erase import EraseResult, dry_run_erase, erase
from hudi_flight_engine.services.erase_search import ErasureSearch
from hudi_flight_engine.services.index import IndexResult, apply_index_properties, update_indexes
from hudi_flight_engine.services.restore import (
    SavepointResult,
    remove_savepoint,
    restore,
    savepoint,
)
from hudi_flight_engine.services.scheduling import CompactionRequests, TableServiceScheduler
from hudi_flight_engine.services.verify.checks import verify
from hudi_flight_engine.services.verify.report import Verification
from hudi_flight_engine.staging import StagedTransactions
from hudi_flight_engine.storage.base import TableStorage
from hudi_flight_engine.storage.cached import disk_cache_of, without_disk_cache
from hudi_flight_engine.storage.locations import Location, folder_name, open_storage
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.timeline.table_properties import read_properties
from hudi_flight_engine.timeline.times import TimeLike
from hudi_flight_engine.write.append_spool import open_append_spool
from hudi_flight_engine.write.compactor import CompactionResult
from hudi_flight_engine.write.coordinator import (
    TransactionConflictError,
    WriteCoordinator,
    WriteQueue,
)
from hudi_flight_engine.write.definition import Alteration, alter_table, create_table
from hudi_flight_engine.write.inference import NewTypes, choose_inferred, infer_types, name_rows
from hudi_flight_engine.write.plan import WriteTarget
from hudi_flight_engine.write.recovery import FailedWriteCleaner, run_service, with_retries
from hudi_flight_engine.write.replacement import replace_table
from hudi_flight_engine.write.request import (
    ANONYMOUS_AUTHOR,
    Advance,
    Author,
    CommitOptions,
    DeleteByFilter,
    DeleteByKey,
    NoRows,
    RequestOptions,
    SchemaOptions,
    TableChange,
    UpdateByFilter,
    WriteOptions,
    WriteRequest,
    WriteRows,
)
from hudi_flight_engine.write.row_level import identify_rows
from hudi_flight_engine.write.stream import StreamResult, StreamWrite
from hudi_flight_engine.write.transaction import Transaction, TransactionRetries

Names = str | Sequence[str]
_Result = TypeVar("_Result")


class Table:
    """One Hudi table, on a disk or in an object store.

    Every call sees what any writer has committed by then, and each write is one commit or none.
    The object is safe to share between threads and across a fork. Keep it: its caches make later
    calls fast.
    """

    def __init__(self, storage: TableStorage, runtime: Runtime | None = None) -> None:
        """Use `open` or `create`."""
        self._context = TableContext(storage, runtime or _default_runtime())
        self.writers = TableWriters(self._context)
        """For the engine's own use."""
        self._latest_reader = LatestReader(self._context.runtime)
        self._iceberg = IcebergExporter(storage, self._context.runtime, self._context.current)
        self._author = ANONYMOUS_AUTHOR
        if disk_cache_of(storage):
            keep_trimming(self._context)

    @classmethod
    def open(
        cls,
        location: Location,
        *,
        storage_options: Mapping[str, str] | None = None,
        runtime: Runtime | None = None,
    ) -> "Table":
        """Open an existing table, or raise `NotFoundError`."""
        table = cls(_open_storage(location, storage_options, runtime), runtime)
        table._context.loader.read_config()
        return table

    @staticmethod
    def exists(location: Location, *, storage_options: Mapping[str, str] | None = None) -> bool:
        """Whether there is a table at this location."""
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
        """Make a table, named after its folder. `author` is that of its first commit only.

        The schema's metadata may hold comments, NOT NULL and defaults: see `ColumnAttributes`.
        """
        definition = TableDefinition(
            folder_name(location),
            type,
            table_version,
            _as_list(key),
            _as_list(partition_by),
            _as_list(ordering),
            global_keys,
        )
        table = cls(_open_storage(location, storage_options, runtime), runtime)
        context = table._context
        try:
            create_table(context, definition, schema, properties or {}, author.name)
        except AlreadyExistsError:
            if not discard_unfinished_clone(context.storage, context.runtime):
                raise
            create_table(context, definition, schema, properties or {}, author.name)
        apply_index_properties(context, properties or {})
        return table

    def on_behalf_of(self, author: Author) -> "Table":
        """Return a handle on this table whose writes are the author's. It shares all caches."""
        handle = copy(self)
        handle._author = author
        return handle

    # Reading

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
        keys: object = None,
        keep_missing: bool = False,
    ) -> Scan:
        """Plan a `snapshot`, `read_optimized`, `incremental` or `changes` read. No row is read.

        With `keys`, it gives the rows that `get` does, in the same order.
        """
        split = ScanSplit.parse(part) if isinstance(part, str) else part
        request = ScanRequest(
            query, as_of, start, end, columns, filter, limit, meta_fields, split, keys, keep_missing
        )
        return self._open_scan(request)

    def get(
        self,
        keys: object,
        *,
        columns: Sequence[str] | None = None,
        filter: Filter | None = None,
        as_of: TimeLike | None = None,
        keep_missing: bool = False,
        meta_fields: bool = False,
    ) -> pa.Table:
        """Read the rows of one key, of a list or array of keys, or of their columns by name.

        Rows come in the order of the keys. A key that is null or has no row gives none, or with
        `keep_missing` a row of nulls. A key of several columns is a tuple or a dict.
        """
        return self.scan(
            keys=[None] if keys is None else keys,
            keep_missing=keep_missing,
            columns=columns,
            filter=filter,
            as_of=as_of,
            meta_fields=meta_fields,
        ).to_arrow()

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
        """Follow commits as they come. With `resume`, `start` is a checkpoint of this table."""
        request = ScanRequest(query, None, start, None, columns, filter, None, meta_fields)
        context = self._context
        return Feed(request, resume, context.runtime, context.current, context.watcher)

    def export_iceberg(
        self,
        *,
        fallback: Location | None = None,
        storage_options: Mapping[str, str] | None = None,
        static: bool = False,
    ) -> IcebergMetadata:
        """Describe the latest commits as an Iceberg table, and write the files that this needs.

        If the table may not be written to, they go to the folder `fallback`, which tables can
        share. They last an hour, or with `static` until an hour after the table next changes.
        """
        return self._iceberg.export(fallback, storage_options, static)

    def clean_iceberg_files(
        self, *, fallback: Location | None = None, storage_options: Mapping[str, str] | None = None
    ) -> None:
        """Delete the files of `export_iceberg` that a call an hour ago found unused already."""
        self._iceberg.clean(fallback, storage_options)

    # Writing

    def append(self, data: RowSource, **options: Unpack[WriteOptions]) -> WriteResult:
        """Add rows without looking their keys up, so a key may come to be there twice."""
        return self._write_rows("append", data, False, options)

    def append_spool(self, schema: pa.Schema, **options: Unpack[SchemaOptions]) -> Spool:
        """Return a buffer that prepares a large `append` as rows are added. It changes nothing."""
        no_rows = pa.Table.from_batches([], schema)  # `empty_table` fails on a union
        return open_append_spool(self._context, WriteRows("append", no_rows, **options))

    def upsert_spool(self, schema: pa.Schema, **options: Unpack[SchemaOptions]) -> Spool:
        """Like `append_spool`, for an `upsert`. It prepares the rows only if the table is empty."""
        no_rows = pa.Table.from_batches([], schema)
        return open_append_spool(self._context, WriteRows("upsert", no_rows, **options))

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
            return self._write(self._name_rows(WriteRows("delete", rows)), options, "delete", rows)

    def delete_keys(
        self, keys: Sequence[tuple[str, str | None]], **options: Unpack[CommitOptions]
    ) -> WriteResult:
        """Delete by record key and partition path, as the meta columns spell them."""
        return self._write(DeleteByKey(keys), options, "delete_keys", keys)

    def delete_where(self, filter: Filter, **options: Unpack[CommitOptions]) -> WriteResult:
        """Delete the rows that match a filter."""
        return self._write(DeleteByFilter(filter), options, "delete_where", filter)

    def update(
        self, set: Mapping[str, str], filter: Filter | None = None, **options: Unpack[CommitOptions]
    ) -> WriteResult:
        """Give columns the values of SQL expressions, in the rows that match."""
        return self._write(UpdateByFilter(set, filter), options, "update", set, filter)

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

        They share a commit where they can. Later commits are made as their results are asked for.
        """

        def start(rows: WriteRows) -> Iterator[StreamResult]:
            coordinator = self.writers.coordinator
            stream = StreamWrite(self._context, coordinator, rows, writer_id, message, self._author)
            results = stream.run(batches)
            return chain(list(islice(results, 1)), results)

        return self._write_inferring(WriteRows(operation, data, partial, **options), start)

    # Transactions

    def identify_rows(self, rows: pa.Table) -> pa.Table:
        """Return the meta columns by which an upsert would match these rows with stored ones.

        Those are the record key and, unless keys are global, the partition path.
        """
        return identify_rows(self._write_target(), rows)

    def transaction(
        self,
        *,
        exclusive: bool = False,
        needed_bytes: int = 0,
        fingerprint: str = "",
        **options: Unpack[RequestOptions],
    ) -> Transaction:
        """Begin a transaction on the latest snapshot, for a write that depends on what it reads.

        An `exclusive` one reserves `needed_bytes` for its reads. With a `request_id`, the
        `fingerprint` must differ between any two different requests.
        """
        all_options = cast(CommitOptions, options)
        request = WriteRequest.create(NoRows(), self._author, all_options, "derive", fingerprint)
        return self._begin(request, exclusive, needed_bytes)

    def write_derived(
        self,
        derive: Callable[[str], RowSource],
        *,
        needed_bytes: int = 0,
        request_id: str | None = None,
        fingerprint: str = "",
    ) -> WriteResult:
        """Upsert rows that follow from the table's own, or append them if it has no key.

        `derive` is given the `part` by which to `scan` a snapshot, and must not write to the table.
        If another writer changes a row before the commit, it is called again.
        """
        retries, runtime = TransactionRetries(), self._context.runtime
        while True:
            try:
                with self.transaction(
                    exclusive=retries.needs_exclusive,
                    needed_bytes=needed_bytes,
                    request_id=request_id,
                    fingerprint=fingerprint,
                ) as transaction:
                    if earlier := transaction.earlier_result():
                        return earlier
                    snapshot = transaction.snapshot
                    part = ScanSplit.whole(snapshot, runtime.clock())
                    with spool_stream(derive(str(part)), runtime.memory) as rows:
                        operation = "upsert" if snapshot.config.key else "append"
                        transaction.add(WriteRows(operation, rows))
                        return transaction.commit()
            except TransactionConflictError as conflict:
                retries.note_conflict(conflict)

    def begin(self, transaction: str | None = None) -> str:
        """Open a staged transaction, and return its id."""
        return self.writers.staging.begin(transaction)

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
            change = WriteRows(operation, rows, partial, **options)
            stage = self.writers.staging.stage
            return self._write_inferring(change, lambda named: stage(transaction, named))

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
        return self.writers.staging.commit(transaction, _as_list(parts), options, self._author)

    def abort(self, transaction: str) -> None:
        """End a staged transaction without a commit, and throw its parts away."""
        self.writers.staging.abort(transaction)

    # Altering and undoing

    def alter(
        self,
        *,
        add: Mapping[str, pa.DataType] | None = None,
        drop: Sequence[str] = (),
        rename: Mapping[str, str] | None = None,
        retype: Mapping[str, pa.DataType] | None = None,
        move: Mapping[str, str | None] | None = None,
        comment: str | None = None,
        comments: Mapping[str, str | None] | None = None,
        not_null: Mapping[str, bool] | None = None,
        defaults: Mapping[str, str | None] | None = None,
        properties: Mapping[str, str | None] | None = None,
    ) -> tuple[str, ...]:
        """Change columns and properties. Returns warnings.

        `comment` is the table's, and an empty one removes it. No row is written, unless a column
        is added together with a default, which every stored row then gets, or an untyped column
        gets its type.
        """
        attributes = AttributeChanges(comment, comments or {}, not_null or {}, defaults or {})
        change = Alteration(add, _as_list(drop), rename, retype, move, attributes, properties or {})
        return self._alter(change)

    def choose_first_types(self, wanted: NewTypes) -> dict[str, pa.DataType]:
        """Return those of the types that a write may give to untyped columns, by dotted name."""
        return choose_inferred(self._write_target(), wanted)

    def give_first_types(self, types: Mapping[str, pa.DataType]) -> None:
        """Commit such types, on behalf of the write that needs them."""
        self._alter(Alteration(retype=types, is_inferred=True))

    def replace(
        self,
        data: RowData,
        definition: TableDefinition,
        properties: Mapping[str, str],
        *,
        read: Scan | None = None,
        **options: Unpack[WriteOptions],
    ) -> WriteResult:
        """Become the table that `create` would make for these rows, with them, in one commit.

        Raises `NewTableNeededError` if that takes another key, say. If the rows were worked out
        from a `read` of this table, a write since then is a `TransactionConflictError`.
        """
        request = WriteRequest.for_rows("overwrite_table", data, False, self._author, options)
        coordinator = self.writers.coordinator
        return replace_table(
            self._context, coordinator, request, data, definition, properties, read
        )

    def find_earlier_replacement(self, request_id: str, fingerprint: str) -> WriteResult | None:
        """Return the first result, if a `replace` with these two options would be a repeat."""
        options = WriteOptions(request_id=request_id, fingerprint=fingerprint)
        request = WriteRequest.for_rows(
            "overwrite_table", pa.table({}), False, self._author, options
        )
        snapshot = Snapshot(self._context.current())
        return self.writers.coordinator.find_earlier_result(request, snapshot)

    def restore(
        self, as_of: TimeLike, *, dry_run: bool = False, **options: Unpack[CommitOptions]
    ) -> WriteResult:
        """Make the rows what they were at that time, with one new commit. History stays."""
        return restore(
            self._context, self.writers.coordinator, as_of, dry_run, options, self._author
        )

    def clone(
        self,
        location: Location,
        *,
        as_of: TimeLike | None = None,
        storage_options: Mapping[str, str] | None = None,
    ) -> CloneResult:
        """Copy the table, as it is or as it was, to a new one that is named after its folder.

        `storage_options` are those of the new location. Until the copy is whole, no table is there.
        """
        target = without_disk_cache(_open_storage(location, storage_options, self._context.runtime))
        return clone(self._context, target, folder_name(location), as_of, self._author)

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
        coordinator = self.writers.coordinator
        result = erase(context, coordinator, search, options, (filter, keys), self._author)
        self._iceberg.delete_after_erasure()  # last, or a load could make them from the old files
        return result

    # Table services

    def compact(self, *, wait: bool = True) -> CompactionResult:
        """Merge all logs into base files. Without `wait`, returns once that is planned."""
        return self.writers.compactions.run() if wait else self.writers.compactions.start()

    def await_compaction(self) -> None:
        """Wait until no compaction runs. Raises the error of one that was not waited for."""
        self.writers.compactions.wait()

    def cluster(self, *, sort_by: Names = ()) -> ClusteringResult:
        """Put the rows of each partition's small file groups together, sorted if asked."""
        return cluster(self._context, _as_list(sort_by))

    def index(self, build: Names | None = None, *, drop: Names = ()) -> IndexResult:
        """Build indexes of the metadata table, anew if they are there, or drop them.

        With no argument, it builds the statistics and any record index that the table has.
        """
        return update_indexes(
            self._context, None if build is None else _as_list(build), _as_list(drop)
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
        """Let the snapshot that a savepoint kept be cleaned again."""
        return run_service(self._context, partial(remove_savepoint, as_of=as_of))

    def adopt(self, *, undo: bool = False) -> None:
        """Let background services work on a table that another engine made, or stop them."""
        self.alter(properties={ADOPTED: "false" if undo else "true"})
        if not undo:
            self.writers.scheduler.start()

    def stop_maintenance(self) -> None:
        """Wait for this object's background work, and start no more, as before a drop."""
        self.writers.scheduler.stop()
        self.writers.compactions.stop()

    def trim_caches(self) -> None:
        """Drop what the local disk holds of files that the latest snapshot does not have."""
        trim_caches(self._context)

    def clear_caches(self) -> None:
        """Drop all that is cached of the table, in memory and on the local disk."""
        clear_caches(self._context)

    # Inspecting

    def describe(self) -> Description:
        """Return the table's schema, settings, and the maintenance that is due."""
        context, scheduler = self._context, self.writers.scheduler
        memory, last_error = context.runtime.memory, scheduler.last_error
        return description.describe_table(
            context.storage, context.current, memory, last_error, scheduler.warnings
        )

    def measure(self) -> TableSize:
        """Count the rows, and the files and bytes of the latest snapshot and of the history."""
        return measure_table(self._context.current, self._context.runtime)

    def backlog(self) -> dict[str, int]:
        """Count the maintenance that is due, as of the last call and with no look at storage."""
        state = self._context.loader.last_seen
        found = description.count_backlog(Snapshot(state)) if state else {}
        return found | {"failing_tables": int(self.writers.scheduler.last_error is not None)}

    def timeline(
        self, *, archived: bool = False, pending: bool = False, limit: int | None = None
    ) -> list[TimelineEntry]:
        """List the instants, oldest first. A `limit` keeps the newest ones."""
        history = self._context.current().history
        return description.list_timeline_entries(
            history, archived=archived, pending=pending, limit=limit
        )

    def file_slices(
        self, *, as_of: TimeLike | None = None, filter: Filter | None = None
    ) -> list[SliceFiles]:
        """List the files of the partitions that may hold matching rows."""
        request = ScanRequest(as_of=as_of, filter=filter)
        plan = plan_read(self._context.current(), request, self._context.runtime)
        return plan.list_files()

    def partitions(
        self, *, as_of: TimeLike | None = None, filter: Filter | None = None
    ) -> list[str]:
        """List the paths of the partitions that may hold matching rows."""
        slices = self.file_slices(as_of=as_of, filter=filter)
        return list(dict.fromkeys(one.partition_path for one in slices))

    def verify(self) -> Verification:
        """Read the whole table, and report damage and duplicate keys. Nothing is changed."""
        return verify(without_disk_cache(self._context.storage), self._context.runtime)

    def _write_rows(
        self, operation: str, data: RowSource, partial: bool, options: WriteOptions
    ) -> WriteResult:
        with spool_stream(data, self._context.runtime.memory) as rows:
            request = WriteRequest.for_rows(operation, rows, partial, self._author, options)
            return self._write_inferring(
                cast(WriteRows, request.change),
                lambda named: self._submit(replace(request, change=named)),
            )

    def _write_inferring(self, rows: WriteRows, write: Callable[[WriteRows], _Result]) -> _Result:
        """Write rows under their columns' names. Their values may first give a column its type."""
        rows = self._name_rows(rows)
        try:
            return write(rows)
        except UntypedColumnError:
            if types := infer_types(self._write_target(), rows):
                self.give_first_types(types)
        return write(rows)  # even with no change, since another writer may just have made it

    def _name_rows(self, rows: WriteRows) -> WriteRows:
        if not has_labels(rows.data.schema):
            return rows
        return name_rows(self._snapshot(), rows)

    def _write_target(self) -> WriteTarget:
        return WriteTarget(self._context, self._snapshot())

    def _write(
        self, change: TableChange, options: CommitOptions, *arguments: object
    ) -> WriteResult:
        return self._submit(WriteRequest.create(change, self._author, options, *arguments))

    # A transaction's handle overrides the rest.

    def _snapshot(self) -> Snapshot:
        return Snapshot(self._context.current())

    def _open_scan(self, request: ScanRequest) -> Scan:
        runtime, refresh = self._context.runtime, self._context.current
        if request.query == "changes":
            return open_changes(refresh(), request, runtime, refresh)
        return open_read(refresh(), request, runtime, refresh, self._latest_reader)

    def _alter(self, change: Alteration) -> tuple[str, ...]:
        attempt = partial(alter_table, self._context, change, self._author.name)
        memory = self._context.runtime.memory
        # Before any attempt takes the lock, which a write that holds memory may be waiting for.
        with memory.reserve_once(
            memory.working_bytes + 2 * memory.step_bytes if change.fills or change.retype else 0
        ):
            warnings = with_retries(self._context, attempt)
        apply_index_properties(self._context, change.properties)
        return warnings

    def _submit(self, request: WriteRequest) -> WriteResult:
        return self.writers.coordinator.write(request)

    def _begin(self, request: WriteRequest, exclusive: bool, needed_bytes: int) -> Transaction:
        context, coordinator = self._context, self.writers.coordinator
        return Transaction(
            context, coordinator, request, exclusive=exclusive, needed_bytes=needed_bytes
        )


class TableWriters:
    """All that writes to one table in this process. A forked child gets its own."""

    def __init__(self, context: TableContext) -> None:
        self.context = context
        init_per_process(self._start)

    def _start(self) -> None:
        context, requests = self.context, IdempotencyLog(self.context)
        self.queue = queue = WriteQueue()
        self.cleaner = cleaner = FailedWriteCleaner(context, requests)
        self.scheduler = TableServiceScheduler(context, queue, cleaner)
        self.coordinator = WriteCoordinator(context, queue, requests, cleaner, self.scheduler)
        self.staging = StagedTransactions(context, self.coordinator)
        self.compactions = CompactionRequests(context, self.scheduler)


@cache
def _default_runtime() -> Runtime:
    return Runtime()


def _open_storage(
    location: Location, options: Mapping[str, str] | None, runtime: Runtime | None
) -> TableStorage:
    runtime = runtime or _default_runtime()
    return open_storage(
        location, options, single_writer=runtime.single_writer, disk_cache=runtime.disk_cache
    )


def _as_list(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
