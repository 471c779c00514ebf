"""Schema evolution: how a write, or an explicit change, gives a table a new schema.

`evolve_schema` handles a write whose columns differ from the table's. With the `enforce` strategy
the table stays as it is; with `merge` it gains columns and wider types. `alter_schema` adds, drops,
renames, retypes and moves columns, at any depth.

Either turns on schema-on-read if the change needs column ids (see `internal_schema`). `promotion`
says which changes of type Hudi allows.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import pairwise

import pyarrow as pa

from hudi_flight_engine.errors import InvalidRequestError, SchemaMismatchError, did_you_mean
from hudi_flight_engine.schema.avro import with_default_avro_names
from hudi_flight_engine.schema.coercion import type_mismatch
from hudi_flight_engine.schema.column_types import (
    check_column_name,
    check_distinct_names,
    new_column,
    stored_type,
    type_name,
)
from hudi_flight_engine.schema.columns import (
    IS_DELETED,
    KEY,
    META_COLUMNS,
    ColumnPath,
    NodeKind,
    SchemaNode,
    child_arrays,
    child_types,
    dotted,
    node_kind,
)
from hudi_flight_engine.schema.labels import record_labels
from hudi_flight_engine.schema.promotion import (
    TypeChange,
    can_fail,
    can_round,
    classify_change,
    retyped_leaf,
    safe_decimal,
    would_round,
)
from hudi_flight_engine.schema.table_schema import PastSchemas, TableSchema

_ON_READ_FORBIDDEN = (
    "needs schema-on-read, which the table's hoodie.schema.on.read.enable=false forbids"
)
_WIDER: dict[tuple[pa.DataType, pa.DataType], pa.DataType] = {
    (pa.int32(), pa.int64()): pa.int64(),
    (pa.int32(), pa.float32()): pa.float64(),
    (pa.int32(), pa.float64()): pa.float64(),
    (pa.float32(), pa.float64()): pa.float64(),
}
"""What a column widens to, by its type and the one sent. A double would round a stored bigint."""


@dataclass(frozen=True)
class ReconciledSchema:
    """The schema to write some rows under, and which of their columns it leaves out."""

    schema: TableSchema
    dropped: tuple[str, ...] = ()
    """The dotted names of the unknown columns, which `coerce_rows` will leave out."""


def evolve_schema(
    schema: TableSchema,
    incoming: pa.Schema,
    *,
    merge: bool,
    drop_unknown: bool,
    protected: Collection[str],
    allow_on_read: bool,
    past: PastSchemas = tuple,
) -> ReconciledSchema:
    """Return the schema under which to write rows of the `incoming` one.

    With `merge`, new columns are added and types are widened, except those of the `protected`
    columns. Otherwise an unknown column is refused, or dropped with `drop_unknown`. Whether a leaf
    of another type can be stored depends on its values, so `coerce_rows` decides that.
    """
    if incoming == schema.arrow:
        return ReconciledSchema(schema)
    ignored = {*META_COLUMNS, IS_DELETED} - schema.row.by_name.keys()
    sent = pa.struct([column for column in incoming if column.name not in ignored])
    reconciler = _Reconciler(merge, drop_unknown, protected, allow_on_read)
    row = reconciler.reconcile(schema.row, sent, ())
    dropped = tuple(reconciler.dropped)
    if reconciler.needs_ids and not schema.on_read:
        schema = schema.with_ids(past)
        row = reconciler.reconcile(schema.row, sent, ())
    if merge and row != schema.row:
        row = record_labels(row, schema.row, sent)
    return ReconciledSchema(schema.changed_to(row), dropped)


@dataclass
class _Reconciler:
    """Walks a table's columns beside the types that were sent, and applies the schema strategy."""

    merge: bool
    drop_unknown: bool
    protected: Collection[str]
    allow_on_read: bool
    dropped: list[str] = field(default_factory=list)
    needs_ids: bool = False

    def reconcile(self, column: SchemaNode, sent: pa.DataType, path: ColumnPath) -> SchemaNode:
        if sent == column.type:
            return column
        kind = node_kind(sent)
        if kind is NodeKind.LEAF:
            may_widen = self.merge and dotted(path) not in self.protected
            return self._widen(column, sent, path) if may_widen else column
        if kind is not column.kind:
            raise type_mismatch(path, sent, column)
        return self._reconcile_children(column, child_types(sent), path)

    def _reconcile_children(
        self, parent: SchemaNode, sent: list[tuple[str, pa.DataType]], path: ColumnPath
    ) -> SchemaNode:
        children = dict(parent.by_name)
        seen: set[str] = set()
        for name, data_type in sent:
            child_path = (*path, name)
            if name in seen:
                raise SchemaMismatchError(f'column "{dotted(child_path)}" is sent twice')
            seen.add(name)
            if name in children:
                children[name] = self.reconcile(children[name], data_type, child_path)
            elif self.merge:
                children[name] = new_column(child_path, data_type)
            elif self.drop_unknown:
                self.dropped.append(dotted(child_path))
            else:
                raise _unknown_column(child_path, parent)
        if len(children) > len(parent.children):
            check_distinct_names(path, children)
        return parent.with_children(children.values())

    def _widen(self, column: SchemaNode, sent: pa.DataType, path: ColumnPath) -> SchemaNode:
        wider = _common_type(column, stored_type(sent))
        if wider is None:
            return column
        change = classify_change(column, wider)
        if change is TypeChange.ON_READ and not self.allow_on_read:
            raise SchemaMismatchError(
                f'widening column "{dotted(path)}" from {type_name(column.type)} '
                f"to {type_name(wider)} {_ON_READ_FORBIDDEN}"
            )
        self.needs_ids |= change is TypeChange.ON_READ
        return retyped_leaf(column, wider)


