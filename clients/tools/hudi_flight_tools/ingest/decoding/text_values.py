"""Converts text to typed values."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.spi import (
    Array,
    Mask,
    cast_losslessly,
    cast_times,
    child_arrays,
    nulls,
    parse_infinities,
    to_mask,
    type_name,
)
from hudi_flight_tools.ingest.decoding.ambiguity import Context
from hudi_flight_tools.ingest.decoding.connect import from_base64
from hudi_flight_tools.ingest.decoding.json_parser import parse_objects
from hudi_flight_tools.ingest.decoding.json_types import Slot, typed
from hudi_flight_tools.ingest.errors import MisfitError, first_true, located, refuse, refuse_lost

_EXACT = pa.decimal256(76, 38)
_NOTHING = pa.scalar(None, pa.string())
_GAPS = "\u00a0\u202f\u2009'\u2019"
_NOT_FINITE = r"(?i:nan|inf|infinity)"
_IP_ADDRESS = r"^([12]?\d?\d\.)([12]\d\d\.){2}[12]\d\d$"
_WITH_UNIT = r"^-?[$€£¥] ?-?[\d.,]+$|^-?[\d.,]+\pZ?[%$€£¥]$"
_CODE = r"^[-+]?0\d|^\+\d{7,}$"
"""Such as 007, or a telephone number."""
_WHOLE = r"^-?\d+(\.0*)?$"
_AMOUNT = r"\.\d\d$"
_DOUBLE_DIGITS, _FLOAT_DIGITS = 17, 6
_PAST_A_DOUBLE = rf"^-?[0.]*[1-9](\.?\d){{{_DOUBLE_DIGITS},}}$"
_SPREADSHEET_ROUNDS_FROM = 1e11


def plain_numbers(text: Array, to: pa.DataType, context: Context) -> "Array | None":
    """By Arrow's cast alone, if the text has nothing that the cast would misread."""
    if pa.types.is_decimal(to) or not len(text):
        return None
    offsets, data = _raw(text)
    if not len(data) or _has_odd_start(offsets, data):
        return None
    is_float = pa.types.is_floating(to)
    if is_float and context.forks.decimal.ways != ["."] and (data == ord(".")).any():
        return None
    try:
        values = text.cast(to)
    except pa.ArrowInvalid:
        return None
    return _checked_floats(text, values, context) if is_float else values


def numbers(text: Array, to: pa.DataType, context: Context) -> Array:
    refuse(pc.match_substring_regex(text, _WITH_UNIT), "is not a number, since it has a unit")
    spell = partial(respelled, text, is_stated=context.is_stated)
    digits = context.forks.decimal.read(text, spell, context.place, "is not a number")
    is_code = pc.match_substring_regex(text, _CODE)
    if context.is_stated:
        context.note(
            "code", is_code, "loses its leading zeros or sign, since the column is numeric"
        )
    else:
        refuse(is_code, "would lose its leading zeros or sign")
    if (row := first_true(pc.not_equal(pc.ascii_ltrim(text, "+"), digits))) is not None:
        context.notes["number"] = row, f"is read as {digits[row].as_py()}"
    if pa.types.is_floating(to):
        return _checked_floats(digits, digits.cast(to), context)
    if pa.types.is_integer(to):
        _check_whole(digits, context)
        with suppress(pa.ArrowInvalid):
            return digits.cast(to)
    reason = f"cannot be held exactly by {type_name(to)}"
    exact = _exact(digits)
    refuse_lost(digits, exact, reason)
    values: Array = located(lambda some: some.cast(to), exact, reason)
    return values


