"""The commands that look at tables, and change nothing."""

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
    print_records,
    print_result,
)

if TYPE_CHECKING:
    from hudi_flight import Description

_TYPES = {"mor": "merge-on-read", "cow": "copy-on-write"}
_KEY_SCOPES = {"table": "in the whole table", "partition": "within each partition"}


@client_command
def tables(place: ConnectionOptions, as_json: AsJson = False) -> None:
    """List the tables."""
    with place.connect() as connection:
        names = connection.table_names()
    print_result(names, as_json, *names)
    if not names and not as_json:
        print_note("There are no tables.")


@client_command
def describe(
    place: ConnectionOptions,
    table: TableName,
    properties: Annotated[
        bool, typer.Option("--properties", help="Also list the hoodie.* properties.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show a table's settings and columns."""
    with place.table(table) as found:
        description = found.describe()
    print_description(description, as_json)
    if properties and not as_json:
        print()
        print_pairs(sorted(description.properties.items()))


def print_description(found: "Description", as_json: bool) -> None:
    from hudi_flight_engine.schema.column_types import type_name

    columns = [{"name": field.name, "type": type_name(field.type)} for field in found.schema]
    if as_json:
        return print_result(
            {one.name: getattr(found, one.name) for one in fields(found)} | {"schema": columns},
            True,
        )
    backlog = (
        pluralize(count, name.replace("_", " ").removesuffix("s"))
        for name, count in found.backlog.items()
        if count
    )
    print_pairs(
        [
            ("table", found.table),
            ("type", f"{_TYPES[found.type]}, version {found.table_version}"),
            ("key", ", ".join(found.key)),
            ("keys unique", found.key_scope and _KEY_SCOPES[found.key_scope]),
            ("partition by", ", ".join(found.partition_by)),
            ("ordering", ", ".join(found.ordering)),
            ("checkpoint", found.checkpoint),
            ("history from", found.earliest_retained),
            ("savepoints", ", ".join(found.savepoints)),
            ("maintenance", None if found.adopted else "only on request, until it is adopted"),
            ("backlog", ", ".join(backlog)),
            ("last error", found.last_error),
            *((f"writer {name}", f"at sequence {last}") for name, last in found.writers.items()),
        ]
    )
    print()
    print_records([{"column": column["name"], "type": column["type"]} for column in columns])
    return print_result(found, False)


@client_command
def history(
    place: ConnectionOptions,
    table: TableName,
    limit: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Only the newest instants.")
    ] = None,
    archived: Annotated[bool, typer.Option("--archived", help="Also archived ones.")] = False,
    pending: Annotated[bool, typer.Option("--pending", help="Also unfinished ones.")] = False,
    as_json: AsJson = False,
) -> None:
    """List a table's commits and services, oldest first."""
    with place.table(table) as found:
        instants = found.history(limit=limit, archived=archived, pending=pending)
    if as_json or not instants:
        return print_result(instants, as_json, "The timeline is empty.")
    return print_records(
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
    place: ConnectionOptions,
    table: TableName,
    as_of: AsOf = None,
    filter: Filter = None,
    as_json: AsJson = False,
) -> None:
    """List the files that a read may need.

    Paths are relative to the table. Each base file is followed by its log files.
    """
    with place.table(table) as found:
        slices = found.file_slices(as_of=as_of, filter=filter)
    print_result(
        slices, as_json, *(path for one in slices for path in (one.base_file, *one.log_files))
    )


@client_command
def partitions(
    place: ConnectionOptions,
    table: TableName,
    as_of: AsOf = None,
    filter: Filter = None,
    as_json: AsJson = False,
) -> None:
    """List a table's partitions."""
    with place.table(table) as found:
        paths = found.partitions(as_of=as_of, filter=filter)
    print_result(paths, as_json, *paths)


@client_command
def verify(place: ConnectionOptions, table: TableName, as_json: AsJson = False) -> None:
    """Look for damage and duplicate keys.

    It reads the whole table. The exit code is 7 if anything is found.
    """
    with place.table(table) as found:
        result = found.verify()
    totals = ", ".join(f"{count:,} {kind}" for kind, count in result.totals.items())
    checked = (
        f"Checked {pluralize(result.num_files, 'file')} and {pluralize(result.num_rows, 'row')}"
    )
    findings = (
        ": ".join(part for part in (one.kind, one.path, one.key, one.message) if part)
        for one in result.findings
    )
    print_result(
        result, as_json, *findings, f"{checked}: {'all is well' if result.ok else totals}."
    )
    if not result.ok:
        sys.exit(ExitCode.DAMAGED.value)
