"""Token files, clients that send a token, and Flight SQL with no driver in between."""

import json
import os
import uuid

import pyarrow as pa
from pyarrow import flight

from hudi_flight_server.flight.sql_messages import pack
from tests.support.server import Wire


def make_token(user):
    return f"s3cret-of-{user}"


def write_users(path, **access_by_user):
    entries = []
    for user, access in access_by_user.items():
        grants = ", ".join(f"{json.dumps(pattern)} = '{role}'" for pattern, role in access.items())
        entries.append(f"[[user]]\nname = '{user}'\ntoken = '{make_token(user)}'\n")
        entries.append(f"access = {{ {grants} }}\n")
    return replace_file(path, "".join(entries))


def replace_file(path, text):
    path.with_suffix(".new").write_text(text)
    os.replace(path.with_suffix(".new"), path)
    return path


class _Headers(flight.ClientMiddlewareFactory):
    def __init__(self, headers):
        self.headers = headers

    def start_call(self, info):
        return _Sender(self.headers)


class _Sender(flight.ClientMiddleware):
    def __init__(self, headers):
        self.headers = headers

    def sending_headers(self):
        return self.headers


def wire_with(url, authorization, **headers):
    headers |= {"authorization": authorization} if authorization else {}
    return Wire(url, middleware=[_Headers(headers)] if headers else [])


def wire_as(url, user, **headers):
    return wire_with(url, f"Bearer {make_token(user)}", **headers)


def new_cookie():
    """Clients that send the same one are the same connection, on any server."""
    return f"other=1; hudi_flight_connection={uuid.uuid4().hex}"


def sql_command(message, **fields):
    return flight.FlightDescriptor.for_command(pack(message, **fields))


def fetch(wire, descriptor):
    endpoints = wire.client.get_flight_info(descriptor).endpoints
    return pa.concat_tables(wire.client.do_get(one.ticket).read_all() for one in endpoints)


def query(wire, text):
    return fetch(wire, sql_command("CommandStatementQuery", query=text))


def sql_put(wire, descriptor, rows):
    writer, replies = wire.client.do_put(descriptor, rows.schema)
    with writer:
        writer.write(rows)
        writer.done_writing()
        return replies.read()


def ingest(wire, table, rows, *, if_exists=2):
    options = {"if_not_exist": 1, "if_exists": if_exists}
    descriptor = sql_command(
        "CommandStatementIngest", table=table, table_definition_options=options
    )
    return sql_put(wire, descriptor, rows)
