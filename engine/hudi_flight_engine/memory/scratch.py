"""Rows moved to the temporary directory. The files have no name, so not even a crash leaves one."""

import mmap
import os
import tempfile
import threading
import weakref
from functools import partial

import pyarrow as pa

from hudi_flight_engine.errors import using_temporary_directory
from hudi_flight_engine.memory.rowset import Part, RowSet


class ScratchFile:
    """It lasts as long as any part of it is referred to."""

    def __init__(self) -> None:
        with using_temporary_directory(), tempfile.TemporaryFile(prefix="hudi-flight-") as file:
            self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        self.nbytes = 0
        self._lock = threading.Lock()

    def put(self, rows: pa.Table) -> Part:
        data = memoryview(_serialized(rows))
        with self._lock:
            start = self.nbytes
            self.nbytes += len(data)
        written = 0
        with using_temporary_directory():
            while written < len(data):
                written += os.pwrite(self._descriptor, data[written:], start + written)
        return Part(rows.num_rows, rows.nbytes, partial(self._read, start, len(data)))

    def spill(self, rows: RowSet) -> RowSet:
        return RowSet(tuple(map(self.put, rows)))

    def mapped(self) -> pa.Table:
        """The first part. Only the pages in use take memory, and only while the table is held."""
        with using_temporary_directory():
            mapping = mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ)
        return pa.ipc.open_stream(pa.py_buffer(mapping)).read_all()

    def _read(self, start: int, size: int) -> pa.Table:
        data = pa.allocate_buffer(size)
        done = 0
        with using_temporary_directory():
            while done < size:
                done += os.preadv(self._descriptor, [memoryview(data)[done:]], start + done)
        return pa.ipc.open_stream(data).read_all()


def _serialized(rows: pa.Table) -> pa.Buffer:
    """Measured first, since a buffer that grows is copied again and again."""

    def write(sink: pa.NativeFile) -> int:
        with pa.ipc.new_stream(sink, rows.schema) as writer:
            writer.write_table(rows)
        return sink.tell()

    data = pa.allocate_buffer(write(pa.MockOutputStream()))
    write(pa.FixedSizeBufferWriter(data))
    return data
