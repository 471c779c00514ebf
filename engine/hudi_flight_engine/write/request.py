"""A write as it was asked for: the change, its options, its author and its fingerprint.

A `WriteRequest` is plain data. It stays the same through the queue and through every attempt,
and may be committed by another caller's thread.
"""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from hudi_flight_engine.arrow.arrays import consolidate, single_chunk, type_at
from hudi_flight_engine.commit.context import TableContext
from hudi_flight_engine.config.table_config import SCHEMA_STRATEGIES, TableConfig
from hudi_flight_engine.errors import ConflictError, InvalidRequestError, SchemaMismatchError
from hudi_flight_engine.read.plan import Filter
from hudi_flight_engine.runtime.spill import CHUNK_BYTES
from hudi_flight_engine.runtime.spool import RowData, Spool, read_in_steps
from hudi_flight_engine.schema.columns import (
    LIST_TYPES,
    PARTITION_PATH,
    RECORD_KEY,
    SEQUENCE_NUMBER,
)
from hudi_flight_engine.schema.evolution import ReconciledSchema, evolve_schema
from hudi_flight_engine.timeline.history import Sequences
from hudi_flight_engine.timeline.snapshot import Snapshot, past_schemas
from hudi_flight_engine.write.plan import WritePlan, WriteTarget

_MAX_REQUEST_ID_LENGTH = 256
_MAX_WRITER_ID_LENGTH = 256
_MAX_SEQUENCE = 2**63 - 1
_MAX_WRITERS = 10_000
"""Every commit lists them all, and none is ever forgotten."""
_ROW_OPERATIONS = ("append", "upsert", "delete", "overwrite", "overwrite_table")
_SHORT_ARRAY_ROWS = 8192
_TEXT = (pa.string(), pa.large_string(), pa.string_view())
_BYTES = (pa.binary(), pa.large_binary(), pa.binary_view())
_STRING_LABELS = {one.id: "text" if one in _TEXT else "bytes" for one in (*_TEXT, *_BYTES)}
_VIEW_IDS = (pa.string_view().id, pa.binary_view().id)

ACTION = "the action"
"""The column that holds a row's `RowAction`. No column of a table has a space in its name."""
ROW_IDENTITY = (RECORD_KEY, PARTITION_PATH, SEQUENCE_NUMBER)
"""The columns that tell a stored row from all others, even from one with the same key."""

Advance = Mapping[str, tuple[int | None, int]]
"""For each writer, the sequence that it must have now, or None for none, and its new one."""


class RequestOptions(TypedDict, total=False):
    """The options that every write takes."""

    message: str | None
    """Free text, shown by the timeline."""
    request_id: str | None
    """A repeat changes nothing and returns the first result, for as long as history is kept.

    That is a week by default, and at least an hour. Any other request with this id is refused.
    """


class CommitOptions(RequestOptions, total=False):
    """The options of a write that may also move writer sequences."""

    writer_id: str | None
    sequence: int | None
    """A write at or below its writer's last committed sequence is skipped, however late."""
    advance: Advance | None
    """Moves several writers' sequences with the rows, or is a conflict and writes nothing."""


class SchemaOptions(TypedDict, total=False):
    """The options that say what happens to columns that the table lacks."""

    schema_strategy: str | None
    """`enforce` or `merge`; by default, the table's."""
    drop_unknown_columns: bool


class WriteOptions(CommitOptions, SchemaOptions, total=False):
    """The options of a write that brings rows."""

    fingerprint: str | None
    """Stands for the rows when a repeat is compared, for rows that were converted from text."""


class Author:
    """On whose behalf a write is made. A server subclasses it; this one is anonymous."""

    name: str | None = None
    """Recorded in the commit, and shown by the timeline."""

    def check_may_alter(self) -> None:
        """Raise if this author's rows may not change the schema of a table that enforces it."""

    def check_cancelled(self) -> None:
        """Raise if the author no longer wants the write.

        It is called on any thread, while a write waits in the table's queue or a clone copies rows.
        """


ANONYMOUS_AUTHOR = Author()


