"""The listening socket and the TLS of the ports that asyncio serves."""

import asyncio
import socket
import ssl
from contextlib import suppress
from typing import Any
from weakref import WeakSet

from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_server.settings import Settings

_CLOSING_POLL_SECONDS = 0.005
_CLOSING_POLLS = 100


class Listener(socket.socket):
    """A listening socket that can end the connections that it has accepted.

    asyncio's server knows nothing of those in a TLS handshake, and would wait for an idle client
    to agree to the end of TLS.
    """

    def __init__(self, fileno: int) -> None:
        super().__init__(fileno=fileno)
        self._accepted: WeakSet[socket.socket] = WeakSet()

    def accept(self) -> tuple[socket.socket, Any]:
        connection, address = super().accept()
        self._accepted.add(connection)
        return connection, address

    async def stop_accepting(self) -> None:
        """Call this before asyncio's server stops, which loses connections not yet set up."""
        asyncio.get_running_loop().remove_reader(self)
        await asyncio.sleep(0)

    async def end_connections(self) -> None:
        """Shut each one down, and give the event loop a moment to notice and close it."""
        for connection in self._accepted:
            with suppress(OSError):  # it has ended already
                connection.shutdown(socket.SHUT_RDWR)
        for _ in range(_CLOSING_POLLS):
            if all(connection.fileno() < 0 for connection in self._accepted):
                return
            await asyncio.sleep(_CLOSING_POLL_SECONDS)


def listen(settings: Settings, port: int, flag: str) -> Listener:
    """Listen on the server's host. `flag` names the port's setting in an error."""
    host = settings.host.strip("[]")
    try:
        bound = socket.create_server(
            (host, port),
            family=socket.AF_INET6 if ":" in host else socket.AF_INET,
            dualstack_ipv6=host == "::",  # as gRPC has it
        )
    except (OSError, ValueError) as error:
        raise InvalidRequestError(
            f"cannot listen on {settings.url_host}:{port} for {flag}; "
            "is the port in use, or the host not this machine?"
        ) from error
    return Listener(bound.detach())


def load_tls_context(settings: Settings) -> ssl.SSLContext | None:
    """Load the TLS files, in which the Flight service has found no fault."""
    if not settings.tls_cert:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
    if settings.tls_client_ca:
        context.load_verify_locations(settings.tls_client_ca)
        context.verify_mode = ssl.CERT_REQUIRED
    return context
