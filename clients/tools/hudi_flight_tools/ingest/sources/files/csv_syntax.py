"""Splits CSV text into records and fields.

Arrow's reader does the splitting, but it forgives broken quotes, so this module checks them first.
A regular block, as RFC 4180 has it, goes to Arrow as it is. Any other is first cut into records by
a regular expression and tidied, which is slower.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from hudi_flight_engine.spi import Array, Indices, Mask, to_mask
from hudi_flight_tools.ingest.errors import LoadError
from hudi_flight_tools.ingest.options import FileOptions
from hudi_flight_tools.ingest.sources.files.input_files import InputFile
from hudi_flight_tools.ingest.sources.files.text_encoding import MAX_RECORD_BYTES, count_lines

_LINE_END = r"\r\n|\n|\r"
_EMPTY_LINE = re.compile(rb"\n[ \t]*\r?\n(?=\s*\S)")
_QUOTE_FLAGS = "pass --escape '\\' if a backslash escapes quotes, or --quote '' if they are text"


@dataclass(frozen=True)
class CsvDialect:
    """The characters that structure a CSV file, and the grammar of its records."""

    delimiter: str
    quote: str
    escape: str
    trims_spaces: bool
    """Spaces around a field with no quotes are dropped, as those around quotes always are."""

    def split_blocks(
        self, texts: Iterator[bytes], file: InputFile, line: int
    ) -> Iterator[CsvBlock]:
        """Cut text that starts on this line at the ends of records, and refuse broken quotes."""
        rest = b""
        for text in texts:
            data = rest + text
            end = self._find_regular_end(data)
            is_regular = end > 0 and self._unfinished_record.fullmatch(data, end) is not None
            if not is_regular:
                end = sum(map(len, self.split_records(data)))
            whole, rest = data[:end], data[end:]
            if whole:
                yield CsvBlock(self, whole, line, is_regular)
                line += count_lines(whole)
            if not self._unfinished_record.fullmatch(rest):
                problem = "text follows the closing quote of a field, or that quote is missing"
                raise LoadError(f"{file.at_line(line)}: {problem}; {_QUOTE_FLAGS}")
            if len(rest) > MAX_RECORD_BYTES:
                break
        if rest:
            limit = f" within {MAX_RECORD_BYTES >> 20} MiB" if len(rest) > MAX_RECORD_BYTES else ""
            problem = f"the row does not end{limit}, as when a quote is never closed"
            raise LoadError(f"{file.at_line(line)}: {problem}; {_QUOTE_FLAGS}")

    def split_records(self, data: bytes) -> list[bytes]:
        """Return the records with their line ends, up to the first that is cut short or broken."""
        found: list[bytes] = self._record_or_rest.findall(data)
        return found if not found or found[-1] else found[:-1]

    def count_fields(self, records: Any) -> Any:
        field = f"{self._padding}{self._quoted_field}{self._padding}|{self._bare_character}*"
        return np.asarray(
            pc.count_substring_regex(records, f"(?s)(?:{field})(?:{self._field_end})")
        )

    def strip_padding(self, records: Array) -> Array:
        """Drop the spaces around quotes and, with `trims_spaces`, around the other fields."""
        pad, character = self._padding, self._bare_character
        bare = f"{pad}({character}*?){pad}" if self.trims_spaces else f"({character}*)"
        field = f"(?s)(?:{pad}({self._quoted_field}){pad}|{bare})({self._field_end})"
        return pc.replace_substring_regex(records, field, r"\1\2\3")

    def find_blank(self, records: Array) -> Mask:
        """Find the records that have only spaces, delimiters or the Ctrl-Z that ends a DOS file."""
        return to_mask(pc.match_substring_regex(records, rf"^[\s\x1a{_escape(self.delimiter)}]*$"))

    def quotes_every_field(self, data: bytes) -> bool:
        field = self._quoted_field
        record = f"{field}(?:{_escape(self.delimiter)}{field})*(?:{_LINE_END})"
        pattern = re.compile(rf"{record}|\s*".encode(), re.DOTALL)
        return all(map(pattern.fullmatch, self.split_records(data)))

    def _find_regular_end(self, data: bytes) -> int:
        """Return where the last whole record ends, or 0 if counting quotes cannot tell."""
        if self.escape:
            return 0
        view = np.frombuffer(data, np.uint8)
        has_quotes = self.quote and self.quote.encode() in data
        quotes = np.flatnonzero(view == ord(self.quote)) if has_quotes else np.empty(0, np.int64)
        end = _find_line_start(data, len(data))
        while (count := int(np.searchsorted(quotes, end))) % 2:
            end = _find_line_start(data, int(quotes[count - 1]))
        view, quotes = view[:end], quotes[:count]  # index -1, before the start, is now a line end
        neighbours = np.concatenate([view[quotes[0::2] - 1], view[quotes[1::2] + 1]])
        if not _is_one_of(neighbours, f"{self.delimiter}{self.quote}\r\n").all():
            return 0
        return 0 if self.trims_spaces and end and self._has_padding(data, view, quotes) else end

    def _has_padding(self, data: bytes, view: Any, quotes: Any) -> bool:
        present = "".join(space for space in self._spaces if space.encode() in data)
        if not present:
            return False
        spaces, edges = np.flatnonzero(_is_one_of(view, present)), f"{self.delimiter}\r\n"
        pads = spaces[_is_one_of(view[spaces - 1], edges) | _is_one_of(view[spaces + 1], edges)]
        return bool((np.searchsorted(quotes, pads) % 2 == 0).any())

    # The grammar, as regular expressions

    @property
    def _spaces(self) -> str:
        return " \t".replace(self.delimiter, "")

    @property
    def _padding(self) -> str:
        return f"[{self._spaces}]*"

    @property
    def _field_end(self) -> str:
        return f"{_escape(self.delimiter)}|{_LINE_END}"

    @property
    def _bare_character(self) -> str:
        """Matches one character of a field that has no quotes."""
        plain = rf"[^{_escape(self.delimiter + self.escape)}\r\n]"
        return f"(?:{plain}|{_escape(self.escape)}.)" if self.escape else plain

    @property
    def _quote_mark(self) -> str:
        """Matches the quote, or never matches if the dialect has none."""
        return _escape(self.quote) or r"[^\s\S]"

    @property
    def _unclosed_field(self) -> str:
        """Matches a quoted field up to its closing quote."""
        if not self.quote:
            return self._quote_mark
        plain = f"[^{_escape(self.quote + self.escape)}]*"
        escaped = f"|{_escape(self.escape)}." if self.escape else ""
        return f"{self._quote_mark}{plain}(?:(?:{self._quote_mark * 2}{escaped}){plain})*"

    @property
    def _quoted_field(self) -> str:
        return self._unclosed_field + self._quote_mark

    @property
    def _field(self) -> str:
        pad, bare = self._padding, self._bare_character
        return f"(?>{pad}{self._quoted_field}{pad}|(?!{pad}{self._quote_mark}){bare}*)"

    @cached_property
    def _record_or_rest(self) -> re.Pattern[bytes]:
        record = f"{self._field}(?:{_escape(self.delimiter)}{self._field})*(?:{_LINE_END})"
        return re.compile(f"({record})|.+".encode(), re.DOTALL)

    @cached_property
    def _unfinished_record(self) -> re.Pattern[bytes]:
        last = f"(?:{self._padding}{self._unclosed_field}|{self._field})(?:{_escape(self.escape)})?"
        return re.compile(f"(?:{self._field}{_escape(self.delimiter)})*{last}".encode(), re.DOTALL)


@dataclass(frozen=True)
class CsvBlock:
    """The text of some whole records, which starts on `line` of its file."""

    dialect: CsvDialect
    data: bytes
    line: int
    is_regular: bool
    """Its quotes are as RFC 4180 has them, and no spaces are to be dropped."""

    @cached_property
    def records(self) -> list[bytes]:
        return self.dialect.split_records(self.data)

    def find_line(self, record: int) -> int:
        return self.line + count_lines(b"".join(self.records[:record]))


@dataclass(frozen=True)
class CsvRows:
    """The rows of a block as columns of text, and the way back to the line of each."""

    table: pa.Table
    block: CsvBlock
    record_numbers: Indices | None = None
    """The records that were parsed. None stands for all but empty lines, which Arrow skips."""
    selected: Indices | None = None
    """Which of the parsed rows `table` still has, if not all."""

    def take(self, rows: Indices) -> CsvRows:
        selected = rows if self.selected is None else self.selected[rows]
        return replace(self, table=self.table.take(rows), selected=selected)

    def find_line(self, row: int) -> int:
        """Return the line on which a row starts. This is slow, and only meant for messages."""
        numbers = self.record_numbers
        if numbers is None:
            is_empty = pc.match_substring_regex(
                pa.array(self.block.records, pa.binary()), r"^[\r\n]"
            )
            numbers = np.flatnonzero(~to_mask(is_empty))
        return self.block.find_line(numbers[row if self.selected is None else self.selected[row]])


@dataclass(frozen=True)
class FieldSplitter:
    """Splits the blocks of one file into columns of text, of which there must be `width`."""

    file: InputFile
    options: FileOptions
    width: int
    quotes_every_field: bool
    """If so, `""` is the only way to write a null."""
    keeps_blank_rows: bool = False

    def split(self, block: CsvBlock) -> CsvRows:
        dialect = block.dialect
        if self.width == 1 and (gap := _EMPTY_LINE.search(block.data)):
            line = block.line + count_lines(block.data[: gap.end()]) - 1
            self.file.add_note("gap", line, "empty lines are skipped, and not read as nulls")
        if block.is_regular:
            with suppress(pa.ArrowInvalid):  # some row has another width
                table = self._parse(pa.py_buffer(block.data), dialect)
                if self.keeps_blank_rows or not _has_row_of_spaces(table):
                    return CsvRows(table, block)
        records: Any = pa.array(block.records, pa.string())
        numbers = np.flatnonzero(~dialect.find_blank(records))
        records = records.take(numbers)
        if not block.is_regular:
            records = dialect.strip_padding(records)
        records = self._equalize_widths(records, block, numbers)
        return CsvRows(self._parse(_concat_records(records), dialect), block, numbers)

    def _equalize_widths(self, records: Any, block: CsvBlock, numbers: Indices) -> Any:
        """With `--ragged`, add or remove empty fields at the ends of records. Otherwise refuse."""
        widths = block.dialect.count_fields(records)
        if (widths == self.width).all():
            return records
        delimiter = block.dialect.delimiter
        lines = pc.ascii_rtrim(records, "\r\n")
        stripped = pc.ascii_rtrim(lines, delimiter)
        trailing = np.asarray(pc.subtract(pc.binary_length(lines), pc.binary_length(stripped)))
        needed = trailing + self.width - widths
        wrong = np.flatnonzero(needed < 0 if self.options.ragged else widths != self.width)
        if len(wrong):
            row = int(wrong[0])
            line, is_last = block.find_line(numbers[row]), row == len(widths) - 1
            raise self._width_error(line, widths[row], needed[row] >= 0, is_last)
        ends = pc.call_function("binary_repeat", [delimiter, pa.array(needed, pa.int64())])
        return pc.call_function("binary_join_element_wise", [stripped, ends, "\n", ""])

    def _width_error(self, line: int, width: int, is_ragged: bool, is_last: bool) -> LoadError:
        if not is_ragged:
            advice = "put quotes around a value that holds the delimiter, or pass --delimiter"
        elif width < self.width:
            advice = "pass --ragged if the missing ones are nulls"
        else:
            advice = "pass --ragged if the empty ones at its end mean nothing"
        footer = ", or --skip-footer 1 if it is a footer" if is_last else ""
        fields = "1 field" if width == 1 else f"{width} fields"
        return LoadError(
            f"{self.file.at_line(line)}: the row has {fields}, not {self.width}; {advice}{footer}"
        )

    def _parse(self, data: pa.Buffer, dialect: Any) -> pa.Table:
        names = [str(number) for number in range(self.width)]
        if not data.size:
            return pa.table({name: pa.array([], pa.string()) for name in names})
        source: Any = pa.BufferReader(data)
        # In one piece, since a chunk's columns must be whole. The blocks are parsed in parallel.
        return pyarrow.csv.read_csv(
            source,
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=data.size + 1, column_names=names
            ),
            pyarrow.csv.ParseOptions(
                delimiter=dialect.delimiter,
                quote_char=dialect.quote or False,
                escape_char=dialect.escape or False,
                newlines_in_values=True,
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(names, pa.string()),
                null_values=["", *self.options.nulls],
                strings_can_be_null=True,
                quoted_strings_can_be_null=self.quotes_every_field,
            ),
        )


def _has_row_of_spaces(table: pa.Table) -> bool:
    """Only such a row's record shows whether it is blank, or has the spaces in quotes."""
    is_blank, has_space = np.full(len(table), True), np.full(len(table), False)
    for column in table.columns:
        is_space = to_mask(pc.ascii_is_space(column))
        is_blank &= is_space | to_mask(column.is_null())
        has_space |= is_space
        if not is_blank.any():
            return False
    return bool((is_blank & has_space).any())


def _concat_records(records: Array) -> pa.Buffer:
    together = pa.ListArray.from_arrays([0, len(records)], records)
    text: Any = pc.call_function("binary_join", [together, ""])[0]
    buffer: pa.Buffer = text.as_buffer()
    return buffer


def _escape(characters: str) -> str:
    """Escape characters in a way that both Python's regular expressions and Arrow's take."""
    return "".join(f"\\x{ord(character):02x}" for character in characters)


def _is_one_of(view: Any, characters: str) -> Any:
    found = view == ord(characters[0])
    for character in characters[1:]:
        found |= view == ord(character)
    return found


def _find_line_start(data: bytes, before: int) -> int:
    line_feed = data.rfind(b"\n", 0, before)
    return max(line_feed, data.rfind(b"\r", line_feed + 1, before)) + 1
