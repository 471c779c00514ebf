"""Text to any type that a column can have."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.schema.conform import cast_losslessly
from hudi_flight_engine.schema.nested import Array, child_arrays, nulls
from hudi_flight_tools.ingest.decoding.binary import from_base64
from hudi_flight_tools.ingest.decoding.columns import Slot, typed
from hudi_flight_tools.ingest.decoding.parsing import parse
from hudi_flight_tools.load.errors import MisfitError, first_true, located, refuse_lost
from hudi_flight_tools.load.values.forks import Context
from hudi_flight_tools.load.values.numbers import numbers, plain_numbers
from hudi_flight_tools.load.values.times import plain_times, times

_NULL_WORDS = ["", "na", "n/a", "#n/a", "<na>", "null", "(null)", "none", "nil", "\\n", "nat", "-"]
_NOT_FINITE = ["nan", "inf", "-inf", "infinity", "+infinity", "-infinity"]
UNTYPED_WORDS = _NULL_WORDS + _NOT_FINITE
"""They show no type, and in a column of text they are text."""
_TRUTHS = [("true", "false"), ("wahr", "falsch"), ("vrai", "faux"), ("verdadero", "falso")]
_LOOSE_TRUTHS = [("yes", "no"), ("y", "n"), ("t", "f"), ("1", "0"), ("on", "off"), ("ja", "nein")]
_NOTHING = pa.scalar(None, pa.string())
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
    rows = parse(objects.cast(pa.large_binary()), pa.struct([("value", to)]))
    values = typed(child_arrays(rows)["value"], Slot("value", to, {}, is_debezium=False))
    return cast_losslessly(values, to, "value")
