"""For a pair of types, the SQL condition under which a cast leaves a value as it is.

As in the engine, floats and decimals meet as text, so the double 0.1 is the decimal 0.1.
"""

from enum import Enum, auto

from hudi_flight_server.sql.casts.bound_plan import SqlType
from hudi_flight_server.sql.syntax import quoted

TEXT = SqlType("VARCHAR")
INSTANT = SqlType("TIMESTAMP WITH TIME ZONE")
FLOATS = {"FLOAT": (24, 6), "DOUBLE": (53, 15)}
"""How many bits of an integer, and how many digits of a decimal, each always keeps."""
ENDS = {
    "DATE": ("0001-01-01", "9999-12-31"),
    "TIMESTAMP": ("0001-01-01 00:00:00", "9999-12-31 23:59:59.999999"),
    INSTANT.id: ("0001-01-01 00:00:00+00", "9999-12-31 23:59:59.999999+00"),
}
"""What `-infinity` and `infinity` stand for, as DuckDB prints them."""

_SIGNED_BITS = {"TINYINT": 8, "SMALLINT": 16, "INTEGER": 32, "BIGINT": 64, "HUGEINT": 128}
_INTEGER_BITS = _SIGNED_BITS | {f"U{name}": bits for name, bits in _SIGNED_BITS.items()}
NUMBERS = frozenset({*_INTEGER_BITS, *FLOATS, "DECIMAL"})
_LISTS, _STRUCTS = ("LIST", "ARRAY"), ("STRUCT", "TUPLE")
_TEXTS = ("VARCHAR", "ENUM", "VARIANT")
_WHOLE_NUMBER = r"'\s*[+-]?\d{1,38}(\.0*)?\s*'"
_LEADING_ZERO_OR_PLUS = r"'^\s*(\+|-?0\d)'"
_NANOSECONDS = r"'\.\d{6}0*[1-9]'"
_TIME_OF_DAY = r"'\s*[\d:.]+(Z|\+00(:?00)?)?\s*'"


class Use(Enum):
    """What a cast is for."""

    STORING = auto()
    """A column takes the value. A boolean is no number then, and only 0 and 1 are booleans."""
    READING = auto()
    """A constant or a parameter is read as the type that it is compared with."""
    MIXING = auto()
    """Values get a common type. Text may be a name then, so '007' is not 7."""


def unchanged(value: str, source: SqlType, target: SqlType, use: Use) -> str | None:
    """None if no value can change. One that DuckDB cannot cast at all is left to its own error."""
    if source == target:
        return None
    if target.children:
        return _nested(value, source, target, use)
    if source.id in _TEXTS and source != TEXT:
        value, source = f"CAST({value} AS VARCHAR)", TEXT
    cast = f"TRY_CAST({value} AS {target})"
    condition = _leaf(value, cast, source, target, use)
    return condition and f"({cast} IS NULL OR coalesce({condition}, false))"


def _leaf(value: str, cast: str, source: SqlType, target: SqlType, use: Use) -> str | None:
    round_trip = f"TRY_CAST({cast} AS {source}) = {value}"
    if target.id in NUMBERS:
        if source == TEXT:
            is_number = f"NOT regexp_matches({value}, {_LEADING_ZERO_OR_PLUS}) AND "
            return (is_number if use is Use.MIXING else "") + _same_number(value, cast)
        if source.id == "BOOLEAN":
            return "false" if use is Use.STORING else None
        if source.id not in NUMBERS or _holds_all(source, target):
            return None
        if meet_as_text(source, target):
            return _same_number(f"CAST({value} AS VARCHAR)", cast)
        return round_trip
    if _is_time(target):
        return _same_time(value, cast, source, target, round_trip)
    if target.id == "BOOLEAN" and source.id in NUMBERS and use is Use.STORING:
        return round_trip
    if (source.id, target.id) == ("BLOB", "VARCHAR"):  # DuckDB escapes bytes, and reads escapes
        return f"encode({cast}) = {value}"
    if (source.id, target.id) == ("VARCHAR", "BLOB"):
        return f"encode({value}) = {cast}"
    return None


def becomes_text(source: SqlType, target: SqlType) -> bool:
    """Whether a number or a time does, at any depth."""
    if target == TEXT:
        return source.id in NUMBERS or _is_time(source)
    pairs = zip(source.children, target.children, strict=False)
    return any(becomes_text(own, to) for (_, own), (_, to) in pairs)


def meet_as_text(source: SqlType, target: SqlType) -> bool:
    return {source.id, target.id} in ({"DECIMAL", name} for name in FLOATS)


