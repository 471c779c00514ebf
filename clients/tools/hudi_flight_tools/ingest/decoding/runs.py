"""Finds the bad messages by halving, and gathers the others for one commit."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from hudi_flight_tools.ingest.decoding.changes import Changes, common_type, joined
from hudi_flight_tools.ingest.decoding.formats import Decoder, Layout
from hudi_flight_tools.ingest.errors import BadMessageError


@dataclass(frozen=True)
class Run:
    """The first `count` of some messages. Each has either a row or a reason."""

    count: int
    changes: Changes
    reasons: dict[int, str]

    def refusing(self, reasons: Mapping[int, str]) -> "Run":
        """With more bad messages, less their rows."""
        rows = np.flatnonzero(~np.isin(self.changes.places, list(reasons)))
        return Run(self.count, self.changes.take(rows), self.reasons | dict(reasons))

    def part(self, start: int, end: int) -> "Run":
        """Its messages count from 0 again."""
        first, last = np.searchsorted(self.changes.places, (start, end))
        changes = self.changes.take(np.arange(first, last))
        reasons = {at - start: why for at, why in self.reasons.items() if start <= at < end}
        return Run(end - start, replace(changes, places=changes.places - start), reasons)


def first_run(decoder: Decoder, messages: pa.RecordBatch, layout: Layout, *, past_bad: bool) -> Run:
    """As many messages as agree on their types: nearly always all.

    Unless `past_bad`, the first bad message is the last of the run.
    """
    parts: list[Changes] = []
    reasons: dict[int, str] = {}
    kind: pa.DataType = pa.null()
    count = 0
    for outcome in _outcomes(decoder, messages, layout, 0):
        if isinstance(outcome, str):
            reasons[count] = outcome
            count += 1
            if not past_bad:
                break
            continue
        try:
            kind = common_type(kind, outcome.type)
        except BadMessageError:
            break  # once the run is in the table, the table's type decides
        parts.append(outcome)
        count += len(outcome)
    try:
        return Run(count, joined(parts), reasons)
    except BadMessageError:
        return Run(count, parts[0], reasons).part(0, int(parts[1].places[0]))


def _outcomes(
    decoder: Decoder, messages: pa.RecordBatch, layout: Layout, start: int
) -> Iterator[Changes | str]:
    """In order, the rows of several messages or the reason against one."""
    try:
        changes = decoder.decode(messages, layout)
    except BadMessageError as error:
        if len(messages) == 1:
            yield str(error)
            return
    else:
        yield replace(changes, places=changes.places + start)
        return
    half = len(messages) // 2
    yield from _outcomes(decoder, messages.slice(0, half), layout, start)
    yield from _outcomes(decoder, messages.slice(half), layout, start + half)
