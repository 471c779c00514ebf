"""Parses a column of text as numbers, dates, booleans or any other type, as people write them.

Most columns need only Arrow's cast. The others are first rewritten in the notation that the cast
takes. A value is never changed on the way: one that does not fit raises `ValueMismatchError`.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.spi import (
    Array,
    Mask,
    cast_leaf,
    cast_losslessly,
    cast_times,
    child_arrays,
    nulls,
    parse_infinities,
    to_mask,
    type_name,
)
from hudi_flight_tools.ingest.decoding.ambiguity import ColumnFormats
from hudi_flight_tools.ingest.decoding.connect import decode_base64
from hudi_flight_tools.ingest.decoding.json_parser import EXACT_NUMBER, parse_objects
from hudi_flight_tools.ingest.decoding.json_types import FieldSpec, convert_json
from hudi_flight_tools.ingest.decoding.storable import (
    FINER_THAN_MICROS,
    INFINITE_KEY,
    Loss,
    LossPolicy,
    fit_times,
    parse_decimals,
    replace_far_dates,
    string_buffers,
    to_text,
)
from hudi_flight_tools.ingest.errors import (
    RowLocator,
    ValueMismatchError,
    convert_or_locate,
    find_first_true,
    reject_unparsed,
    reject_where,
)
from hudi_flight_tools.ingest.options import FileOptions

_NULL_WORDS = ["", "na", "n/a", "#n/a", "<na>", "null", "(null)", "none", "nil", "\\n", "nat", "-"]
UNTYPED_WORDS = [*_NULL_WORDS, "nan", "inf", "-inf", "infinity", "+infinity", "-infinity"]
"""These words say nothing about a column's type. In a column of text they are text."""

_NULL = pa.scalar(None, pa.string())
_PROBE_ROWS = 256

_BOOLEANS = [("true", "false"), ("wahr", "falsch"), ("vrai", "faux"), ("verdadero", "falso")]
_LOOSE_BOOLEANS = [("yes", "no"), ("y", "n"), ("t", "f"), ("1", "0"), ("on", "off"), ("ja", "nein")]

_THOUSANDS_SEPARATORS = "\u00a0\u202f\u2009'\u2019"
_NON_FINITE = r"(?i:nan|inf|infinity)"
_IP_ADDRESS = r"^([12]?\d?\d\.)([12]\d\d\.){2}[12]\d\d$"
_WITH_UNIT = r"^-?[$€£¥] ?-?[\d.,]+$|^-?[\d.,]+\pZ?[%$€£¥]$"
_CODE = r"^[-+]?0\d|^\+\d{7,}$"
"""Digits that are a code rather than a number, such as 007 or a telephone number."""
_WHOLE = r"^-?\d+(\.0*)?$"
_AMOUNT = r"\.\d\d$"
_DOUBLE_DIGITS, _FLOAT_DIGITS = 17, 6
_LONGER_THAN_A_DOUBLE = rf"^-?[0.]*[1-9](\.?\d){{{_DOUBLE_DIGITS},}}$"
_SPREADSHEET_ROUNDS_FROM = 1e11

_LOCAL, _INSTANT = pa.timestamp("us"), pa.timestamp("us", "UTC")
_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {"sept": "09"} | {
    spelling: f"{number:02}"
    for number, name in enumerate(_MONTHS.split(), 1)
    for spelling in (name, name[:3])
}
_DATE_PART = r"\d{1,4}|[a-z]{3,9}"
_DATE_AND_TIME = (
    r"^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    rf"(?P<first>{_DATE_PART})(?:st|nd|rd|th)?[-/. ] ?"
    rf"(?P<middle>{_DATE_PART})(?:st|nd|rd|th)?[-/., ] ?"
    r"(?P<last>\d{1,4})(?:(?:t|,? +)(?P<hour>\d\d?):(?P<minute>\d\d)"
    r"(?::(?P<second>\d\d)(?:[.,](?P<micros>\d{1,6})(?P<below_micros>\d*))?)?[ \x{202f}]?"
    r"(?P<am_pm>[ap]m)? ?(?P<zone>z|utc|gmt|[-+]\d\d(?::?\d\d)?)?)?$"
)
_COMPACT_DATE = r"^((?:19|20)\d\d)(\d\d)(\d\d)$"