def respelled(text: Array, mark: str, *, is_stated: bool) -> Array:
    """With a point, a leading minus and no other marks. Null where it is no number."""
    group = "," if mark == "." else "."
    gaps = group + _GAPS + " " * is_stated
    grouped = rf"[1-9]\d{{0,2}}([{gaps}]\d{{3}})+"
    lakhs = r"|[1-9]\d?(,\d\d)+,\d{3}" * (mark == ".")
    size = rf"((\d+|{grouped}{lakhs})(\{mark}\d*)?|\{mark}\d+)([eE][-+]?\d+)?"
    amount = size if is_stated else rf"(\d+|{grouped})\{mark}\d\d"
    pattern = f"^([-+\u2212]?({size}|{_NOT_FINITE})|[(]{amount}[)]|{amount}-)$"
    fits = pc.match_substring_regex(text, pattern)
    if mark == "," and not is_stated:
        fits = pc.and_not(fits, pc.match_substring_regex(text, _IP_ADDRESS))
    digits = pc.if_else(fits, text, _NOTHING) if fits.false_count else text
    present = _raw(digits)[1].tobytes()
    for sign in gaps:
        if sign.encode() in present:
            digits = pc.replace_substring(digits, sign, "")
    if any(sign.encode() in present for sign in "(-\u2212"):
        digits = pc.replace_substring_regex(digits, "^\\((.*)\\)$|^(.*)-$|^\u2212(.*)", r"-\1\2\3")
    if mark == ",":
        digits = pc.replace_substring(digits, ",", ".")
    result: Array = pc.ascii_ltrim(digits, "+")
    return result


def _raw(text: Array) -> tuple[Any, Any]:
    """Where each value starts, and the bytes of them all."""
    buffers: list[Any] = text.buffers()
    offsets = np.frombuffer(buffers[1], np.int32)[text.offset : text.offset + len(text) + 1]
    data = np.frombuffer(buffers[2] or b"", np.uint8)[offsets[0] : offsets[-1]]
    return offsets - offsets[0], data


def _has_odd_start(offsets: Any, data: Any) -> bool:
    """A plus, or a zero that is not followed by a point: Arrow takes 007, and 0x1F."""
    starts = offsets[:-1]
    first = data.take(starts, mode="clip")
    low = np.flatnonzero(first <= ord("0"))
    digit = starts[low] + (first[low] == ord("-"))
    is_padded = (data.take(digit, mode="clip") == ord("0")) & (digit + 1 < offsets[low + 1])
    after = data.take(digit[is_padded] + 1)
    return bool((after != ord(".")).any() or (first[low] == ord("+")).any())


def _exact(digits: Array) -> Array:
    """Null for what is too long for a decimal, where Arrow's cast could wrap around."""
    pattern = r"^-?0*(\d{0,38}(\.\d{0,38})?|\d(\.\d{0,18})?[eE](-0*1?\d|\+?0*([12]?\d|3[0-7])))$"
    usable = pc.if_else(pc.match_substring_regex(digits, pattern), digits, _NOTHING)
    exact: Array = usable.cast(_EXACT)
    return exact


def _check_whole(digits: Array, context: Context) -> None:
    if not context.is_stated:
        # Programs write the key 1 as 1.0 once it has been in a column of floats.
        is_whole = pc.match_substring_regex(
            digits, r"^-?\d+(\.0+)?$" if context.is_key else r"^-?\d+$"
        )
        if (row := first_true(pc.invert(is_whole))) is not None:
            raise MisfitError(row, "is not a whole number")
        return
    is_large = pc.greater_equal(
        pc.abs(digits.cast(pa.float64())), pa.scalar(_SPREADSHEET_ROUNDS_FROM)
    )
    refuse(
        pc.and_(is_large, pc.match_substring_regex(digits, r"\d[eE]")),
        "may have been rounded by a spreadsheet; save the column with all its digits",
    )


