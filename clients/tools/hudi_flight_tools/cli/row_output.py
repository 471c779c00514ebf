"""Printing rows."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

import pyarrow as pa
from rich.cells import cell_len

from hudi_flight import Increment
from hudi_flight_server.core.export.text import (
    CsvWriter,
    Values,
    concat_text,
    is_number,
    json_lines,
    to_json,
    to_text,
)
from hudi_flight_tools.cli.terminal import (
    discard_stdout,
    escape_unprintable,
    pluralize,
    print_escape_note,
    print_note,
)

_PAGE_ROWS = 4096
_WIDEST_PADDING = 80
"""One long value must not pad every other line."""

Batches = Iterable[pa.RecordBatch]


def print_rows(
    schema: pa.Schema, batches: Batches, format: str, escape_formulas: bool = True
) -> None:
    if format == "table":
        print(f"({pluralize(print_grid(schema, batches), 'row')})", flush=True)
    elif format == "csv":
        _print_csv(schema, batches, CsvWriter(escape_formulas))
    else:
        _print_json(schema, batches)


def print_grid(schema: pa.Schema, batches: Batches, null: str = "NULL") -> int:
    """Returns the number of rows. Columns are as wide as the rows so far need."""
    names = list(map(escape_unprintable, schema.names))
    to_right = list(map(is_number, schema.types))
    widths, count = list(map(cell_len, names)), 0

    def line(cells: Sequence[str]) -> str:
        gaps = (" " * (width - cell_len(cell)) for cell, width in zip(cells, widths, strict=True))
        parts = zip(cells, gaps, to_right, strict=True)
        return " | ".join(
            gap + cell if right else cell + gap for cell, gap, right in parts
        ).rstrip()

    def heading() -> str:
        return line(names) + "\n" + "-+-".join("-" * width for width in widths)

    for page in pages(_with_full_first_page(batches)):
        columns = [_harmless_texts(column, null) for column in page.columns]
        needed = (min(_WIDEST_PADDING, max(map(cell_len, cells))) for cells in columns)
        widths = list(map(max, widths, needed))
        if not count:
            print(heading())
        print("\n".join(map(line, zip(*columns, strict=True))), flush=True)
        count += page.num_rows
    if not count:
        print(heading())
    return count


def pages(batches: Batches) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        for first in range(0, batch.num_rows, _PAGE_ROWS):
            yield batch.slice(first, _PAGE_ROWS)


def _print_csv(schema: pa.Schema, batches: Batches, csv: CsvWriter) -> None:
    """Control characters are exact in a file or a pipe, and escaped on a terminal."""
    is_terminal = sys.stdout.isatty()

    def shown(column: Values) -> Values:
        is_safe = not is_terminal or is_number(column.type)
        return column if is_safe else pa.array(_harmless_texts(column, None), pa.string())

    _write(csv.header([escape_unprintable(name) if is_terminal else name for name in schema.names]))
    for page in pages(batches):
        _write(csv.lines(list(map(shown, page.columns))))
    print_escape_note(csv.num_escaped)


def _print_json(schema: pa.Schema, batches: Batches) -> None:
    names: list[str] = []
    for name in schema.names:
        while name in names:  # or one column would hide the other
            name += "_"
        names.append(name)
    for page in pages(batches):
        _write(json_lines(page.rename_columns(names)))


def _write(data: pa.Buffer) -> None:
    sys.stdout.buffer.write(memoryview(data))
    sys.stdout.flush()


def _with_full_first_page(batches: Batches) -> Iterator[pa.RecordBatch]:
    """The heading is printed once, so its widths should suit more than one small batch."""
    batches, first, count = iter(batches), [], 0
    for batch in batches:
        first.append(batch)
        if (count := count + batch.num_rows) >= _PAGE_ROWS:
            break
    if first:
        yield from pa.Table.from_batches(first).combine_chunks().to_batches()
    yield from batches


def _harmless_texts(column: Values, null: str | None) -> list[Values]:
    return [
        null if text is None else escape_unprintable(text) for text in to_text(column).to_pylist()
    ]


_CHANGE = "_change"


def print_feed(feed: Iterable[Increment], checkpoint: str | None, *, as_json: bool) -> None:
    """A feed has no end, so Ctrl-C and a closed pipe are its ordinary ones."""
    try:
        with suppress(KeyboardInterrupt):
            if checkpoint:
                print_note(f"checkpoint {checkpoint}")
            for increment in feed:
                rows = increment.rows
                if as_json:
                    print_rows(rows.schema, rows.to_batches(), "json")
                else:
                    _print_lines(rows)
                print_note(f"checkpoint {increment.checkpoint}")
    except BrokenPipeError:
        discard_stdout()


def _print_lines(rows: pa.Table) -> None:
    names = [name for name in rows.column_names if name != _CHANGE]
    for page in pages(rows.to_batches()):
        pairs = (
            concat_text(f" {escape_unprintable(name)}=", to_json(page[name])) for name in names
        )
        print("\n".join(concat_text(page[_CHANGE], *pairs).to_pylist()), flush=True)
