"""For a pair of types, the SQL condition under which a cast leaves a value as it is.

Mostly the test is a round trip: a value is exact if casting it back gives the same value. Text is
exact if it has the same digits as its number, or names the same instant as its time. Nested types
are tested leaf by leaf. The conditions are SQL text, since DuckDB evaluates them.

As in the engine, floats and decimals are compared by their text, so the double 0.1 is the decimal
0.1.
"""

from enum import Enum, auto

from hudi_flight_server.sql.casts.bound_plan import SqlType
from hudi_flight_server.sql.syntax import quoted

TEXT = SqlType("VARCHAR")
TIMESTAMPTZ = SqlType("TIMESTAMP WITH TIME ZONE")
INFINITY_VALUES = {
    "DATE": ("0001-01-01", "9999-12-31"),
    "TIMESTAMP": ("0001-01-01 00:00:00", "9999-12-31 23:59:59.999999"),
    TIMESTAMPTZ.id: ("0001-01-01 00:00:00+00", "9999-12-31 23:59:59.999999+00"),
}
"""What a table stores for `-infinity` and `infinity` in each type, as DuckDB prints it."""

_FLOATS = {"FLOAT": (24, 6), "DOUBLE": (53, 15)}
"""How many bits of an integer, and how many digits of a decimal, each always keeps."""
_SIGNED_BITS = {"TINYINT": 8, "SMALLINT": 16, "INTEGER": 32, "BIGINT": 64, "HUGEINT": 128}
_INTEGER_BITS = _SIGNED_BITS | {f"U{name}": bits for name, bits in _SIGNED_BITS.items()}
NUMBERS = frozenset({*_INTEGER_BITS, *_FLOATS, "DECIMAL"})
_LISTS, _STRUCTS = ("LIST", "ARRAY"), ("STRUCT", "TUPLE")
_TEXTS = ("VARCHAR", "ENUM", "VARIANT")
_COARSE_TIMESTAMPS = ("TIMESTAMP_S", "TIMESTAMP_MS")

# Regular expressions, as SQL strings.
_WHOLE_NUMBER = r"'\s*[+-]?\d{1,38}(\.0*)?\s*'"
_LEADING_ZERO_OR_PLUS = r"'^\s*(\+|-?0\d)'"
_NANOSECONDS = r"'\.\d{6}0*[1-9]'"
_TIME_OF_DAY = r"'\s*[\d:.]+(Z|\+00(:?00)?)?\s*'"


class CastPurpose(Enum):
    """What a cast is for, which decides how strict its check is."""

    STORING = auto()
    """A column takes the value. A boolean is no number then, and only 0 and 1 are booleans."""
    READING = auto()
    """A constant or a parameter is read as the type that it is compared with."""
    MIXING = auto()
    """Values get a common type. Text may be an identifier then, so '007' is not 7."""


def exact_cast_condition(
    value: str, source: SqlType, target: SqlType, purpose: CastPurpose
) -> str | None:
    """Write the condition that holds if the SQL expression `value` survives the cast.

    Returns None if every value does. A value that DuckDB cannot cast at all passes too, and is left
    to DuckDB's own error.
    """
    if source == target:
        return None
    if target.children:
        return _nested_condition(value, source, target, purpose)
    if source.id in _TEXTS and source != TEXT:
        value, source = f"CAST({value} AS VARCHAR)", TEXT
    cast = f"TRY_CAST({value} AS {target})"
    condition = _leaf_condition(value, cast, source, target, purpose)
    return condition and f"({cast} IS NULL OR coalesce({condition}, false))"


def becomes_text(source: SqlType, target: SqlType) -> bool:
    """Whether the cast turns a number or a time into text, at any depth."""
    if target == TEXT:
        return source.id in NUMBERS or _is_temporal(source)
    pairs = zip(source.children, target.children, strict=False)
    return any(becomes_text(child, to) for (_, child), (_, to) in pairs)


def is_between_float_and_decimal(source: SqlType, target: SqlType) -> bool:
    return {source.id, target.id} in ({"DECIMAL", name} for name in _FLOATS)


def _leaf_condition(
    value: str, cast: str, source: SqlType, target: SqlType, purpose: CastPurpose
) -> str | None:
    round_trip = f"TRY_CAST({cast} AS {source}) = {value}"
    if target.id in NUMBERS:
        if source == TEXT:
            is_number = f"NOT regexp_matches({value}, {_LEADING_ZERO_OR_PLUS}) AND "
            return (is_number if purpose is CastPurpose.MIXING else "") + _same_number(value, cast)
        if source.id == "BOOLEAN":
            return "false" if purpose is CastPurpose.STORING else None
        if source.id not in NUMBERS or _never_rounds(source, target):
            return None
        if is_between_float_and_decimal(source, target):
            return _same_number(f"CAST({value} AS VARCHAR)", cast)
        return round_trip
    if _is_temporal(target):
        return _time_condition(value, cast, source, target, round_trip)
    if target.id == "BOOLEAN" and source.id in NUMBERS and purpose is CastPurpose.STORING:
        return round_trip
    # DuckDB escapes bytes in text, and reads such escapes.
    if (source.id, target.id) == ("BLOB", "VARCHAR"):
        return f"encode({cast}) = {value}"
    if (source.id, target.id) == ("VARCHAR", "BLOB"):
        return f"encode({value}) = {cast}"
    return None


