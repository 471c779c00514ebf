"""The Avro data blocks of log files, which tables of version 6 and Spark's tables have.

Decoding is done by DataFusion, in native code. The engine uses DataFusion for nothing else, and
works around two of its limits here:

- It reads only whole Avro files, so each block is copied into a temporary one.
- Its threads are lost in a fork, and it cannot start them again. So if it was loaded before a
  fork, the child sends its blocks to a fresh Python process, the `_DecoderProcess`.

Encoding takes one column at a time, with no Python per value. Each column becomes an array with the
Avro bytes of each value, and a record joins those of its fields.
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
import pyarrow.compute as pc

from hudi_flight_engine.arrow.arrays import AnyArray
from hudi_flight_engine.arrow.binary import (
    binary_from_lengths,
    concat_values,
    join_binary,
    value_offsets,
)
from hudi_flight_engine.errors import StorageError, using_temporary_directory
from hudi_flight_engine.runtime.forking import never_free
from hudi_flight_engine.runtime.spill import serialize_table

_SYNC_MARKER = bytes(16)
_LENGTH_FIELD = "_hoodie_record_length"
_READABLE_VERSIONS = (1, 2, 3)
_OS_ERROR = re.compile(r"(?:\(os error |\bOs \{ code: )(\d+)")
"""How Rust prints an error of the operating system. DataFusion passes on only the text."""
_DECODER_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as m; m._serve()"

_decoder_process: _DecoderProcess | None = None
"""Set only in a forked child that cannot use DataFusion itself."""

_WRITTEN_VERSION = 3
_STEP_ROWS = 1 << 14
_MAX_VARINT_BYTES = 10
_DECIMAL_BYTES = 16


# Decoding


def decode_data_block(content: bytes, schema_text: str) -> pa.Table:
    """Decode the content of an Avro data block. Raises `ValueError` for damage."""
    if _decoder_process:
        return _decoder_process.decode(content, schema_text)
    version, count = struct.unpack_from(">ii", content) if len(content) >= 8 else (0, 0)
    if version not in _READABLE_VERSIONS or not 0 <= count <= len(content):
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
            sizes = _encode_one("long", count + len(data)) + _encode_one("long", len(data))
            file.writelines([sizes, data, _SYNC_MARKER])
        file.flush()
        session = _open_datafusion(batch_rows=max(1, count))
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


def _open_datafusion(batch_rows: int) -> Any:
    from datafusion import SessionConfig, SessionContext  # 20 MB, which many tables never need

    # One partition keeps the records in order.
    return SessionContext(SessionConfig().with_target_partitions(1).with_batch_size(batch_rows))


def _sum_lengths(rows: pa.Table) -> int:
    lengths = rows[_LENGTH_FIELD].combine_chunks().view(pa.uint32())
    return int(np.asarray(lengths).view(">u4").sum(dtype=np.int64))


def _encode_file_header(schema: dict[str, Any]) -> bytes:
    entries = {"avro.schema": json.dumps(schema).encode(), "avro.codec": b"null"}
    return b"Obj\x01" + _encode_one({"type": "map", "values": "bytes"}, entries) + _SYNC_MARKER


def _encode_one(schema: Any, value: object) -> bytes:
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


# Encoding


def encode_data_block(rows: pa.Table, schema_text: str) -> bytes:
    """Encode the content of an Avro data block.

    The rows must have the types that files hold, and no null where the schema allows none.
    """
    named: dict[str, Any] = {}
    schema = fastavro.parse_schema(json.loads(schema_text), named)
    parts = [struct.pack(">ii", _WRITTEN_VERSION, rows.num_rows)]
    for batch in rows.to_batches(_STEP_ROWS):
        records = _encode_column(batch.to_struct_array(), schema, named)
        lengths = np.diff(value_offsets(records)).astype(">i4")
        parts.append(
            concat_values(
                join_binary([_matrix_to_binary(lengths.view(np.uint8).reshape(-1, 4)), records])
            )
        )
    return b"".join(parts)


def encode_values(values: AnyArray) -> pa.LargeBinaryArray:
    """Return the Avro bytes of numbers, times, booleans, text or bytes, which have no nulls."""
    array: Any = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
    if array.type in (pa.string(), pa.large_binary()):
        return join_binary([encode_values(pc.binary_length(array)), array.cast(pa.large_binary())])
    if pa.types.is_floating(array.type):
        width = array.type.byte_width
        data = array.to_numpy().astype(f"<f{width}").view(np.uint8)
        return binary_from_lengths(data, np.full(len(array), width))
    if pa.types.is_boolean(array.type):
        return binary_from_lengths(array.cast(pa.uint8()).to_numpy(), np.ones(len(array), np.int64))
    if pa.types.is_temporal(array.type):
        array = array.view(pa.int32() if array.type.bit_width == 32 else pa.int64())
    return _encode_varints(array.to_numpy().astype(np.int64))


def _encode_column(values: Any, schema: Any, named: dict[str, Any]) -> pa.LargeBinaryArray:
    """Return the Avro bytes of each value of any type. `named` holds the schema's named types."""
    if len(values) == 0 or schema == "null":
        return _zeros(np.zeros(len(values), np.int64))
    if isinstance(schema, list):
        return _encode_union(values, schema, named)
    if isinstance(schema, str):
        schema = named.get(schema, {"type": schema})

    match schema["type"]:
        case "record":
            fields = schema["fields"]
            return join_binary(
                [_encode_column(values.field(f["name"]), f["type"], named) for f in fields]
            )
        case "array":
            return _encode_collections(
                values, _encode_column(_flatten_items(values), schema["items"], named)
            )
        case "map":
            keys, items = _flatten_items(values).flatten()
            entries = join_binary(
                [encode_values(keys), _encode_column(items, schema["values"], named)]
            )
            return _encode_collections(values, entries)
        case "enum":
            return encode_values(pc.index_in(values, value_set=pa.array(schema["symbols"])))
        case "fixed":
            return _to_raw_bytes(values, schema["size"])
        case "bytes":
            return encode_values(_to_raw_bytes(values, _DECIMAL_BYTES))
        case _:
            return encode_values(values)


