"""A schema as a tree: the one form that Arrow, Avro and Hudi's column ids convert to and from."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from enum import Enum

import pyarrow as pa

from hudi_flight_engine.runtime.cache import cached_property

Path = tuple[str, ...]

ELEMENT = "element"
KEY = "key"
VALUE = "value"

_NO_TYPE = pa.null()


class Kind(Enum):
    LEAF = "leaf"
    STRUCT = "struct"
    LIST = "list"
    MAP = "map"


@dataclass(frozen=True)
class Column:
    """A column, a struct field, a list's element, a map's key or value, or the whole row."""

    name: str
    kind: Kind = Kind.LEAF
    children: tuple["Column", ...] = ()
    leaf: pa.DataType = _NO_TYPE
    """A leaf's type as files hold it."""
    optional: bool = True
    id: int | None = None
    """Set only with schema-on-read."""
    avro_type: str | None = None
    """JSON that another writer chose and we would not: a leaf's type, or a record less fields."""
    avro_attributes: str | None = None
    """JSON of a parsed Avro field's default, doc and other attributes."""
    symbols: tuple[str, ...] = ()
    """The values that an Avro enum allows."""

    @cached_property
    def type(self) -> pa.DataType:
        """The canonical type. It is nullable throughout, since an old file may lack any field."""
        if self.kind is Kind.LEAF:
            return _canonical(self.leaf)
        return self._nest([child.field for child in self.children])

    @cached_property
    def field(self) -> "pa.Field[pa.DataType]":
        return pa.field(self.name, self.type)

    @cached_property
    def storage_field(self) -> "pa.Field[pa.DataType]":
        """The field that makes a Parquet file agree with the Avro schema."""
        children = [child.storage_field for child in self.children]
        stored = self.leaf if self.kind is Kind.LEAF else self._nest(children)
        return pa.field(self.name, stored, nullable=self.optional)

    @cached_property
    def is_restricted(self) -> bool:
        """Whether the Avro schema allows fewer values than the canonical type does."""
        if self.kind is Kind.LEAF:
            return not self.optional or bool(self.symbols) or self.leaf != self.type
        inner = self.children[1:] if self.kind is Kind.MAP else self.children
        return not self.optional or any(child.is_restricted for child in inner)

    @cached_property
    def has_times(self) -> bool:
        """Whether it holds a date or a timestamp, at any depth."""
        is_time = pa.types.is_date(self.leaf) or pa.types.is_timestamp(self.leaf)
        return is_time or any(child.has_times for child in self.children)

    @cached_property
    def by_name(self) -> dict[str, "Column"]:
        return {child.name: child for child in self.children}

    def with_children(self, children: Iterable["Column"]) -> "Column":
        return replace(self, children=tuple(children))

    def walk(self, path: Path = ()) -> Iterator[tuple[Path, "Column"]]:
        """Every column below this one, parents first."""
        for child in self.children:
            yield (*path, child.name), child
            yield from child.walk((*path, child.name))

    def _nest(self, fields: "list[pa.Field[pa.DataType]]") -> pa.DataType:
        if self.kind is Kind.STRUCT:
            return pa.struct(fields)
        if self.kind is Kind.LIST:
            return pa.list_(fields[0])
        map_type: pa.DataType = pa.map_(pa.string(), fields[1])  # type: ignore[call-overload]
        return map_type


MAP_KEY = Column(KEY, leaf=pa.string(), optional=False)


def dotted(path: Path) -> str:
    return ".".join(path)


def _canonical(stored: pa.DataType) -> pa.DataType:
    if isinstance(stored, pa.TimestampType):
        return pa.timestamp("us", stored.tz)
    if pa.types.is_time(stored):
        return pa.time64("us")
    if pa.types.is_fixed_size_binary(stored):
        return pa.binary()
    return stored
