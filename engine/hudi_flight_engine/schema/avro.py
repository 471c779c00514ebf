"""Converting between Avro schemas, in which Hudi stores a table's schema, and `SchemaNode`s.

Records and decimals get the Avro names that Spark would give them. Whatever another writer put in a
schema, such as names, defaults and docs, is kept in the nodes and written back.
"""

import json
import re
from dataclasses import replace
from decimal import Decimal
from typing import Any

import pyarrow as pa

from hudi_flight_engine.errors import UnsupportedError
from hudi_flight_engine.schema.column_types import MAX_PRECISION
from hudi_flight_engine.schema.columns import (
    ELEMENT,
    MAP_KEY,
    VALUE,
    ColumnPath,
    NodeKind,
    SchemaNode,
    dotted,
)

_PRIMITIVES: dict[str, pa.DataType] = {
    "null": pa.null(),
    "boolean": pa.bool_(),
    "int": pa.int32(),
    "long": pa.int64(),
    "float": pa.float32(),
    "double": pa.float64(),
    "bytes": pa.binary(),
    "string": pa.string(),
}
_LOGICAL: dict[tuple[str, str], pa.DataType] = {
    ("int", "date"): pa.date32(),
    ("int", "time-millis"): pa.time32("ms"),
    ("long", "time-micros"): pa.time64("us"),
    ("long", "timestamp-millis"): pa.timestamp("ms", "UTC"),
    ("long", "timestamp-micros"): pa.timestamp("us", "UTC"),
    ("long", "local-timestamp-millis"): pa.timestamp("ms"),
    ("long", "local-timestamp-micros"): pa.timestamp("us"),
}
_UNSUPPORTED_LOGICAL = ("variant", "vector", "timestamp-nanos", "local-timestamp-nanos")
_AVRO_BY_TYPE: dict[pa.DataType, Any] = {
    **{leaf: name for name, leaf in _PRIMITIVES.items()},
    **{leaf: {"type": base, "logicalType": name} for (base, name), leaf in _LOGICAL.items()},
}


def compact_json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def table_record(table_name: str, columns: tuple[SchemaNode, ...]) -> SchemaNode:
    """Return the root node of a new table, with the record name that Spark would give it."""
    name = re.sub(r"^[0-9]|[^A-Za-z0-9_]", "__", table_name)
    header = {"type": "record", "name": f"{name}_record", "namespace": f"hoodie.{name}"}
    return SchemaNode("", NodeKind.STRUCT, columns, optional=False, avro_type=compact_json(header))


def parse_avro(text: str) -> SchemaNode:
    """Parse the JSON of a table's Avro schema."""
    row = _AvroParser().column((), json.loads(text), namespace="")
    if row.kind is not NodeKind.STRUCT:
        raise ValueError("a table's schema must be a record")
    return row


def format_avro(row: SchemaNode) -> str:
    """Return the JSON of the Avro schema for a table's root node."""
    return compact_json(_AvroPrinter().type(row, namespace=""))


def with_default_avro_names(column: SchemaNode) -> SchemaNode:
    """Forget the Avro names of structs and decimals, so that they follow a renamed field.

    Spark expects those names to be derived from the field's.
    """
    is_default = column.kind is NodeKind.STRUCT or (
        pa.types.is_decimal(column.leaf)
        and fixed_size(column) == decimal_size(column.leaf.precision)
    )
    children = tuple(map(with_default_avro_names, column.children))
    return replace(column, children=children, avro_type=None if is_default else column.avro_type)


def decimal_size(precision: int) -> int:
    """Return the fewest bytes that hold every decimal of this precision, and its sign."""
    return int(10**precision - 1).bit_length() // 8 + 1


def fixed_size(column: SchemaNode) -> int | None:
    """Return the bytes that a decimal column takes, or None if they vary."""
    avro = json.loads(column.avro_type) if column.avro_type else _default_leaf_avro(column, "")
    size: int | None = avro.get("size")
    return size


