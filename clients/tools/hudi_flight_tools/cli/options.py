"""The options that commands share: where the tables are, which rows to read, and others."""

import functools
import inspect
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from hudi_flight_tools.cli.terminal import exit_on_error

if TYPE_CHECKING:
    from hudi_flight import Connection, Table

_DEFAULT_URL = "grpc://127.0.0.1:8815"
_SERVER_URL = re.compile(r"grpc(\+\w+)?://")
_COMPLETION_SECONDS = 2

Command = Callable[..., None]


def client_command(function: Command) -> Command:
    """Decorate a command that works on tables.

    The command gets `--url`, `--warehouse` and the credentials as flags, and receives them as its
    `connection_options`. Its errors become messages and exit codes.
    """
    with_connection = option_group(
        "connection_options", _parse_connection_options, listed_last=True
    )
    return exit_on_error()(with_connection(function))


def option_group(
    name: str, build: Callable[..., object], *, listed_last: bool = False
) -> Callable[[Command], Command]:
    """Return a decorator that replaces a command's parameter `name` with several flags.

    The flags are the parameters of `build`, which makes the parameter's value from them. `--help`
    lists them in the parameter's place, unless they are `listed_last`.
    """
    options = inspect.signature(build).parameters

    def decorate(function: Command) -> Command:
        @functools.wraps(function)
        def command(**arguments: Any) -> None:
            value = build(**{option: arguments.pop(option) for option in options})
            function(**{name: value}, **arguments)

        own = dict(inspect.signature(function).parameters)
        position = len(own) if listed_last else list(own).index(name)
        parameters = [
            one.replace(kind=one.KEYWORD_ONLY) for one in own.values() if one.name != name
        ]
        parameters[position:position] = options.values()
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {one.name: one.annotation for one in parameters}
        return command

    return decorate


# Where the tables are

StorageOptions = Annotated[
    list[str] | None,
    typer.Option(metavar="KEY=VALUE", help="An option of s3fs, gcsfs or adlfs. Repeatable."),
]


@dataclass(frozen=True, kw_only=True)
class ConnectionOptions:
    """Where a command finds its tables: on a server, or directly in a warehouse."""

    url: str
    warehouse: str | None
    """If this is set, the server's URL and credentials are ignored."""
    storage_options: Mapping[str, str] = field(repr=False)
    token: str | None = field(repr=False)
    tls_ca: Path | None
    tls_cert: Path | None
    tls_key: Path | None

    def connect(
        self,
        *,
        creates: bool = False,
        maintenance: bool = False,
        retries: int = 3,
        timeout: float | None = None,
        progress: bool | None = False,
    ) -> "Connection":
        """Connect. Only a command that `creates` tables may make a warehouse's missing folder."""
        import hudi_flight

        if self.warehouse is None:
            return hudi_flight.connect(
                self.url,
                token=self.token,
                tls_ca=self.tls_ca,
                tls_cert=self.tls_cert,
                tls_key=self.tls_key,
                retries=retries,
                timeout=timeout,
                progress=progress,
            )
        if not creates and _is_missing_folder(self.warehouse):
            raise hudi_flight.NotFoundError(f"there is no folder {self.warehouse}")
        return hudi_flight.connect(
            self.warehouse,
            storage_options=self.storage_options,
            maintenance=maintenance,
            retries=retries,
            timeout=timeout,
            progress=progress,
        )

    @contextmanager
    def open_table(self, name: str) -> Iterator["Table"]:
        """Connect for the length of a `with` block, and give the table of that name."""
        with self.connect() as connection:
            yield connection.table(name)


def _is_missing_folder(warehouse: str) -> bool:
    from hudi_flight_server.core.warehouse import is_object_store, local_folder

    return not is_object_store(warehouse) and not local_folder(warehouse).is_dir()


def default_url() -> str:
    """Return the server that a command reaches if it has no `--url`."""
    return os.environ.get("HUDI_FLIGHT_URL") or _DEFAULT_URL


def _pem_file_option(purpose: str, variable: str) -> object:
    return typer.Option(envvar=variable, exists=True, dir_okay=False, metavar="FILE", help=purpose)


