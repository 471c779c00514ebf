"""The table that a streaming ingest writes to, as seen through the server."""

import uuid
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from hudi_flight import (
    ConflictError,
    Connection,
    Description,
    InvalidRequestError,
    NotFoundError,
    SchemaMismatchError,
    TooLargeError,
)
from hudi_flight.protocol.requests import Operation, SchemaStrategy
from hudi_flight_engine.spi import IS_DELETED, column_at, to_storable_name, top_level_columns
from hudi_flight_tools.ingest.connection import ReconnectingClient
from hudi_flight_tools.ingest.decoding.changes import TargetLayout
from hudi_flight_tools.ingest.decoding.messages import MessageDecoder
from hudi_flight_tools.ingest.errors import BadMessageError, IngestError, OffsetsMovedError
from hudi_flight_tools.ingest.options import SCHEMA_STRATEGY_PROPERTY, SinkOptions

OffsetMoves = Mapping[str, tuple[int | None, int]]
"""By writer id, the offset that the table must have now, and the offset that a commit gives it."""

_KEYS_PER_SCAN = 20_000


class SinkTable:
    """Describes, creates, reads and writes the target table. It may not exist yet."""

    def __init__(
        self, client: ReconnectingClient, options: SinkOptions, decoder: MessageDecoder
    ) -> None:
        self._client, self._options, self._decoder = client, options, decoder
        self._description: Description | None = None

    @property
    def exists(self) -> bool:
        return self._description is not None

    def refresh(self) -> Mapping[str, int]:
        """Describe the table again, and return the sequence of each of its writers."""
        try:
            description = self._client.call(lambda db: db.table(self._options.table).describe())
        except NotFoundError as error:
            if self.exists:
                raise
            if not self._options.create:
                raise IngestError(f"{error} (--create makes a table from the messages)") from None
            return {}
        self._description = description
        _check_options_match(description, self._options)
        return description.writers

    def layout(self, messages: pa.RecordBatch) -> TargetLayout:
        """Return the table's layout or, with no table, the one that these messages would give."""
        options, table = self._options, self._description
        if table:
            schema, key, ordering = table.schema, table.key, table.ordering
            partition_by, global_keys = table.partition_by, table.global_keys
        else:
            schema, key, ordering = pa.schema([]), options.key, options.ordering
            partition_by = options.partition_by
            global_keys = options.global_keys or options.format == "debezium"
            if not key and options.format == "debezium":
                key = self._decoder.infer_key_columns(messages)
            if not key and options.operation == "upsert":
                raise IngestError("upserts need a key; name its columns with --key")
        upserts = bool(key) and options.operation != "append"
        labels = table.labels if table else {}
        return TargetLayout(schema, key, ordering, upserts, partition_by, global_keys, labels)

    def create(self, rows: pa.Table, layout: TargetLayout) -> None:
        """Create the table with the columns of its first rows, unless another consumer has."""
        options = self._options
        schema = pa.schema([field for field in rows.schema if field.name != IS_DELETED])
        for index, field in enumerate(schema):
            if field.name in layout.key and field.type == pa.float64():  # the key 1, written 1.0
                schema = schema.set(index, field.with_type(pa.int64()))
        for name in top_level_columns(*options.partition_by):
            if name not in schema.names:
                raise IngestError(f'the first messages have no value for the partition "{name}"')
        can_move_rows = layout.global_keys and layout.upserts and bool(options.partition_by)
        try:
            self._client.call(
                lambda db: db.create_table(
                    options.table,
                    schema,
                    key=layout.key,
                    partition_by=options.partition_by,
                    ordering=layout.ordering,
                    type=options.type or "mor",
                    global_keys=can_move_rows,
                    if_not_exists=True,
                )
            )
        except SchemaMismatchError as error:
            raise BadMessageError(str(error)) from None
        self.refresh()

    def check_can_delete_by_key(self) -> None:
        if self._description and not _finds_rows_by_key(self._description):
            raise BadMessageError("it deletes by key alone, which needs a table with global_keys")

    def read_keys(self, keys: pa.Table, layout: TargetLayout, columns: list[str]) -> pa.Table:
        """Read some columns of the stored rows that have these keys, and maybe of other rows."""
        parts = []
        for start in range(0, len(keys), _KEYS_PER_SCAN):
            some = keys.slice(start, _KEYS_PER_SCAN)
            terms = [
                [name, "in", _to_filter_literals(values)]
                for name in layout.key
                if not pa.types.is_binary((values := column_at(some, name)).type)
            ]
            parts.append(self._scan(columns, terms or None))
        return pa.concat_tables(parts)

    def write(self, rows: pa.Table | None, layout: TargetLayout, moves: OffsetMoves) -> None:
        """Commit rows together with their offsets. With no rows, only the offsets move."""
        operation: Operation = "upsert" if layout.upserts else "append"
        try:
            self._commit(operation, rows, moves)
        except (InvalidRequestError, SchemaMismatchError, TooLargeError) as error:
            if rows is None:
                raise
            self._commit(operation, None, {})  # if this is refused too, no message is to blame
            raise BadMessageError(f"the table refuses it: {error}") from None

    def truncate(self, moves: OffsetMoves) -> None:
        """Delete every row and move the offsets, in one commit."""
        self._commit("overwrite_table", None, moves)

    def _scan(self, columns: list[str], terms: list[list[Any]] | None) -> pa.Table:
        name = self._options.table
        return self._client.call(
            lambda db: db.table(name).scan(columns=columns, filter=terms).to_arrow()
        )

    def _commit(self, operation: Operation, rows: pa.Table | None, moves: OffsetMoves) -> None:
        assert self._description
        data = self._description.schema.empty_table() if rows is None else rows
        request_id = str(uuid.uuid4())  # the same for every attempt, so that only one commits
        strategy: SchemaStrategy | None = self._options.schema_strategy
        if strategy is None and SCHEMA_STRATEGY_PROPERTY not in self._description.properties:
            strategy = "merge"

        def send(db: Connection) -> None:
            write = getattr(db.table(self._options.table), operation)
            try:
                write(data, advance=moves, request_id=request_id, schema_strategy=strategy)
            except ConflictError as error:
                raise OffsetsMovedError(str(error)) from None

        self._client.call(send)


