"""The commands that only read: those that print rows, and those that show a table's state.

`sql` is among them since it prints rows as `read` does, although its statements may write.
"""

import os
import sys
from contextlib import closing
from dataclasses import fields, replace
from itertools import zip_longest
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from hudi_flight_tools.cli.options import (
    AsJson,
    AsOf,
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
from hudi_flight_tools.cli.terminal import (
    ExitCode,
    exit_with_error,
    format_size,
    pluralize,
    print_note,
    print_pairs,
    print_result,
)

if TYPE_CHECKING:
    from hudi_flight import Description, TableSummary

_SCREEN_ROWS = 100
_MAX_RANGES_SHOWN = 20
_TABLE_TYPES = {"mor": "merge-on-read", "cow": "copy-on-write"}
_NOT_ADOPTED = "only on request, until it is adopted"
_KEY_SCOPES = {"table": "in the whole table", "partition": "within each partition"}

_Format = Annotated[
    Literal["table", "csv", "json"] | None, typer.Option(help="Default: table. json is JSON Lines.")
]
_AsJsonLines = Annotated[bool, typer.Option("--json", help="Print JSON Lines.")]


# Printing rows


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
    reload: Annotated[
        bool,
        typer.Option(
            "--reload", help='If the checkpoint has expired, print "reload" and then all rows.'
        ),
    ] = False,
    as_json: _AsJsonLines = False,
) -> None:
    """Print inserts, updates and deletes as they are committed."""
    from hudi_flight import HistoryExpiredError
    from hudi_flight_tools.cli.row_output import print_changes

    with connection_options.open_table(table_name) as table:
        checkpoint = table.describe().checkpoint if start is None else start
        increments = table.follow(
            checkpoint,
            resume=start is None,
            reload=reload,
            columns=split_names(columns) or None,
            filter=filter,
        )
        try:
            with closing(increments):
                print_changes(increments, checkpoint if start is None else None, as_json=as_json)
        except HistoryExpiredError as error:
            advice = "" if reload else "\nTo reload when a checkpoint expires, give --reload."
            exit_with_error(f"{error}{advice}", error.code)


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


# Showing a table's state


