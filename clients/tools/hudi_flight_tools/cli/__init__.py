"""The `hudi-flight` command.

Each command imports its work when it runs, since loading Arrow would make `--help` slow.
"""

import io
import sys
from typing import Annotated

import typer

from hudi_flight_tools.cli import (
    changing,
    ddl,
    defining,
    export,
    ingest,
    inspecting,
    load,
    maintaining,
    querying,
    serve,
)

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack a stored character
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="hudi-flight")


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(f"hudi-flight {version('hudi-flight')}")
        raise typer.Exit


@app.callback()
def _root(
    _version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """An Arrow Flight data server for Apache Hudi tables.

    A command reaches a server by --url, or works on a folder with --warehouse.
    """


def demo() -> None:
    """Write, read and compact a table through a temporary server."""
    from hudi_flight_tools.cli.tour import run_tour

    run_tour()


_COMMANDS = (
    serve.serve,
    demo,
    inspecting.tables,
    inspecting.describe,
    inspecting.history,
    inspecting.files,
    inspecting.partitions,
    querying.read,
    querying.sql,
    querying.tail,
    load.load,
    export.export,
    defining.create,
    defining.alter,
    defining.drop,
    changing.update,
    changing.delete,
    changing.restore,
    changing.erase,
    maintaining.adopt,
    maintaining.compact,
    maintaining.cluster,
    maintaining.clean,
    maintaining.archive,
    maintaining.savepoint,
    maintaining.index,
    inspecting.verify,
    ddl.ddl,
)
for _command in _COMMANDS:
    app.command()(_command)
app.add_typer(ingest.app, name="ingest")
