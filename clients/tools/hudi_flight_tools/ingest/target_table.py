"""The table that is written to: its settings, its creation, and its stored values."""

import uuid
from collections.abc import Iterator, Mapping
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
from hudi_flight_engine.spi import IS_DELETED, column_at, top_level_columns
from hudi_flight_tools.ingest.connection import ReconnectingClient
from hudi_flight_tools.ingest.decoding.messages import TargetLayout, key_of
from hudi_flight_tools.ingest.errors import BadMessageError, IngestError, OffsetsMovedError
from hudi_flight_tools.ingest.options import SinkOptions

Advance = Mapping[str, tuple[int | None, int]]

_STRATEGY = "hoodie.schema.evolution.strategy"
_KEYS_A_SCAN = 20_000


class Destination:
    def __init__(self, link: ReconnectingClient, target: SinkOptions) -> None:
        self._link, self._target = link, target
        self._described: Description | None = None

    @property
    def exists(self) -> bool:
        return self._described is not None

    def refresh(self) -> Mapping[str, int]:
        """Reads the table's schema again, and returns its writers' sequences."""
        try:
            self._described = self._link.call(lambda db: db.table(self._target.table).describe())
        except NotFoundError as error:
            if self._described:
                raise
            if not self._target.create:
                raise IngestError(f"{error} (--create makes a table from the messages)") from None
            return {}
        _check_settings(self._described, self._target)
        return self._described.writers

    def layout(self, messages: pa.RecordBatch) -> TargetLayout:
        """The table's, or else that which these messages would give it."""
        target, table = self._target, self._described
        if table:
            schema, key, ordering = table.schema, table.key, table.ordering
            partition_by, global_keys = table.partition_by, table.global_keys
        else:
            schema, key, ordering = pa.schema([]), target.key, target.ordering
            partition_by = target.partition_by
            global_keys = target.global_keys or target.format == "debezium"
            if not key and target.format == "debezium":
                key = key_of(messages) or ()
            if not key and target.operation == "upsert":
                raise IngestError("upserts need a key; name its columns with --key")
        upserts = bool(key) and target.operation != "append"
        return TargetLayout(schema, key, ordering, upserts, partition_by, global_keys)

    def create(self, rows: pa.Table, layout: TargetLayout) -> None:
        target = self._target
        schema = pa.schema([field for field in rows.schema if field.name != IS_DELETED])
        for place, field in enumerate(schema):
            if field.name in layout.key and field.type == pa.float64():  # the key 1, written 1.0
                schema = schema.set(place, field.with_type(pa.int64()))
        for name in top_level_columns(*target.partition_by):
            if name not in schema.names:
                raise IngestError(f'the first messages have no value for the partition "{name}"')
        moves_rows = layout.global_keys and layout.upserts and bool(target.partition_by)
        try:
            self._link.call(
                lambda db: db.create_table(
                    target.table,
                    schema,
                    key=layout.key,
                    partition_by=target.partition_by,
                    ordering=layout.ordering,
                    type=target.type or "mor",
                    global_keys=moves_rows,
                    if_not_exists=True,
                )
            )
        except SchemaMismatchError as error:
            raise BadMessageError(str(error)) from None
        self.refresh()

    def check_deletes_by_key(self) -> None:
        if self._described and not _finds_rows_by_key(self._described):
            raise BadMessageError("it deletes by key alone, which needs a table with global_keys")

    def write(self, rows: pa.Table | None, layout: TargetLayout, advance: Advance) -> None:
        """One commit. With no rows, only the offsets move."""
        operation: Operation = "upsert" if layout.upserts else "append"
        try:
            self._put(operation, rows, advance)
        except (InvalidRequestError, SchemaMismatchError, TooLargeError) as error:
            if rows is None:
                raise
            self._put(operation, None, {})  # if this is refused too, no message is to blame
            raise BadMessageError(f"the table refuses it: {error}") from None

    def truncate(self, advance: Advance) -> None:
        self._put("overwrite_table", None, advance)

    def stored(
        self, keys: pa.Table, layout: TargetLayout, columns: list[str]
    ) -> Iterator[pa.Table]:
        """The stored rows that have these keys, and maybe others."""
        for start in range(0, len(keys), _KEYS_A_SCAN):
            some = keys.slice(start, _KEYS_A_SCAN)
            terms = [
                [name, "in", _literals(values)]
                for name in layout.key
                if not pa.types.is_binary((values := column_at(some, name)).type)
            ]
            yield self._scan(columns, terms or None)

    def _scan(self, columns: list[str], terms: list[list[Any]] | None) -> pa.Table:
        name = self._target.table
        return self._link.call(
            lambda db: db.table(name).scan(columns=columns, filter=terms).to_arrow()
        )

    def _put(self, operation: Operation, rows: pa.Table | None, advance: Advance) -> None:
        assert self._described
        data = self._described.schema.empty_table() if rows is None else rows
        request_id = str(uuid.uuid4())
        strategy: SchemaStrategy | None = self._target.schema_strategy
        if strategy is None and _STRATEGY not in self._described.properties:
            strategy = "merge"

        def put(db: Connection) -> None:
            write = getattr(db.table(self._target.table), operation)
            try:
                write(data, advance=advance, request_id=request_id, schema_strategy=strategy)
            except ConflictError as error:
                raise OffsetsMovedError(str(error)) from None

        self._link.call(put)


def _check_settings(table: Description, target: SinkOptions) -> None:
    for name in ("key", "partition_by", "ordering", "type"):
        asked, found = getattr(target, name), getattr(table, name)
        if asked and asked != found:
            shown = found if isinstance(found, str) else ",".join(found) or "none"
            option = name.replace("_", "-")
            raise IngestError(f'--{option} differs from that of "{table.table}", which is {shown}')
    if target.global_keys and not _finds_rows_by_key(table):
        raise IngestError(f'--global-keys was given, but "{table.table}" has keys by partition')
    if target.operation == "upsert" and not table.key:
        raise IngestError(f'upserts need a key, and "{table.table}" has none')
    follows_rows = target.format == "debezium" and table.key and target.operation != "append"
    if follows_rows and not _finds_rows_by_key(table):
        raise IngestError(
            f'Debezium does not say which partition a row has left, so "{table.table}" needs '
            "global_keys, or partition columns that are part of its key"
        )


def _finds_rows_by_key(table: Description) -> bool:
    return table.global_keys or set(table.partition_by) <= set(table.key)


def _literals(values: "pa.ChunkedArray[Any]") -> list[Any]:
    """A filter reads a string as the type of its column."""
    distinct = values.unique()
    return (
        distinct if pa.types.is_integer(values.type) else distinct.cast(pa.string())
    ).to_pylist()
