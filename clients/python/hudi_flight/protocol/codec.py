"""Converts requests between JSON and dataclasses.

A dataclass's type hints say what its JSON may hold. Decoding checks every value against them, and
its errors name the field that is wrong.
"""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from datetime import date
from decimal import Decimal
from difflib import get_close_matches
from functools import cache
from types import NoneType, UnionType
from typing import (
    Any,
    ClassVar,
    Literal,
    NamedTuple,
    Self,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

import pyarrow as pa

from hudi_flight.errors import InvalidRequestError, UnsupportedError

_JSON_KINDS: dict[type, str] = {
    float: "a fraction",
    str: "a string",
    int: "a whole number",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class JsonMessage:
    """The base class of a message: a JSON object with known fields.

    A field that is null counts as left out. A field whose name is a Python keyword has an
    underscore after it in the dataclass.
    """

    RESERVED: ClassVar[tuple[str, ...]] = ()
    """Fields that this request refuses. Ignoring one would break the promise that it makes."""

    @classmethod
    def decode(cls, raw: bytes) -> Self:
        """Parse and check a message. Raises `InvalidRequestError` if it is malformed."""
        message: Self = _convert(_parse_json(raw), cls, "")
        return message

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        """Check and convert fields that have the types of parsed JSON, as `decode` does."""
        message: Self = _convert(fields, cls, "")
        return message

    def encode(self) -> bytes:
        """Return the message as JSON, without the fields that have their default."""
        try:
            return _ENCODER.encode(self).encode()
        except TypeError as error:
            raise InvalidRequestError(str(error)) from None


class JsonNumber(float):
    """A JSON fraction that remembers its digits, so that a decimal column gets all of them."""

    def __init__(self, digits: str) -> None:
        self.digits = digits


def _to_json(value: Any) -> object:
    if isinstance(value, JsonMessage):
        kind: type = type(value)
        given, fields = vars(value), _wire_fields(kind).items()
        return {name: given[one.name] for name, one in fields if given[one.name] is not one.default}
    if type(value).__name__ in ("NAType", "NaTType"):  # the nulls of pandas
        return None
    if hasattr(value, "as_py"):  # one of Arrow's values
        return value.as_py()
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, Decimal):
        return str(value)
    if str(getattr(value, "dtype", "")) == "datetime64[ns]":  # for which `tolist` gives numbers
        return pa.array(value.reshape(1))[0] if value.ndim == 0 else list(value)
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays
        return value.tolist()
    raise TypeError(f"a request cannot hold a value of type {type(value).__name__}")


_ENCODER = json.JSONEncoder(default=_to_json)


def _parse_json(raw: bytes) -> object:
    try:
        value = _DECODER.decode(raw.decode())
        if b"\\ud" in raw.lower():  # JSON can spell half a character, which Arrow cannot hold
            json.dumps(value, ensure_ascii=False).encode()
    except ValueError as error:
        raise InvalidRequestError(f"the request is not valid UTF-8 JSON: {error}") from None
    except RecursionError:
        raise InvalidRequestError("the request is nested too deeply") from None
    return value


def _require_unique_fields(pairs: list[tuple[str, object]]) -> dict[str, object]:
    fields: dict[str, object] = {}
    for name, value in pairs:
        if name in fields:
            raise InvalidRequestError(f"the field {json.dumps(name)} is given twice")
        fields[name] = value
    return fields


_DECODER = json.JSONDecoder(parse_float=JsonNumber, object_pairs_hook=_require_unique_fields)


def _convert(value: Any, hint: Any, path: str) -> Any:
    """Convert a JSON value to the type that `hint` names. `path` locates it, for errors."""
    if hint is Any:
        return value
    choices = _list_choices(hint)
    kind = float if isinstance(value, float) else type(value)  # to `isinstance`, a bool is an int
    for choice in choices:
        if value in choice.literals if choice.literals else kind is choice.json_type:
            return _convert_contents(value, choice, path) if kind in (list, dict) else value
    expected = " or ".join(_describe_choice(one) for one in choices if one.hint is not NoneType)
    subject = f'"{path}"' if path else "the request"
    raise InvalidRequestError(f"{subject} must be {expected}, not {json.dumps(value)[:80]}")


def _convert_contents(value: Any, choice: "_Choice", path: str) -> Any:
    item = choice.item
    if item is None:
        return _convert_message(value, choice.hint, f"{path}." if path else "")
    if isinstance(value, dict):
        return {name: _convert(each, item, f"{path}.{name}") for name, each in value.items()}
    # A filter's values and conditions may be a million, so no Python runs for each.
    if item is Any or (item == list[Any] and set(map(type, value)) == {list}):
        return value
    return [_convert(each, item, f"{path}[{index}]") for index, each in enumerate(value)]


def _convert_message(given: Mapping[str, Any], kind: Any, prefix: str) -> Any:
    hints, fields = _type_hints(kind), _wire_fields(kind)
    values = {}
    for name, value in given.items():
        if name in kind.RESERVED:
            if value is not None and value is not False:
                raise UnsupportedError(
                    f'this server does not support the field "{name}"; leave it out'
                )
        elif name not in hints:
            raise InvalidRequestError(
                f'unknown field "{prefix}{name}"; {_suggest_field(name, hints)}'
            )
        elif value is not None:
            values[fields[name].name] = _convert(value, hints[name], prefix + name)
    for name in _required_fields(kind):
        if name not in values:
            raise InvalidRequestError(f'the field "{prefix}{name}" is required')
    return kind(**values)


@cache
def _required_fields(kind: Any) -> list[str]:
    fields = dataclasses.fields(kind)
    return [one.name for one in fields if one.default is one.default_factory is dataclasses.MISSING]


@cache
def _type_hints(kind: Any) -> dict[str, Any]:
    hints = get_type_hints(kind)
    return {name: hints[field.name] for name, field in _wire_fields(kind).items()}


@cache
def _wire_fields(kind: Any) -> dict[str, dataclasses.Field[Any]]:
    """Return a dataclass's fields, by their names on the wire."""
    return {field.name.removesuffix("_"): field for field in dataclasses.fields(kind)}


class _Choice(NamedTuple):
    """One member of a union, taken apart once, since `typing` is slow."""

    hint: Any
    json_type: Any
    literals: tuple[Any, ...] = ()
    item: Any = None
    """The hint for the items of a list, or the values of a dict."""


@cache
def _list_choices(hint: Any) -> tuple[_Choice, ...]:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        return tuple(choice for member in arguments for choice in _list_choices(member))
    if origin is Literal:
        return (_Choice(hint, None, literals=arguments),)
    if origin:
        return (_Choice(hint, origin, item=arguments[-1]),)
    return (_Choice(hint, dict if dataclasses.is_dataclass(hint) else hint),)


def _describe_choice(choice: _Choice) -> str:
    if choice.literals:
        return "one of " + ", ".join(map(json.dumps, choice.literals))
    return _JSON_KINDS[choice.json_type]


def _suggest_field(name: str, known: Iterable[str]) -> str:
    nearest = get_close_matches(name.lower(), list(known), n=1)
    return f'did you mean "{nearest[0]}"?' if nearest else f"the fields are {', '.join(known)}"
