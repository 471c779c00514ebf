"""The commands `ingest postgres` and `ingest postgres-remove`. `ingest.sources` does the work."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from hudi_flight_tools.cli.options import (
    AllowLossy,
    ConnectionOptions,
    Yes,
    client_command,
    split_names,
)
from hudi_flight_tools.cli.streaming import CommitInterval, running_ingest
from hudi_flight_tools.cli.terminal import confirm, exit_with_error


class UriCommand(TyperCommand):
    """A command that refuses extra arguments without repeating them, as one may be a password."""

    allow_extra_args = True

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if super().parse_args(ctx, args):
            ctx.fail("Got more than one URI. Put quotes around any argument that has spaces.")
        return []


def _check_slot_name(name: str | None) -> str | None:
    if name is not None and not re.fullmatch(r"[a-z0-9_]{1,63}", name):
        raise typer.BadParameter("expected up to 63 lower-case letters, digits and _")
    return name


_Uri = Annotated[
    str,
    typer.Argument(
        metavar="URI",
        envvar="HUDI_FLIGHT_POSTGRES_URI",
        help="postgresql://USER@HOST/DATABASE. Put the password in PGPASSWORD or ~/.pgpass.",
    ),
]
_Slot = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        callback=_check_slot_name,
        help="Of the slot and the publication. Default: hudi_flight_DATABASE.",
    ),
]


@client_command
def postgres(
    connection_options: ConnectionOptions,
    uri: _Uri,
    tables: Annotated[
        str, typer.Option(metavar="PATTERNS", help="Such as 'public.*,sales.orders'.")
    ] = "public.*",
    commit_interval: CommitInterval = 1.0,
    stop_at_end: Annotated[
        bool, typer.Option("--stop-at-end", help="Exit once all that is committed now is stored.")
    ] = False,
    slot: _Slot = None,
    copy_again: Annotated[
        str, typer.Option(metavar="PATTERNS", help="Copy these tables anew, and then go on.")
    ] = "",
    as_text: Annotated[
        str, typer.Option(metavar="PATTERNS", help="Store these SCHEMA.TABLE.COLUMNs as text.")
    ] = "",
    allow_lossy: AllowLossy = False,
) -> None:
    """Keep a live copy of PostgreSQL tables, exactly once."""
    if not split_names(tables):
        raise typer.BadParameter("it is empty", param_hint="--tables")
    _require_driver()
    from hudi_flight_tools.ingest.sources.postgres.ingest import ingest_database
    from hudi_flight_tools.ingest.sources.postgres.source import PostgresOptions

    options = PostgresOptions(
        uri=uri,
        tables=tuple(split_names(tables)),
        slot=slot,
        copy_again=tuple(split_names(copy_again)),
        as_text=tuple(split_names(as_text)),
        allow_lossy=allow_lossy,
        stop_at_end=stop_at_end,
        commit_seconds=commit_interval,
    )
    connect = partial(connection_options.connect, creates=True, maintenance=True, retries=0)
    with running_ingest() as lifecycle:
        ingest_database(connect, options, lifecycle, _show_copy)


@client_command
def postgres_remove(
    connection_options: ConnectionOptions, uri: _Uri, slot: _Slot = None, yes: Yes = False
) -> None:
    """Drop the slot and the publication of an ingest. Its tables stay."""
    _require_driver()
    from hudi_flight_tools.ingest.errors import IngestError
    from hudi_flight_tools.ingest.sources.postgres.ingest import remove_ingest

    confirm(yes, lambda: "The tables can then be brought up to date only by a new copy. Go on?")
    try:
        for removed in remove_ingest(connection_options.connect, uri, slot):
            print(f"Removed {removed}.", flush=True)
    except IngestError as error:
        exit_with_error(str(error))


def _require_driver() -> None:
    if find_spec("psycopg") is None:
        exit_with_error("reading PostgreSQL needs an extra: pip install 'hudi-flight[postgres]'")


@contextmanager
def _show_copy(table: str, estimated_rows: int | None) -> Iterator[Callable[[int], None]]:
    """Show a bar on a terminal, and give the function that updates it with a count of rows."""
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(
        console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()
    ) as bar:
        name = escape(table)
        task = bar.add_task(f"Copying {name}", total=estimated_rows)
        yield lambda rows: bar.update(task, completed=rows, description=f"{name}: {rows:,} rows")
