"""A table's schema at one point in time, in each of the forms that the engine needs."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import pyarrow as pa

from hudi_flight_engine.errors import ConflictError, CorruptError, HudiError, SchemaMismatchError
from hudi_flight_engine.runtime.cache import cached_property
from hudi_flight_engine.schema.attributes import AttributeChanges, ColumnAttributes, table_comment
from hudi_flight_engine.schema.avro import default_value, format_avro, parse_avro, table_record
from hudi_flight_engine.schema.column_types import check_distinct_names, new_column
from hudi_flight_engine.schema.columns import META_FIELDS, META_NODES, SchemaNode
from hudi_flight_engine.schema.field_ids import number_versions, with_field_id
from hudi_flight_engine.schema.internal_schema import (
    UNSTAMPED,
    InternalSchemaHistory,
    copy_ids,
    copy_known_ids,
)
from hudi_flight_engine.schema.labels import label_of, record_labels


@dataclass(frozen=True, eq=False, repr=False)
class TableSchema:
    """A table's columns, as an Avro schema, a tree and an Arrow schema. It is immutable.

    It is compared and hashed by its text, which is cheap enough for cache keys.
    """

    avro: str
    """Avro JSON with no meta columns."""
    row: SchemaNode
    """The root of the tree: a struct of the table's own columns."""
    history: InternalSchemaHistory | None = None
    """The versions of the internal schema, if the table uses schema-on-read."""

    @staticmethod
    def from_avro(
        avro: str, *, latest_schema: str | None = None, history: str | None = None
    ) -> "TableSchema":
        """Parse a commit's `schema` and `latest_schema`, and the newest `.schemacommit` file."""
        try:
            return _parse(avro, latest_schema or None, history if latest_schema else None)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise CorruptError(f"the table's schema is not valid: {error!r}") from error

    @staticmethod
    def from_arrow(schema: pa.Schema, table_name: str) -> "TableSchema":
        """Return the schema of a new table that stores rows of `schema`, with its attributes."""
        fields = [field for field in schema if field.name not in META_NODES]
        if not fields:
            raise SchemaMismatchError("a table needs at least one column")
        check_distinct_names((), (field.name for field in fields))
        columns = tuple(new_column((field.name,), field.type) for field in fields)
        attributes = AttributeChanges.from_arrow(fields, schema.metadata)
        row = attributes.apply(table_record(table_name, columns))
        return TableSchema.from_avro(format_avro(record_labels(row, None, pa.struct(fields))))

    @cached_property
    def arrow(self) -> pa.Schema:
        """The canonical types, all nullable, with no meta columns."""
        return pa.schema([column.field for column in self.row.children])

    @cached_property
    def storage_schema(self) -> pa.Schema:
        """The types to write Parquet with. They differ only for another writer's schema."""
        return pa.schema([column.storage_field for column in self.row.children])

    @cached_property
    def file_schema(self) -> pa.Schema:
        """The columns of a data file, with field ids: the meta columns, then `storage_schema`."""
        fields = [*META_FIELDS, *self.storage_schema]
        return pa.schema(map(with_field_id, fields, self.numbered_versions[-1].children))

    @cached_property
    def numbered_versions(self) -> list[SchemaNode]:
        """The root of each version up to this one, with the meta columns and with field ids."""
        return number_versions(self.row, self.history)

    @cached_property
    def is_restricted(self) -> bool:
        """Whether the Avro schema allows some column fewer values than its canonical type does."""
        return any(column.is_restricted for column in self.row.children)

    @property
    def comment(self) -> str | None:
        return table_comment(self.row)

    @cached_property
    def attributes(self) -> dict[str, ColumnAttributes]:
        """The comment, NOT NULL and default that each column declares."""
        return {column.name: ColumnAttributes.from_node(column) for column in self.row.children}

    @cached_property
    def not_null(self) -> tuple[str, ...]:
        return tuple(name for name, one in self.attributes.items() if one.not_null)

    @cached_property
    def defaults(self) -> dict[str, str]:
        """The SQL of each default, by its column."""
        return {name: one.default for name, one in self.attributes.items() if one.default}

    @cached_property
    def labels(self) -> list[tuple[str, str]]:
        """The label and the name of each column and field that was made for a label."""
        labels = ((label_of(column), column.name) for _, column in self.row.walk())
        return [(label, name) for label, name in labels if label is not None]

    @cached_property
    def avro_with_meta(self) -> str:
        return format_avro(self.row.with_children([*META_NODES.values(), *self.row.children]))

    @property
    def on_read(self) -> bool:
        """Whether the table uses schema-on-read, so that columns match by id and not by name."""
        return self.history is not None

    @property
    def history_json(self) -> str | None:
        """The content of the `.schemacommit` file that goes with each commit."""
        self._require_stamp()
        return self.history.text if self.history else None

    def commit_metadata(self) -> dict[str, str]:
        """Return the entries that record this schema in a commit's extra metadata."""
        self._require_stamp()
        if self.history is None:
            return {"schema": self.avro}
        return {"schema": self.avro, "latest_schema": self.history.current.text}

    def stamped(self, instant: str) -> "TableSchema":
        """Date an uncommitted schema-on-read change with the instant that will commit it."""
        if self.history is None or self.history.current.id != UNSTAMPED:
            return self
        if int(instant) <= self.history.versions[1].id:
            raise ConflictError(f"the schema was changed after {instant}; try again")
        return TableSchema(self.avro, self.row, self.history.stamped(int(instant)))

    def with_columns(self, fields: "Iterable[pa.Field[Any]]") -> "TableSchema":
        """Append those of `fields` that are missing, without making a new version."""
        added = [new_column((f.name,), f.type) for f in fields if f.name not in self.row.by_name]
        if not added:
            return self
        row = self.row.with_children([*self.row.children, *added])
        return TableSchema(format_avro(row), row, self.history)

    def with_ids(self, past: "PastSchemas" = tuple) -> "TableSchema":
        """Return the same columns with schema-on-read turned on."""
        if self.history is not None:
            return self
        history = InternalSchemaHistory.begin(
            self.row, [(instant, then.row) for instant, then in past()]
        )
        return TableSchema(self.avro, copy_ids(self.row, history.current.row), history)

    def changed_to(self, row: SchemaNode) -> "TableSchema":
        """Return the schema that follows this one. `row` is an edited `self.row`."""
        if row == self.row:
            return self
        if self.history is None:
            return TableSchema.from_avro(format_avro(row))
        history = self.history.extended(row)
        avro = format_avro(row)
        return TableSchema(avro, copy_ids(parse_avro(avro), history.current.row), history)

    def followed_by(self, later: "TableSchema", instant: str) -> "TableSchema":
        """Return `later`, which a commit recorded without ids, with this schema's ids by name."""
        if later.arrow == self.arrow:
            return self
        return self.changed_to(copy_known_ids(later.row, self.row)).stamped(instant)

    def column_default(self, column: str) -> "pa.Scalar[Any]":
        """Return a column's Avro default, by which Hudi merges rows, or null if it has none."""
        return default_value(META_NODES.get(column) or self.row.by_name[column])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TableSchema) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __repr__(self) -> str:
        return f"TableSchema({self.row.type}, on_read={self.on_read})"

    @cached_property
    def _identity(self) -> tuple[object, ...]:
        if self.history is None:
            return (self.avro,)
        return (self.avro, self.history.current.id, self.history.text)

    def _require_stamp(self) -> None:
        if self.history is not None and self.history.current.id == UNSTAMPED:
            raise HudiError("a schema change must be stamped before it is committed")


PastSchemas = Callable[[], Iterable[tuple[str, TableSchema]]]
"""Loads each commit's requested time and schema, oldest first. Called only to turn on ids."""


@lru_cache(maxsize=256)
def _parse(avro: str, latest_schema: str | None, history_json: str | None) -> TableSchema:
    written = parse_avro(avro)
    row = written.with_children(c for c in written.children if c.name not in META_NODES)
    history = InternalSchemaHistory.parse(latest_schema, history_json) if latest_schema else None
    if history is not None:
        row = copy_ids(row, history.current.row)
    return TableSchema(avro if row.type == written.type else format_avro(row), row, history)
