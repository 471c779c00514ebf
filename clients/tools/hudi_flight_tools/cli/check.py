"""The `check` command, which tells a new user what can be done with the tables in a folder."""

import sys
import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from hudi_flight_tools.cli.options import AsJson, StorageOptions, parse_key_values
from hudi_flight_tools.cli.terminal import ExitCode, exit_on_error, pluralize, print_result

if TYPE_CHECKING:
    from hudi_flight_engine.spi import TableCheck

_WIDTH = 100
_WRITES = {"yes": "and written", "partly": "and partly written", "no": "but not written"}


@exit_on_error()
def check(
    location: Annotated[
        str,
        typer.Argument(
            metavar="LOCATION", help="A table's folder or store URI, or one that holds tables."
        ),
    ],
    storage_option: StorageOptions = None,
    as_json: AsJson = False,
) -> None:
    """Say whether the tables at a location can be read and written.

    It needs no server and changes nothing. The exit code is 1 if a table cannot be read.
    """
    from hudi_flight_engine.spi import check_tables
    from hudi_flight_server.core.warehouse import is_object_store, local_folder

    if not location:  # an unset shell variable must not mean the current folder
        raise typer.BadParameter("it is empty", param_hint="LOCATION")
    if not is_object_store(location):
        location = str(local_folder(location))
    checks = check_tables(location, parse_key_values(storage_option, "--storage-option"))

    readable = sum(one.read == "yes" for one in checks)
    writable = sum(one.write == "yes" for one in checks)
    print_result(
        checks,
        as_json,
        *_describe_checks(checks),
        f"Of {pluralize(len(checks), 'table')}, {readable:,} can be read and {writable:,} written.",
        "This opened a sample of the files. hudi-flight verify reads them all.",
    )
    if readable < len(checks):
        sys.exit(ExitCode.FAILED.value)


def _describe_checks(checks: list["TableCheck"]) -> Iterator[str]:
    """Give each table a line. Those with the same obstacles come together, and share their text."""
    groups: dict[tuple[str, ...], list[TableCheck]] = {}
    for table in checks:
        groups.setdefault(table.obstacles, []).append(table)
    for obstacles, tables in sorted(groups.items(), key=lambda group: bool(group[0])):
        yield from map(_describe_verdict, tables)
        for obstacle in obstacles:
            lines = textwrap.wrap(obstacle, _WIDTH, break_long_words=False, break_on_hyphens=False)
            yield from (f"    {line}" for line in lines)


def _describe_verdict(table: "TableCheck") -> str:
    kind = f" ({table.type}, version {table.table_version})" if table.type else ""
    verdict = f"can be read {_WRITES[table.write]}" if table.read == "yes" else "cannot be read"
    return f"{table.path}{kind}: {verdict}"
