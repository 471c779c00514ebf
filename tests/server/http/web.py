"""A real server with its HTTP port, and a client that speaks plain HTTP to it."""

import json
from contextlib import closing, contextmanager
from dataclasses import dataclass
from email.message import Message
from http.client import HTTPConnection, HTTPSConnection
from urllib.parse import quote, urlsplit

from hudi_flight_server.server import Server
from tests.support.access import make_token
from tests.support.deferred import finish_due_jobs

V1 = "/iceberg/v1"


@dataclass
class Answer:
    status: int
    headers: Message
    body: bytes

    @property
    def json(self):
        assert self.headers.get_content_type() == "application/json"
        return json.loads(self.body)

    def refusal(self, status, type):
        """Check that it is an error as Iceberg's specification has it, and return its message."""
        error = self.json["error"]
        assert (self.status, error["code"], error["type"]) == (status, status, type)
        assert error.keys() == {"message", "type", "code"}
        return error["message"]


def connect(server, tls=None):
    address = urlsplit(server.http_url).netloc
    if tls:
        return closing(HTTPSConnection(address, timeout=60, context=tls))
    return closing(HTTPConnection(address, timeout=60))


def send(connection, path, method="GET", *, user=None, headers=None, body=None):
    token = {"Authorization": f"Bearer {make_token(user)}"} if user else {}
    connection.request(method, path, body, token | (headers or {}))
    with connection.getresponse() as response:
        return Answer(response.status, response.headers, response.read())


def ask(server, path, method="GET", *, tls=None, **request):
    """One request to the catalog, on a connection of its own."""
    with connect(server, tls) as connection:
        return send(connection, V1 + path, method, **request)


def namespace_path(namespace):
    return "/namespaces/" + quote(namespace.replace(".", "\x1f"), safe="")


def table_path(name):
    namespace, _, table = name.rpartition(".")
    return f"{namespace_path(namespace or 'default')}/tables/{quote(table, safe='')}"


@contextmanager
def serving_http(warehouse, **options):
    with Server(warehouse, **{"http_port": 0, "maintenance": False} | options) as server:
        finish_due_jobs(server.manager.runtime.scheduler)
        yield server
