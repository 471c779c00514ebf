"""Which version of a row wins. Reads, the key index and writes all decide it here.

A *version* is all that merging needs to know of a stored or incoming row: its record key, its
kind and its ordering values. The rule is Hudi's:

1. Among the log versions of a key, the highest ordering value wins, and the last written wins a
   tie (`RecordMerger.winners`).
2. That winner replaces or deletes the key's base row, unless the base row has a higher ordering
   value (`RecordMerger.live`).
3. A delete with no ordering value removes whatever was written before it.

What Hudi wrote before 0.14 differs as those releases do: see `VersionKind.OLD_DELETE` and
`MergeRules.overwrites_base`.

`PartialUpdateMerger` extends the rule to tables in which the winner takes the values that it lacks
from the loser.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hudi_flight_engine.arrow.arrays import AnyArray, Indices, Mask, group_positions, take, to_mask
from hudi_flight_engine.config.table_config import MergeRules, PartialUpdateMode
from hudi_flight_engine.runtime.cache import cached_property
from hudi_flight_engine.schema.columns import IS_DELETED
from hudi_flight_engine.schema.table_schema import TableSchema

# The first two columns of a table of versions. The ordering columns follow.
KEY = "key"
KIND = "kind"

NONE = -1
"""Stands for a position where there is none, as for the winner of a key that no log has."""
LOWEST_RANK = np.iinfo(np.int64).min


class VersionKind(IntEnum):
    """Where a version comes from, and what it does to its key."""

    BASE = 0
    """A row of a base file."""
    ROW = 1
    """A row of a log block, or one that is being written."""
    DELETE = 2
    """A delete that loses to a row with a higher ordering value."""
    UNORDERED_DELETE = 3
    """A delete with no ordering value, which removes whatever came before."""
    OLD_DELETE = 4
    """A delete from before Hudi 0.14. Unless an earlier log row outranks it, it is unordered."""


@dataclass(frozen=True)
class RecordMerger:
    """Decides between the versions of many keys at once.

    Each array has an entry for each version. The log versions, which are all but those of kind
    `BASE`, must be in the order in which they were written.
    """

    codes: Indices
    """Each version's key, as a number below `num_keys`."""
    num_keys: int
    ranks: Indices
    """Each version's ordering values, as `rank_versions` gives them."""
    kinds: NDArray[np.int8]

    @classmethod
    def from_versions(cls, versions: pa.Table, codes: Indices, num_keys: int) -> RecordMerger:
        return cls(codes, num_keys, rank_versions(versions), np.asarray(versions[KIND])).settled()

    def settled(self) -> RecordMerger:
        """Return a merger in which each `OLD_DELETE` has become the kind that it acts as."""
        merger = self
        while (merger.kinds == VersionKind.OLD_DELETE).any():
            merger = merger._with_next_old_deletes()
        return merger

    def _with_next_old_deletes(self) -> RecordMerger:
        """Settle the first `OLD_DELETE` of each key, on which its later ones depend."""
        positions = np.arange(len(self.codes))
        is_old = self.kinds == VersionKind.OLD_DELETE
        first = -self.max_per_key(-positions, is_old, -len(positions))[self.codes]
        is_earlier = positions < first
        was_unordered = is_earlier & (self.kinds == VersionKind.UNORDERED_DELETE)
        deleted_at = self.max_per_key(positions, was_unordered, NONE)[self.codes]
        rivals = is_earlier & (positions > deleted_at) & (self.kinds == VersionKind.ROW)
        is_late = self.ranks < self.max_per_key(self.ranks, rivals, LOWEST_RANK)[self.codes]
        settled = np.where(is_late, VersionKind.DELETE, VersionKind.UNORDERED_DELETE)
        kinds = np.where(positions == first, settled, self.kinds).astype(np.int8)
        return replace(self, kinds=kinds)

    @cached_property
    def live(self) -> Mask:
        """The versions that a reader sees.

        As in Hudi, the log versions of a key are merged first, and their winner meets the base row.
        """
        log_winner = self.winners[self.codes]
        always_wins = self.kinds[log_winner] == VersionKind.UNORDERED_DELETE
        is_beaten = (log_winner != NONE) & (always_wins | (self.ranks[log_winner] >= self.ranks))
        is_log_winner = log_winner == np.arange(len(self.codes))
        logs_win = (self.count(self.in_base) == 0) | (self.count(self.in_base & is_beaten) > 0)
        live: Mask = is_log_winner & (self.kinds == VersionKind.ROW) & logs_win[self.codes]
        live[self.in_base] = ~is_beaten[self.in_base]
        return live

    @cached_property
    def winners(self) -> Indices:
        """For each key, the position of its best log version, or `NONE`. The last wins a tie."""
        best = self.max_per_key(self.ranks, self.candidates, LOWEST_RANK)
        tied = self.candidates & (self.ranks == best[self.codes])
        return self.max_per_key(np.arange(len(self.codes)), tied, NONE)

    @cached_property
    def candidates(self) -> Mask:
        """The log versions that can still win, since no unordered delete has cancelled them."""
        in_logs = ~self.in_base
        unordered = self.kinds == VersionKind.UNORDERED_DELETE
        if not unordered.any():
            return in_logs
        positions = np.arange(len(self.codes))
        deleted_at = self.max_per_key(positions, unordered, NONE)[self.codes]
        rows_since = (self.kinds == VersionKind.ROW) & (positions > deleted_at)
        reinserted_at = -self.max_per_key(-positions, rows_since, -len(positions))[self.codes]
        # Until a row follows it, the unordered delete wins, even against other deletes.
        stays_deleted = reinserted_at == len(positions)
        counts = np.where(stays_deleted, positions == deleted_at, positions >= reinserted_at)
        candidates: Mask = in_logs & ((deleted_at == NONE) | counts)
        return candidates

    @cached_property
    def in_base(self) -> Mask:
        in_base: Mask = self.kinds == VersionKind.BASE
        return in_base

    def max_per_key(self, values: Indices, among: Mask, default: int) -> Indices:
        """For each key, the greatest value of its versions `among` the chosen ones."""
        result = np.full(self.num_keys, default, np.int64)
        np.maximum.at(result, self.codes[among], values[among])
        return result

    def count(self, among: Mask) -> Indices:
        """For each key, how many of its versions are `among` the chosen ones."""
        return np.bincount(self.codes[among], minlength=self.num_keys)


