"""The commands that print rows: `read`, `sql` and `tail`."""

import os
import sys
from contextlib import closing
from typing import Annotated, Literal

import typer

from hudi_flight_tools.cli.options import (
    ConnectionOptions,
    EscapeFormulas,
    Filter,
    Selection,
    TableName,
    choose_default_query,
    client_command,
    split_names,
    with_selection,
)
from hudi_flight_tools.cli.terminal import print_note

_SCREEN_ROWS = 100

_Format = Annotated[
    Literal["table", "csv", "json"] | None, typer.Option(help="Default: table. json is JSON Lines.")
]
_AsJsonLines = Annotated[bool, typer.Option("--json", help="Print JSON Lines.")]


@client_command
@with_selection
def read(
    connection_options: ConnectionOptions,
    table_name: TableName,
    selection: Selection,
    format: _Format = None,
    escape_formulas: EscapeFormulas = True,
    as_json: _AsJsonLines = False,
) -> None:
    """Print rows: now, at some time, or those that changed.

    On a terminal, a grid stops after 100 rows unless there is a --limit.
    """
    from hudi_flight_tools.cli.row_output import print_rows

    output_format = _choose_format(format, as_json)
    selection = {"query": choose_default_query(selection)} | selection
    with connection_options.open_table(table_name) as table:
        if output_format == "table" and "limit" not in selection and sys.stdout.isatty():
            scan = table.scan(**selection, limit=_SCREEN_ROWS + 1)
            rows = scan.to_arrow()
            print_rows(rows.schema, rows.slice(0, _SCREEN_ROWS).to_batches(), output_format)
            if rows.num_rows > _SCREEN_ROWS:
                print_note("There are more rows: give a --limit, a --format or a pipe.")
                return
        else:
            scan = table.scan(**selection)
            with closing(scan.to_batches()) as batches:
                print_rows(scan.schema, batches, output_format, escape_formulas)
        if selection["query"] in ("incremental", "changes") and "limit" not in selection:
            print_note(f"checkpoint {scan.checkpoint}")


@client_command
def sql(
    connection_options: ConnectionOptions,
    statement: Annotated[
        str | None, typer.Argument(help="Default: those on standard input, or a prompt.")
    ] = None,
    file: Annotated[
        typer.FileBinaryRead | None,
        typer.Option("--file", "-f", help="Run the statements in this file; - is standard input."),
    ] = None,
    format: _Format = None,
    escape_formulas: EscapeFormulas = True,
    as_json: _AsJsonLines = False,
    request_id: Annotated[
        str | None,
        typer.Option(
            metavar="ID", help="A repeat with the same id skips the writes that are done."
        ),
    ] = None,
) -> None:
    """Run SQL. A script stops at its first error."""
    from hudi_flight_tools.cli.sql_session import run_sql_session

    output_format = _choose_format(format, as_json)
    script = _read_script(statement, file)
    run_sql_session(connection_options, script, output_format, escape_formulas, request_id)


@client_command
def tail(
    connection_options: ConnectionOptions,
    table_name: TableName,
    start: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="A time or checkpoint; 0 for all rows. Default: now."),
    ] = None,
    columns: Annotated[
        str | None, typer.Option(metavar="NAMES", help="With commas. Default: all.")
    ] = None,
    filter: Filter = None,
    as_json: _AsJsonLines = False,
) -> None:
    """Print inserts, updates and deletes as they are committed."""
    from hudi_flight_tools.cli.row_output import print_changes

    with connection_options.open_table(table_name) as table:
        checkpoint = table.describe().checkpoint if start is None else start
        increments = table.follow(
            checkpoint, resume=start is None, columns=split_names(columns) or None, filter=filter
        )
        with closing(increments):
            print_changes(increments, checkpoint if start is None else None, as_json=as_json)


def _choose_format(format: str | None, as_json: bool) -> str:
    if as_json and format not in (None, "json"):
        raise typer.BadParameter(f"give --json or --format {format}, not both")
    return "json" if as_json else format or "table"


def _read_script(statement: str | None, file: typer.FileBinaryRead | None) -> str | None:
    """Return the SQL to run, or None if it should come from an interactive prompt."""
    if statement is not None and file is not None:
        raise typer.BadParameter("give a statement or a file, not both", param_hint="--file")
    if statement is None and file is None and sys.stdin.isatty():
        return None
    raw = (file or sys.stdin.buffer).read() if statement is None else os.fsencode(statement)
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise typer.BadParameter("the SQL is not UTF-8 text") from None