def _common_type(column: SchemaNode, sent: pa.DataType | None) -> pa.DataType | None:
    """Return a wider type that holds every value of both, or None to leave the column as it is."""
    stored = column.leaf
    if sent is None:
        return None
    if pa.types.is_decimal(stored) and pa.types.is_decimal(sent):
        scale = max(stored.scale, sent.scale)
        precision = scale + max(stored.precision - stored.scale, sent.precision - sent.scale)
        is_wider = (precision, scale) != (stored.precision, stored.scale)
        return safe_decimal(column, precision, scale) if is_wider else None
    return _WIDER.get((stored, sent))


def _unknown_column(path: ColumnPath, parent: SchemaNode) -> SchemaMismatchError:
    hint = did_you_mean(path[-1], parent.by_name) or "."
    return SchemaMismatchError(
        f'the table has no column "{dotted(path)}"{hint} To add it, set schema_strategy to '
        '"merge"; to leave it out, set drop_unknown_columns'
    )


# Explicit changes


def alter_schema(
    schema: TableSchema,
    *,
    add: Mapping[str, pa.DataType] | None = None,
    drop: Sequence[str] = (),
    rename: Mapping[str, str] | None = None,
    retype: Mapping[str, pa.DataType] | None = None,
    move: Mapping[str, str | None] | None = None,
    protected: Collection[str],
    allow_on_read: bool,
    past: PastSchemas = tuple,
) -> TableSchema:
    """Return the schema after one explicit change. The `protected` columns can only move.

    `drop`, `retype` and `rename` name columns as they were; `add` and `move` name them as they
    become.
    """

    def edit(before: TableSchema) -> _SchemaEditor:
        editor = _SchemaEditor(before, protected)
        for name in drop:
            editor.drop(name)
        for name, data_type in (retype or {}).items():
            editor.retype(name, data_type)
        editor.rename(rename or {})
        for name, data_type in (add or {}).items():
            editor.add(name, data_type)
        editor.move(move or {})
        editor.check_structs()
        return editor

    editor = edit(schema)
    if editor.change_needing_ids and not allow_on_read:
        raise InvalidRequestError(f"{editor.change_needing_ids} {_ON_READ_FORBIDDEN}")
    if editor.change_needing_ids and not schema.on_read:
        schema = schema.with_ids(past)
        editor = edit(schema)
    return schema.changed_to(editor.row)


def columns_to_verify(before: TableSchema, after: TableSchema) -> tuple[str, ...]:
    """Return the top-level columns of `after` whose stored values may not fit their new type.

    Read them under `after` before committing it, or one bad value makes the table unreadable.
    """
    if after.on_read:
        before = before.with_ids()
    old = {c.id if after.on_read else path: c.type for path, c in before.row.walk()}
    risky = [
        path[0]
        for path, column in after.row.walk()
        if column.kind is NodeKind.LEAF
        and can_fail(old.get(column.id if after.on_read else path, column.type), column.type)
    ]
    return tuple(dict.fromkeys(risky))


def rounding_changes(before: TableSchema, after: TableSchema) -> dict[ColumnPath, pa.DataType]:
    """Return the leaves of `before` whose new type may round a stored value, with that type."""
    if after.on_read:
        before = before.with_ids()
    new = {c.id if after.on_read else path: c.type for path, c in after.row.walk()}
    return {
        path: to
        for path, column in before.row.walk()
        if can_round(column.type, to := new.get(column.id if after.on_read else path, column.type))
        and to != column.type
    }


