"""The deletes of Hudi releases before 0.14, which are a Java array in the form of Kryo 4.

Kryo writes each object as its class, a mark, and then its fields in the order of their names. A
class comes by name at first, and later by number. The mark says that the object is new, or which
earlier one it is. Nothing states its length, and the numbers depend on all that came before, so
this is the one format that is walked an entry at a time.

Only the classes that Hudi puts in a delete block are known here, each in its own place. So there is
no recursion, and time and memory are bounded by the size of the content.
"""

import re
import struct
from collections.abc import Callable
from datetime import date
from decimal import Decimal
from typing import NamedTuple, TypeVar, cast

from hudi_flight_engine.errors import UnsupportedError

_Object = TypeVar("_Object")

_KEY = "org.apache.hudi.common.model.HoodieKey"
_DELETE = "org.apache.hudi.common.model.DeleteRecord"
_BUILT_IN_CLASSES = "int", "String", "float", "boolean", "byte", "char", "short", "long", "double"
_REGISTERED = "registered by Hudi"
"""Stands for any class with a later number. Only Avro's `Utf8` among them can order rows."""

_NULL, _NEW = 0, 1
"""The first two values of a class or a mark. Higher ones count the known classes or objects."""
_ASCII_TEXT = re.compile(rb"[\x00-\x7f]+[\x80-\xff]")
_FLOAT, _DOUBLE = struct.Struct(">f"), struct.Struct(">d")
_MAX_DECIMAL_BYTES, _MAX_SCALE = 16, 38
_MAX_NAME_CHARACTERS = 200


class KryoDelete(NamedTuple):
    """One entry of a delete block."""

    key: str | None
    ordering: object
    """None if the delete applies whatever the ordering value of the row."""


def read_kryo_deletes(data: bytes, path: str, *, has_ordering: bool) -> list[KryoDelete]:
    """Decode an array of `DeleteRecord`, or without `has_ordering` one of `HoodieKey`.

    Raises `ValueError` for damage.
    """
    cursor = _KryoCursor(data, path)
    item_class, read_item = (_DELETE, cursor.delete) if has_ordering else (_KEY, cursor.key)

    def read_items() -> list[KryoDelete]:
        return [cursor.instance(item_class, read_item) for _ in range(cursor.length())]

    deletes = cursor.instance(f"[L{item_class};", read_items)
    if cursor.position != len(data):
        raise ValueError("the deletes do not end with the block")
    return deletes