@dataclass(frozen=True)
class WriteRequest:
    """One change to a table, with all that its commit records and checks."""

    change: TableChange
    message: str | None = None
    request_id: str | None = None
    fingerprint: str = ""
    """A hash of what it asks for, if it has a request id. The message is no part of that."""
    sequence_update: SequenceUpdate = field(default_factory=lambda: SequenceUpdate())
    author: Author = ANONYMOUS_AUTHOR
    read_snapshot: Snapshot | None = None
    """For a `Transaction`: the snapshot that it read, whose rows must still be the table's."""
    staged_transaction: str | None = None
    """The staged transaction that it commits, which must still be open at the commit."""

    def __post_init__(self) -> None:
        if self.request_id is not None and not 0 < len(self.request_id) <= _MAX_REQUEST_ID_LENGTH:
            raise InvalidRequestError(f"a request_id has 1 to {_MAX_REQUEST_ID_LENGTH} characters")

    @classmethod
    def create(
        cls, change: TableChange, author: Author, options: CommitOptions, *arguments: object
    ) -> WriteRequest:
        """Build a request from a caller's options.

        `arguments` are the operation's name and all that the change was made from. Their
        fingerprint is stored with the table, so what each operation passes must never change.
        """
        for name in options.keys() - CommitOptions.__optional_keys__:
            raise TypeError(f"unexpected keyword argument {name!r}")
        advance = options.get("advance") or {}
        update = SequenceUpdate(options.get("writer_id"), options.get("sequence"), advance)
        request_id, fingerprint = options.get("request_id"), ""
        if request_id:
            fingerprint = compute_fingerprint(
                *arguments, update.writer_id, update.sequence, advance
            )
        return cls(change, options.get("message"), request_id, fingerprint, update, author)

    @classmethod
    def for_rows(
        cls, operation: str, data: RowData, partial: bool, author: Author, options: WriteOptions
    ) -> WriteRequest:
        """Build the request of an append, an upsert or an overwrite."""
        rest = options.copy()
        strategy, drop = rest.pop("schema_strategy", None), rest.pop("drop_unknown_columns", False)
        rows = WriteRows(operation, data, partial, strategy, drop)
        content = rest.pop("fingerprint", None) or data
        return cls.create(rows, author, rest, operation, content, partial, strategy, drop)

    def planning_bytes(self, step_bytes: int) -> int:
        """The memory that planning needs: a few times the size of the rows it takes at once."""
        if isinstance(self.change, WriteRows | StaticOverwrite | MergeInto):
            return 4 * min(step_bytes, self.change.data.nbytes)
        return 2 * step_bytes


# The kinds of change


@dataclass(frozen=True)
class WriteRows:
    """Rows to append, upsert, delete by key, or overwrite with."""

    operation: str
    data: RowData
    partial: bool = False
    schema_strategy: str | None = None
    drop_unknown_columns: bool = False
    batch_sizes: tuple[int, ...] = ()
    """For an upsert whose rows are several batches of a stream, which apply in order."""

    def __post_init__(self) -> None:
        if not isinstance(self.data, RowData):
            raise InvalidRequestError(
                f"rows come as a pyarrow Table or reader, not {type(self.data).__name__}"
            )
        if self.operation not in _ROW_OPERATIONS:
            known = ", ".join(_ROW_OPERATIONS)
            raise InvalidRequestError(f'no operation "{self.operation}"; use one of {known}')
        if self.partial and self.operation != "upsert":
            raise InvalidRequestError("only an upsert can be partial")

    def reconcile(self, snapshot: Snapshot) -> ReconciledSchema:
        """Return the schema to write these rows under, or raise if the table cannot take them."""
        strategy = "enforce" if self.operation == "delete" else self.schema_strategy
        sent = self.data.schema
        reconciled = reconcile_columns(snapshot, sent, strategy, self.drop_unknown_columns)
        if self.data.num_rows:
            require_columns(sent, self._required_partition_columns(snapshot.config), "partition")
        return reconciled

    def partial_columns(self, target: WriteTarget) -> pa.Schema | None:
        """The columns that an upsert sets, if stored rows keep their values in the others."""
        if self.partial:
            return self.data.schema
        arrow = target.schema.arrow
        unsent = set(target.config.partition_by) & set(arrow.names) - set(self.data.schema.names)
        if self.operation == "upsert" and unsent and self.data.num_rows:
            return pa.schema(column for column in arrow if column.name not in unsent)
        return None

    def _required_partition_columns(self, config: TableConfig) -> Sequence[str]:
        """Without these, the write would change the null partition by mistake."""
        if self.operation in ("append", "overwrite_table"):
            return ()
        if self.operation == "overwrite" or not config.global_keys:
            return config.partition_by
        if self.operation == "delete" or self.partial:
            return ()
        # The stored partition is kept, but an upsert replaces a struct as a whole.
        return [name for name in config.partition_by if "." in name]


