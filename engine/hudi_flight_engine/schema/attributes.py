"""What a table declares beside its types: comments, NOT NULL and column defaults.

They are attributes in the Avro schema that each commit records, so they change atomically and
follow a column that is renamed. A comment is Avro's `doc`, where Spark keeps it too. The other two
have names of our own. Avro's `default` would have Spark fill in old rows that we read as null, and
a required field could not be rewritten once Spark had stored a null in it.

Spark's commits leave the attributes out, so `attributes_copy` keeps them in the properties as well.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from hudi_flight_engine.errors import InvalidRequestError, TooLargeError, did_you_mean
from hudi_flight_engine.schema.avro import compact_json
from hudi_flight_engine.schema.columns import ColumnPath, NodeKind, SchemaNode, dotted

MAX_TEXT_LENGTH = 16_384
"""Of a comment or a default. Every commit and log block holds the schema."""

_DOC, _NOT_NULL, _DEFAULT = "doc", "hudi.flight.not.null", "hudi.flight.default"
_ARROW_COMMENT, _ARROW_NOT_NULL, _ARROW_DEFAULT = b"hudi.comment", b"hudi.not_null", b"hudi.default"

_AvroChanges = dict[str, str | bool | None]
"""New values of Avro attributes. One that is empty or false is removed."""


@dataclass(frozen=True)
class ColumnAttributes:
    """What a column declares beside its name and type."""

    comment: str | None = None
    not_null: bool = False
    default: str | None = None
    """A SQL expression that names no column, such as `0` or `current_timestamp`."""

    @classmethod
    def from_node(cls, column: SchemaNode) -> ColumnAttributes:
        avro = json.loads(column.avro_attributes or "{}")
        return cls(avro.get(_DOC) or None, bool(avro.get(_NOT_NULL)), avro.get(_DEFAULT))

    @classmethod
    def from_metadata(cls, metadata: Mapping[bytes, bytes] | None) -> ColumnAttributes:
        """Read those of a new table's column from the metadata of its Arrow field."""
        found = {key: value.decode(errors="replace") for key, value in (metadata or {}).items()}
        is_not_null = found.get(_ARROW_NOT_NULL) == "true"
        return cls(found.get(_ARROW_COMMENT), is_not_null, found.get(_ARROW_DEFAULT))

    def to_metadata(self) -> dict[bytes | str, bytes | str]:
        """The reverse of `from_metadata`. On a schema, the comment is that of the table."""
        texts = {
            _ARROW_COMMENT: self.comment,
            _ARROW_NOT_NULL: "true" if self.not_null else None,
            _ARROW_DEFAULT: self.default,
        }
        return {key: text.encode() for key, text in texts.items() if text}


@dataclass(frozen=True)
class AttributeChanges:
    """New attributes, by column name. A comment or a default that is None or empty is removed."""

    comment: str | None = None
    """That of the table. Here None leaves it as it is."""
    comments: Mapping[str, str | None] = field(default_factory=dict)
    """These names may also be those of struct fields, with dots."""
    not_null: Mapping[str, bool] = field(default_factory=dict)
    defaults: Mapping[str, str | None] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return self.comment is not None or any((self.comments, self.not_null, self.defaults))

    @classmethod
    def declaring(
        cls, comment: str | None, columns: Mapping[str, ColumnAttributes]
    ) -> AttributeChanges:
        """Return the changes that set these attributes, and remove none."""
        return cls(
            comment,
            {name: one.comment for name, one in columns.items() if one.comment},
            {name: True for name, one in columns.items() if one.not_null},
            {name: one.default for name, one in columns.items() if one.default},
        )

    @classmethod
    def from_arrow(
        cls, fields: Iterable[pa.Field[Any]], metadata: Mapping[bytes, bytes] | None
    ) -> AttributeChanges:
        """Return what a new table declares in the metadata of its Arrow fields and schema."""
        columns = {one.name: ColumnAttributes.from_metadata(one.metadata) for one in fields}
        return cls.declaring(ColumnAttributes.from_metadata(metadata).comment, columns)

    def apply(self, row: SchemaNode) -> SchemaNode:
        """Return a table's root node with these changes."""
        for name in (*self.not_null, *self.defaults):
            if "." in name:
                raise InvalidRequestError(
                    f'"{name}" is a field of a struct; only a column takes NOT NULL or a default'
                )
        changes: dict[ColumnPath, _AvroChanges] = defaultdict(dict)
        by_key = {_DOC: self.comments, _NOT_NULL: self.not_null, _DEFAULT: self.defaults}
        for key, values in by_key.items():
            for name, value in values.items():
                changes[tuple(name.split("."))][key] = value
        if self.comment is not None:
            row = replace(row, avro_type=_update_json(row.avro_type or "{}", {_DOC: self.comment}))
        return _change_fields(row, changes, ()) if changes else row


def table_comment(row: SchemaNode) -> str | None:
    comment: str | None = json.loads(row.avro_type or "{}").get(_DOC)
    return comment or None


def _change_fields(
    parent: SchemaNode, changes: Mapping[ColumnPath, _AvroChanges], path: ColumnPath
) -> SchemaNode:
    """Change the fields at some paths below `parent`. A path need not name a list's element."""
    if parent.kind in (NodeKind.LIST, NodeKind.MAP):
        *keys, inner = parent.children
        within = {one[one[0] == inner.name and len(one) > 1 :]: to for one, to in changes.items()}
        return parent.with_children([*keys, _change_fields(inner, within, path)])
    children = dict(parent.by_name)
    below: dict[str, dict[ColumnPath, _AvroChanges]] = defaultdict(dict)
    for (name, *rest), change in changes.items():
        if name not in children:
            hint = did_you_mean(name, children)
            raise InvalidRequestError(f'no column "{dotted((*path, name, *rest))}"{hint}')
        if rest:
            below[name][tuple(rest)] = change
        else:
            children[name] = _change_field(children[name], change)
    for name, inner_changes in below.items():
        children[name] = _change_fields(children[name], inner_changes, (*path, name))
    return parent.with_children(children.values())


def _change_field(column: SchemaNode, changes: _AvroChanges) -> SchemaNode:
    attributes = json.loads(column.avro_attributes or "{}")
    # Another writer's required field loses that with its NOT NULL.
    optional = column.optional or changes.get(_NOT_NULL) is False
    if optional != column.optional or (optional and column.avro_attributes is None):
        attributes.setdefault("default", None)
    text = _update_json(compact_json(attributes), changes)
    return replace(column, optional=optional, avro_attributes=text)


def _update_json(text: str, changes: _AvroChanges) -> str:
    attributes: dict[str, Any] = json.loads(text)
    for key, value in changes.items():
        if isinstance(value, str) and len(value) > MAX_TEXT_LENGTH:
            raise TooLargeError(
                f"a comment or a default has at most {MAX_TEXT_LENGTH:,} characters"
            )
        if value:
            attributes[key] = value
        else:
            attributes.pop(key, None)
    return compact_json(attributes)
