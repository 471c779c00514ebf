"""Holding new rows to what their columns declare: defaults and NOT NULL."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import datetime
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from hudi_flight_engine.arrow.arrays import Mask, Numbers, repeat_value
from hudi_flight_engine.errors import InvalidRequestError, SchemaMismatchError
from hudi_flight_engine.expr.clauses import evaluate_constant
from hudi_flight_engine.schema.coercion import coerce_rows
from hudi_flight_engine.schema.table_schema import TableSchema

Defaults: TypeAlias = "Mapping[str, pa.Scalar[Any]]"
"""The values that one write gives to the columns that it leaves out."""

_AWKWARD_TIME = datetime.fromisoformat("2001-02-03 04:05:06.789012Z")
"""A default that reads the clock must fit its column at any time, and not only at midnight."""


def evaluate_default(column: pa.Field[Any], sql: str, now: datetime) -> pa.Scalar[Any]:
    """Return the value that a column's default has at a time."""
    try:
        return evaluate_constant(sql, column.type, now)
    except InvalidRequestError as error:
        raise InvalidRequestError(f'bad default for the column "{column.name}": {error}') from error


def evaluate_defaults(schema: TableSchema, now: datetime) -> Defaults:
    return {
        name: evaluate_default(schema.arrow.field(name), sql, now)
        for name, sql in schema.defaults.items()
    }


def check_defaults(schema: TableSchema) -> None:
    """Refuse a default that its column cannot store."""
    for name, value in evaluate_defaults(schema, _AWKWARD_TIME).items():
        coerce_rows(pa.table({name: repeat_value(value, 1)}), schema, [name])


def with_defaults(sent: pa.Table, defaults: Defaults) -> pa.Table:
    """Add the columns that have a default and were not sent. A null that was sent stays null."""
    for name, value in defaults.items():
        if not sent.schema.get_all_field_indices(name):
            sent = sent.append_column(name, repeat_value(value, sent.num_rows))
    return sent


def check_not_null(
    schema: TableSchema,
    rows: pa.Table,
    is_row: Mask | None = None,
    row_numbers: Numbers | None = None,
) -> None:
    """Raise if a NOT NULL column has a null. A delete, for which `is_row` is false, may have."""
    for name in schema.not_null:
        if rows[name].null_count:
            is_null = np.asarray(rows[name].is_null())
            for row in np.flatnonzero(is_null if is_row is None else is_null & is_row)[:1]:
                number = row if row_numbers is None else row_numbers[row]
                raise SchemaMismatchError(
                    f'row {number}: column "{name}" is NOT NULL, but has no value'
                )
