"""The `set` of an update: new values for columns and struct fields."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from itertools import pairwise

import pyarrow as pa

from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_engine.expr import kinds
from hudi_flight_engine.expr.binder import Binder
from hudi_flight_engine.expr.casts import cast_implicitly, is_text_literal
from hudi_flight_engine.expr.columns import find_column, split_name
from hudi_flight_engine.expr.kinds import Values, describe
from hudi_flight_engine.expr.ranges import ColumnPath
from hudi_flight_engine.expr.tree import Column, Expression, batches


class Assignments:
    def __init__(self, values: Mapping[ColumnPath, Expression]) -> None:
        self._values = values
        #: What is assigned to, with dots before struct fields.
        self.targets: frozenset[str] = frozenset(".".join(path) for path in values)
        reads = [path for value in values.values() for path in value.reads]
        #: The top-level columns that `apply` needs.
        self.columns: frozenset[str] = frozenset(path[0] for path in [*values, *reads])

    def apply(self, rows: pa.Table) -> pa.Table:
        """The same table with the targets replaced. Every expression sees the old row."""
        old = batches(rows, self.columns)
        for name in dict.fromkeys(path[0] for path in self._values):
            index = rows.schema.get_field_index(name)
            field = rows.schema.field(index)
            chunks = [self._updated((name,), field, batch) for batch in old]
            rows = rows.set_column(index, field, pa.chunked_array(chunks, field.type))
        return rows

    def _updated(
        self, path: ColumnPath, field: pa.Field[pa.DataType], rows: pa.RecordBatch
    ) -> Values:
        values: Values
        if path in self._values:
            with _setting(".".join(path)):
                values = self._values[path].evaluate(rows)
        elif isinstance(field.type, pa.StructType) and self._assigns_below(path):
            # As in Spark, setting a field of a null struct makes a struct.
            children = [self._updated((*path, child.name), child, rows) for child in field.type]
            values = pa.StructArray.from_arrays(children, fields=list(field.type))
        else:
            values = Column(path, field.type).evaluate(rows)
        if values.null_count and not field.nullable:
            raise InvalidRequestError(f'"{".".join(path)}" cannot be null')
        return values if values.type == field.type else values.cast(field.type)

    def _assigns_below(self, path: ColumnPath) -> bool:
        return any(target[: len(path)] == path for target in self._values)


def parse_assignments(
    set: Mapping[str, str], schema: pa.Schema, *, now: datetime | None = None
) -> Assignments:
    """Parse and type-check an update. `now` replaces the clock behind `current_timestamp`."""
    if not set:
        raise InvalidRequestError("an update must set at least one column")
    binder = Binder(schema, now)
    values: dict[ColumnPath, Expression] = {}
    for name, sql in set.items():
        with _setting(name):
            if not isinstance(sql, str):
                raise InvalidRequestError(f"give a SQL expression as a string, not {sql!r:.100}")
            # Callers match targets against key columns, so another case must not slip through.
            target = find_column(split_name(name, schema), schema, ignore_case=False)
            values[target.path] = _stored_as(binder.bind_sql(sql), target.reads[target.path])
    for outer, inner in pairwise(sorted(values)):
        if inner[: len(outer)] == outer:
            raise InvalidRequestError(f'cannot set both "{".".join(outer)}" and a field of it')
    return Assignments(values)


@contextmanager
def _setting(name: str) -> Iterator[None]:
    try:
        yield
    except InvalidRequestError as error:
        raise InvalidRequestError(f'cannot set "{name}": {error}') from error


def _stored_as(value: Expression, to: pa.DataType) -> Expression:
    """The value in its target's type. A literal may be parsed, and anything printed as text."""
    if not (is_text_literal(value) or to == pa.string()):
        try:
            kinds.common_type([value.type, to])
        except InvalidRequestError:
            raise InvalidRequestError(
                f"it is {describe(to)} and the value is {describe(value.type)}; use CAST"
            ) from None
    return cast_implicitly(value, to)
