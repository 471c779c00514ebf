"""Infers and converts the columns of a load."""

import re
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.spi import (
    Array,
    cast_losslessly,
    child_types,
    decoded,
    is_text,
    new_column,
    nulls,
    type_name,
)
from hudi_flight_tools.ingest.decoding.ambiguity import Context, Doubt, Fork, Forks
from hudi_flight_tools.ingest.decoding.changes import common_type
from hudi_flight_tools.ingest.decoding.json_types import Slot, typed
from hudi_flight_tools.ingest.decoding.text_values import convert, is_number, says_nothing
from hudi_flight_tools.ingest.errors import LoadError, MisfitError, first_true, located, shown
from hudi_flight_tools.ingest.options import FileOptions
from hudi_flight_tools.ingest.sources.files.input_files import Cells, Chunk, InputFile
from hudi_flight_tools.ingest.sources.files.names import with_storable_fields


class Shape:
    """The type that holds all such values of one column."""

    def __init__(self, name: str, stated: pa.DataType | None, *, may_widen: bool) -> None:
        self._name = name
        self._stated = stated or pa.null()
        self._is_fixed = stated is not None and not (may_widen or pa.types.is_nested(stated))
        self._found: pa.DataType = pa.null()

    @property
    def type(self) -> pa.DataType | None:
        return None if pa.types.is_null(self._found) else _without_blanks(self._found)

    def from_json(self, values: Array) -> Array:
        def step(some: Array) -> tuple[Array, pa.DataType]:
            some = self._typed(self._renamed(some), self._stated)
            found = common_type(self._found, some.type)
            kind = self._storable(found)
            return cast_losslessly(self._typed(some, kind), kind, self._name), found

        result, self._found = located(step, values)
        return result

    def from_arrow(self, values: Array) -> Array:
        def step(some: Array) -> Array:
            some = self._renamed(some)
            kind = self._stated if self._is_fixed else self._unified(self._storable(some.type))
            return cast_losslessly(some, kind, self._name)

        result = located(step, values)
        if not self._is_fixed:
            self._found = result.type
        return result

    def _renamed(self, values: Array) -> Array:
        kind = with_storable_fields(values.type, self._stated)
        return values if kind == values.type else values.view(kind)

    def _typed(self, values: Array, kind: pa.DataType) -> Array:
        return typed(values, Slot(self._name, kind, {}, is_debezium=False))

    def _storable(self, kind: pa.DataType) -> pa.DataType:
        return new_column((self._name,), _without_blanks(kind)).type

    def _unified(self, kind: pa.DataType) -> pa.DataType:
        both: Any = [pa.schema([(self._name, each)]) for each in (self._found, kind)]
        return self._storable(pa.unify_schemas(both, promote_options="permissive").types[0])


def _without_blanks(kind: pa.DataType) -> pa.DataType:
    """Gives a type to the parts that have shown only `null`, `[]` or `{}`."""
    children = {name: _without_blanks(child) for name, child in child_types(kind)}
    if pa.types.is_struct(kind):
        return pa.struct(children.items()) if children else pa.map_(pa.string(), pa.string())
    if pa.types.is_list(kind):
        return pa.list_(*children.values())
    return pa.string() if pa.types.is_null(kind) else kind


_LONG_FRACTION = pa.decimal128(38, 18)
_LOCAL = pa.timestamp("us")
_INFERRED: tuple[pa.DataType, ...] = (
    *(pa.bool_(), pa.int64(), pa.float64(), _LONG_FRACTION),
    *(pa.date32(), _LOCAL, pa.timestamp("us", "UTC"), pa.string()),
)
_WIDER: dict[pa.DataType, tuple[pa.DataType, ...]] = {
    pa.int32(): (pa.int64(), pa.float64()),
    pa.float32(): (pa.float64(),),
}
_FRACTION = re.compile(r"[-+]?[\d.,]*[.,]\d+")


