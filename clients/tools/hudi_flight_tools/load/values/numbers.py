"""Numbers as people write them. A float must give back every digit that was written."""

from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.arrow.arrays import Mask, to_mask
from hudi_flight_engine.schema.nested import Array
from hudi_flight_engine.schema.sql_types import type_name
from hudi_flight_tools.load.errors import MisfitError, first_true, located, refuse, refuse_lost
from hudi_flight_tools.load.values.forks import Context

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
