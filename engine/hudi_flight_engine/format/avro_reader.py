"""A fresh Python process that makes calls for a forked one.

The threads of DataFusion are lost in a fork, and it has no way to start them again.
"""

import io
import json
import os
import pickle
import re
import struct
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import fastavro
import numpy as np
import pyarrow as pa

from hudi_flight_engine.errors import StorageError, using_temporary_directory
from hudi_flight_engine.runtime.forking import never_free

Result = TypeVar("Result")

_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


class Relay:
    """The process starts with the first call, and ends when this one does."""

    def __init__(self) -> None:
        self._process: Any = None
        self._lock = threading.Lock()

    def call(self, function: Callable[..., Result], *arguments: object) -> Result:
        """Everything travels by `pickle`, including what the function raises."""
        with self._lock:
            try:
                failure, result = self._exchange((function, arguments))
            except BaseException as error:
                self._end()  # or the next call would get this one's answer
                if isinstance(error, Exception) and not isinstance(error, MemoryError):
                    raise StorageError("the process that decodes Avro has failed") from error
                raise
        if failure:
            raise failure
        return cast(Result, result)

    def _exchange(self, request: object) -> Any:
        if self._process is None:
            command, pipe = [sys.executable, "-c", _PROGRAM, *sys.path], subprocess.PIPE
            # In a session of its own, so that Ctrl-C reaches only the caller.
            self._process = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, start_new_session=True
            )
            never_free(self._process)  # a further child must not flush half a request
        pickle.dump(request, self._process.stdin)
        self._process.stdin.flush()
        return pickle.load(self._process.stdout)

    def _end(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(OSError), process:
                process.kill()


def serve() -> None:
    """The other end."""
    with suppress(EOFError, BrokenPipeError):
        while True:
            function, arguments = pickle.load(sys.stdin.buffer)
            answer: tuple[Exception | None, object]
            try:
                answer = None, function(*arguments)
            except Exception as error:
                answer = error, None
            pickle.dump(answer, sys.stdout.buffer)
            sys.stdout.buffer.flush()


_SYNC = bytes(16)
_LENGTH = "_hoodie_record_length"
_BLOCK_VERSIONS = (1, 2, 3)
_OS_ERROR = re.compile(r"(?:\(os error |\bOs \{ code: )(\d+)")
"""How Rust spells an error of the operating system. DataFusion passes on only the text."""

_relay: Relay | None = None
"""Decodes for a process whose parent may have been using DataFusion when it forked."""


def _after_fork() -> None:
    global _relay
    _relay = Relay() if "datafusion" in sys.modules else None


os.register_at_fork(after_in_child=_after_fork)


def decode_data_block(content: bytes, schema_text: str) -> pa.Table:
    """Raises `ValueError` for damage."""
    version, count = struct.unpack_from(">ii", content) if len(content) >= 8 else (0, 0)
    if version not in _BLOCK_VERSIONS or not 0 <= count <= len(content):
        raise ValueError("not an Avro data block")
    # Each record follows its length. Declared as a field, that makes the block plain Avro.
    schema = json.loads(schema_text)
    length = {"name": _LENGTH, "type": {"type": "fixed", "name": _LENGTH, "size": 4}}
    schema["fields"] = [length, *schema["fields"]]
    records = memoryview(content)[8:]
    rows = decode_records(records, count, schema)
    if 4 * count + _sum_of_lengths(rows) != len(records):
        raise ValueError("the Avro records are not as long as declared")
    return rows.drop_columns(_LENGTH)


def decode_records(
    data: bytes | memoryview,
    count: int,
    schema: dict[str, Any],
    adjust: Callable[[pa.Schema], pa.Schema] | None = None,
) -> pa.Table:
    """Records laid end to end. `adjust` may correct the Arrow schema that is inferred."""
    if _relay:
        stream = _relay.call(_decode_to_stream, bytes(data), count, schema, adjust)
        return pa.ipc.open_stream(stream).read_all()
    with using_temporary_directory(), tempfile.NamedTemporaryFile(suffix=".avro") as file:
        file.write(_container_head(schema))
        if count:
            # The decoder spins for ever on bytes that follow the last record it was promised.
            # So it is promised more than can be there, and stops with the batch that ends the data.
            file.writelines([_long(count + len(data)), _long(len(data)), data, _SYNC])
        file.flush()
        context = _context(batch_rows=max(1, count))
        try:
            frame = context.read_avro(file.name)
            if adjust:
                frame = context.read_avro(file.name, schema=adjust(frame.schema()))
            rows: pa.Table = frame.limit(count + 1).to_arrow_table()
        except BaseException as error:  # a Rust panic is no `Exception`
            if isinstance(error, KeyboardInterrupt | SystemExit | MemoryError):
                raise
            if refusal := _OS_ERROR.search(str(error)):
                reason = os.strerror(int(refusal[1]))
                raise StorageError(f"cannot run the Avro decoder: {reason}") from error
            os.stat(file.name)  # the decoder has its own words for a file that was removed
            raise ValueError("the Avro records cannot be decoded") from error
    if rows.num_rows != count:
        raise ValueError("the Avro records are not as many as declared")
    return rows


def _decode_to_stream(*arguments: Any) -> pa.Buffer:
    """In Arrow's own format, since `pickle` refuses some of the decoder's types."""
    rows, stream = decode_records(*arguments), pa.BufferOutputStream()
    with pa.ipc.new_stream(stream, rows.schema) as writer:
        writer.write_table(rows)
    return stream.getvalue()


def _sum_of_lengths(rows: pa.Table) -> int:
    lengths = rows[_LENGTH].combine_chunks().view(pa.uint32())
    return int(np.asarray(lengths).view(">u4").sum(dtype=np.int64))


def _context(batch_rows: int) -> Any:
    from datafusion import SessionConfig, SessionContext  # 20 MB, which many tables never need

    # One partition keeps the records in order.
    return SessionContext(SessionConfig().with_target_partitions(1).with_batch_size(batch_rows))


def _container_head(schema: dict[str, Any]) -> bytes:
    entries = {"avro.schema": json.dumps(schema).encode(), "avro.codec": b"null"}
    return b"Obj\x01" + _datum({"type": "map", "values": "bytes"}, entries) + _SYNC


def _long(value: int) -> bytes:
    return _datum("long", value)


def _datum(schema: Any, value: object) -> bytes:
    output = io.BytesIO()
    fastavro.schemaless_writer(output, schema, value)
    return output.getvalue()
