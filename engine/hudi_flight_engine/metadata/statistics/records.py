"""One column's statistics for a file or a partition, as an Avro record."""

from typing import Any

from hudi_flight_engine.format.timeline_records import Record
from hudi_flight_engine.metadata.statistics.forms import Form
from hudi_flight_engine.metadata.statistics.ranges import Range
from hudi_flight_engine.metadata.values import NAMESPACE, decode_value, encode_value

FILE_TYPE, PARTITION_TYPE = 3, 6

_FIELD = "ColumnStatsMetadata"
_SUMMED = "valueCount", "nullCount", "totalSize", "totalUncompressedSize"


def encode_range(schema: str, kind: int, name: str, column: str, form: Form, found: Range) -> bytes:
    """`name` is that of the file or the partition. The record replaces any before it."""

    def wrapped(bound: Any) -> Any:
        return None if bound is None else (_branch(form.wrapper), {"value": form.stored(bound)})

    stats = {
        "fileName": name,
        "columnName": column,
        "minValue": wrapped(found.low),
        "maxValue": wrapped(found.high),
        "valueCount": found.rows,
        "nullCount": found.nulls,
        "totalSize": 0,
        "totalUncompressedSize": 0,
        "isDeleted": False,
        "isTightBound": True,
        "valueType": _value_type(form),
    }
    return encode_value({"type": kind, _FIELD: stats}, schema)


def decode_range(value: bytes, schema: str, form: Form, *, is_merged: bool) -> Range | None:
    """None unless it is in this form, and says all: being tight, or merged with earlier ones."""
    stats = decode_value(value, schema)[_FIELD]
    if not stats or stats["isDeleted"] or not (is_merged or stats.get("isTightBound")):
        return None
    low, high, count, nulls = (stats[name] for name in ("minValue", "maxValue", *_SUMMED[:2]))
    if count is None or nulls is None or min(count, nulls) < 0:
        return None
    if low is None or high is None:
        return Range(None, None, count, nulls) if count == nulls else None
    branches = {one.replace("LocalDate", "Date") for one, _ in (low, high)}
    if branches != {_branch(form.wrapper)} or stats.get("valueType") != _value_type(form):
        return None
    return Range(form.loaded(low[1]["value"]), form.loaded(high[1]["value"]), count, nulls)


def combine(older: bytes, newer: bytes, schema: str) -> bytes | None:
    """As Hudi merges two records with one key. None if nothing is left, or nothing certain."""
    record = decode_value(newer, schema)
    old, new = decode_value(older, schema)[_FIELD], record[_FIELD]
    if new["isDeleted"]:
        return None
    if old["isDeleted"] or new.get("isTightBound"):
        return newer
    bounds = [one[name] for one in (old, new) for name in ("minValue", "maxValue") if one[name]]
    if len({branch for branch, _ in bounds}) > 1:
        return None
    is_decimal = (new.get("valueType") or {}).get("additionalInfo") is not None
    is_decimal |= any(branch == _branch("Decimal") for branch, _ in bounds)
    ranked = sorted(bounds, key=lambda bound: _rank(bound[1]["value"], is_decimal)) or [None]
    merged = {name: (old[name] or 0) + (new[name] or 0) for name in _SUMMED}
    merged |= {"minValue": ranked[0], "maxValue": ranked[-1]}
    return encode_value(record | {_FIELD: new | merged}, schema)


def _rank(value: Any, is_decimal: bool) -> tuple[bool, Any]:
    is_nan = value != value
    return is_nan, int.from_bytes(value, signed=True) if is_decimal else value


def _value_type(form: Form) -> Record | None:
    if form.ordinal is None:
        return None
    return {"typeOrdinal": form.ordinal, "additionalInfo": form.detail}


def _branch(wrapper: str) -> str:
    return f"{NAMESPACE}.{wrapper}Wrapper"