def versions_table(keys: AnyArray, kinds: Any, ordering: Sequence[AnyArray]) -> pa.Table:
    """Build a table of versions. `kinds` is one `VersionKind` for all, or an array of them."""
    kind_column = pa.array(np.full(len(keys), kinds, np.int8))
    names = [KEY, KIND, *(f"ordering{n}" for n in range(len(ordering)))]
    return pa.table([keys, kind_column, *ordering], names=names)


def select_ordering(versions: pa.Table) -> pa.Table:
    return versions.drop_columns([KEY, KIND])


def rank_versions(versions: pa.Table) -> Indices:
    """Give each version a number that compares as its ordering values do. A null is the lowest."""
    ordering = select_ordering(versions)
    if ordering.num_columns == 0 or versions.num_rows == 0:
        return np.zeros(versions.num_rows, np.int64)
    ranks = [_rank_column(column) for column in ordering.columns]
    if len(ranks) == 1:
        return ranks[0]
    order = np.lexsort(ranks[::-1])
    differs = np.any([column[order][1:] != column[order][:-1] for column in ranks], axis=0)
    combined = np.zeros(versions.num_rows, np.int64)
    combined[order[1:]] = np.cumsum(differs)
    return combined


def _rank_column(column: pa.ChunkedArray[Any]) -> Indices:
    if pa.types.is_date(column.type):
        column = column.cast(pa.int32())
    if pa.types.is_integer(column.type) or pa.types.is_timestamp(column.type):
        numbers = column if column.type == pa.int64() else column.cast(pa.int64())
        ranks = np.asarray(pc.fill_null(numbers, pa.scalar(0)) if column.null_count else numbers)
    else:
        ranks = np.asarray(pc.rank(column, tiebreaker="dense")).astype(np.int64)
    if column.null_count:
        return np.where(np.asarray(column.is_null()), LOWEST_RANK, ranks)
    return ranks


def marker_columns(rules: MergeRules, schema: pa.Schema) -> list[str]:
    """Name the columns of the schema whose values can turn a row into a delete."""
    names = [IS_DELETED, rules.delete_marker[0]] if rules.delete_marker else [IS_DELETED]
    return [name for name in names if schema.get_field_index(name) >= 0]


def marked_as_deleted(rows: pa.Table, rules: MergeRules) -> Mask:
    """Find the rows that `_hoodie_is_deleted` or the table's delete marker turns into deletes."""
    deleted = np.zeros(rows.num_rows, np.bool_)
    for name in marker_columns(rules, rows.schema):
        if name == IS_DELETED:
            if pa.types.is_boolean(rows[name].type):
                deleted |= to_mask(rows[name])
        elif rules.delete_marker:
            marker = pa.scalar(rules.delete_marker[1])
            deleted |= to_mask(pc.equal(rows[name].cast(pa.string()), marker))
    return deleted


