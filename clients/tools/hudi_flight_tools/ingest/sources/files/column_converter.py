"""Infers the type of each column of a load, and converts its values to that type.

A new column starts with a list of candidate types, from narrow to wide. A value that does not fit
rules out the first candidate, and text takes anything. A stated type is the only candidate.
"""

from __future__ import annotations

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
    is_bytes,
    is_text,
    new_column,
    nulls,
    type_name,
)
from hudi_flight_tools.ingest.decoding.ambiguity import (
    ColumnFormats,
    FormatCandidates,
    describe_choices,
    resolve_date_orders,
    resolve_decimal_marks,
)
from hudi_flight_tools.ingest.decoding.json_types import FieldSpec, common_json_type, convert_json
from hudi_flight_tools.ingest.decoding.storable import (
    LossPolicy,
    storable_type,
    to_storable,
    to_text,
)
from hudi_flight_tools.ingest.decoding.text_values import (
    ParseContext,
    has_only_untyped_words,
    is_numeric,
    parse_text,
)
from hudi_flight_tools.ingest.errors import (
    LoadError,
    ValueMismatchError,
    convert_or_locate,
    find_first_true,
    quote_value,
)
from hudi_flight_tools.ingest.options import FileOptions
from hudi_flight_tools.ingest.sources.files.column_names import rename_struct_fields
from hudi_flight_tools.ingest.sources.files.input_files import Chunk, InputFile, RawColumn

_LONG_FRACTION = pa.decimal128(38, 18)
_LOCAL = pa.timestamp("us")
_INFERRED_TYPES: tuple[pa.DataType, ...] = (
    *(pa.bool_(), pa.int64(), pa.float64(), _LONG_FRACTION),
    *(pa.date32(), _LOCAL, pa.timestamp("us", "UTC"), pa.string()),
)
_WIDER_TYPES: dict[pa.DataType, tuple[pa.DataType, ...]] = {
    pa.int32(): (pa.int64(), pa.float64()),
    pa.float32(): (pa.float64(),),
}
_FRACTION = re.compile(r"[-+]?[\d.,]*[.,]\d+")


