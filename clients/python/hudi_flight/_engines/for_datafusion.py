"""A scan as DataFusion reads a pyarrow dataset: a partition for each fragment.

DataFusion trusts a fragment to filter, but words the filter as a pyarrow expression, which means
something else for NaN and for null in `NOT IN`. So it is evaluated here, by DataFusion's rules.
"""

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

from hudi_flight._download import Batches
from hudi_flight._engines.arrow_expressions import is_form_known, parse_arrow_expression
from hudi_flight._engines.pushdown import (
    ALL_ROWS,
    CallNode,
    ColumnNode,
    Node,
    PinnedScan,
    columns_of,
    operands,
)
from hudi_flight.errors import InvalidRequestError, UnsupportedError

pc: Any = pyarrow.compute  # the stubs cannot follow values of a type that is known only at run time

_KNOWN_RELEASE = "55."


def registrable(
    source: PinnedScan, partitions: int | None, context: datafusion.SessionContext
) -> Any:
    if partitions is None:
        partitions = max(1, min(len(source.parts), os.cpu_count() or 1))
    if partitions < 1:
        raise InvalidRequestError(f"`partitions` must be at least 1, not {partitions}")
    dataset = _Dataset(source, partitions)
    if datafusion.__version__.startswith(_KNOWN_RELEASE) and is_form_known():
        return dataset
    # Other releases may have other rules. No filter passes a limit, so they keep theirs.
    return context.read_table(dataset).limit(ALL_ROWS).into_view()


class _Dataset(pyarrow.dataset.Dataset):
    """Only DataFusion may hold one, since the inherited methods have no native dataset behind."""

    def __init__(self, source: PinnedScan, partitions: int) -> None:
        self._source = source
        self._partitions = partitions

    @property
    def schema(self) -> pa.Schema:
        return self._source.schema

    def scanner(self, **options: Any) -> "_Scanner":  # type: ignore[override]
        return _Fragment(self._source).scanner(**options)

    def get_fragments(self, filter: Any = None) -> "Iterator[_Fragment]":
        parts, count = self._source.parts, self._partitions
        return (_Fragment(replace(self._source, parts=parts[n::count])) for n in range(count))


@dataclass(frozen=True)
class _Fragment:
    source: PinnedScan

    def scanner(
        self,
        schema: pa.Schema | None = None,
        columns: Sequence[str] | None = None,
        filter: Any = None,
        batch_size: int | None = None,
    ) -> "_Scanner":
        condition = pa.scalar(True) if filter is None else parse_arrow_expression(filter)
        names = self.source.schema.names if columns is None else list(columns)
        return _Scanner(self.source, names, condition)


@dataclass(frozen=True)
class _Scanner:
    source: PinnedScan
    columns: list[str]
    condition: Node

    @property
    def projected_schema(self) -> pa.Schema:
        return pa.schema([self.source.schema.field(name) for name in self.columns])

    def to_batches(self) -> Batches:
        needed = [*self.columns, *columns_of(self.condition)]
        with closing(self.source.batches(needed, self.condition)) as batches:
            for batch in batches:
                mask = _evaluate(self.condition, batch)
                if not isinstance(mask, pa.Scalar):
                    yield batch.filter(mask).select(self.columns)
                elif mask.as_py():
                    yield batch.select(self.columns)


def _evaluate(node: Node, rows: pa.RecordBatch) -> Any:
    match node:
        case None:
            raise UnsupportedError("this DataFusion or pyarrow words filters in an unknown way")
        case ColumnNode((name, *fields)):
            return reduce(pc.struct_field, ([field] for field in fields), rows.column(name))
        case CallNode("and_kleene" | "or_kleene" as name):
            return reduce(getattr(pc, name), (_evaluate(one, rows) for one in operands(name, node)))
        case CallNode("is_in", (operand, pa.Array() as members)):
            return _is_in(_evaluate(operand, rows), members)
        case CallNode(name, arguments):
            values = [_evaluate(argument, rows) for argument in arguments]
            floats = [one.type for one in values if pa.types.is_floating(one.type)]
            if floats and len(values) == 2:
                values = [_ranks(_without_minus_zero(one.cast(floats[0]))) for one in values]
            return pc.call_function(name, values)
    return node


def _is_in(values: Any, members: Any) -> Any:
    if pa.types.is_floating(values.type):
        values, members = _ranks(values), _ranks(members.cast(values.type))
    otherwise = pa.scalar(None if members.null_count else False, pa.bool_())
    found = pc.if_else(pc.is_in(values, members), True, otherwise)
    return pc.if_else(values.is_valid(), found, None)


def _without_minus_zero(floats: Any) -> Any:
    zero = pa.scalar(0.0, floats.type)
    return pc.if_else(pc.equal(floats, zero), zero, floats)


def _ranks(floats: Any) -> Any:
    """Integers in IEEE 754's total order, where a NaN is above or below all by its sign."""
    if isinstance(floats, pa.Scalar):
        return _ranks(pa.array([floats]))[0]
    bits = floats.view(pa.int32() if floats.type == pa.float32() else pa.int64())
    magnitude = pa.scalar(2 ** (floats.type.bit_width - 1) - 1, bits.type)
    return pc.if_else(pc.less(bits, 0), pc.bit_wise_xor(bits, magnitude), bits)
