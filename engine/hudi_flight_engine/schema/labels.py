"""Column names for labels: the names in users' rows that Avro does not allow, like `Order Date`.

A label's column is named in snake case, `order_date`. Where two labels would share a name, each
gets a hash of itself as well, so that neither depends on their order. The Avro field records its
label. Spark may drop that record, so a label also finds a column that has only its name.
"""

from __future__ import annotations

import hashlib
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import pyarrow as pa

from hudi_flight_engine.errors import SchemaMismatchError
from hudi_flight_engine.schema.avro import compact_json
from hudi_flight_engine.schema.column_types import is_avro_name
from hudi_flight_engine.schema.columns import (
    NodeKind,
    SchemaNode,
    child_fields,
    dotted,
    with_child_fields,
)

_LABEL = "hudi.flight.label"
"""The attribute of an Avro field, and the metadata of an Arrow field, that holds its label."""
_TRANSLITERATIONS = str.maketrans(
    {"ß": "ss", "æ": "ae", "œ": "oe", "ø": "o", "ł": "l", "đ": "d", "þ": "th", "%": " pct "}
)
_NO_COLUMNS = SchemaNode("", NodeKind.STRUCT)


def to_storable_name(label: str) -> str:
    """Keep a valid name, and turn any other label into snake case. The result may be empty."""
    if is_avro_name(label):
        return label
    letters = unicodedata.normalize("NFKD", label).lower().translate(_TRANSLITERATIONS)
    words = re.findall(r"[^\W_]+", re.sub(r"[\u0300-\u036f]", "", letters))
    name = re.sub(r"[^\x00-\x7f]", lambda letter: f"u{ord(letter[0]):04x}", "_".join(words))
    return f"_{name}" if name[:1].isdigit() else name


def has_labels(fields: Iterable[pa.Field[Any]]) -> bool:
    """Whether some name, at any depth, is one that Avro does not allow."""
    return find_label(fields) is not None


def find_label(fields: Iterable[pa.Field[Any]]) -> str | None:
    """Return the first such name."""
    for one in fields:
        label = find_label(child_fields(one.type)) if is_avro_name(one.name) else one.name
        if label is not None:
            return label
    return None


def label_of(column: SchemaNode) -> str | None:
    """Return the label that a column was made for, if it has a record of one."""
    if _LABEL not in (column.avro_attributes or ""):
        return None
    label: str | None = json.loads(column.avro_attributes or "").get(_LABEL)
    return label


class LabelIndex:
    """Finds the column that a label stands for, among those of a table or a struct."""

    def __init__(self, parent: SchemaNode) -> None:
        self._parent = parent
        self._inner = cache(lambda name: LabelIndex(parent.by_name[name]))
        labels = {child.name: label_of(child) for child in parent.children}
        self._by_label = {label: name for name, label in labels.items() if label is not None}
        self._unlabelled = {name.lower(): name for name, label in labels.items() if label is None}

    def find_own(self, label: str) -> str | None:
        """Return the column that was made for this very label."""
        return self._by_label.get(label) or self._unlabelled.get(_distinct_name(label))

    def find(self, label: str) -> str | None:
        """Return that column, or else one that has the label's name and no other label."""
        if is_avro_name(label):
            return None
        return self.find_own(label) or self._unlabelled.get(to_storable_name(label).lower())

    def name_path(self, path: str) -> str:
        """Replace the labels in a column's dotted path. A label may have dots of its own."""
        columns = self._parent.by_name
        head, dot, rest = path.partition(".")
        if head in columns and (not dot or columns[head].children):
            return head + dot + (rest and self._inner(head).name_path(rest))
        if name := self.find_own(path) if dot else self.find(path):
            return name
        return self.name_path(name + dot + rest) if dot and (name := self.find(head)) else path


def name_columns(sent: pa.Schema, row: SchemaNode = _NO_COLUMNS, *, adds: bool = True) -> pa.Schema:
    """Replace each label by the name of its column in a table, by default a new one.

    A label with no column stays as it is or, with `adds`, gets the name of a new column.
    """
    return pa.schema(_name_fields(list(sent), row, adds), sent.metadata)  # type: ignore[arg-type]