def refuse_rounding(rows: pa.Table, changes: Mapping[ColumnPath, pa.DataType]) -> None:
    """Refuse changes that would round a value of `rows`, which still have the old types."""
    for path, to in changes.items():
        for chunk in rows[path[0]].chunks:
            values = reduce(lambda parent, name: child_arrays(parent)[name], path[1:], chunk)
            if would_round(values, to):
                raise SchemaMismatchError(
                    f'column "{dotted(path)}" has a value that would change as {type_name(to)}; '
                    "round it with an update first"
                )


class _DraftNode:
    """A `SchemaNode` whose children change in place, so that an edit copies none of the others."""

    def __init__(self, node: SchemaNode) -> None:
        self._node = node
        self.kind = node.kind
        self.children = {child.name: _DraftNode(child) for child in node.children}

    def build(self) -> SchemaNode:
        if self.kind is NodeKind.LEAF:
            return self._node
        return self._node.with_children(child.build() for child in self.children.values())


class _LinkedNames:
    """Names in a doubly linked list, so that a move shifts no others. None stands for both ends."""

    def __init__(self, names: Iterable[str]) -> None:
        self._next = dict(pairwise([None, *names, None]))
        self._previous = {after: before for before, after in self._next.items()}

    def __iter__(self) -> Iterator[str]:
        name = None
        while (name := self._next[name]) is not None:
            yield name

    def move(self, name: str, after: str | None) -> None:
        self._link(self._previous[name], self._next[name])
        self._link(name, self._next[after])
        self._link(after, name)

    def _link(self, before: str | None, after: str | None) -> None:
        self._next[before], self._previous[after] = after, before


