"""Which version of a key wins. Reads, the key index and writes all decide it here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hudi_flight_engine.arrow.arrays import AnyArray, Indices, Mask, group_positions, take, to_mask
from hudi_flight_engine.config.table_config import MergeRules, PartialUpdateMode
from hudi_flight_engine.runtime.cache import cached_property
from hudi_flight_engine.schema.table_schema import TableSchema

KEY = "key"
KIND = "kind"
NONE = -1
LOWEST_RANK = np.iinfo(np.int64).min


class VersionKind(IntEnum):
    BASE = 0
    """A row of a base file."""
    ROW = 1
    DELETE = 2
    UNORDERED_DELETE = 3
    """Has no ordering value, and removes whatever came before."""


def versions_table(keys: AnyArray, kinds: Any, ordering: Sequence[AnyArray]) -> pa.Table:
    """All that merging needs to know of some rows: key, kind, then the ordering columns."""
    kind_column = pa.array(np.full(len(keys), kinds, np.int8))
    names = [KEY, KIND, *(f"ordering{n}" for n in range(len(ordering)))]
    return pa.table([keys, kind_column, *ordering], names=names)


def select_ordering(versions: pa.Table) -> pa.Table:
    return versions.drop_columns([KEY, KIND])


def rank_versions(versions: pa.Table) -> Indices:
    """Numbers that compare as the ordering values do; a null is the lowest."""
    ordering = select_ordering(versions)
    if ordering.num_columns == 0 or versions.num_rows == 0:
        return np.zeros(versions.num_rows, np.int64)
    ranks = [_column_ranks(column) for column in ordering.columns]
    if len(ranks) == 1:
        return ranks[0]
    order = np.lexsort(ranks[::-1])
    differs = np.any([column[order][1:] != column[order][:-1] for column in ranks], axis=0)
    combined = np.zeros(versions.num_rows, np.int64)
    combined[order[1:]] = np.cumsum(differs)
    return combined


def _column_ranks(column: "pa.ChunkedArray[Any]") -> Indices:
    if pa.types.is_date(column.type):
        column = column.cast(pa.int32())
    if pa.types.is_integer(column.type) or pa.types.is_timestamp(column.type):
        ranks = np.asarray(pc.fill_null(column.cast(pa.int64()), pa.scalar(0)))
    else:
        ranks = np.asarray(pc.rank(column, tiebreaker="dense")).astype(np.int64)
    return (
        np.where(np.asarray(column.is_null()), LOWEST_RANK, ranks) if column.null_count else ranks
    )


@dataclass(frozen=True)
class RecordMerger:
    """Versions of some keys. Those that are not from a base file are in the order written."""

    codes: Indices
    """Each version's key, as a number below `num_keys`."""
    num_keys: int
    ranks: Indices
    kinds: NDArray[np.int8]

    @classmethod
    def from_versions(cls, versions: pa.Table, codes: Indices, num_keys: int) -> "RecordMerger":
        return cls(codes, num_keys, rank_versions(versions), np.asarray(versions[KIND]))

    @cached_property
    def in_base(self) -> Mask:
        in_base: Mask = self.kinds == VersionKind.BASE
        return in_base

    @cached_property
    def contenders(self) -> Mask:
        """The later versions that an unordered delete has not made void."""
        later = ~self.in_base
        unordered = self.kinds == VersionKind.UNORDERED_DELETE
        if not unordered.any():
            return later
        positions = np.arange(len(self.codes))
        wiped_at = self.greatest(positions, unordered, NONE)[self.codes]
        rows_since = (self.kinds == VersionKind.ROW) & (positions > wiped_at)
        revived_at = -self.greatest(-positions, rows_since, -len(positions))[self.codes]
        # Until a row follows, the unordered delete stands, even against other deletes.
        stands = revived_at == len(positions)
        counts = np.where(stands, positions == wiped_at, positions >= revived_at)
        contenders: Mask = later & ((wiped_at == NONE) | counts)
        return contenders

    @cached_property
    def winners(self) -> Indices:
        """For each key, the best of its later versions, or `NONE`. The last wins a tie."""
        best = self.greatest(self.ranks, self.contenders, LOWEST_RANK)
        tied = self.contenders & (self.ranks == best[self.codes])
        return self.greatest(np.arange(len(self.codes)), tied, NONE)

    @cached_property
    def live(self) -> Mask:
        """The versions that a reader sees. As in Hudi, logs meet each other before the base."""
        challenger = self.winners[self.codes]
        always = self.kinds[challenger] == VersionKind.UNORDERED_DELETE
        beaten = (challenger != NONE) & (always | (self.ranks[challenger] >= self.ranks))
        is_winner = challenger == np.arange(len(self.codes))
        prevails = (self.count(self.in_base) == 0) | (self.count(self.in_base & beaten) > 0)
        live: Mask = is_winner & (self.kinds == VersionKind.ROW) & prevails[self.codes]
        live[self.in_base] = ~beaten[self.in_base]
        return live

    def greatest(self, values: Indices, among: Mask, default: int) -> Indices:
        """For each key, the greatest value of the chosen versions."""
        result = np.full(self.num_keys, default, np.int64)
        np.maximum.at(result, self.codes[among], values[among])
        return result

    def count(self, among: Mask) -> Indices:
        return np.bincount(self.codes[among], minlength=self.num_keys)


