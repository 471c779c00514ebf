"""Reads a CSV file."""

import csv
import io
import re
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import chain, islice
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.spi import Array, to_mask
from hudi_flight_server.core.export.text import CsvWriter, looks_escaped, unescape_formulas
from hudi_flight_tools.ingest.decoding.text_values import is_number, respelled
from hudi_flight_tools.ingest.errors import LoadError, first_true, shown
from hudi_flight_tools.ingest.options import FileOptions
from hudi_flight_tools.ingest.sources.files.csv_layout import FIGURE, SAMPLE_BYTES, find_layout
from hudi_flight_tools.ingest.sources.files.csv_syntax import Block, Dialect, LineOf, Splitter
from hudi_flight_tools.ingest.sources.files.input_files import (
    Cells,
    Chunk,
    Chunks,
    InputFile,
    text_blocks,
)
from hudi_flight_tools.ingest.sources.files.names import match

# TODO fold into a docstring (load.delimited.exported):
# Recognises the CSV that this product writes, which is read back with no guessing.
#
# Its header shows that formulas are escaped; see `CsvWriter`. Other files keep their apostrophes.


_DIALECT = Dialect(",", '"', "", trims=False)
_EXPORTED_FIELD = rb'(?>(?:"[^"]*")+|-?\d[-+.\deE]*|true|false|NaN|-?Infinity|)'
_ROW = re.compile(rb"%b(?:,%b)*\r?\n" % (_EXPORTED_FIELD, _EXPORTED_FIELD))
_FILE_NAME = re.compile(r"[\da-f]{8}-[\da-f]{4}-7[\da-f]{3}-[\da-f]{4}-[\da-f]{12}\.csv(\.\w+)?$")


@dataclass(frozen=True)
class Origin:
    """What a file's start says about who wrote it."""

    header: bytes = b""
    is_export: bool = False
    may_be_export: bool = False
    """It has too few plain headings to tell, or rows that an export would spell otherwise."""

    @classmethod
    def of(cls, start: bytes, source: InputFile, reading: FileOptions) -> Self:
        header, *rows = _DIALECT.records(start[:SAMPLE_BYTES]) or [b""]
        text = io.StringIO(header.decode(), newline="")
        labels = unescape_formulas(pa.array(next(csv.reader(text), []), pa.string())).to_pylist()
        if not labels or bytes(CsvWriter().header(labels)).rstrip() != header.rstrip():
            return cls()
        is_named = _FILE_NAME.search(source.name) is not None
        is_marked = sum(map(str.isidentifier, labels)) > 1 or is_named
        is_alike = all(row == header or _ROW.fullmatch(row) for row in rows)
        is_export = is_alike and (is_marked or bool(reading.unescape_formulas))
        return cls(header, is_export, is_marked or is_alike)

    def settings(self, reading: FileOptions) -> FileOptions:
        """An export has no titles, units or totals, whatever its rows look like."""
        if not self.is_export or reading.names or reading.header_line:
            return reading
        return replace(
            reading,
            delimiter=reading.delimiter or ",",
            header_line=1,
            data_line=reading.data_line or 2,
            skip_footer=reading.skip_footer or 0,
        )

    def less_headers(self, block: Block) -> Block:
        """Of exports that were joined. A row with the same text is quoted otherwise, and stays."""
        if not (self.is_export and self.header in block.data):
            return block
        records = _DIALECT.records(block.data)
        return block._replace(data=b"".join(b"\n" if r == self.header else r for r in records))

    def unescaped(self, chunk: Chunk, reading: FileOptions) -> Chunk:
        wish = reading.unescape_formulas
        is_alone = len(chunk.columns) == 1 and self.may_be_export
        if wish or (wish is None and self.is_export):
            columns = [
                replace(
                    cells,
                    label=unescape_formulas(pa.array([cells.label]))[0].as_py(),
                    values=unescape_formulas(cells.values, is_alone=is_alone),
                )
                for cells in chunk.columns
            ]
            return replace(chunk, columns=columns)
        for cells in chunk.columns if wish is None else ():
            self._question(chunk, cells.values, is_alone)
        return chunk

    def _question(self, chunk: Chunk, text: Array, is_alone: bool) -> None:
        notes = chunk.source.notes
        if "apostrophe" in notes:
            return
        if (row := first_true(looks_escaped(text, is_alone=is_alone))) is None:
            return
        doubt = f"{chunk.place(row)}: {shown(text[row].as_py())} may have been escaped by an export"
        if self.may_be_export:
            raise LoadError(
                f"{doubt}; pass --unescape-formulas to drop the first apostrophe, "
                "or --no-unescape-formulas to keep it"
            )
        notes["apostrophe"] = f"{doubt}, and is kept as it is; see --unescape-formulas"