def _holds_all(source: SqlType, target: SqlType) -> bool:
    """Of the numbers that are in its range. DuckDB refuses the others."""
    if target.id not in FLOATS:
        return source.id not in FLOATS and source.scale <= target.scale
    bits, digits = FLOATS[target.id]
    if source.id == "DECIMAL":
        return source.width <= digits
    return source.id == "FLOAT" or _INTEGER_BITS.get(source.id, 64) <= bits


def _same_number(text: str, number: str) -> str:
    """A cast gives the nearest number, so it is the same one if it has the same digits."""
    return (
        f"CASE WHEN regexp_full_match({text}, {_WHOLE_NUMBER}) "
        f"THEN TRY_CAST({text} AS HUGEINT) = TRY_CAST({number} AS HUGEINT) "
        f"ELSE {_digits(text)} = {_digits(f'CAST({number} AS VARCHAR)')} END"
    )


def _digits(text: str) -> str:
    return f"trim(regexp_replace({text}, '[eE].*|[^0-9]', '', 'g'), '0')"


def _is_time(type: SqlType) -> bool:
    return type.id == "DATE" or type.id.startswith("TIME")


def _same_time(
    value: str, cast: str, source: SqlType, target: SqlType, round_trip: str
) -> str | None:
    if source == TEXT:
        if target.id.endswith("_NS") or target.id == "TIME WITH TIME ZONE":
            return None
        is_whole = f"NOT regexp_matches({value}, {_NANOSECONDS})"
        if target.id == "TIME":
            return f"{is_whole} AND regexp_full_match({value}, {_TIME_OF_DAY})"
        return f"{is_whole} AND TRY_CAST({value} AS {INSTANT}) = {cast}"
    is_finer = target.id.startswith("TIMESTAMP") and target.id not in (
        "TIMESTAMP_S",
        "TIMESTAMP_MS",
    )
    if not _is_time(source) or (is_finer and not source.id.endswith("_NS")):
        return None
    if target.id == "DATE" and source.id in ENDS:
        return f"({round_trip} OR {value} = '{ENDS[source.id][1]}')"
    return round_trip


def _nested(value: str, source: SqlType, target: SqlType, use: Use) -> str | None:
    if source.id in _TEXTS:  # such as '[1, 2]'
        source = _with_text_leaves(target)
        value = f"TRY_CAST({value} AS {_spelled(source)})"
    if source.id in _STRUCTS and target.id in _STRUCTS:
        return _fields(value, source, target, use)
    if source.id in _STRUCTS and target.id == "MAP":
        ((_, entry),) = target.children
        return _fields(
            value,
            source,
            SqlType("TUPLE", children=(entry.children[1],) * len(source.children)),
            use,
        )
    if not (source.id == target.id == "MAP" or (source.id in _LISTS and target.id in _LISTS)):
        return None
    items = f"map_entries({value})" if source.id == "MAP" else value
    item = f'"hudi#item{_depth(source)}"'
    condition = unchanged(item, source.children[0][1], target.children[0][1], use)
    return condition and (
        f"coalesce(list_bool_and(list_transform({items}, lambda {item}: {condition})), true)"
    )


def _fields(value: str, source: SqlType, target: SqlType, use: Use) -> str | None:
    """DuckDB matches fields by name, if they have names, and drops those that find no match."""
    by_name = {name.lower(): type for name, type in target.children}
    types = [by_name.get(name.lower()) for name, _ in source.children]
    if "TUPLE" in (source.id, target.id):
        types = [type for _, type in target.children]
    conditions = []
    for number, ((_, own), to) in enumerate(zip(source.children, types, strict=False), 1):
        field = f"struct_extract_at({value}, {number})"
        conditions.append(unchanged(field, own, to, use) if to else f"{field} IS NULL")
    return " AND ".join(filter(None, conditions)) or None


def _depth(type: SqlType) -> int:
    return 1 + max((_depth(child) for _, child in type.children), default=0)


def _with_text_leaves(type: SqlType) -> SqlType:
    children = tuple((name, _with_text_leaves(child)) for name, child in type.children)
    return SqlType(type.id, children=children) if children else TEXT


def _spelled(type: SqlType) -> str:
    if type.id in _LISTS:
        return f"{_spelled(type.children[0][1])}[]"
    if type.id == "MAP":
        return f"MAP({', '.join(_spelled(part) for _, part in type.children[0][1].children)})"
    fields = [
        f"{quoted(name or f'hudi#{number}').sql('duckdb')} {_spelled(child)}"
        for number, (name, child) in enumerate(type.children)
    ]
    return f"STRUCT({', '.join(fields)})" if fields else str(type)
