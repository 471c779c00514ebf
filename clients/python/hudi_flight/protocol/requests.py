"""Every request of the protocol: the JSON ones as dataclasses, and then the SQL statement.

A dataclass has the fields that its request has on the wire. Rules that involve only the request
itself are checked here, and so by the client and the server alike.
"""

import re
from dataclasses import dataclass, field
from typing import Any, Literal
from urllib.parse import quote

from hudi_flight.errors import InvalidRequestError
from hudi_flight.protocol.codec import JsonMessage

Query = Literal["snapshot", "read_optimized", "incremental", "changes"]
Operation = Literal["append", "upsert", "delete", "overwrite", "overwrite_table"]
SchemaStrategy = Literal["enforce", "merge"]
TableType = Literal["mor", "cow"]
Compression = Literal["lz4", "zstd"]
ExportFormat = Literal["parquet", "json", "csv", "feather"]
Time = str | int
Filter = str | list[list[Any]]
KeyValues = list[Any] | dict[str, Any]
"""A list of keys, each a value or a list of values, or else the keys' columns by name."""

_LARGEST_COUNT = 2**63 - 1
_LONGEST_REQUEST_ID = 256


@dataclass(frozen=True, kw_only=True)
class TableRequest(JsonMessage):
    """A request about one table. It is the whole body of actions such as `verify`."""

    table: str


@dataclass(frozen=True, kw_only=True)
class DescribeRequest(TableRequest):
    """The body of `describe`."""

    sizes: bool = False


@dataclass(frozen=True, kw_only=True)
class ListTablesRequest(JsonMessage):
    """The body of `tables`, which has no fields."""


@dataclass(frozen=True, kw_only=True)
class ReadRequest(TableRequest):
    """A read: the command of GetFlightInfo, and also the ticket of DoGet."""

    query: Query = "snapshot"
    as_of: Time | None = None
    start: Time | None = None
    end: Time | None = None
    columns: list[str] | None = None
    filter: Filter | None = None
    keys: KeyValues | None = None
    keep_missing: bool = False
    limit: int | None = None
    meta_fields: bool = False
    batch_size: int | None = None
    compression: Compression | None = None
    follow: bool = False
    resume: bool = False
    part: str | None = None
    """In an endpoint's ticket: the pinned snapshot, and which of its files this endpoint reads."""
    plan: bool = False
    """Makes a DoGet plan the read as GetFlightInfo does, and send rows only for a look-up."""
    transaction: str | None = None
    """The transaction whose snapshot and own writes are read."""

    def __post_init__(self) -> None:
        _check_count("limit", self.limit, least=0)
        _check_count("batch_size", self.batch_size, least=1)
        if self.resume and self.start is None:
            raise InvalidRequestError('"resume" needs a "start" to read or follow from')
        for name in ("as_of", "end", "limit", "part", "keys", "transaction") if self.follow else ():
            if getattr(self, name) is not None:
                raise InvalidRequestError(f'"follow" has no end, so it does not go with "{name}"')
        if self.follow and self.plan:
            raise InvalidRequestError('"follow" pins no snapshot, so it does not go with "plan"')
        if self.keep_missing and self.keys is None:
            raise InvalidRequestError('"keep_missing" needs "keys"')


@dataclass(frozen=True, kw_only=True)
class ExportRequest(ReadRequest):
    """The body of `export`: a read, and how to write it as files."""

    RESERVED = ("plan", "transaction")

    to: str
    partition_by: list[str] = field(default_factory=list)
    format: ExportFormat = "parquet"
    compression: str | None = None  # type: ignore[assignment]  # of the files, by their format
    max_size: int | str = "100M"
    timeout: int | float | str = "5min"
    escape_formulas: bool = True


@dataclass(frozen=True, kw_only=True)
class TableSettings(JsonMessage):
    """The settings of a new table."""

    type: TableType = "mor"
    key: list[str] = field(default_factory=list)
    partition_by: list[str] = field(default_factory=list)
    ordering: list[str] = field(default_factory=list)
    global_keys: bool = False
    table_version: int = 9
    properties: dict[str, str] = field(default_factory=dict)
    if_not_exists: bool = True


