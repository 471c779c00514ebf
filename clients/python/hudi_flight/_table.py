"""One table on a server."""

from collections.abc import Generator, Iterable, Mapping
from typing import Any, Literal, Unpack

import pyarrow as pa

from hudi_flight._arguments import (
    CommitOptions,
    ExportOptions,
    Filter,
    Names,
    RequestOptions,
    Time,
    WriteOptions,
    export_request,
    to_filter,
    to_id,
    to_keys,
    to_moves,
    to_names,
    to_time,
)
from hudi_flight._data import Data, rows_to_put
from hudi_flight._results import (
    ArchiveResult,
    CleanResult,
    ClusteringResult,
    CompactionResult,
    Description,
    EraseResult,
    ExportResult,
    FileSlice,
    Increment,
    IndexResult,
    Instant,
    Listing,
    SavepointResult,
    Verification,
    WriteResult,
)
from hudi_flight._scan import Follower, Scan
from hudi_flight._stream import Stream
from hudi_flight._transaction import Transaction
from hudi_flight._transport import Transport
from hudi_flight.errors import HudiFlightError
from hudi_flight.protocol import requests
from hudi_flight.protocol.requests import Compression, Operation, Query


class Table:
    """A handle that holds only the name, so it is never stale. Each write is one commit."""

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
        return self.describe().schema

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
        """Describe a read. Nothing is sent until the scan is used."""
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

    def changes(
        self,
        start: Time | None = None,
        end: Time | None = None,
        *,
        columns: Names | None = None,
        filter: Filter | None = None,
        meta_fields: bool = False,
    ) -> Scan:
        """The net inserts, updates and deletes of a window, named in a last column `_change`."""
        return self.scan(
            query="changes",
            start=start,
            end=end,
            columns=columns,
            filter=filter,
            meta_fields=meta_fields,
        )

    def follow(
        self,
        start: Time | None = None,
        *,
        resume: bool = False,
        query: Literal["changes", "incremental"] = "changes",
        columns: Names | None = None,
        filter: Filter | None = None,
        meta_fields: bool = False,
        compression: Compression | None = None,
        reconnect_timeout: float = 60,
    ) -> Generator[Increment, None, None]:
        """Each commit once, as it comes. With no `start`, the first increment is all the rows.

        With `resume`, `start` must be a checkpoint of this very table, not of a dropped namesake.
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
        return Follower(self._transport, request, reconnect_timeout).increments()

    def export(
        self,
        to: str,
        *,
        as_of: Time | None = None,
        end: Time | None = None,
        limit: int | None = None,
        **options: Unpack[ExportOptions],
    ) -> ExportResult:
        """Have the server write a read as files in `ROOT/folder`, under an export root of its."""
        request = export_request(
            options, table=self.name, to=to, as_of=to_time(as_of), end=to_time(end), limit=limit
        )
        return ExportResult._from_json(self._transport.act("export", request, repeatable=False))

    def follow_export(
        self, to: str, *, timeout: float | str = "5min", **options: Unpack[ExportOptions]
    ) -> Generator[ExportResult, None, None]:
        """Export commits as they come, with a result whenever rows have waited for `timeout`."""
        request = export_request(
            options, table=self.name, to=to, query="changes", follow=True, timeout=timeout
        )
        for reply in self._transport.act_lastingly("export", request):
            if reply["files"]:
                yield ExportResult._from_json(reply)

    def append(self, data: Data, **options: Unpack[WriteOptions]) -> WriteResult:
        """Add rows without looking their keys up."""
        return self._put("append", data, options)

    def upsert(
        self, data: Data, *, partial: bool = False, **options: Unpack[WriteOptions]
    ) -> WriteResult:
        """Insert or replace rows by key. With `partial`, columns not sent keep their values."""
        return self._put("upsert", data, options, partial)

    def overwrite(self, data: Data, **options: Unpack[WriteOptions]) -> WriteResult:
        """Replace the partitions that the data has rows for."""
        return self._put("overwrite", data, options)

    def overwrite_table(self, data: Data, **options: Unpack[WriteOptions]) -> WriteResult:
        """Replace every row of the table."""
        return self._put("overwrite_table", data, options)

    def update(
        self, set: Mapping[str, str], filter: Filter | None = None, **options: Unpack[CommitOptions]
    ) -> WriteResult:
        """Set columns to SQL expressions, in the rows that match or else in all."""
        fields = self._fields(options, CommitOptions)
        request = requests.UpdateRequest(set=dict(set), filter=to_filter(filter), **fields)
        return WriteResult._from_json(self._transport.act("update", request))

    def delete(self, filter: Filter, **options: Unpack[CommitOptions]) -> WriteResult:
        """Delete the rows that match."""
        request = requests.DeleteRequest(
            filter=to_filter(filter), **self._fields(options, CommitOptions)
        )
        return WriteResult._from_json(self._transport.act("delete", request))

    def delete_rows(self, data: Data, **options: Unpack[CommitOptions]) -> WriteResult:
        """Delete by the key and partition columns of the given rows."""
        request = requests.PutRequest(operation="delete", **self._fields(options, CommitOptions))
        return WriteResult._from_json(
            self._transport.write(request, rows_to_put(data, request, self.describe))
        )

    def delete_keys(
        self, keys: Iterable[tuple[str, str | None]], **options: Unpack[CommitOptions]
    ) -> WriteResult:
        """Delete by (record key, partition path), spelled as in the `_hoodie_*` columns."""
        request = requests.DeleteRequest(keys=to_keys(keys), **self._fields(options, CommitOptions))
        return WriteResult._from_json(self._transport.act("delete", request))

    def restore(
        self, as_of: Time, *, dry_run: bool = False, **options: Unpack[CommitOptions]
    ) -> WriteResult:
        """Make the rows what they were at that time, with one new commit. History stays."""
        fields = self._fields(options, CommitOptions)
        fields["as_of"] = to_time(as_of)
        request = requests.RestoreRequest(dry_run=dry_run, **fields)
        return WriteResult._from_json(self._transport.act("restore", request))

    def erase(
        self,
        filter: Filter | None = None,
        *,
        keys: Iterable[tuple[str, str | None]] | None = None,
        dry_run: bool = False,
        **options: Unpack[RequestOptions],
    ) -> EraseResult:
        """Delete rows and every stored version of them. If there are any, history expires."""
        request = requests.EraseRequest(
            filter=to_filter(filter),
            keys=None if keys is None else to_keys(keys),
            dry_run=dry_run,
            **self._fields(options, RequestOptions),
        )
        return EraseResult._from_json(self._transport.act("erase", request))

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
        """Write many batches, each exactly once. By default upserts, or with no key appends."""
        found = self.describe()
        request = requests.PutRequest(
            table=self.name,
            operation=operation or ("upsert" if found.key else "append"),
            writer_id=writer_id,
            stream=requests.StreamSettings(
                commit_interval_ms=commit_interval_ms, commit_rows=commit_rows
            ),
            partial=partial,
            schema_strategy=schema_strategy,
            drop_unknown_columns=drop_unknown_columns,
            message=message,
        )
        return Stream(self._transport, request, found, buffer_bytes)

    def begin(self, id: str | None = None) -> Transaction:
        """Open a staged transaction, under a new id unless one is given."""
        request = requests.BeginRequest(table=self.name, transaction=to_id(id))
        reply = self._transport.act("begin", request)
        return Transaction(
            self._transport, self.name, self.describe, reply["transaction"], begun_here=True
        )

    def transaction(self, id: str) -> Transaction:
        """A transaction that was begun elsewhere, to stage parts in or to end. Nothing is sent."""
        return Transaction(self._transport, self.name, self.describe, id, begun_here=False)

    def verify(self) -> Verification:
        """Have the server read the whole table, and report damage and duplicate keys."""
        request = requests.TableRequest(table=self.name)
        return Verification._from_json(self._transport.act("verify", request))

    def adopt(self, *, undo: bool = False) -> Description:
        """Let servers maintain a table that another engine made, which deletes its old history.

        With `undo`, they leave the table alone from then on, whichever engine made it.
        """
        request = requests.AdoptRequest(table=self.name, undo=undo)
        return Description._from_json(self._transport.act("adopt", request))

    def compact(self, *, wait: bool = True) -> CompactionResult:
        """Merge log files into new base files. Without `wait`, returns once that is planned."""
        request = requests.CompactRequest(table=self.name, wait=wait)
        return CompactionResult._from_json(self._transport.act("compact", request))

    def cluster(self, *, sort_by: Names = ()) -> ClusteringResult:
        """Put the rows of each partition's small file groups together, sorted if asked."""
        request = requests.ClusterRequest(table=self.name, sort_by=to_names(sort_by))
        return ClusteringResult._from_json(self._transport.act("cluster", request))

    def index(self, build: Names | None = None, *, drop: Names = ()) -> IndexResult:
        """Build or drop `column_stats`, `partition_stats` and `record_index`.

        With no argument, it builds the statistics and any record index that the table has.
        """
        names = None if build is None else to_names(build)
        request = requests.IndexRequest(table=self.name, build=names, drop=to_names(drop))
        return IndexResult._from_json(self._transport.act("index", request))

    def await_compaction(self) -> None:
        """Wait until no compaction of the table is running."""
        self._transport.act("await_compaction", requests.TableRequest(table=self.name))

    def clean(
        self,
        *,
        retain_commits: int | None = None,
        retain_hours: float | None = None,
        dry_run: bool = False,
    ) -> CleanResult:
        """Delete the files of old history. Arguments that are given replace the table's policy."""
        request = requests.CleanRequest(
            table=self.name,
            retain_commits=retain_commits,
            retain_hours=retain_hours,
            dry_run=dry_run,
        )
        return CleanResult._from_json(self._transport.act("clean", request))

    def archive(self) -> ArchiveResult:
        """Move old instants off the active timeline. They stay readable until they are cleaned."""
        request = requests.AdminRequest(table=self.name)
        return ArchiveResult._from_json(self._transport.act("archive", request))

    def savepoint(
        self, as_of: Time | None = None, *, message: str | None = None
    ) -> SavepointResult:
        """Keep the snapshot of this time, or the latest one, from being cleaned."""
        request = requests.SavepointRequest(table=self.name, as_of=to_time(as_of), message=message)
        return SavepointResult._from_json(self._transport.act("savepoint", request))

    def remove_savepoint(self, as_of: Time) -> SavepointResult:
        request = requests.SavepointRequest(table=self.name, as_of=to_time(as_of), remove=True)
        reply = self._transport.act("savepoint", request, repeatable=False)
        return SavepointResult._from_json(reply)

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
        """Change columns or properties, rewriting no data. Types are SQL type names."""
        request = requests.AlterTableRequest(
            table=self.name,
            add=[requests.ColumnSpec(name=name, type=type) for name, type in (add or {}).items()],
            drop=to_names(drop),
            rename=dict(rename or {}),
            retype=dict(retype or {}),
            move=dict(move or {}),
            properties=dict(properties or {}),
        )
        return Description._from_json(self._transport.act("alter_table", request, repeatable=False))

    def describe(self) -> Description:
        request = requests.TableRequest(table=self.name)
        return Description._from_json(self._transport.act("describe", request))

    def history(
        self, *, limit: int | None = None, archived: bool = False, pending: bool = False
    ) -> list[Instant]:
        """The timeline, oldest first. `limit` keeps the newest instants."""
        request = requests.TimelineRequest(
            table=self.name, limit=limit, archived=archived, pending=pending
        )
        reply = self._transport.act("timeline", request)
        return Listing(map(Instant._from_json, reply["instants"]))

    def file_slices(
        self, *, as_of: Time | None = None, filter: Filter | None = None
    ) -> list[FileSlice]:
        """The files that a scan with these arguments may read."""
        return Listing(map(FileSlice._from_json, self._list("file_slices", as_of, filter)))

    def partitions(self, *, as_of: Time | None = None, filter: Filter | None = None) -> list[str]:
        """The partition paths, such as `city=sf`."""
        return self._list("partitions", as_of, filter)

    def _list(self, action: str, as_of: Time | None, filter: Filter | None) -> list[Any]:
        request = requests.ListFilesRequest(
            table=self.name, as_of=to_time(as_of), filter=to_filter(filter)
        )
        return list(self._transport.act(action, request)[action])

    def _put(
        self, operation: Operation, data: Data, options: WriteOptions, partial: bool = False
    ) -> WriteResult:
        fields = self._fields(options, WriteOptions)
        request = requests.PutRequest(operation=operation, partial=partial, **fields)
        rows = rows_to_put(data, request, self.describe)
        return WriteResult._from_json(self._transport.write(request, rows))

    def _fields(self, options: Mapping[str, Any], allowed: type) -> dict[str, Any]:
        """What the requests of all writes have in common."""
        for name in options.keys() - allowed.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument {name!r}")
        request_id, advance = to_id(options.get("request_id")), to_moves(options.get("advance"))
        return {**options, "table": self.name, "request_id": request_id, "advance": advance}