@dataclass(frozen=True)
class DeleteByKey:
    """A delete by record key and partition path, as the meta columns spell them."""

    keys: Sequence[tuple[str, str | None]]


@dataclass(frozen=True)
class DeleteByFilter:
    """A delete of the rows that match a filter."""

    filter: Filter


@dataclass(frozen=True)
class UpdateByFilter:
    """An update that gives columns the values of SQL expressions, in the rows that match."""

    values: Mapping[str, str]
    filter: Filter | None


@dataclass(frozen=True)
class StaticOverwrite:
    """An overwrite of the partitions that have some values, whether or not it has rows for them."""

    data: RowData
    partition: pa.Table
    """One row, with some or all of the partition columns. The data has the same values."""


@dataclass(frozen=True)
class MergeInto:
    """Row actions: what becomes of particular stored rows, as SQL's DML works it out."""

    data: RowData
    """The table's columns, a stored row's `ROW_IDENTITY` (null for an insert), and `ACTION`."""


class RowAction(IntEnum):
    """What one row of a `MergeInto` does. The order of the values matters to the planner."""

    KEEP = 0
    """Changes nothing, but claims the row: no other action may name it."""
    DELETE = 1
    UPDATE = 2
    """Applies whatever its ordering value. The key and partition columns must be as they were."""
    MOVE = 3
    """An update of key or partition columns. The new key must be free."""
    INSERT = 4
    """As an upsert, or an append if the table has no key."""


class NoRows:
    """No change to any row. Its commit can still record a request id or move a sequence."""


class ServiceChange(ABC):
    """A change that a table service plans by itself, as a restore and an erasure do."""

    @abstractmethod
    def plan(self, target: WriteTarget) -> WritePlan:
        """Decide what to write. It is called once in each attempt."""


TableChange = (
    WriteRows
    | DeleteByKey
    | DeleteByFilter
    | UpdateByFilter
    | StaticOverwrite
    | MergeInto
    | NoRows
    | ServiceChange
)


# Writer sequences


@dataclass(frozen=True)
class SequenceUpdate:
    """The writer sequences that a request moves.

    A writer numbers its writes, and the table stores each writer's last number with the rows.
    That makes a stream or a job that starts again write everything exactly once.
    """

    writer_id: str | None = None
    sequence: int | None = None
    advance: Advance = field(default_factory=dict)

    def __post_init__(self) -> None:
        if (self.writer_id is None) != (self.sequence is None):
            raise InvalidRequestError('give both of "writer_id" and "sequence", or neither')
        if self.writer_id in self.advance:
            raise InvalidRequestError(f'"advance" names the call\'s own writer "{self.writer_id}"')
        for writer, sequence in self.new_sequences.items():
            check_writer_id(writer)
            check_sequence(sequence)
        for writer, (old, new) in self.advance.items():
            if old is not None and check_sequence(old) > new:
                raise InvalidRequestError(
                    f'the sequence of "{writer}" cannot go back from {old} to {new}'
                )

    @property
    def new_sequences(self) -> Sequences:
        """The sequences that its writers have once the request is committed."""
        moved = {writer: new for writer, (_, new) in self.advance.items()}
        if self.writer_id is not None and self.sequence is not None:
            moved[self.writer_id] = self.sequence
        return moved

    def is_repeat(self, stored: Sequences) -> bool:
        """Whether the writer has committed this sequence, or a later one, before."""
        if self.writer_id is None or self.sequence is None:
            return False
        return self.sequence <= stored.get(self.writer_id, -1)

    def check(self, stored: Sequences) -> None:
        """Raise unless the stored sequences are those that `advance` expects."""
        for writer, (old, _) in self.advance.items():
            if stored.get(writer) != old:
                raise SequenceMovedError(
                    f'the writer "{writer}" has the sequence {json.dumps(stored.get(writer))}, '
                    f"not {json.dumps(old)}; nothing was written"
                )
        new = sum(writer not in stored for writer in self.new_sequences)
        if new and len(stored) + new > _MAX_WRITERS:
            raise InvalidRequestError(
                f"a table has at most {_MAX_WRITERS} writers; keep an id from run to run"
            )


