"""The `load` command: its flags, its progress bar and its report. `ingest` reads the files."""

import codecs
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any, Literal
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import typer

from hudi_flight_tools.cli.options import (
    AllowLossy,
    AsJson,
    ConnectionOptions,
    TableName,
    Yes,
    client_command,
    option_group,
    parse_key_values,
    split_names,
)
from hudi_flight_tools.cli.terminal import confirm, escape_unprintable, pluralize, to_json_line

if TYPE_CHECKING:
    import pyarrow as pa

    from hudi_flight_tools.ingest.options import FileOptions, LoadOptions
    from hudi_flight_tools.ingest.sources.files.input_files import InputFile
    from hudi_flight_tools.ingest.sources.files.load import LoadResult

_MAX_NOTES = 30
_SAMPLE_WIDTH = 60
_WHAT_IS_REPLACED = {
    "overwrite": "the partitions that the files have rows for",
    "overwrite_table": "every row",
}
_NAMED_CHARACTERS = {"tab": "\t", "\\t": "\t", "space": " ", "none": ""}


# The flags


def _flag(name: str, purpose: str) -> Any:
    return typer.Option(name, help=purpose)


def _option(metavar: str, purpose: str, **settings: Any) -> Any:
    return typer.Option(metavar=metavar, help=purpose, show_default=False, **settings)


def _parse_character(text: str | None) -> str | None:
    if text is None:
        return None
    character = _NAMED_CHARACTERS.get(text, text)
    if (
        len(character) > 1
        or not character.isascii()
        or character.isalnum()
        or character in ("\r", "\n")
    ):
        raise typer.BadParameter("expected one ASCII sign, or tab or space")
    return character


def _parse_encoding(name: str | None) -> str | None:
    try:
        "a".encode(name or "ascii")  # refuses codecs that are not for text
        return name and codecs.lookup(name).name
    except LookupError:
        raise typer.BadParameter("expected a name such as utf-8, cp1252 or shift-jis") from None


def _parse_timezone(name: str | None) -> str | None:
    try:
        return name and ZoneInfo(name).key
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise typer.BadParameter("expected a name such as UTC or Europe/Berlin") from None


def _parse_column_types(texts: Mapping[str, str]) -> "dict[str, pa.DataType]":
    from hudi_flight_engine.errors import HudiError
    from hudi_flight_engine.spi import parse_type

    try:
        return {name: parse_type(text) for name, text in texts.items()}
    except HudiError as error:
        raise typer.BadParameter(str(error), param_hint="--column-type") from None


def _parse_load_options(
    *,
    table: TableName,
    create: Annotated[bool, _flag("--create", "Make the table if it is missing.")] = False,
    key: Annotated[str, _option("COLUMNS", "Of a new table: its key, with commas.")] = "",
    partition_by: Annotated[str, _option("COLUMNS", "Of a new table: its partitions.")] = "",
    ordering: Annotated[str, _option("COLUMNS", "Of a new table: the larger value wins.")] = "",
    global_keys: Annotated[
        bool, _flag("--global-keys", "Of a new table: keys are unique across partitions.")
    ] = False,
    type: Annotated[Literal["mor", "cow"], typer.Option(help="Of a new table.")] = "mor",
    operation: Annotated[
        Literal["append", "upsert", "overwrite", "overwrite_table"] | None,
        typer.Option(help="Default: upsert if the table has a key, else append."),
    ] = None,
    schema_strategy: Annotated[
        Literal["enforce", "merge"] | None,
        typer.Option(help="merge adds and widens columns. Default: the table's."),
    ] = None,
    drop_unknown_columns: Annotated[
        bool, _flag("--drop-unknown-columns", "Leave out the columns that the table lacks.")
    ] = False,
    missing_columns: Annotated[
        Literal["keep", "null"],
        typer.Option(help="What an upsert does with stored values in columns that the files lack."),
    ] = "keep",
    message: Annotated[str | None, _option("TEXT", "For the table's history.")] = None,
) -> "LoadOptions":
    """Collect the flags that say which table to write to, and how."""
    from hudi_flight_tools.ingest.options import LoadOptions

    return LoadOptions(
        table=table,
        operation=operation,
        schema_strategy=schema_strategy,
        drop_unknown_columns=drop_unknown_columns,
        missing_columns=missing_columns,
        message=message,
        create=create,
        key=tuple(split_names(key)),
        partition_by=tuple(split_names(partition_by)),
        ordering=tuple(split_names(ordering)),
        global_keys=global_keys,
        type=type,
    )