class Column:
    def __init__(
        self,
        name: str,
        stated: pa.DataType | None,
        reading: FileOptions,
        *,
        is_key: bool,
        may_widen: bool,
        may_round: bool,
    ) -> None:
        self.name = name
        self.stated = stated
        self.forks: dict[InputFile, Forks] = defaultdict(
            partial(Forks.of, reading.decimal, reading.date_order)
        )
        self.held: LoadError | None = None
        """A fault that stands unless the rest of the file shows another way to read it."""
        self._reading, self._is_key, self._may_round = reading, is_key, may_round
        self._shape = Shape(name, stated, may_widen=may_widen)
        if stated is None:
            # As floats, the keys 1.1 and 1.10 would be one.
            unfit = [pa.float64(), _LONG_FRACTION] * is_key + [_LOCAL] * bool(reading.timezone)
            self._choices = [kind for kind in _INFERRED if kind not in unfit]
        else:
            self._choices = [stated, *_WIDER.get(stated, ()) * may_widen]
        self.start_again()

    def start_again(self) -> None:
        self._left = list(self._choices)
        self._has_scalars = False
        self.why_text: str | None = None
        self._has_words = self._has_wholes = False
        self._first_fraction: str | None = None

    @property
    def type(self) -> pa.DataType:
        if (kind := self._shape.type) is not None:
            return kind
        return self._left[0] if self._has_scalars or self.stated else pa.string()

    def read(self, cells: Cells, chunk: Chunk) -> Array:
        """In `type`, which the values may change."""
        if cells.is_folder:
            path = replace(chunk, format="csv", place=lambda row: chunk.source.name)
            return pa.repeat(self._checked(cells, path)[0], chunk.num_rows)
        return self._checked(cells, chunk)

    def check_key(self) -> None:
        """As text, a new key would make two rows of 1 and 1.0; as numbers, one of 1.1 and 1.10."""
        if self._first_fraction and self._has_wholes and not self._has_words:
            raise LoadError(
                f"{self._first_fraction}; pass --column-type {self.name}=string if 1 and 1.0 are "
                f"two keys, or a type such as '{self.name}=decimal(18,6)' if they are one"
            )

    def _checked(self, cells: Cells, chunk: Chunk) -> Array:
        values = decoded(cells.values)
        try:
            return self._read(cells, values, chunk)
        except MisfitError as misfit:
            reason = misfit.reason + self._advice(chunk)
            error = LoadError(self._say(chunk, values, misfit.row, reason))
            if not any(fork.is_open for fork in self.forks[chunk.source]):
                raise error from None
            self.held = self.held or error
            return nulls(len(values), self.type)

    def _read(self, cells: Cells, values: Array, chunk: Chunk) -> Array:
        is_columnar = chunk.format in ("parquet", "arrow")
        if values.null_count == len(values) and (not is_columnar or values.type == pa.null()):
            return nulls(len(values), self.type)
        if is_columnar and not (self.stated and is_text(values.type)):
            return self._shape.from_arrow(values)
        if is_columnar:
            values = values.cast(pa.string())
        if not pa.types.is_nested(values.type):
            return self._from_scalars(cells, values, chunk)
        if self.stated == pa.string() and cells.literals:
            return cells.literals()
        if self._has_scalars and not self.stated:
            raise MisfitError(_first_value(values), "is nested, unlike other values")
        return self._shape.from_json(values)

    def _from_scalars(self, cells: Cells, values: Array, chunk: Chunk) -> Array:
        if self._shape.type is not None:
            raise MisfitError(_first_value(values), f"is not {type_name(self.type)}, as others are")
        is_untyped = not (self._has_scalars or self.stated or cells.is_bare)
        if is_untyped and is_text(values.type) and says_nothing(values):
            return values
        self._has_scalars = True
        while True:
            try:
                return self._as(self._left[0], cells, values, chunk)
            except MisfitError as misfit:
                if len(self._left) == 1:
                    raise
                self._give_up(misfit, values, chunk)

    def _give_up(self, misfit: MisfitError, values: Array, chunk: Chunk) -> None:
        if misfit.is_near:
            self.why_text = self._say(chunk, values, misfit.row, misfit.reason)
        del self._left[0]
        # Only a fraction that is too long for a double calls for a decimal. A long id is text.
        is_fraction = _FRACTION.fullmatch(str(values[misfit.row].as_py()).strip())
        if self._left[0] == _LONG_FRACTION and not (misfit.is_near and is_fraction):
            del self._left[0]

    def _as(self, to: pa.DataType, cells: Cells, values: Array, chunk: Chunk) -> Array:
        if values.type == to != pa.string():
            return values
        if pa.types.is_decimal(values.type) and pa.types.is_decimal(to):
            exact: Array = located(lambda some: cast_losslessly(some, to, self.name), values)
            return exact
        if cells.is_quoted and not self.stated:
            return _text_or_times(values, to)
        is_bare = cells.is_bare or is_number(values.type)
        is_json_guess = chunk.format == "json" and not self.stated
        if is_json_guess and not _json_allows(to, values.type, is_bare, self._is_key):
            raise MisfitError(_first_value(values), "is of another kind than other values")
        may_have_lost_digits = is_bare and values.type != pa.int64()
        if cells.literals and may_have_lost_digits and not pa.types.is_floating(to):
            text = cells.literals()
        else:
            text = values.cast(pa.string())
        forks = Forks.of(".", None) if is_bare else self.forks[chunk.source]
        if cells.is_folder:  # a program named it, whatever decimal mark the file has
            forks = forks._replace(decimal=Fork(["."]))
        is_stated = self.stated is not None
        context = Context(
            self._reading, forks, chunk.place, is_stated, self._is_key, self._may_round
        )
        if self._is_key and to == pa.string() and not (is_stated or self._has_words):
            self._survey_key(text, chunk, is_text=is_json_guess and not is_bare)
        result = convert(text, to, context)
        if is_json_guess and result.null_count > text.null_count:
            raise MisfitError(_first_value(values), "is among strings that are no dates")
        is_typed_by_hand = chunk.format == "csv" and not (cells.is_quoted or cells.is_folder)
        for topic, (row, remark) in context.notes.items():
            is_worth_it = topic not in ("word", "spaces") or is_typed_by_hand
            if is_worth_it and (key := f"{topic} {self.name}") not in chunk.source.notes:
                chunk.source.notes[key] = self._say(chunk, text, row, remark)
        return result

    def _survey_key(self, text: Array, chunk: Chunk, *, is_text: bool) -> None:
        is_whole = pc.match_substring_regex(text, r"^\s*-?(0|[1-9]\d*)([.,]0+)?\s*$")
        is_numeral = pc.match_substring_regex(text, r"^\s*-?(0|[1-9]\d*)([.,]\d+)?\s*$")
        self._has_words |= is_text or is_numeral.false_count > 0
        self._has_wholes |= is_whole.true_count > 0
        row = first_true(pc.and_not(is_numeral, is_whole))
        if row is not None and not self._first_fraction:
            reason = "is a fraction among whole numbers, so the key may be text or numbers"
            self._first_fraction = self._say(chunk, text, row, reason)

    def _say(self, chunk: Chunk, values: Array, row: int, text: str) -> str:
        if not len(values):
            return f'{chunk.source.name}: column "{self.name}" {text}'
        value = "the value"
        with suppress(ValueError, OverflowError):  # Python lacks some times
            value = shown(values[row].as_py())
        return f'{chunk.place(row)}: in column "{self.name}", {value} {text}'

    def _advice(self, chunk: Chunk) -> str:
        if self.stated is None:
            flag = f"; --column-type {self.name}=string keeps the column as JSON text"
            return flag if chunk.format == "json" else ""
        flag = "; --null names a text that means no value" if chunk.format == "csv" else ""
        return f" (the column is {type_name(self.stated)}{flag})"


