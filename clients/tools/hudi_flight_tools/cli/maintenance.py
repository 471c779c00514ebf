"""The commands that run a table's services, and leave its rows as they are."""

from functools import partial
from typing import Annotated

import typer

from hudi_flight_tools.cli.inspection import print_description
from hudi_flight_tools.cli.options import (
    AsJson,
    AsOf,
    ConnectionOptions,
    DryRun,
    TableName,
    Yes,
    client_command,
    split_names,
)
from hudi_flight_tools.cli.terminal import confirm, pluralize, print_result
from hudi_flight_tools.cli.write import earliest_line


@client_command
def adopt(
    place: ConnectionOptions,
    table: TableName,
    undo: Annotated[
        bool, typer.Option("--undo", help="Have servers leave the table alone instead.")
    ] = False,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Let servers maintain a table that another engine made.

    They then compact, cluster, clean and archive it, as they do the tables that were made here.
    """
    question = (
        f'Let servers maintain "{table}"? Unless its properties keep more, they delete history '
        "that is older than both 10 commits and an hour."
    )
    with place.table(table) as found:
        confirm(yes or undo, lambda: question)
        description = found.adopt(undo=undo)
    print_description(description, as_json)


@client_command
def compact(
    place: ConnectionOptions,
    table: TableName,
    wait: Annotated[
        bool, typer.Option(help="Or return once it is planned, and leave it to the server.")
    ] = True,
    as_json: AsJson = False,
) -> None:
    """Merge log files into base files."""
    if not wait and place.warehouse is not None:
        raise typer.BadParameter("with --warehouse, no server would go on", param_hint="--no-wait")
    with place.table(table) as found:
        result = found.compact(wait=wait)
    logs, groups = (
        pluralize(result.num_log_files, "log file"),
        pluralize(result.num_file_groups, "file group"),
    )
    done = f"{'Compacted' if wait else 'Compacting'} {logs} of {groups}."
    print_result(result, as_json, done if result.requested_time else "Nothing to compact.")


@client_command
def cluster(
    place: ConnectionOptions,
    table: TableName,
    sort_by: Annotated[
        str | None, typer.Option(metavar="COLUMNS", help="Also sort the rows. With commas.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Join each partition's small files."""
    with place.table(table) as found:
        result = found.cluster(sort_by=split_names(sort_by))
    groups = pluralize(result.num_file_groups, "file group")
    done = f"Clustered {groups} into {pluralize(result.num_files_written, 'file')}."
    print_result(result, as_json, done if result.requested_time else "Nothing to cluster.")


@client_command
def clean(
    place: ConnectionOptions,
    table: TableName,
    retain_commits: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Keep this many commits readable.")
    ] = None,
    retain_hours: Annotated[
        float | None, typer.Option(min=0, metavar="HOURS", help="Keep this much time readable.")
    ] = None,
    dry_run: DryRun = False,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Delete the files of old history.

    With no --retain option, the table's own policy says what is old.
    """
    with place.table(table) as found:
        run = partial(found.clean, retain_commits=retain_commits, retain_hours=retain_hours)

        def question() -> str:
            plan = run(dry_run=True)
            loss = plan.earliest_retained and f", and its history before {plan.earliest_retained}"
            return f'Delete {pluralize(plan.num_files_deleted, "file")} of "{table}"{loss or ""}?'

        confirm(yes or dry_run, question)
        result = run(dry_run=dry_run)
    done = (
        f"{'Would delete' if dry_run else 'Deleted'} {pluralize(result.num_files_deleted, 'file')}."
    )
    print_result(
        result, as_json, done, None if dry_run else earliest_line(result.earliest_retained)
    )


@client_command
def index(
    place: ConnectionOptions,
    table: TableName,
    build: Annotated[
        str | None,
        typer.Option(metavar="NAMES", help="Of column_stats, partition_stats and record_index."),
    ] = None,
    drop: Annotated[str | None, typer.Option(metavar="NAMES", help="With commas.")] = None,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Build or drop indexes.

    With no option, it builds the statistics and any record index that the table has.
    """
    with place.table(table) as found:
        confirm(yes or not drop, lambda: f'Drop {drop} of "{table}"?')
        result = found.index(None if build is None else split_names(build), drop=split_names(drop))
    lists = {
        "Built": result.built,
        "Dropped": result.dropped,
        "Indexes": result.indexes or ["none"],
    }
    print_result(
        result, as_json, *(f"{label}: {', '.join(some)}." for label, some in lists.items() if some)
    )


@client_command
def archive(place: ConnectionOptions, table: TableName, as_json: AsJson = False) -> None:
    """Move old instants off the active timeline."""
    with place.table(table) as found:
        result = found.archive()
    blocked = result.blocked_by and f"Held back: {result.blocked_by}"
    print_result(result, as_json, f"Archived {pluralize(result.num_instants, 'instant')}.", blocked)


@client_command
def savepoint(
    place: ConnectionOptions,
    table: TableName,
    as_of: AsOf = None,
    message: Annotated[
        str | None, typer.Option("--message", "-m", metavar="TEXT", help="Why it is kept.")
    ] = None,
    remove: Annotated[
        bool, typer.Option("--remove", help="Let the savepoint at --as-of be cleaned again.")
    ] = False,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Keep a snapshot from being cleaned."""
    if remove and as_of is None:
        raise typer.BadParameter("it needs --as-of, the savepoint's time", param_hint="--remove")
    with place.table(table) as found:
        if remove and as_of is not None:
            confirm(yes, lambda: f'Let the snapshot {as_of} of "{table}" be cleaned?')
            result = found.remove_savepoint(as_of)
        else:
            result = found.savepoint(as_of, message=message)
    print_result(result, as_json, f"{'Released' if remove else 'Saved'} {result.requested_time}.")