@dataclass(frozen=True)
class ParseContext:
    """What parsing knows about a column beside its text, and the notes that it collects."""

    options: FileOptions
    formats: ColumnFormats
    locator: RowLocator
    is_stated: bool
    """The table or the user gave the type, so looser spellings are safe."""
    policy: LossPolicy
    may_round: bool
    """The user gave the type, so a fraction may become the nearest float."""
    notes: dict[str, tuple[int, str]] = field(default_factory=dict)
    """By topic, a row and what was made of its value."""

    def note_first(self, topic: str, mask: Array, remark: str) -> None:
        """Make a note about the first row in which the mask is true, if there is one."""
        if (row := find_first_true(mask)) is not None:
            self.notes[topic] = row, remark

    def accept_where(self, mask: Any, loss: Loss) -> None:
        """Note the first row that suffers a loss, or refuse it, as the policy says."""
        if refusal := self.policy.refusal(loss):
            reject_where(mask, refusal)
        self.note_first("loss", mask, loss.describe_accepted())


def parse_text(text: Array, to: pa.DataType, context: ParseContext) -> Array:
    """Parse a column of text as a type, or raise `ValueMismatchError`."""
    sample = text[:_PROBE_ROWS]
    if to == pa.string():
        is_word = pc.is_in(sample, pa.array(["NULL", "null", "\\N", "#N/A"]))
        remark = "is kept as text; pass it as --null if it means no value"
        context.note_first("word", is_word, remark)
        if not context.options.trim_spaces:
            is_padded = pc.match_substring_regex(sample, "^ | $")
            context.note_first("spaces", is_padded, "keeps its spaces; --trim-spaces drops them")
        return text
    if len(text) > _PROBE_ROWS:
        _parse(sample, to, context)  # mostly rules out a wrong type or format, for next to nothing
    return _parse(text, to, context)


def is_numeric(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)


def has_only_untyped_words(text: Array) -> bool:
    """Tell whether a column has nothing but nulls and `UNTYPED_WORDS`."""
    for part in (text[:_PROBE_ROWS], text):
        words = pc.ascii_lower(pc.utf8_trim_whitespace(part.drop_null()))
        if pc.is_in(words, pa.array(UNTYPED_WORDS)).false_count:
            return False
    return True


def _parse(text: Array, to: pa.DataType, context: ParseContext) -> Array:
    if (values := _try_cast(text, to, context)) is not None:
        return values
    text = pc.utf8_trim_whitespace(text)
    null_words = _NULL_WORDS + [word.lower() for word in context.options.nulls]
    # NaN is a value of floats, and how some tools write a null of other types.
    if not pa.types.is_floating(to) and (context.is_stated or not is_numeric(to)):
        null_words.append("nan")
    is_null = pc.is_in(pc.ascii_lower(text), pa.array(null_words))
    if is_null.true_count and to != pa.binary():
        is_word = pc.and_(is_null, pc.not_equal(text, pa.scalar("")))
        context.note_first("null", is_word, "is read as null")
        text = pc.if_else(is_null, _NULL, text)
        if (values := _try_cast(text, to, context)) is not None:
            return values
    return _parse_distinct(text, to, context)


def _try_cast(text: Array, to: pa.DataType, context: ParseContext) -> Array | None:
    """Take the fast path, or return None if some value is not in its type's plain notation."""
    if is_numeric(to):
        return _try_cast_numbers(text, to, context)
    if pa.types.is_temporal(to):
        with suppress(pa.ArrowInvalid):  # takes ISO 8601, with an offset just where `to` has one
            return cast_times(text.cast(to), to)
    if pa.types.is_boolean(to):
        values = _look_up_booleans(text, context)
        return values if values.null_count == text.null_count else None
    return None


