"""Decoding the Avro data blocks of log files, which tables of version 6 and Spark's tables have.

The decoding is DataFusion's, in native code. The engine uses DataFusion for nothing else, and
works around two of its limits here:

- It reads only whole Avro files, so each block is copied into a temporary one.
- Its threads are lost in a fork, and it cannot start them again. So if it was loaded before a
  fork, the child sends its blocks to a fresh Python process, the `_DecoderProcess`.
"""

from __future__ import annotations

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
from contextlib import suppress
from typing import Any

import fastavro
import numpy as np
import pyarrow as pa

from hudi_flight_engine.errors import StorageError, using_temporary_directory
from hudi_flight_engine.runtime.forking import never_free
from hudi_flight_engine.runtime.spill import serialize_table

_SYNC_MARKER = bytes(16)
_LENGTH_FIELD = "_hoodie_record_length"
_BLOCK_VERSIONS = (1, 2, 3)
_OS_ERROR = re.compile(r"(?:\(os error |\bOs \{ code: )(\d+)")
"""How Rust spells an error of the operating system. DataFusion passes on only the text."""
_DECODER_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as m; m._serve()"

_decoder_process: _DecoderProcess | None = None
"""Set only in a forked child that cannot use DataFusion itself."""


def decode_data_block(content: bytes, schema_text: str) -> pa.Table:
    """Decode the content of an Avro data block. Raises `ValueError` for damage."""
    if _decoder_process:
        return _decoder_process.decode(content, schema_text)
    version, count = struct.unpack_from(">ii", content) if len(content) >= 8 else (0, 0)
    if version not in _BLOCK_VERSIONS or not 0 <= count <= len(content):
        raise ValueError("not an Avro data block")
    # Each record follows its length. Declared as a field, that makes the block plain Avro.
    schema = json.loads(schema_text)
    length = {"name": _LENGTH_FIELD, "type": {"type": "fixed", "name": _LENGTH_FIELD, "size": 4}}
    schema["fields"] = [length, *schema["fields"]]
    records = memoryview(content)[8:]
    rows = _decode_records(records, count, schema)
    if 4 * count + _sum_lengths(rows) != len(records):
        raise ValueError("the Avro records are not as long as declared")
    return rows.drop_columns(_LENGTH_FIELD)


def _decode_records(data: memoryview, count: int, schema: dict[str, Any]) -> pa.Table:
    """Decode records that lie end to end."""
    with using_temporary_directory(), tempfile.NamedTemporaryFile(suffix=".avro") as file:
        file.write(_encode_file_header(schema))
        if count:
            # The decoder spins for ever on bytes that follow the last record it was promised.
            # So it is promised more than can be there, and stops with the batch that ends the data.
            sizes = _encode("long", count + len(data)) + _encode("long", len(data))
            file.writelines([sizes, data, _SYNC_MARKER])
        file.flush()
        session = _open_session(batch_rows=max(1, count))
        try:
            rows: pa.Table = session.read_avro(file.name).limit(count + 1).to_arrow_table()
        except BaseException as error:  # a Rust panic is no `Exception`
            if isinstance(error, KeyboardInterrupt | SystemExit | MemoryError):
                raise
            if refusal := _OS_ERROR.search(str(error)):
                reason = os.strerror(int(refusal[1]))
                raise StorageError(f"cannot run the Avro decoder: {reason}") from error
            os.stat(file.name)  # raises if the file was removed, which is no damage to the table
            raise ValueError("the Avro records cannot be decoded") from error
    if rows.num_rows != count:
        raise ValueError("the Avro records are not as many as declared")
    return rows


def _open_session(batch_rows: int) -> Any:
    from datafusion import SessionConfig, SessionContext  # 20 MB, which many tables never need

    # One partition keeps the records in order.
    return SessionContext(SessionConfig().with_target_partitions(1).with_batch_size(batch_rows))


def _sum_lengths(rows: pa.Table) -> int:
    lengths = rows[_LENGTH_FIELD].combine_chunks().view(pa.uint32())
    return int(np.asarray(lengths).view(">u4").sum(dtype=np.int64))


def _encode_file_header(schema: dict[str, Any]) -> bytes:
    entries = {"avro.schema": json.dumps(schema).encode(), "avro.codec": b"null"}
    return b"Obj\x01" + _encode({"type": "map", "values": "bytes"}, entries) + _SYNC_MARKER


def _encode(schema: Any, value: object) -> bytes:
    output = io.BytesIO()
    fastavro.schemaless_writer(output, schema, value)
    return output.getvalue()


class _DecoderProcess:
    """A separate Python process that runs `decode_data_block` for a forked one.

    It starts with the first block, and ends when this process does. Blocks and answers are pickled
    over its standard input and output.
    """

    def __init__(self) -> None:
        self._process: Any = None
        self._lock = threading.Lock()

    def decode(self, content: bytes, schema_text: str) -> pa.Table:
        with self._lock:
            try:
                answer = self._exchange((bytes(content), schema_text))
            except BaseException as error:
                self._kill()  # or the next call would get this one's answer
                if isinstance(error, Exception) and not isinstance(error, MemoryError):
                    raise StorageError("the process that decodes Avro has failed") from error
                raise
        if isinstance(answer, Exception):
            raise answer
        return pa.ipc.open_stream(answer).read_all()

    def _exchange(self, request: object) -> Any:
        if self._process is None:
            command, pipe = [sys.executable, "-c", _DECODER_PROGRAM, *sys.path], subprocess.PIPE
            # In a session of its own, so that Ctrl-C reaches only the caller.
            self._process = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, start_new_session=True
            )
            never_free(self._process)  # a further child must not flush half a request
        pickle.dump(request, self._process.stdin)
        self._process.stdin.flush()
        return pickle.load(self._process.stdout)

    def _kill(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(OSError), process:
                process.kill()


def _serve() -> None:
    """Answer each block with its rows or an exception. This is the decoder process's program."""
    with suppress(EOFError, BrokenPipeError):
        while True:
            content, schema_text = pickle.load(sys.stdin.buffer)
            answer: pa.Buffer | Exception
            try:
                # In Arrow's own format, since `pickle` refuses some of the decoder's types.
                answer = serialize_table(decode_data_block(content, schema_text))
            except Exception as error:
                answer = error
            pickle.dump(answer, sys.stdout.buffer)
            sys.stdout.buffer.flush()


def _choose_decoder_after_fork() -> None:
    global _decoder_process
    _decoder_process = _DecoderProcess() if "datafusion" in sys.modules else None


os.register_at_fork(after_in_child=_choose_decoder_after_fork)