class _SchemaEditor:
    """Applies the steps of `alter_schema` to a tree, and checks each."""

    def __init__(self, before: TableSchema, protected: Collection[str]) -> None:
        self.before = before
        self.protected = protected
        self.change_needing_ids = ""
        """Describes a change that needs schema-on-read, if there was one."""
        self._draft = _DraftNode(before.row)

    @property
    def row(self) -> SchemaNode:
        return self._draft.build()

    def drop(self, name: str) -> None:
        path = self._find_field(name)
        self._check_unprotected(path, "dropped")
        del self._at(path[:-1]).children[path[-1]]
        self.change_needing_ids = f'dropping column "{name}"'

    def retype(self, name: str, data_type: pa.DataType) -> None:
        path = self._find(name)
        column = self._retyped(self._at(path).build(), new_column(path, data_type), path)
        self._at(path[:-1]).children[path[-1]] = _DraftNode(column)

    def rename(self, names: Mapping[str, str]) -> None:
        """Rename columns all at once, so that two can swap names."""
        renames: dict[ColumnPath, str] = {}
        for old, new in names.items():
            path, new_name = self._find_field(old), _sibling_name(old, new)
            if new_name == path[-1]:
                continue
            self._check_unprotected(path, "renamed")
            check_column_name((*path[:-1], new_name))
            if (*path[:-1], new_name) == (IS_DELETED,):
                raise InvalidRequestError(f'no column can be renamed to "{IS_DELETED}"')
            renames[path] = new_name
            self.change_needing_ids = f'renaming column "{old}"'
        if renames:
            renamed = _rename_nodes(self.row, (), renames)
            for path, column in [((), renamed), *renamed.walk()]:
                check_distinct_names(path, (child.name for child in column.children))
            self._draft = _DraftNode(renamed)

    def add(self, name: str, data_type: pa.DataType) -> None:
        parent_name, _, new_name = name.rpartition(".")
        path = self._find(parent_name) if parent_name else ()
        while (parent := self._at(path)).kind is not NodeKind.STRUCT:
            if parent.kind is NodeKind.LEAF:
                raise InvalidRequestError(f'cannot add "{name}": "{parent_name}" is not a struct')
            path = (*path, next(reversed(parent.children)))
        if new_name in parent.children:
            raise InvalidRequestError(f'column "{name}" exists already')
        parent.children[new_name] = _DraftNode(new_column((*path, new_name), data_type))

    def move(self, moves: Mapping[str, str | None]) -> None:
        """Move each column in turn to right after another, or with None to the front."""
        orders: dict[_DraftNode, _LinkedNames] = {}
        for name, after in moves.items():
            path = self._find_field(name)
            parent, moved = self._at(path[:-1]), path[-1]
            anchor = None if after is None else _sibling_name(name, after)
            if anchor is not None and (anchor == moved or anchor not in parent.children):
                raise InvalidRequestError(
                    f'cannot move "{name}" after "{after}", which is not another column beside it'
                    + did_you_mean(anchor, [one for one in parent.children if one != moved])
                )
            if parent not in orders:
                orders[parent] = _LinkedNames(parent.children)
            orders[parent].move(moved, anchor)
        for parent, order in orders.items():
            parent.children = {name: parent.children[name] for name in order}

    def check_structs(self) -> None:
        row = self.row
        for path, column in [((), row), *row.walk()]:
            if column.kind is NodeKind.STRUCT and not column.children:
                owner = f'"{dotted(path)}"' if path else "the table"
                raise InvalidRequestError(f"cannot drop every column of {owner}")
            check_distinct_names(path, (child.name for child in column.children))

    def _retyped(self, column: SchemaNode, wanted: SchemaNode, path: ColumnPath) -> SchemaNode:
        if column.type == wanted.type:
            return column
        change = (
            f'column "{dotted(path)}" from {type_name(column.type)} to {type_name(wanted.type)}'
        )
        if column.kind is not wanted.kind or list(column.by_name) != list(wanted.by_name):
            raise SchemaMismatchError(f"Hudi cannot change {change}")
        if column.kind is not NodeKind.LEAF:
            return column.with_children(
                self._retyped(child, wanted.by_name[child.name], (*path, child.name))
                for child in column.children
            )
        self._check_unprotected(path, "retyped")
        allowed_as = classify_change(column, wanted.type)
        is_map_key = self._at(path[:-1]).kind is NodeKind.MAP and column.name == KEY
        if allowed_as is TypeChange.REFUSED or is_map_key:
            raise SchemaMismatchError(
                f"Hudi cannot change {change}{_nearest_decimal_hint(column, wanted.type)}"
            )
        self._check_earlier_types(column, wanted.type, change)
        if allowed_as is TypeChange.ON_READ:
            self.change_needing_ids = f"changing {change}"
        return retyped_leaf(column, wanted.type)

    def _check_earlier_types(self, column: SchemaNode, to: pa.DataType, change: str) -> None:
        """Hudi converts straight from a file's type, so each earlier type must lead to `to`."""
        versions = self.before.history.versions if self.before.history else ()
        for old in filter(None, (version.by_id.get(column.id) for version in versions)):
            if old.type not in (to, column.type) and classify_change(old, to) is TypeChange.REFUSED:
                raise SchemaMismatchError(
                    f"Hudi cannot change {change}, since older files may hold it as "
                    f"{type_name(old.type)}; add a new column instead"
                )

    def _check_unprotected(self, path: ColumnPath, verb: str) -> None:
        name = dotted(path)
        if any(f"{column}.".startswith(f"{name}.") for column in self.protected):
            raise InvalidRequestError(
                f'column "{name}" cannot be {verb}: the key, partitions or ordering depend on it'
            )

    def _find(self, name: str) -> ColumnPath:
        """Resolve a dotted name, in which `element` and `value` may be left out."""
        if name in META_COLUMNS:
            raise InvalidRequestError(f'the meta column "{name}" cannot be changed')
        column, path = self._draft, list[str]()
        for part in name.split("."):
            while column.kind in (NodeKind.LIST, NodeKind.MAP) and part not in column.children:
                path.append(next(reversed(column.children)))
                column = column.children[path[-1]]
            if part not in column.children:
                known = (dotted(known_path) for known_path, _ in self.row.walk())
                raise InvalidRequestError(f'no column "{name}"{did_you_mean(name, known)}')
            column = column.children[part]
            path.append(part)
        return tuple(path)

    def _find_field(self, name: str) -> ColumnPath:
        path = self._find(name)
        if self._at(path[:-1]).kind is not NodeKind.STRUCT:
            raise InvalidRequestError(f'"{name}" is part of a list or map, and can only be retyped')
        return path

    def _at(self, path: ColumnPath) -> _DraftNode:
        return reduce(lambda column, name: column.children[name], path, self._draft)


def _nearest_decimal_hint(column: SchemaNode, wanted: pa.DataType) -> str:
    """Name the nearest decimal that the column can become, for an error message."""
    old = column.leaf
    if not (pa.types.is_decimal(old) and pa.types.is_decimal(wanted)) or wanted.scale < old.scale:
        return ""
    precision = max(wanted.precision, old.precision - old.scale + wanted.scale)
    nearest = safe_decimal(column, precision, wanted.scale)
    return f"; the nearest it can is {type_name(nearest)}" if nearest else ""


def _rename_nodes(
    column: SchemaNode, path: ColumnPath, renames: Mapping[ColumnPath, str]
) -> SchemaNode:
    column = column.with_children(
        _rename_nodes(c, (*path, c.name), renames) for c in column.children
    )
    return (
        with_default_avro_names(replace(column, name=renames[path])) if path in renames else column
    )


def _sibling_name(name: str, sibling: str) -> str:
    """Return the bare name of a sibling of `a.b`, which may be given as `c` or as `a.c`."""
    parent, dot, _ = name.rpartition(".")
    return sibling.removeprefix(parent + dot)