def _parse_distinct(text: Array, to: pa.DataType, context: ParseContext) -> Array:
    """Take the slow path once for each distinct value, since values such as dates repeat."""
    encoded = text.dictionary_encode()
    entries = _DictionaryLocator(encoded.indices, context.locator)
    inner = replace(context, locator=entries, notes={})
    try:
        values = _parse_any_notation(encoded.dictionary, to, inner)
    except ValueMismatchError as mismatch:
        mismatch.row = entries.first_row(mismatch.row)
        raise
    for topic, (entry, remark) in inner.notes.items():
        context.notes[topic] = entries.first_row(entry), remark
    return values.take(encoded.indices)


@dataclass(frozen=True)
class _DictionaryLocator:
    """Locates an entry of a dictionary at the first row that has it."""

    indices: Array
    rows: RowLocator

    def first_row(self, entry: int) -> int:
        return find_first_true(pc.equal(self.indices, pa.scalar(entry, pa.int32()))) or 0

    def locate(self, row: int) -> str:
        return self.rows.locate(self.first_row(row))


def _parse_any_notation(text: Array, to: pa.DataType, context: ParseContext) -> Array:
    if is_numeric(to):
        return _parse_numbers(text, to, context)
    if pa.types.is_temporal(to):
        return _parse_times(text, to, context)
    if pa.types.is_boolean(to):
        values = _look_up_booleans(text, context)
        reject_unparsed(text, values, "is not true or false")
        return values
    if to == pa.binary():
        return convert_or_locate(decode_base64, text, "is not base64")
    return convert_or_locate(partial(_parse_nested, to=to, policy=context.policy), text)


def _look_up_booleans(text: Array, context: ParseContext) -> Array:
    pairs = _BOOLEANS + _LOOSE_BOOLEANS if context.is_stated else _BOOLEANS
    words = pa.array([word for pair in pairs for word in pair])
    return pa.array([True, False] * len(pairs)).take(pc.index_in(pc.ascii_lower(text), words))


def _parse_nested(text: Array, to: pa.DataType, policy: LossPolicy) -> Array:
    """Parse lists, structs and maps, which are written as JSON."""
    if not len(text):
        return nulls(0, to)
    objects = _concat_text('{"value":', text, "}").cast(pa.large_binary())
    parsed = child_arrays(parse_objects(objects, pa.struct([("value", to)])))["value"]
    values = convert_json(parsed, FieldSpec("value", to, {}, policy=policy))
    return cast_losslessly(values, to, "value")


# Numbers. A float must give back every digit that was written.


def _try_cast_numbers(text: Array, to: pa.DataType, context: ParseContext) -> Array | None:
    if pa.types.is_decimal(to) or not len(text):
        return None
    offsets, data = string_buffers(text)
    if not len(data) or _has_leading_zero_or_plus(offsets, data):
        return None
    is_float = pa.types.is_floating(to)
    if is_float and context.formats.decimal.formats != ["."] and (data == ord(".")).any():
        return None
    try:
        values = text.cast(to)
    except pa.ArrowInvalid:
        return None
    return _check_floats(text, values, context) if is_float else values


def _has_leading_zero_or_plus(offsets: Any, data: Any) -> bool:
    """Arrow's cast would take 007 and 0x1F. A zero that a point follows is fine."""
    starts = offsets[:-1]
    first = data.take(starts, mode="clip")
    low = np.flatnonzero(first <= ord("0"))
    digit = starts[low] + (first[low] == ord("-"))
    is_padded = (data.take(digit, mode="clip") == ord("0")) & (digit + 1 < offsets[low + 1])
    after = data.take(digit[is_padded] + 1)
    return bool((after != ord(".")).any() or (first[low] == ord("+")).any())


