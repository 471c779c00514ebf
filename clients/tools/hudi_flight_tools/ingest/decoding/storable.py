"""The rules for values of types that Hudi lacks. `load` and every ingest follow them.

| The source has | A new column is |
|---|---|
| A time of day, a duration, an interval or a UUID | Text |
| Bytes, in a key | Text, as hex digits |
| A map whose keys are not text | A map with the text of those keys |
| A timestamp of any unit | A timestamp in microseconds |
| A decimal of more than 38 digits, or with no fixed scale | A decimal of 38, by `decimal_type` |

A value that its column holds exactly is simply taken. Any other goes through `LossPolicy.accept`.
Names have their rule in the engine: `name_columns` and `to_storable_name` in its `spi`.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.spi import (
    MAX_PRECISION,
    Array,
    NodeKind,
    cast_leaf,
    cast_times,
    child_arrays,
    child_types,
    decoded,
    decoded_type,
    is_bytes,
    is_castable,
    is_date_or_timestamp,
    is_text,
    node_kind,
    parse_infinities,
    reassemble,
    replace_infinities,
    type_name,
)
from hudi_flight_server.core.export import text as exported
from hudi_flight_tools.ingest.errors import LossyValueError

ALLOW_LOSSY = "--allow-lossy"
"""The one flag that accepts a value which its column cannot hold exactly."""
MAX_DECIMAL_DIGITS = 76
"""The precision of Arrow's widest decimal."""
_FAR_FUTURE = r"^\+?[1-9]\d{4,}-\d\d-\d\d"
_FAR_PAST = r"^-\d{4,}-\d\d-\d\d|^\d{4}-\d\d-\d\d.* BC$"
"""Dates in ISO 8601, or as PostgreSQL writes them, that lie outside the years 1 to 9999."""

_OPEN_SCALE = 18
_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_INSTANT, _LOCAL = pa.timestamp("us", "UTC"), pa.timestamp("us")
_NULL = pa.scalar(None, pa.string())
_DECIMAL_TEXT = r"^[-+]?(\d+\.?\d*|\.\d+|NaN|Infinity)$"


@dataclass(frozen=True)
class Loss:
    """One way in which a value can fail to fit, and what is stored if that is allowed."""

    problem: str
    outcome: str

    def describe_accepted(self) -> str:
        return f"{self.problem}, so {ALLOW_LOSSY} {self.outcome}"


FINER_THAN_MICROS = Loss(
    "is finer than the microseconds that a table holds", "drops the further digits"
)
OUTSIDE_YEARS = Loss("lies outside the years 1 to 9999", "stores it as infinity or -infinity")
INFINITE_KEY = Loss("is infinite, which is stored as a time in the year 1 or 9999", "stores that")
"""Only a key suffers this, since it could become equal to one that has that very time."""


def rounding_to(kind: pa.DataType) -> Loss:
    """Return the loss of a number that has too many digits for this type."""
    return Loss(f"cannot be held exactly by {type_name(kind)}", "rounds it")


@dataclass(frozen=True)
class LossPolicy:
    """Decides about the values that a column cannot hold exactly. By default, it refuses them."""

    allows: bool = False
    column: str = ""
    is_key: bool = False
    notes: dict[str, None] = field(default_factory=dict, compare=False)
    """A line for the user about each kind of loss in each column. `for_column` shares them."""

    def for_column(self, name: str, *, is_key: bool = False) -> LossPolicy:
        return replace(self, column=name, is_key=is_key)

    def refusal(self, loss: Loss) -> str | None:
        """Say why a value is refused, as in "lies outside...", or return None if it is not."""
        if self.is_key:  # two keys could become one
            return f"{loss.problem}, and a key must be exact; a string column would hold it"
        return None if self.allows else f"{loss.problem}; {ALLOW_LOSSY} {loss.outcome}"

    def accept(self, loss: Loss) -> None:
        """Note that some value suffers this loss, or raise `LossyValueError`."""
        if refusal := self.refusal(loss):
            raise LossyValueError(refusal)
        self.notes[f'a value of "{self.column}" {loss.describe_accepted()}'] = None


# Types


def storable_type(
    kind: pa.DataType, stored: pa.DataType | None = None, *, is_key: bool = False
) -> pa.DataType:
    """Replace the types that Hudi lacks, at any depth. The engine adjusts widths and units.

    Where the table has a `stored` type for one, or for a decimal that it cannot follow, that holds.
    """
    stored = pa.null() if stored is None else stored
    known = dict(child_types(stored))
    children = [(name, storable_type(one, known.get(name))) for name, one in child_types(kind)]
    if node_kind(kind) is not NodeKind.LEAF:
        return _nest_like(kind, children)
    leaf = decoded_type(kind)
    new = decimal_type(leaf.precision, leaf.scale) if pa.types.is_decimal(leaf) else leaf
    new = pa.string() if _is_stored_as_text(kind, is_key) else new
    if pa.types.is_decimal(new) and pa.types.is_decimal(stored):
        return new if can_widen(stored, new) else stored
    return new if new == leaf or pa.types.is_null(stored) else stored