class PartialUpdateMerger:
    """Merges versions column by column: the winner takes the values that it lacks from the loser.

    A partial log block lacks whole columns, and a table's partial update mode counts some values
    as missing. `missing` says, for each column, which versions have no value in it.
    """

    def __init__(self, merger: RecordMerger, missing: Mapping[str, Mask]) -> None:
        self._merger = merger
        self._missing = {name: mask for name, mask in missing.items() if mask.any()}

    def live_rows(self, rows: pa.Table) -> pa.Table:
        """Merge `rows`, one for each version, into what a reader sees.

        Every key must have a log version.
        """
        merger = self._merger
        from_logs = self.merge_log_versions()
        base = np.flatnonzero(merger.in_base)
        results = [
            self._merge_pairs(self._unmerged(base), from_logs[merger.codes[base]]),
            from_logs[merger.count(merger.in_base) == 0],
        ]
        return pa.concat_tables(
            [one[merger.kinds[one.winners] <= VersionKind.ROW].gather(rows) for one in results]
        )

    def merge_log_versions(self) -> ValueSources:
        """Fold the log versions of each key into one. A key with none has the winner `NONE`."""
        merger = self._merger
        merged = self._unmerged(np.full(merger.num_keys, NONE))
        positions = np.flatnonzero(merger.candidates)
        # Each round takes in one more version of every key that still has one.
        for round_number, members in group_positions(_number_repeats(merger.codes[positions])):
            newer = self._unmerged(positions[members])
            keys = merger.codes[newer.winners]
            merged[keys] = self._merge_pairs(merged[keys], newer) if round_number else newer
        return merged

    def _unmerged(self, positions: Indices) -> ValueSources:
        return ValueSources(positions.copy(), {name: positions.copy() for name in self._missing})

    def _merge_pairs(self, older: ValueSources, newer: ValueSources) -> ValueSources:
        ranks, kinds = self._merger.ranks, self._merger.kinds
        older_kinds, newer_kinds = kinds[older.winners], kinds[newer.winners]
        newer_wins = ranks[newer.winners] >= ranks[older.winners]
        newer_wins |= newer_kinds == VersionKind.UNORDERED_DELETE
        both_rows = (older_kinds <= VersionKind.ROW) & (newer_kinds <= VersionKind.ROW)
        sources = {}
        for name, missing in self._missing.items():
            winner = np.where(newer_wins, newer.sources[name], older.sources[name])
            loser = np.where(newer_wins, older.sources[name], newer.sources[name])
            sources[name] = np.where(both_rows & missing[winner] & ~missing[loser], loser, winner)
        return ValueSources(np.where(newer_wins, newer.winners, older.winners), sources)


@dataclass(frozen=True)
class ValueSources:
    """Rows merged column by column, given as the positions of the versions that supply them."""

    winners: Indices
    sources: dict[str, Indices]
    """For the columns that some version lacks. The values of the others come from `winners`."""

    def __getitem__(self, chosen: Indices | Mask) -> ValueSources:
        sources = {name: source[chosen] for name, source in self.sources.items()}
        return ValueSources(self.winners[chosen], sources)

    def __setitem__(self, chosen: Indices, other: ValueSources) -> None:
        self.winners[chosen] = other.winners
        for name, source in self.sources.items():
            source[chosen] = other.sources[name]

    def gather(self, rows: pa.Table) -> pa.Table:
        """Build the merged rows from `rows`, which has one for each version."""
        columns = [
            take(rows.select([name]), self.sources.get(name, self.winners)).column(0)
            for name in rows.column_names
        ]
        return pa.table(columns, schema=rows.schema)


def find_missing_values(rows: pa.Table, rules: MergeRules, schema: TableSchema) -> dict[str, Mask]:
    """For each column, find the values that the partial update mode treats as not given."""
    missing = {}
    for name in schema.arrow.names if rules.partial_update_mode else ():
        column = rows[name]
        if rules.partial_update_mode is PartialUpdateMode.DEFAULTS:
            default = schema.column_default(name)
            found = pc.equal(column, default) if default.is_valid else column.is_null()
        elif pa.types.is_string(column.type) or pa.types.is_binary(column.type):
            found = pc.equal(column, pa.scalar(rules.unavailable_value).cast(column.type))
        else:
            continue
        missing[name] = to_mask(found)
    return missing


def _number_repeats(codes: Indices) -> Indices:
    """For each position, count the earlier ones that have the same code."""
    order = np.argsort(codes, kind="stable")
    in_order = codes[order]
    repeats = np.empty(len(codes), np.int64)
    repeats[order] = np.arange(len(codes)) - np.searchsorted(in_order, in_order)
    return repeats