def _parse_numbers(text: Array, to: pa.DataType, context: ParseContext) -> Array:
    reject_where(_matches(text, _WITH_UNIT), "is not a number, since it has a unit")
    marks, is_stated = context.formats.decimal, context.is_stated
    readings = {mark: normalize_numbers(text, mark, is_stated=is_stated) for mark in marks.formats}
    digits = marks.pick_reading(text, readings, context.locator, "is not a number")
    if is_stated:
        remark = "loses its leading zeros or sign, since the column is numeric"
        context.note_first("code", _matches(text, _CODE), remark)
    else:
        reject_where(_matches(text, _CODE), "would lose its leading zeros or sign")
    if (row := find_first_true(pc.not_equal(pc.ascii_ltrim(text, "+"), digits))) is not None:
        context.notes["number"] = row, f"is read as {digits[row].as_py()}"
    if pa.types.is_floating(to):
        return _check_floats(digits, digits.cast(to), context)
    if pa.types.is_integer(to):
        _check_integers(digits, context)
        with suppress(pa.ArrowInvalid):
            return digits.cast(to)
    reason = f"cannot be held exactly by {type_name(to)}"
    exact = _to_exact(digits)
    if is_stated and pa.types.is_decimal(to):
        return _fit_stated_decimals(digits, exact, to, context.policy)
    reject_unparsed(digits, exact, reason)
    values: Array = convert_or_locate(lambda some: some.cast(to), exact, reason)
    return values


def _fit_stated_decimals(digits: Array, exact: Array, to: pa.DataType, policy: LossPolicy) -> Array:
    if exact.null_count == digits.null_count:
        with suppress(pa.ArrowInvalid):
            return cast_leaf(exact, to)
    plain = pc.coalesce(to_text(exact), digits)  # which writes out any exponent
    plain = pc.replace_substring_regex(plain, f"^-?{_NON_FINITE}$", "NaN")
    reason = f"cannot be held exactly by {type_name(to)}"
    return convert_or_locate(partial(parse_decimals, to=to, policy=policy), plain, reason)


def normalize_numbers(text: Array, mark: str, *, is_stated: bool) -> Array:
    """Rewrite numbers that use this decimal mark with a point, a leading minus and nothing else.

    A value that is no such number becomes a null.
    """
    separators = ("," if mark == "." else ".") + _THOUSANDS_SEPARATORS + (" " if is_stated else "")
    grouped = rf"[1-9]\d{{0,2}}([{separators}]\d{{3}})+"
    lakhs = r"|[1-9]\d?(,\d\d)+,\d{3}" if mark == "." else ""
    unsigned = rf"((\d+|{grouped}{lakhs})(\{mark}\d*)?|\{mark}\d+)([eE][-+]?\d+)?"
    amount = unsigned if is_stated else rf"(\d+|{grouped})\{mark}\d\d"
    is_number = _matches(
        text, f"^([-+\u2212]?({unsigned}|{_NON_FINITE})|[(]{amount}[)]|{amount}-)$"
    )
    if mark == "," and not is_stated:
        is_number = pc.and_not(is_number, _matches(text, _IP_ADDRESS))
    digits = pc.if_else(is_number, text, _NULL) if is_number.false_count else text
    present = string_buffers(digits)[1].tobytes()
    for separator in separators:
        if separator.encode() in present:
            digits = pc.replace_substring(digits, separator, "")
    if any(sign.encode() in present for sign in "(-\u2212"):
        digits = pc.replace_substring_regex(digits, "^\\((.*)\\)$|^(.*)-$|^\u2212(.*)", r"-\1\2\3")
    if mark == ",":
        digits = pc.replace_substring(digits, ",", ".")
    result: Array = pc.ascii_ltrim(digits, "+")
    return result


def _to_exact(digits: Array) -> Array:
    """Cast to a wide decimal. What is too long for it, and could wrap around, becomes a null."""
    pattern = r"^-?0*(\d{0,38}(\.\d{0,38})?|\d(\.\d{0,18})?[eE](-0*1?\d|\+?0*([12]?\d|3[0-7])))$"
    exact: Array = pc.if_else(_matches(digits, pattern), digits, _NULL).cast(EXACT_NUMBER)
    return exact


