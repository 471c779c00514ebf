"""A file's bytes as blocks of UTF-8, whatever they were saved in."""

import codecs
import re
from collections.abc import Iterator
from itertools import chain

import numpy as np

from hudi_flight_tools.load.errors import LoadError
from hudi_flight_tools.load.settings import Reading
from hudi_flight_tools.load.sources import Source

MOST_RECORD_BYTES = 64 << 20

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_UTF8_LETTER = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}")
# What other code pages look like in cp1252: unused bytes, long runs, and signs inside words.
_NOT_WESTERN = re.compile(
    rb"[\x80-\xff](?:(?<=[\x81-\x83\x88\x8d\x8f\x90\x98\x9d])|(?<!\xa0)[\x80-\xff]{3}"
    rb"|(?<=[a-z][\x8a\x8c\x8e\x9f\xa5\xb9])"
    rb"|(?<=[A-Za-z][\x80\x84\x86\x87\x89\x9a\x9c\xa1-\xa4\xa7\xaf\xb1\xb3\xb6\xbc-\xbf\xf7])"
    rb"(?<!\x9c)[a-z\xe0-\xff])"
)
_NAME_IT = "pass --encoding, such as cp1252, cp1250, cp1251, mac-roman, shift-jis or gbk"


def count_lines(data: bytes) -> int:
    """How many lines end in it, with LF, CRLF or CR."""
    view = np.frombuffer(data, np.uint8)
    ends = view == ord("\n")
    if b"\r" in data:
        returns = view == ord("\r")
        returns[:-1] &= ~ends[1:]
        ends |= returns
    return int(np.count_nonzero(ends))


def marked_encoding(start: bytes) -> str | None:
    """By its byte order mark or, for UTF-16 with none, by where the zeros are."""
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    even, odd = start[0:200:2].count(0), start[1:200:2].count(0)
    if abs(even - odd) > len(start[:200]) / 4:
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def text_blocks(source: Source, reading: Reading) -> Iterator[bytes]:
    """None is empty, none parts a character or a CRLF, and the last one ends a line."""
    blocks = source.blocks(reading.block_bytes)
    first = next(blocks, b"")
    decoder = _Decoder(source, marked_encoding(first) or reading.encoding)
    held = decoder.decode(first).removeprefix(codecs.BOM_UTF8)
    for block in chain(blocks, [b""]):
        text = decoder.decode(block)
        if not text or held.endswith(b"\r"):
            held += text
            continue
        if held:
            yield held
        held = text
    if held:
        yield held if held.endswith((b"\n", b"\r")) else held + b"\n"


class _Decoder:
    """With no encoding, it takes UTF-8, or cp1252 if the first bytes beyond ASCII are not that."""

    def __init__(self, source: Source, encoding: str | None) -> None:
        self._source = source
        self._is_open = encoding is None
        self._is_guess = False
        self._line = 1
        self._use(encoding or "utf-8")

    def decode(self, data: bytes) -> bytes:
        """No bytes mean the end."""
        is_plain = self._encoding in ("utf-8", "cp1252") and not self._codec.getstate()[0]
        text = data if is_plain and data.isascii() else self._recode(data)
        self._line += count_lines(text)
        return text

    def _use(self, encoding: str) -> None:
        self._encoding = self._source.found["encoding"] = encoding
        self._codec = codecs.getincrementaldecoder(encoding)()

    def _recode(self, data: bytes) -> bytes:
        if self._is_guess:
            self._check_western(data)
        try:
            text = self._codec.decode(data, final=not data)
        except UnicodeDecodeError as error:
            return self._recover(bytes(error.object), error.start)
        except UnicodeError as error:
            raise LoadError(f"{self._source.name}: {error}; {_NAME_IT}") from None
        self._is_open &= text.isascii()
        return text.encode()

    def _recover(self, data: bytes, start: int) -> bytes:
        line = self._line + count_lines(data[:start].decode(self._encoding, "replace").encode())
        problem = f"the byte 0x{data[start]:02X} is not {self._encoding}"
        if not (self._is_open and data[:start].isascii()):
            raise LoadError(
                f"{self._source.at(line)}: {problem}, which the text before it is; "
                f"mend the file, or {_NAME_IT}"
            )
        self._is_open, self._is_guess = False, True
        self._use("cp1252")
        self._source.note(
            "encoding", line, f"{problem}, so the file is read as cp1252; --encoding names another"
        )
        return self._recode(data)

    def _check_western(self, data: bytes) -> None:
        if odd := _NOT_WESTERN.search(data) or _UTF8_LETTER.search(data):
            place = self._source.at(self._line + count_lines(data[: odd.start()]))
            raise LoadError(
                f"{place}: the file is not UTF-8, nor does it look like cp1252; {_NAME_IT}"
            )