def _parse_connection_options(
    *,
    url: Annotated[
        str | None,
        typer.Option(
            "--url", metavar="URL", help=f"The server. Default: HUDI_FLIGHT_URL or {_DEFAULT_URL}."
        ),
    ] = None,
    warehouse: Annotated[
        str | None,
        typer.Option(metavar="FOLDER", help="Work on this folder or store URI, with no server."),
    ] = None,
    storage_option: StorageOptions = None,
    token: Annotated[
        str | None,
        typer.Option(
            "--token",
            envvar="HUDI_FLIGHT_TOKEN",
            metavar="TOKEN",
            help="Other users can see a flag, so prefer the variable.",
        ),
    ] = None,
    tls_ca: Annotated[
        Path | None, _pem_file_option("The authority that signed the server.", "HUDI_FLIGHT_TLS_CA")
    ] = None,
    tls_cert: Annotated[
        Path | None, _pem_file_option("The client's certificate.", "HUDI_FLIGHT_CLIENT_CERT")
    ] = None,
    tls_key: Annotated[
        Path | None, _pem_file_option("The client's private key.", "HUDI_FLIGHT_CLIENT_KEY")
    ] = None,
) -> ConnectionOptions:
    if url is not None and warehouse is not None:
        raise typer.BadParameter("give --url or --warehouse, not both")
    if "" in (url, warehouse):  # an unset shell variable must not fall back to the default server
        raise typer.BadParameter("it is empty", param_hint="--url" if url == "" else "--warehouse")
    url = url or default_url()
    if warehouse is None and not _SERVER_URL.match(url):  # or it would be taken for a folder
        hint = "expected grpc://HOST:PORT or grpc+tls://HOST:PORT; for a folder, give --warehouse"
        raise typer.BadParameter(hint, param_hint="--url")
    if warehouse is not None and _SERVER_URL.match(warehouse):
        raise typer.BadParameter("for a server, give --url", param_hint="--warehouse")
    return ConnectionOptions(
        url=url,
        warehouse=warehouse,
        storage_options=parse_key_values(storage_option, "--storage-option"),
        token=token,
        tls_ca=tls_ca,
        tls_cert=tls_cert,
        tls_key=tls_key,
    )


# Single options


def _complete_table_name(context: typer.Context, incomplete: str) -> list[str]:
    """List table names for the shell's completion, which must stay silent on any failure."""
    with suppress(Exception):
        given = {
            name: context.params.get(name)
            for name in inspect.signature(_parse_connection_options).parameters
        }
        with _parse_connection_options(**given).connect(
            retries=0, timeout=_COMPLETION_SECONDS
        ) as connection:
            return [name for name in connection.table_names() if name.startswith(incomplete)]
    return []


TableName = Annotated[
    str,
    typer.Argument(metavar="TABLE", help="The table's name.", autocompletion=_complete_table_name),
]
AllowLossy = Annotated[
    bool,
    typer.Option(
        "--allow-lossy", help="Round a value that its column cannot hold exactly, and do not stop."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
AsOf = Annotated[
    str | None, typer.Option(metavar="TIME", help="The table as it was then. Default: now.")
]
Filter = Annotated[
    str | None, typer.Option(metavar="SQL", help='A condition, such as "fare > 10".')
]
EscapeFormulas = Annotated[
    bool, typer.Option(help="In CSV, put ' before text like =1+1, which a spreadsheet would run.")
]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what it would do, and do nothing.")]


def repeatable_option(flag: str, metavar: str, purpose: str) -> object:
    return typer.Option(flag, metavar=metavar, help=f"{purpose} Repeatable.")


def parse_key_values(options: list[str] | None, flag: str) -> dict[str, str]:
    """Parse the values of a repeatable `KEY=VALUE` flag."""
    pairs = [option.partition("=") for option in options or ()]
    if not all(key and equals for key, equals, _ in pairs):
        # The text is not repeated, since it may be a secret.
        raise typer.BadParameter("expected KEY=VALUE", param_hint=flag)
    return {key: value for key, _, value in pairs}


def split_names(text: str | None) -> list[str]:
    """Split a list of names at its commas."""
    return [name.strip() for name in (text or "").split(",") if name.strip()]


# Which rows to read


Selection = dict[str, Any]
"""The rows to read, as arguments of `Table.scan`. They are also fields of a read request."""


def _parse_selection(
    *,
    columns: Annotated[
        str | None, typer.Option(metavar="NAMES", help="With commas. Default: all.")
    ] = None,
    filter: Filter = None,
    limit: Annotated[int | None, typer.Option(min=0, metavar="N", help="The most rows.")] = None,
    as_of: AsOf = None,
    query: Annotated[
        Literal["snapshot", "read_optimized", "incremental", "changes"] | None,
        typer.Option(help="Default: snapshot, or incremental with --start or --end."),
    ] = None,
    start: Annotated[
        str | None, typer.Option(metavar="TIME", help="Only commits after this time or checkpoint.")
    ] = None,
    end: Annotated[
        str | None, typer.Option(metavar="TIME", help="Only commits up to this time.")
    ] = None,
    meta_fields: Annotated[
        bool, typer.Option("--meta-fields", help="Add the _hoodie_* columns.")
    ] = False,
) -> Selection:
    """Collect the flags that choose rows. Those that were not given are left out."""
    given = {
        "columns": None if columns is None else split_names(columns),
        "filter": filter,
        "limit": limit,
        "as_of": as_of,
        "query": query,
        "start": start,
        "end": end,
        "meta_fields": meta_fields,
    }
    return {name: value for name, value in given.items() if value is not None}


with_selection = option_group("selection", _parse_selection, listed_last=True)
"""Decorates a command that reads rows, to give it a `selection`."""


def choose_default_query(selection: Selection) -> str:
    """Return the kind of query to use if `--query` was not given."""
    return "incremental" if selection.keys() & {"start", "end"} else "snapshot"