def _checked_floats(digits: Array, values: Array, context: Context) -> Array:
    """Only large numbers, and long ones, are compared digit by digit."""
    floats = values.to_numpy(zero_copy_only=False)
    is_suspect = np.abs(floats) >= (1e7 if values.type == pa.float32() else 1e13)
    if not context.may_round:
        lengths = np.diff(_raw(digits)[0])
        _check_small_floats(digits, values, lengths, context)
        long = np.flatnonzero(lengths > _DOUBLE_DIGITS + 1)
        zeros = -np.floor(np.log10(np.abs(floats[long]).clip(1e-300, 1)))
        is_suspect[long] |= lengths[long] > _DOUBLE_DIGITS + 1 + zeros + (floats[long] < 0)
    rows = np.flatnonzero(is_suspect)
    if not len(rows):
        return values
    written, read = digits.take(rows), values.take(rows)
    is_wrong = to_mask(
        pc.and_not(pc.is_inf(read), pc.match_substring(written, "n", ignore_case=True))
    )
    pattern = _WHOLE if context.may_round else f"{_WHOLE}|{_AMOUNT}|{_PAST_A_DOUBLE}"
    exact = to_mask(pc.match_substring_regex(written, pattern))
    if exact.any():
        is_wrong[exact] |= ~_are_held(written.filter(exact), read.filter(exact))
    if is_wrong.any():
        row = int(rows[is_wrong.argmax()])
        raise _rounded(row, digits, values.type, context)
    return values


def _check_small_floats(digits: Array, values: Array, lengths: Any, context: Context) -> None:
    """Refuses what becomes zero, and in single precision what differs in a written digit."""
    floats = values.to_numpy(zero_copy_only=False)
    is_suspect = (floats == 0) & (lengths > len("0.00"))
    if values.type == pa.float32():
        is_suspect |= np.isfinite(floats) & (lengths > _FLOAT_DIGITS)
    rows = np.flatnonzero(is_suspect)
    if not len(rows):
        return
    written, read = digits.take(rows), floats[rows].astype(np.float64)
    figures: Any = pc.ascii_trim(pc.replace_substring_regex(written, r"[eE].*|\D", ""), "0")
    counts = np.asarray(pc.binary_length(figures)).clip(max=_DOUBLE_DIGITS - 2)
    meant = np.asarray(written.cast(pa.float64()))
    last_digit = 10.0 ** (np.floor(np.log10(np.abs(meant).clip(1e-300))) + 1 - counts)
    is_wrong = (counts > 0) & ((read == 0) | (np.abs(meant - read) > last_digit * 0.5001))
    if is_wrong.any():
        raise _rounded(int(rows[is_wrong.argmax()]), digits, values.type, context)


def _rounded(row: int, digits: Array, to: pa.DataType, context: Context) -> MisfitError:
    reason = f"has more digits than a {type_name(to)} holds"
    is_fraction = not pc.match_substring_regex(digits[row : row + 1], _WHOLE)[0].as_py()
    if is_fraction and context.is_stated and not context.may_round:
        reason += f"; --column-type COLUMN={type_name(to)} allows rounding"
    return MisfitError(row, reason, is_near=True)


def _are_held(digits: Array, values: Array) -> Mask:
    """Whether each float is just that number, or prints as it."""
    small = pc.if_else(pc.less(pc.abs(values), pa.scalar(1e37, values.type)), values, None)
    written, printed = _exact(digits), _exact(small.cast(pa.string()))
    whole = pc.if_else(pc.equal(pc.floor(small), small), small, None).cast(pa.decimal256(38, 0))
    return to_mask(pc.equal(written, printed)) | to_mask(pc.equal(written, whole.cast(_EXACT)))


_LOCAL, _INSTANT = pa.timestamp("us"), pa.timestamp("us", "UTC")
_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {"sept": "09"} | {
    spelling: f"{number:02}"
    for number, name in enumerate(_MONTHS.split(), 1)
    for spelling in (name, name[:3])
}
_PART = r"\d{1,4}|[a-z]{3,9}"
_PATTERN = (
    r"^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    rf"(?P<a>{_PART})(?:st|nd|rd|th)?[-/. ] ?(?P<b>{_PART})(?:st|nd|rd|th)?[-/., ] ?"
    r"(?P<c>\d{1,4})(?:(?:t|,? +)(?P<hour>\d\d?):(?P<minute>\d\d)"
    r"(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d{1,6})(?P<beyond>\d*))?)?[ \x{202f}]?"
    r"(?P<half>[ap]m)? ?(?P<zone>z|utc|gmt|[-+]\d\d(?::?\d\d)?)?)?$"
)
_COMPACT = r"^((?:19|20)\d\d)(\d\d)(\d\d)$"
_NOT_A_DATE = "is not a date like 2026-03-15 or a time like 2026-03-15 14:25:30"

