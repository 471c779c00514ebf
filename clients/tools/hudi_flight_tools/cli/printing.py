"""Results, as JSON or as text that is safe to print."""

import dataclasses
import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any


def harmless(text: str) -> str:
    """Stored text must not drive the terminal, so what cannot be printed is escaped."""
    if text.isprintable():
        return text
    return "".join(one if one.isprintable() else ascii(one)[1:-1] for one in text)


def json_line(value: Any) -> str:
    return json.dumps(value, default=dataclasses.asdict).replace("\x7f", "\\u007f")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def note(text: str) -> None:
    """For people, so it stays out of a pipe."""
    print(harmless(text), file=sys.stderr, flush=True)


def note_escapes(count: int) -> None:
    if count:
        note(
            f"Note: an apostrophe keeps {counted(count, 'cell')} as text in a spreadsheet. "
            "load removes it, and --no-escape-formulas writes none."
        )


def say(result: Any, as_json: bool, *lines: str | None) -> None:
    """Prints the result as JSON, or else the lines. Its warnings show either way."""
    for line in [json_line(result)] if as_json else filter(None, lines):
        print(harmless(line), flush=True)
    for warning in getattr(result, "warnings", ()):
        note(f"Warning: {warning}")


def print_records(records: Sequence[Mapping[str, Any]]) -> None:
    """A grid, without the columns that are empty all the way down."""
    import pyarrow as pa

    from hudi_flight_tools.cli.output import print_grid

    rows = pa.Table.from_pylist(list(map(dict, records)))
    rows = rows.select([name for name in rows.column_names if rows[name].null_count < len(rows)])
    print_grid(rows.schema, rows.to_batches(), null="")


def print_pairs(pairs: Iterable[tuple[str, object]]) -> None:
    """Those with no value are left out."""
    shown = [(harmless(label), harmless(str(value))) for label, value in pairs if value]
    width = max((len(label) for label, _ in shown), default=0)
    for label, value in shown:
        print(f"{label:<{width}}  {value}")
