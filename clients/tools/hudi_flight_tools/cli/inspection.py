"""Read-only commands: `tables`, `describe`, `history`, `files`, `partitions`, `verify`."""

import sys
from dataclasses import fields
from typing import TYPE_CHECKING, Annotated

import typer

from hudi_flight_tools.cli.options import (
    AsJson,
    AsOf,
    ConnectionOptions,
    Filter,
    TableName,
    client_command,
)
from hudi_flight_tools.cli.terminal import (
    ExitCode,
    pluralize,
    print_note,
    print_pairs,
    print_result,
)

if TYPE_CHECKING:
    from hudi_flight import Description

_TABLE_TYPES = {"mor": "merge-on-read", "cow": "copy-on-write"}
_NOT_ADOPTED = "only on request, until it is adopted"
_KEY_SCOPES = {"table": "in the whole table", "partition": "within each partition"}


@client_command
def tables(connection_options: ConnectionOptions, as_json: AsJson = False) -> None:
    """List the tables."""
    with connection_options.connect() as connection:
        names = connection.table_names()
    print_result(names, as_json, *names)
    if not names and not as_json:
        print_note("There are no tables.")


@client_command
def describe(
    connection_options: ConnectionOptions,
    table_name: TableName,
    properties: Annotated[
        bool, typer.Option("--properties", help="Also list the hoodie.* properties.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show a table's settings and columns."""
    with connection_options.open_table(table_name) as table:
        description = table.describe()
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
            ("checkpoint", description.checkpoint),
            ("history from", description.earliest_retained),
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
