"""Several servers over one warehouse, any of which can take any call."""

import random
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, TypeVar

import pyarrow as pa
from pyarrow import flight

from hudi_flight._address import Address
from hudi_flight._results import Description
from hudi_flight._transport import Transport
from hudi_flight.errors import HudiFlightError
from hudi_flight.protocol.requests import PutRequest, ReadRequest, TableRequest
from hudi_flight.retries import RetryPolicy, backoff_delays

Result = TypeVar("Result")


@dataclass(frozen=True)
class ServerPool:
    """It holds no connection, so Spark can send it to its tasks. Every call is safe to repeat."""

    addresses: tuple[Address, ...]
    timeout: float | None = None
    """For one call to one server."""
    retries: int = 6
    """How many more times to go round all the servers."""

    def any_turn(self) -> int:
        """A turn says which server to ask first; consecutive ones mean different servers."""
        return random.randrange(len(self.addresses))

    def act(self, action: str, request: TableRequest) -> dict[str, Any]:
        return self._call(lambda server: server.act(action, request), self.any_turn())

    def describe(self, table: str) -> Description:
        return Description._from_json(self.act("describe", TableRequest(table=table)))

    def plan(self, request: ReadRequest) -> flight.FlightInfo:
        return self._call(lambda server: server.plan(request), self.any_turn())

    def stage(self, request: PutRequest, rows: pa.Table, turn: int) -> str:
        part: str = self._call(lambda server: server.write(request, rows), turn)["part"]
        return part

    def read(self, ticket: bytes, turn: int) -> Iterator[pa.RecordBatch]:
        """Rows come in no set order, so after the first batch only a new task can fail over."""

        def start(server: Transport) -> Iterator[pa.RecordBatch]:
            batches = server.read(flight.Ticket(ticket))
            return chain(list(islice(batches, 1)), batches)

        with ExitStack() as connections:
            yield from self._first_answer(start, turn, connections)

    def _call(self, call: Callable[[Transport], Result], turn: int) -> Result:
        with ExitStack() as connections:
            return self._first_answer(call, turn, connections)

    def _first_answer(
        self, call: Callable[[Transport], Result], turn: int, connections: ExitStack
    ) -> Result:
        count, waits, tries = len(self.addresses), backoff_delays(), 0
        while True:
            server = Transport(self.addresses[(turn + tries) % count], RetryPolicy(0, self.timeout))
            connections.enter_context(closing(server))
            try:
                return call(server)
            except HudiFlightError as error:
                tries += 1
                if not error.retryable or tries == count * (1 + self.retries):
                    raise
            if tries % count == 0:
                time.sleep(next(waits))


@dataclass(frozen=True)
class WriteTarget:
    """Where a write goes, and how. Each field holds only the options that were given."""

    table: str
    settings: Mapping[str, Any]
    """Those of `TableSettings`."""
    put: Mapping[str, Any]
    commit: Mapping[str, Any]