@dataclass(frozen=True, kw_only=True)
class ColumnSpec(JsonMessage):
    """A column's name and SQL type, and what else it declares."""

    name: str
    type: str
    comment: str | None = None
    not_null: bool = False
    default: str | None = None
    """A SQL expression, such as `'none'` or `current_timestamp`."""


@dataclass(frozen=True, kw_only=True)
class IdempotentRequest(TableRequest):
    """A request that changes a table, and that its id makes safe to send again."""

    request_id: str | None = None

    def __post_init__(self) -> None:
        _check_request_id(self.request_id)


@dataclass(frozen=True, kw_only=True)
class AdminRequest(TableRequest):
    """A change that takes no request id, because the table keeps no record of one for it."""

    RESERVED = ("request_id",)


@dataclass(frozen=True, kw_only=True)
class CreateTableRequest(IdempotentRequest, TableSettings):
    """The body of `create_table`. The schema is a list of columns, or base64 of Arrow IPC."""

    schema: list[ColumnSpec] | str
    comment: str | None = None
    if_not_exists: bool = False


@dataclass(frozen=True, kw_only=True)
class AlterTableRequest(AdminRequest):
    """The body of `alter_table`."""

    add: list[ColumnSpec] = field(default_factory=list)
    drop: list[str] = field(default_factory=list)
    rename: dict[str, str] = field(default_factory=dict)
    retype: dict[str, str] = field(default_factory=dict)
    move: dict[str, str | None] = field(default_factory=dict)
    comment: str | None = None
    """The table's. An empty one removes it."""
    comments: dict[str, str | None] = field(default_factory=dict)
    not_null: dict[str, bool] = field(default_factory=dict)
    defaults: dict[str, str | None] = field(default_factory=dict)
    properties: dict[str, str | None] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class DropTableRequest(AdminRequest):
    """The body of `drop_table`."""

    purge: bool = False


@dataclass(frozen=True, kw_only=True)
class RenameTableRequest(IdempotentRequest):
    """The body of `rename_table`."""

    to: str


@dataclass(frozen=True, kw_only=True)
class CloneRequest(IdempotentRequest):
    """The body of `clone`. `to` is a table's name, or `ROOT/folder` under an export root."""

    to: str
    as_of: Time | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.request_id is not None and self.is_to_export_root:
            raise InvalidRequestError('"request_id" does not go with a clone to an export root')

    @property
    def is_to_export_root(self) -> bool:
        return "/" in self.to


@dataclass(frozen=True, kw_only=True)
class ListTrashRequest(JsonMessage):
    """The body of `list_trash`. With a `table`, only the dropped tables of that name count."""

    table: str | None = None


@dataclass(frozen=True, kw_only=True)
class EmptyTrashRequest(ListTrashRequest):
    """The body of `empty_trash`. An `id` picks one dropped table."""

    RESERVED = ("request_id",)

    id: str | None = None
    all: bool = False

    def __post_init__(self) -> None:
        # An empty body, which a tool may send to try an action out, must not delete everything.
        if self.all != (self.table is None and self.id is None):
            raise InvalidRequestError('give the dropped "table" or its "id", or else "all"')


@dataclass(frozen=True, kw_only=True)
class RestoreFromTrashRequest(JsonMessage):
    """The body of `restore_from_trash`. A `table` alone picks the last to be dropped as that."""

    table: str | None = None
    id: str | None = None
    to: str | None = None
    request_id: str | None = None

    def __post_init__(self) -> None:
        _check_request_id(self.request_id)
        if self.table is None and self.id is None:
            raise InvalidRequestError('give the dropped "table", or its "id" in the trash')


@dataclass(frozen=True, kw_only=True)
class AdoptRequest(AdminRequest):
    """The body of `adopt`."""

    undo: bool = False


@dataclass(frozen=True, kw_only=True)
class CompactRequest(AdminRequest):
    """The body of `compact`."""

    wait: bool = True


@dataclass(frozen=True, kw_only=True)
class ClusterRequest(AdminRequest):
    """The body of `cluster`."""

    sort_by: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class IndexRequest(AdminRequest):
    """The body of `index`."""

    build: list[str] | None = None
    drop: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class CleanRequest(AdminRequest):
    """The body of `clean`."""

    retain_commits: int | None = None
    retain_hours: int | float | None = None
    dry_run: bool = False

    def __post_init__(self) -> None:
        _check_count("retain_commits", self.retain_commits, least=1)