def _parse_file_options(
    *,
    format: Annotated[
        Literal["csv", "json", "parquet", "arrow"] | None,
        typer.Option(help="Default: by each file's content."),
    ] = None,
    rename: Annotated[
        list[str] | None, _option("OLD=NEW", "Give a file's column another name. Repeatable.")
    ] = None,
    column_type: Annotated[
        list[str] | None, _option("COLUMN=TYPE", "Such as price=decimal(9,2). Repeatable.")
    ] = None,
    encoding: Annotated[
        str | None,
        _option("NAME", "Default: UTF-8, UTF-16, UTF-32 or cp1252.", callback=_parse_encoding),
    ] = None,
    delimiter: Annotated[
        str | None,
        _option("SIGN", "Between fields. Default: , ; | or tab.", callback=_parse_character),
    ] = None,
    quote: Annotated[
        str, _option("SIGN", "Default: \". '' for none.", callback=_parse_character)
    ] = '"',
    escape: Annotated[
        str, _option("SIGN", "Before a quote that is text.", callback=_parse_character)
    ] = "",
    header_line: Annotated[int | None, _option("N", "The line with the names.", min=1)] = None,
    data_line: Annotated[int | None, _option("N", "The line of the first row.", min=1)] = None,
    column_names: Annotated[
        str, typer.Option("--names", metavar="COLUMNS", help="For a file with no header.")
    ] = "",
    skip_footer: Annotated[
        int | None, _option("N", "Rows to skip at the end of each file.", min=0, max=100)
    ] = None,
    ragged: Annotated[bool, _flag("--ragged", "Fill short rows with nulls.")] = False,
    trim_spaces: Annotated[
        bool, _flag("--trim-spaces/--keep-spaces", "Trim the text of CSV that is not in quotes.")
    ] = False,
    unescape_formulas: Annotated[
        bool | None,
        typer.Option(help="Drop the ' before text like =1+1. Default: in this product's own CSV."),
    ] = None,
    null: Annotated[
        list[str] | None, _option("TEXT", "A null, in text columns too. Repeatable.")
    ] = None,
    decimal: Annotated[Literal[".", ","] | None, typer.Option(help="The decimal mark.")] = None,
    date_order: Annotated[
        Literal["dmy", "mdy", "ymd"] | None, typer.Option(help="Of dates like 01/02/2026.")
    ] = None,
    first_year: Annotated[
        int | None, _option("YEAR", "The earliest that two digits mean.", min=1000, max=9900)
    ] = None,
    timezone: Annotated[
        str | None, _option("ZONE", "Of times with no offset.", callback=_parse_timezone)
    ] = None,
    allow_lossy: AllowLossy = False,
) -> "FileOptions":
    """Collect the flags that say how to read the files."""
    if delimiter in ("", quote, escape):
        raise typer.BadParameter("it needs a sign of its own", param_hint="--delimiter")
    if header_line and data_line and data_line <= header_line:
        raise typer.BadParameter("it must come after --header-line", param_hint="--data-line")
    from hudi_flight_tools.ingest.options import FileOptions

    return FileOptions(
        format=format,
        encoding=encoding,
        delimiter=delimiter,
        quote=quote,
        escape="" if escape == quote else escape,
        header_line=header_line,
        data_line=data_line,
        names=tuple(split_names(column_names)),
        skip_footer=skip_footer,
        ragged=ragged,
        trim_spaces=trim_spaces,
        unescape_formulas=unescape_formulas,
        nulls=tuple(null or ()),
        decimal=decimal,
        date_order=date_order,
        first_year=first_year,
        timezone=timezone,
        renames=parse_key_values(rename, "--rename"),
        types=_parse_column_types(parse_key_values(column_type, "--column-type")),
        allow_lossy=allow_lossy,
    )


# The command