@client_command
def tables(
    connection_options: ConnectionOptions,
    sizes: Annotated[
        bool | None,
        typer.Option(
            "--sizes/--no-sizes",
            help="Show rows, sizes and usable times. Default: on a terminal, without --json.",
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List the tables, with their rows, sizes and usable times.

    A pipe and --json get only the names, unless you give --sizes.
    """
    if sizes is None:
        sizes = sys.stdout.isatty() and not as_json
    with connection_options.connect() as connection:
        summaries = connection.tables() if sizes else []
        names = [one.table for one in summaries] if sizes else connection.table_names()
    if as_json:
        print_result(summaries if sizes else names, as_json)
    elif summaries:
        _print_summaries(summaries)
    elif names:
        print_result(names, as_json, *names)
    else:
        print_note("There are no tables.")


@client_command
def describe(
    connection_options: ConnectionOptions,
    table_name: TableName,
    properties: Annotated[
        bool, typer.Option("--properties", help="Also list the hoodie.* properties.")
    ] = False,
    sizes: Annotated[
        bool, typer.Option(help="Count its rows, files and bytes, which opens every file.")
    ] = True,
    as_json: AsJson = False,
) -> None:
    """Show a table's settings, sizes, usable times and columns."""
    with connection_options.open_table(table_name) as table:
        description = table.describe(sizes=sizes)
    print_description(description, as_json)
    if properties and not as_json:
        print()
        print_pairs(sorted(description.properties.items()))


@client_command
def history(
    connection_options: ConnectionOptions,
    table_name: TableName,
    limit: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Only the newest instants.")
    ] = None,
    archived: Annotated[bool, typer.Option("--archived", help="Also archived ones.")] = False,
    pending: Annotated[bool, typer.Option("--pending", help="Also unfinished ones.")] = False,
    as_json: AsJson = False,
) -> None:
    """List a table's commits and services, oldest first."""
    from hudi_flight_tools.cli.row_output import print_records

    with connection_options.open_table(table_name) as table:
        instants = table.history(limit=limit, archived=archived, pending=pending)
    if as_json or not instants:
        print_result(instants, as_json, "The timeline is empty.")
        return
    print_records(
        [
            {
                "time": instant.requested_time,
                "action": instant.action,
                "state": instant.state if pending else None,
                "operation": instant.operation,
                "inserts": instant.num_inserts,
                "updates": instant.num_updates,
                "deletes": instant.num_deletes,
                "user": instant.user,
                "message": instant.message,
            }
            for instant in instants
        ]
    )


@client_command
def files(
    connection_options: ConnectionOptions,
    table_name: TableName,
    as_of: AsOf = None,
    filter: Filter = None,
    as_json: AsJson = False,
) -> None:
    """List the files that a read may need.

    Paths are relative to the table. Each base file is followed by its log files.
    """
    with connection_options.open_table(table_name) as table:
        slices = table.file_slices(as_of=as_of, filter=filter)
    print_result(
        slices, as_json, *(path for one in slices for path in (one.base_file, *one.log_files))
    )


@client_command
def iceberg(
    connection_options: ConnectionOptions, table_name: TableName, as_json: AsJson = False
) -> None:
    """Write an Iceberg metadata file for a table, and print its path.

    It is for engines that cannot use the REST catalog of serve --http-port. The file shows the
    latest commit and no later one, so run this again after a write.
    """
    with connection_options.open_table(table_name) as table:
        location = table.export_iceberg()
    print_result(location, as_json, location)


@client_command
def partitions(
    connection_options: ConnectionOptions,
    table_name: TableName,
    as_of: AsOf = None,
    filter: Filter = None,
    as_json: AsJson = False,
) -> None:
    """List a table's partitions."""
    with connection_options.open_table(table_name) as table:
        paths = table.partitions(as_of=as_of, filter=filter)
    print_result(paths, as_json, *paths)


@client_command
def verify(
    connection_options: ConnectionOptions, table_name: TableName, as_json: AsJson = False
) -> None:
    """Look for damage and duplicate keys.

    It reads the whole table. The exit code is 7 if anything is found.
    """
    with connection_options.open_table(table_name) as table:
        result = table.verify()
    totals = ", ".join(f"{count:,} {kind}" for kind, count in result.totals.items())
    checked = f"{pluralize(result.num_files, 'file')} and {pluralize(result.num_rows, 'row')}"
    findings = (
        ": ".join(part for part in (one.kind, one.path, one.key, one.message) if part)
        for one in result.findings
    )
    summary = f"Checked {checked}: {'all is well' if result.ok else totals}."
    print_result(result, as_json, *findings, summary)
    if not result.ok:
        sys.exit(ExitCode.DAMAGED.value)


def print_description(description: "Description", as_json: bool) -> None:
    """Print a table's settings and columns."""
    from hudi_flight_engine.spi import type_name
    from hudi_flight_tools.cli.row_output import print_records

    columns = [{"name": field.name, "type": type_name(field.type)} for field in description.schema]
    if as_json:
        values = {one.name: getattr(description, one.name) for one in fields(description)}
        print_result(values | {"schema": columns}, as_json=True)
        return
    writers = description.writers.items()
    backlog = (
        pluralize(count, name.replace("_", " ").removesuffix("s"))
        for name, count in description.backlog.items()
        if count
    )
    print_pairs(
        [
            ("table", description.table),
            ("type", f"{_TABLE_TYPES[description.type]}, version {description.table_version}"),
            ("key", ", ".join(description.key)),
            ("keys unique", description.key_scope and _KEY_SCOPES[description.key_scope]),
            ("partition by", ", ".join(description.partition_by)),
            ("ordering", ", ".join(description.ordering)),
            ("rows", _format_count(description.num_rows)),
            ("live", _format_files(description.num_files, description.live_bytes)),
            ("history", _format_files(description.num_history_files, description.history_bytes)),
            *zip_longest(["usable times"], _list_usable_times(description), fillvalue=""),
            ("checkpoint", description.checkpoint),
            ("savepoints", ", ".join(description.savepoints)),
            ("maintenance", None if description.adopted else _NOT_ADOPTED),
            ("backlog", ", ".join(backlog)),
            ("last error", description.last_error),
            *((f"writer {name}", f"at sequence {last}") for name, last in writers),
        ]
    )
    print()
    print_records([{"column": column["name"], "type": column["type"]} for column in columns])
    print_result(description, as_json=False)  # only its warnings


def _print_summaries(summaries: "list[TableSummary]") -> None:
    from hudi_flight_tools.cli.row_output import print_records

    records = [
        {
            "table": one.table,
            "rows": _format_count(one.num_rows),
            "files": _format_count(one.num_files),
            "live": None if one.live_bytes is None else format_size(one.live_bytes),
            "history": None if one.history_bytes is None else format_size(one.history_bytes),
            "usable times": _summarize_usable_times(one),
        }
        for one in summaries
    ]
    print_records(records, numbers=("rows", "files", "live", "history"))
    for one in summaries:
        for warning in one.warnings:
            print_note(f"Warning: {one.table}: {warning}")


def _list_usable_times(description: "Description") -> list[str]:
    """Return a line for each range of usable times. Of very many, the middle ones are left out."""
    lines, half = list(map(str, description.usable_times)), _MAX_RANGES_SHOWN // 2
    if len(lines) > _MAX_RANGES_SHOWN + 1:
        lines[half:-half] = [f"({len(lines) - 2 * half:,} more, which --json lists)"]
    return lines


def _summarize_usable_times(summary: "TableSummary") -> str | None:
    if not summary.usable_times:
        return None
    first, *later = summary.usable_times
    whole = replace(first, last=summary.usable_times[-1].last)
    return f"{whole}, with {pluralize(len(later), 'gap')}" if later else str(whole)


def _format_count(count: int | None) -> str | None:
    return None if count is None else f"{count:,}"


def _format_files(count: int | None, size: int | None) -> str | None:
    if count is None or size is None:
        return None
    return f"{format_size(size)} in {pluralize(count, 'file')}"
