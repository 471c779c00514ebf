"""A topic's offsets as a table stores them: the sequence of one writer for each partition."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from hudi_flight_tools.ingest.errors import IngestError

_SKIP = "--skip-lost goes on from the earliest message that is left"


class Span(NamedTuple):
    """The offsets that a partition has now, less `end`."""

    start: int
    end: int


@dataclass(frozen=True)
class Topic:
    name: str
    id: str
    """Tells it from an earlier topic of the same name, whose offsets mean nothing here."""

    def writer(self, partition: int) -> str:
        return f"{self._prefix}{partition}"

    def offsets_in(self, writers: Mapping[str, int]) -> dict[int, int]:
        return {
            int(writer.removeprefix(self._prefix)): offset
            for writer, offset in writers.items()
            if writer.startswith(self._prefix)
        }

    def replaces_one_in(self, writers: Mapping[str, int]) -> bool:
        has_name = any(writer.startswith(f"kafka:{self.name}:") for writer in writers)
        return has_name and not self.offsets_in(writers)

    @property
    def _prefix(self) -> str:
        return f"kafka:{self.name}:{self.id}:"


def starts(
    topic: Topic, spans: Mapping[int, Span], writers: Mapping[str, int], *, skip_lost: bool
) -> tuple[dict[int, int], list[str]]:
    """Where to read each partition from, and what is lost by that."""
    stored, losses = topic.offsets_in(writers), []
    if topic.replaces_one_in(writers):
        losses.append(f'the table was fed by another topic "{topic.name}", since deleted')
    for partition, (start, end) in spans.items():
        offset, place = stored.get(partition, start), f"{topic.name} partition {partition}"
        if offset > end:
            raise IngestError(
                f"the table has {place} up to offset {offset}, but it ends at {end}: "
                "the brokers have lost messages that the table holds"
            )
        if offset < start:
            losses.append(f"{place} lost offsets {offset} to {start - 1} before they were read")
    if losses and not skip_lost:
        raise IngestError("; ".join([*losses, _SKIP]))
    return {
        number: max(stored.get(number, 0), span.start) for number, span in spans.items()
    }, losses