@dataclass(frozen=True, kw_only=True)
class SavepointRequest(AdminRequest):
    """The body of `savepoint`."""

    as_of: Time | None = None
    message: str | None = None
    remove: bool = False

    def __post_init__(self) -> None:
        if self.remove and self.as_of is None:
            raise InvalidRequestError('"remove" needs "as_of", the time of the savepoint')


@dataclass(frozen=True, kw_only=True)
class SequenceAdvance(JsonMessage):
    """A conditional move of one writer's sequence. `from_` is None if it has none yet."""

    from_: int | None = None
    to: int


@dataclass(frozen=True, kw_only=True)
class RowChangeRequest(IdempotentRequest):
    """A request that changes rows in one commit."""

    message: str | None = None
    writer_id: str | None = None
    sequence: int | None = None
    advance: dict[str, SequenceAdvance] | None = None


@dataclass(frozen=True, kw_only=True)
class RowUploadRequest(RowChangeRequest):
    """A write that brings its own rows."""

    schema_strategy: SchemaStrategy | None = None
    drop_unknown_columns: bool = False
    partial: bool = False


@dataclass(frozen=True, kw_only=True)
class StreamSettings(JsonMessage):
    """When an upload that stays open makes its commits."""

    commit_interval_ms: int = 1000
    commit_rows: int = 1_000_000

    def __post_init__(self) -> None:
        _check_count("stream.commit_interval_ms", self.commit_interval_ms, least=0)
        _check_count("stream.commit_rows", self.commit_rows, least=1)


@dataclass(frozen=True, kw_only=True)
class PutRequest(RowUploadRequest):
    """The command of DoPut: one write, one part of a staged transaction, or a stream."""

    operation: Operation
    rows: int | None = None
    create: TableSettings | None = None
    transaction: str | None = None
    stream: StreamSettings | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("rows", "transaction", "request_id", "sequence", "advance"):
            if self.stream is not None and getattr(self, name) is not None:
                raise InvalidRequestError(
                    f'"{name}" does not go with "stream", which makes many commits; '
                    'give "writer_id", and a sequence with each batch'
                )
        _check_count("rows", self.rows, least=0)
        for name in ("create", "message", "request_id", "writer_id", "sequence", "advance"):
            if self.transaction is not None and getattr(self, name) is not None:
                raise InvalidRequestError(
                    f'"{name}" does not go with "transaction": a part changes nothing '
                    "until a commit names it"
                )


@dataclass(frozen=True, kw_only=True)
class PutMetadata(JsonMessage):
    """The app metadata of one message of an upload."""

    commit: bool = False
    sequence: int | None = None
    more: bool = False
    """In a stream: the batch goes on in the next message."""


@dataclass(frozen=True, kw_only=True)
class RecordsRequest(RowUploadRequest):
    """The body of an action that writes rows given as JSON objects."""

    records: list[dict[str, Any]]


@dataclass(frozen=True, kw_only=True)
class RecordKeySpec(JsonMessage):
    """A row, named by its record key and partition path."""

    record_key: str
    partition_path: str | None = None


@dataclass(frozen=True, kw_only=True)
class DeleteRequest(RowChangeRequest):
    """The body of `delete`, which picks rows by a filter or by their keys."""

    filter: Filter | None = None
    keys: list[RecordKeySpec] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.filter is None) == (self.keys is None):
            raise InvalidRequestError('give exactly one of "filter" and "keys"')
        _check_not_blank(self.filter)


@dataclass(frozen=True, kw_only=True)
class EraseRequest(DeleteRequest):
    """The body of `erase`."""

    RESERVED = ("writer_id", "sequence", "advance")

    dry_run: bool = False


@dataclass(frozen=True, kw_only=True)
class UpdateRequest(RowChangeRequest):
    """The body of `update`."""

    set: dict[str, str]
    filter: Filter | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_not_blank(self.filter)


@dataclass(frozen=True, kw_only=True)
class RestoreRequest(RowChangeRequest):
    """The body of `restore`."""

    as_of: Time
    dry_run: bool = False


@dataclass(frozen=True, kw_only=True)
class BeginRequest(TableRequest):
    """The body of `begin`, which opens a staged transaction."""

    transaction: str | None = None


