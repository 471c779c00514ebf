"""The commands that run a table's services, such as `compact` and `clean`. No row changes."""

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
from hudi_flight_tools.cli.write import describe_retention


@client_command
def adopt(
    connection_options: ConnectionOptions,
    table_name: TableName,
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
        f'Let servers maintain "{table_name}"? Unless its properties keep more, they delete '
        "history that is older than both 10 commits and an hour."
    )
    with connection_options.open_table(table_name) as table:
        confirm(yes or undo, lambda: question)
        description = table.adopt(undo=undo)
    print_description(description, as_json)


@client_command
def compact(
    connection_options: ConnectionOptions,
    table_name: TableName,
    wait: Annotated[
        bool, typer.Option(help="Or return once it is planned, and leave it to the server.")
    ] = True,
    as_json: AsJson = False,
) -> None:
    """Merge log files into base files."""
    if not wait and connection_options.warehouse is not None:
        raise typer.BadParameter("with --warehouse, no server would go on", param_hint="--no-wait")
    with connection_options.open_table(table_name) as table:
        result = table.compact(wait=wait)
    logs = pluralize(result.num_log_files, "log file")
    groups = pluralize(result.num_file_groups, "file group")
    done = f"{'Compacted' if wait else 'Compacting'} {logs} of {groups}."
    print_result(result, as_json, done if result.requested_time else "Nothing to compact.")


@client_command
def cluster(
    connection_options: ConnectionOptions,
    table_name: TableName,
    sort_by: Annotated[
        str | None, typer.Option(metavar="COLUMNS", help="Also sort the rows. With commas.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Join each partition's small files."""
    with connection_options.open_table(table_name) as table:
        result = table.cluster(sort_by=split_names(sort_by))
    groups = pluralize(result.num_file_groups, "file group")
    done = f"Clustered {groups} into {pluralize(result.num_files_written, 'file')}."
    print_result(result, as_json, done if result.requested_time else "Nothing to cluster.")


@client_command
def clean(
    connection_options: ConnectionOptions,
    table_name: TableName,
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
    with connection_options.open_table(table_name) as table:
        run = partial(table.clean, retain_commits=retain_commits, retain_hours=retain_hours)

        def question() -> str:
            plan = run(dry_run=True)
            loss = plan.earliest_retained and f", and its history before {plan.earliest_retained}"
            files = pluralize(plan.num_files_deleted, "file")
            return f'Delete {files} of "{table_name}"{loss or ""}?'

        confirm(yes or dry_run, question)
        result = run(dry_run=dry_run)
    verb = "Would delete" if dry_run else "Deleted"
    expiry = None if dry_run else describe_retention(result.earliest_retained)
    print_result(result, as_json, f"{verb} {pluralize(result.num_files_deleted, 'file')}.", expiry)


@client_command
def index(
    connection_options: ConnectionOptions,
    table_name: TableName,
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
    with connection_options.open_table(table_name) as table:
        confirm(yes or not drop, lambda: f'Drop {drop} of "{table_name}"?')
        result = table.index(None if build is None else split_names(build), drop=split_names(drop))
    lists = {
        "Built": result.built,
        "Dropped": result.dropped,
        "Indexes": result.indexes or ["none"],
    }
    lines = [f"{label}: {', '.join(names)}." for label, names in lists.items() if names]
    print_result(result, as_json, *lines)


@client_command
def archive(
    connection_options: ConnectionOptions, table_name: TableName, as_json: AsJson = False
) -> None:
    """Move old instants off the active timeline."""
    with connection_options.open_table(table_name) as table:
        result = table.archive()
    blocked = result.blocked_by and f"Held back: {result.blocked_by}"
    print_result(result, as_json, f"Archived {pluralize(result.num_instants, 'instant')}.", blocked)


@client_command
def savepoint(
    connection_options: ConnectionOptions,
    table_name: TableName,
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
    with connection_options.open_table(table_name) as table:
        if remove and as_of is not None:
            confirm(yes, lambda: f'Let the snapshot {as_of} of "{table_name}" be cleaned?')
            result = table.remove_savepoint(as_of)
        else:
            result = table.savepoint(as_of, message=message)
    print_result(result, as_json, f"{'Released' if remove else 'Saved'} {result.requested_time}.")
