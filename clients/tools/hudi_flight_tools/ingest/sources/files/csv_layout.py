"""Finds a CSV file's delimiter, header and first row of data, from a sample of its start.

Spreadsheets put titles, comments and units around the header. Those that are clear are skipped,
with a note. Where the file can be read in two ways, the load is refused, and a flag is named.
"""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hudi_flight_tools.ingest.decoding.text_values import UNTYPED_WORDS
from hudi_flight_tools.ingest.errors import LoadError, quote_value
from hudi_flight_tools.ingest.options import FileOptions
from hudi_flight_tools.ingest.sources.files.column_names import fold_name
from hudi_flight_tools.ingest.sources.files.csv_syntax import CsvDialect
from hudi_flight_tools.ingest.sources.files.input_files import InputFile

SAMPLE_BYTES = 128_000
"""This stays under the longest field that the csv module takes."""
LOOKS_NUMERIC = re.compile(r"[-+(\u2212]?[.,]?\d[\d\s.,:/'TZ+-]*([eE][-+]?\d+)?\)?")
"""Matches what looks like a number, a date or a time."""

_DELIMITERS = ",;\t|"
_SEP_LINE = re.compile(r'"?sep=([ -~\t])"?[,;\t]*[\r\n]*', re.IGNORECASE)
"""Excel's way to name the delimiter, in a line above the header."""
_YEAR = re.compile(r"(19|20)\d\d")
_SAMPLE_ROWS = 200
_MAX_TITLE_ROWS = 30


@dataclass(frozen=True)
class CsvLayout:
    """How a file's fields are delimited, what its columns are called, and where its rows start."""

    dialect: CsvDialect
    labels: Sequence[str]
    data_line: int


def detect_layout(
    start: bytes, file: InputFile, options: FileOptions, known: Collection[str]
) -> CsvLayout:
    """Detect what the options leave open. `known` are the columns that a header likely names."""
    lines = [line.decode(errors="ignore") for line in start[:SAMPLE_BYTES].splitlines(True)]
    sep_line = _SEP_LINE.fullmatch(lines[0]) if lines else None
    given_line = options.header_line or (options.names and options.data_line) or 1
    first_line = max(given_line, 2 if sep_line else 1)
    sample = _Sample(lines, first_line, len(start) > SAMPLE_BYTES, file, options, known)

    delimiter = options.delimiter or (sep_line[1] if sep_line else sample.detect_delimiter())
    file.detected["delimiter"] = delimiter
    dialect = CsvDialect(delimiter, options.quote, options.escape, options.trim_spaces)
    rows = sample.split_rows(delimiter)
    if options.names and not options.header_line:
        return CsvLayout(dialect, options.names, first_line)
    if not rows:
        problem = "its header is too long" if sample.is_cut else "it is empty, or has no header"
        raise LoadError(f"{file.name}: {problem}")

    header, *body = rows if options.header_line else sample.skip_titles(rows)
    file.detected["header_line"] = header.line
    if not options.data_line:
        _check_no_row_of_units(body, file)
    labels = list(options.names or header.cells)
    if body and all(len(row.cells) == len(labels) + 1 and not row.cells[-1] for row in body):
        labels.append("")  # each row ends with a delimiter, but the header does not
    elif body and not labels[-1] and all(len(row.cells) == len(labels) - 1 for row in body):
        labels.pop()
    return CsvLayout(dialect, labels, max(options.data_line or 0, header.last_line + 1))


class _SampleRow(NamedTuple):
    """A row from the start of a file. It spans several lines if a quoted cell does."""

    line: int
    last_line: int
    cells: list[str]

    @property
    def num_filled(self) -> int:
        return sum(map(bool, self.cells))

    @property
    def is_comment(self) -> bool:
        return bool(self.cells) and self.cells[0].startswith(("#", "//"))