# TODO fold into a docstring (read.merging.columnwise):
# Merging where the winner borrows the values that it lacks from the loser.
#
# Partial log blocks lack whole columns; with a fill mode, some values count as lacking.


@dataclass(frozen=True)
class ValueSources:
    """Merged rows, as positions among the versions."""

    winners: Indices
    sources: dict[str, Indices]
    """Where each value comes from, for the columns that some version lacks."""

    def __getitem__(self, chosen: Indices | Mask) -> "ValueSources":
        sources = {name: source[chosen] for name, source in self.sources.items()}
        return ValueSources(self.winners[chosen], sources)

    def __setitem__(self, chosen: Indices, other: "ValueSources") -> None:
        self.winners[chosen] = other.winners
        for name, source in self.sources.items():
            source[chosen] = other.sources[name]

    def gather(self, rows: pa.Table) -> pa.Table:
        columns = [
            take(rows.select([name]), self.sources.get(name, self.winners)).column(0)
            for name in rows.column_names
        ]
        return pa.table(columns, schema=rows.schema)


class PartialUpdateMerger:
    def __init__(self, contest: RecordMerger, lacking: Mapping[str, Mask]) -> None:
        self._contest = contest
        self._lacking = {name: mask for name, mask in lacking.items() if mask.any()}

    def merge_log_versions(self) -> ValueSources:
        """For each key, its later versions folded into one; `NONE` if it has none."""
        contest = self._contest
        folded = self.single(np.full(contest.num_keys, NONE))
        positions = np.flatnonzero(contest.contenders)
        for turn, members in group_positions(_turns(contest.codes[positions])):
            newer = self.single(positions[members])
            keys = contest.codes[newer.winners]
            folded[keys] = self.combine(folded[keys], newer) if turn else newer
        return folded

    def single(self, positions: Indices) -> ValueSources:
        return ValueSources(positions.copy(), {name: positions.copy() for name in self._lacking})

    def combine(self, older: ValueSources, newer: ValueSources) -> ValueSources:
        ranks, kinds = self._contest.ranks, self._contest.kinds
        newer_wins = ranks[newer.winners] >= ranks[older.winners]
        newer_wins |= kinds[newer.winners] == VersionKind.UNORDERED_DELETE
        both_rows = (kinds[older.winners] <= VersionKind.ROW) & (
            kinds[newer.winners] <= VersionKind.ROW
        )
        sources = {}
        for name, lacking in self._lacking.items():
            own = np.where(newer_wins, newer.sources[name], older.sources[name])
            other = np.where(newer_wins, older.sources[name], newer.sources[name])
            sources[name] = np.where(both_rows & lacking[own] & ~lacking[other], other, own)
        return ValueSources(np.where(newer_wins, newer.winners, older.winners), sources)

    def live_rows(self, rows: pa.Table) -> pa.Table:
        """The rows that a reader sees, given that every key has a later version."""
        contest = self._contest
        folded = self.merge_log_versions()
        base = np.flatnonzero(contest.in_base)
        blends = [
            self.combine(self.single(base), folded[contest.codes[base]]),
            folded[contest.count(contest.in_base) == 0],
        ]
        return pa.concat_tables(
            [
                blend[contest.kinds[blend.winners] <= VersionKind.ROW].gather(rows)
                for blend in blends
            ]
        )


def find_missing_values(rows: pa.Table, rules: MergeRules, schema: TableSchema) -> dict[str, Mask]:
    """The values that the table's fill mode treats as not given."""
    lacking = {}
    for name in schema.arrow.names if rules.fill else ():
        column = rows[name]
        if rules.fill is PartialUpdateMode.DEFAULTS:
            default = schema.default_of(name)
            found = pc.equal(column, default) if default.is_valid else column.is_null()
        elif pa.types.is_string(column.type) or pa.types.is_binary(column.type):
            found = pc.equal(column, pa.scalar(rules.unavailable_value).cast(column.type))
        else:
            continue
        lacking[name] = to_mask(found)
    return lacking


def _turns(codes: Indices) -> Indices:
    """For each position, how many earlier ones have the same code."""
    order = np.argsort(codes, kind="stable")
    in_order = codes[order]
    turns = np.empty(len(codes), np.int64)
    turns[order] = np.arange(len(codes)) - np.searchsorted(in_order, in_order)
    return turns
