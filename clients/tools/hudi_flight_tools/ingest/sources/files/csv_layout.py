"""Finds the delimiter, the header and the first row, from the start of a file."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hudi_flight_tools.ingest.decoding.text_values import UNTYPED_WORDS
from hudi_flight_tools.ingest.errors import LoadError, shown
from hudi_flight_tools.ingest.options import FileOptions
from hudi_flight_tools.ingest.sources.files.csv_syntax import Dialect
from hudi_flight_tools.ingest.sources.files.input_files import InputFile
from hudi_flight_tools.ingest.sources.files.names import folded

SAMPLE_BYTES = 128_000
"""Under the longest field that the csv module takes."""
FIGURE = re.compile(r"[-+(\u2212]?[.,]?\d[\d\s.,:/'TZ+-]*([eE][-+]?\d+)?\)?")
"""The look of a number or a time."""

_DELIMITERS = ",;\t|"
_HINT = re.compile(r'"?sep=([ -~\t])"?[,;\t]*[\r\n]*', re.IGNORECASE)
_YEAR = re.compile(r"(19|20)\d\d")
_SAMPLE_ROWS = 200
_MOST_TITLES = 30


class _Row(NamedTuple):
    line: int
    end: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))

    @property
    def is_comment(self) -> bool:
        return bool(self.cells) and self.cells[0].startswith(("#", "//"))


@dataclass(frozen=True)
class Layout:
    dialect: Dialect
    labels: Sequence[str]
    data_line: int


def find_layout(
    sample: bytes, source: InputFile, reading: FileOptions, known: Collection[str]
) -> Layout:
    """`known` are the table's columns, which a header is likely to name."""
    lines = [line.decode(errors="ignore") for line in sample[:SAMPLE_BYTES].splitlines(True)]
    hint = _HINT.fullmatch(lines[0]) if lines else None
    first = max(reading.header_line or (reading.names and reading.data_line) or 1, 2 if hint else 1)
    finder = _Finder(lines, first, len(sample) > SAMPLE_BYTES, source, reading, known)
    delimiter = reading.delimiter or (hint[1] if hint else finder.delimiter())
    source.found["delimiter"] = delimiter
    dialect = Dialect(delimiter, reading.quote, reading.escape, reading.trim_spaces)
    rows = finder.rows(delimiter)
    if reading.names and not reading.header_line:
        return Layout(dialect, reading.names, first)
    if not rows:
        problem = "its header is too long" if finder.is_cut else "it is empty, or has no header"
        raise LoadError(f"{source.name}: {problem}")
    header, *body = rows if reading.header_line else finder.from_header(rows)
    source.found["header_line"] = header.line
    if not reading.data_line:
        _check_no_units(body, source)
    labels = list(reading.names or header.cells)
    if body and all(len(row.cells) == len(labels) + 1 and not row.cells[-1] for row in body):
        labels.append("")  # each row ends with a delimiter
    elif body and not labels[-1] and all(len(row.cells) == len(labels) - 1 for row in body):
        labels.pop()
    return Layout(dialect, labels, max(reading.data_line or 0, header.end + 1))