class ColumnConverter:
    """Converts one column in all the chunks of a load, to a type that holds every value so far.

    `stated` is the type that the table or the user gives it, if any. `is_named` means that
    the user did, with `--column-type`.
    """

    def __init__(
        self,
        name: str,
        stated: pa.DataType | None,
        options: FileOptions,
        *,
        is_key: bool,
        may_widen: bool,
        is_named: bool,
    ) -> None:
        self.name = name
        self.stated = stated
        self.formats: dict[InputFile, ColumnFormats] = defaultdict(
            partial(ColumnFormats.from_flags, options.decimal, options.date_order)
        )
        self.deferred_error: LoadError | None = None
        """An error that stands unless the rest of the file shows another way to read the value."""
        self._options, self._is_key, self._is_named = options, is_key, is_named
        self.policy = LossPolicy(options.allow_lossy, name, is_key)
        self._typed_values = _TypedValues(stated, self.policy, may_widen=may_widen)
        if stated is None:
            excluded: list[pa.DataType] = [_LOCAL] if options.timezone else []
            if is_key:  # as floats, the keys 1.1 and 1.10 would be one
                excluded += [pa.float64(), _LONG_FRACTION]
            self._all_candidates = [kind for kind in _INFERRED_TYPES if kind not in excluded]
        else:
            self._all_candidates = [stated, *(_WIDER_TYPES.get(stated, ()) if may_widen else ())]
        self._restart_inference()

    @property
    def type(self) -> pa.DataType:
        if (kind := self._typed_values.type) is not None:
            return kind
        return self._candidates[0] if self._has_scalars or self.stated else pa.string()

    def convert(self, column: RawColumn, chunk: Chunk) -> Array:
        """Return a chunk's values in `type`, which they may change, or raise `LoadError`."""
        if column.is_from_folder:
            path = Chunk(file=chunk.file, format="csv", columns=[column], num_rows=1)
            return pa.repeat(self._convert_or_defer(column, path)[0], chunk.num_rows)
        return self._convert_or_defer(column, chunk)

    def restart_if_misread(self) -> bool:
        """Forget the inferred type if values were read in a format that was later ruled out."""
        switched = [one for formats in self.formats.values() for one in formats if one.has_switched]
        for candidates in switched:
            candidates.has_switched = False
        if switched:
            self._restart_inference()
        return bool(switched)

    def check_key_is_unambiguous(self) -> None:
        """Refuse a new key that mixes whole numbers and fractions.

        As text, it would make two rows of 1 and 1.0. As numbers, it would make one of 1.1 and 1.10.
        """
        if self._key_fraction and self._key_has_integers and not self._key_has_words:
            raise LoadError(
                f"{self._key_fraction}; pass --column-type {self.name}=string if 1 and 1.0 are "
                f"two keys, or a type such as '{self.name}=decimal(18,6)' if they are one"
            )

    def _restart_inference(self) -> None:
        self._candidates = list(self._all_candidates)
        self._has_scalars = False
        self.near_miss: str | None = None
        """Describes the last value that ruled out a type which the column seemed to have."""
        self._key_has_words = self._key_has_integers = False
        self._key_fraction: str | None = None

    def _convert_or_defer(self, column: RawColumn, chunk: Chunk) -> Array:
        values = decoded(column.values)
        try:
            return self._convert(column, values, chunk)
        except ValueMismatchError as mismatch:
            reason = mismatch.reason + self._advise(chunk)
            error = LoadError(self._describe_value(chunk, values, mismatch.row, reason))
            if not any(candidates.is_ambiguous for candidates in self.formats[chunk.file]):
                raise error from None
            self.deferred_error = self.deferred_error or error
            return nulls(len(values), self.type)

    def _convert(self, column: RawColumn, values: Array, chunk: Chunk) -> Array:
        is_columnar = chunk.format in ("parquet", "arrow")
        if values.null_count == len(values) and (not is_columnar or values.type == pa.null()):
            return nulls(len(values), self.type)
        if is_columnar and not (self.stated and is_text(values.type)):
            return self._convert_columnar(column, chunk)
        if is_columnar:
            values = values.cast(pa.string())
        if not pa.types.is_nested(values.type):
            return self._convert_scalars(column, values, chunk)
        if self.stated == pa.string() and (literals := chunk.read_literals(column)) is not None:
            return literals
        if self._has_scalars and not self.stated:
            raise _reject_column(values, "is nested, unlike other values")
        return self._typed_values.convert_nested_json(values)

    def _convert_columnar(self, column: RawColumn, chunk: Chunk) -> Array:
        sent = column.values
        are_bytes = storable_type(sent.type) != pa.string() and is_bytes(decoded(sent[:0]).type)
        if self._is_named and self.stated == pa.string() and not are_bytes:
            return convert_or_locate(to_text, sent)
        values = self._typed_values.convert_arrow(sent)
        if are_bytes and values.type == pa.string():
            note = f'the key column "{self.name}" has bytes, which are stored as hex digits'
            chunk.file.notes[f"hex {self.name}"] = note
        return values

    def _convert_scalars(self, column: RawColumn, values: Array, chunk: Chunk) -> Array:
        """Try the candidate types in turn, until one holds all the values."""
        if self._typed_values.type is not None:
            raise _reject_column(values, f"is not {type_name(self.type)}, as others are")
        is_untyped = not (self._has_scalars or self.stated or column.is_number_text)
        if is_untyped and is_text(values.type) and has_only_untyped_words(values):
            return values
        self._has_scalars = True
        while True:
            try:
                return self._convert_to(self._candidates[0], column, values, chunk)
            except ValueMismatchError as mismatch:
                if len(self._candidates) == 1:
                    raise
                self._drop_candidate(mismatch, values, chunk)

    def _drop_candidate(self, mismatch: ValueMismatchError, values: Array, chunk: Chunk) -> None:
        if mismatch.is_near_miss:
            self.near_miss = self._describe_value(chunk, values, mismatch.row, mismatch.reason)
        del self._candidates[0]
        # Only a fraction that is too long for a double calls for a decimal. A long id is text.
        is_fraction = _FRACTION.fullmatch(str(values[mismatch.row].as_py()).strip())
        if self._candidates[0] == _LONG_FRACTION and not (mismatch.is_near_miss and is_fraction):
            del self._candidates[0]

    def _convert_to(self, to: pa.DataType, column: RawColumn, values: Array, chunk: Chunk) -> Array:
        if values.type == to != pa.string():
            return values
        if pa.types.is_decimal(values.type) and pa.types.is_decimal(to):
            return convert_or_locate(partial(to_storable, to=to, policy=self.policy), values)
        if column.is_quoted and not self.stated:
            return _cast_exported_text(values, to)
        is_number = column.is_number_text or is_numeric(values.type)
        is_inferred_json = chunk.format == "json" and not self.stated
        if is_inferred_json and not _json_allows(to, values.type, is_number, self._is_key):
            raise _reject_column(values, "is of another kind than other values")

        may_have_lost_digits = is_number and values.type != pa.int64()
        needs_literals = may_have_lost_digits and not pa.types.is_floating(to)
        text = chunk.read_literals(column) if needs_literals else None
        if text is None:
            text = values.cast(pa.string())
        if self._is_key and to == pa.string() and not (self.stated or self._key_has_words):
            self._inspect_key(text, chunk, is_json_string=is_inferred_json and not is_number)
        return self._parse(text, to, column, chunk, is_json_number=is_number)

    def _parse(
        self, text: Array, to: pa.DataType, column: RawColumn, chunk: Chunk, *, is_json_number: bool
    ) -> Array:
        """Parse text in the formats of its file, and pass on the notes about it."""
        formats = (
            ColumnFormats.from_flags(".", None) if is_json_number else self.formats[chunk.file]
        )
        if column.is_from_folder:  # a program named it, whatever decimal mark the file has
            formats = formats._replace(decimal=FormatCandidates(["."]))
        is_stated = self.stated is not None
        # A number is not rounded while a wider type is left to try.
        may_lose = len(self._candidates) == 1 or pa.types.is_temporal(to)
        policy = self.policy if may_lose else replace(self.policy, allows=False)
        context = ParseContext(self._options, formats, chunk, is_stated, policy, self._is_named)
        result = parse_text(text, to, context)
        if chunk.format == "json" and not is_stated and result.null_count > text.null_count:
            raise _reject_column(text, "is among strings that are no dates")
        is_typed_by_hand = chunk.format == "csv" and not (column.is_quoted or column.is_from_folder)
        for topic, (row, remark) in context.notes.items():
            is_useful = topic not in ("word", "spaces") or is_typed_by_hand
            if is_useful and (key := f"{topic} {self.name}") not in chunk.file.notes:
                chunk.file.notes[key] = self._describe_value(chunk, text, row, remark)
        return result

    def _inspect_key(self, text: Array, chunk: Chunk, *, is_json_string: bool) -> None:
        """Record which kinds of value a new key has, for `check_key_is_unambiguous`."""
        is_integer = pc.match_substring_regex(text, r"^\s*-?(0|[1-9]\d*)([.,]0+)?\s*$")
        is_number = pc.match_substring_regex(text, r"^\s*-?(0|[1-9]\d*)([.,]\d+)?\s*$")
        self._key_has_words |= is_json_string or is_number.false_count > 0
        self._key_has_integers |= is_integer.true_count > 0
        row = find_first_true(pc.and_not(is_number, is_integer))
        if row is not None and not self._key_fraction:
            reason = "is a fraction among whole numbers, so the key may be text or numbers"
            self._key_fraction = self._describe_value(chunk, text, row, reason)

    def _describe_value(self, chunk: Chunk, values: Array, row: int, remark: str) -> str:
        if not len(values):
            return f'{chunk.file.name}: column "{self.name}" {remark}'
        value = "the value"
        with suppress(ValueError, OverflowError):  # Python cannot represent some times
            value = quote_value(values[row].as_py())
        return f'{chunk.locate(row)}: in column "{self.name}", {value} {remark}'

    def _advise(self, chunk: Chunk) -> str:
        if self.stated is None:
            flag = f"; --column-type {self.name}=string keeps the column as JSON text"
            return flag if chunk.format == "json" else ""
        flag = "; --null names a text that means no value" if chunk.format == "csv" else ""
        return f" (the column is {type_name(self.stated)}{flag})"


