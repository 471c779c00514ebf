"""The messages of one DoGet, which any thread can put an end to."""

from threading import RLock
from typing import Self

from pyarrow import flight

from hudi_flight._forks import check_not_inherited, grpc_users, is_inherited


class Incoming:
    """The only holder of Arrow's reader.

    A reader that is merely cancelled keeps its connection open, and a server that is closing can
    wait for that for ever.
    """

    def __init__(self, reader: flight.FlightStreamReader) -> None:
        self._reader: flight.FlightStreamReader | None = reader
        self._reading = RLock()
        grpc_users.add(self)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> flight.FlightStreamChunk:
        check_not_inherited()
        with self._reading:
            if self._reader is None:
                raise flight.FlightCancelledError("the read was cancelled")
            return self._reader.read_chunk()

    def cancel(self) -> None:
        if is_inherited():
            return
        if reader := self._reader:
            reader.cancel()
        with self._reading:
            self._reader = None