@dataclass(frozen=True)
class _Finder:
    lines: list[str]
    first: int
    is_cut: bool
    source: InputFile
    reading: FileOptions
    known: Collection[str]

    def rows(self, delimiter: str) -> list[_Row]:
        """Less the empty ones."""
        reader = csv.reader(
            self.lines[self.first - 1 :],
            delimiter=delimiter,
            quotechar=self.reading.quote or None,
            quoting=csv.QUOTE_MINIMAL if self.reading.quote else csv.QUOTE_NONE,
            escapechar=self.reading.escape or None,
            skipinitialspace=delimiter != " ",
        )
        rows: list[_Row] = []
        line = self.first
        for cells in reader:
            end = self.first + reader.line_num - 1
            if len(rows) == _SAMPLE_ROWS or (self.is_cut and end == len(self.lines)):
                break
            if (row := _Row(line, end, [cell.strip() for cell in cells])).filled:
                rows.append(row)
            line = end + 1
        return rows

    def delimiter(self) -> str:
        scores = {each: self._score(self.rows(each)) for each in _DELIMITERS}
        best = [each for each in _DELIMITERS if scores[each] == max(scores.values())]
        if "\t" in best and re.search(r"\.(tsv|tab)\b", self.source.name, re.IGNORECASE):
            return "\t"
        if len(best) > 1 and scores[best[0]][1]:
            choices = " or by ".join(map(shown, best))
            place = self.source.at(self.first)
            raise LoadError(f"{place}: the fields may be parted by {choices}; pass --delimiter")
        return best[0]

    def from_header(self, rows: list[_Row]) -> list[_Row]:
        """The rows, less the titles above the header."""
        titles = self._count_titles(rows)
        header, *body = rows[titles:]
        if not self._is_known(header):
            self._check_header(header, body)
        if titles:
            above = rows[titles - 1]
            is_set_apart = above.is_comment or above.end + 1 < header.line
            if not (is_set_apart or self._is_known(header) or _heads_figures(header, body)):
                raise self._which(above, header, ", or --delimiter if it is not the right one")
            skipped = shown(self.lines[rows[0].line - 1].strip())
            text = f"{skipped} is skipped, since the header is on line {header.line}"
            self.source.note("titles", rows[0].line, text)
        return rows[titles:]

    def _score(self, rows: list[_Row]) -> tuple[bool, int, int]:
        """Whether the table's columns are named, how many rows are as wide, and how many split."""
        rows = [row for row in rows if not row.is_comment] or rows
        split = [row for row in rows if len(row.cells) > 1]
        if not split:
            return False, 0, 0
        alike = max(Counter(len(row.cells) for row in split).values())
        if split[0] != rows[0] and alike <= max(1, (len(rows) - rows.index(split[0])) / 2):
            return False, 0, 0  # a single column, with the sign in some of its values
        return any(map(self._is_known, split[:_MOST_TITLES])), alike, len(split)

    def _is_known(self, row: _Row) -> bool:
        names = set(map(folded, self.known))
        return bool(names) and sum(folded(cell) in names for cell in row.cells) * 2 > row.filled

    def _count_titles(self, rows: list[_Row]) -> int:
        full = max(row.filled for row in [row for row in rows if not row.is_comment] or rows)
        width = len(rows[len(rows) // 2].cells)
        count = 0
        for number, row in enumerate(rows[:_MOST_TITLES]):
            is_sparse = row.filled < full
            if self._is_known(row) and (row.filled > 1 or not is_sparse):
                return number
            is_remark = row.is_comment and len(row.cells) != width
            if not (is_sparse or is_remark) or number + 1 == len(rows):
                break
            is_title = row.filled == 1 and (bool(row.cells[0]) or len(row.cells) > 2)
            if count == number and (is_remark or is_title):
                count += 1
            elif rows[number + 1].line > row.end + 1 and _are_details(rows, number + 1):
                count = number + 1
        return count

    def _check_header(self, header: _Row, body: list[_Row]) -> None:
        place = self.source.at(header.line)
        if any("\0" in cell for cell in header.cells):
            raise LoadError(f"{place}: it is not text; pass --format or --encoding if you know it")
        has_gaps = not all(header.cells[1:]) and bool(body) and body[0].filled > header.filled
        if has_gaps and _heads_figures(body[0], body[1:]):
            raise self._which(header, body[0])
        for column, cell in enumerate(header.cells):
            is_year = _YEAR.fullmatch(cell) and not all(
                map(_YEAR.fullmatch, _below(body, column) or [""])
            )
            if FIGURE.fullmatch(cell) and not is_year:
                raise LoadError(
                    f"{place}: {shown(cell)} looks like a value, not a column's name; pass --names "
                    f"A,B,... if the file has no header, or else --header-line with its line"
                )

    def _which(self, upper: _Row, lower: _Row, more: str = "") -> LoadError:
        return LoadError(
            f"{self.source.at(upper.line)}: the header may be this line or line {lower.line}; "
            f"pass --header-line {upper.line} or --header-line {lower.line}{more}"
        )


def _are_details(rows: list[_Row], count: int) -> bool:
    """Whether the first rows are such as `Account:,1234`, above a wider table."""
    table = rows[count : count + 2]
    is_wider = len(table) == 2 and all(row.filled > 2 for row in table)
    return is_wider and not any(any(row.cells[2:]) for row in rows[:count])


def _below(body: list[_Row], column: int) -> list[str]:
    return [row.cells[column] for row in body if column < len(row.cells) and row.cells[column]]


def _figure_columns(body: list[_Row], width: int) -> list[int]:
    columns = {column: _below(body, column) for column in range(width)}
    return [n for n, cells in columns.items() if cells and all(map(FIGURE.fullmatch, cells))]


def _heads_figures(row: _Row, body: list[_Row]) -> bool:
    """It has only words, and some of them stand above columns of numbers."""
    above = [row.cells[column] for column in _figure_columns(body, len(row.cells))]
    return any(above) and not any(map(FIGURE.fullmatch, row.cells))


def _check_no_units(body: list[_Row], source: InputFile) -> None:
    if len(body) < 3 or not _heads_figures(body[0], body[1:]):
        return
    row, figures = body[0], _figure_columns(body[1:], len(body[0].cells))
    units = [row.cells[column] for column in figures if row.cells[column]]
    is_one_odd_value = len(units) == 1 and (len(row.cells) == 1 or row.filled > 1)
    are_nulls = all(unit.lower() in UNTYPED_WORDS for unit in units) and set(units) != {"-"}
    if not (is_one_odd_value or are_nulls) and (len(units) == row.filled or len(set(units)) > 1):
        raise LoadError(
            f"{source.at(row.line)}: it has words such as {shown(units[0])} above numbers, as a "
            f"row of units has; pass --data-line {row.end + 1} to skip it, "
            f"or --data-line {row.line} to load it"
        )