class SequenceMovedError(ConflictError):
    """A writer's sequence is not the one that the request expects."""


def check_writer_id(writer_id: object) -> None:
    if not (isinstance(writer_id, str) and 0 < len(writer_id) <= _MAX_WRITER_ID_LENGTH):
        raise InvalidRequestError(f"a writer id has 1 to {_MAX_WRITER_ID_LENGTH} characters")


def check_sequence(sequence: object) -> int:
    if type(sequence) is not int or not 0 <= sequence <= _MAX_SEQUENCE:
        raise InvalidRequestError(f"a sequence is an integer from 0 to 2^63 - 1, not {sequence!r}")
    return sequence


# The request's columns and the table's


def reconcile_schema(
    context: TableContext, snapshot: Snapshot, request: WriteRequest
) -> WriteTarget:
    """Compare the columns that a request brings with the table's, and pick the schema to commit."""
    match change := request.change:
        case WriteRows():
            reconciled = change.reconcile(snapshot)
        case StaticOverwrite():
            reconciled = WriteRows("overwrite", change.data).reconcile(snapshot)
        case MergeInto(data=data) if data.num_rows:
            columns = data.schema.remove(data.schema.get_field_index(ACTION))
            reconciled = reconcile_columns(snapshot, columns)
        case _:
            reconciled = ReconciledSchema(snapshot.schema)
    target = WriteTarget(context, snapshot, reconciled.schema, reconciled.dropped)
    if target.changes_schema and target.config.schema_strategy != "merge":
        request.author.check_may_alter()
    return target


def reconcile_columns(
    snapshot: Snapshot, sent: pa.Schema, strategy: str | None = None, drop_unknown: bool = False
) -> ReconciledSchema:
    """Return the schema under which the table takes these columns, by a schema strategy."""
    config = snapshot.config
    if strategy not in (None, *SCHEMA_STRATEGIES):
        raise InvalidRequestError(f'schema_strategy is "enforce" or "merge", not "{strategy}"')
    if strategy == "merge" and drop_unknown:
        raise InvalidRequestError('drop_unknown_columns goes with the schema strategy "enforce"')
    return evolve_schema(
        snapshot.schema,
        sent,
        merge=not drop_unknown and (strategy or config.schema_strategy) == "merge",
        drop_unknown=drop_unknown,
        protected=config.protected_columns,
        allow_on_read=config.allows_schema_on_read,
        past=lambda: past_schemas(snapshot.state),
    )


def require_columns(sent: pa.Schema, names: Sequence[str], role: str) -> None:
    """Raise unless all these columns were sent. `role` says what they are, for the message."""
    for name in names:
        if type_at(sent, name) is None:
            raise SchemaMismatchError(f'the rows lack the {role} column "{name}"')


# Fingerprints


def compute_fingerprint(*arguments: object) -> str:
    """Hash a request's rows and values, to tell a repeat from another use of its request id.

    Fingerprints are stored with the table and compared by other servers. So they depend only on
    what was asked for, and not on the process, on how rows were cut into batches, or on their
    encoding.
    """
    text = json.dumps(arguments, sort_keys=True, default=_as_json)
    return xxhash.xxh3_64_hexdigest(text.encode())


def _as_json(value: object) -> object:
    if isinstance(value, RowData):
        return _summarize_rows(value)
    if isinstance(value, Mapping):
        return dict(value)
    # The order of a set differs from process to process.
    return sorted(map(repr, value)) if isinstance(value, Set) else repr(value)


