"""The types that a column can have, and their SQL names.

A new column gets the type nearest to the user's Arrow type that Hudi can store, and is refused if
Spark could not open it. Types are named as in Spark SQL, such as `bigint` or `array<string>`, both
in what users type and in error messages.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

import pyarrow as pa

from hudi_flight_engine.errors import InvalidRequestError, SchemaMismatchError, did_you_mean
from hudi_flight_engine.schema.columns import (
    ELEMENT,
    IS_DELETED,
    MAP_KEY,
    META_COLUMNS,
    UNTYPED_AVRO,
    VALUE,
    ColumnPath,
    NodeKind,
    SchemaNode,
    child_types,
    decoded_type,
    dotted,
    is_bytes,
    is_text,
    node_kind,
)

MAX_PRECISION = 38
"""The most digits that a decimal can have."""

_RESERVED = (*META_COLUMNS, "_hoodie_operation")
_STORED_AS: dict[pa.DataType, pa.DataType] = {
    pa.bool_(): pa.bool_(),
    **dict.fromkeys((pa.int8(), pa.int16(), pa.int32(), pa.uint8(), pa.uint16()), pa.int32()),
    **dict.fromkeys((pa.int64(), pa.uint32(), pa.uint64()), pa.int64()),
    **dict.fromkeys((pa.float16(), pa.float32()), pa.float32()),
    pa.float64(): pa.float64(),
    **dict.fromkeys((pa.date32(), pa.date64()), pa.date32()),
}
_TYPE_NAMES: dict[pa.DataType, tuple[str, ...]] = {
    pa.bool_(): ("boolean", "bool"),
    pa.int8(): ("tinyint", "byte"),
    pa.int16(): ("smallint", "short", "int16"),
    pa.int32(): ("int", "integer", "int32"),
    pa.int64(): ("bigint", "long", "int64"),
    pa.float32(): ("float", "real", "float32", "float4"),
    pa.float64(): ("double", "double precision", "float64", "float8"),
    pa.string(): (
        *("string", "text", "varchar", "char", "character", "character varying"),
        *("nvarchar", "nchar", "clob", "utf8"),
    ),
    pa.binary(): ("binary", "bytes", "varbinary", "blob", "bytea"),
    pa.date32(): ("date", "date32"),
    pa.time64("us"): ("time",),
    pa.timestamp("us", "UTC"): (
        "timestamp",
        "timestamp_ltz",
        "timestamptz",
        "timestamp with time zone",
    ),
    pa.timestamp("us"): ("timestamp_ntz", "datetime", "timestamp without time zone"),
    pa.null(): ("void", "null"),
}
"""The names of each type. The first is the one that we print."""
_TYPES_BY_NAME = {name: data_type for data_type, names in _TYPE_NAMES.items() for name in names}
_MAX_DEPTH = 32
_FLOAT_BITS, _DOUBLE_BITS = 24, 53
_SECOND_DIGITS = 6
_TOKEN = re.compile(r'`(?:[^`]|``)*`|"[^"]*"|\w+|\S')
_WORD = re.compile(r"\w+")


def new_column(path: ColumnPath, data_type: pa.DataType) -> SchemaNode:
    """Make a nullable column at `path`, of the storable type nearest to `data_type`."""
    check_column_name(path)
    if decoded_type(data_type) == pa.null():
        if path == (IS_DELETED,):
            return SchemaNode(IS_DELETED, leaf=pa.bool_())
        return SchemaNode(path[-1], leaf=pa.string(), avro_type=UNTYPED_AVRO)
    if path == (IS_DELETED,) and decoded_type(data_type) != pa.bool_():
        raise _cannot_store(path, "Hudi reads it as a delete marker, so it must be boolean")
    kind, children = node_kind(data_type), child_types(data_type)
    if kind is NodeKind.LEAF:
        stored = stored_type(data_type)
        if stored is None:
            raise _cannot_store(path, _why_not_stored(decoded_type(data_type)))
        return SchemaNode(path[-1], leaf=stored)
    if kind is NodeKind.MAP:
        (_, keys), (_, values) = children
        if stored_type(keys) != pa.string():
            raise _cannot_store(path, f"a map's keys must be strings, not {type_name(keys)}")
        return SchemaNode(path[-1], kind, (MAP_KEY, new_column((*path, VALUE), values)))
    if not children:
        raise _cannot_store(path, "a struct needs at least one field")
    check_distinct_names(path, [name for name, _ in children])
    return SchemaNode(path[-1], kind, tuple(new_column((*path, n), child) for n, child in children))


def stored_type(data_type: pa.DataType) -> pa.DataType | None:
    """Return the type that stores a leaf of this type, or None if Hudi has none."""
    data_type = decoded_type(data_type)
    if is_text(data_type):
        return pa.string()
    if is_bytes(data_type):
        return pa.binary()
    if isinstance(data_type, pa.TimestampType):
        return pa.timestamp("us", "UTC" if data_type.tz else None)
    if pa.types.is_decimal(data_type):
        fits = 0 <= data_type.scale <= data_type.precision <= MAX_PRECISION
        return pa.decimal128(data_type.precision, data_type.scale) if fits else None
    return _STORED_AS.get(data_type)


def is_avro_name(name: str) -> bool:
    return name.isascii() and name.isidentifier()


def check_column_name(path: ColumnPath) -> None:
    """Refuse a name that Avro does not allow, or that Hudi reserves."""
    if not is_avro_name(path[-1]):
        raise _cannot_store(
            path, "a name has only ASCII letters, digits and _, and does not start with a digit"
        )
    if len(path) == 1 and path[0].lower() in _RESERVED:
        raise _cannot_store(path, "Hudi reserves the name")


def check_distinct_names(parent: ColumnPath, names: Iterable[str]) -> None:
    """Refuse sibling names that are equal, or differ only by case."""
    seen: dict[str, str] = {}
    for name in names:
        earlier = seen.get(name.lower())
        if earlier == name:
            raise _cannot_store((*parent, name), "the name is used twice")
        if earlier is not None:
            raise _cannot_store(
                (*parent, name), f'it differs from "{earlier}" only by case, which Spark ignores'
            )
        seen[name.lower()] = name


def _why_not_stored(data_type: pa.DataType) -> str:
    if pa.types.is_time(data_type):
        return "Spark cannot read a time of day; send a string, a number or a timestamp"
    if pa.types.is_decimal(data_type):
        return f"a decimal has at most {MAX_PRECISION} digits and a scale from 0 to that number"
    return f"Hudi has no type for {data_type}"


def _cannot_store(path: ColumnPath, reason: str) -> SchemaMismatchError:
    return SchemaMismatchError(f'column "{dotted(path)}" cannot be stored: {reason}')


# SQL names


def type_name(data_type: pa.DataType) -> str:
    """Return the SQL name of a type, or Arrow's name where SQL has none."""
    data_type = decoded_type(data_type)
    children = [(name, type_name(child)) for name, child in child_types(data_type)]
    match node_kind(data_type):
        case NodeKind.STRUCT:
            return f"struct<{','.join(f'{_quoted(name)}:{text}' for name, text in children)}>"
        case NodeKind.LIST:
            return f"array<{children[0][1]}>"
        case NodeKind.MAP:
            return f"map<{children[0][1]},{children[1][1]}>"
        case NodeKind.LEAF:
            return _leaf_name(data_type)


