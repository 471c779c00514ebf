"""Columns as dbt's macros see them."""

import re
from dataclasses import dataclass
from typing import ClassVar, Self

from dbt.adapters.base import Column

_FIELD_NAME_OR_TIMESTAMP = re.compile(r"(`[^`]*`|\w+:)|\btimestamp\b")


@dataclass
class HudiFlightColumn(Column):
    """A column whose `data_type` means the same in a CAST and in ALTER TABLE."""

    TYPE_LABELS: ClassVar[dict[str, str]] = {"STRING": "string", "FLOAT": "double"}

    is_partition: bool = False

    @classmethod
    def from_describe(cls, name: str, type: str, is_partition: bool) -> Self:
        """Make a column from a row of DESCRIBE, whose `timestamp` would lose its zone in a CAST."""
        column = cls(name, _FIELD_NAME_OR_TIMESTAMP.sub(lambda one: one[1] or "timestamptz", type))
        if decimal := re.fullmatch(r"decimal\((\d+),(\d+)\)", type):
            column.dtype = "decimal"
            column.numeric_precision, column.numeric_scale = map(int, decimal.groups())
        column.is_partition = is_partition
        return column

    @classmethod
    def string_type(cls, size: int) -> str:
        return "string"  # Hudi stores no length

    def is_string(self) -> bool:
        return self.dtype.lower() == "string" or bool(super().is_string())

    def is_integer(self) -> bool:
        return self.dtype.lower() in ("int", "tinyint") or bool(super().is_integer())
