"""Staged transactions: uploads from any number of processes, published as one commit."""

from contextlib import suppress
from typing import Self

from hudi_flight._arguments import Advance, to_advances
from hudi_flight._data import Data, convert_data_for_write
from hudi_flight._results import Description, WriteResult
from hudi_flight._transport import Transport
from hudi_flight.errors import HudiFlightError
from hudi_flight.protocol import requests
from hudi_flight.protocol.requests import Operation, SchemaStrategy


class Transaction:
    """A write that is uploaded in parts, and becomes visible as one commit.

    `Table.begin` opens one. A `with` block around that commits at its end, or aborts on an error.
    Other processes join with `Table.transaction(id)`, and send you the parts that they staged. A
    `with` block around a joined transaction neither commits nor aborts.

    Attributes:
        id: The transaction's id, by which other processes join it.
        parts: The parts that `commit` publishes, in order. Append those that other processes
            staged, since any that are not listed are thrown away.
    """

    def __init__(self, transport: Transport, table: str, id: str, *, begun_here: bool) -> None:
        self._transport = transport
        self._table = table
        self._ends_with_block = begun_here
        self.id = id
        self.parts: list[str] = []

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
        """Upload rows as one part, add it to `parts`, and return its name.

        `operation` is `append`, `upsert`, `delete`, `overwrite` or `overwrite_table`. All the parts
        of a transaction need the same operation and options, which mean what they do in `Table`.
        """
        request = requests.PutRequest(
            table=self._table,
            transaction=self.id,
            operation=operation,
            partial=partial,
            schema_strategy=schema_strategy,
            drop_unknown_columns=drop_unknown_columns,
        )
        rows = convert_data_for_write(data, request, self._describe_table)
        # A retry may leave a second copy of the part, which no commit will name.
        part: str = self._transport.write(request, rows)["part"]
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
        """Publish `parts` as one commit. A repeat returns the result of the first call.

        The arguments mean what they do for the writes of `Table`.
        """
        request = requests.CommitRequest(
            table=self._table,
            transaction=self.id,
            parts=self.parts,
            message=message,
            writer_id=writer_id,
            sequence=sequence,
            advance=to_advances(advance),
        )
        result = WriteResult._from_json(self._transport.run_action("commit", request))
        self._ends_with_block = False
        return result

    def abort(self) -> None:
        """End the transaction, and throw every part away."""
        self._transport.run_action(
            "abort", requests.AbortRequest(table=self._table, transaction=self.id)
        )
        self._ends_with_block = False

    def _describe_table(self) -> Description:
        request = requests.TableRequest(table=self._table)
        return Description._from_json(self._transport.run_action("describe", request))