# Numbers


def _never_rounds(source: SqlType, target: SqlType) -> bool:
    """Whether every number in the target's range is cast exactly. DuckDB refuses the others."""
    if target.id not in _FLOATS:
        return source.id not in _FLOATS and source.scale <= target.scale
    bits, digits = _FLOATS[target.id]
    if source.id == "DECIMAL":
        return source.width <= digits
    return source.id == "FLOAT" or _INTEGER_BITS.get(source.id, 64) <= bits


def _same_number(text: str, number: str) -> str:
    # A cast gives the nearest number, so it is the same one if it has the same significant digits.
    printed = f"CAST({number} AS VARCHAR)"
    return (
        f"CASE WHEN regexp_full_match({text}, {_WHOLE_NUMBER}) "
        f"THEN TRY_CAST({text} AS HUGEINT) = TRY_CAST({number} AS HUGEINT) "
        f"ELSE {_significant_digits(text)} = {_significant_digits(printed)} END"
    )


def _significant_digits(text: str) -> str:
    return f"trim(regexp_replace({text}, '[eE].*|[^0-9]', '', 'g'), '0')"


# Dates and times


def _is_temporal(type: SqlType) -> bool:
    return type.id == "DATE" or type.id.startswith("TIME")


def _time_condition(
    value: str, cast: str, source: SqlType, target: SqlType, round_trip: str
) -> str | None:
    if source == TEXT:
        if target.id.endswith("_NS") or target.id == "TIME WITH TIME ZONE":
            return None
        fits_microseconds = f"NOT regexp_matches({value}, {_NANOSECONDS})"
        if target.id == "TIME":
            return f"{fits_microseconds} AND regexp_full_match({value}, {_TIME_OF_DAY})"
        return f"{fits_microseconds} AND TRY_CAST({value} AS {TIMESTAMPTZ}) = {cast}"
    keeps_microseconds = target.id.startswith("TIMESTAMP") and target.id not in _COARSE_TIMESTAMPS
    if not _is_temporal(source) or (keeps_microseconds and not source.id.endswith("_NS")):
        return None
    if target.id == "DATE" and source.id in INFINITY_VALUES:  # infinity stays infinity
        return f"({round_trip} OR {value} = '{INFINITY_VALUES[source.id][1]}')"
    return round_trip


# Lists, structs and maps


def _nested_condition(
    value: str, source: SqlType, target: SqlType, purpose: CastPurpose
) -> str | None:
    if source.id in _TEXTS:  # such as '[1, 2]', which is parsed into leaves of text first
        source = _with_text_leaves(target)
        value = f"TRY_CAST({value} AS {_render_type(source)})"
    if source.id in _STRUCTS and target.id in _STRUCTS:
        return _struct_condition(value, source, target, purpose)
    if source.id in _STRUCTS and target.id == "MAP":  # each field becomes one of the map's values
        ((_, entry),) = target.children
        values = SqlType("TUPLE", children=(entry.children[1],) * len(source.children))
        return _struct_condition(value, source, values, purpose)
    if not (source.id == target.id == "MAP" or (source.id in _LISTS and target.id in _LISTS)):
        return None
    items = f"map_entries({value})" if source.id == "MAP" else value
    item = f'"hudi#item{_depth(source)}"'  # nested lambdas need names of their own
    condition = exact_cast_condition(item, source.children[0][1], target.children[0][1], purpose)
    return condition and (
        f"coalesce(list_bool_and(list_transform({items}, lambda {item}: {condition})), true)"
    )


def _struct_condition(
    value: str, source: SqlType, target: SqlType, purpose: CastPurpose
) -> str | None:
    # DuckDB matches fields by name, if they have names. It drops a field that finds no match, which
    # loses nothing only if it is null.
    by_name = {name.lower(): type for name, type in target.children}
    types = [by_name.get(name.lower()) for name, _ in source.children]
    if "TUPLE" in (source.id, target.id):
        types = [type for _, type in target.children]
    conditions = []
    for number, ((_, child), to) in enumerate(zip(source.children, types, strict=False), 1):
        field = f"struct_extract_at({value}, {number})"
        conditions.append(
            exact_cast_condition(field, child, to, purpose) if to else f"{field} IS NULL"
        )
    return " AND ".join(filter(None, conditions)) or None


def _depth(type: SqlType) -> int:
    return 1 + max((_depth(child) for _, child in type.children), default=0)


def _with_text_leaves(type: SqlType) -> SqlType:
    children = tuple((name, _with_text_leaves(child)) for name, child in type.children)
    return SqlType(type.id, children=children) if children else TEXT


def _render_type(type: SqlType) -> str:
    if type.id in _LISTS:
        return f"{_render_type(type.children[0][1])}[]"
    if type.id == "MAP":
        return f"MAP({', '.join(_render_type(part) for _, part in type.children[0][1].children)})"
    fields = [
        f"{quoted(name or f'hudi#{number}').sql('duckdb')} {_render_type(child)}"
        for number, (name, child) in enumerate(type.children)
    ]
    return f"STRUCT({', '.join(fields)})" if fields else str(type)
