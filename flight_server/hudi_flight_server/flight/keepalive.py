"""The port that `--keepalive` puts in front of Flight, to send and to answer HTTP/2 pings.

A long SQL change sends nothing until its result, and drivers take any message for that result. Only
a ping can show a proxy that such a connection is in use. But pyarrow's server has no options for
gRPC: it pings once in two hours, and throws off a client that pings more than once in five minutes.

So Flight listens on a private Unix socket, and this port ends TLS and passes HTTP/2 frames on
unchanged, except for pings. That costs a copy in Python, which is why it is off by default.
"""

import asyncio
import socket
import ssl
import threading
from concurrent.futures import Future
from contextlib import closing, suppress
from typing import cast

from hudi_flight_server.listener import listen, load_tls_context
from hudi_flight_server.settings import Settings

# From HTTP/2's specification, RFC 9113
_CLIENT_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_FRAME_HEADER_BYTES = 9
_HEADERS, _CONTINUATION = 0x1, 0x9
_END_HEADERS = 0x4
_PING_HEADER = bytes.fromhex("000008 06 00 00000000")
_PING_ACK_HEADER = bytes.fromhex("000008 06 01 00000000")

_OWN_PING_PAYLOAD = b"hudiping"
_BUFFER_BYTES = 1 << 20
_FLUSH_SECONDS = 5.0
"""How long a client gets to take the last bytes, once Flight has shut down."""


class KeepalivePort:
    """Relays connections to Flight's Unix socket, from when it is made until `close`."""

    def __init__(self, settings: Settings, flight_socket: str, interval_seconds: float) -> None:
        self._flight_socket = flight_socket
        self._interval_seconds = interval_seconds
        self._handshake_seconds = settings.idle_timeout
        tls = load_tls_context(settings)
        if tls:
            tls.set_alpn_protocols(["h2"])
        self._listener = listen(settings, settings.port, "--port")
        self.port: int = self._listener.getsockname()[1]

        self._connections: set[asyncio.Task[None]] = set()
        self._relaying: set[asyncio.Task[None]] = set()
        """The connections that have reached Flight."""
        self._refusing: Future[None] = Future()
        self._closing: Future[None] = Future()
        self._thread = threading.Thread(
            target=asyncio.run, args=[self._serve(tls)], name="hudi-keepalive-port", daemon=True
        )
        self._thread.start()

    def stop_listening(self) -> None:
        """Take no new connections, and go on relaying the others."""
        if not self._refusing.done():
            self._refusing.set_result(None)

    def close(self) -> None:
        self.stop_listening()
        if not self._closing.done():
            self._closing.set_result(None)
        self._thread.join()

    async def _serve(self, tls: ssl.SSLContext | None) -> None:
        server = await asyncio.start_server(
            self._accept,
            sock=self._listener,
            ssl=tls,
            backlog=socket.SOMAXCONN,
            limit=_BUFFER_BYTES,
        )
        await asyncio.wrap_future(self._refusing)
        await self._listener.stop_accepting()
        server.close()

        await asyncio.wrap_future(self._closing)
        if self._relaying:
            await asyncio.wait(self._relaying, timeout=_FLUSH_SECONDS)
        await self._listener.end_connections()

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection = asyncio.create_task(self._relay(reader, writer))
        self._connections.add(connection)
        connection.add_done_callback(self._connections.discard)
        connection.add_done_callback(self._relaying.discard)

    async def _relay(
        self, from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter
    ) -> None:
        """Serve one connection. When one side ends, so does the other, which cancels its calls."""
        with closing(to_client), suppress(OSError, EOFError):
            # asyncio sets this only on sockets whose protocol is named, which ours is not.
            to_client.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            async with asyncio.timeout(self._handshake_seconds):
                if await from_client.readexactly(len(_CLIENT_PREFACE)) != _CLIENT_PREFACE:
                    return
            from_flight, to_flight = await asyncio.open_unix_connection(
                self._flight_socket, limit=_BUFFER_BYTES
            )
            self._relaying.add(cast("asyncio.Task[None]", asyncio.current_task()))
            with closing(to_flight):
                to_flight.write(_CLIENT_PREFACE)
                to_client.write(await _read_frame(from_flight))  # no ping may precede the settings
                tasks = [
                    asyncio.create_task(_forward_requests(from_client, to_flight, to_client)),
                    asyncio.create_task(_forward_replies(from_flight, to_client)),
                    asyncio.create_task(_send_pings(to_client, self._interval_seconds)),
                ]
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)
            to_client.transport.set_write_buffer_limits(high=1)  # so that all of it is waited for
            await to_client.drain()


async def _forward_requests(
    from_client: asyncio.StreamReader,
    to_flight: asyncio.StreamWriter,
    to_client: asyncio.StreamWriter,
) -> None:
    """Pass on the client's frames, but answer its pings, and drop its answers to ours."""
    while True:
        frame = await _read_frame(from_client)
        if frame.startswith(_PING_HEADER):
            await _send(to_client, _PING_ACK_HEADER + frame[_FRAME_HEADER_BYTES:])
        elif frame != _PING_ACK_HEADER + _OWN_PING_PAYLOAD:
            await _send(to_flight, frame)


async def _forward_replies(
    from_flight: asyncio.StreamReader, to_client: asyncio.StreamWriter
) -> None:
    """Pass on Flight's frames. Those of one header block go together, as no ping may part them."""
    while True:
        frames = [await _read_frame(from_flight)]
        while _leaves_headers_open(frames[-1]):
            frames.append(await _read_frame(from_flight))
        await _send(to_client, b"".join(frames))


async def _send_pings(to_client: asyncio.StreamWriter, interval_seconds: float) -> None:
    while True:
        await asyncio.sleep(interval_seconds)
        await _send(to_client, _PING_HEADER + _OWN_PING_PAYLOAD)


async def _read_frame(reader: asyncio.StreamReader) -> bytes:
    header = await reader.readexactly(_FRAME_HEADER_BYTES)
    return header + await reader.readexactly(int.from_bytes(header[:3]))


def _leaves_headers_open(frame: bytes) -> bool:
    kind, flags = frame[3], frame[4]
    return kind in (_HEADERS, _CONTINUATION) and not flags & _END_HEADERS


async def _send(writer: asyncio.StreamWriter, frames: bytes) -> None:
    writer.write(frames)
    await writer.drain()
