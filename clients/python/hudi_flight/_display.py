"""What the client shows to people: HTML tables in notebooks, and a progress bar."""

import shutil
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from html import escape
from typing import Self, TextIO

import pyarrow as pa

_LONGEST_CELL = 200

_QUIET_SECONDS = 1.0
_REDRAW_SECONDS = 0.2
_BAR_WIDTH = 20


def html_table(title: str, header: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    """Render rows as HTML. Every value is escaped, since stored text may hold markup."""
    head = f"<thead>{_html_row('th', header)}</thead>" if header else ""
    body = "".join(_html_row("td", row) for row in rows)
    return f"<div><b>{escape(title)}</b><table>{head}<tbody>{body}</tbody></table></div>"


def html_fields(title: str, values: Mapping[str, object]) -> str:
    """Render names and values as an HTML table of two columns."""
    return html_table(title, (), values.items())


def _html_row(tag: str, values: Iterable[object]) -> str:
    cells = (
        f'<{tag} style="text-align:left">{escape(_format_cell(one))}</{tag}>' for one in values
    )
    return f"<tr>{''.join(cells)}</tr>"


def _format_cell(value: object) -> str:
    text = ", ".join(map(str, value)) if isinstance(value, tuple) else str(value)
    return text if len(text) <= _LONGEST_CELL else text[:_LONGEST_CELL] + "…"


class ProgressBar:
    """A one-line progress bar. It appears only if a transfer is slow, and is erased at the end."""

    def __init__(self, label: str, is_wanted: bool | None) -> None:
        self.rows = 0
        self._bytes = 0
        self._label = label if label.isprintable() else ascii(label)
        self._output = _choose_output(is_wanted)
        self._started = time.monotonic()
        self._next_draw = self._started + _QUIET_SECONDS
        self._width = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._width:
            self._draw("", end="\r")

    def add(self, batch: pa.RecordBatch, fraction_done: float | None) -> None:
        """Count a batch. `fraction_done` is that of the whole transfer, if it is known."""
        self.rows += batch.num_rows
        if self._output is None:
            return
        self._bytes += batch.nbytes
        if (now := time.monotonic()) < self._next_draw:
            return
        self._next_draw = now + _REDRAW_SECONDS
        bar = ""
        if fraction_done is not None:
            bar = f" [{'#' * int(fraction_done * _BAR_WIDTH):{_BAR_WIDTH}}] {fraction_done:.0%}"
        speed = self._bytes / 1e6 / max(now - self._started, _REDRAW_SECONDS)
        self._draw(f"{self._label}{bar}  {self.rows:,} rows  {speed:,.1f} MB/s")

    def _draw(self, line: str, end: str = "") -> None:
        line = line[: shutil.get_terminal_size().columns - 1]
        with suppress(OSError, ValueError):  # a closed screen must not fail the transfer
            print(f"\r{line:{self._width or ''}}", end=end, file=self._output, flush=True)
        self._width = max(self._width, len(line))


def _choose_output(is_wanted: bool | None) -> TextIO | None:
    """Return where to draw the bar, or None if there should be no bar."""
    if is_wanted is False:
        return None
    if type(sys.stdout).__module__.startswith("ipykernel."):
        return sys.stdout  # a notebook shows standard error as a warning
    is_terminal = getattr(sys.stderr, "isatty", bool)
    return sys.stderr if is_wanted or is_terminal() else None
