"""A scan as DuckDB reads a pyarrow dataset: it asks for a scanner, and trusts it to filter."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.dataset

from hudi_flight._download import Batches
from hudi_flight._engines.arrow_expressions import parse_arrow_expression
from hudi_flight._engines.pushdown import ALL_ROWS, PinnedScan, columns_of

_KNOWN_RELEASE = "2.0.1"


def registrable(source: PinnedScan, connection: duckdb.DuckDBPyConnection) -> object:
    dataset = _Dataset(source)
    if duckdb.__version__ == _KNOWN_RELEASE:
        return _with_float_bounds(dataset)
    if duckdb.__version__.startswith("2."):
        return dataset
    # DuckDB 1 words filters so that they lose NaN. No filter passes a limit.
    return connection.from_arrow(dataset).limit(ALL_ROWS)


def _with_float_bounds(dataset: "_Dataset") -> object:
    """DuckDB keeps `fare > 10` from datasets, which prune NaN wrongly. This one does not.

    The interface is private, so it is used only in the release that the tests cover.
    """
    from duckdb._sources import nodes, to_arrow
    from duckdb._sources.pyarrow import DatasetSource

    class Accepting(DatasetSource):
        schema_is_stable = True

        def __arrow_c_stream__(self, requested_schema: object = None) -> object:
            """Without this, `register` does not take the object for Arrow data."""
            return self.stream(None, ())[0]

        def accepts(self, predicate: nodes.Node) -> bool:
            try:
                to_arrow.to_arrow(predicate, dataset.schema)
            except nodes.Untranslatable:
                return False
            return True

    return Accepting(dataset)


class _Dataset(pyarrow.dataset.Dataset):
    """Only DuckDB may hold one, since the inherited methods have no native dataset behind them."""

    def __init__(self, source: PinnedScan) -> None:
        self._source = source

    @property
    def schema(self) -> pa.Schema:
        return self._source.schema

    def scanner(  # type: ignore[override]
        self, columns: Sequence[str] | None = None, filter: Any = None
    ) -> "_Scanner":
        return _Scanner(self._source, self.schema.names if columns is None else columns, filter)


@dataclass(frozen=True)
class _Scanner:
    """Arrow's own would read ahead without bound."""

    source: PinnedScan
    columns: Sequence[str]
    filter: Any

    def to_reader(self) -> pa.RecordBatchReader:
        schema = pa.schema([self.source.schema.field(name) for name in self.columns])
        return pa.RecordBatchReader.from_batches(schema, self._batches())

    def _batches(self) -> Batches:
        if self.filter is None:
            yield from self.source.batches(self.columns)
            return
        condition = parse_arrow_expression(self.filter)
        needed = None if condition is None else [*self.columns, *columns_of(condition)]
        with closing(self.source.batches(needed, condition)) as batches:
            for batch in batches:
                kept = pa.Table.from_batches([batch]).filter(self.filter)
                yield from kept.select(list(self.columns)).to_batches()
