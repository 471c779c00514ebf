"""A set of record keys, as a table tells its rows apart."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.arrow.arrays import AnyArray, Mask, to_mask
from hudi_flight_engine.config.table import TableConfig


class KeySet:
    def __init__(self, config: TableConfig, found: Iterable[tuple[str, AnyArray]]) -> None:
        """`found` has keys with their partition, in any number of pieces."""
        self._is_table_wide = config.global_keys or not config.partition_by
        pieces: dict[str, list[Any]] = defaultdict(list)
        for partition, keys in found:
            pieces[self._scope(partition)].append(pc.unique(keys))
        self._keys: dict[str, AnyArray] = {
            scope: pc.unique(pa.chunked_array(own)).drop_null() for scope, own in pieces.items()
        }

    def __len__(self) -> int:
        return sum(map(len, self._keys.values()))

    def of(self, partition: str) -> AnyArray:
        return self._keys.get(self._scope(partition), pa.array([], pa.string()))

    def has(self, partition: str, keys: AnyArray) -> Mask:
        return to_mask(pc.is_in(keys, value_set=self.of(partition)))

    def _scope(self, partition: str) -> str:
        return "" if self._is_table_wide else partition