def _check_integers(digits: Array, context: ParseContext) -> None:
    if context.is_stated:
        size = pc.abs(digits.cast(pa.float64()))
        is_large = pc.greater_equal(size, pa.scalar(_SPREADSHEET_ROUNDS_FROM))
        reason = "may have been rounded by a spreadsheet; save the column with all its digits"
        reject_where(pc.and_(is_large, _matches(digits, r"\d[eE]")), reason)
        return
    # Programs write the key 1 as 1.0 once it has been in a column of floats.
    is_whole = _matches(digits, r"^-?\d+(\.0+)?$" if context.policy.is_key else r"^-?\d+$")
    if (row := find_first_true(pc.invert(is_whole))) is not None:
        raise ValueMismatchError(row, "is not a whole number")


def _check_floats(digits: Array, values: Array, context: ParseContext) -> Array:
    """Return the floats if none was rounded. Only large or long ones are compared by digit."""
    floats = values.to_numpy(zero_copy_only=False)
    is_suspect = np.abs(floats) >= (1e7 if values.type == pa.float32() else 1e13)
    if not context.may_round:
        lengths = np.diff(string_buffers(digits)[0])
        _check_small_floats(digits, values, lengths, context)
        long = np.flatnonzero(lengths > _DOUBLE_DIGITS + 1)
        zeros = -np.floor(np.log10(np.abs(floats[long]).clip(1e-300, 1)))
        is_suspect[long] |= lengths[long] > _DOUBLE_DIGITS + 1 + zeros + (floats[long] < 0)
    rows = np.flatnonzero(is_suspect)
    if not len(rows):
        return values
    written, parsed = digits.take(rows), values.take(rows)
    says_infinity = pc.match_substring(written, "n", ignore_case=True)
    is_wrong = to_mask(pc.and_not(pc.is_inf(parsed), says_infinity))
    if is_wrong.any():
        reason = f"is too large for a {type_name(values.type)}"
        raise ValueMismatchError(int(rows[is_wrong.argmax()]), reason, is_near_miss=True)
    pattern = _WHOLE if context.may_round else f"{_WHOLE}|{_AMOUNT}|{_LONGER_THAN_A_DOUBLE}"
    must_be_exact = to_mask(_matches(written, pattern))
    if must_be_exact.any():
        is_exact = _are_exact(written.filter(must_be_exact), parsed.filter(must_be_exact))
        is_wrong[must_be_exact] |= ~is_exact
    _accept_rounding(rows[is_wrong], values, context)
    return values


def _check_small_floats(digits: Array, values: Array, lengths: Any, context: ParseContext) -> None:
    """Refuse what becomes zero and, in single precision, what differs in a written digit."""
    floats = values.to_numpy(zero_copy_only=False)
    is_suspect = (floats == 0) & (lengths > len("0.00"))
    if values.type == pa.float32():
        is_suspect |= np.isfinite(floats) & (lengths > _FLOAT_DIGITS)
    rows = np.flatnonzero(is_suspect)
    if not len(rows):
        return
    written, parsed = digits.take(rows), floats[rows].astype(np.float64)
    significant: Any = pc.ascii_trim(pc.replace_substring_regex(written, r"[eE].*|\D", ""), "0")
    counts = np.asarray(pc.binary_length(significant)).clip(max=_DOUBLE_DIGITS - 2)
    meant = np.asarray(written.cast(pa.float64()))
    last_digit = 10.0 ** (np.floor(np.log10(np.abs(meant).clip(1e-300))) + 1 - counts)
    is_wrong = (counts > 0) & ((parsed == 0) | (np.abs(meant - parsed) > last_digit * 0.5001))
    _accept_rounding(rows[is_wrong], values, context)