def quoted_columns(block: Block, splitter: Splitter) -> list[bool]:
    """Which columns have values in quotes. In an export, those are no numbers."""
    view = np.frombuffer(block.data, np.uint8)
    is_inside = np.logical_xor.accumulate(view == ord('"'))
    outline = Block(view[~is_inside].tobytes(), block.line, block.is_regular)
    rows, _ = replace(splitter, dialect=replace(splitter.dialect, quote="")).split(outline)
    return [bool(pc.any(pc.starts_with(column, '"')).as_py()) for column in rows.columns]


_TOTAL = re.compile(
    r"((grand|sub) ?)?(total[se]?|totaal|sum(me|a)?|gesamt(summe|ergebnis)?)( g[eé]n[eé]ral)?:?"
    r"|итого|合計|合计",
    re.IGNORECASE,
)
_MOST_THREADS = 4
_FOOTER_BYTES = 1 << 16

_Rows = tuple[pa.Table, LineOf]
_Part = tuple[pa.Table, LineOf, list[bool]]
"""The rows of a block, their lines, and which columns are known to be no numbers."""


def read_delimited(source: InputFile, reading: FileOptions, known: Collection[str]) -> Chunks:
    texts = text_blocks(source, reading)
    start = b""
    while len(start) <= SAMPLE_BYTES and (text := next(texts, None)):
        start += text
    origin = Origin.of(start, source, reading)
    reading = origin.settings(reading)
    layout = find_layout(start, source, reading, known)
    dialect, labels = layout.dialect, layout.labels
    above = islice(start[:SAMPLE_BYTES].splitlines(keepends=True), layout.data_line - 1)
    offset = sum(map(len, above))
    if offset == SAMPLE_BYTES < len(start):
        raise LoadError(f"{source.name}: the rows must start within its first {SAMPLE_BYTES} bytes")
    body = start[offset:]
    is_export = origin.is_export
    all_quoted = len(labels) == 1 if is_export else dialect.quotes_everything(body[:SAMPLE_BYTES])
    splitter = Splitter(source, reading, dialect, len(labels), all_quoted, is_export)
    if all_quoted and not is_export and re.search(rb'(?<!")""(?!")', body[:SAMPLE_BYTES]):
        source.notes["quotes"] = f'{source.name}: every field is in quotes, so "" is read as null'
    step = reading.block_bytes
    pieces = re.findall(rb"(?s).{1,%d}\n?" % step, body) if len(body) > step else [body]
    blocks = dialect.blocks(chain(pieces, texts), source, layout.data_line)

    has_new_column = not all(match(label, known) for label in labels)

    def split(block: Block) -> _Part:
        block = origin.less_headers(block)
        is_asked = is_export and has_new_column
        quoted = quoted_columns(block, splitter) if is_asked else [False] * len(labels)
        return *splitter.split(block), quoted

    def chunk(rows: pa.Table, line_of: LineOf, quoted: list[bool]) -> Chunk:
        columns = [
            Cells(label, _whole(rows[n]), is_quoted=quoted[n]) for n, label in enumerate(labels)
        ]
        as_written = Chunk(
            source,
            "csv",
            columns,
            len(rows),
            lambda row: source.at(line_of(row)),
            dialect.delimiter,
        )
        return origin.unescaped(as_written, reading)

    parts = _side_by_side(split, _less_footer(blocks, dialect, reading.skip_footer or 0))
    for (rows, line_of, quoted), is_last in parts:
        if not is_export:
            rows, line_of = _only_data(rows, line_of, labels, source)
        if is_last and reading.skip_footer is None and _ends_in_total(rows):
            yield chunk(rows[:-1], line_of, quoted)
            line = line_of(len(rows) - 1)
            yield replace(chunk(rows[-1:], [line].__getitem__, quoted), is_total=True)
        else:
            yield chunk(rows, line_of, quoted)


