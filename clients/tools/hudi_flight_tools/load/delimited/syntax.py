"""Where records and fields end. Arrow's reader forgives broken quotes, so they are checked here."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.schema.nested import Array
from hudi_flight_tools.load.errors import LoadError
from hudi_flight_tools.load.sources import Source
from hudi_flight_tools.load.text import MOST_RECORD_BYTES, count_lines

_LINE_END = r"\r\n|\n|\r"
_QUOTE_FLAGS = "pass --escape '\\' if a backslash escapes quotes, or --quote '' if they are text"


class Block(NamedTuple):
    """Whole records."""

    data: bytes
    line: int
    is_regular: bool
    """Its quotes are as RFC 4180 has them, and no spaces are to be dropped."""


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quote: str
    escape: str
    trims: bool
    """Spaces around a field with no quotes are dropped, as those around quotes always are."""

    def blocks(self, texts: Iterator[bytes], source: Source, line: int) -> Iterator[Block]:
        rest = b""
        for text in texts:
            data = rest + text
            end = self._regular_end(data)
            is_regular = end > 0 and self._unfinished.fullmatch(data, end) is not None
            if not is_regular:
                end = sum(map(len, self.records(data)))
            whole, rest = data[:end], data[end:]
            if whole:
                yield Block(whole, line, is_regular)
                line += count_lines(whole)
            if not self._unfinished.fullmatch(rest):
                problem = "text follows the closing quote of a field, or that quote is missing"
                raise LoadError(f"{source.at(line)}: {problem}; {_QUOTE_FLAGS}")
            if len(rest) > MOST_RECORD_BYTES:
                break
        if rest:
            limit = f" within {MOST_RECORD_BYTES >> 20} MiB" * (len(rest) > MOST_RECORD_BYTES)
            problem = f"the row does not end{limit}, as when a quote is never closed"
            raise LoadError(f"{source.at(line)}: {problem}; {_QUOTE_FLAGS}")

    def records(self, data: bytes) -> list[bytes]:
        """With their line ends, up to the first that is not whole and sound."""
        found: list[bytes] = self._record_or_rest.findall(data)
        return found if not found or found[-1] else found[:-1]

    def widths(self, records: Any) -> Any:
        field = f"{self._pad}{self._quoted}{self._pad}|{self._bare}*"
        return np.asarray(pc.count_substring_regex(records, f"(?s)(?:{field})(?:{self._end})"))

    def unpadded(self, records: Array) -> Array:
        pad = self._pad
        bare = f"{pad}({self._bare}*?){pad}" if self.trims else f"({self._bare}*)"
        field = f"(?s)(?:{pad}({self._quoted}){pad}|{bare})({self._end})"
        return pc.replace_substring_regex(records, field, r"\1\2\3")

    def are_blank(self, records: Array) -> Any:
        blank = rf"^[\s\x1a{_literal(self.delimiter)}]*$"
        return pc.match_substring_regex(records, blank).to_numpy(zero_copy_only=False)

    def quotes_everything(self, data: bytes) -> bool:
        record = f"{self._quoted}(?:{_literal(self.delimiter)}{self._quoted})*(?:{_LINE_END})"
        pattern = re.compile(rf"{record}|\s*".encode(), re.DOTALL)
        return all(map(pattern.fullmatch, self.records(data)))

    def _regular_end(self, data: bytes) -> int:
        """Where the last whole record ends, or 0 if counting quotes cannot tell."""
        if self.escape:
            return 0
        view = np.frombuffer(data, np.uint8)
        has_quotes = self.quote and self.quote.encode() in data
        quotes = np.flatnonzero(view == ord(self.quote)) if has_quotes else np.empty(0, np.int64)
        end = _line_start(data, len(data))
        while (count := int(np.searchsorted(quotes, end))) % 2:
            end = _line_start(data, int(quotes[count - 1]))
        view, quotes = view[:end], quotes[:count]  # so what is before the start is a line end
        beside = np.concatenate([view[quotes[0::2] - 1], view[quotes[1::2] + 1]])
        if not _among(beside, f"{self.delimiter}{self.quote}\r\n").all():
            return 0
        return 0 if self.trims and end and self._is_padded(data, view, quotes) else end

    def _is_padded(self, data: bytes, view: Any, quotes: Any) -> bool:
        present = "".join(space for space in self._spaces if space.encode() in data)
        if not present:
            return False
        spaces, edges = np.flatnonzero(_among(view, present)), f"{self.delimiter}\r\n"
        pads = spaces[_among(view[spaces - 1], edges) | _among(view[spaces + 1], edges)]
        return bool((np.searchsorted(quotes, pads) % 2 == 0).any())

    @property
    def _spaces(self) -> str:
        return " \t".replace(self.delimiter, "")

    @property
    def _pad(self) -> str:
        return f"[{self._spaces}]*"

    @property
    def _end(self) -> str:
        return f"{_literal(self.delimiter)}|{_LINE_END}"

    @property
    def _bare(self) -> str:
        """One character of a field that has no quotes."""
        plain = rf"[^{_literal(self.delimiter + self.escape)}\r\n]"
        return f"(?:{plain}|{_literal(self.escape)}.)" if self.escape else plain

    @property
    def _opening(self) -> str:
        return _literal(self.quote) or r"[^\s\S]"

    @property
    def _open(self) -> str:
        """A quoted field, less its closing quote."""
        if not self.quote:
            return self._opening
        plain = f"[^{_literal(self.quote + self.escape)}]*"
        escaped = f"|{_literal(self.escape)}." if self.escape else ""
        return f"{self._opening}{plain}(?:(?:{self._opening * 2}{escaped}){plain})*"

    @property
    def _quoted(self) -> str:
        return self._open + self._opening

    @property
    def _field(self) -> str:
        pad = self._pad
        return f"(?>{pad}{self._quoted}{pad}|(?!{pad}{self._opening}){self._bare}*)"

    @cached_property
    def _record_or_rest(self) -> re.Pattern[bytes]:
        record = f"{self._field}(?:{_literal(self.delimiter)}{self._field})*(?:{_LINE_END})"
        return re.compile(f"({record})|.+".encode(), re.DOTALL)

    @cached_property
    def _unfinished(self) -> re.Pattern[bytes]:
        last = f"(?:{self._pad}{self._open}|{self._field})(?:{_literal(self.escape)})?"
        return re.compile(f"(?:{self._field}{_literal(self.delimiter)})*{last}".encode(), re.DOTALL)


def joined(records: Array) -> pa.Buffer:
    together = pa.ListArray.from_arrays([0, len(records)], records)
    text: Any = pc.call_function("binary_join", [together, ""])[0]
    buffer: pa.Buffer = text.as_buffer()
    return buffer


def _literal(characters: str) -> str:
    """Spelled alike for Python's regular expressions and for Arrow's."""
    return "".join(f"\\x{ord(character):02x}" for character in characters)


def _among(view: Any, characters: str) -> Any:
    found = view == ord(characters[0])
    for character in characters[1:]:
        found |= view == ord(character)
    return found


def _line_start(data: bytes, before: int) -> int:
    feed = data.rfind(b"\n", 0, before)
    return max(feed, data.rfind(b"\r", feed + 1, before)) + 1