def resolve_formats(columns: Collection[ColumnConverter], file: InputFile, delimiter: str) -> None:
    """At the end of a file, settle its decimal marks and date orders, or raise `LoadError`."""
    marks = {c.name: c.formats[file].decimal for c in columns if is_numeric(c.type)}
    orders = {c.name: c.formats[file].date_order for c in columns if pa.types.is_temporal(c.type)}
    resolve_decimal_marks(marks, {c.name for c in columns if not c.stated}, delimiter)
    resolve_date_orders(orders)
    for topic, candidates in (("decimal", marks), ("date_order", orders)):
        if chosen := describe_choices(candidates.values()):
            file.detected[topic] = chosen


def _json_allows(to: pa.DataType, found: pa.DataType, is_number: bool, is_key: bool) -> bool:
    """JSON says what is a number, so only dates and times are inferred from its strings."""
    if to == pa.string():
        return True
    if is_number:
        return is_numeric(to) and (is_key or (found, to) != (pa.float64(), pa.int64()))
    return is_text(found) and pa.types.is_temporal(to)


def _cast_exported_text(text: Array, to: pa.DataType) -> Array:
    """What an export puts in quotes is text, or a time in ISO 8601."""
    if to == pa.string() or pa.types.is_temporal(to):
        with suppress(pa.ArrowInvalid):
            return text.cast(to)
    raise _reject_column(text, "is text")


