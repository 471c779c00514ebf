"""A schema registry on loopback, and messages as Confluent's Avro converter writes them."""

import base64
import io
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fastavro

_AVRO_TYPES = {"int8": "int", "int16": "int", "int32": "int", "int64": "long"}
_CONNECT = "org.apache.kafka.connect.data."
_LOGICAL_TYPES = {
    f"{_CONNECT}Decimal": "decimal",
    f"{_CONNECT}Date": "date",
    f"{_CONNECT}Time": "time-millis",
    f"{_CONNECT}Timestamp": "timestamp-millis",
}


class Registry:
    """Set `authorization` to require it, and add statuses to `failures` to answer with them."""

    def __init__(self):
        self.url, self.authorization = "", None
        self.entries, self.subjects, self.failures, self.requests = [], {}, [], []

    def register(self, schema, subject=None, **more):
        entry = {"schema": json.dumps(schema), **more}
        if entry not in self.entries:
            self.entries.append(entry)
        self.subjects[subject] = entry
        return self.entries.index(entry) + 1

    def frame(self, schema, body, **more):
        return b"\0" + self.register(schema, **more).to_bytes(4, "big") + body

    def encode(self, schema, value):
        return self.frame(schema, to_avro(schema, value))

    def convert(self, message):
        """Turn a key and a value in Kafka Connect's JSON, with schemas, into Avro."""
        return tuple(part and self._convert(json.loads(part)) for part in message)

    def _convert(self, wrapped):
        schema = _to_avro_schema(wrapped["schema"], {})
        value = _to_avro_value(wrapped["schema"], wrapped["payload"])
        # The values are already encoded, so the writer must not see the logical types.
        plain = json.loads(json.dumps(schema).replace('"logicalType"', '"ignored"'))
        return self.frame(schema, to_avro(plain, value))

    def answer(self, path, authorization):
        self.requests.append(path)
        if self.failures:
            return self.failures.pop(0), {}
        if authorization != self.authorization:
            return 401, {"error_code": 401, "message": "Unauthorized"}
        if path == "/schemas/types":
            return 200, ["AVRO"]
        if found := re.fullmatch(r"/subjects/(\w+)/versions/1\?deleted=true", path):
            return 200, self.subjects[found[1]]
        if not (found := re.fullmatch(r"/schemas/ids/(\d+)", path)):
            return 404, {"error_code": 404, "message": "HTTP 404 Not Found"}
        if 1 <= int(found[1]) <= len(self.entries):
            return 200, self.entries[int(found[1]) - 1]
        return 404, {"error_code": 40403, "message": "Schema not found"}


@contextmanager
def running_registry():
    registry = Registry()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, answer = registry.answer(self.path, self.headers["Authorization"])
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        def log_message(self, *_):
            """Keep the tests' output clean."""

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        registry.url = f"http://127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        try:
            yield registry
        finally:
            server.shutdown()
            thread.join()


def record(name="Row", /, **fields):
    members = [{"name": member, "type": kind} for member, kind in fields.items()]
    return {"type": "record", "name": name, "fields": members}


def to_avro(schema, value):
    output = io.BytesIO()
    fastavro.schemaless_writer(output, schema, value)
    return output.getvalue()


def _to_avro_schema(connect, named):
    """`named` has the name of each struct so far. Avro defines one once, and then refers to it."""
    kind, name = connect["type"], connect.get("name")
    schema = {"type": _AVRO_TYPES.get(kind, kind)} | ({"connect.name": name} if name else {})
    if parameters := connect.get("parameters"):
        schema["connect.parameters"] = parameters
    if name in _LOGICAL_TYPES:
        schema["logicalType"] = _LOGICAL_TYPES[name]
    if schema.get("logicalType") == "decimal":
        precision = int(parameters.get("connect.decimal.precision", 64))
        schema |= {"scale": int(parameters["scale"]), "precision": precision}
    if kind in ("array", "map"):
        member = "items" if kind == "array" else "values"
        schema[member] = _to_avro_schema(connect[member], named)
    if kind == "struct" and (identity := json.dumps([name, connect["fields"]])) in named:
        schema = named[identity]
    elif kind == "struct":
        own_name = named[identity] = name or f"io.confluent.connect.avro.Default{len(named)}"
        fields = {one["field"]: _to_avro_schema(one, named) for one in connect["fields"]}
        schema |= record(own_name, **fields)
    return ["null", schema] if connect.get("optional") else schema


def _to_avro_value(connect, value):
    kind = connect["type"]
    if value is None:
        return None
    if kind == "struct":
        fields = {one["field"]: one for one in connect["fields"]}
        return {name: _to_avro_value(one, value.get(name)) for name, one in fields.items()}
    if kind == "array":
        return [_to_avro_value(connect["items"], item) for item in value]
    if kind == "map":
        return {key: _to_avro_value(connect["values"], item) for key, item in value.items()}
    if kind in ("float", "double"):
        return float(value)
    return base64.b64decode(value) if kind == "bytes" else value
