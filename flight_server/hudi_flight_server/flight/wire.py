"""Converts between Flight's tickets, descriptors and uploads, and the requests of `core`."""

import json
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing
from typing import Any

import pyarrow as pa
from pyarrow import flight

from hudi_flight.protocol.requests import ReadRequest
from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_server.core.upload import UploadMessage

SQL_ACTIONS = {
    "CreatePreparedStatement": "Flight SQL: prepare a statement.",
    "ClosePreparedStatement": "Flight SQL: close a prepared statement.",
    "BeginTransaction": "Flight SQL: begin a transaction.",
    "EndTransaction": "Flight SQL: commit a transaction, or roll it back.",
    "CancelFlightInfo": "Flight SQL: cancel a query.",
    "CancelQuery": "Flight SQL: cancel a query, as older clients ask.",
    "SetSessionOptions": "Flight SQL: choose the current schema.",
    "GetSessionOptions": "Flight SQL: show the catalog and the schema.",
    "CloseSession": "Flight SQL: drop what the connection has left open.",
}
_SQL_TYPE_URL = b"type.googleapis.com/arrow.flight.protocol.sql."
_MAX_ACTION_NAME_LENGTH = 100
_UNKNOWN_SIZE = -1


def is_flight_sql(raw: bytes | None) -> bool:
    """Whether a command, ticket or body is a Flight SQL message, and not one of our JSON ones."""
    # Protobuf's `Any` starts with a tag and a length, and then has the URL of its type.
    return bool(raw and raw.startswith(_SQL_TYPE_URL, 2))


def decode_ticket(raw: bytes) -> ReadRequest:
    """Decode the ticket of a DoGet."""
    return _decode_read(raw)


def decode_read_descriptor(descriptor: flight.FlightDescriptor) -> ReadRequest:
    """Decode the descriptor of a read, which is a table's path or the same bytes as a ticket."""
    name = decode_path(descriptor)
    return _decode_read(descriptor.command or b"") if name is None else ReadRequest(table=name)


def decode_path(descriptor: flight.FlightDescriptor) -> str | None:
    """Return the table that a path descriptor names, or None if the descriptor is a command."""
    if descriptor.descriptor_type != flight.DescriptorType.PATH:
        return None
    return _decode_text(b".".join(descriptor.path or ()))


def decode_action_name(action: flight.Action) -> str:
    # No action has a long name, and suggesting the nearest one takes time by the length.
    try:
        return action.type[:_MAX_ACTION_NAME_LENGTH]
    except UnicodeDecodeError:
        raise InvalidRequestError("the name of the action is not UTF-8") from None


def descriptor_size(descriptor: flight.FlightDescriptor) -> int:
    return len(descriptor.command or b"") + sum(len(part) + 1 for part in descriptor.path or ())


def encode_result(result: Mapping[str, Any]) -> bytes:
    return json.dumps(result).encode()


def encode_flight_info(
    schema: pa.Schema, descriptor: flight.FlightDescriptor, tickets: Iterable[bytes]
) -> flight.FlightInfo:
    # No location means "where you asked", which stays right behind a proxy.
    endpoints = [flight.FlightEndpoint(ticket, []) for ticket in tickets]
    return flight.FlightInfo(schema, descriptor, endpoints, _UNKNOWN_SIZE, _UNKNOWN_SIZE)


def encode_batches(
    schema: pa.Schema, batches: Iterable[pa.RecordBatch], options: pa.ipc.IpcWriteOptions
) -> Iterator[Any]:
    """Yield batches to a `GeneratorStream` as one inner stream, which Arrow encodes with no GIL.

    An error is raised once that stream has ended. From within, it would lose its gRPC status.
    """
    failures: list[Exception] = []

    def until_failure() -> Iterator[pa.RecordBatch]:
        try:
            yield from batches
        except Exception as error:
            failures.append(error)

    reader = pa.RecordBatchReader.from_batches(schema, until_failure())
    yield flight.RecordBatchStream(reader, options)
    if failures:
        raise failures.pop()


def encode_checkpoints(
    schema: pa.Schema, items: Generator[pa.RecordBatch | str, None, None]
) -> Iterator[Any]:
    """Pass a follower's batches on, and turn each checkpoint into a message with app metadata."""
    no_rows = pa.RecordBatch.from_pylist([], schema)  # some clients cannot read metadata alone
    with closing(items):
        for item in items:
            if isinstance(item, str):
                yield no_rows, pa.py_buffer(encode_result({"checkpoint": item}))
            else:
                yield item


class DoPutSource:
    """The messages of a DoPut, as the `UploadSource` that `core` reads."""

    def __init__(self, reader: flight.MetadataRecordBatchReader) -> None:
        self._reader = reader

    def read_message(self) -> UploadMessage | None:
        try:
            chunk = self._reader.read_chunk()
        except StopIteration:
            return None
        metadata = chunk.app_metadata.to_pybytes() if chunk.app_metadata else b""
        return UploadMessage(chunk.data, metadata)

    def read_schema(self) -> pa.Schema:
        try:
            return self._reader.schema
        except OSError:  # some clients send no schema when they have no rows
            return pa.schema([])


def _decode_read(raw: bytes) -> ReadRequest:
    """Decode a JSON request, or a bare table name."""
    if raw.lstrip().startswith(b"{"):
        return ReadRequest.decode(raw)
    return ReadRequest(table=_decode_text(raw))


def _decode_text(raw: bytes) -> str:
    try:
        return raw.decode()
    except UnicodeDecodeError:
        raise InvalidRequestError("expected a JSON request or a table name, in UTF-8") from None