def _are_exact(digits: Array, values: Array) -> Mask:
    """Tell whether each float is exactly the written number, or prints as it."""
    small = pc.if_else(pc.less(pc.abs(values), pa.scalar(1e37, values.type)), values, None)
    written, printed = _to_exact(digits), _to_exact(small.cast(pa.string()))
    whole = pc.if_else(pc.equal(pc.floor(small), small), small, None).cast(pa.decimal256(38, 0))
    is_same_whole = to_mask(pc.equal(written, whole.cast(EXACT_NUMBER)))
    return to_mask(pc.equal(written, printed)) | is_same_whole


def _accept_rounding(rows: Any, values: Array, context: ParseContext) -> None:
    if not len(rows):
        return
    loss = Loss(f"has more digits than a {type_name(values.type)} holds", "rounds it")
    if not context.is_stated:  # another type will hold it
        raise ValueMismatchError(int(rows[0]), loss.problem, is_near_miss=True)
    context.accept_where(pa.array(np.arange(len(values)) == rows[0]), loss)


# Dates and timestamps, by way of ISO 8601


def _parse_times(text: Array, to: pa.DataType, context: ParseContext) -> Array:
    policy = context.policy
    if context.is_stated:
        text = convert_or_locate(partial(replace_far_dates, policy=policy), text)
    infinities = parse_infinities(text, to)
    if policy.is_key:
        context.accept_where(infinities.is_valid(), INFINITE_KEY)
    finite = _parse_finite_times(pc.if_else(infinities.is_valid(), _NULL, text), to, context)
    finite = convert_or_locate(partial(fit_times, to=to, policy=policy), finite)
    result: Array = pc.coalesce(infinities, finite)
    return result


def _parse_finite_times(text: Array, to: pa.DataType, context: ParseContext) -> Array:
    lower = pc.ascii_lower(text)
    if context.is_stated:
        lower = pc.replace_substring_regex(lower, _COMPACT_DATE, r"\1-\2-\3")
    found = pc.extract_regex(lower, _DATE_AND_TIME)
    reject_unparsed(text, found, "is not a date like 2026-03-15 or a time like 2026-03-15 14:25:30")
    parts: dict[str, Any] = child_arrays(found)
    context.accept_where(_matches(parts["below_micros"], "[1-9]"), FINER_THAN_MICROS)
    times, dates = _format_iso_times(parts), _format_iso_dates(text, parts, context)
    has_zone = _matches(parts["zone"], ".")
    if to == pa.date32():
        has_time = _matches(times, "[1-9]") if context.is_stated else _matches(parts["hour"], ".")
        reject_where(pc.or_(has_time, has_zone), "has a time of day, which a date lacks")
        return _cast_iso(dates, to)
    if to == _LOCAL:
        reject_where(has_zone, "has an offset, which a timestamp_ntz lacks")
        return _cast_iso(_concat_text(dates, " ", times), to)
    return _to_instants(_concat_text(dates, " ", times), parts["zone"], context)


def _format_iso_dates(text: Array, parts: dict[str, Any], context: ParseContext) -> Array:
    first, middle, last = parts["first"], parts["middle"], parts["last"]
    year_first = _matches(first, r"^\d" if context.options.date_order == "ymd" else r"^\d{4}$")
    first_is_month, middle_is_month = _matches(first, "[a-z]"), _matches(middle, "[a-z]")
    years = _expand_years(pc.if_else(year_first, first, last), context.options.first_year)
    first, middle = _number_months(first), _number_months(middle)

    def read_in_order(order: str) -> Any:
        month_first = pc.and_not(
            pc.or_(first_is_month, pa.scalar(order == "mdy")), pc.or_(year_first, middle_is_month)
        )
        month = pc.if_else(month_first, first, middle)
        day = pc.if_else(year_first, last, pc.if_else(month_first, middle, first))
        dates = _concat_text(years, "-", _two_digits(month), "-", _two_digits(day))
        return pc.if_else(_matches(dates, r"^\d{4}-(0[1-9]|1[0-2])-[0-3]\d$"), dates, _NULL)

    orders = context.formats.date_order
    readings = {order: read_in_order(order) for order in orders.formats}
    dates = orders.pick_reading(text, readings, context.locator, "is not a date")
    if not context.is_stated:
        is_far = _matches(years, "^(0[1-9]|1[0-5]|2[2-9]|[3-8]|9[0-8])")
        reject_where(pc.and_not(is_far, year_first), "has an unlikely year")
    return dates


