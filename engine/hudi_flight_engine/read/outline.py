"""What a query planner needs of a scan, before any row is read."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import TypeVar

from hudi_flight_engine.arrow.arrays import top_level_columns
from hudi_flight_engine.expr import Predicate
from hudi_flight_engine.read.description import SliceFiles, slice_files
from hudi_flight_engine.read.plan import pin_shares, pin_whole, share_out
from hudi_flight_engine.read.pruning import slices_that_may_match
from hudi_flight_engine.read.scan import Scan
from hudi_flight_engine.runtime.threads import concurrent_map
from hudi_flight_engine.schema.columns import META_COLUMNS
from hudi_flight_engine.timeline.snapshot import Snapshot

Item = TypeVar("Item")

_SAMPLED_FILES = 3
_TESTED_FILES = 8
_TESTED_GROUPS = 32
_GUESSED_ROW_BYTES = 100
_SMALL_FILE_BYTES = 1 << 20


@dataclass(frozen=True)
class Extent:
    """How much of a table is left after pruning."""

    partitions: int
    file_slices: int
    row_groups: int


def whole_part(scan: Scan) -> str:
    """A `part` that covers the scan's whole snapshot, whatever the columns and the filter."""
    plan = scan._plan
    return str(pin_whole(plan.reader.snapshot, plan.checkpoint, plan.now))


def parts(scan: Scan, most: int) -> list[str]:
    """As `Scan.split` gives for a snapshot, but no more than this many."""
    plan = scan._plan
    small = share_out(plan.slices)
    step = max(1, -(-len(small) // most))
    shares = [list(chain(*small[n : n + step])) for n in range(0, len(small), step)]
    return list(map(str, pin_shares(plan.reader.snapshot, plan.checkpoint, plan.now, shares)))


def keep_columns(scan: Scan) -> None:
    """Queries come back to the same few columns, and decoding them is most of their work."""
    scan._plan.reader.keeps_columns = True


def files(scan: Scan) -> list[SliceFiles]:
    return list(map(slice_files, scan._plan.slices))


def snapshot_of(scan: Scan) -> Snapshot:
    return scan._plan.reader.snapshot


def stored_bytes(scan: Scan) -> int:
    return sum(one.size for one in scan._plan.slices)


def estimate_rows(scan: Scan) -> int:
    """Before the filter, going by the footers of the largest files."""
    plan = scan._plan
    bases = sorted((one.base for one in plan.slices if one.base), key=lambda base: base.size)
    sample = bases[-_SAMPLED_FILES:]
    footers = concurrent_map(plan.reader.snapshot.state.storage, plan.reader.decoder.footer, sample)
    rows = sum(footer.num_rows for footer in footers)
    if not rows:
        return stored_bytes(scan) // _GUESSED_ROW_BYTES
    return round(rows * sum(base.size for base in bases) / sum(base.size for base in sample))


def stored_row_bytes(scan: Scan) -> int:
    """In the largest base file. 0 if that is so small that its footer would count."""
    plan = scan._plan
    bases = [one.base for one in plan.slices if one.base and one.base.size > _SMALL_FILE_BYTES]
    if not bases:
        return 0
    largest = max(bases, key=lambda base: base.size)
    return largest.size // max(1, plan.reader.decoder.footer(largest).num_rows)


def is_worth_pushing(scan: Scan, predicate: Predicate) -> bool:
    """Whether it may spare reading rows, going by its columns or else by statistics."""
    reader = scan._plan.reader
    telling = top_level_columns(*reader.config.key, *reader.config.partition_by, *META_COLUMNS)
    if not predicate.columns.isdisjoint(telling):
        return True
    slices = scan._plan.slices
    if len(slices_that_may_match(reader, predicate, slices)) < len(slices):
        return True
    bases = _spread([one.base for one in slices if one.base], _TESTED_FILES)
    for base in bases:
        groups = range(len(reader.decoder.footer(base).group_rows))
        tested = _spread(groups, _TESTED_GROUPS // len(bases))
        if not all(map(reader.group_test(base, predicate), tested)):
            return True
    return False


def _spread(items: Sequence[Item], count: int) -> list[Item]:
    """Evenly, from the first to the last."""
    if len(items) <= count:
        return list(items)
    return [items[n * (len(items) - 1) // (count - 1)] for n in range(count)]


def extent(scan: Scan) -> Extent:
    plan = scan._plan
    bases = [one.base for one in plan.slices if one.base]
    return Extent(
        len({one.partition for one in plan.slices}),
        len(plan.slices),
        sum(len(plan.reader.chunks(base, plan.predicate)) for base in bases),
    )