def _check_options_match(table: Description, options: SinkOptions) -> None:
    """Refuse flags that contradict an existing table, and a table that cannot take the messages."""
    for name in ("key", "partition_by", "ordering", "type"):
        given, stored = getattr(options, name), getattr(table, name)
        if given and (given if name == "type" else _name_columns(given, table)) != stored:
            shown = stored if isinstance(stored, str) else ",".join(stored) or "none"
            flag = name.replace("_", "-")
            raise IngestError(f'--{flag} differs from that of "{table.table}", which is {shown}')
    if options.global_keys and not _finds_rows_by_key(table):
        raise IngestError(f'--global-keys was given, but "{table.table}" has keys by partition')
    if options.operation == "upsert" and not table.key:
        raise IngestError(f'upserts need a key, and "{table.table}" has none')
    applies_events = options.format == "debezium" and table.key and options.operation != "append"
    if applies_events and not _finds_rows_by_key(table):
        raise IngestError(
            f'Debezium does not say which partition a row has left, so "{table.table}" needs '
            "global_keys, or partition columns that are part of its key"
        )


def _name_columns(paths: tuple[str, ...], table: Description) -> tuple[str, ...]:
    """Return the paths of the columns that a flag names, which it may do by their labels."""
    by_label = {label: path for path, label in table.labels.items()}
    return tuple(
        by_label.get(path) or ".".join(map(to_storable_name, path.split("."))) for path in paths
    )


def _finds_rows_by_key(table: Description) -> bool:
    return table.global_keys or set(table.partition_by) <= set(table.key)


def _to_filter_literals(values: "pa.ChunkedArray[Any]") -> list[Any]:
    """List the distinct values as integers or strings. A filter reads a string as any type."""
    distinct = values.unique()
    literals = distinct if pa.types.is_integer(values.type) else distinct.cast(pa.string())
    return literals.to_pylist()
