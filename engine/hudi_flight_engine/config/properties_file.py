"""Parsing and writing Java properties files, the format of `hoodie.properties`."""

import codecs
import re
from collections.abc import Iterator, Mapping

from hudi_flight_engine.errors import CorruptError

_LINE_END = re.compile(r"\r\n|\r|\n")
_ENTRY = re.compile(r"((?:\\.|[^\\=: \t\f])*)[ \t\f]*[=:]?[ \t\f]*(.*)", re.DOTALL)
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|.)", re.DOTALL)
_NEEDS_ESCAPE = re.compile(r"[\\=:#!]|[^ -~]|^ ")
_CONTROLS = {"t": "\t", "n": "\n", "r": "\r", "f": "\f"}


def parse_properties(data: bytes) -> dict[str, str]:
    text = _decode(data)
    if "\0" in text:  # a crash can leave zeros in place of the last lines
        raise CorruptError("hoodie.properties is damaged: it holds zero bytes")
    entries = {}
    for line in _logical_lines(text):
        if entry := _ENTRY.match(line):
            entries[_unescape(entry[1])] = _unescape(entry[2])
    return entries


def render_properties(entries: Mapping[str, str]) -> bytes:
    lines = []
    for key, value in entries.items():
        escaped_key = re.sub(r" ", r"\\ ", _escape(key))
        lines.append(f"{escaped_key}={_escape(value)}\n")
    return "".join(lines).encode("ascii")


def _decode(data: bytes) -> str:
    """Decode Latin-1, which Java writes, unless a byte order mark names another encoding."""
    if data.startswith(codecs.BOM_UTF8):
        return data.decode("utf-8-sig", "replace")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace")
    return data.decode("latin-1")


def _logical_lines(text: str) -> Iterator[str]:
    """Yield the lines, with comments left out and continuations joined."""
    joined = ""
    for natural in _LINE_END.split(text):
        line = natural.lstrip(" \t\f")
        if not joined and (not line or line[0] in "#!"):
            continue
        trailing_backslashes = len(line) - len(line.rstrip("\\"))
        if trailing_backslashes % 2:
            joined += line[:-1]
        else:
            yield joined + line
            joined = ""
    if joined:
        yield joined


def _unescape(text: str) -> str:
    def plain(escape: re.Match[str]) -> str:
        body = escape[1]
        if body == "u":
            raise CorruptError("hoodie.properties has a \\u that four hex digits do not follow")
        return chr(int(body[1:], 16)) if len(body) > 1 else _CONTROLS.get(body, body)

    # Java writes a character beyond the basic plane as two escapes; the round trip joins them.
    units = _ESCAPE.sub(plain, text).encode("utf-16", "surrogatepass")
    return units.decode("utf-16", "replace")


def _escape(text: str) -> str:
    def escaped(match: re.Match[str]) -> str:
        if match[0] in "\\=:#!":
            return "\\" + match[0]
        digits = match[0].encode("utf-16-be", "surrogatepass").hex().upper()
        return "".join(f"\\u{digits[at : at + 4]}" for at in range(0, len(digits), 4))

    return _NEEDS_ESCAPE.sub(escaped, text)