def _nest_like(kind: pa.DataType, children: list[tuple[str, pa.DataType]]) -> pa.DataType:
    if node_kind(kind) is NodeKind.STRUCT:
        return pa.struct(children)
    item = children[-1][1]
    return pa.list_(item) if node_kind(kind) is NodeKind.LIST else pa.map_(pa.string(), item)


def can_widen(stored: Any, sent: Any) -> bool:
    """Tell whether a decimal column lacks digits of another decimal type, and could gain them."""
    whole = max(stored.precision - stored.scale, sent.precision - sent.scale)
    return bool(stored.precision < whole + max(stored.scale, sent.scale) <= MAX_PRECISION)


def decimal_type(precision: int | None = None, scale: int | None = None) -> pa.DataType:
    """Return the column type for a source's decimal, which may have no fixed size.

    One that is too wide gives up digits after the point first, but keeps 18 of those that it has.
    """
    if scale is None:
        return pa.decimal128(MAX_PRECISION, _OPEN_SCALE)
    whole, scale = max((precision or MAX_PRECISION) - scale, 0), max(scale, 0)
    scale = min(scale, max(MAX_PRECISION - whole, _OPEN_SCALE))
    return pa.decimal128(min(whole + scale, MAX_PRECISION), scale)


def _is_stored_as_text(kind: pa.DataType, is_key: bool) -> bool:
    leaf = decoded_type(kind)
    is_span = pa.types.is_time(leaf) or pa.types.is_duration(leaf) or pa.types.is_interval(leaf)
    return is_span or isinstance(kind, pa.UuidType) or (is_key and is_bytes(leaf))


# Values


def to_storable(values: Array, to: pa.DataType, policy: LossPolicy) -> Array:
    """Apply the rules to values for a column of type `to`, at any depth.

    What no rule covers is left as it is, for the engine to cast or to refuse.
    """
    if to == pa.string() and _is_stored_as_text(values.type, policy.is_key):
        return to_text(values)
    shape = node_kind(values.type)
    if shape is not NodeKind.LEAF and shape is node_kind(to):
        return _nested_to_storable(decoded(values), to, policy)
    if is_castable(decoded_type(values.type), to):
        if pa.types.is_floating(to):
            return fit_floats(decoded(values), to, policy)
        if is_date_or_timestamp(to):
            return fit_times(decoded(values), to, policy)
        if pa.types.is_decimal(to):
            return fit_decimals(decoded(values), to, policy)
    return values


def _nested_to_storable(values: Array, to: pa.DataType, policy: LossPolicy) -> Array:
    wanted, sent = dict(child_types(to)), child_arrays(values)
    if len(sent) < len(child_types(values.type)):  # a name is used twice, which the engine refuses
        return values
    parts = {
        name: to_storable(one, wanted.get(name, pa.null()), policy) for name, one in sent.items()
    }
    if isinstance(values, pa.MapArray):
        parts["key"] = to_text(parts["key"])
    kind = _nest_like(values.type, [(name, part.type) for name, part in parts.items()])
    return reassemble(values, list(parts.values()), kind)


def to_text(values: Array) -> Array:
    """Return text that keeps all of each value. Bytes are hex digits, and nested values JSON."""
    is_uuid, values = isinstance(values.type, pa.UuidType), decoded(values)
    kind: Any = values.type
    if is_text(kind):
        return values.cast(pa.string())
    if is_bytes(kind):
        digits = _to_hex(values.cast(pa.binary()))
        for place in (20, 16, 12, 8) if is_uuid else ():
            digits = pc.binary_replace_slice(digits, place, place, "-")
        return digits
    if pa.types.is_time(kind) or pa.types.is_duration(kind):
        return format_times(values.view(f"int{kind.bit_width}"), kind.unit)
    if pa.types.is_interval(kind):
        return _format_intervals(values)
    if pa.types.is_decimal(kind) and kind.scale < 0:  # Arrow would print an exponent
        values = cast_leaf(values, pa.decimal256(MAX_DECIMAL_DIGITS, 0))
    if node_kind(kind) is not NodeKind.LEAF:
        values = _with_text_leaves(values)
    text: Array = exported.to_text(values)
    return text


def _with_text_leaves(values: Array) -> Array:
    """Prepare nested values for JSON, in which timestamps and decimals keep every digit."""

    def target(kind: pa.DataType) -> pa.DataType:
        if node_kind(kind) is NodeKind.LEAF:
            return pa.string() if _is_stored_as_text(kind, is_key=False) else pa.null()
        return _nest_like(kind, [(name, target(child)) for name, child in child_types(kind)])

    return to_storable(values, target(values.type), LossPolicy())