def _whole(column: Any) -> Any:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _less_footer(blocks: Iterator[Block], dialect: Dialect, count: int) -> Iterator[Block]:
    """There is always a last block, and it is long enough to hold all of a footer."""
    held: deque[Block] = deque()
    for block in blocks:
        held.append(block)
        while sum(len(each.data) for each in islice(held, 1, None)) >= _FOOTER_BYTES:
            yield held.popleft()
    data = b"".join(block.data for block in held)
    if count:
        records = dialect.records(data)
        filled = np.flatnonzero(~dialect.are_blank(pa.array(records, pa.string())))
        data = b"".join(records[: filled[-count]]) if count <= len(filled) else b""
    yield Block(data, held[0].line if held else 1, all(block.is_regular for block in held))


def _side_by_side(
    split: Callable[[Block], _Part], blocks: Iterator[Block]
) -> Iterator[tuple[_Part, bool]]:
    """In order, and with whether each is the last."""
    threads = min(pa.cpu_count(), _MOST_THREADS)
    with ThreadPoolExecutor(threads, "load") as pool:
        coming: deque[Future[_Part]] = deque()
        for block in blocks:
            coming.append(pool.submit(split, block))
            if len(coming) > threads:
                yield coming.popleft().result(), False
        while coming:
            yield coming.popleft().result(), not coming


def _only_data(rows: pa.Table, line_of: LineOf, labels: Sequence[str], source: InputFile) -> _Rows:
    """Drops empty rows, and the header where it comes again, as in files that were joined."""
    is_empty = np.full(len(rows), all(column.null_count for column in rows.columns))
    is_header = np.full(len(rows), len(labels) > 1)
    for number, (label, column) in enumerate(zip(labels, rows.columns, strict=True)):
        if is_empty.any():
            is_empty &= to_mask(column.is_null())
        if is_header.any():
            spellings = [label, f"\ufeff{label}", f'\ufeff"{label}"'][: 1 if number else 3]
            trimmed: Any = pc.ascii_trim_whitespace(pc.fill_null(column, pa.scalar("")))
            is_header &= to_mask(pc.is_in(trimmed, pa.array(spellings)))
    if is_header.any() and "header" not in source.notes:
        source.note("header", line_of(int(is_header.argmax())), "a repeated header is skipped")
    if not (is_empty.any() or is_header.any()):
        return rows, line_of
    kept = np.flatnonzero(~(is_empty | is_header))
    return rows.take(kept), lambda row: line_of(kept[row])


def _ends_in_total(rows: pa.Table) -> bool:
    texts = (text or "" for column in rows[-1:].columns for text in column.to_pylist())
    cells = list(filter(None, map(str.strip, texts)))
    figures = [re.sub(r"[$€£¥%]", "", cell).strip() for cell in cells[1:]]
    return bool(figures and _TOTAL.fullmatch(cells[0]) and all(map(FIGURE.fullmatch, figures)))


class Sums:
    """Of one file's columns."""

    def __init__(self) -> None:
        self._sums: dict[str, float] = defaultdict(float)
        self._rows = 0

    def add(self, columns: Mapping[str, Array], rows: int) -> None:
        self._rows += rows
        for name, values in columns.items():
            if is_number(values.type):
                self._sums[name] += float(pc.sum(values, min_count=0).as_py())

    def judge(self, total: Chunk, columns: Mapping[str, Cells]) -> LoadError | None:
        """The row is left out either way."""
        label = next(filter(None, map(_trimmed, total.columns)))
        figures = {
            name: pa.array([text])
            for name, cells in columns.items()
            if (text := _trimmed(cells)) not in ("", label)
        }
        place = total.place(0)
        if self._rows > 1 and figures and all(map(self._adds_up, figures, figures.values())):
            total.source.notes["total"] = f"{place}: the row of totals is skipped"
            return None
        return LoadError(
            f"{place}: the last row, {shown(label)}, may be a row of totals; "
            "pass --skip-footer 1 to skip it, or --skip-footer 0 to load it"
        )

    def _adds_up(self, name: str, text: Array) -> bool:
        if name not in self._sums:
            return False
        found = self._sums[name]
        for mark in ".,":
            written = Decimal(respelled(text, mark, is_stated=True)[0].as_py() or "NaN")
            exponent = written.as_tuple().exponent
            if isinstance(exponent, int):
                last_digit = 10.0 ** min(exponent, 0)
                if abs(float(written) - found) <= last_digit / 2 + abs(found) * 1e-7:
                    return True
        return False


def _trimmed(cells: Cells) -> str:
    return str(cells.values[0].as_py() or "").strip()
