"""`Table`, whose methods turn Python arguments into requests, and replies into results."""

from collections.abc import Generator, Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal, Unpack

import pyarrow as pa

from hudi_flight._arguments import (
    CommitKeywords,
    ExportKeywords,
    Filter,
    Keys,
    Names,
    RequestKeywords,
    Time,
    WriteKeywords,
    build_export_request,
    check_keywords,
    to_advances,
    to_filter,
    to_id,
    to_key_values,
    to_keys,
    to_names,
    to_time,
)
from hudi_flight._data import Data, convert_data_for_write
from hudi_flight._results import (
    ArchiveResult,
    CleanResult,
    CloneResult,
    ClusteringResult,
    CompactionResult,
    Description,
    EraseResult,
    ExportResult,
    FileSlice,
    Increment,
    IndexResult,
    Instant,
    ResultList,
    SavepointResult,
    Verification,
    WriteResult,
)
from hudi_flight._scan import ChangeFollower, Scan
from hudi_flight._stream import Stream
from hudi_flight._transaction import Transaction
from hudi_flight._transport import Transport
from hudi_flight.errors import HudiFlightError, InvalidRequestError
from hudi_flight.protocol import requests
from hudi_flight.protocol.requests import Compression, Operation, Query


class Table:
    """A table on a server, which `Connection.table` and `Connection.create_table` return.

    It holds only the table's `name`, so it is never out of date. Each write is one atomic commit.
    The `data` of a write is an Arrow table, batch or reader, a pandas or Polars frame, a scan, a
    list of dicts, or a dict of columns.

    Writes take these keywords:
        message: Free text for the table's history.
        request_id: For as long as the table keeps history, a repeat with this id changes nothing.
        writer_id, sequence: Skip the write if this writer has committed that sequence or a
            higher one.
        advance: `{writer: (old, new)}` moves several writers' sequences with the rows. If one is
            not at `old`, nothing is written and `ConflictError` is raised.

    `append`, `upsert`, `overwrite` and `overwrite_table` also take:
        schema_strategy: `enforce` refuses new columns; `merge` adds and widens columns.
        drop_unknown_columns: Leave out the columns that the table lacks.

    A time is text, an epoch number, a `date`, a `datetime`, an entry of `history()` or a
    `WriteResult`. A filter is a SQL condition, or a list of `(column, operator, value)`.
    """

    def __init__(self, transport: Transport, name: str) -> None:
        self._transport = transport
        self.name = name

    def __repr__(self) -> str:
        return f"Table({self.name!r} at {self._transport.url})"

    def _repr_html_(self) -> str | None:
        try:
            return self.describe()._repr_html_()
        except HudiFlightError:
            return None

    @property
    def schema(self) -> pa.Schema:
        """The table's current Arrow schema."""
        return self.describe().schema

    # Reading

    def scan(
        self,
        *,
        columns: Names | None = None,
        filter: Filter | None = None,
        limit: int | None = None,
        as_of: Time | None = None,
        query: Query = "snapshot",
        start: Time | None = None,
        end: Time | None = None,
        meta_fields: bool = False,
        batch_size: int | None = None,
        compression: Compression | None = None,
    ) -> Scan:
        """Return a `Scan` of the table's rows. Nothing is sent until the scan is used.

        Args:
            columns: The columns to read. By default, all.
            filter: Only the rows that match, such as `"fare > 10"`.
            limit: The most rows to return.
            as_of: Read the table as it was at this time.
            query: `snapshot` gives the current rows, and `read_optimized` only those in base
                files. `incremental` gives the rows written between `start` and `end`, and
                `changes` also the deleted ones.
            start: Only commits after this time or checkpoint.
            end: Only commits up to this time.
            meta_fields: Add the `_hoodie_*` columns.
            batch_size: The most rows in one batch.
            compression: Compress the batches on the network, with `lz4` or `zstd`.
        """
        request = requests.ReadRequest(
            table=self.name,
            columns=None if columns is None else to_names(columns),
            filter=to_filter(filter),
            limit=limit,
            as_of=to_time(as_of),
            query=query,
            start=to_time(start),
            end=to_time(end),
            meta_fields=meta_fields,
            batch_size=batch_size,
            compression=compression,
        )
        return Scan(self._transport, request)

    def get(
        self,
        keys: Keys,
        *,
        columns: Names | None = None,
        filter: Filter | None = None,
        as_of: Time | None = None,
        keep_missing: bool = False,
        meta_fields: bool = False,
    ) -> pa.Table:
        """Read the rows of these keys, in the order of the keys, with one call.

        A key that is given twice gives its row twice. One that is null or not in the table gives
        no row. A value that the key column cannot hold raises `InvalidRequestError`.

        Args:
            keys: One key, or a list or array of keys. A key of several columns is a tuple or a
                dict. A table, a frame or a dict of columns may have partition columns too.
            keep_missing: Give a row of nulls for each key that has no row.

        The other arguments are those of `scan`.
        """
        request = requests.ReadRequest(
            table=self.name,
            keys=to_key_values(keys),
            columns=None if columns is None else to_names(columns),
            filter=to_filter(filter),
            as_of=to_time(as_of),
            keep_missing=keep_missing,
            transaction=self._transport.transaction_id,
            meta_fields=meta_fields,
        )
        return self._transport.read(request)

    def changes(
        self,
        start: Time | None = None,
        end: Time | None = None,
        *,
        resume: bool = False,
        columns: Names | None = None,
        filter: Filter | None = None,
        meta_fields: bool = False,
    ) -> Scan:
        """Return a `Scan` of the net inserts, updates and deletes between two times.

        A last column, `_change`, says which each row is. With `resume`, `start` must be a
        checkpoint of this very table, and not of one that had its name before. The other arguments
        are those of `scan`.
        """
        request = requests.ReadRequest(
            table=self.name,
            query="changes",
            start=to_time(start),
            end=to_time(end),
            resume=resume and start is not None,
            columns=None if columns is None else to_names(columns),
            filter=to_filter(filter),
            meta_fields=meta_fields,
        )
        return Scan(self._transport, request)

    def follow(
        self,
        start: Time | None = None,
        *,
        resume: bool = False,
        reload: bool = False,
        query: Literal["changes", "incremental"] = "changes",
        columns: Names | None = None,
        filter: Filter | None = None,
        meta_fields: bool = False,
        compression: Compression | None = None,
        reconnect_timeout: float = 60,
    ) -> Generator[Increment, None, None]:
        """Yield an `Increment` for each commit after `start`, as it comes, until closed.

        With no `start`, the first increment is all the rows. With `resume`, `start` must be a
        checkpoint of this very table, and not of a dropped one of the same name. After a lost
        connection, it tries for `reconnect_timeout` seconds to go on, and no commit is missed or
        repeated. The other arguments are those of `scan`.

        If the table's history no longer has the checkpoint, it raises `HistoryExpiredError`. With
        `reload`, it instead yields all the rows as one increment whose `is_reload` is true, and
        goes on from there. Replace your copy with those rows. A table that was dropped or rolled
        back is an error either way.
        """
        request = requests.ReadRequest(
            table=self.name,
            query=query,
            start=to_time(start),
            follow=True,
            resume=resume and start is not None,
            columns=None if columns is None else to_names(columns),
            filter=to_filter(filter),
            meta_fields=meta_fields,
            compression=compression,
        )
        return ChangeFollower(self._transport, request, reconnect_timeout, reload).increments()

    def export(
        self,
        to: str,
        *,
        as_of: Time | None = None,
        end: Time | None = None,
        limit: int | None = None,
        **options: Unpack[ExportKeywords],
    ) -> ExportResult:
        """Have the server write a read as files, and return their names.

        Args:
            to: `ROOT/folder`, where ROOT names one of the server's export roots.
            format: `parquet`, `json` (JSON Lines), `csv` or `feather`.
            partition_by: The columns that each get a level of folders.
            compression: Such as `zstd`. By default `snappy` for Parquet, and otherwise none.
            max_size: The size at which a new file starts, such as `"100M"`.
            escape_formulas: In CSV, put `'` before text that a spreadsheet would run.

        `query`, `as_of`, `start`, `end`, `columns`, `filter`, `limit` and `meta_fields` choose the
        rows, as in `scan`.
        """
        request = build_export_request(
            options, table=self.name, to=to, as_of=to_time(as_of), end=to_time(end), limit=limit
        )
        return ExportResult._from_json(
            self._transport.run_action("export", request, repeatable=False)
        )

    def follow_export(
        self, to: str, *, timeout: float | str = "5min", **options: Unpack[ExportKeywords]
    ) -> Generator[ExportResult, None, None]:
        """Have the server export commits as they come, for as long as you read the results.

        Files are finished, and a result is yielded, whenever rows have waited for `timeout`. The
        other arguments are those of `export`.
        """
        request = build_export_request(
            options, table=self.name, to=to, query="changes", follow=True, timeout=timeout
        )
        for reply in self._transport.stream_action("export", request):
            if reply["files"]:
                yield ExportResult._from_json(reply)

    def clone(
        self, to: str, *, as_of: Time | None = None, request_id: str | None = None
    ) -> CloneResult:
        """Have the server copy the table to a new one that shares no file with it.

        The copy is one consistent snapshot, and writers need not stop.

        Args:
            to: The new table's name. Or `ROOT/folder`, where ROOT names one of the server's export
                roots, for a backup outside the warehouse.
            as_of: Copy the table as it was at this time.
            request_id: Makes it safe to repeat a clone to a name.
        """
        request = requests.CloneRequest(
            table=self.name, to=to, as_of=to_time(as_of), request_id=request_id
        )
        if not request.is_to_export_root:
            request = replace(request, request_id=to_id(request_id))
        reply = self._transport.run_action("clone", request, repeatable=bool(request.request_id))
        return CloneResult._from_json(reply)

    # Writing

    def append(self, data: Data, **options: Unpack[WriteKeywords]) -> WriteResult:
        """Add rows without looking their keys up, so a key that exists is stored twice."""
        return self._put("append", data, options)

    def upsert(
        self, data: Data, *, partial: bool = False, **options: Unpack[WriteKeywords]
    ) -> WriteResult:
        """Insert the rows whose key is new, and replace those whose key exists.

        If the table has ordering columns, a row loses to a stored one with a larger value. With
        `partial`, the columns that the data lacks keep their stored values.
        """
        return self._put("upsert", data, options, partial)

    def overwrite(self, data: Data, **options: Unpack[WriteKeywords]) -> WriteResult:
        """Replace the partitions that the data has rows for."""
        return self._put("overwrite", data, options)

    def overwrite_table(self, data: Data, **options: Unpack[WriteKeywords]) -> WriteResult:
        """Replace every row of the table."""
        return self._put("overwrite_table", data, options)

    def update(
        self,
        set: Mapping[str, str],
        filter: Filter | None = None,
        **options: Unpack[CommitKeywords],
    ) -> WriteResult:
        """Set columns to SQL expressions, in the rows that match `filter`, or else in all.

        For example, `update({"fare": "fare * 1.1"}, "city = 'sf'")`.
        """
        fields = self._common_fields(options, CommitKeywords)
        request = requests.UpdateRequest(set=dict(set), filter=to_filter(filter), **fields)
        return WriteResult._from_json(self._transport.run_action("update", request))

    def delete(self, filter: Filter, **options: Unpack[CommitKeywords]) -> WriteResult:
        """Delete the rows that match `filter`. They stay in the history; see `erase`."""
        request = requests.DeleteRequest(
            filter=to_filter(filter), **self._common_fields(options, CommitKeywords)
        )
        return WriteResult._from_json(self._transport.run_action("delete", request))

    def delete_rows(self, data: Data, **options: Unpack[CommitKeywords]) -> WriteResult:
        """Delete the stored rows that have the key and partition values of the given rows."""
        request = requests.PutRequest(
            operation="delete", **self._common_fields(options, CommitKeywords)
        )
        rows = convert_data_for_write(data, request, self.describe)
        return WriteResult._from_json(self._transport.write(request, rows))

    def delete_keys(
        self, keys: Iterable[tuple[str, str | None]], **options: Unpack[CommitKeywords]
    ) -> WriteResult:
        """Delete rows by `(record key, partition path)`, such as `("3", "city=sf")`.

        Both are written as in the `_hoodie_record_key` and `_hoodie_partition_path` columns.
        """
        request = requests.DeleteRequest(
            keys=to_keys(keys), **self._common_fields(options, CommitKeywords)
        )
        return WriteResult._from_json(self._transport.run_action("delete", request))

    def restore(
        self, as_of: Time, *, dry_run: bool = False, **options: Unpack[CommitKeywords]
    ) -> WriteResult:
        """Make the rows what they were at an earlier time, with one new commit.

        The history stays. With `dry_run`, it only counts what would change.
        """
        fields = self._common_fields(options, CommitKeywords)
        fields["as_of"] = to_time(as_of)
        request = requests.RestoreRequest(dry_run=dry_run, **fields)
        return WriteResult._from_json(self._transport.run_action("restore", request))

    def erase(
        self,
        filter: Filter | None = None,
        *,
        keys: Iterable[tuple[str, str | None]] | None = None,
        dry_run: bool = False,
        **options: Unpack[RequestKeywords],
    ) -> EraseResult:
        """Delete rows, and remove every stored version of them from the table's files.

        Give a `filter`, or `keys` as for `delete_keys`. If any row is found, the table's history
        expires, and this cannot be undone. With `dry_run`, it only counts.
        """
        request = requests.EraseRequest(
            filter=to_filter(filter),
            keys=None if keys is None else to_keys(keys),
            dry_run=dry_run,
            **self._common_fields(options, RequestKeywords),
        )
        return EraseResult._from_json(self._transport.run_action("erase", request))

    def stream(
        self,
        writer_id: str,
        *,
        operation: Literal["append", "upsert", "delete"] | None = None,
        commit_interval_ms: int = 1000,
        commit_rows: int = 1_000_000,
        buffer_bytes: int = 256 << 20,
        partial: bool = False,
        schema_strategy: requests.SchemaStrategy | None = None,
        drop_unknown_columns: bool = False,
        message: str | None = None,
    ) -> Stream:
        """Open a `Stream`, which writes many batches over one call, each exactly once.

        Args:
            writer_id: The name under which the table stores this writer's last sequence.
            operation: By default `upsert`, or `append` if the table has no key.
            commit_interval_ms: How long batches wait for a commit.
            commit_rows: Commit sooner once this many rows are waiting.
            buffer_bytes: The most unacknowledged data to keep before `write` waits.

        The other arguments are those of `upsert`, and apply to each commit.
        """
        if self._transport.transaction_id:
            raise InvalidRequestError(
                "a stream makes commits of its own, so it cannot be part of a transaction; "
                "use upsert or append"
            )
        description = self.describe()
        request = requests.PutRequest(
            table=self.name,
            operation=operation or ("upsert" if description.key else "append"),
            writer_id=writer_id,
            stream=requests.StreamSettings(
                commit_interval_ms=commit_interval_ms, commit_rows=commit_rows
            ),
            partial=partial,
            schema_strategy=schema_strategy,
            drop_unknown_columns=drop_unknown_columns,
            message=message,
        )
        return Stream(self._transport, request, description, buffer_bytes)

    def begin(self, id: str | None = None) -> Transaction:
        """Open a staged `Transaction`, under a new id unless one is given."""
        request = requests.BeginRequest(table=self.name, transaction=to_id(id))
        reply = self._transport.run_action("begin", request)
        return Transaction(self._transport, self.name, reply["transaction"], begun_here=True)

    def transaction(self, id: str) -> Transaction:
        """Join a transaction that was begun elsewhere, to stage parts in it or to end it."""
        return Transaction(self._transport, self.name, id, begun_here=False)

    # Maintenance

    def verify(self) -> Verification:
        """Have the server read the whole table, and report damage and duplicate keys."""
        request = requests.TableRequest(table=self.name)
        return Verification._from_json(self._transport.run_action("verify", request))

    def adopt(self, *, undo: bool = False) -> Description:
        """Let servers maintain a table that another engine made, which deletes its old history.

        With `undo`, they leave the table alone from then on, whichever engine made it.
        """
        request = requests.AdoptRequest(table=self.name, undo=undo)
        return Description._from_json(self._transport.run_action("adopt", request))

    def compact(self, *, wait: bool = True) -> CompactionResult:
        """Merge log files into new base files. Without `wait`, return once that is planned."""
        request = requests.CompactRequest(table=self.name, wait=wait)
        return CompactionResult._from_json(self._transport.run_action("compact", request))

    def cluster(self, *, sort_by: Names = ()) -> ClusteringResult:
        """Join each partition's small files into larger ones, sorted by `sort_by` if given."""
        request = requests.ClusterRequest(table=self.name, sort_by=to_names(sort_by))
        return ClusteringResult._from_json(self._transport.run_action("cluster", request))

    def index(self, build: Names | None = None, *, drop: Names = ()) -> IndexResult:
        """Build or drop the indexes `column_stats`, `partition_stats` and `record_index`.

        With no argument, it builds the statistics and any record index that the table has.
        """
        names = None if build is None else to_names(build)
        request = requests.IndexRequest(table=self.name, build=names, drop=to_names(drop))
        return IndexResult._from_json(self._transport.run_action("index", request))

    def await_compaction(self) -> None:
        """Wait until no compaction of the table is running."""
        self._transport.run_action("await_compaction", requests.TableRequest(table=self.name))

    def clean(
        self,
        *,
        retain_commits: int | None = None,
        retain_hours: float | None = None,
        dry_run: bool = False,
    ) -> CleanResult:
        """Move the files of older history to the extended history, and delete what has expired.

        `retain_commits` and `retain_hours` say how much history stays readable, in place of the
        table's own policy, and the rest is deleted. With `dry_run`, it only counts.
        """
        request = requests.CleanRequest(
            table=self.name,
            retain_commits=retain_commits,
            retain_hours=retain_hours,
            dry_run=dry_run,
        )
        return CleanResult._from_json(self._transport.run_action("clean", request))

    def archive(self) -> ArchiveResult:
        """Move old instants off the active timeline. They stay readable until they are cleaned."""
        request = requests.AdminRequest(table=self.name)
        return ArchiveResult._from_json(self._transport.run_action("archive", request))

    def savepoint(
        self, as_of: Time | None = None, *, message: str | None = None
    ) -> SavepointResult:
        """Keep the snapshot of this time, or the latest one, from being cleaned."""
        request = requests.SavepointRequest(table=self.name, as_of=to_time(as_of), message=message)
        return SavepointResult._from_json(self._transport.run_action("savepoint", request))

    def remove_savepoint(self, as_of: Time) -> SavepointResult:
        """Remove the savepoint of this time, so that its snapshot can be cleaned."""
        request = requests.SavepointRequest(table=self.name, as_of=to_time(as_of), remove=True)
        reply = self._transport.run_action("savepoint", request, repeatable=False)
        return SavepointResult._from_json(reply)

    # Schema and metadata

    def alter(
        self,
        *,
        add: Mapping[str, str] | None = None,
        drop: Names = (),
        rename: Mapping[str, str] | None = None,
        retype: Mapping[str, str] | None = None,
        move: Mapping[str, str | None] | None = None,
        properties: Mapping[str, str | None] | None = None,
    ) -> Description:
        """Change columns or properties without rewriting data, and return the new description.

        Args:
            add: New columns, as `{name: SQL type}`, such as `{"tip": "double"}`.
            drop: The columns to remove.
            rename: `{old name: new name}`.
            retype: Columns to widen, as `{name: SQL type}`.
            move: `{name: the column that it follows}`. None puts it first.
            properties: Table properties to set. None removes one.
        """
        request = requests.AlterTableRequest(
            table=self.name,
            add=[requests.ColumnSpec(name=name, type=type) for name, type in (add or {}).items()],
            drop=to_names(drop),
            rename=dict(rename or {}),
            retype=dict(retype or {}),
            move=dict(move or {}),
            properties=dict(properties or {}),
        )
        return Description._from_json(
            self._transport.run_action("alter_table", request, repeatable=False)
        )

    def describe(self, *, sizes: bool = False) -> Description:
        """Return the table's settings, schema and usable times, and the state of its maintenance.

        With `sizes`, the server also counts the rows, files and bytes, for which it lists the
        table's folders and opens its files.
        """
        request = requests.DescribeRequest(table=self.name, sizes=sizes)
        return Description._from_json(self._transport.run_action("describe", request))

    def history(
        self, *, limit: int | None = None, archived: bool = False, pending: bool = False
    ) -> list[Instant]:
        """Return the table's timeline, oldest first.

        `limit` keeps only the newest instants. `archived` adds the archived ones, and `pending` the
        unfinished ones.
        """
        request = requests.TimelineRequest(
            table=self.name, limit=limit, archived=archived, pending=pending
        )
        reply = self._transport.run_action("timeline", request)
        return ResultList(map(Instant._from_json, reply["instants"]))

    def file_slices(
        self, *, as_of: Time | None = None, filter: Filter | None = None
    ) -> list[FileSlice]:
        """Return the files that a scan with these arguments may read, by file group."""
        return ResultList(map(FileSlice._from_json, self._list_files("file_slices", as_of, filter)))

    def partitions(self, *, as_of: Time | None = None, filter: Filter | None = None) -> list[str]:
        """Return the paths, such as `city=sf`, of the partitions that a scan may read."""
        return self._list_files("partitions", as_of, filter)

    def export_iceberg(self) -> str:
        """Have the server describe the latest commit as an Iceberg table, in a metadata file.

        Returns the file's URI, for engines that cannot use the REST catalog. The file does not
        follow later commits.
        """
        request = requests.TableRequest(table=self.name)
        return str(self._transport.run_action("export_iceberg", request)["metadata_location"])

    def _list_files(self, action: str, as_of: Time | None, filter: Filter | None) -> list[Any]:
        request = requests.ListFilesRequest(
            table=self.name, as_of=to_time(as_of), filter=to_filter(filter)
        )
        return list(self._transport.run_action(action, request)[action])

    def _put(
        self, operation: Operation, data: Data, options: WriteKeywords, partial: bool = False
    ) -> WriteResult:
        fields = self._common_fields(options, WriteKeywords)
        request = requests.PutRequest(operation=operation, partial=partial, **fields)
        rows = convert_data_for_write(data, request, self.describe)
        return WriteResult._from_json(self._transport.write(request, rows))

    def _common_fields(self, options: Mapping[str, Any], allowed: type) -> dict[str, Any]:
        """Check the keywords of a write, and return them as fields of its request."""
        check_keywords(options, allowed)
        request_id, advance = to_id(options.get("request_id")), to_advances(options.get("advance"))
        return {**options, "table": self.name, "request_id": request_id, "advance": advance}