def _summarize_rows(data: RowData) -> object:
    if isinstance(data, Spool) and data.summary is not None:
        return data.summary
    digest = RowDigest(data.schema)
    for rows in read_in_steps(data, CHUNK_BYTES):
        digest.add(consolidate(rows))
    return digest.summarize()


class RowDigest:
    """Running hashes of each column's values, lengths and nulls, at every depth of nesting.

    The order of rows counts, since the last of a key wins. That of columns does not.
    """

    def __init__(self, schema: pa.Schema) -> None:
        self._names = schema.names
        self._num_rows = 0
        self._hashes: dict[tuple[str, ...], xxhash.xxh3_64] = defaultdict(xxhash.xxh3_64)
        self._num_values: dict[tuple[str, ...], int] = defaultdict(int)

    def add(self, rows: pa.Table) -> None:
        self._num_rows += rows.num_rows
        for name, column in zip(self._names, rows.columns, strict=True):
            # Copying short arrays of numbers costs less than hashing each on its own.
            is_short = column.num_chunks > 1 and len(column) < _SHORT_ARRAY_ROWS * column.num_chunks
            joins = is_short and pa.types.is_primitive(column.type)
            for values in [single_chunk(column)] if joins else column.chunks:
                self._add_values((name,), values)

    def summarize(self) -> object:
        """Return what stands for all the rows in a fingerprint."""
        digests = sorted((path, running.hexdigest()) for path, running in self._hashes.items())
        return (self._num_rows, sorted(self._names), digests) if self._num_rows else []

    def _add_values(self, path: tuple[str, ...], values: Any) -> None:
        values = _decoded(values)
        start = self._num_values[path]
        self._num_values[path] += len(values)
        if values.null_count:  # the bytes under a null may be anything
            nulls = np.flatnonzero(values.is_null().to_numpy(zero_copy_only=False))
            self._hashes[*path, "nulls"].update((nulls + start).data)
            values = values.drop_null()
        if len(values):
            self._add_present(path, values)

    def _add_present(self, path: tuple[str, ...], values: Any) -> None:
        kind = values.type
        if label := _STRING_LABELS.get(kind.id):
            self._add_strings((*path, label), values)
        elif isinstance(kind, LIST_TYPES):
            lengths = values.value_lengths().to_numpy().astype(np.int32, copy=False)
            self._hashes[*path, "lengths"].update(lengths.data)
            self._add_values((*path, "items"), values.flatten())
        elif isinstance(kind, pa.StructType):
            for child, column in zip(kind, values.flatten(), strict=True):
                self._add_values((*path, "field", child.name), column)
        elif isinstance(kind, pa.UnionType):
            return  # no table can store one, so the column is refused or dropped
        elif kind == pa.bool_():
            self._hashes[*path, "bool"].update(values.to_numpy(zero_copy_only=False).data)
        else:
            width = kind.byte_width
            own = values.buffers()[1].slice(values.offset * width, len(values) * width)
            self._hashes[*path, str(kind)].update(own)

    def _add_strings(self, path: tuple[str, ...], values: Any) -> None:
        is_small = values.type in (pa.string(), pa.binary())
        values = values if is_small else values.cast(pa.large_binary())
        _, offset_buffer, text = values.buffers()
        width = 4 if is_small else 8
        offsets = np.frombuffer(offset_buffer, f"i{width}", len(values) + 1, width * values.offset)
        lengths = (offsets[1:] - offsets[:-1]).astype(np.int32, copy=False)
        self._hashes[*path, "lengths"].update(lengths.data)
        self._hashes[path].update(memoryview(text or b"")[offsets[0] : offsets[-1]])


def _decoded(values: Any) -> Any:
    """Return the same values in a plain layout, with a map as the list of its entries."""
    kind = values.type
    if isinstance(kind, pa.BaseExtensionType):
        return _decoded(values.storage)
    if isinstance(kind, pa.DictionaryType):
        return _decoded(values.dictionary).take(values.indices)
    if isinstance(kind, pa.RunEndEncodedType):
        return _decoded(pc.call_function("run_end_decode", [values]))
    if isinstance(kind, pa.MapType):
        return values.view(pa.list_(kind.field(0)))
    if kind.id in _VIEW_IDS:
        return values.cast(pa.large_string() if kind in _TEXT else pa.large_binary())
    return values
