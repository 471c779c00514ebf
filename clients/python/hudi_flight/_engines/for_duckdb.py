"""A scan as a DuckDB table.

The scan poses as a pyarrow dataset. DuckDB asks it for a scanner with some columns and a filter,
and trusts the scanner to apply the whole filter.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.dataset

from hudi_flight._download import BatchGenerator
from hudi_flight._engines.arrow_expressions import parse_arrow_expression
from hudi_flight._engines.pushdown import ALL_ROWS, PinnedScan, list_columns

_TESTED_RELEASE = "2.0.1"


def to_duckdb_table(scan: PinnedScan, connection: duckdb.DuckDBPyConnection) -> object:
    """Return the object to register, with as much pushdown as this DuckDB safely allows."""
    dataset = _DuckDbDataset(scan)
    if duckdb.__version__ == _TESTED_RELEASE:
        return _accept_float_bounds(dataset)
    if duckdb.__version__.startswith("2."):
        return dataset
    # The filters that DuckDB 1 pushes would lose NaN rows, and a later release is unknown. DuckDB
    # pushes no filter through a limit, so this makes it apply them itself.
    return connection.from_arrow(dataset).limit(ALL_ROWS)


def _accept_float_bounds(dataset: _DuckDbDataset) -> object:
    """Wrap the dataset so that DuckDB also pushes filters such as `fare > 10`.

    It withholds those from datasets, which prune NaN wrongly. Ours does not. The interface is
    private, so it is used only in the release that the tests cover.
    """
    from duckdb._sources import nodes, to_arrow
    from duckdb._sources.pyarrow import DatasetSource

    class FloatFilterSource(DatasetSource):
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

    return FloatFilterSource(dataset)


class _DuckDbDataset(pyarrow.dataset.Dataset):
    """A dataset for DuckDB alone: its inherited methods have no native dataset behind them."""

    def __init__(self, scan: PinnedScan) -> None:
        self._scan = scan

    @property
    def schema(self) -> pa.Schema:
        return self._scan.schema

    def scanner(  # type: ignore[override]
        self, columns: Sequence[str] | None = None, filter: Any = None
    ) -> _DuckDbScanner:
        return _DuckDbScanner(self._scan, self.schema.names if columns is None else columns, filter)


@dataclass(frozen=True)
class _DuckDbScanner:
    """Fetches and filters the rows of one query. Arrow's scanner would read ahead without end."""

    scan: PinnedScan
    columns: Sequence[str]
    filter: Any

    def to_reader(self) -> pa.RecordBatchReader:
        schema = pa.schema([self.scan.schema.field(name) for name in self.columns])
        return pa.RecordBatchReader.from_batches(schema, self._batches())

    def _batches(self) -> BatchGenerator:
        if self.filter is None:
            yield from self.scan.batches(self.columns)
            return
        condition = parse_arrow_expression(self.filter)
        needed = None if condition is None else [*self.columns, *list_columns(condition)]
        with closing(self.scan.batches(needed, condition)) as batches:
            for batch in batches:
                matching = pa.Table.from_batches([batch]).filter(self.filter)
                yield from matching.select(list(self.columns)).to_batches()
