"""`hudi-flight load`: its progress, and what it says at the end."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from typing import Any

import pyarrow as pa
import typer

from hudi_flight import NotFoundError
from hudi_flight_engine.errors import HudiError
from hudi_flight_engine.schema.column_types import parse_type, type_name
from hudi_flight_tools.cli.options import ConnectionOptions
from hudi_flight_tools.cli.terminal import escape_unprintable, json_line
from hudi_flight_tools.ingest.options import FileOptions, LoadOptions
from hudi_flight_tools.ingest.sources.files.input_files import InputFile, open_input_files
from hudi_flight_tools.ingest.sources.files.load import LoadResult, load_files

_MOST_NOTES = 30
_SAMPLE_WIDTH = 60


def parse_types(texts: Mapping[str, str]) -> dict[str, pa.DataType]:
    try:
        return {name: parse_type(text) for name, text in texts.items()}
    except HudiError as error:
        raise typer.BadParameter(str(error), param_hint="--column-type") from None


def load_and_report(
    place: ConnectionOptions,
    files: Sequence[str],
    target: LoadOptions,
    reading: FileOptions,
    *,
    dry_run: bool,
    as_json: bool,
) -> None:
    with ExitStack() as stack:
        sources = stack.enter_context(open_input_files(files))
        try:
            db = stack.enter_context(place.connect(creates=target.create and not dry_run))
        except NotFoundError:
            if not (target.create and dry_run):
                raise
            db = None  # a dry run must not make the warehouse's folder
        advance = stack.enter_context(_progress(sources))
        outcome = load_files(db, sources, target, reading, dry_run=dry_run, advance=advance)
    if as_json:
        print(json_line(_summary(outcome, target, sources)))
        return
    notes = [*outcome.notes, *outcome.warnings]
    if len(notes) > _MOST_NOTES:
        notes[_MOST_NOTES:] = [f"and {len(notes) - _MOST_NOTES} more, which --json lists"]
    for note in notes:
        print("Note:", escape_unprintable(note), file=sys.stderr)
    for line in _lines(outcome, target, sources):
        print(escape_unprintable(line))


@contextmanager
def _progress(sources: Sequence[InputFile]) -> Iterator[Callable[[int], None]]:
    if not sys.stderr.isatty():
        yield lambda rows: None
        return
    from rich.console import Console
    from rich.progress import Progress

    total = sum(source.size for source in sources)
    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("Reading", total=total)

        def advance(rows: int) -> None:
            done = sum(source.position for source in sources)
            bar.update(task, completed=done, description=f"Read {rows:,} rows")

        yield advance


def _summary(
    outcome: LoadResult, target: LoadOptions, sources: Sequence[InputFile]
) -> dict[str, Any]:
    schema = outcome.preview.schema
    return {
        "table": target.table,
        "operation": outcome.operation,
        "dry_run": outcome.result is None,
        "created": outcome.is_new and outcome.result is not None,
        "num_rows": outcome.num_rows,
        **(asdict(outcome.result) if outcome.result else {}),
        "warnings": outcome.warnings,
        "columns": [{"name": field.name, "type": type_name(field.type)} for field in schema],
        "files": [{"file": source.name, **source.found} for source in sources],
        "notes": outcome.notes,
    }


def _lines(outcome: LoadResult, target: LoadOptions, sources: Sequence[InputFile]) -> Iterator[str]:
    result = outcome.result
    if result is None:
        for source in sources:
            facts = (f"{topic.replace('_', ' ')} {fact!r}" for topic, fact in source.found.items())
            yield f"{source.name}: {', '.join(facts)}"
    if result is None or outcome.is_new:
        yield from _columns(outcome.preview)
    rows = "1 row" if outcome.num_rows == 1 else f"{outcome.num_rows:,} rows"
    table = f"the new table {target.table}" if outcome.is_new else target.table
    if result is None:
        yield f"Would load {rows} into {table} ({outcome.operation}). Nothing was written."
        return
    counts = f"{result.num_inserts:,} inserted, {result.num_updates:,} updated"
    deletes = f", {result.num_deletes:,} deleted" if result.num_deletes else ""
    yield f"Loaded {rows} into {table}: {counts}{deletes}."


def _columns(rows: pa.RecordBatch) -> Iterator[str]:
    types = [type_name(kind) for kind in rows.schema.types]
    name_width, type_width = max(map(len, rows.schema.names)), max(map(len, types))
    for name, kind, values in zip(rows.schema.names, types, rows.columns, strict=True):
        if pa.types.is_temporal(values.type):  # Python lacks some times
            values = values.cast(pa.string())
        sample = " | ".join("null" if one is None else str(one) for one in values.to_pylist())
        yield f"  {name:{name_width}}  {kind:{type_width}}  {sample[:_SAMPLE_WIDTH]}".rstrip()