def default_value(column: SchemaNode) -> "pa.Scalar[Any]":
    """Return a column's Avro default in its canonical type, or null if it has none."""
    default = json.loads(column.avro_attributes or "{}").get("default")
    return pa.scalar(_python_value(default, column), column.type)


def _python_value(value: Any, column: SchemaNode) -> Any:
    """Decode Avro's JSON form of a value."""
    if value is None:
        return None
    if column.kind is NodeKind.STRUCT:
        return {c.name: _python_value(value.get(c.name), c) for c in column.children}
    if column.kind is NodeKind.LIST:
        return [_python_value(item, column.children[0]) for item in value]
    if column.kind is NodeKind.MAP:
        return [(key, _python_value(item, column.children[1])) for key, item in value.items()]
    if pa.types.is_decimal(column.leaf):
        unscaled = int.from_bytes(value.encode("latin-1"), signed=True)
        return Decimal(f"{unscaled}E-{column.leaf.scale}")
    if column.type == pa.binary():
        return value.encode("latin-1")
    if pa.types.is_floating(column.leaf):
        return float(value)
    return value * 1000 if getattr(column.leaf, "unit", None) == "ms" else value


class _AvroParser:
    """Turns one Avro schema into nodes, and remembers the named types that it may refer back to."""

    def __init__(self) -> None:
        self._defined: dict[str, SchemaNode] = {}

    def column(self, path: ColumnPath, avro: Any, namespace: str) -> SchemaNode:
        branches = avro if isinstance(avro, list) else [avro]
        types = [branch for branch in branches if branch != "null"] or ["null"]
        if len(types) > 1:
            raise _unsupported(path, "a union of several types")
        column = self._type(path, types[0], namespace)
        return replace(column, name=path[-1] if path else "", optional="null" in branches)

    def _type(self, path: ColumnPath, avro: Any, namespace: str) -> SchemaNode:
        kind = avro if isinstance(avro, str) else avro["type"]
        if isinstance(avro, dict) and avro.get("logicalType") in _UNSUPPORTED_LOGICAL:
            raise _unsupported(path, f"the type {avro['logicalType']}")
        if kind == "array":
            element = self.column((*path, ELEMENT), avro["items"], namespace)
            return SchemaNode("", NodeKind.LIST, (element,))
        if kind == "map":
            value = self.column((*path, VALUE), avro["values"], namespace)
            return SchemaNode("", NodeKind.MAP, (MAP_KEY, value))
        if kind in ("record", "enum", "fixed") and isinstance(avro, dict):
            return self._define(path, avro, namespace)
        if kind in _PRIMITIVES:
            return _parse_leaf({"type": kind} if isinstance(avro, str) else avro)
        known = self._defined.get(_full_name(kind, namespace)) or self._defined.get(kind)
        if known is None:
            raise _unsupported(path, f'the recursive or undefined type "{kind}"')
        return known

    def _define(self, path: ColumnPath, avro: dict[str, Any], namespace: str) -> SchemaNode:
        full_name = _full_name(avro["name"], avro.get("namespace", namespace))
        own_namespace, _, name = full_name.rpartition(".")
        avro = avro | {"name": name, "namespace": own_namespace}
        if avro["type"] == "record":
            fields = [self._field(path, field, own_namespace) for field in avro.pop("fields")]
            column = SchemaNode("", NodeKind.STRUCT, tuple(fields), avro_type=compact_json(avro))
        else:
            column = _parse_leaf(avro)
        self._defined[full_name] = column
        return column

    def _field(self, parent: ColumnPath, field: dict[str, Any], namespace: str) -> SchemaNode:
        column = self.column((*parent, field["name"]), field["type"], namespace)
        attributes = {key: value for key, value in field.items() if key not in ("name", "type")}
        return replace(column, avro_attributes=compact_json(attributes))


