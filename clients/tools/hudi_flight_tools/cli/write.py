"""The commands that change rows. Each is one commit."""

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
    repeatable,
)
from hudi_flight_tools.cli.terminal import confirm, pluralize, print_result

if TYPE_CHECKING:
    from hudi_flight import Table, WriteResult

_Matching = Annotated[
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
    place: ConnectionOptions,
    table: TableName,
    filter: _Matching,
    message: _Message = None,
    request_id: _RequestId = None,
    dry_run: DryRun = False,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Delete the rows that match. History keeps them."""
    with place.table(table) as found:
        if dry_run:
            count = _count(found, filter)
            print_result(
                {"num_deletes": count}, as_json, f"Would delete {pluralize(count, 'row')}."
            )
            return
        confirm(yes, lambda: f'Delete {pluralize(_count(found, filter), "row")} from "{table}"?')
        result = found.delete(filter, message=message, request_id=request_id)
    print_result(result, as_json, _outcome(result))


@client_command
def update(
    place: ConnectionOptions,
    table: TableName,
    set: Annotated[list[str], repeatable("--set", "COLUMN=SQL", "Such as 'fare=fare * 1.1'.")],
    filter: Filter = None,
    message: _Message = None,
    request_id: _RequestId = None,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Set columns to SQL expressions."""
    expressions = {name.strip(): text for name, text in parse_key_values(set, "--set").items()}
    with place.table(table) as found:
        confirm(yes, lambda: f'Update {pluralize(_count(found, filter), "row")} of "{table}"?')
        result = found.update(expressions, filter, message=message, request_id=request_id)
    print_result(result, as_json, _outcome(result))


@client_command
def restore(
    place: ConnectionOptions,
    table: TableName,
    as_of: Annotated[str, typer.Option(metavar="TIME", help="A time, such as one from history.")],
    message: _Message = None,
    request_id: _RequestId = None,
    dry_run: DryRun = False,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Make the rows what they were at a time. History stays."""
    with place.table(table) as found:

        def question() -> str:
            plan = found.restore(as_of, dry_run=True)
            return f'Restore "{table}" to {as_of}, with {_changes(plan)}?'

        confirm(yes or dry_run, question)
        result = found.restore(as_of, dry_run=dry_run, message=message, request_id=request_id)
    print_result(
        result, as_json, f"Would make {_changes(result)}." if dry_run else _outcome(result)
    )


@client_command
def erase(
    place: ConnectionOptions,
    table: TableName,
    filter: _Matching,
    message: _Message = None,
    request_id: _RequestId = None,
    dry_run: DryRun = False,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Delete rows and every stored version of them."""
    with place.table(table) as found:

        def question() -> str:
            plan = found.erase(filter, dry_run=True)
            reach = _reach(plan.num_deletes, plan.num_files)
            return f'Erase {reach} of "{table}"? Its history expires, and this cannot be undone.'

        confirm(yes or dry_run, question)
        result = found.erase(filter, dry_run=dry_run, message=message, request_id=request_id)
    verb = "Would erase" if dry_run else "Erased"
    expiry = None if dry_run else earliest_line(result.earliest_retained)
    print_result(result, as_json, f"{verb} {_reach(result.num_deletes, result.num_files)}.", expiry)


def earliest_line(time: str | None) -> str | None:
    return time and f"History starts at {time}."


def _count(table: "Table", filter: str | None) -> int:
    scan = table.scan(columns=table.schema.names[:1], filter=filter)
    return sum(batch.num_rows for batch in scan.to_batches())


def _reach(num_rows: int, num_files: int) -> str:
    return f"{pluralize(num_rows, 'row')}, with old versions, from {pluralize(num_files, 'file')}"


def _changes(result: "WriteResult") -> str:
    counts = {
        "insert": result.num_inserts,
        "update": result.num_updates,
        "delete": result.num_deletes,
    }
    return (
        ", ".join(pluralize(count, kind) for kind, count in counts.items() if count) or "no change"
    )


def _outcome(result: "WriteResult") -> str:
    if result.requested_time is None:
        return "Nothing changed."
    verb = "Already committed" if result.duplicate else "Committed"
    return f"{verb} {result.requested_time}: {_changes(result)}."