@dataclass(frozen=True, kw_only=True)
class CommitRequest(RowChangeRequest):
    """The body of `commit`. The transaction's id makes a repeat safe, whatever its request id."""

    transaction: str
    parts: list[str]


@dataclass(frozen=True, kw_only=True)
class AbortRequest(TableRequest):
    """The body of `abort`, which throws a staged transaction away."""

    transaction: str


@dataclass(frozen=True, kw_only=True)
class TimelineRequest(TableRequest):
    """The body of `timeline`."""

    archived: bool = False
    pending: bool = False
    limit: int | None = None

    def __post_init__(self) -> None:
        _check_count("limit", self.limit, least=0)


@dataclass(frozen=True, kw_only=True)
class ListFilesRequest(TableRequest):
    """The body of both `file_slices` and `partitions`."""

    as_of: Time | None = None
    filter: Filter | None = None


def _check_count(name: str, value: int | None, *, least: int) -> None:
    if isinstance(value, int) and not least <= value <= _LARGEST_COUNT:
        raise InvalidRequestError(f'"{name}" must be from {least} to 2^63 - 1, not {value}')


def _check_request_id(request_id: str | None) -> None:
    if request_id is not None and not 0 < len(request_id) <= _LONGEST_REQUEST_ID:
        raise InvalidRequestError(f'"request_id" has 1 to {_LONGEST_REQUEST_ID} characters')


def _check_not_blank(filter: Filter | None) -> None:
    """Refuse an empty filter. A program that built one by mistake must not change every row."""
    if filter in ("", []):
        raise InvalidRequestError('"filter" is empty; to match every row, say "true"')


# SQL: our additions to Flight SQL, and the one message of it that the client sends

IS_COUNT = b"hudi.rows_changed"
"""A key of a result's schema metadata: the statement was a change, and this is its row count."""
WARNINGS = b"hudi.warnings"
"""Another such key: the change's warnings as a JSON list, if it has any."""
IS_DUPLICATE = b"hudi.duplicate"
"""Another such key: the statement had already run under its request id."""
BY_NAME = b"hudi.by_name"
"""A key of the schema metadata of parameters: their order means nothing, as in a dict."""
REQUEST_ID = "hudi_request_id"
"""The name under which a comment in a statement gives the statement's request id."""
INGEST_ID_HEADER = "hudi-ingest-request-id"
"""The header that gives the request id of a bulk ingest, which has no text."""

_FIRST_WORD = re.compile(r"(?:[\s(]|--[^\n]*|/\*.*?\*/)*+(\w*)", re.DOTALL)
_WRITE_KEYWORDS = frozenset({"insert", "update", "delete", "merge", "truncate", "create", "with"})
_READ_KEYWORDS = frozenset(
    {"select", "from", "values", "pivot", "unpivot", "show", "describe", "explain"}
)
_STATEMENT_TYPE_URL = b"type.googleapis.com/arrow.flight.protocol.sql.CommandStatementQuery"


def needs_request_id(text: str) -> bool:
    """Whether the statement may be a write that an id makes safe to repeat, and has no id yet."""
    return _first_word(text) in _WRITE_KEYWORDS and REQUEST_ID not in text.lower()


def is_read_only(text: str) -> bool:
    """Whether the first word of the statement shows that it changes nothing."""
    return _first_word(text) in _READ_KEYWORDS


def with_request_id(text: str, request_id: str) -> str:
    """Put a request id in a comment before the statement."""
    return f"/* {REQUEST_ID} = '{quote(request_id, safe='')}' */ {text}"


def encode_statement(text: str) -> bytes:
    """Encode a `CommandStatementQuery` inside an `Any`, with no protobuf library."""
    return _encode_protobuf_field(1, _STATEMENT_TYPE_URL) + _encode_protobuf_field(
        2, _encode_protobuf_field(1, text.encode())
    )


def _first_word(text: str) -> str:
    found = _FIRST_WORD.match(text)
    return found[1].lower() if found else ""


def _encode_protobuf_field(number: int, value: bytes) -> bytes:
    """Encode a length-delimited field: its tag, its size as a varint, and its bytes."""
    head, size = bytearray([number << 3 | 2]), len(value)
    while size > 0x7F:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*head, size]) + value
