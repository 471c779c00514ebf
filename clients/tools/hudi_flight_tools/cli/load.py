"""`hudi-flight load`: its options."""

import codecs
import sys
from typing import Annotated, Any, Literal
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import typer

from hudi_flight_tools.cli.options import (
    AsJson,
    ConnectionOptions,
    TableName,
    Yes,
    client_command,
    parse_key_values,
    split_names,
)
from hudi_flight_tools.cli.terminal import confirm

_REPLACED = {
    "overwrite": "the partitions that the files have rows for",
    "overwrite_table": "every row",
}
_SIGNS = {"tab": "\t", "\\t": "\t", "space": " ", "none": ""}


def _flag(name: str, purpose: str) -> Any:
    return typer.Option(name, help=purpose)


def _option(metavar: str, purpose: str, **settings: Any) -> Any:
    return typer.Option(metavar=metavar, help=purpose, show_default=False, **settings)


def _sign(text: str | None) -> str | None:
    if text is None:
        return None
    sign = _SIGNS.get(text, text)
    if len(sign) > 1 or not sign.isascii() or sign.isalnum() or sign in ("\r", "\n"):
        raise typer.BadParameter("expected one ASCII sign, or tab or space")
    return sign


def _encoding(name: str | None) -> str | None:
    try:
        "a".encode(name or "ascii")  # refuses codecs that are not for text
        return name and codecs.lookup(name).name
    except LookupError:
        raise typer.BadParameter("expected a name such as utf-8, cp1252 or shift-jis") from None


def _zone(name: str | None) -> str | None:
    try:
        return name and ZoneInfo(name).key
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise typer.BadParameter("expected a name such as UTC or Europe/Berlin") from None


@client_command
def load(
    place: ConnectionOptions,
    table: TableName,
    files: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="FILES...", help="Files, folders or globs; - or none is standard input."
        ),
    ] = None,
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
    dry_run: Annotated[
        bool, _flag("--dry-run", "Check all the input and show how it is read; write nothing.")
    ] = False,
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
        str | None, _option("NAME", "Of text with no byte order mark.", callback=_encoding)
    ] = None,
    delimiter: Annotated[
        str | None, _option("SIGN", "Between fields. Default: , ; | or tab.", callback=_sign)
    ] = None,
    quote: Annotated[str, _option("SIGN", "Default: \". '' for none.", callback=_sign)] = '"',
    escape: Annotated[str, _option("SIGN", "Before a quote that is text.", callback=_sign)] = "",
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
        str | None, _option("ZONE", "Of times with no offset.", callback=_zone)
    ] = None,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Load Parquet, Arrow, CSV or JSON files into a table, as one commit."""
    if not files and sys.stdin.isatty():
        raise typer.BadParameter("name some files, or pipe one in", param_hint="FILES")
    if delimiter in ("", quote, escape):
        raise typer.BadParameter("it needs a sign of its own", param_hint="--delimiter")
    if header_line and data_line and data_line <= header_line:
        raise typer.BadParameter("it must come after --header-line", param_hint="--data-line")
    from hudi_flight_tools.cli.loading import load_and_report, parse_types
    from hudi_flight_tools.ingest.options import FileOptions, LoadOptions

    target = LoadOptions(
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
    reading = FileOptions(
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
        types=parse_types(parse_key_values(column_type, "--column-type")),
    )
    if (replaced := _REPLACED.get(operation or "")) and not dry_run:
        confirm(yes, lambda: f"In {table}, replace {replaced}?")
    load_and_report(place, files or ["-"], target, reading, dry_run=dry_run, as_json=as_json)
