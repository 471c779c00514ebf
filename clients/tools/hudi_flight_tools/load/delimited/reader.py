"""A delimited file's rows, less those that are no data."""

import re
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.arrow.arrays import to_mask
from hudi_flight_tools.load.chunks import Cells, Chunk, Chunks
from hudi_flight_tools.load.delimited.exported import Origin, quoted_columns
from hudi_flight_tools.load.delimited.fields import LineOf, Splitter
from hudi_flight_tools.load.delimited.layout import FIGURE, SAMPLE_BYTES, find_layout
from hudi_flight_tools.load.delimited.syntax import Block, Dialect
from hudi_flight_tools.load.errors import LoadError
from hudi_flight_tools.load.names import match
from hudi_flight_tools.load.settings import Reading
from hudi_flight_tools.load.sources import Source
from hudi_flight_tools.load.text import text_blocks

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


def read_delimited(source: Source, reading: Reading, known: Collection[str]) -> Chunks:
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


def _only_data(rows: pa.Table, line_of: LineOf, labels: Sequence[str], source: Source) -> _Rows:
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
