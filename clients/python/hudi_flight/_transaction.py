"""A staged transaction: parts from any process, published as one commit."""

from collections.abc import Callable
from contextlib import suppress
from typing import Self

from hudi_flight._arguments import Advance, to_moves
from hudi_flight._data import Data, rows_to_put
from hudi_flight._results import Description, WriteResult
from hudi_flight._transport import Transport
from hudi_flight.errors import HudiFlightError
from hudi_flight.protocol import requests
from hudi_flight.protocol.requests import Operation, SchemaStrategy


class Transaction:
    """Around `Table.begin`, a `with` block commits at its end, or aborts on an error.

    Around `Table.transaction` it does neither, since other processes may have parts to come.
    """

    def __init__(
        self,
        transport: Transport,
        table: str,
        describe: Callable[[], Description],
        id: str,
        *,
        begun_here: bool,
    ) -> None:
        self._transport = transport
        self._table = table
        self._describe = describe
        self._ends_with_block = begun_here
        self.id = id
        self.parts: list[str] = []
        """What `commit` publishes, in this order. Add those that other processes staged."""

    def __repr__(self) -> str:
        return f"Transaction({self.id!r} on {self._table!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        if not self._ends_with_block:
            return
        if failure is None:
            self.commit()
            return
        with suppress(HudiFlightError):  # the parts expire anyway; the first error matters more
            self.abort()

    def stage(
        self,
        operation: Operation,
        data: Data,
        *,
        partial: bool = False,
        schema_strategy: SchemaStrategy | None = None,
        drop_unknown_columns: bool = False,
    ) -> str:
        """Store rows for the commit, and add their part to `parts`."""
        request = requests.PutRequest(
            table=self._table,
            transaction=self.id,
            operation=operation,
            partial=partial,
            schema_strategy=schema_strategy,
            drop_unknown_columns=drop_unknown_columns,
        )
        # A retry may leave a second copy, which no commit will name.
        part: str = self._transport.write(request, rows_to_put(data, request, self._describe))[
            "part"
        ]
        self.parts.append(part)
        return part

    def commit(
        self,
        *,
        message: str | None = None,
        writer_id: str | None = None,
        sequence: int | None = None,
        advance: Advance | None = None,
    ) -> WriteResult:
        """Publish `parts` as one commit. A repeat returns the first result."""
        request = requests.CommitRequest(
            table=self._table,
            transaction=self.id,
            parts=self.parts,
            message=message,
            writer_id=writer_id,
            sequence=sequence,
            advance=to_moves(advance),
        )
        result = WriteResult._from_json(self._transport.act("commit", request))
        self._ends_with_block = False
        return result

    def abort(self) -> None:
        """Throw every part away."""
        self._transport.act("abort", requests.AbortRequest(table=self._table, transaction=self.id))
        self._ends_with_block = False