class _AvroPrinter:
    """Turns nodes into one Avro schema, and remembers the named types that it has defined."""

    def __init__(self) -> None:
        self._defined: dict[str, SchemaNode] = {}

    def type(self, column: SchemaNode, namespace: str, field: str = "") -> Any:
        """Return a node's Avro type. `namespace` is the full name of the record with `field`."""
        if column.kind is NodeKind.LIST:
            return {"type": "array", "items": self._union(column.children[0], namespace, field)}
        if column.kind is NodeKind.MAP:
            return {"type": "map", "values": self._union(column.children[1], namespace, field)}
        if column.avro_type:
            avro = json.loads(column.avro_type)
        elif column.kind is NodeKind.STRUCT:
            avro = {"type": "record", "name": field, "namespace": namespace}
        else:
            avro = _default_leaf_avro(column, f"{namespace}.{field}")
        return self._named(column, avro) if isinstance(avro, dict) and "name" in avro else avro

    def _named(self, column: SchemaNode, avro: dict[str, Any]) -> Any:
        """Return a named type's definition, or only its name if it is defined already.

        Avro defines a name once, so a different type of the same name gets a new one.
        """
        full_name = _full_name(avro["name"], avro["namespace"])
        if (earlier := self._defined.get(full_name)) is not None:
            if (earlier.leaf, earlier.children) == (column.leaf, column.children):
                return full_name
            return self._named(column, avro | {"name": avro["name"] + "_"})
        self._defined[full_name] = column
        if column.kind is NodeKind.STRUCT:
            return avro | {"fields": [self._field(child, full_name) for child in column.children]}
        return avro

    def _field(self, column: SchemaNode, namespace: str) -> dict[str, Any]:
        attributes: dict[str, Any] = {"default": None} if column.optional else {}
        if column.avro_attributes:
            attributes = json.loads(column.avro_attributes)
        avro = self._union(column, namespace, column.name)
        if isinstance(avro, list) and attributes.get("default") is not None:
            avro.reverse()  # A union's default must be of its first branch.
        return {"name": column.name, "type": avro, **attributes}

    def _union(self, column: SchemaNode, namespace: str, field: str) -> Any:
        avro = self.type(column, namespace, field)
        return ["null", avro] if column.optional and avro != "null" else avro


def _parse_leaf(avro: dict[str, Any]) -> SchemaNode:
    base, logical = avro["type"], avro.get("logicalType", "")
    leaf: pa.DataType
    if logical == "decimal" and base in ("fixed", "bytes"):
        decimal = pa.decimal128 if avro["precision"] <= MAX_PRECISION else pa.decimal256
        leaf = decimal(avro["precision"], avro.get("scale", 0))
    elif base == "fixed":
        leaf = pa.binary(avro["size"])
    elif base == "enum":
        leaf = pa.string()
    else:
        leaf = _LOGICAL.get((base, logical), _PRIMITIVES[base])
    is_default = _AVRO_BY_TYPE.get(leaf) == (base if len(avro) == 1 else avro)
    avro_type = None if is_default else compact_json(avro)
    return SchemaNode("", leaf=leaf, avro_type=avro_type, symbols=tuple(avro.get("symbols", ())))


def _default_leaf_avro(column: SchemaNode, namespace: str) -> Any:
    leaf = column.leaf
    fixed = {"type": "fixed", "name": "fixed", "namespace": namespace}
    if pa.types.is_decimal(leaf):
        digits = {"precision": leaf.precision, "scale": leaf.scale}
        return fixed | {"size": decimal_size(leaf.precision), "logicalType": "decimal"} | digits
    if pa.types.is_fixed_size_binary(leaf):
        return fixed | {"size": leaf.byte_width}
    return _AVRO_BY_TYPE[leaf]


def _full_name(name: str, namespace: str | None) -> str:
    return f"{namespace}.{name}" if namespace and "." not in name else name


def _unsupported(path: ColumnPath, what: str) -> UnsupportedError:
    return UnsupportedError(
        f'column "{dotted(path)}" has {what}, which is not supported; use Spark to copy the rows '
        "to a table without that type"
    )