class _KryoCursor:
    """Reads forward through Kryo's bytes, and raises `ValueError` at their end."""

    def __init__(self, data: bytes, path: str) -> None:
        self.position = 0
        self._data = data
        self._path = path
        self._class_names: list[str] = []
        self._objects: list[tuple[object, object]] = []
        """Each object so far, after the function that read it, which stands for its class."""

    # Hudi's classes

    def delete(self) -> KryoDelete:
        return KryoDelete(self.instance(_KEY, self.key).key, self._ordering_value())

    def key(self) -> KryoDelete:
        self._shared(self._text)  # the partition path
        return KryoDelete(self._shared(self._text), None)

    def _ordering_value(self) -> object:
        match name := self._class_name():
            case None:
                return None
            case "int":  # Hudi takes the `int` 0 to mean that there is no ordering value
                return self._signed(32) or None
            case "long":
                return self._signed(64)
            case "float" | "double":
                form = _FLOAT if name == "float" else _DOUBLE
                return form.unpack(self._take(form.size))[0]
            case "boolean":
                return self._byte() == 1
            case "String":
                return self._shared(self._text)
            case "java.math.BigDecimal":
                return self._shared(self._decimal)
            case "java.time.LocalDate":
                return self._shared(self._date)
        if name == _REGISTERED:
            return self._shared(self._avro_text)
        raise UnsupportedError(
            f"deletes with ordering values of the Java class {name[:_MAX_NAME_CHARACTERS]} cannot "
            f"be read, and {self._path} has one; compact the table with Spark"
        )

    def _avro_text(self) -> str:
        return self._take(self.length()).decode()

    def _decimal(self) -> Decimal:
        digits, scale = self._take(self.length()), self._signed(32)
        if len(digits) > _MAX_DECIMAL_BYTES or not 0 <= scale <= _MAX_SCALE:
            raise ValueError("a decimal is out of range")
        return Decimal(f"{int.from_bytes(digits, signed=True)}e-{scale}")

    def _date(self) -> date:
        return date(min(self._unsigned(32), date.max.year + 1), self._byte(), self._byte())

    # Classes and objects

    def instance(self, name: str, read: Callable[[], _Object]) -> _Object:
        """Read an object that must be of this class, and not null."""
        if self._class_name() != name or (value := self._shared(read)) is None:
            raise ValueError(f"{name} was expected")
        return value

    def _class_name(self) -> str | None:
        number = self._unsigned(32)
        if number == _NULL:
            return None
        if number != _NEW:
            is_built_in = number - 2 < len(_BUILT_IN_CLASSES)
            return _BUILT_IN_CLASSES[number - 2] if is_built_in else _REGISTERED
        index = self._unsigned(32)
        if index == len(self._class_names):
            self._class_names.append(self._text())
        if index >= len(self._class_names):
            raise ValueError("a class has no name")
        return self._class_names[index]

    def _shared(self, read: Callable[[], _Object]) -> _Object | None:
        """Read a mark, and then the object unless it is null or came before."""
        mark = self._unsigned(32)
        if mark == _NULL:
            return None
        if mark == _NEW:
            index = len(self._objects)
            self._objects.append((None, None))  # it is numbered before its fields are
            self._objects[index] = read, (value := read())
            return value
        if mark - 2 >= len(self._objects) or self._objects[mark - 2][0] != read:
            raise ValueError("a reference leads to no object of its class")
        return cast(_Object, self._objects[mark - 2][1])

    # Numbers and text

    def length(self) -> int:
        """Read the length of an array, each item of which takes at least a byte."""
        length = self._unsigned(32) - 1
        if not 0 <= length <= len(self._data) - self.position:
            raise ValueError("an array is longer than the block")
        return length

    def _text(self) -> str:
        """Short ASCII has its last byte marked. Other text begins with its number of characters."""
        if short := _ASCII_TEXT.match(self._data, self.position):
            self.position = short.end()
            return short[0][:-1].decode() + chr(short[0][-1] & 0x7F)
        first = self._byte()
        count = (first & 0x3F | (self._unsigned(32) << 6 if first & 0x40 else 0)) - 1
        if first < 0x80 or count < 0:
            raise ValueError("text is missing")
        start = self.position
        if not self._take(count).isascii():  # then each character has one to three bytes
            self.position = start
            for _ in range(count):
                lead = self._byte()
                self._take((lead >= 0xC0) + (lead >= 0xE0))
        # Java counts and encodes the two halves of a surrogate pair one by one.
        halves = self._data[start : self.position].decode(errors="surrogatepass")
        return halves.encode("utf-16", "surrogatepass").decode("utf-16")

    def _signed(self, bits: int) -> int:
        zigzag = self._unsigned(bits)
        return zigzag >> 1 ^ -(zigzag & 1)

    def _unsigned(self, bits: int) -> int:
        """Read a number that has seven bits in each byte, and all that is left in its last one."""
        value = shift = 0
        while (byte := self._byte()) & 0x80 and bits - shift > 8:
            value |= (byte & 0x7F) << shift
            shift += 7
        value |= byte << shift
        if value >> bits:
            raise ValueError("a number is too large")
        return value

    def _byte(self) -> int:
        if self.position >= len(self._data):
            raise ValueError("past the end")
        self.position += 1
        return self._data[self.position - 1]

    def _take(self, size: int) -> bytes:
        if size > len(self._data) - self.position:
            raise ValueError("past the end")
        self.position += size
        return self._data[self.position - size : self.position]
