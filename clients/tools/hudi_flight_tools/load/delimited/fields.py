"""Splits a block into columns of text: at once if it is regular, else after tidying its records."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from hudi_flight_engine.arrow.arrays import to_mask
from hudi_flight_tools.load.delimited.syntax import Block, Dialect, joined
from hudi_flight_tools.load.errors import LoadError
from hudi_flight_tools.load.settings import Reading
from hudi_flight_tools.load.sources import Source
from hudi_flight_tools.load.text import count_lines

_EMPTY_LINE = re.compile(rb"\n[ \t]*\r?\n(?=\s*\S)")
LineOf = Callable[[int], int]


@dataclass(frozen=True)
class Splitter:
    source: Source
    reading: Reading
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
