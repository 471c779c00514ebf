"""Turns Arrow rows into the frames of pandas and Polars, which the client does not install."""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import TYPE_CHECKING, Any

import pyarrow as pa

if TYPE_CHECKING:
    import pandas  # type: ignore[import-untyped]
    import polars

_LARGEST_EXACT_FLOAT = 2**53


class FrameSource:
    """Rows that can be read as a frame. A subclass gives them as an Arrow table."""

    def to_arrow(self) -> pa.Table:
        """Read all the rows into a `pyarrow.Table`."""
        raise NotImplementedError

    def to_pandas(self, **options: Any) -> pandas.DataFrame:
        """Read all the rows into a pandas frame, with the options of `pyarrow.Table.to_pandas`.

        Integers with nulls become floats, or Python objects if a float would round one.
        """
        import_optional("pandas")
        rows = self.to_arrow()
        if any(map(_would_round_in_pandas, rows.columns)):
            options = {"integer_object_nulls": True, **options}
        return rows.to_pandas(**options)

    def to_polars(self) -> polars.DataFrame:
        """Read all the rows into a Polars frame."""
        import_optional("polars")
        from hudi_flight._engines.for_polars import to_eager_frame

        return to_eager_frame(self.to_arrow())


def import_optional(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        error.add_note(f"The client does not install {name}; run: pip install {name}")
        raise


def _would_round_in_pandas(values: pa.ChunkedArray[Any]) -> bool:
    """Whether, at any depth, there are nulls among integers that are too large for a float."""
    import pyarrow.compute as pc  # slow to load

    kind = values.type
    if pa.types.is_map(kind):
        kind = pa.list_(pa.struct([kind.key_field, kind.item_field]))
        values = values.cast(kind)
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        return _would_round_in_pandas(pc.call_function("list_flatten", [values]))
    if pa.types.is_struct(kind):
        return any(map(_would_round_in_pandas, values.flatten()))
    if kind not in (pa.int64(), pa.uint64()) or not values.null_count:
        return False
    ends = pc.min(values).as_py(), pc.max(values).as_py()
    return any(abs(end or 0) > _LARGEST_EXACT_FLOAT for end in ends)
