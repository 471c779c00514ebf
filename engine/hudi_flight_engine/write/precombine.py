"""Planning a write of any size, a step's worth of rows at a time."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import numpy as np
import pyarrow as pa

from hudi_flight_engine.arrow.arrays import dictionary_encode
from hudi_flight_engine.errors import InvalidRequestError, SchemaMismatchError
from hudi_flight_engine.read.merger import KIND
from hudi_flight_engine.runtime.sorting import Shuffle
from hudi_flight_engine.runtime.spool import RowData, read_in_steps, read_whole
from hudi_flight_engine.schema.columns import RECORD_KEY
from hudi_flight_engine.write.batch import KeyedBatch, refuse_collisions
from hudi_flight_engine.write.plan import WritePlan, combine_plans
from hudi_flight_engine.write.target import WriteTarget

Checked = TypeVar("Checked")

# No column of a table can have a space in its name.
_KIND, _PATH, _ORIGIN = "the kind", "the path", "the origin"
_ROW_NUMBER = re.compile(r"(?:^|(?<= in ))row (\d+)")


@dataclass(frozen=True)
class Operation:
    name: str
    """Hudi's."""
    check: Callable[[WriteTarget, pa.Table], KeyedBatch]
    plan: Callable[[WriteTarget, KeyedBatch], WritePlan]
    """It is given all the rows of a key together."""
    one_per_key: bool = True


def plan_in_steps(target: WriteTarget, operation: Operation, data: RowData) -> WritePlan:
    num_planned = 0

    def plan(batch: KeyedBatch) -> WritePlan:
        nonlocal num_planned
        num_planned += len(batch.origins)
        return operation.plan(target, batch)

    if data.nbytes <= target.runtime.memory.step_bytes:
        planned = plan(operation.check(target, read_whole(data)))
    else:
        plans = map(plan, _batches(target, operation, data))
        planned = combine_plans(operation.name, plans, target.runtime, all_to_disk=True)
    if operation.name == "DELETE":  # to name a key twice loses nothing
        return planned
    return replace(planned, num_repeats=data.num_rows - num_planned)


def _batches(target: WriteTarget, operation: Operation, data: RowData) -> Iterator[KeyedBatch]:
    checked = numbered(data, target.runtime.memory.step_bytes, partial(operation.check, target))
    batches: Iterator[KeyedBatch] = (
        replace(one, origins=one.origins + np.int64(n)) for n, one in checked
    )
    return _by_key(target, operation, batches, data.nbytes) if target.config.key else batches


def numbered(
    data: RowData, step: int, check: Callable[[pa.Table], Checked]
) -> Iterator[tuple[int, Checked]]:
    """Each step's first row number and checked rows. Errors count rows from the start."""
    first = 0
    for rows in read_in_steps(data, step):
        try:
            checked = check(rows)
        except (InvalidRequestError, SchemaMismatchError) as error:
            raise type(error)(shift_row_number(str(error), first)) from error
        yield first, checked
        first += rows.num_rows


def _by_key(
    target: WriteTarget, operation: Operation, batches: Iterator[KeyedBatch], size: int
) -> Iterator[KeyedBatch]:
    shuffle = None
    for batch in batches:
        if not operation.one_per_key:
            # An append keeps its order. Only keys that may collide need to meet.
            doubtful = batch.ambiguous(target)
            yield batch.select_if(~doubtful)
            batch = batch.select_if(doubtful)
        if len(batch.origins):
            shuffle = shuffle or Shuffle(size, target.runtime.memory.step_bytes * 3 // 4)
            shuffle.add(_packed(batch), batch.rows[RECORD_KEY])
    for rows in shuffle or ():
        batch = _unpacked(target, rows)
        refuse_collisions(target, batch, with_stored=False)
        yield batch.reduced(target) if operation.one_per_key else batch


def _packed(batch: KeyedBatch) -> pa.Table:
    rows = batch.rows.append_column(_KIND, batch.versions[KIND])
    rows = rows.append_column(_PATH, pa.array(batch.paths, pa.string()).take(batch.path_codes))
    return rows.append_column(_ORIGIN, pa.array(batch.origins))


def _unpacked(target: WriteTarget, packed: pa.Table) -> KeyedBatch:
    rows = packed.drop_columns([_KIND, _PATH, _ORIGIN])
    versions = target.reader.build_versions(rows, rows[RECORD_KEY], np.asarray(packed[_KIND]))
    codes, paths = dictionary_encode(packed[_PATH])
    origins = np.asarray(packed[_ORIGIN])
    names = [str(path) for path in paths.to_pylist()]
    return KeyedBatch(rows, versions, names, codes, origins, target.config.global_keys)


def find_row_number(message: str) -> int | None:
    match = _ROW_NUMBER.search(message)
    return int(match[1]) if match else None


def shift_row_number(message: str, first: int) -> str:
    return _ROW_NUMBER.sub(lambda match: f"row {first + int(match[1])}", message, count=1)
