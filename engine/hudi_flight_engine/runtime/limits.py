"""Limits on what a write may add to a table. What is there already stays readable."""

from collections.abc import Collection, Container
from dataclasses import dataclass
from math import inf

import pyarrow as pa

from hudi_flight_engine.errors import TooLargeError


@dataclass(frozen=True)
class Limits:
    """The most columns, levels of nesting and new partitions that a write may bring.

    The library sets none. A server gives its own, which is why the messages name its flags.
    """

    columns: float = inf
    nesting: float = inf
    new_partitions: float = inf

    def check_columns(self, count: int) -> None:
        if count > self.columns:
            raise TooLargeError(
                f"there are over {self.columns:,} columns and nested fields, "
                "the server's --max-columns"
            )

    def check_schema(self, schema: pa.Schema) -> None:
        """Refuse a schema that is too wide or too deep. Nested fields count as columns."""
        self.check_columns(count := len(schema))
        level, depth = schema.types, 0
        while level := [inner for kind in level for inner in _inner_types(kind)]:
            self.check_columns(count := count + len(level))
            if (depth := depth + 1) > self.nesting:
                raise TooLargeError(
                    f"a column's type nests over {self.nesting} deep, the server's --max-nesting"
                )

    def check_partitions(self, written: Collection[str], existing: Container[str]) -> None:
        most = self.new_partitions
        if len(written) > most and sum(path not in existing for path in written) > most:
            raise TooLargeError(
                f"the write would add over {most:,} partitions, the server's --max-new-partitions; "
                "partition by a coarser column, or write in parts"
            )


def _inner_types(kind: pa.DataType) -> list[pa.DataType]:
    if isinstance(kind, pa.BaseExtensionType):
        return _inner_types(kind.storage_type)
    if isinstance(kind, pa.DictionaryType):
        return _inner_types(kind.value_type)
    if isinstance(kind, pa.MapType):
        return [kind.key_type, kind.item_type]
    return [kind.field(index).type for index in range(kind.num_fields)]