def _expand_years(years: Array, first_year: int | None) -> Array:
    """Read a year of two digits as the first such year from `first_year` on."""
    is_short = _matches(years, r"^\d\d$")
    if first_year is None:
        reason = "has a year of two digits; pass --first-year with the earliest year it may mean"
        reject_where(is_short, reason)
        return years
    century = pa.array([str(first_year + (short - first_year) % 100) for short in range(100)])
    expanded = century.take(pc.if_else(is_short, years, _NULL).cast(pa.int8()))
    result: Array = pc.coalesce(expanded, years)
    return result


def _number_months(part: Array) -> Array:
    names, numbers = pa.array(list(_MONTH_NUMBERS)), pa.array(list(_MONTH_NUMBERS.values()))
    result: Array = pc.coalesce(numbers.take(pc.index_in(part, names)), part)
    return result


def _format_iso_times(parts: dict[str, Any]) -> Any:
    hours = _two_digits(parts["hour"])
    has_am_pm = _matches(parts["am_pm"], ".")
    if has_am_pm.true_count:
        reject_where(
            pc.and_not(has_am_pm, _matches(hours, "0[1-9]|1[0-2]")), "is not a time of day"
        )
        below_twelve = pc.replace_substring(hours, "12", "00").cast(pa.int64())
        shift = pc.multiply(_matches(parts["am_pm"], "p").cast(pa.int64()), pa.scalar(12))
        shifted = _two_digits(pc.add(below_twelve, shift).cast(pa.string()))
        hours = pc.if_else(has_am_pm, shifted, hours)
    minutes, seconds = _two_digits(parts["minute"]), _two_digits(parts["second"])
    micros = pc.ascii_rpad(parts["micros"], 6, "0")
    return _concat_text(hours, ":", minutes, ":", seconds, ".", micros)


def _to_instants(local: Array, zones: Array, context: ParseContext) -> Array:
    has_zone = _matches(zones, ".")
    offsets = pc.replace_substring_regex(zones, "^[a-z]+", "Z")
    zoned = _cast_iso(pc.if_else(has_zone, _concat_text(local, offsets), _NULL), _INSTANT)
    unzoned = _cast_iso(pc.if_else(has_zone, _NULL, local), _LOCAL)
    zone = context.options.timezone
    if zone is None:
        if not context.is_stated:
            reject_where(unzoned.is_valid(), "has no offset, unlike others; pass --timezone for it")
        remark = "is taken to be in UTC; --timezone names another"
        context.note_first("zone", unzoned.is_valid(), remark)

    def assume_zone(values: Any) -> Any:
        return pc.assume_timezone(values, zone or "UTC").cast(_INSTANT)

    reason = f"is skipped or repeated when the clocks change in {zone}; give it an offset"
    result: Array = pc.coalesce(zoned, convert_or_locate(assume_zone, unzoned, reason))
    return result


def _cast_iso(text: Array, to: pa.DataType) -> Array:
    reason = "is not a day or time that exists"
    values: Array = convert_or_locate(lambda some: some.cast(to), text, reason)
    return values


def _two_digits(text: Any) -> Any:
    return pc.ascii_lpad(text, 2, "0")


def _matches(text: Array, pattern: str) -> Any:
    return pc.match_substring_regex(text, pattern)


def _concat_text(*parts: Any) -> Any:
    return pc.call_function("binary_join_element_wise", [*parts, ""])