def _encode_union(values: Any, branches: list[Any], named: dict[str, Any]) -> pa.LargeBinaryArray:
    """Encode a union of one type, with or without null."""
    number = next((n for n, branch in enumerate(branches) if branch != "null"), 0)
    present = join_binary(
        [bytes([2 * number]), _encode_column(values.drop_null(), branches[number], named)]
    )
    if not values.null_count:
        return present
    null = pa.array([bytes([2 * branches.index("null")])], pa.large_binary())
    is_valid = np.asarray(values.is_valid())
    sources = np.where(is_valid, np.cumsum(is_valid), 0)
    mixed: Any = pa.concat_arrays([null, present])
    spread: pa.LargeBinaryArray = mixed.take(pa.array(sources))
    return spread


def _flatten_items(collections: Any) -> Any:
    return collections.values[collections.offsets[0].as_py() : collections.offsets[-1].as_py()]


def _encode_collections(values: Any, items: pa.LargeBinaryArray) -> pa.LargeBinaryArray:
    """Encode arrays or maps: a count, the items and a zero; or, if empty, the count alone."""
    starts = np.asarray(values.offsets) - values.offsets[0].as_py()
    counts = np.diff(starts)
    contents = binary_from_lengths(concat_values(items), np.diff(value_offsets(items)[starts]))
    return join_binary([encode_values(pa.array(counts)), contents, _zeros(counts > 0)])


def _to_raw_bytes(values: Any, decimal_size: int) -> pa.LargeBinaryArray:
    """Return binary values as they are, and decimals as big-endian numbers of this size."""
    if not pa.types.is_decimal(values.type):
        as_is: pa.LargeBinaryArray = values.cast(pa.large_binary())
        return as_is
    width = values.type.byte_width
    little_endian = np.frombuffer(
        values.buffers()[1], np.uint8, width * len(values), width * values.offset
    ).reshape(-1, width)
    signs = (little_endian[:, -1:] >> 7) * np.uint8(0xFF)
    extended = np.hstack([little_endian, np.repeat(signs, max(0, decimal_size - width), axis=1)])
    return _matrix_to_binary(extended[:, decimal_size - 1 :: -1])


def _matrix_to_binary(matrix: Any) -> pa.LargeBinaryArray:
    """Make a value of each row of a matrix of bytes."""
    return binary_from_lengths(matrix.tobytes(), np.full(len(matrix), matrix.shape[1]))


def _zeros(lengths: Any) -> pa.LargeBinaryArray:
    """Make values that consist of this many zero bytes each."""
    return binary_from_lengths(bytes(int(lengths.sum())), lengths)


def _encode_varints(numbers: np.ndarray[Any, np.dtype[np.int64]]) -> pa.LargeBinaryArray:
    zigzag = ((numbers << 1) ^ (numbers >> 63)).view(np.uint64)
    shifts = np.arange(_MAX_VARINT_BYTES, dtype=np.uint64) * np.uint64(7)
    needed = max(1, -(-int(zigzag.max(initial=0)).bit_length() // 7))
    rest = zigzag[:, None] >> shifts[:needed]
    digits = (rest & np.uint64(0x7F)).astype(np.uint8)
    digits[rest > 0x7F] |= 0x80
    used = rest > 0
    used[:, 0] = True
    return binary_from_lengths(digits[used], used.sum(axis=1))
