"""`hudi-flight serve`: a flag for each setting."""

import os
from dataclasses import Field, fields
from inspect import Parameter, Signature
from typing import Annotated, Any

import typer

from hudi_flight_server.process import block_pandas_import, configure_allocator
from hudi_flight_server.settings import SettingError, Settings, flag_name, is_mapping, load_settings


def serve(config: str | None, **flags: Any) -> None:
    """Serve the Hudi tables in a folder or an object store.

    Each flag is also a variable, such as HUDI_FLIGHT_MEMORY_LIMIT, and a key of the --config
    file, such as memory_limit. A flag beats a variable, which beats the file.
    """
    try:
        for setting in filter(is_mapping, fields(Settings)):
            flags[setting.name] = _entries(flags[setting.name] or [], setting)
        settings = load_settings(flags, os.environ, config)
        configure_allocator(settings.memory_limit)
        block_pandas_import()
        from hudi_flight_tools.cli.serving import serve_until_stopped

        serve_until_stopped(settings)
    except SettingError as error:
        raise typer.BadParameter(str(error)) from None


def _entries(given: list[str], setting: Field[Any]) -> dict[str, str]:
    entries: dict[str, str] = {}
    for name, equals, value in (one.partition("=") for one in given):
        if not (name and equals):  # the text is not repeated, since it may be a secret
            raise SettingError(f"{flag_name(setting)}: expected {setting.metadata['metavar']}")
        if name in entries:
            raise SettingError(f"{flag_name(setting)}: {name!r} is given twice")
        entries[name] = value
    return entries


def _annotation(setting: Field[Any]) -> object:
    """Values stay text, so that all three sources are parsed alike."""
    flag, metavar, help = flag_name(setting), setting.metadata["metavar"], setting.metadata["help"]
    if setting.name == "warehouse":
        return Annotated[str | None, typer.Argument(help=help)]
    if is_mapping(setting):
        option = typer.Option(flag, metavar=metavar, help=f"{help} Repeatable.")
        return Annotated[list[str] | None, option]
    if isinstance(setting.default, bool):
        return Annotated[bool | None, typer.Option(help=help)]
    if setting.default is not None:
        help += f" Default: {setting.default}."
    return Annotated[str | None, typer.Option(flag, metavar=metavar, help=help)]


def _signature() -> Signature:
    config = typer.Option("--config", metavar="FILE", help="A TOML file of settings.")
    annotations: dict[str, object] = {"config": Annotated[str | None, config]}
    annotations |= {setting.name: _annotation(setting) for setting in fields(Settings)}
    serve.__annotations__ = annotations
    return Signature(
        [
            Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            for name, annotation in annotations.items()
        ]
    )


serve.__signature__ = _signature()  # type: ignore[attr-defined]  # typer reads the flags from it