def _leaf_name(data_type: pa.DataType) -> str:
    if pa.types.is_decimal(data_type):
        return f"decimal({data_type.precision},{data_type.scale})"
    if is_text(data_type):
        return "string"
    if is_bytes(data_type):
        return "binary"
    return _TYPE_NAMES[data_type][0] if data_type in _TYPE_NAMES else str(data_type)


def _quoted(name: str) -> str:
    return name if _WORD.fullmatch(name) else "`" + name.replace("`", "``") + "`"


def parse_type(text: str) -> pa.DataType:
    """Return the Arrow type for a name such as `bigint` or `array<struct<cost: decimal(9,2)>>`."""
    parser = _TypeParser(text)
    data_type = parser.read_type(depth=0)
    parser.expect("")
    return data_type


def parse_columns(text: str) -> pa.Schema:
    """Return the schema for a list such as `id bigint, fare decimal(9,2)`."""
    parser = _TypeParser(text)
    fields = parser.read_fields(depth=0)
    parser.expect("")
    return pa.schema(fields)


class _TypeParser:
    """A recursive-descent parser of type names. The empty token stands for the end of the text."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._unread: list[str] = _TOKEN.findall(text)[::-1]

    def read_type(self, depth: int) -> pa.DataType:
        data_type = self._read_named_type(depth)
        while self._accept("["):
            self.expect("]")
            depth = self._deeper(depth)
            data_type = pa.list_(pa.field(ELEMENT, data_type))
        return data_type

    def read_fields(self, depth: int) -> list[pa.Field[pa.DataType]]:
        fields = [self._read_field(depth)]
        while self._accept(","):
            fields.append(self._read_field(depth))
        return fields

    def expect(self, token: str) -> None:
        if not self._accept(token):
            raise self._unexpected(f'"{token}"' if token else "the end")

    def _read_named_type(self, depth: int) -> pa.DataType:
        name = self._read_rest_of_name(self._read_word("a type").lower())
        if name in ("array", "list", "map", "struct"):
            self.expect("<")
            data_type = self._read_children(name, self._deeper(depth))
            self.expect(">")
            return data_type
        if name in ("decimal", "numeric", "dec"):
            return self._read_decimal()
        size = None
        if name in _TYPES_BY_NAME and self._accept("("):
            size = self._read_number()
            self.expect(")")
            name = self._read_rest_of_name(name)  # as in `timestamp(6) with time zone`
        if name not in _TYPES_BY_NAME:
            hint = did_you_mean(name, [*_TYPES_BY_NAME, "decimal", "array", "map", "struct"])
            raise InvalidRequestError(f'unknown type "{name}"{hint}')
        return _TYPES_BY_NAME[name] if size is None else self._choose_by_size(name, size)

    def _read_rest_of_name(self, name: str) -> str:
        while _WORD.fullmatch(self._peek()):
            name += " " + self._unread.pop().lower()
        return name

    def _choose_by_size(self, name: str, size: int) -> pa.DataType:
        """Return the type that holds all that one with a length or a precision does."""
        data_type = _TYPES_BY_NAME[name]
        if name == "float":
            if not 1 <= size <= _DOUBLE_BITS:
                raise self._invalid(f"a float has 1 to {_DOUBLE_BITS} bits")
            return pa.float32() if size <= _FLOAT_BITS else pa.float64()
        if pa.types.is_timestamp(data_type):
            if size > _SECOND_DIGITS:
                raise self._invalid(f"a second has at most {_SECOND_DIGITS} digits here")
        # Hudi stores no length, so Spark too reads varchar(n) as string.
        elif data_type not in (pa.string(), pa.binary()):
            raise self._invalid(f"{name} takes no length or precision")
        return data_type

    def _read_children(self, name: str, depth: int) -> pa.DataType:
        if name == "struct":
            return pa.struct(self.read_fields(depth))
        first = self.read_type(depth)
        if name != "map":
            return pa.list_(pa.field(ELEMENT, first))
        if first == pa.null():
            raise self._invalid("a map's keys cannot be null")
        self.expect(",")
        map_type: pa.DataType = pa.map_(first, self.read_type(depth))
        return map_type

    def _read_field(self, depth: int) -> pa.Field[pa.DataType]:
        token = self._peek()
        if len(token) > 1 and token[0] in '`"':
            name = self._unread.pop()[1:-1].replace("``", "`")
        else:
            name = self._read_word("a field name")
        self._accept(":")
        return pa.field(name, self.read_type(depth))

    def _read_decimal(self) -> pa.DataType:
        precision, scale = 10, 0
        if self._accept("("):
            precision = self._read_number()
            scale = self._read_number() if self._accept(",") else 0
            self.expect(")")
        if not 1 <= precision <= MAX_PRECISION or scale > precision:
            raise self._invalid(f"precision is 1 to {MAX_PRECISION}, and scale is no larger")
        return pa.decimal128(precision, scale)

    def _read_number(self) -> int:
        if not re.fullmatch(r"[0-9]{1,10}", self._peek()):
            raise self._unexpected("a number")
        return int(self._unread.pop())

    def _read_word(self, wanted: str) -> str:
        if not _WORD.fullmatch(self._peek()):
            raise self._unexpected(wanted)
        return self._unread.pop()

    def _peek(self) -> str:
        return self._unread[-1] if self._unread else ""

    def _accept(self, token: str) -> bool:
        if self._peek() != token:
            return False
        del self._unread[-1:]
        return True

    def _deeper(self, depth: int) -> int:
        if depth >= _MAX_DEPTH:
            raise self._invalid(f"it nests more than {_MAX_DEPTH} deep")
        return depth + 1

    def _unexpected(self, wanted: str) -> InvalidRequestError:
        found = f'"{self._peek()}"' if self._unread else "the end"
        return self._invalid(f"expected {wanted}, found {found}")

    def _invalid(self, reason: str) -> InvalidRequestError:
        return InvalidRequestError(f'invalid type "{self._text}": {reason}')
