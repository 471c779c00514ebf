"""Building and dropping indexes, on request, as properties ask, and after an erasure."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from hudi_flight_engine.commit.context import TableContext
from hudi_flight_engine.commit.rollback import roll_back_dead_writes
from hudi_flight_engine.config.table import TableConfig
from hudi_flight_engine.errors import InvalidRequestError, UnsupportedError, did_you_mean
from hudi_flight_engine.metadata import wishes
from hudi_flight_engine.metadata.keys import COLUMN_STATS, PARTITION_STATS
from hudi_flight_engine.metadata.partitions import INDEXES, listed_indexes, other_partitions
from hudi_flight_engine.services.index.build import build
from hudi_flight_engine.services.index.drop import drop, remove_unlisted
from hudi_flight_engine.services.retry import run_service, with_retries
from hudi_flight_engine.timeline.snapshot import Snapshot


@dataclass(frozen=True)
class IndexResult:
    built: tuple[str, ...]
    dropped: tuple[str, ...]
    indexes: tuple[str, ...]
    """All that the table has now."""


def index(
    context: TableContext, wanted: Sequence[str] | None, unwanted: Sequence[str]
) -> IndexResult:
    config = context.current().config
    present = other_partitions(config)
    if wanted is None:
        wanted = [] if unwanted else [COLUMN_STATS, *listed_indexes(config)]
    _check(config, wanted, unwanted)
    gone = {*unwanted, *([PARTITION_STATS] if COLUMN_STATS in unwanted else [])}
    if gone.intersection(wanted):
        raise InvalidRequestError(f"{min(gone.intersection(wanted))} cannot be built and dropped")
    built = [name for name in wishes.with_companions(config, wanted) if name not in gone]
    dropped = [name for name in present if name in gone]
    if dropped:
        run_service(context, lambda context: drop(context, dropped))
    if built:
        _build(context, built)
    return IndexResult(
        tuple(built), tuple(dropped), tuple(other_partitions(context.current().config))
    )


def follow_properties(context: TableContext, changed: Collection[str]) -> None:
    if any(name.startswith("hoodie.metadata.") for name in changed):
        wanted, unwanted = wishes.wishes(context.current().config, changed)
        if wanted or unwanted:
            index(context, wanted, unwanted)


def purge_indexes(context: TableContext) -> None:
    """Old files hold erased keys, and bounds outlive their rows, so all is built anew."""
    run_service(context, remove_unlisted)
    if names := listed_indexes(context.current().config):
        _build(context, names, as_they_are=True)


def _build(context: TableContext, names: Sequence[str], *, as_they_are: bool = False) -> None:
    def attempt(_: Snapshot) -> None:
        build(context, names, as_they_are=as_they_are)

    roll_back_dead_writes(context, context.current())
    with_retries(context, attempt)


def _check(config: TableConfig, wanted: Sequence[str], unwanted: Sequence[str]) -> None:
    known = sorted({*INDEXES, *other_partitions(config)})
    for name in (*wanted, *unwanted):
        if name not in known:
            hint = did_you_mean(name, known) or f"; there are {', '.join(known)}"
            raise InvalidRequestError(f'no index "{name}"{hint}')
    for name in wanted:
        if name not in INDEXES:
            raise UnsupportedError(f'building the index "{name}"')
    is_new = PARTITION_STATS in wanted and PARTITION_STATS not in config.metadata_partitions
    if is_new and not wishes.has_room_for_partition_stats(config):
        raise InvalidRequestError(
            f"{PARTITION_STATS} needs a partitioned table of version 8 or later"
        )
