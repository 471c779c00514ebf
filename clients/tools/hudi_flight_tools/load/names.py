"""From what a file calls a column to a name that Hudi can store."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from hudi_flight_engine.schema.nested import child_types

_VALID = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_CAMEL_CASE = re.compile(r"[a-z][A-Z]")
_SPELLED = str.maketrans(
    {"ß": "ss", "æ": "ae", "œ": "oe", "ø": "o", "ł": "l", "đ": "d", "þ": "th", "%": " pct "}
)


def storable(label: str) -> str:
    """A valid name as it is, and `Order Date` as `order_date`. Empty if nothing is left."""
    if _VALID.fullmatch(label):
        return label
    letters = unicodedata.normalize("NFKD", label).lower().translate(_SPELLED)
    words = re.findall(r"[^\W_]+", re.sub(r"[\u0300-\u036f]", "", letters))
    name = re.sub(r"[^\x00-\x7f]", lambda letter: f"u{ord(letter[0]):04x}", "_".join(words))
    return f"_{name}" if name[:1].isdigit() else name


def from_header(label: str) -> str:
    """Capitals in a header are for show, except in camelCase."""
    name = storable(label)
    return name if _CAMEL_CASE.search(name) else name.lower()


def folded(label: str) -> str:
    """The same for all spellings of a name."""
    return storable(label).lower().replace("_", "")


def match(label: str, names: Iterable[str]) -> str | None:
    """The one name that the label most closely spells."""
    names = list(names)
    if label in names:
        return label
    for fold in (lambda name: storable(name).lower(), folded):
        wanted = fold(label)
        found = [name for name in names if fold(name) == wanted]
        if wanted and len(found) == 1:
            return found[0]
    return None


def with_storable_fields(kind: pa.DataType, stored: pa.DataType) -> pa.DataType:
    """Renames the fields of structs, after those of `stored` where they match."""
    known = dict(child_types(stored))
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        item = with_storable_fields(kind.value_type, next(iter(known.values()), pa.null()))
        make: Any = pa.list_ if pa.types.is_list(kind) else pa.large_list
        renamed: pa.DataType = make(kind.value_field.with_type(item))
        return renamed
    if not isinstance(kind, pa.StructType) or pa.types.is_map(stored):
        return kind
    fields = []
    for field in kind:
        name = match(field.name, known) or storable(field.name)
        child = with_storable_fields(field.type, known.get(name, pa.null()))
        fields.append(field.with_name(name).with_type(child))
    return pa.struct(fields)
