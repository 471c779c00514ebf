"""The commands that change rows, each in one commit: `delete`, `update`, `restore`, `erase`."""

from typing import TYPE_CHECKING, Annotated

import typer

from hudi_flight_tools.cli.options import (
    AsJson,
    ConnectionOptions,
    DryRun,
    Filter,
    TableName,
    Yes,
    client_command,
    parse_key_values,
    repeatable_option,
)
from hudi_flight_tools.cli.terminal import confirm, pluralize, print_result

if TYPE_CHECKING:
    from hudi_flight import Table, WriteResult

_RequiredFilter = Annotated[
    str, typer.Option("--filter", metavar="SQL", help='A condition; "true" matches every row.')
]
_Message = Annotated[
    str | None, typer.Option("--message", "-m", metavar="TEXT", help="Shown in the history.")
]
_RequestId = Annotated[
    str | None, typer.Option(metavar="ID", help="A repeat with the same id changes nothing.")
]


@client_command
def delete(
    connection_options: ConnectionOptions,
    table_name: TableName,
    filter: _RequiredFilter,
    message: _Message = None,
    request_id: _RequestId = None,
    dry_run: DryRun = False,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Delete the rows that match. History keeps them."""
    with connection_options.open_table(table_name) as table:

        def question() -> str:
            return f'Delete {pluralize(_count_rows(table, filter), "row")} from "{table_name}"?'

        if dry_run:
            count = _count_rows(table, filter)
            line = f"Would delete {pluralize(count, 'row')}."
            print_result({"num_deletes": count}, as_json, line)
            return
        confirm(yes, question)
        result = table.delete(filter, message=message, request_id=request_id)
    print_result(result, as_json, _describe_commit(result))


@client_command
def update(
    connection_options: ConnectionOptions,
    table_name: TableName,
    set: Annotated[
        list[str], repeatable_option("--set", "COLUMN=SQL", "Such as 'fare=fare * 1.1'.")
    ],
    filter: Filter = None,
    message: _Message = None,
    request_id: _RequestId = None,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Set columns to SQL expressions."""
    expressions = {name.strip(): text for name, text in parse_key_values(set, "--set").items()}
    with connection_options.open_table(table_name) as table:

        def question() -> str:
            return f'Update {pluralize(_count_rows(table, filter), "row")} of "{table_name}"?'

        confirm(yes, question)
        result = table.update(expressions, filter, message=message, request_id=request_id)
    print_result(result, as_json, _describe_commit(result))


@client_command
def restore(
    connection_options: ConnectionOptions,
    table_name: TableName,
    as_of: Annotated[str, typer.Option(metavar="TIME", help="A time, such as one from history.")],
    message: _Message = None,
    request_id: _RequestId = None,
    dry_run: DryRun = False,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Make the rows what they were at a time. History stays."""
    with connection_options.open_table(table_name) as table:

        def question() -> str:
            plan = table.restore(as_of, dry_run=True)
            return f'Restore "{table_name}" to {as_of}, with {_describe_changes(plan)}?'

        confirm(yes or dry_run, question)
        result = table.restore(as_of, dry_run=dry_run, message=message, request_id=request_id)
    line = f"Would make {_describe_changes(result)}." if dry_run else _describe_commit(result)
    print_result(result, as_json, line)


@client_command
def erase(
    connection_options: ConnectionOptions,
    table_name: TableName,
    filter: _RequiredFilter,
    message: _Message = None,
    request_id: _RequestId = None,
    dry_run: DryRun = False,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Delete rows and every stored version of them."""
    with connection_options.open_table(table_name) as table:

        def question() -> str:
            plan = table.erase(filter, dry_run=True)
            extent = _describe_erasure(plan.num_deletes, plan.num_files)
            return (
                f'Erase {extent} of "{table_name}"? Its history expires, and this cannot be undone.'
            )

        confirm(yes or dry_run, question)
        result = table.erase(filter, dry_run=dry_run, message=message, request_id=request_id)
    verb = "Would erase" if dry_run else "Erased"
    expiry = None if dry_run else describe_retention(result.earliest_retained)
    extent = _describe_erasure(result.num_deletes, result.num_files)
    print_result(result, as_json, f"{verb} {extent}.", expiry)


def describe_retention(time: str | None) -> str | None:
    """Return a line that says where a table's history starts, if any of it has expired."""
    return time and f"History starts at {time}."


def _count_rows(table: "Table", filter: str | None) -> int:
    scan = table.scan(columns=table.schema.names[:1], filter=filter)
    return sum(batch.num_rows for batch in scan.to_batches())


def _describe_erasure(num_rows: int, num_files: int) -> str:
    return f"{pluralize(num_rows, 'row')}, with old versions, from {pluralize(num_files, 'file')}"


def _describe_changes(result: "WriteResult") -> str:
    counts = {
        "insert": result.num_inserts,
        "update": result.num_updates,
        "delete": result.num_deletes,
    }
    changes = [pluralize(count, kind) for kind, count in counts.items() if count]
    return ", ".join(changes) or "no change"


def _describe_commit(result: "WriteResult") -> str:
    if result.requested_time is None:
        return "Nothing changed."
    verb = "Already committed" if result.duplicate else "Committed"
    return f"{verb} {result.requested_time}: {_describe_changes(result)}."
