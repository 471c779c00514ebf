"""Converts between Arrow's types and Spark's. A type that one side lacks is refused."""

from collections.abc import Iterable
from typing import Any

import pyarrow as pa
from pyspark.sql import types

from hudi_flight.errors import SchemaMismatchError, UnsupportedError

_MAX_DECIMAL_DIGITS = 38
_TO_ARROW: dict[type, pa.DataType] = {
    types.NullType: pa.null(),
    types.BooleanType: pa.bool_(),
    types.ByteType: pa.int8(),
    types.ShortType: pa.int16(),
    types.IntegerType: pa.int32(),
    types.LongType: pa.int64(),
    types.FloatType: pa.float32(),
    types.DoubleType: pa.float64(),
    types.StringType: pa.string(),
    types.BinaryType: pa.binary(),
    types.DateType: pa.date32(),
    types.TimestampType: pa.timestamp("us", "UTC"),
    types.TimestampNTZType: pa.timestamp("us"),
}
_FROM_ARROW = {arrow: spark for spark, arrow in _TO_ARROW.items()}


def to_spark_schema(fields: "Iterable[pa.Field[Any]]", parent: str = "") -> types.StructType:
    """Convert an Arrow schema. Everything is nullable, as in Spark's own file sources."""
    return types.StructType(
        [types.StructField(one.name, _spark_type(one.type, parent + one.name)) for one in fields]
    )


def to_arrow_schema(schema: types.StructType) -> pa.Schema:
    """Convert a Spark schema to exactly the Arrow types that Spark's batches must have."""
    return pa.schema(_arrow_fields(schema, ""))


def check_readable(rows: pa.Schema, wanted: types.StructType) -> None:
    """Refuse a Spark schema whose types differ from the table's.

    No value is converted, since Arrow's casts round floats and fill in struct fields.
    """
    for field in wanted:
        if field.name in rows.names:
            stored = _spark_type(rows.field(field.name).type, field.name).simpleString()
            if stored != field.dataType.simpleString():
                raise SchemaMismatchError(
                    f'column "{field.name}" is {stored} in the table, but '
                    f"{field.dataType.simpleString()} in Spark's schema; load the table again, "
                    "and cast afterwards"
                )


def conform_batch(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """Put the columns in Spark's order, with its nullability and its names for list items."""
    names = set(batch.schema.names)
    columns = [
        batch[field.name] if field.name in names else pa.nulls(batch.num_rows, field.type)
        for field in schema
    ]
    return pa.RecordBatch.from_arrays(columns, schema.names).cast(schema)


def _spark_type(kind: pa.DataType, path: str) -> types.DataType:
    if isinstance(kind, pa.StructType):
        return to_spark_schema(kind, f"{path}.")
    if isinstance(kind, pa.MapType):
        return types.MapType(_spark_type(kind.key_type, path), _spark_type(kind.item_type, path))
    if isinstance(kind, pa.ListType):
        return types.ArrayType(_spark_type(kind.value_type, path))
    if (
        isinstance(kind, pa.Decimal128Type)
        and 0 <= kind.scale <= kind.precision <= _MAX_DECIMAL_DIGITS
    ):
        return types.DecimalType(kind.precision, kind.scale)
    if kind not in _FROM_ARROW:
        raise UnsupportedError(
            f'column "{path}" is {kind}, which Spark lacks; leave it out with the option "columns"'
        )
    return _FROM_ARROW[kind]()


def _arrow_fields(struct: types.StructType, parent: str) -> "list[pa.Field[Any]]":
    return [
        pa.field(field.name, _arrow_type(field.dataType, parent + field.name), field.nullable)
        for field in struct
    ]


def _arrow_type(kind: types.DataType, path: str) -> pa.DataType:
    """Convert one type. Spark's own mapping would pass a variant or a vector off as a struct."""
    if isinstance(kind, types.StructType):
        return pa.struct(_arrow_fields(kind, f"{path}."))
    if isinstance(kind, types.MapType):
        item = _arrow_type(kind.valueType, path)
        value: Any = pa.field("value", item, kind.valueContainsNull)  # the stubs take only a type
        return pa.map_(_arrow_type(kind.keyType, path), value)
    if isinstance(kind, types.ArrayType):
        return pa.list_(pa.field("element", _arrow_type(kind.elementType, path), kind.containsNull))
    if isinstance(kind, types.DecimalType):
        return pa.decimal128(kind.precision, kind.scale)
    if type(kind) not in _TO_ARROW:
        raise UnsupportedError(
            f'column "{path}" is {kind.simpleString()}, which a table cannot hold; cast or drop it'
        )
    return _TO_ARROW[type(kind)]
