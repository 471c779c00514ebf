"""Splits CSV text into records and fields."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from hudi_flight_engine.spi import Array, to_mask
from hudi_flight_tools.ingest.errors import LoadError
from hudi_flight_tools.ingest.options import FileOptions
from hudi_flight_tools.ingest.sources.files.input_files import (
    MOST_RECORD_BYTES,
    InputFile,
    count_lines,
)

_LINE_END = r"\r\n|\n|\r"
_QUOTE_FLAGS = "pass --escape '\\' if a backslash escapes quotes, or --quote '' if they are text"


class Block(NamedTuple):
    """Whole records."""

    data: bytes
    line: int
    is_regular: bool
    """Its quotes are as RFC 4180 has them, and no spaces are to be dropped."""


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quote: str
    escape: str
    trims: bool
    """Spaces around a field with no quotes are dropped, as those around quotes always are."""

    def blocks(self, texts: Iterator[bytes], source: InputFile, line: int) -> Iterator[Block]:
        rest = b""
        for text in texts:
            data = rest + text
            end = self._regular_end(data)
            is_regular = end > 0 and self._unfinished.fullmatch(data, end) is not None
            if not is_regular:
                end = sum(map(len, self.records(data)))
            whole, rest = data[:end], data[end:]
            if whole:
                yield Block(whole, line, is_regular)
                line += count_lines(whole)
            if not self._unfinished.fullmatch(rest):
                problem = "text follows the closing quote of a field, or that quote is missing"
                raise LoadError(f"{source.at(line)}: {problem}; {_QUOTE_FLAGS}")
            if len(rest) > MOST_RECORD_BYTES:
                break
        if rest:
            limit = f" within {MOST_RECORD_BYTES >> 20} MiB" * (len(rest) > MOST_RECORD_BYTES)
            problem = f"the row does not end{limit}, as when a quote is never closed"
            raise LoadError(f"{source.at(line)}: {problem}; {_QUOTE_FLAGS}")

    def records(self, data: bytes) -> list[bytes]:
        """With their line ends, up to the first that is not whole and sound."""
        found: list[bytes] = self._record_or_rest.findall(data)
        return found if not found or found[-1] else found[:-1]

    def widths(self, records: Any) -> Any:
        field = f"{self._pad}{self._quoted}{self._pad}|{self._bare}*"
        return np.asarray(pc.count_substring_regex(records, f"(?s)(?:{field})(?:{self._end})"))

    def unpadded(self, records: Array) -> Array:
        pad = self._pad
        bare = f"{pad}({self._bare}*?){pad}" if self.trims else f"({self._bare}*)"
        field = f"(?s)(?:{pad}({self._quoted}){pad}|{bare})({self._end})"
        return pc.replace_substring_regex(records, field, r"\1\2\3")

    def are_blank(self, records: Array) -> Any:
        blank = rf"^[\s\x1a{_literal(self.delimiter)}]*$"
        return pc.match_substring_regex(records, blank).to_numpy(zero_copy_only=False)

    def quotes_everything(self, data: bytes) -> bool:
        record = f"{self._quoted}(?:{_literal(self.delimiter)}{self._quoted})*(?:{_LINE_END})"
        pattern = re.compile(rf"{record}|\s*".encode(), re.DOTALL)
        return all(map(pattern.fullmatch, self.records(data)))

    def _regular_end(self, data: bytes) -> int:
        """Where the last whole record ends, or 0 if counting quotes cannot tell."""
        if self.escape:
            return 0
        view = np.frombuffer(data, np.uint8)
        has_quotes = self.quote and self.quote.encode() in data
        quotes = np.flatnonzero(view == ord(self.quote)) if has_quotes else np.empty(0, np.int64)
        end = _line_start(data, len(data))
        while (count := int(np.searchsorted(quotes, end))) % 2:
            end = _line_start(data, int(quotes[count - 1]))
        view, quotes = view[:end], quotes[:count]  # so what is before the start is a line end
        beside = np.concatenate([view[quotes[0::2] - 1], view[quotes[1::2] + 1]])
        if not _among(beside, f"{self.delimiter}{self.quote}\r\n").all():
            return 0
        return 0 if self.trims and end and self._is_padded(data, view, quotes) else end

    def _is_padded(self, data: bytes, view: Any, quotes: Any) -> bool:
        present = "".join(space for space in self._spaces if space.encode() in data)
        if not present:
            return False
        spaces, edges = np.flatnonzero(_among(view, present)), f"{self.delimiter}\r\n"
        pads = spaces[_among(view[spaces - 1], edges) | _among(view[spaces + 1], edges)]
        return bool((np.searchsorted(quotes, pads) % 2 == 0).any())

    @property
    def _spaces(self) -> str:
        return " \t".replace(self.delimiter, "")

    @property
    def _pad(self) -> str:
        return f"[{self._spaces}]*"

    @property
    def _end(self) -> str:
        return f"{_literal(self.delimiter)}|{_LINE_END}"

    @property
    def _bare(self) -> str:
        """One character of a field that has no quotes."""
        plain = rf"[^{_literal(self.delimiter + self.escape)}\r\n]"
        return f"(?:{plain}|{_literal(self.escape)}.)" if self.escape else plain

    @property
    def _opening(self) -> str:
        return _literal(self.quote) or r"[^\s\S]"

    @property
    def _open(self) -> str:
        """A quoted field, less its closing quote."""
        if not self.quote:
            return self._opening
        plain = f"[^{_literal(self.quote + self.escape)}]*"
        escaped = f"|{_literal(self.escape)}." if self.escape else ""
        return f"{self._opening}{plain}(?:(?:{self._opening * 2}{escaped}){plain})*"

    @property
    def _quoted(self) -> str:
        return self._open + self._opening

    @property
    def _field(self) -> str:
        pad = self._pad
        return f"(?>{pad}{self._quoted}{pad}|(?!{pad}{self._opening}){self._bare}*)"

    @cached_property
    def _record_or_rest(self) -> re.Pattern[bytes]:
        record = f"{self._field}(?:{_literal(self.delimiter)}{self._field})*(?:{_LINE_END})"
        return re.compile(f"({record})|.+".encode(), re.DOTALL)

    @cached_property
    def _unfinished(self) -> re.Pattern[bytes]:
        last = f"(?:{self._pad}{self._open}|{self._field})(?:{_literal(self.escape)})?"
        return re.compile(f"(?:{self._field}{_literal(self.delimiter)})*{last}".encode(), re.DOTALL)


def joined(records: Array) -> pa.Buffer:
    together = pa.ListArray.from_arrays([0, len(records)], records)
    text: Any = pc.call_function("binary_join", [together, ""])[0]
    buffer: pa.Buffer = text.as_buffer()
    return buffer


def _literal(characters: str) -> str:
    """Spelled alike for Python's regular expressions and for Arrow's."""
    return "".join(f"\\x{ord(character):02x}" for character in characters)


def _among(view: Any, characters: str) -> Any:
    found = view == ord(characters[0])
    for character in characters[1:]:
        found |= view == ord(character)
    return found


def _line_start(data: bytes, before: int) -> int:
    feed = data.rfind(b"\n", 0, before)
    return max(feed, data.rfind(b"\r", feed + 1, before)) + 1


_EMPTY_LINE = re.compile(rb"\n[ \t]*\r?\n(?=\s*\S)")
LineOf = Callable[[int], int]


@dataclass(frozen=True)
class Splitter:
    source: InputFile
    reading: FileOptions
    dialect: Dialect
    width: int
    quotes_everything: bool
    """Then `""` is the only way to write a null."""
    keeps_empty_rows: bool = False

    def split(self, block: Block) -> tuple[pa.Table, LineOf]:
        """The rows, and a way to find the line of each."""
        records = cache(partial(self.dialect.records, block.data))

        def line_of(record: int) -> int:
            return block.line + count_lines(b"".join(records()[:record]))

        if self.width == 1 and (gap := _EMPTY_LINE.search(block.data)):
            line = block.line + count_lines(block.data[: gap.end()]) - 1
            self.source.note("gap", line, "empty lines are skipped, and not read as nulls")
        if block.is_regular:
            try:
                rows = self._parse(pa.py_buffer(block.data))
            except pa.ArrowInvalid:
                pass  # some row has another width
            else:
                if self.keeps_empty_rows or not _has_row_of_spaces(rows):
                    return rows, lambda row: line_of(_not_empty(records())[row])
        texts: Any = pa.array(records(), pa.string())
        kept = np.flatnonzero(~self.dialect.are_blank(texts))
        texts = texts.take(kept) if block.is_regular else self.dialect.unpadded(texts.take(kept))
        tidy = self._evened(texts, lambda row: line_of(kept[row]))
        return self._parse(joined(tidy)), lambda row: line_of(kept[row])

    def _evened(self, records: Any, line_of: LineOf) -> Any:
        """Adds or takes away empty fields at the end."""
        widths = self.dialect.widths(records)
        if (widths == self.width).all():
            return records
        delimiter = self.dialect.delimiter
        lines = pc.ascii_rtrim(records, "\r\n")
        stems = pc.ascii_rtrim(lines, delimiter)
        spare = np.asarray(pc.subtract(pc.binary_length(lines), pc.binary_length(stems)))
        needed = spare + self.width - widths
        wrong = np.flatnonzero(needed < 0 if self.reading.ragged else widths != self.width)
        if len(wrong):
            row = int(wrong[0])
            raise self._uneven(line_of(row), widths[row], needed[row] >= 0, row == len(widths) - 1)
        ends = pc.call_function("binary_repeat", [delimiter, pa.array(needed, pa.int64())])
        return pc.call_function("binary_join_element_wise", [stems, ends, "\n", ""])

    def _uneven(self, line: int, width: int, can_be_evened: bool, is_last: bool) -> LoadError:
        if not can_be_evened:
            advice = "put quotes around a value that holds the delimiter, or pass --delimiter"
        elif width < self.width:
            advice = "pass --ragged if the missing ones are nulls"
        else:
            advice = "pass --ragged if the empty ones at its end mean nothing"
        footer = ", or --skip-footer 1 if it is a footer" if is_last else ""
        fields = "1 field" if width == 1 else f"{width} fields"
        return LoadError(
            f"{self.source.at(line)}: the row has {fields}, not {self.width}; {advice}{footer}"
        )

    def _parse(self, data: pa.Buffer) -> pa.Table:
        names = [str(number) for number in range(self.width)]
        if not data.size:
            return pa.table({name: pa.array([], pa.string()) for name in names})
        dialect: Any = self.dialect
        source: Any = pa.BufferReader(data)
        # In one piece, since a chunk's columns must be whole. Blocks are parsed side by side.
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
                null_values=["", *self.reading.nulls],
                strings_can_be_null=True,
                quoted_strings_can_be_null=self.quotes_everything,
            ),
        )


def _has_row_of_spaces(rows: pa.Table) -> bool:
    """Only its record shows whether it is an empty row, or has the spaces in quotes."""
    is_blank, has_space = np.full(len(rows), True), np.full(len(rows), False)
    for column in rows.columns:
        is_space = to_mask(pc.ascii_is_space(column))
        is_blank &= is_space | to_mask(column.is_null())
        has_space |= is_space
        if not is_blank.any():
            return False
    return bool((is_blank & has_space).any())


def _not_empty(records: list[bytes]) -> Any:
    is_empty = pc.match_substring_regex(pa.array(records, pa.binary()), r"^[\r\n]")
    return np.flatnonzero(~is_empty.to_numpy(zero_copy_only=False))
