"""The metadata table's indexes, as one snapshot may use them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from hudi_flight_engine.errors import CorruptError, UnsupportedError
from hudi_flight_engine.metadata.folder import MetadataFolder
from hudi_flight_engine.metadata.lookup.coverage import Coverage, coverage_of, read_commit
from hudi_flight_engine.metadata.lookup.partition import IndexPartition
from hudi_flight_engine.metadata.view import View, open_view
from hudi_flight_engine.read.files.rows import RowReader
from hudi_flight_engine.storage.overlap import both
from hudi_flight_engine.timeline.active import list_timeline
from hudi_flight_engine.timeline.commits import Commit
from hudi_flight_engine.timeline.files import BaseFile
from hudi_flight_engine.timeline.instants import Instant

Answer = TypeVar("Answer")

# Costs are counted in openings of a small file.
_ASKING_COST = 16
_BYTES_FOR_AN_OPENING = 1 << 20


@dataclass
class _Memo:
    """What a table's calls share. Threads may race for it, and at worst repeat some work."""

    opened: tuple[object, View | None] = None, None
    """The metadata table, and the state of the data table that it was listed after."""
    spent: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    """By partition: what asking the indexes for keys has cost so far."""
    nbytes = 0


@dataclass(frozen=True)
class _Read:
    commit: Commit

    @property
    def nbytes(self) -> int:
        return len(self.commit.extra.get("schema", "")) + 512 * len(self.commit.stats)


def _memo(reader: RowReader) -> _Memo:
    return reader.cache.get("indexes", _Memo)


def pays(reader: RowReader, cold: Sequence[BaseFile], extra_cost: int = 0) -> bool:
    """Whether to ask an index for keys, rather than open these files.

    Opening them costs more, but only once. So the index is asked until it has cost as much.
    """
    partitions = {base.partition for base in cold}
    spent, cost = _memo(reader).spent, _ASKING_COST + extra_cost
    opening = len(cold) + sum(base.size for base in cold) // _BYTES_FOR_AN_OPENING
    if cost + sum(spent[partition] for partition in partitions) >= opening:
        return False
    for partition in partitions:
        spent[partition] += cost / len(partitions)
    return True


def consult(
    reader: RowReader, name: str, ask: Callable[[IndexPartition], Answer | None]
) -> Answer | None:
    """None if the index is absent, damaged or changing under us. The files then answer instead."""
    state = reader.snapshot.state
    if name not in state.config.metadata_partitions:
        return None
    try:
        view = _view(reader)
        return ask(IndexPartition(view, state.timeline, name, reader.cache.get)) if view else None
    except (CorruptError, UnsupportedError):
        _memo(reader).opened = None, None
        return None


def covered(
    reader: RowReader, index: IndexPartition, fetch: Callable[[], Answer]
) -> tuple[Coverage, Answer] | None:
    """What `fetch` finds in an index that changes with the table, if that is up to date."""
    state = reader.snapshot.state

    def read(instant: Instant) -> Commit:
        key = "metadata commit", instant
        return reader.cache.get(key, lambda: _Read(read_commit(index, instant))).commit

    def check() -> Coverage | None:
        now = list_timeline(state.storage, state.config, state.timeline)
        return coverage_of(index, state.history, now, read)

    if not reader.snapshot.is_latest:
        return None
    coverage, answer = both(state.storage, check, fetch)
    return (coverage, answer) if coverage else None


def offer_view(reader: RowReader, view: View | None) -> None:
    """One that was listed after the reader's state, to spare `consult` opening it again."""
    state = reader.snapshot.state
    _memo(reader).opened = (state.timeline, state.config), view


def _view(reader: RowReader) -> View | None:
    state = reader.snapshot.state
    listed_after, view = _memo(reader).opened
    if listed_after != (state.timeline, state.config):
        view = open_view(MetadataFolder(state.storage), view)
        offer_view(reader, view)
    return view
