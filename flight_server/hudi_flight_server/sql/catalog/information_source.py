"""Feeding DuckDB from `information_schema`, as `pushdown` does from the engine's scans."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa
from duckdb._sources import ArrowScanSource
from duckdb._sources.nodes import Binary, Col, In, Lit, Node

from hudi_flight_server.sql.pushdown import QueryScans
from hudi_flight_server.sql.resolver import InformationUse

_COMPARISONS = {"=": operator.eq, ">=": operator.ge, "<": operator.lt}
"""DuckDB makes a range of `LIKE 'prefix%'`."""


class InformationSource(ArrowScanSource):
    """One of those tables as DuckDB scans it. The overridden methods are DuckDB's interface.

    It takes the conditions on names. With no `scans`, the query is only being planned.
    """

    schema_is_stable = True

    def __init__(self, use: InformationUse, scans: QueryScans | None) -> None:
        super().__init__(use)
        self._use = use
        self._scans = scans

    def __arrow_c_schema__(self) -> object:
        return self._use.schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self.stream(None, ())[0]

    def accepts(self, predicate: Node) -> bool:
        """Decide whether a condition is one that `_matches` tests, on the listed columns alone."""
        match predicate:
            case Binary(op="AND", left=left, right=right):
                return self.accepts(left) and self.accepts(right)
            case Binary(op=op, left=Col(parts=(name,)), right=Lit(value=str())):
                return op in _COMPARISONS and name in self._use.table.listed
            case In(operand=Col(parts=(name,)), values=values):
                return name in self._use.table.listed and all(isinstance(v, Lit) for v in values)
        return False

    def stream(self, columns: Sequence[int] | None, filters: Sequence[Node]) -> tuple[object, bool]:
        schema = self._use.schema
        if columns is not None:
            schema = pa.schema([schema.field(number) for number in columns])
        reader: Any = pa.RecordBatchReader.from_batches(schema, self._read(schema.names, filters))
        return reader.__arrow_c_stream__(), True

    def _read(self, columns: list[str], filters: Sequence[Node]) -> Iterator[pa.RecordBatch]:
        if self._scans is None:
            return
        table, listing = self._use.table, self._use.listing
        try:
            with listing.during_query():
                rows = table.read(listing, columns, lambda row: _matches(filters, row))
        except Exception as error:
            self._scans.failure = self._scans.failure or error
            raise
        yield from rows.to_batches()


def _matches(conditions: Sequence[Node], row: Mapping[str, Any]) -> bool:
    for condition in conditions:
        match condition:
            case Binary(op="AND", left=left, right=right):
                holds = _matches([left, right], row)
            case Binary(op=op, left=Col(parts=(name,)), right=Lit(value=str(value))):
                holds = name in row and _COMPARISONS[op](row[name], value)
            case In(operand=Col(parts=(name,)), values=values):
                holds = name in row and row[name] in [v.value for v in values if isinstance(v, Lit)]
            case _:
                raise AssertionError("a condition that was not accepted")
        if not holds:
            return False
    return True
