"""The values that calls return. Their times are Hudi instants: `yyyyMMddHHmmssSSS`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self, TypeVar

import pyarrow as pa

from hudi_flight._display import html_fields, html_table
from hudi_flight.protocol.ipc import decode_schema

_MAX_ROWS_SHOWN = 50


@dataclass(frozen=True, kw_only=True)
class _Result:
    """A reply of the server, as a frozen object that notebooks show as a table."""

    @classmethod
    def _from_json(cls, reply: Mapping[str, Any]) -> Self:
        """Build one from a reply. Fields that a newer server added are left out."""
        known = {one.name: reply[one.name] for one in fields(cls) if one.name in reply}
        return cls(**{name: _freeze(value) for name, value in known.items()})

    def _repr_html_(self) -> str:
        return html_fields(type(self).__name__, vars(self))


def _freeze(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


_Entry = TypeVar("_Entry", bound=_Result)


class ResultList(list[_Entry]):
    """A list of results that notebooks show as a table."""

    def _repr_html_(self) -> str | None:
        if not self:
            return None
        shown = list(enumerate(self))[-_MAX_ROWS_SHOWN:]
        title = f"The last {len(shown)} of {len(self)}" if len(shown) < len(self) else ""
        rows = ([index, *vars(entry).values()] for index, entry in shown)
        return html_table(title, ["", *vars(self[0])], rows)


@dataclass(frozen=True, kw_only=True)
class WriteResult(_Result):
    """The commit that a write made, and how many rows it inserted, updated and deleted.

    Attributes:
        requested_time: When the commit began, which identifies it. None if nothing changed.
        completion_time: When the commit became visible. None if nothing changed.
        dropped_columns: The columns that `drop_unknown_columns` left out.
        warnings: What the caller should know about the write.
        duplicate: Whether this write had been made before. The result is then the first one.
    """

    requested_time: str | None
    completion_time: str | None
    num_inserts: int
    num_updates: int
    num_deletes: int
    dropped_columns: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    duplicate: bool = False


@dataclass(frozen=True, kw_only=True)
class EraseResult(WriteResult):
    """The commit that `Table.erase` made. `warnings` names the copies that it could not reach.

    Attributes:
        num_files: How many files held a version of the rows.
        earliest_retained: The earliest time at which the table can still be read.
    """

    num_files: int
    earliest_retained: str | None


@dataclass(frozen=True)
class Increment:
    """The changes of one commit, or of several in a row, as `Table.follow` yields them.

    Attributes:
        rows: The changed rows. There may be none.
        checkpoint: Follow from here to get what comes after these rows.
        is_reload: Whether these are all the rows, which replace whatever came before. It is only
            ever true for a follower that asked for `reload`.
    """

    rows: pa.Table
    checkpoint: str
    is_reload: bool = False


@dataclass(frozen=True, kw_only=True)
class ExportResult(_Result):
    """The files that an export wrote, and their size.

    Attributes:
        files: Their paths, relative to the export's folder.
        checkpoint: The point in the timeline at which their rows end.
        num_escaped: How many CSV cells got an apostrophe, so that no spreadsheet runs them.
    """

    files: tuple[str, ...]
    num_rows: int
    num_bytes: int
    checkpoint: str
    num_escaped: int = 0


@dataclass(frozen=True, kw_only=True)
class TimeRange(_Result):
    """Times at which a table can be read: `first`, `last`, and every time between them.

    Attributes:
        first: None if the range reaches back to the table's beginning.
        last: None if the range reaches the present.
    """

    first: str | None
    last: str | None

    def __str__(self) -> str:
        if self.first and self.first == self.last:
            return self.first
        return f"{self.first or 'the beginning'} to {self.last or 'now'}"


@dataclass(frozen=True, kw_only=True)
class TableSummary(_Result):
    """A table's size and usable times, as `Connection.tables` lists them.

    What a damaged table does not tell is None, and `warnings` says why.

    Attributes:
        type: `mor` for merge-on-read, or `cow` for copy-on-write.
        num_rows: Exactly as many as a scan gives.
        num_files: The data files of the latest snapshot.
        live_bytes: Their size.
        num_history_files: The data files that only earlier snapshots need.
        history_bytes: Their size.
        usable_times: The times that can be read or restored, oldest first.
    """

    table: str
    type: str | None = None
    num_rows: int | None = None
    num_files: int | None = None
    live_bytes: int | None = None
    num_history_files: int | None = None
    history_bytes: int | None = None
    usable_times: tuple[TimeRange, ...] = ()
    warnings: tuple[str, ...] = ()

    @classmethod
    def _from_json(cls, reply: Mapping[str, Any]) -> Self:
        times = [TimeRange._from_json(one) for one in reply.get("usable_times", ())]
        return super()._from_json({**reply, "usable_times": times})


@dataclass(frozen=True, kw_only=True)
class Description(TableSummary):
    """A table's settings, its current schema, and the state of its maintenance.

    It also has the fields of a `TableSummary`. The counts and sizes among them are None unless
    `describe` was asked for `sizes`.

    Attributes:
        key_scope: Where a key is unique: `table` or `partition`. None if there is no key.
        labels: By its dotted path, the label of each column that was made for a name like `a b`.
        properties: The `hoodie.*` table properties.
        checkpoint: The `start` from which to read or follow only later commits.
        earliest_retained: The earliest time that can be read, or None if no history has expired.
        savepoints: The times whose snapshots are kept from cleaning.
        backlog: The counts of `log_files`, `active_instants` and `pending_instants`.
        last_error: The last failure of a background service on this server, until it succeeds.
        writers: Each writer's last committed sequence.
        adopted: Whether servers maintain the table by themselves, as they do one made here.
    """

    type: str
    table_version: int
    key: tuple[str, ...]
    partition_by: tuple[str, ...]
    ordering: tuple[str, ...]
    global_keys: bool
    key_scope: str | None = None
    schema: pa.Schema
    labels: Mapping[str, str] = field(default_factory=dict)
    properties: Mapping[str, str]
    checkpoint: str
    earliest_retained: str | None
    savepoints: tuple[str, ...]
    backlog: Mapping[str, int]
    last_error: str | None
    writers: Mapping[str, int]
    adopted: bool = True

    @classmethod
    def _from_json(cls, reply: Mapping[str, Any]) -> Self:
        return super()._from_json({**reply, "schema": decode_schema(reply["arrow_schema"])})

    def _repr_html_(self) -> str:
        roles = {"key": self.key, "partition": self.partition_by, "ordering": self.ordering}
        columns = [
            (one.name, one.type, tuple(role for role in roles if one.name in roles[role]))
            for one in self.schema
        ]
        title = f"{self.table}: {self.type}, table version {self.table_version}"
        if self.key_scope == "partition":
            title += ", keys unique within each partition"
        if self.num_rows is not None:
            title += f", {self.num_rows:,} rows"
        return html_table(title, ["column", "type", "role"], columns)


@dataclass(frozen=True, kw_only=True)
class TrashEntry(_Result):
    """A dropped table in the warehouse's trash. Its times are RFC 3339 text, in UTC.

    Attributes:
        id: What tells it from other dropped tables of the same name.
        table: The name that it had.
        expires_at: When a server with maintenance deletes it for good. None if it is kept.
        stored_bytes: The size of all its files. None if that was not measured.
    """

    id: str
    table: str
    dropped_at: str
    expires_at: str | None
    stored_bytes: int | None


@dataclass(frozen=True, kw_only=True)
class CloneResult(_Result):
    """The copy that `Table.clone` made.

    Attributes:
        as_of: The last commit of the source that the copy holds.
        num_files: How many data files were copied.
        duplicate: Whether this clone had been made before. The other details are then None.
    """

    to: str
    as_of: str | None = None
    num_rows: int | None = None
    num_files: int | None = None
    num_bytes: int | None = None
    warnings: tuple[str, ...] = ()
    duplicate: bool = False


@dataclass(frozen=True, kw_only=True)
class Instant(_Result):
    """One entry of a table's timeline: a commit, or a run of a service such as compaction.

    Attributes:
        requested_time: When it began, which identifies it.
        completion_time: When it became visible. None if it is unfinished.
        action: Hudi's name for its kind, such as `commit`, `deltacommit` or `clean`.
        operation: The kind of write, if it is one.
        message: The text that the writer gave for the history.
        user: Who made it, if the server has logins.
    """

    requested_time: str
    completion_time: str | None
    action: str
    state: str
    operation: str | None
    num_inserts: int | None
    num_updates: int | None
    num_deletes: int | None
    message: str | None
    user: str | None = None


@dataclass(frozen=True, kw_only=True)
class FileSlice(_Result):
    """The base file and log files of one file group, with paths relative to the table."""

    partition_path: str
    file_id: str
    base_file: str | None
    log_files: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class CompactionResult(_Result):
    """What `Table.compact` merged. `requested_time` is None if there was nothing to do."""

    requested_time: str | None
    num_file_groups: int
    num_log_files: int


@dataclass(frozen=True, kw_only=True)
class ClusteringResult(_Result):
    """What `Table.cluster` rewrote. `requested_time` is None if there was nothing to do."""

    requested_time: str | None
    num_file_groups: int
    num_files_written: int


@dataclass(frozen=True, kw_only=True)
class IndexResult(_Result):
    """The indexes that `Table.index` built and dropped, and all that the table has now."""

    built: list[str]
    dropped: list[str]
    indexes: list[str]


@dataclass(frozen=True, kw_only=True)
class CleanResult(_Result):
    """What `Table.clean` deleted and moved.

    Attributes:
        num_files_moved: How many files went to the extended history, where they stay readable.
        earliest_retained: The earliest time that can be read, or None if no history has expired.
    """

    num_files_deleted: int
    num_files_moved: int = 0
    earliest_retained: str | None


@dataclass(frozen=True, kw_only=True)
class ArchiveResult(_Result):
    """How many instants `Table.archive` moved off the active timeline.

    Attributes:
        blocked_by: Why more commits are still active than the table asks for, if any are.
    """

    num_instants: int
    blocked_by: str | None


@dataclass(frozen=True, kw_only=True)
class SavepointResult(_Result):
    """The outcome of adding or removing a savepoint.

    Attributes:
        requested_time: The commit whose savepoint was added or removed.
        savepoints: The times of all the savepoints that the table has now.
    """

    requested_time: str
    savepoints: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Finding(_Result):
    """One problem that `Table.verify` found. Its `path` is relative to the table's folder."""

    kind: str
    message: str
    path: str | None
    key: str | None


@dataclass(frozen=True, kw_only=True)
class Verification(_Result):
    """The outcome of `Table.verify`.

    Attributes:
        ok: Whether nothing is wrong.
        findings: The first few problems of each kind.
        totals: How many problems there are of each kind.
        num_files: How many files were checked.
        num_rows: How many rows were checked.
    """

    ok: bool
    findings: tuple[Finding, ...]
    totals: Mapping[str, int]
    num_files: int
    num_rows: int
    warnings: tuple[str, ...] = ()

    @classmethod
    def _from_json(cls, reply: Mapping[str, Any]) -> Self:
        findings = [Finding._from_json(finding) for finding in reply["findings"]]
        return super()._from_json({**reply, "findings": findings})
