"""The `hudi-flight` command line. This module lists the commands, and `main` runs them.

A command is a function in one of the modules here. Its parameters are its flags, and its docstring
is its help. Read `options` first, for what they share, and then a simple one in `write`.

Loading Arrow would make `--help` slow. So a module with commands imports Arrow, the client and the
engine only inside its functions. `row_output`, `sql_session`, `ddl` and `demo` are imported that
way too.
"""

import io
import sys
from typing import Annotated

import typer

from hudi_flight_tools.cli import (
    admin,
    catalog,
    check,
    export,
    ingest,
    load,
    postgres,
    read,
    serve,
    write,
)

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def main() -> None:
    """Run the command line. This is the entry point of the installed script."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack a stored character
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="hudi-flight")


def _show_version(is_requested: bool) -> None:
    if is_requested:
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


def demo_command() -> None:
    """Write, read and compact a table through a temporary server."""
    from hudi_flight_tools.cli.demo import run_demo

    run_demo()


# In the order in which `--help` lists them.
_COMMANDS = (
    serve.serve,
    demo_command,
    check.check,
    read.tables,
    read.describe,
    read.history,
    read.files,
    read.partitions,
    read.read,
    read.sql,
    read.tail,
    load.load,
    export.export,
    read.iceberg,
    admin.create,
    admin.alter,
    catalog.rename,
    catalog.clone,
    catalog.drop,
    write.update,
    write.delete,
    write.restore,
    write.erase,
    admin.adopt,
    admin.compact,
    admin.cluster,
    admin.clean,
    admin.archive,
    admin.savepoint,
    admin.index,
    read.verify,
    admin.ddl,
)
for _command in _COMMANDS:
    app.command(_command.__name__.removesuffix("_command"))(_command)
app.add_typer(catalog.trash_app, name="trash")
ingest.app.command(cls=postgres.UriCommand)(postgres.postgres)
ingest.app.command(cls=postgres.UriCommand)(postgres.postgres_remove)
app.add_typer(ingest.app, name="ingest")
