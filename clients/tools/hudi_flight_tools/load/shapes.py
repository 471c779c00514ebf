"""Values that came with types: those of Parquet and Arrow, and what is nested in JSON."""

from typing import Any

import pyarrow as pa

from hudi_flight_engine.schema.conform import cast_losslessly
from hudi_flight_engine.schema.nested import Array, child_types
from hudi_flight_engine.schema.new_columns import new_column
from hudi_flight_tools.ingest.decoding.changes import common_type
from hudi_flight_tools.ingest.decoding.columns import Slot, typed
from hudi_flight_tools.load.errors import located
from hudi_flight_tools.load.names import with_storable_fields


class Shape:
    """The type that holds all such values of one column."""

    def __init__(self, name: str, stated: pa.DataType | None, *, may_widen: bool) -> None:
        self._name = name
        self._stated = stated or pa.null()
        self._is_fixed = stated is not None and not (may_widen or pa.types.is_nested(stated))
        self._found: pa.DataType = pa.null()

    @property
    def type(self) -> pa.DataType | None:
        return None if pa.types.is_null(self._found) else _without_blanks(self._found)

    def from_json(self, values: Array) -> Array:
        def step(some: Array) -> tuple[Array, pa.DataType]:
            some = self._typed(self._renamed(some), self._stated)
            found = common_type(self._found, some.type)
            kind = self._storable(found)
            return cast_losslessly(self._typed(some, kind), kind, self._name), found

        result, self._found = located(step, values)
        return result

    def from_arrow(self, values: Array) -> Array:
        def step(some: Array) -> Array:
            some = self._renamed(some)
            kind = self._stated if self._is_fixed else self._unified(self._storable(some.type))
            return cast_losslessly(some, kind, self._name)

        result = located(step, values)
        if not self._is_fixed:
            self._found = result.type
        return result

    def _renamed(self, values: Array) -> Array:
        kind = with_storable_fields(values.type, self._stated)
        return values if kind == values.type else values.view(kind)

    def _typed(self, values: Array, kind: pa.DataType) -> Array:
        return typed(values, Slot(self._name, kind, {}, is_debezium=False))

    def _storable(self, kind: pa.DataType) -> pa.DataType:
        return new_column((self._name,), _without_blanks(kind)).type

    def _unified(self, kind: pa.DataType) -> pa.DataType:
        both: Any = [pa.schema([(self._name, each)]) for each in (self._found, kind)]
        return self._storable(pa.unify_schemas(both, promote_options="permissive").types[0])


def _without_blanks(kind: pa.DataType) -> pa.DataType:
    """Gives a type to the parts that have shown only `null`, `[]` or `{}`."""
    children = {name: _without_blanks(child) for name, child in child_types(kind)}
    if pa.types.is_struct(kind):
        return pa.struct(children.items()) if children else pa.map_(pa.string(), pa.string())
    if pa.types.is_list(kind):
        return pa.list_(*children.values())
    return pa.string() if pa.types.is_null(kind) else kind