_Parts = dict[str, Any]


def plain_times(text: Array, to: pa.DataType, context: Context) -> "Array | None":
    """ISO 8601, with an offset just where the type has one."""
    try:
        return cast_times(text.cast(to), to)
    except pa.ArrowInvalid:
        return None


def times(text: Array, to: pa.DataType, context: Context) -> Array:
    ends = parse_infinities(text, to)
    finite = _finite(pc.if_else(ends.is_valid(), _NOTHING, text), to, context)
    finite = located(lambda some: cast_times(some, to), finite, "lies outside the years 1 to 9999")
    result: Array = pc.coalesce(ends, finite)
    return result


def _finite(text: Array, to: pa.DataType, context: Context) -> Array:
    lower = pc.ascii_lower(text)
    if context.is_stated:
        lower = pc.replace_substring_regex(lower, _COMPACT, r"\1-\2-\3")
    found = pc.extract_regex(lower, _PATTERN)
    refuse_lost(text, found, _NOT_A_DATE)
    parts: _Parts = child_arrays(found)
    refuse(_has(parts["beyond"], "[1-9]"), "is finer than the microseconds that a table holds")
    clock = _clock(parts)
    days = _days(text, parts, context)
    if to == pa.date32():
        is_timed = _has(clock, "[1-9]") if context.is_stated else _has(parts["hour"], ".")
        refuse(pc.or_(is_timed, _has(parts["zone"], ".")), "has a time of day, which a date lacks")
        values = _cast_time(days, to)
    elif to == _LOCAL:
        refuse(_has(parts["zone"], "."), "has an offset, which a timestamp_ntz lacks")
        values = _cast_time(_join(days, " ", clock), to)
    else:
        values = _instants(_join(days, " ", clock), parts["zone"], context)
    return values


def _days(text: Array, parts: _Parts, context: Context) -> Array:
    a, b, c = parts["a"], parts["b"], parts["c"]
    year_first = _has(a, r"^\d{4}$" if context.reading.date_order != "ymd" else r"^\d")
    a_is_month, b_is_month = _has(a, "[a-z]"), _has(b, "[a-z]")
    years = _years(pc.if_else(year_first, a, c), context)
    a, b = _month_numbers(a), _month_numbers(b)

    def in_order(order: str) -> Any:
        month_first = pc.and_not(
            pc.or_(a_is_month, pa.scalar(order == "mdy")), pc.or_(year_first, b_is_month)
        )
        month, day = pc.if_else(month_first, a, b), pc.if_else(month_first, b, a)
        day = pc.if_else(year_first, c, day)
        days = _join(years, "-", _two_digits(month), "-", _two_digits(day))
        return pc.if_else(_has(days, r"^\d{4}-(0[1-9]|1[0-2])-[0-3]\d$"), days, _NOTHING)

    days = context.forks.date_order.read(text, in_order, context.place, "is not a date")
    if not context.is_stated:
        is_far = pc.and_not(_has(years, "^(0[1-9]|1[0-5]|2[2-9]|[3-8]|9[0-8])"), year_first)
        refuse(is_far, "has an unlikely year")
    return days


def _years(years: Array, context: Context) -> Array:
    is_short, first = _has(years, r"^\d\d$"), context.reading.first_year
    if first is None:
        reason = "has a year of two digits; pass --first-year with the earliest year it may mean"
        refuse(is_short, reason)
        return years
    spelled = pa.array([str(first + (number - first) % 100) for number in range(100)])
    full = spelled.take(pc.if_else(is_short, years, _NOTHING).cast(pa.int8()))
    result: Array = pc.coalesce(full, years)
    return result


