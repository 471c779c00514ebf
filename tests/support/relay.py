"""A TCP relay on loopback in front of a Flight server, which fails as proxies do."""

import select
import socket
import threading
from contextlib import suppress


class Relay:
    """Passes bytes on, and closes a connection that carries none for `idle_limit` seconds."""

    def __init__(self, url, idle_limit=None):
        address, _, port = url.rpartition(":")
        self._upstream = ("127.0.0.1", int(port))
        self._idle_limit = idle_limit
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"{address}:{self._listener.getsockname()[1]}"
        self.connections = []
        self.is_closed = False
        self._threads = [threading.Thread(target=self._accept, daemon=True)]
        self._threads[0].start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.is_closed = True
        self._listener.shutdown(socket.SHUT_RDWR)
        self._threads[0].join()
        self._listener.close()
        self.cut()
        for thread in self._threads:
            thread.join()

    def freeze(self):
        """Stop reading from the connections so far, and keep them open. New ones work."""
        for connection in self.connections:
            connection.is_frozen = True

    def lose_replies(self):
        """Pass on only what the clients of the connections so far send. New ones work."""
        for connection in self.connections:
            connection.loses_replies = True

    def cut(self):
        for connection in self.connections:
            connection.cut()

    def _accept(self):
        with suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                connection = _Connection(client, socket.create_connection(self._upstream))
                self.connections.append(connection)
                thread = threading.Thread(target=connection.run, args=[self._idle_limit])
                self._threads.append(thread)
                thread.start()


class _Connection:
    def __init__(self, client, server):
        self.is_frozen = False
        self.loses_replies = False
        self._peers = {client: server, server: client}
        self._is_cut = threading.Event()

    def cut(self):
        self._is_cut.set()
        for end in self._peers:
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def run(self, idle_limit):
        client, server = self._peers
        with client, server, suppress(OSError):
            for end in self._peers:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while ready := select.select(list(self._peers), [], [], idle_limit)[0]:
                if self.is_frozen:
                    self._is_cut.wait()
                    return
                for source in ready:
                    if not (data := source.recv(1 << 20)):
                        return
                    if source is client or not self.loses_replies:
                        self._peers[source].sendall(data)
