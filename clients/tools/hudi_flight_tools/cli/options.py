"""What the commands' options have in common."""

import functools
import inspect
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from hudi_flight_tools.cli.exits import reporting_errors
from hudi_flight_tools.cli.place import Place

_DEFAULT_URL = "grpc://127.0.0.1:8815"
_SERVER_URL = re.compile(r"grpc(\+\w+)?://")
_COMPLETION_SECONDS = 2

Command = Callable[..., None]


def _table_names(context: typer.Context, incomplete: str) -> list[str]:
    """For the shell's completion, which must stay silent when it cannot know."""
    with suppress(Exception):
        given = {name: context.params.get(name) for name in inspect.signature(_place).parameters}
        with _place(**given).connect(retries=0, timeout=_COMPLETION_SECONDS) as connection:
            return [name for name in connection.table_names() if name.startswith(incomplete)]
    return []


TableName = Annotated[
    str, typer.Argument(metavar="TABLE", help="The table's name.", autocompletion=_table_names)
]
EscapeFormulas = Annotated[
    bool, typer.Option(help="In CSV, put ' before text like =1+1, which a spreadsheet would run.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
AsOf = Annotated[
    str | None, typer.Option(metavar="TIME", help="The table as it was then. Default: now.")
]
Filter = Annotated[
    str | None, typer.Option(metavar="SQL", help='A condition, such as "fare > 10".')
]


def repeatable(flag: str, metavar: str, purpose: str) -> object:
    return typer.Option(flag, metavar=metavar, help=f"{purpose} Repeatable.")


def key_values(options: list[str] | None, flag: str) -> dict[str, str]:
    pairs = [option.partition("=") for option in options or ()]
    if not all(key and equals for key, equals, _ in pairs):
        # The text is not repeated, since it may be a secret.
        raise typer.BadParameter("expected KEY=VALUE", param_hint=flag)
    return {key: value for key, _, value in pairs}


def names(text: str | None) -> list[str]:
    """Those in a list with commas."""
    return [name.strip() for name in (text or "").split(",") if name.strip()]


def _pem_file(purpose: str, variable: str) -> object:
    return typer.Option(envvar=variable, exists=True, dir_okay=False, metavar="FILE", help=purpose)


def _place(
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
    storage_option: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="An option of s3fs, gcsfs or adlfs. Repeatable."),
    ] = None,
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
        Path | None, _pem_file("The authority that signed the server.", "HUDI_FLIGHT_TLS_CA")
    ] = None,
    tls_cert: Annotated[
        Path | None, _pem_file("The client's certificate.", "HUDI_FLIGHT_CLIENT_CERT")
    ] = None,
    tls_key: Annotated[
        Path | None, _pem_file("The client's private key.", "HUDI_FLIGHT_CLIENT_KEY")
    ] = None,
) -> Place:
    if url is not None and warehouse is not None:
        raise typer.BadParameter("give --url or --warehouse, not both")
    if "" in (url, warehouse):  # an unset shell variable must not pick another place
        raise typer.BadParameter("it is empty", param_hint="--url" if url == "" else "--warehouse")
    url = url or os.environ.get("HUDI_FLIGHT_URL") or _DEFAULT_URL
    if warehouse is None and not _SERVER_URL.match(url):  # or it would be taken for a folder
        hint = "expected grpc://HOST:PORT or grpc+tls://HOST:PORT; for a folder, give --warehouse"
        raise typer.BadParameter(hint, param_hint="--url")
    if warehouse is not None and _SERVER_URL.match(warehouse):
        raise typer.BadParameter("for a server, give --url", param_hint="--warehouse")
    return Place(
        url=url,
        warehouse=warehouse,
        storage_options=key_values(storage_option, "--storage-option"),
        token=token,
        tls_ca=tls_ca,
        tls_cert=tls_cert,
        tls_key=tls_key,
    )


def bundled(name: str, build: Callable[..., object]) -> Callable[[Command], Command]:
    """Swaps a command's parameter for the options of `build`, which makes its value from them."""
    options = inspect.signature(build).parameters

    def decorate(work: Command) -> Command:
        @functools.wraps(work)
        def command(**arguments: Any) -> None:
            value = build(**{option: arguments.pop(option) for option in options})
            work(**{name: value}, **arguments)

        own = [one for one in inspect.signature(work).parameters.values() if one.name != name]
        parameters = [*own, *options.values()]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {one.name: one.annotation for one in parameters}
        return command

    return decorate


def client_command(work: Command) -> Command:
    """Gives a command its `place` from the shared options, and turns its errors into exits."""
    return reporting_errors()(bundled("place", _place)(work))