@dataclass(frozen=True)
class _Sample:
    """The first lines of a file. `is_cut` tells whether the file goes on."""

    lines: list[str]
    first_line: int
    is_cut: bool
    file: InputFile
    options: FileOptions
    known: Collection[str]

    def split_rows(self, delimiter: str) -> list[_SampleRow]:
        """Split the lines with a delimiter, and leave out the empty rows."""
        reader = csv.reader(
            self.lines[self.first_line - 1 :],
            delimiter=delimiter,
            quotechar=self.options.quote or None,
            quoting=csv.QUOTE_MINIMAL if self.options.quote else csv.QUOTE_NONE,
            escapechar=self.options.escape or None,
            skipinitialspace=delimiter != " ",
        )
        rows: list[_SampleRow] = []
        line = self.first_line
        for cells in reader:
            last_line = self.first_line + reader.line_num - 1
            if len(rows) == _SAMPLE_ROWS or (self.is_cut and last_line == len(self.lines)):
                break
            if (row := _SampleRow(line, last_line, [cell.strip() for cell in cells])).num_filled:
                rows.append(row)
            line = last_line + 1
        return rows

    def detect_delimiter(self) -> str:
        scores = {each: self._score_split(self.split_rows(each)) for each in _DELIMITERS}
        best = [each for each in _DELIMITERS if scores[each] == max(scores.values())]
        if "\t" in best and re.search(r"\.(tsv|tab)\b", self.file.name, re.IGNORECASE):
            return "\t"
        if len(best) > 1 and scores[best[0]][1]:
            choices = " or by ".join(map(quote_value, best))
            place = self.file.at_line(self.first_line)
            raise LoadError(f"{place}: the fields may be parted by {choices}; pass --delimiter")
        return best[0]

    def skip_titles(self, rows: list[_SampleRow]) -> list[_SampleRow]:
        """Return the rows from the header on."""
        num_titles = self._count_titles(rows)
        header, *body = rows[num_titles:]
        is_known = self._names_known_columns(header)
        if not is_known:
            self._check_header(header, body)
        if num_titles:
            above = rows[num_titles - 1]
            is_set_apart = above.is_comment or above.last_line + 1 < header.line
            if not (is_set_apart or is_known or _is_words_above_numbers(header, body)):
                advice = ", or --delimiter if it is not the right one"
                raise self._two_headers_error(above, header, advice)
            skipped = quote_value(self.lines[rows[0].line - 1].strip())
            text = f"{skipped} is skipped, since the header is on line {header.line}"
            self.file.add_note("titles", rows[0].line, text)
        return rows[num_titles:]

    def _score_split(self, rows: list[_SampleRow]) -> tuple[bool, int, int]:
        """Rank a delimiter: by naming known columns, then rows of equal width, then rows split."""
        rows = [row for row in rows if not row.is_comment] or rows
        split = [row for row in rows if len(row.cells) > 1]
        if not split:
            return False, 0, 0
        num_equal = max(Counter(len(row.cells) for row in split).values())
        if split[0] != rows[0] and num_equal <= max(1, (len(rows) - rows.index(split[0])) / 2):
            return False, 0, 0  # a single column, with the character in some of its values
        return any(map(self._names_known_columns, split[:_MAX_TITLE_ROWS])), num_equal, len(split)

    def _names_known_columns(self, row: _SampleRow) -> bool:
        names = set(map(fold_name, self.known))
        num_known = sum(fold_name(cell) in names for cell in row.cells) if names else 0
        return num_known * 2 > row.num_filled

    def _count_titles(self, rows: list[_SampleRow]) -> int:
        """Count the leading rows that are comments, or have too few cells to be the header."""
        most_filled = max(row.num_filled for row in [r for r in rows if not r.is_comment] or rows)
        width = len(rows[len(rows) // 2].cells)
        count = 0
        for number, row in enumerate(rows[:_MAX_TITLE_ROWS]):
            is_sparse = row.num_filled < most_filled
            if self._names_known_columns(row) and (row.num_filled > 1 or not is_sparse):
                return number
            is_comment = row.is_comment and len(row.cells) != width
            if not (is_sparse or is_comment) or number + 1 == len(rows):
                break
            is_title = row.num_filled == 1 and (bool(row.cells[0]) or len(row.cells) > 2)
            if count == number and (is_comment or is_title):
                count += 1
            elif rows[number + 1].line > row.last_line + 1 and _are_key_value_rows(
                rows, number + 1
            ):
                count = number + 1
        return count

    def _check_header(self, header: _SampleRow, body: list[_SampleRow]) -> None:
        """Refuse a header that may be binary data, a title or the first row of values."""
        place = self.file.at_line(header.line)
        if any("\0" in cell for cell in header.cells):
            raise LoadError(f"{place}: it is not text; pass --format or --encoding if you know it")
        has_gaps = (
            not all(header.cells[1:]) and bool(body) and body[0].num_filled > header.num_filled
        )
        if has_gaps and _is_words_above_numbers(body[0], body[1:]):
            raise self._two_headers_error(header, body[0])
        for column, cell in enumerate(header.cells):
            below = _filled_cells(body, column) or [""]
            is_year_label = _YEAR.fullmatch(cell) and not all(map(_YEAR.fullmatch, below))
            if LOOKS_NUMERIC.fullmatch(cell) and not is_year_label:
                raise LoadError(
                    f"{place}: {quote_value(cell)} looks like a value, not a column's name; pass "
                    "--names A,B,... if the file has no header, or else --header-line with its line"
                )

    def _two_headers_error(
        self, upper: _SampleRow, lower: _SampleRow, advice: str = ""
    ) -> LoadError:
        return LoadError(
            f"{self.file.at_line(upper.line)}: the header may be this line or line {lower.line}; "
            f"pass --header-line {upper.line} or --header-line {lower.line}{advice}"
        )


def _are_key_value_rows(rows: list[_SampleRow], count: int) -> bool:
    """Tell whether the first rows are such as `Account:,1234`, above a wider table."""
    table = rows[count : count + 2]
    is_wider = len(table) == 2 and all(row.num_filled > 2 for row in table)
    return is_wider and not any(any(row.cells[2:]) for row in rows[:count])


def _check_no_row_of_units(body: list[_SampleRow], file: InputFile) -> None:
    """Refuse a first row such as `,kg,EUR`, which would make text of the numbers below it."""
    if len(body) < 3 or not _is_words_above_numbers(body[0], body[1:]):
        return
    row, numeric = body[0], _find_numeric_columns(body[1:], len(body[0].cells))
    units = [row.cells[column] for column in numeric if row.cells[column]]
    is_one_odd_value = len(units) == 1 and (len(row.cells) == 1 or row.num_filled > 1)
    are_nulls = all(unit.lower() in UNTYPED_WORDS for unit in units) and set(units) != {"-"}
    look_like_units = len(units) == row.num_filled or len(set(units)) > 1
    if look_like_units and not (is_one_odd_value or are_nulls):
        raise LoadError(
            f"{file.at_line(row.line)}: it has words such as {quote_value(units[0])} above "
            f"numbers, as a row of units has; pass --data-line {row.last_line + 1} to skip it, "
            f"or --data-line {row.line} to load it"
        )


def _is_words_above_numbers(row: _SampleRow, body: list[_SampleRow]) -> bool:
    """Tell whether a row has only words, and some of them stand above columns of numbers."""
    above = [row.cells[column] for column in _find_numeric_columns(body, len(row.cells))]
    return any(above) and not any(map(LOOKS_NUMERIC.fullmatch, row.cells))


def _find_numeric_columns(body: list[_SampleRow], width: int) -> list[int]:
    columns = {column: _filled_cells(body, column) for column in range(width)}
    return [n for n, cells in columns.items() if cells and all(map(LOOKS_NUMERIC.fullmatch, cells))]


def _filled_cells(body: list[_SampleRow], column: int) -> list[str]:
    return [row.cells[column] for row in body if column < len(row.cells) and row.cells[column]]
