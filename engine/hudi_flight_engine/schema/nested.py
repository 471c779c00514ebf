"""Takes nested Arrow types and arrays apart, whatever their layout, and puts arrays together."""

from collections.abc import Sequence
from typing import Any, TypeAlias, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.schema.columns import ELEMENT, KEY, VALUE, Kind

Array: TypeAlias = "pa.Array[Any]"
Chunked: TypeAlias = "pa.ChunkedArray[Any]"

LIST_TYPES = (
    pa.ListType,
    pa.LargeListType,
    pa.FixedSizeListType,
    pa.ListViewType,
    pa.LargeListViewType,
)


def decoded_type(data_type: pa.DataType) -> pa.DataType:
    """The type of the values behind a dictionary, a run-end encoding or an extension."""
    if isinstance(data_type, pa.DictionaryType | pa.RunEndEncodedType):
        return decoded_type(data_type.value_type)
    if isinstance(data_type, pa.Bool8Type):
        return pa.bool_()
    if isinstance(data_type, pa.BaseExtensionType):
        return decoded_type(data_type.storage_type)
    return data_type


def decoded(values: Array) -> Array:
    """The values behind an encoding. Text comes out large, since it may pass 2 GB."""
    if isinstance(values, pa.DictionaryArray):
        return _enlarged(decoded(values.dictionary)).take(values.indices)
    if isinstance(values, pa.RunEndEncodedArray):
        rows = np.arange(values.offset, values.offset + len(values))
        runs = np.searchsorted(values.run_ends.to_numpy(), rows, side="right")
        return _enlarged(decoded(values.values)).take(runs)
    if isinstance(values, pa.ExtensionArray):
        storage = decoded(values.storage)
        return storage.cast(pa.bool_()) if isinstance(values.type, pa.Bool8Type) else storage
    return values


def is_text(data_type: pa.DataType) -> bool:
    return data_type in (pa.string(), pa.large_string(), pa.string_view())


def is_bytes(data_type: pa.DataType) -> bool:
    variable = (pa.binary(), pa.large_binary(), pa.binary_view())
    return data_type in variable or pa.types.is_fixed_size_binary(data_type)


def kind_of(data_type: pa.DataType) -> Kind:
    data_type = decoded_type(data_type)
    if isinstance(data_type, pa.StructType):
        return Kind.STRUCT
    if isinstance(data_type, pa.MapType):
        return Kind.MAP
    return Kind.LIST if isinstance(data_type, LIST_TYPES) else Kind.LEAF


def child_types(data_type: pa.DataType) -> list[tuple[str, pa.DataType]]:
    """The children, with those of lists and maps under their canonical names."""
    data_type = decoded_type(data_type)
    if isinstance(data_type, pa.StructType):
        return [(field.name, field.type) for field in data_type]
    if isinstance(data_type, pa.MapType):
        return [(KEY, data_type.key_type), (VALUE, data_type.item_type)]
    return [(ELEMENT, data_type.value_type)] if isinstance(data_type, LIST_TYPES) else []


def child_arrays(values: Array) -> dict[str, Array]:
    """The children by canonical name, less whatever a null or a slice of the parent hides."""
    if isinstance(values, pa.StructArray):
        return dict(zip(values.type.names, values.flatten(), strict=True))
    items = cast("pa.ListArray[Any]", _as_list(values)).flatten()
    if isinstance(values, pa.MapArray):
        return dict(zip((KEY, VALUE), cast("pa.StructArray", items).flatten(), strict=True))
    return {ELEMENT: items}


def reassemble(original: Array, children: Sequence[Array], to: pa.DataType) -> Array:
    """An array shaped like `original`, given new versions of its `child_arrays`."""
    validity = original.is_valid().buffers()[1] if original.null_count else None
    buffers: list[Any] = [validity]
    if not isinstance(to, pa.StructType):
        lengths = pc.call_function("list_value_length", [_as_list(original)]).fill_null(0)
        offsets = np.zeros(len(original) + 1, np.int32)
        np.cumsum(lengths.to_numpy(), out=offsets[1:])
        buffers.append(pa.py_buffer(offsets.data))
    if isinstance(to, pa.MapType):
        children = [pa.StructArray.from_arrays(children, fields=[to.key_field, to.item_field])]
    return pa.Array.from_buffers(to, len(original), buffers, children=list(children))


def nulls(count: int, data_type: pa.DataType) -> Array:
    """`pa.nulls`, whose stubs take no type that is only known at run time."""
    result: Array = pa.nulls(count, cast(Any, data_type))
    return result


def chunked(chunks: Sequence[Array], data_type: pa.DataType) -> Chunked:
    """`pa.chunked_array`, for the same reason."""
    result: Chunked = pa.chunked_array(chunks, cast(Any, data_type))
    return result


def _as_list(values: Array) -> Array:
    """List kernels do not take maps."""
    if isinstance(values, pa.MapArray):
        entries = pa.list_(values.type.field(0))
        buffers: list[Any] = values.buffers()[:2]
        return pa.Array.from_buffers(
            entries, len(values), buffers, offset=values.offset, children=[values.values]
        )
    return values


def _enlarged(values: Array) -> Array:
    if is_text(values.type):
        return values.cast(pa.large_string())
    return values.cast(pa.large_binary()) if is_bytes(values.type) else values
