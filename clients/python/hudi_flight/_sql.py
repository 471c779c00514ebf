"""The two ends of `Connection.sql`: a statement's parameters, and its result."""

from __future__ import annotations

import json
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from typing import Any

import pyarrow as pa

from hudi_flight._data import ArrowStream, LazyFrame, convert_data
from hudi_flight._download import BatchGenerator, stream_batches
from hudi_flight._frames import FrameSource
from hudi_flight._transport import ReadEndpoints, Transport
from hudi_flight.errors import InvalidRequestError, TransportError
from hudi_flight.protocol.requests import BY_NAME, IS_COUNT, WARNINGS

Parameters = Sequence[Any] | Mapping[str, Any] | ArrowStream | LazyFrame
"""The values of a statement's parameters: one row of them, or many."""


def convert_parameters(parameters: Parameters | None) -> pa.Table | None:
    """Return a table with a column for each parameter and a row for each run, if there are any."""
    match parameters:
        case None | []:
            return None
        case Mapping():
            return _from_named_rows([parameters]) if parameters else None
        case list() if all(isinstance(row, Mapping) for row in parameters):
            return _from_named_rows(parameters)
        case list() if all(isinstance(row, tuple) for row in parameters):
            return _from_positional_rows(parameters)
        case list() | tuple():
            return _from_positional_rows([parameters])
    if hasattr(parameters, "__arrow_c_stream__") or hasattr(parameters, "collect_schema"):
        return _to_table(parameters)
    raise TypeError(
        f"parameters are a list, a tuple, a dict or a data frame, not {type(parameters).__name__}"
    )


def _from_positional_rows(rows: Sequence[Sequence[Any]]) -> pa.Table:
    if len(set(map(len, rows))) > 1:
        raise InvalidRequestError("the rows of parameters must all have the same length")
    columns = zip(*rows, strict=True)
    return _to_table({f"${number}": values for number, values in enumerate(columns, 1)})


def _from_named_rows(rows: Sequence[Mapping[str, Any]]) -> pa.Table:
    names = rows[0].keys()
    if any(row.keys() != names for row in rows):
        raise InvalidRequestError("the rows of parameters must all have the same names")
    table = _to_table({name: [row[name] for row in rows] for name in names})
    return table.replace_schema_metadata({BY_NAME: b"true"})


def _to_table(data: Any) -> pa.Table:
    rows = convert_data(data)
    return rows if isinstance(rows, pa.Table) else rows.read_all()


class SqlResult(pa.ipc.RecordBatchStreamReader, FrameSource):
    """The rows of a statement, as a `pyarrow.RecordBatchReader` that also gives frames.

    The rows arrive as you read them, and can be read once. Closing it cancels the query.
    """

    # pyarrow makes a reader of Python batches only in its own class. A subclass must read a file.
    def __init__(self, schema: pa.Schema, batches: BatchGenerator) -> None:
        self._file = _IpcFile(_encode_result(schema, batches))
        super().__init__(pa.PythonFile(self._file, mode="r"))  # type: ignore[arg-type]

    def to_arrow(self) -> pa.Table:
        """Read the rows that are left into a `pyarrow.Table`."""
        return self.read_all()

    def close(self) -> None:
        """Cancel the query, if it still runs."""
        self._file.close()


def fetch_result(transport: Transport, endpoints: ReadEndpoints) -> SqlResult:
    # One ticket after another, since a query's rows may have an order.
    batches = (batch for one in endpoints.tickets for batch in stream_batches(transport, [one]))
    return SqlResult(endpoints.schema, batches)


def no_rows_changed(*warnings: str) -> SqlResult:
    """Return the result of a statement that the client has carried out by itself."""
    metadata = {IS_COUNT: b"true"} | ({WARNINGS: json.dumps(warnings).encode()} if warnings else {})
    rows = pa.table({"count": [0]}).replace_schema_metadata(metadata)
    return SqlResult(rows.schema, (batch for batch in rows.to_batches()))


def _encode_result(schema: pa.Schema, batches: BatchGenerator) -> Generator[pa.Buffer, None, None]:
    """Yield a result as the messages of an IPC stream. The server sends no dictionaries."""
    yield schema.serialize()
    with closing(batches):
        for batch in batches:
            if not batch.schema.equals(schema):
                raise TransportError("the rows came with other columns than the query announced")
            yield batch.serialize()


class _IpcFile:
    """A file of IPC messages that are made on demand. Arrow never reads across two of them."""

    def __init__(self, messages: Generator[pa.Buffer, None, None]) -> None:
        self.closed = False
        self._messages = messages
        self._unread = pa.py_buffer(b"")

    def read(self, size: int) -> pa.Buffer:
        if self.closed:
            raise InvalidRequestError("the result is closed")
        if size and not self._unread.size:
            self._unread = next(self._messages, self._unread)
        size = min(size, self._unread.size)
        piece, self._unread = self._unread.slice(0, size), self._unread.slice(size)
        return piece

    def close(self) -> None:
        self.closed = True
        self._messages.close()