def match_labels(sent: Sequence[str], columns: Mapping[str, str | None]) -> dict[str, str]:
    """Return the column of each label among some siblings that has one, as `name_columns` would.

    This is for a client, which knows only the `columns`: their names, each with its label if any.
    """
    nodes = [
        SchemaNode(name, avro_attributes=None if label is None else json.dumps({_LABEL: label}))
        for name, label in columns.items()
    ]
    return _choose_names(sent, _NO_COLUMNS.with_children(nodes), adds=False)


def list_labels(row: SchemaNode) -> dict[str, str]:
    """Return the label of each column and field that was made for one, by its dotted path."""
    labels = ((dotted(path), label_of(column)) for path, column in row.walk())
    return {path: label for path, label in labels if label is not None}


def record_labels(column: SchemaNode, before: SchemaNode | None, sent: pa.DataType) -> SchemaNode:
    """Give the nodes that `before` lacks the labels which `name_columns` left on their fields."""
    children = dict(column.by_name)
    for field in child_fields(sent):
        if (child := children.get(field.name)) is None:
            continue
        old = before.by_name.get(field.name) if before else None
        child = record_labels(child, old, field.type)
        if old is None and (label := (field.metadata or {}).get(_LABEL.encode())) is not None:
            attributes = json.loads(child.avro_attributes or "{}")
            attributes |= {"default": None} if child.optional and not attributes else {}
            attributes[_LABEL] = label.decode(errors="replace")
            child = replace(child, avro_attributes=compact_json(attributes))
        children[field.name] = child
    return column.with_children(children.values())


def rename_rows(rows: pa.Table, schema: pa.Schema) -> pa.Table:
    """Give rows a schema that differs from theirs only in names, at any depth, with no copy."""
    renamed: list[Any] = [_RenamedBatch(batch, schema) for batch in rows.to_batches()]
    return pa.Table.from_batches(map(pa.record_batch, renamed), schema)


@dataclass
class _RenamedBatch:
    """A batch behind Arrow's C data interface, which passes arrays and their types apart."""

    batch: Any
    schema: Any

    def __arrow_c_array__(self, requested_schema: object = None) -> tuple[object, object]:
        return self.schema.__arrow_c_schema__(), self.batch.__arrow_c_array__()[1]


def _name_fields(
    fields: Sequence[pa.Field[Any]], parent: SchemaNode, adds: bool
) -> list[pa.Field[Any]]:
    names = _choose_names([field.name for field in fields], parent, adds)
    named = []
    for field in fields:
        if (name := names.get(field.name, field.name)) != field.name:
            metadata: Any = {**(field.metadata or {}), _LABEL.encode(): field.name.encode()}
            field = field.with_name(name).with_metadata(metadata)
        if has_labels(children := child_fields(field.type)):
            column = parent.by_name.get(name, _NO_COLUMNS)
            children = _name_fields(children, column, adds or column.is_untyped)
            field = field.with_type(with_child_fields(field.type, children))
        named.append(field)
    return named


def _choose_names(sent: Sequence[str], parent: SchemaNode, adds: bool) -> dict[str, str]:
    """Return the names for the labels among some siblings. No two get the same."""
    index = LabelIndex(parent)
    labels = [one for one in sent if not is_avro_name(one) and one not in parent.by_name]
    names = {label: name for label in labels if (name := index.find_own(label))}
    claimed = {name.lower() for name in (*sent, *names.values())}
    existing = {name.lower() for name in parent.by_name}
    wanted = {label: to_storable_name(label) for label in labels if label not in names}
    demand = Counter(name.lower() for name in wanted.values())
    for label, name in wanted.items():
        is_contested = demand[name.lower()] > 1
        if (found := index.find(label)) and found.lower() not in claimed:
            if is_contested:
                raise SchemaMismatchError(
                    f'"{label}" and another name would both be the column "{found}"; rename one'
                )
            names[label] = found
        elif adds:
            is_taken = is_contested or name.lower() in claimed or name.lower() in existing
            names[label] = name if name and not is_taken else _distinct_name(label)
    return names


def _distinct_name(label: str) -> str:
    """Return a name that no other label has. Tables store it, so it must never change."""
    digest = hashlib.sha256(label.encode(errors="replace")).hexdigest()[:6]
    return f"{to_storable_name(label).lower() or 'column'}_{digest}"