def _json_allows(
    to: pa.DataType, found: pa.DataType, is_number_literal: bool, is_key: bool
) -> bool:
    """JSON says what is a number, so of its strings only dates and times are inferred."""
    if to == pa.string():
        return True
    if is_number_literal:
        return is_number(to) and (is_key or (found, to) != (pa.float64(), pa.int64()))
    return is_text(found) and pa.types.is_temporal(to)


def _text_or_times(text: Array, to: pa.DataType) -> Array:
    """An export has no other spelling of a time than ISO 8601."""
    if to == pa.string() or pa.types.is_temporal(to):
        with suppress(pa.ArrowInvalid):
            return text.cast(to)
    raise MisfitError(_first_value(text), "is text")


def _first_value(values: Array) -> int:
    return first_true(values.is_valid()) or 0


def settle(columns: Collection[Column], source: InputFile, delimiter: str) -> None:
    numbers = {c: c.forks[source].decimal for c in columns if is_number(c.type)}
    dates = {c: c.forks[source].date_order for c in columns if pa.types.is_temporal(c.type)}
    marks, orders = _proven(numbers.values()), _proven(dates.values())
    for column, fork in numbers.items():
        if fork.is_open and fork.doubt:
            fork.choose(_decimal_mark(column, fork.doubt, marks, delimiter))
        if fork.ways == [","] and fork.proof and delimiter == "," and not column.stated:
            raise _refusal(
                column,
                fork.proof,
                "a number with a decimal comma, or text",
                f"--decimal , or --column-type {column.name}=string",
            )
    for column, fork in dates.items():
        if fork.is_open and fork.doubt:
            if len(orders) != 1:
                flags = "--date-order dmy or --date-order mdy"
                raise _refusal(column, fork.doubt, "day first or month first", flags)
            fork.choose(*orders)
    for topic, forks in (("decimal", numbers), ("date_order", dates)):
        if ways := {fork.ways[0] for fork in forks.values() if fork.proof or fork.doubt}:
            source.found[topic] = " and ".join(sorted(ways))


def _proven(forks: Collection[Fork]) -> set[str]:
    return {fork.ways[0] for fork in forks if fork.proof}


def _decimal_mark(column: Column, doubt: Doubt, marks: set[str], delimiter: str) -> str:
    """Semicolons go with decimal commas. Without them, a point is taken as programs write it."""
    if marks == {"."} or (not marks and "." in doubt.value and delimiter != ";"):
        return "."
    if marks == {","} and ("," in doubt.value or delimiter == ";"):
        return ","
    raise _refusal(column, doubt, "thousands or a fraction", "--decimal . or --decimal ,")


def _refusal(column: Column, doubt: Doubt, meanings: str, flags: str) -> LoadError:
    return LoadError(
        f'{doubt.place}: in column "{column.name}", {shown(doubt.value)} may be {meanings}; '
        f"pass {flags}"
    )
