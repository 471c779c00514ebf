"""Tells a row of totals from a row that is merely named Total: its figures add up."""

from collections import defaultdict
from collections.abc import Mapping
from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.schema.nested import Array
from hudi_flight_tools.load.chunks import Cells, Chunk
from hudi_flight_tools.load.errors import LoadError, shown
from hudi_flight_tools.load.values.convert import is_number
from hudi_flight_tools.load.values.numbers import respelled


class Sums:
    """Of one file's columns."""

    def __init__(self) -> None:
        self._sums: dict[str, float] = defaultdict(float)
        self._rows = 0

    def add(self, columns: Mapping[str, Array], rows: int) -> None:
        self._rows += rows
        for name, values in columns.items():
            if is_number(values.type):
                self._sums[name] += float(pc.sum(values, min_count=0).as_py())

    def judge(self, total: Chunk, columns: Mapping[str, Cells]) -> LoadError | None:
        """The row is left out either way."""
        label = next(filter(None, map(_trimmed, total.columns)))
        figures = {
            name: pa.array([text])
            for name, cells in columns.items()
            if (text := _trimmed(cells)) not in ("", label)
        }
        place = total.place(0)
        if self._rows > 1 and figures and all(map(self._adds_up, figures, figures.values())):
            total.source.notes["total"] = f"{place}: the row of totals is skipped"
            return None
        return LoadError(
            f"{place}: the last row, {shown(label)}, may be a row of totals; "
            "pass --skip-footer 1 to skip it, or --skip-footer 0 to load it"
        )

    def _adds_up(self, name: str, text: Array) -> bool:
        if name not in self._sums:
            return False
        found = self._sums[name]
        for mark in ".,":
            written = Decimal(respelled(text, mark, is_stated=True)[0].as_py() or "NaN")
            exponent = written.as_tuple().exponent
            if isinstance(exponent, int):
                last_digit = 10.0 ** min(exponent, 0)
                if abs(float(written) - found) <= last_digit / 2 + abs(found) * 1e-7:
                    return True
        return False


def _trimmed(cells: Cells) -> str:
    return str(cells.values[0].as_py() or "").strip()