def _month_numbers(part: Array) -> Array:
    names, numbers = pa.array(list(_MONTH_NUMBERS)), pa.array(list(_MONTH_NUMBERS.values()))
    result: Array = pc.coalesce(numbers.take(pc.index_in(part, names)), part)
    return result


def _clock(parts: _Parts) -> Any:
    hours = _two_digits(parts["hour"])
    has_half = _has(parts["half"], ".")
    if has_half.true_count:
        refuse(pc.and_not(has_half, _has(hours, "0[1-9]|1[0-2]")), "is not a time of day")
        of_half = pc.replace_substring(hours, "12", "00").cast(pa.int64())
        shift = pc.multiply(_has(parts["half"], "p").cast(pa.int64()), pa.scalar(12))
        hours = pc.if_else(has_half, _two_digits(pc.add(of_half, shift).cast(pa.string())), hours)
    minutes, seconds = _two_digits(parts["minute"]), _two_digits(parts["second"])
    return _join(hours, ":", minutes, ":", seconds, ".", pc.ascii_rpad(parts["fraction"], 6, "0"))


def _instants(local: Array, zones: Array, context: Context) -> Array:
    is_zoned = _has(zones, ".")
    offsets = pc.replace_substring_regex(zones, "^[a-z]+", "Z")
    zoned = _cast_time(pc.if_else(is_zoned, _join(local, offsets), _NOTHING), _INSTANT)
    unzoned = _cast_time(pc.if_else(is_zoned, _NOTHING, local), _LOCAL)
    zone = context.reading.timezone
    if zone is None and not context.is_stated:
        refuse(unzoned.is_valid(), "has no offset, unlike others; pass --timezone for it")
    if zone is None:
        context.note("zone", unzoned.is_valid(), "is taken to be in UTC; --timezone names another")

    def placed(values: Any) -> Any:
        return pc.assume_timezone(values, zone or "UTC").cast(_INSTANT)

    reason = f"is skipped or repeated when the clocks change in {zone}; give it an offset"
    result: Array = pc.coalesce(zoned, located(placed, unzoned, reason))
    return result


def _cast_time(text: Array, to: pa.DataType) -> Array:
    values: Array = located(lambda some: some.cast(to), text, "is not a day or time that exists")
    return values


def _has(text: Array, pattern: str) -> Any:
    return pc.match_substring_regex(text, pattern)


def _two_digits(text: Any) -> Any:
    return pc.ascii_lpad(text, 2, "0")


def _join(*parts: Any) -> Any:
    return pc.call_function("binary_join_element_wise", [*parts, ""])


_NULL_WORDS = ["", "na", "n/a", "#n/a", "<na>", "null", "(null)", "none", "nil", "\\n", "nat", "-"]
_NOT_FINITE_WORDS = ["nan", "inf", "-inf", "infinity", "+infinity", "-infinity"]
UNTYPED_WORDS = _NULL_WORDS + _NOT_FINITE_WORDS
"""They show no type, and in a column of text they are text."""
_TRUTHS = [("true", "false"), ("wahr", "falsch"), ("vrai", "faux"), ("verdadero", "falso")]
_LOOSE_TRUTHS = [("yes", "no"), ("y", "n"), ("t", "f"), ("1", "0"), ("on", "off"), ("ja", "nein")]
_PROBE_ROWS = 256

_Plain = Callable[[Array, pa.DataType, Context], "Array | None"]
_Careful = Callable[[Array, pa.DataType, Context], Array]


def is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)


def says_nothing(text: Array) -> bool:
    words = pa.array(UNTYPED_WORDS)
    return not any(
        pc.is_in(_bare(part.drop_null()), words).false_count for part in (text[:_PROBE_ROWS], text)
    )


