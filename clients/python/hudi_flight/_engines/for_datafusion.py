"""A scan as a DataFusion table. The scan poses as a pyarrow dataset.

DataFusion trusts each fragment of a dataset to apply the whole filter. It gives the filter as a
pyarrow expression, which pyarrow would evaluate differently for NaN, and for null in `NOT IN`. So
it is evaluated here, by DataFusion's rules.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import datafusion
import pyarrow as pa
import pyarrow.compute
import pyarrow.dataset

from hudi_flight._download import BatchGenerator
from hudi_flight._engines.arrow_expressions import is_format_known, parse_arrow_expression
from hudi_flight._engines.pushdown import (
    ALL_ROWS,
    CallNode,
    ColumnNode,
    FilterNode,
    PinnedScan,
    list_columns,
    list_terms,
)
from hudi_flight.errors import InvalidRequestError, UnsupportedError

pc: Any = pyarrow.compute  # the stubs cannot follow values of a type that is known only at run time

_TESTED_RELEASE = "55."


def to_datafusion_table(
    scan: PinnedScan, partitions: int | None, context: datafusion.SessionContext
) -> Any:
    """Return the object to register, with as much pushdown as this DataFusion safely allows."""
    if partitions is None:
        partitions = max(1, min(len(scan.parts), os.cpu_count() or 1))
    if partitions < 1:
        raise InvalidRequestError(f"`partitions` must be at least 1, not {partitions}")
    dataset = _DataFusionDataset(scan, partitions)
    if datafusion.__version__.startswith(_TESTED_RELEASE) and is_format_known():
        return dataset
    # Other releases may have other rules. DataFusion pushes no filter through a limit, so this
    # makes it apply them itself.
    return context.read_table(dataset).limit(ALL_ROWS).into_view()


class _DataFusionDataset(pyarrow.dataset.Dataset):
    """A dataset for DataFusion alone: its inherited methods have no native dataset behind them."""

    def __init__(self, scan: PinnedScan, partitions: int) -> None:
        self._scan = scan
        self._partitions = partitions

    @property
    def schema(self) -> pa.Schema:
        return self._scan.schema

    def scanner(self, **options: Any) -> _DataFusionScanner:  # type: ignore[override]
        return _Fragment(self._scan).scanner(**options)

    def get_fragments(self, filter: Any = None) -> Iterator[_Fragment]:
        parts, count = self._scan.parts, self._partitions
        return (_Fragment(replace(self._scan, parts=parts[n::count])) for n in range(count))


@dataclass(frozen=True)
class _Fragment:
    """The endpoints that one of DataFusion's partitions reads."""

    scan: PinnedScan

    def scanner(
        self,
        schema: pa.Schema | None = None,
        columns: Sequence[str] | None = None,
        filter: Any = None,
        batch_size: int | None = None,
    ) -> _DataFusionScanner:
        condition = pa.scalar(True) if filter is None else parse_arrow_expression(filter)
        names = self.scan.schema.names if columns is None else list(columns)
        return _DataFusionScanner(self.scan, names, condition)


@dataclass(frozen=True)
class _DataFusionScanner:
    """Fetches and filters one fragment's rows for one query."""

    scan: PinnedScan
    columns: list[str]
    condition: FilterNode

    @property
    def projected_schema(self) -> pa.Schema:
        return pa.schema([self.scan.schema.field(name) for name in self.columns])

    def to_batches(self) -> BatchGenerator:
        needed = [*self.columns, *list_columns(self.condition)]
        with closing(self.scan.batches(needed, self.condition)) as batches:
            for batch in batches:
                mask = _evaluate(self.condition, batch)
                if not isinstance(mask, pa.Scalar):
                    yield batch.filter(mask).select(self.columns)
                elif mask.as_py():
                    yield batch.select(self.columns)


def _evaluate(node: FilterNode, rows: pa.RecordBatch) -> Any:
    """Evaluate a filter on rows, as DataFusion would."""
    match node:
        case None:
            raise UnsupportedError(
                "this DataFusion or pyarrow words filters in a way that is not known; give the "
                "filter to the scan, and register its result"
            )
        case ColumnNode((name, *fields)):
            return reduce(pc.struct_field, ([field] for field in fields), rows.column(name))
        case CallNode("and_kleene" | "or_kleene" as name):
            return reduce(
                getattr(pc, name), (_evaluate(one, rows) for one in list_terms(name, node))
            )
        case CallNode("is_in", (operand, pa.Array() as members)):
            return _is_in(_evaluate(operand, rows), members)
        case CallNode(name, arguments):
            values = [_evaluate(argument, rows) for argument in arguments]
            floats = [one.type for one in values if pa.types.is_floating(one.type)]
            if floats and len(values) == 2:
                values = [
                    _to_total_order(_without_minus_zero(one.cast(floats[0]))) for one in values
                ]
            return pc.call_function(name, values)
    return node


def _is_in(values: Any, members: Any) -> Any:
    """Evaluate IN by SQL's rules: a miss is null if the list holds a null."""
    if pa.types.is_floating(values.type):
        values, members = _to_total_order(values), _to_total_order(members.cast(values.type))
    otherwise = pa.scalar(None if members.null_count else False, pa.bool_())
    found = pc.if_else(pc.is_in(values, members), True, otherwise)
    return pc.if_else(values.is_valid(), found, None)


def _without_minus_zero(floats: Any) -> Any:
    zero = pa.scalar(0.0, floats.type)
    return pc.if_else(pc.equal(floats, zero), zero, floats)


def _to_total_order(floats: Any) -> Any:
    """Map floats to integers in IEEE 754's total order, which places a NaN by its sign."""
    if isinstance(floats, pa.Scalar):
        return _to_total_order(pa.array([floats]))[0]
    bits = floats.view(pa.int32() if floats.type == pa.float32() else pa.int64())
    magnitude = pa.scalar(2 ** (floats.type.bit_width - 1) - 1, bits.type)
    return pc.if_else(pc.less(bits, 0), pc.bit_wise_xor(bits, magnitude), bits)
