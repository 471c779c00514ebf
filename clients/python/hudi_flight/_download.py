"""The rows of one endpoint, over as many calls as it takes."""

from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, closing
from itertools import chain, count, islice

import pyarrow as pa

from hudi_flight._incoming import Incoming
from hudi_flight.errors import HudiFlightError, TransportError
from hudi_flight.retries import RetryPolicy, is_retryable

try:  # the same checksum, three times as fast; the server's package brings it
    from isal.isal_zlib import crc32
except ImportError:
    from zlib import crc32

Batches = Generator[pa.RecordBatch, None, None]


class Download:
    def __init__(
        self,
        call: Callable[[], AbstractContextManager[Incoming]],
        retries: RetryPolicy,
    ) -> None:
        self._call = call
        self._retries = retries
        self._reader: Incoming | None = None
        self._is_cancelled = False

    def cancel(self) -> None:
        """From any thread. The batches then end early, so they must no longer be used."""
        self._is_cancelled = True
        if reader := self._reader:
            reader.cancel()

    def with_restarts(self) -> Generator[pa.RecordBatch | None, None, None]:
        """None means that the call broke, and that the rows start over."""
        for restarts in count():
            first, rest = self._retries.run(self._begin)
            try:
                with closing(rest):
                    yield from chain(first, rest)
                return
            except HudiFlightError as error:
                if restarts == self._retries.max_retries or not is_retryable(error):
                    raise
            yield None

    def once_each(self) -> Batches:
        """After a break, the batches that were handed out are skipped, if the same ones come.

        They nearly always do, but the protocol promises no order, so a checksum decides.
        """
        given, seen = _Prefix(), _Prefix()
        with closing(self.with_restarts()) as batches:
            for batch in batches:
                if batch is None:
                    seen = _Prefix()
                elif seen.batches < given.batches:
                    seen.add(batch)
                    if seen.batches == given.batches and seen.checksum != given.checksum:
                        raise _cannot_resume()
                else:
                    seen = given
                    if self._retries.max_retries:
                        given.add(batch)
                    yield batch
        if seen.batches < given.batches:
            raise _cannot_resume()

    def _begin(self, _timeout: float | None) -> tuple[list[pa.RecordBatch], Batches]:
        batches = self._receive()
        return list(islice(batches, 1)), batches

    def _receive(self) -> Batches:
        if self._is_cancelled:
            return
        with self._call() as self._reader:
            if not self._is_cancelled:
                yield from (chunk.data for chunk in self._reader if chunk.data is not None)


class _Prefix:
    def __init__(self) -> None:
        self.batches = 0
        self.checksum = 0

    def add(self, batch: pa.RecordBatch) -> None:
        self.batches += 1
        self.checksum = crc32(batch.num_rows.to_bytes(8), self.checksum)
        for buffer in chain.from_iterable(column.buffers() for column in batch.columns):
            if buffer is not None:
                self.checksum = crc32(memoryview(buffer), self.checksum)


def _cannot_resume() -> TransportError:
    return TransportError(
        "the read broke midway, and its rows then came in another order, so it cannot go on; "
        "start it again"
    )
