"""A message that is too long for Arrow's reader, read as a request's JSON records are."""

import json
from collections.abc import Callable
from typing import Any

import pyarrow as pa

from hudi_flight.protocol.codec import Number
from hudi_flight_engine.errors import SchemaMismatchError
from hudi_flight_server.records import to_table
from hudi_flight_tools.ingest.errors import BadMessageError

ARROW_MOST_BYTES = 999_000


def read_large(text: bytes, corrected: Callable[[pa.DataType], Any]) -> pa.StructArray:
    """`corrected` gives the type to read it as, from the one that its values suggest."""
    try:
        record = json.loads(
            text.decode(),
            parse_float=Number,
            parse_constant=_refuse,
            object_pairs_hook=unique_members,
        )
        rows = to_table([record], pa.schema([]))
        rows = to_table([record], pa.schema(list(corrected(pa.struct(list(rows.schema))) or ())))
    except ValueError as error:
        raise BadMessageError(f"it is not valid JSON: {error}") from None
    except SchemaMismatchError as error:
        raise BadMessageError(str(error)) from None
    columns: list[Any] = [column.chunk(0) for column in rows.columns]
    return pa.StructArray.from_arrays(columns, rows.column_names)


def _refuse(word: str) -> None:
    raise ValueError(f"{word} is not a number")


def unique_members(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        raise ValueError("an object has a name twice")
    return members
