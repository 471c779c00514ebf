"""What notebooks and terminals show."""

import shutil
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from html import escape
from typing import Self, TextIO

import pyarrow as pa

_LONGEST_CELL = 200


def html_table(title: str, header: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    head = f"<thead>{_row('th', header)}</thead>" if header else ""
    body = "".join(_row("td", row) for row in rows)
    return f"<div><b>{escape(title)}</b><table>{head}<tbody>{body}</tbody></table></div>"


def html_fields(title: str, values: Mapping[str, object]) -> str:
    return html_table(title, (), values.items())


def _row(tag: str, values: Iterable[object]) -> str:
    cells = (f'<{tag} style="text-align:left">{escape(_text(one))}</{tag}>' for one in values)
    return f"<tr>{''.join(cells)}</tr>"


def _text(value: object) -> str:
    text = ", ".join(map(str, value)) if isinstance(value, tuple) else str(value)
    return text if len(text) <= _LONGEST_CELL else text[:_LONGEST_CELL] + "…"


_QUIET_SECONDS = 1.0
_REDRAW_SECONDS = 0.2
_BAR_WIDTH = 20


class ProgressBar:
    """Shows only once a transfer has taken a while, and leaves nothing behind."""

    def __init__(self, label: str, wanted: bool | None) -> None:
        self.rows = 0
        self._bytes = 0
        self._label = label if label.isprintable() else ascii(label)
        self._screen = _screen(wanted)
        self._started = time.monotonic()
        self._next_draw = self._started + _QUIET_SECONDS
        self._width = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._width:
            self._draw("", end="\r")

    def add(self, batch: pa.RecordBatch, done: float | None) -> None:
        """`done` is the share of the whole transfer, where that is known."""
        self.rows += batch.num_rows
        if self._screen is None:
            return
        self._bytes += batch.nbytes
        if (now := time.monotonic()) < self._next_draw:
            return
        self._next_draw = now + _REDRAW_SECONDS
        bar = "" if done is None else f" [{'#' * int(done * _BAR_WIDTH):{_BAR_WIDTH}}] {done:.0%}"
        speed = self._bytes / 1e6 / max(now - self._started, _REDRAW_SECONDS)
        self._draw(f"{self._label}{bar}  {self.rows:,} rows  {speed:,.1f} MB/s")

    def _draw(self, line: str, end: str = "") -> None:
        line = line[: shutil.get_terminal_size().columns - 1]
        with suppress(OSError, ValueError):  # a closed screen must not fail the transfer
            print(f"\r{line:{self._width or ''}}", end=end, file=self._screen, flush=True)
        self._width = max(self._width, len(line))


def _screen(wanted: bool | None) -> TextIO | None:
    if wanted is False:
        return None
    if type(sys.stdout).__module__.startswith("ipykernel."):
        return sys.stdout  # a notebook shows standard error as a warning
    is_terminal = getattr(sys.stderr, "isatty", bool)
    return sys.stderr if wanted or is_terminal() else None
