"""A server inside this process, for a connection to a folder or an object store."""

import atexit
import importlib
import os
import re
import secrets
import threading
from collections.abc import Callable, Mapping
from functools import cache

from hudi_flight._address import Address
from hudi_flight._failures import error_of
from hudi_flight._forks import check_not_inherited, grpc_users
from hudi_flight.errors import InvalidRequestError, UnsupportedError

# The client's one way to the server's package. It is loaded by name, and only for a warehouse,
# since the client is also installed alone.
_SERVER_MODULE = "hudi_flight_server.embedded"
_NEARLY_A_URL = re.compile(r"|(?:[\w.-]+|\[[\w:]+\]):\d+|(?:https?|grpc[+\w]*):.*", re.IGNORECASE)
_SECRETS = re.compile(r"(?<=://)[^/@]*:[^@]*@|\?.*")

unclosed: set[Callable[[], None]] = set()
"""How to close each connection that has a server, if the program ends first."""


def is_server(target: str) -> bool:
    """False for a warehouse. A mistyped URL must not quietly become a new, empty folder."""
    if re.match(r"grpc(\+\w+)?://", target):
        return True
    if _NEARLY_A_URL.fullmatch(target):
        raise InvalidRequestError(
            "the target is neither a URL like grpc://HOST:PORT, nor a folder or a store's URI"
        )
    return False


def start(
    warehouse: str, storage_options: Mapping[str, str], maintenance: bool
) -> tuple[Address, Callable[[], None]]:
    """The new server's address, and a function that stops it."""
    check_not_inherited()
    try:
        module = importlib.import_module(_SERVER_MODULE)
    except ModuleNotFoundError as error:
        if error.name != _SERVER_MODULE.partition(".")[0]:
            raise
        raise UnsupportedError(
            "opening a folder or a store needs the server, and only the client is installed: "
            "install hudi-flight in its place, or connect to a server's grpc:// URL"
        ) from None
    token = secrets.token_urlsafe(32)  # other users of the machine can reach a loopback port
    try:
        server = module.serve(os.path.expanduser(warehouse), storage_options, maintenance, token)
    except module.StartError as error:
        raise error_of(error.code, str(error)) from None
    grpc_users.add(server)
    _close_at_exit()
    return Address(server.url, token, warehouse=_SECRETS.sub("", warehouse)), server.close


@cache
def _close_at_exit() -> None:
    """Thread pools stop before `atexit` runs, which would fail whatever the server is doing.

    Their own hook runs in reverse, so what is added to it after them comes before them.
    """
    owner = os.getpid()

    def close_all() -> None:
        if os.getpid() == owner:  # a forked worker has none of the server's threads to wait for
            for close in unclosed.copy():
                close()

    getattr(threading, "_register_atexit", atexit.register)(close_all)