def _reject_column(values: Array, reason: str) -> ValueMismatchError:
    """Blame the first value, when the fault is in the kind of all of them."""
    return ValueMismatchError(find_first_true(values.is_valid()) or 0, reason)


class _TypedValues:
    """Converts a column's values that come with types: Parquet's, Arrow's and nested JSON's."""

    def __init__(self, stated: pa.DataType | None, policy: LossPolicy, *, may_widen: bool) -> None:
        self._name, self._policy = policy.column, policy
        self._stated = stated or pa.null()
        self._is_fixed = stated is not None and not (may_widen or pa.types.is_nested(stated))
        self._found: pa.DataType = pa.null()

    @property
    def type(self) -> pa.DataType | None:
        """The type that holds all such values so far, or None if there have been none."""
        return None if pa.types.is_null(self._found) else _fill_untyped(self._found)

    def convert_nested_json(self, values: Array) -> Array:
        def convert(some: Array) -> tuple[Array, pa.DataType]:
            some = self._convert_json(self._rename_fields(some), self._stated)
            found = common_json_type(self._found, some.type)
            kind = self._to_storable_type(found)
            return cast_losslessly(self._convert_json(some, kind), kind, self._name), found

        result, self._found = convert_or_locate(convert, values)
        return result

    def convert_arrow(self, values: Array) -> Array:
        def convert(some: Array) -> Array:
            some = self._rename_fields(some)
            if some.type == pa.uint64() and (pc.max(some).as_py() or 0) >= 2**63:
                some = some.cast(pa.decimal128(20, 0))
            kind = self._stated
            if not self._is_fixed:
                storable = storable_type(some.type, kind, is_key=self._policy.is_key)
                kind = self._unify(self._to_storable_type(storable))
            return cast_losslessly(to_storable(some, kind, self._policy), kind, self._name)

        result = convert_or_locate(convert, values)
        if not self._is_fixed:
            self._found = result.type
        return result

    def _rename_fields(self, values: Array) -> Array:
        kind = rename_struct_fields(values.type, self._stated)
        return values if kind == values.type else values.view(kind)

    def _convert_json(self, values: Array, kind: pa.DataType) -> Array:
        return convert_json(values, FieldSpec(self._name, kind, {}, policy=self._policy))

    def _to_storable_type(self, kind: pa.DataType) -> pa.DataType:
        return new_column((self._name,), _fill_untyped(kind)).type

    def _unify(self, kind: pa.DataType) -> pa.DataType:
        schemas: Any = [pa.schema([(self._name, each)]) for each in (self._found, kind)]
        unified = pa.unify_schemas(schemas, promote_options="permissive")
        return self._to_storable_type(storable_type(unified.types[0]))


def _fill_untyped(kind: pa.DataType) -> pa.DataType:
    """Give a type of strings to the parts that have shown only `null`, `[]` or `{}`."""
    children = {name: _fill_untyped(child) for name, child in child_types(kind)}
    if pa.types.is_struct(kind):
        return pa.struct(children.items()) if children else pa.map_(pa.string(), pa.string())
    if pa.types.is_list(kind):
        return pa.list_(*children.values())
    return pa.string() if pa.types.is_null(kind) else kind
