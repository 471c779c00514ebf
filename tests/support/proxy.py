"""An HTTP proxy in front of one emulator, which counts requests and can make them fail."""

import http.client
import json
import threading
import time
from contextlib import closing, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from tests.support.deferred import finish_deferred_work

_HOP_HEADERS = {"connection", "keep-alive", "transfer-encoding", "expect"}
_used_ports = set()


@dataclass
class Request:
    method: str
    target: str
    headers: dict
    """By lower-case name."""
    body: bytes = field(repr=False)
    received: int = 0
    """The length of the reply's body."""

    def __str__(self):
        return f"{self.method} {unquote(self.target)}"

    @property
    def is_conditional_write(self):
        by_header = {"if-match", "if-none-match"} & self.headers.keys()
        return self.method in ("PUT", "POST") and bool(by_header or "ifGeneration" in self.target)

    @property
    def reads_data(self):
        path = unquote(self.target.partition("?")[0])
        is_data = path.endswith(".parquet") or ".log." in path
        return self.method == "GET" and is_data and "/.hoodie/" not in path


@dataclass
class Reply:
    status: int
    body: bytes = b""
    headers: list = field(default_factory=list)


def s3_error(status, code):
    return Reply(status, f"<Error><Code>{code}</Code><Message>no</Message></Error>".encode())


class Proxy:
    """Set `intercept` to a function from a request to a `Reply`, or to None to hang up.

    It may call `forward`, which is also its default. A new one sees no request of an earlier call.
    """

    def __init__(self, upstream_port):
        self.requests = []
        self._intercept = self.forward
        self.closed = threading.Event()
        self._upstream_port = upstream_port
        self._server = _server_on_unused_port()
        self._server.proxy = self
        self.port = self._server.server_address[1]

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closed.set()
        finish_deferred_work()
        self._server.shutdown()
        self._server.server_close()

    @property
    def intercept(self):
        return self._intercept

    @intercept.setter
    def intercept(self, intercept):
        finish_deferred_work()
        self._intercept = intercept

    def forward(self, request):
        with closing(http.client.HTTPConnection("127.0.0.1", self._upstream_port)) as connection:
            connection.request(
                request.method, request.target, request.body or None, request.headers
            )
            reply = connection.getresponse()
            return Reply(reply.status, reply.read(), reply.getheaders())

    def during(self, action, *arguments):
        """The requests that an action makes, with those that follow its reply."""
        finish_deferred_work()
        before = len(self.requests)
        action(*arguments)
        finish_deferred_work()
        return self.requests[before:]

    def count_round_trips(self, action, delay):
        """The longest chain of requests that an action waits for, each made `delay` slower."""
        answered = []

        def delayed(request):
            depth = 1 + max(answered, default=0)
            time.sleep(delay)
            reply = self.forward(request)
            answered.append(depth)
            return reply

        self.intercept = delayed
        try:
            action()
            return max(answered)
        finally:
            self.intercept = self.forward


class OneWriteASecond:
    """An `intercept` for the GCS emulator, which lacks the limit that GCS puts on each name."""

    def __init__(self, proxy):
        self.written = []
        """The name of each upload that succeeded."""
        self._proxy = proxy
        self._written_at = {}
        self._lock = threading.Lock()

    def __call__(self, request):
        if "uploadType=multipart" not in request.target:
            return self._proxy.forward(request)
        name = json.loads(request.body.split(b"\r\n\r\n")[1].split(b"\r\n")[0])["name"]
        with self._lock:
            if time.monotonic() < self._written_at.get(name, -1) + 1:
                return Reply(429)
            reply = self._proxy.forward(request)
            if reply.status == 200:
                self._written_at[name] = time.monotonic()
                self.written.append(name)
            return reply


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


def _server_on_unused_port():
    """The engine keeps a connection for each endpoint, and a test wants a new one."""
    while (server := _Server(("127.0.0.1", 0), _Handler)).server_address in _used_ports:
        server.server_close()
    _used_ports.add(server.server_address)
    return server


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def relay(self):
        headers = {name.lower(): text for name, text in self.headers.items()}
        body = self.rfile.read(int(headers.get("content-length", 0)))
        forwarded = {name: text for name, text in headers.items() if name not in _HOP_HEADERS}
        request = Request(self.command, self.path, forwarded, body)
        self.server.proxy.requests.append(request)
        if reply := self.server.proxy.intercept(request):
            request.received = len(reply.body)
            self._send(reply)
        else:
            self.close_connection = True

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay  # noqa: N815

    def _send(self, reply):
        self.send_response_only(reply.status)
        headers = {name.lower(): text for name, text in reply.headers}
        if self.command != "HEAD" or "content-length" not in headers:
            headers["content-length"] = len(reply.body)
        for name in headers.keys() - _HOP_HEADERS:
            self.send_header(name, headers[name])
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(reply.body)
