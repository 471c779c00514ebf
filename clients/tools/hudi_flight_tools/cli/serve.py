"""The `serve` command. It has a flag for each field of `Settings`, and runs until a signal."""

import gc
import logging
import os
import signal
import sys
from contextlib import closing, suppress
from dataclasses import Field, fields
from inspect import Parameter, Signature
from queue import Empty, SimpleQueue
from threading import Thread
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hudi_flight_server.process import block_pandas_import, configure_allocator, release_free_memory
from hudi_flight_server.settings import SettingError, Settings, flag_name, is_mapping, load_settings

if TYPE_CHECKING:
    from hudi_flight_server.http.monitor import Monitor
    from hudi_flight_server.server import Server

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_CLOSING_SECONDS = 1.0
_LOGGING_SECONDS = 0.5
_RELEASE_SECONDS = 10

_log = logging.getLogger(__name__)


def serve(config: str | None, **flags: Any) -> None:
    """Serve the Hudi tables in a folder or an object store.

    Each flag is also a variable, such as HUDI_FLIGHT_MEMORY_LIMIT, and a key of the --config
    file, such as memory_limit. A flag beats a variable, which beats the file.
    """
    try:
        for setting in filter(is_mapping, fields(Settings)):
            flags[setting.name] = _parse_mapping(flags[setting.name] or [], setting)
        settings = load_settings(flags, os.environ, config)
        # These two must come before Arrow is loaded.
        configure_allocator(settings.memory_limit)
        block_pandas_import()
        _serve_until_stopped(settings)
    except SettingError as error:
        raise typer.BadParameter(str(error)) from None


def _serve_until_stopped(settings: Settings) -> None:
    """Run a server until SIGINT or SIGTERM, and then shut it down."""
    from hudi_flight_engine.errors import HudiError
    from hudi_flight_server.core.logs import start_logging
    from hudi_flight_server.http.monitor import Monitor
    from hudi_flight_server.server import Server

    writer = start_logging(settings)
    signals: SimpleQueue[int] = SimpleQueue()  # unlike an Event, safe in a signal handler
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda received, _: signals.put(received))
    try:
        with closing(Monitor(settings, lambda: writer.num_dropped)) as monitor:
            server = Server(settings, observers=monitor.observers)
            monitor.started(server.manager)
            gc.freeze()  # or calls would stall while the collector scans every library's objects
            _announce_start(server, monitor)
            _release_memory_until_signal(signals)
            monitor.stopping()
            has_closed = _stop_server(server)
    except HudiError as error:
        sys.exit(f"Error: {error}")
    finally:
        has_logged = writer.finish(_LOGGING_SECONDS)
    if not (has_closed and has_logged):
        os._exit(0)  # Python would wait for those threads. Commits are atomic, so this is safe


def _release_memory_until_signal(signals: SimpleQueue[int]) -> None:
    """Keep returning freed memory. Each thread's heap would otherwise stay at its largest size."""
    while True:
        with suppress(Empty):
            signals.get(timeout=_RELEASE_SECONDS)
            return
        release_free_memory()


def _announce_start(server: "Server", monitor: "Monitor") -> None:
    """Print the URLs that are served, and log a warning if they are not protected."""
    settings = server.settings
    if not (settings.is_loopback or settings.token_file):
        _log.warning("there is no login: whoever reaches this port can change every table")
    elif not (settings.is_loopback or settings.tls_cert):
        _log.warning("there is no TLS: tokens and rows cross the network in the clear")
    urls = {"listening": server.url, "http": server.http_url, **monitor.urls}
    # One write, since a reader may leave after the first line.
    sys.stdout.write("".join(f"{name} on {url}\n" for name, url in urls.items() if url))
    sys.stdout.flush()


def _stop_server(server: "Server") -> bool:
    """Drain and close the server. Returns False if gRPC is stuck waiting for a client."""
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)  # a second signal ends the process at once
    _log.info("stopping")
    if num_left := server.drain(server.settings.shutdown_timeout):
        _log.warning("cut off %d calls at the --shutdown-timeout", num_left)
    closer = Thread(target=server.close, daemon=True)
    closer.start()
    closer.join(_CLOSING_SECONDS)
    _log.info("stopped")
    return not closer.is_alive()


# The flags


def _parse_mapping(given: list[str], setting: Field[Any]) -> dict[str, str]:
    """Parse the `NAME=VALUE` items of a repeatable flag."""
    entries: dict[str, str] = {}
    for name, equals, value in (one.partition("=") for one in given):
        if not (name and equals):  # the text is not repeated, since it may be a secret
            raise SettingError(f"{flag_name(setting)}: expected {setting.metadata['metavar']}")
        if name in entries:
            raise SettingError(f"{flag_name(setting)}: {name!r} is given twice")
        entries[name] = value
    return entries


def _build_flag(setting: Field[Any]) -> object:
    """Return a setting's flag. Its value stays text, to be parsed like a variable or a key."""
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


def _build_signature() -> Signature:
    config = typer.Option("--config", metavar="FILE", help="A TOML file of settings.")
    annotations: dict[str, object] = {"config": Annotated[str | None, config]}
    annotations |= {setting.name: _build_flag(setting) for setting in fields(Settings)}
    serve.__annotations__ = annotations
    return Signature(
        [
            Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            for name, annotation in annotations.items()
        ]
    )


serve.__signature__ = _build_signature()  # type: ignore[attr-defined]  # typer reads the flags from it