@client_command
@option_group("load_options", _parse_load_options)
@option_group("file_options", _parse_file_options)
def load(
    *,
    connection_options: ConnectionOptions,
    load_options: "LoadOptions",
    files: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="FILES...", help="Files, folders or globs; - or none is standard input."
        ),
    ] = None,
    dry_run: Annotated[
        bool, _flag("--dry-run", "Check all the input and show how it is read; write nothing.")
    ] = False,
    file_options: "FileOptions",
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Load Parquet, Arrow, CSV or JSON files into a table, as one commit."""
    from hudi_flight import NotFoundError
    from hudi_flight_tools.ingest.sources.files.input_files import open_input_files
    from hudi_flight_tools.ingest.sources.files.load import load_files

    if not files and sys.stdin.isatty():
        raise typer.BadParameter("name some files, or pipe one in", param_hint="FILES")
    if (replaced := _WHAT_IS_REPLACED.get(load_options.operation or "")) and not dry_run:
        confirm(yes, lambda: f"In {load_options.table}, replace {replaced}?")

    with ExitStack() as stack:
        inputs = stack.enter_context(open_input_files(files or ["-"]))
        try:
            creates = load_options.create and not dry_run
            db = stack.enter_context(connection_options.connect(creates=creates))
        except NotFoundError:
            if not (load_options.create and dry_run):
                raise
            db = None  # a dry run must not make the warehouse's folder
        advance = stack.enter_context(_show_progress(inputs))
        outcome = load_files(
            db, inputs, load_options, file_options, dry_run=dry_run, on_progress=advance
        )
    _print_report(outcome, load_options, inputs, as_json)


def _print_report(
    outcome: "LoadResult", load_options: "LoadOptions", inputs: "Sequence[InputFile]", as_json: bool
) -> None:
    if as_json:
        print(to_json_line(_summarize_as_json(outcome, load_options, inputs)))
        return
    notes = [*outcome.notes, *outcome.warnings]
    if len(notes) > _MAX_NOTES:
        notes[_MAX_NOTES:] = [f"and {len(notes) - _MAX_NOTES} more, which --json lists"]
    for note in notes:
        print("Note:", escape_unprintable(note), file=sys.stderr)
    for line in _summarize_as_text(outcome, load_options, inputs):
        print(escape_unprintable(line))


@contextmanager
def _show_progress(inputs: "Sequence[InputFile]") -> Iterator[Callable[[int], None]]:
    """Show a bar on a terminal, and give the function that updates it with a count of rows."""
    if not sys.stderr.isatty():
        yield lambda rows: None
        return
    from rich.console import Console
    from rich.progress import Progress

    total = sum(file.size for file in inputs)
    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("Reading", total=total)

        def advance(rows: int) -> None:
            done = sum(file.position for file in inputs)
            bar.update(task, completed=done, description=f"Read {rows:,} rows")

        yield advance


def _summarize_as_json(
    outcome: "LoadResult", load_options: "LoadOptions", inputs: "Sequence[InputFile]"
) -> dict[str, Any]:
    from hudi_flight_engine.spi import type_name

    schema = outcome.preview.schema
    return {
        "table": load_options.table,
        "operation": outcome.operation,
        "dry_run": outcome.result is None,
        "created": outcome.is_new and outcome.result is not None,
        "num_rows": outcome.num_rows,
        **(asdict(outcome.result) if outcome.result else {}),
        "warnings": outcome.warnings,
        "columns": [{"name": field.name, "type": type_name(field.type)} for field in schema],
        "files": [{"file": file.name, **file.detected} for file in inputs],
        "notes": outcome.notes,
    }


def _summarize_as_text(
    outcome: "LoadResult", load_options: "LoadOptions", inputs: "Sequence[InputFile]"
) -> Iterator[str]:
    result = outcome.result
    if result is None:
        for file in inputs:
            facts = (f"{topic.replace('_', ' ')} {fact!r}" for topic, fact in file.detected.items())
            yield f"{file.name}: {', '.join(facts)}"
    if result is None or outcome.is_new:
        yield from _describe_columns(outcome.preview)
    rows = pluralize(outcome.num_rows, "row")
    table = f"the new table {load_options.table}" if outcome.is_new else load_options.table
    if result is None:
        yield f"Would load {rows} into {table} ({outcome.operation}). Nothing was written."
        return
    counts = f"{result.num_inserts:,} inserted, {result.num_updates:,} updated"
    deletes = f", {result.num_deletes:,} deleted" if result.num_deletes else ""
    yield f"Loaded {rows} into {table}: {counts}{deletes}."


def _describe_columns(rows: "pa.RecordBatch") -> Iterator[str]:
    """Yield a line for each column, with its type and a few of its values."""
    import pyarrow as pa

    from hudi_flight_engine.spi import type_name

    types = [type_name(kind) for kind in rows.schema.types]
    name_width, type_width = max(map(len, rows.schema.names)), max(map(len, types))
    for name, kind, values in zip(rows.schema.names, types, rows.columns, strict=True):
        if pa.types.is_temporal(values.type):  # Python lacks some times
            values = values.cast(pa.string())
        sample = " | ".join("null" if one is None else str(one) for one in values.to_pylist())
        yield f"  {name:{name_width}}  {kind:{type_width}}  {sample[:_SAMPLE_WIDTH]}".rstrip()