def convert(text: Array, to: pa.DataType, context: Context) -> Array:
    if to == pa.string():
        is_word = pc.is_in(text[:_PROBE_ROWS], pa.array(["NULL", "null", "\\N", "#N/A"]))
        context.note("word", is_word, "is kept as text; pass it as --null if it means no value")
        if not context.reading.trim_spaces:
            is_padded = pc.match_substring_regex(text[:_PROBE_ROWS], "^ | $")
            context.note("spaces", is_padded, "keeps its spaces; --trim-spaces drops them")
        return text
    if len(text) > _PROBE_ROWS:
        # The first values mostly rule out a wrong type, or a way of spelling, for next to nothing.
        _convert(text[:_PROBE_ROWS], to, context)
    return _convert(text, to, context)


def _convert(text: Array, to: pa.DataType, context: Context) -> Array:
    plain, careful = _ways_to(to)
    if (values := plain(text, to, context)) is not None:
        return values
    text = pc.utf8_trim_whitespace(text)
    # NaN is a value of floats, and how some tools write a null of other types.
    is_float = pa.types.is_floating(to)
    words = _NULL_WORDS + ["nan"] * (not is_float and (context.is_stated or not is_number(to)))
    words += [word.lower() for word in context.reading.nulls]
    is_null = pc.is_in(pc.ascii_lower(text), pa.array(words))
    if is_null.true_count and to != pa.binary():
        context.note("null", pc.and_(is_null, pc.not_equal(text, pa.scalar(""))), "is read as null")
        text = pc.if_else(is_null, _NOTHING, text)
        if (values := plain(text, to, context)) is not None:
            return values
    return _by_distinct(careful, text, to, context)


def _by_distinct(careful: _Careful, text: Array, to: pa.DataType, context: Context) -> Array:
    """Reading every spelling is slow, and values such as dates repeat."""
    encoded = text.dictionary_encode()

    def row_of(entry: int) -> int:
        return first_true(pc.equal(encoded.indices, pa.scalar(entry, pa.int32()))) or 0

    inner = replace(context, place=lambda entry: context.place(row_of(entry)), notes={})
    try:
        values = careful(encoded.dictionary, to, inner)
    except MisfitError as misfit:
        misfit.row = row_of(misfit.row)
        raise
    context.notes.update({topic: (row_of(n), remark) for topic, (n, remark) in inner.notes.items()})
    return values.take(encoded.indices)


def _ways_to(to: pa.DataType) -> tuple[_Plain, _Careful]:
    """A quick way that may decline, and one that reads every spelling."""
    if is_number(to):
        return plain_numbers, numbers
    if pa.types.is_temporal(to):
        return plain_times, times
    if pa.types.is_boolean(to):
        return _booleans_or_none, _booleans
    return _decline, _encoded


def _bare(text: Array) -> Any:
    return pc.ascii_lower(pc.utf8_trim_whitespace(text))


def _decline(text: Array, to: pa.DataType, context: Context) -> None:
    return None


def _truths(text: Array, context: Context) -> Array:
    pairs = _TRUTHS + _LOOSE_TRUTHS * context.is_stated
    words = pa.array([word for pair in pairs for word in pair])
    return pa.array([True, False] * len(pairs)).take(pc.index_in(pc.ascii_lower(text), words))


def _booleans_or_none(text: Array, to: pa.DataType, context: Context) -> "Array | None":
    values = _truths(text, context)
    return values if values.null_count == text.null_count else None


def _booleans(text: Array, to: pa.DataType, context: Context) -> Array:
    values = _truths(text, context)
    refuse_lost(text, values, "is not true or false")
    return values


def _encoded(text: Array, to: pa.DataType, context: Context) -> Array:
    """Bytes are base64, and what is nested is JSON."""
    if to == pa.binary():
        return located(from_base64, text, "is not base64")
    return located(partial(_from_json, to=to), text)


def _from_json(text: Array, to: pa.DataType) -> Array:
    if not len(text):
        return nulls(0, to)
    objects = pc.call_function("binary_join_element_wise", ['{"value":', text, "}", ""])
    rows = parse_objects(objects.cast(pa.large_binary()), pa.struct([("value", to)]))
    values = typed(child_arrays(rows)["value"], Slot("value", to, {}, is_debezium=False))
    return cast_losslessly(values, to, "value")