def string_buffers(values: Array) -> tuple[Any, Any]:
    """Return the offsets of a string or binary array, from 0, and the bytes that they point to."""
    buffers: list[Any] = values.buffers()
    offsets = np.frombuffer(buffers[1], np.int32)[values.offset :][: len(values) + 1]
    data = np.frombuffer(buffers[2] or b"", np.uint8)[offsets[0] : offsets[-1]]
    return offsets - offsets[0], data


def validity_buffer(values: Array) -> Any:
    """Return the null bitmap for a new array with the same nulls, which starts at offset 0."""
    return values.is_valid().buffers()[1] if values.null_count else None


def _to_hex(values: Array) -> Array:
    offsets, data = string_buffers(values)
    digits = pa.py_buffer(data.tobytes().hex().encode())
    buffers = [validity_buffer(values), pa.py_buffer((2 * offsets.astype(np.int64)).data), digits]
    return pa.Array.from_buffers(pa.large_string(), len(values), buffers).cast(pa.string())


# Times


def format_times(ticks: Array, unit: str) -> Array:
    """Format times of day or durations, as in `14:25:30.123000`, `24:00:00...` and `-838:59:59...`.

    Nanoseconds get nine digits after the point, and every other unit six.
    """
    numbers = ticks.cast(pa.int64()).fill_null(0).to_numpy()
    per_second, digits = _TICKS_PER_SECOND[unit], 9 if unit == "ns" else 6
    seconds, fraction = np.divmod(np.abs(numbers).view(np.uint64), np.uint64(per_second))

    def padded(part: Any, width: int) -> Any:
        return pc.ascii_lpad(pa.array(part).cast(pa.string()), width, "0")

    text: Array = exported.concat_text(
        pc.if_else(pc.less(ticks, pa.scalar(0, ticks.type)), "-", ""),
        *(padded(seconds // 3600, 2), ":", padded(seconds // 60 % 60, 2), ":"),
        *(padded(seconds % 60, 2), ".", padded(fraction * (10**digits // per_second), digits)),
    )
    return text


def _format_intervals(values: Array) -> Array:
    """Format Arrow's months, days and nanoseconds, as in `14 months 3 days 02:00:00.000000000`."""
    data: Any = values.buffers()[1]
    parts = np.frombuffer(data, "<i4,<i4,<i8", len(values), 16 * values.offset)
    months, days, nanos = (pa.array(parts[name].copy()) for name in parts.dtype.names or ())
    text = exported.concat_text(
        *(months.cast(pa.string()), " months ", days.cast(pa.string()), " days "),
        format_times(nanos, "ns"),
    )
    result: Array = pc.if_else(values.is_valid(), text, _NULL)
    return result


def fit_times(values: Array, to: pa.DataType, policy: LossPolicy) -> Array:
    """Cast dates to dates, or timestamps to timestamps. Others' codes for infinity become ours."""
    with suppress(pa.ArrowInvalid):
        cast = cast_times(values, to)
        if policy.is_key and _has_replaced_infinity(values, cast):
            policy.accept(INFINITE_KEY)
        return cast
    if getattr(values.type, "unit", "") == "ns":
        policy.accept(FINER_THAN_MICROS)
        ticks = values.view(pa.int64()).fill_null(0).to_numpy()
        is_infinite = (ticks == 2**63 - 1) | (ticks < 1000 - 2**63)
        floored = np.where(is_infinite, ticks, ticks - ticks % 1000)
        whole: Array = pa.array(floored, mask=np.asarray(values.is_null()))
        return cast_times(whole.view(values.type), to)
    values = replace_infinities(values)
    first, last = parse_infinities(pa.array(["-infinity", "infinity"]), values.type)
    is_early: Any = pc.less(values, first)
    is_late: Any = pc.greater(values, last)
    if is_early.true_count or is_late.true_count:
        policy.accept(OUTSIDE_YEARS)
    words = pc.if_else(is_early, "-infinity", pc.if_else(is_late, "infinity", _NULL))
    within = cast_times(pc.if_else(words.is_null(), values, None), to)
    result: Array = pc.coalesce(parse_infinities(words, to), within)
    return result


def _has_replaced_infinity(values: Array, cast: Array) -> bool:
    is_end = pc.is_in(cast, parse_infinities(pa.array(["-infinity", "infinity"]), cast.type))
    return not cast.filter(is_end).cast(values.type, safe=False).equals(values.filter(is_end))


def replace_far_dates(text: Array, policy: LossPolicy) -> Array:
    """Replace the text of dates outside the years 1 to 9999 with `infinity` or `-infinity`."""
    for pattern, word in ((_FAR_FUTURE, "infinity"), (_FAR_PAST, "-infinity")):
        is_far: Any = pc.match_substring_regex(text, pattern)
        if is_far.true_count:
            policy.accept(OUTSIDE_YEARS)
            text = pc.if_else(is_far, word, text)
    return text


def parse_iso_times(text: Array, to: pa.DataType, policy: LossPolicy) -> Array:
    """Parse dates or timestamps from ISO 8601, or from the words for infinity.

    In a column of instants, a time with no offset is taken to be in UTC.
    """
    try:
        return fit_times(text.cast(to), to, policy)
    except pa.ArrowInvalid:
        text = replace_far_dates(text, policy)
    infinities = parse_infinities(text, to)
    if policy.is_key and infinities.null_count < len(infinities):
        policy.accept(INFINITE_KEY)
    finite: Array = pc.if_else(infinities.is_null(), text, _NULL)
    if pc.match_substring_regex(finite, r":\d\d\.\d{6}0*[1-9]").true_count:
        policy.accept(FINER_THAN_MICROS)
    finite = pc.replace_substring_regex(finite, r"(\.\d{6})\d+", r"\1")
    parts = [infinities]
    if to == _INSTANT:
        has_offset = pc.match_substring_regex(finite, r"[T ].*[Z+-]")
        parts.append(pc.if_else(has_offset, _NULL, finite).cast(_LOCAL).cast(to))
        finite = pc.if_else(has_offset, finite, _NULL)
    return fit_times(pc.coalesce(*parts, finite.cast(to)), to, policy)


# Numbers


def fit_floats(values: Array, to: pa.DataType, policy: LossPolicy) -> Array:
    """Cast numbers of any type to a float or a double."""
    try:
        return cast_leaf(values, to)
    except pa.ArrowInvalid:
        nearest = values.cast(pa.string()).cast(pa.float64())
    rounded = nearest.cast(to, safe=False)
    if not pc.is_inf(rounded).equals(pc.is_inf(nearest)):
        raise ValueError(f"it is too large for a {type_name(to)}")
    policy.accept(rounding_to(to))
    return rounded


def fit_decimals(values: Array, to: Any, policy: LossPolicy) -> Array:
    """Cast numbers of any type to a decimal type."""
    try:
        return cast_leaf(values, to)
    except pa.ArrowInvalid:
        pass
    if pa.types.is_floating(values.type):
        return parse_decimals(_format_floats(values), to, policy)
    return parse_decimals(to_text(values), to, policy)


def _format_floats(values: Array) -> Array:
    """Print floats with no exponent. Arrow gives one only to the very large and the very small."""
    text: Array = exported.to_text(values.cast(pa.string()).cast(pa.float64()))
    has_exponent: Any = pc.match_substring(text, "e").fill_null(False)
    distinct: Any = text.filter(has_exponent).dictionary_encode()
    plain = pa.array([f"{Decimal(one):f}" for one in distinct.dictionary.to_pylist()], pa.string())
    result: Array = pc.replace_with_mask(text, has_exponent, plain.take(distinct.indices))
    return result


def parse_decimals(text: Array, to: Any, policy: LossPolicy) -> Array:
    """Parse plain digits of any length, `NaN` and `Infinity`. A half rounds away from zero."""
    whole, scale = to.precision - to.scale, to.scale
    fits = rf"^-?(0|\d{{{min(whole, 1)},{whole}}})(\.\d{{0,{scale}}})?$"
    if whole and not pc.match_substring_regex(text, fits).false_count:
        return text.cast(to)
    if pc.match_substring_regex(text, _DECIMAL_TEXT).false_count:
        raise ValueError("it is not a decimal number")
    out_of_range = Loss(f"cannot be held exactly by {type_name(to)}", "stores a null for it")
    is_small = pc.match_substring_regex(text, rf"^[-+]?0*\d{{0,{whole}}}(\.\d*)?$")
    if is_small.false_count:
        policy.accept(out_of_range)
        text = pc.if_else(is_small, text, _NULL)
    if pc.match_substring_regex(text, rf"\.\d{{{scale}}}0*[1-9]").true_count:
        policy.accept(rounding_to(to))
    text = pc.replace_substring_regex(text, rf"(\.\d{{{scale + 1}}})\d+", r"\1")
    wide = pa.decimal256(to.precision + 2, scale + 1)
    rounded: Any = pc.round(text.cast(wide), scale, "half_towards_infinity")
    is_within = pc.less(pc.abs(rounded), pa.scalar(Decimal(f"1E{whole}"), wide))
    if is_within.false_count:  # 9.99 has become 10.0
        policy.accept(out_of_range)
    result: Array = pc.if_else(is_within, rounded, None).cast(to)
    return result
