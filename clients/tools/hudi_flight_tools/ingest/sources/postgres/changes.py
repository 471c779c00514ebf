"""Turns a piece of the log into the net changes of each table.

`ChangeDecoder` sorts the messages by table and gives them all the table's present columns.
`net_by_key` then keeps the last version of each key, with the values that updates left out.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from hudi_flight_engine.spi import (
    IS_DELETED,
    Array,
    Indices,
    Mask,
    dictionary_encode,
    group_positions,
)
from hudi_flight_tools.ingest.decoding.storable import LossPolicy
from hudi_flight_tools.ingest.errors import IngestError
from hudi_flight_tools.ingest.sources.postgres.catalog import SourceTable
from hudi_flight_tools.ingest.sources.postgres.pgoutput import (
    BEGIN,
    DELETE,
    INSERT,
    RELATION,
    TRUNCATE,
    UPDATE,
    Messages,
    Relation,
    RowChanges,
)

ReadStored = Callable[[pa.Table, str], "pa.ChunkedArray[Any]"]
"""Returns a column of the stored rows that have these keys, in the order of the keys."""


class CopyNeededError(Exception):
    """The log does not say enough to keep a table right, so that must be copied again."""

    def __init__(self, table: SourceTable, reason: str) -> None:
        super().__init__(reason)
        self.table = table.name


class Subscription(NamedTuple):
    """Which changes of a table are wanted."""

    table: SourceTable
    start: int
    """The copy already has the transactions that committed before this position."""
    earlier: SourceTable
    """The definition at that position, some of whose columns may be dropped by now."""


@dataclass(frozen=True)
class TableChanges:
    """The changes of one table in the order of the log, as text, with the table's columns."""

    table: SourceTable
    is_truncated: bool
    """The table is emptied first. The changes before that are left out."""
    rows: RowChanges


class ChangeDecoder:
    """Decodes one stream, whose pieces it must be given in order."""

    def __init__(self, *, checks_text: bool = False) -> None:
        self._checks_text = checks_text
        self._relations: dict[int, Relation] = {}
        self._commit_position = 0
        """That of the transaction in which the last piece ended."""

    def decode(self, messages: Messages, wanted: Iterable[Subscription]) -> list[TableChanges]:
        """Return the changes of each table that has some."""
        subscriptions = {one.table.name: one for one in wanted}
        owners = {
            part.oid: name for name, one in subscriptions.items() for part in one.table.partitions
        }
        firsts = self._find_first_messages(messages, subscriptions)
        truncated = set()
        for index in messages.find(TRUNCATE).tolist():
            oids = messages.read_truncated(index)
            for name in {owners[oid] for oid in oids & owners.keys()}:
                table = subscriptions[name].table
                if index >= firsts[name]:
                    if any(part.oid not in oids for part in table.partitions):
                        raise CopyNeededError(table, "a partition was truncated")
                    firsts[name] = index
                    truncated.add(name)

        runs: dict[str, dict[Relation, list[Indices]]] = defaultdict(lambda: defaultdict(list))
        for relation, rows in self._split_by_relation(messages):
            owner = owners.get(relation.oid)
            if owner and len(rows := rows[rows >= firsts[owner]]):
                _check_names(subscriptions[owner], relation)
                runs[owner][replace(relation, oid=0)].append(rows)  # partitions go together
        changes = [
            TableChanges(
                subscriptions[name].table,
                name in truncated,
                _read_runs(messages, subscriptions[name], runs[name]),
            )
            for name in sorted(runs.keys() | truncated)
        ]
        if self._checks_text:
            for one in changes:
                _check_text(one)
        return changes

    def _find_first_messages(
        self, messages: Messages, subscriptions: Mapping[str, Subscription]
    ) -> dict[str, int]:
        """Transactions come in the order of their commits, so each table skips a prefix."""
        begins = messages.find(BEGIN)
        commits = np.append(self._commit_position, messages.commit_positions(begins))
        self._commit_position = int(commits[-1])
        boundaries = np.concatenate([[0], begins, [len(messages)]])
        skipped = np.searchsorted(commits, [one.start for one in subscriptions.values()])
        return dict(zip(subscriptions, boundaries[skipped].tolist(), strict=True))

    def _split_by_relation(self, messages: Messages) -> Iterator[tuple[Relation, Indices]]:
        """Yield the changes that follow each description of a table, up to its next."""
        described: dict[int, list[tuple[int, Relation]]] = defaultdict(list)
        for index in messages.find(RELATION).tolist():
            relation = messages.read_relation(index)
            described[relation.oid].append((index, relation))
        kinds = messages.kinds
        changes = np.flatnonzero((kinds == INSERT) | (kinds == UPDATE) | (kinds == DELETE))
        for oid, members in group_positions(messages.table_oids(changes)):
            later, rows = described.get(oid, []), changes[members]
            earlier, *runs = np.split(rows, np.searchsorted(rows, [at for at, _ in later]))
            if len(earlier):
                yield self._relations[oid], earlier
            yield from zip((relation for _, relation in later), runs, strict=True)
        self._relations |= {oid: relations[-1][1] for oid, relations in described.items()}


def _check_text(changes: TableChanges) -> None:
    name = changes.table.name
    for column, text in zip(changes.table.columns, changes.rows.values, strict=True):
        try:
            text.validate(full=True)
        except pa.ArrowInvalid:
            raise IngestError(
                f"a value of {name}.{column.name} is not UTF-8. Change that row in the source and "
                f"pass --copy-again '{name}', or leave the table out of --tables"
            ) from None


def _check_names(wanted: Subscription, relation: Relation) -> None:
    """Require columns that adding and dropping alone explain. A renamed one keeps its place."""
    then, now = wanted.earlier.names_in(relation.oid), wanted.table.names_in(relation.oid)
    sent, old, new = set(relation.names), set(then), set(now)
    order = now if sent <= new else then + [name for name in now if name not in old]
    is_in_order = relation.names == tuple(name for name in order if name in sent)
    lacking = new - sent  # which can only be the columns that were added last
    if not (is_in_order and lacking.isdisjoint(old) and lacking == set(now[len(new & sent) :])):
        raise CopyNeededError(wanted.table, "a column had another name for a while")


def _read_runs(
    messages: Messages, wanted: Subscription, runs: Mapping[Relation, list[Indices]]
) -> RowChanges:
    """Decode a table's changes, which may have several sets of columns, and put them in order."""
    places = {relation: np.sort(np.concatenate(rows)) for relation, rows in runs.items()}
    parts = [_read_run(messages, wanted, relation, rows) for relation, rows in places.items()]
    if not parts:
        return RowChanges.empty(len(wanted.table.columns))
    if len(parts) == 1:
        return parts[0]
    all_places = np.concatenate(list(places.values()))
    has_old = np.concatenate([part.has_old for part in parts])
    order, old_order = np.argsort(all_places), np.argsort(all_places[has_old])

    def by_column(lists: Iterable[list[Any]]) -> Iterator[Any]:
        return zip(*lists, strict=True)

    return RowChanges(
        messages.kinds[all_places[order]],
        [pa.concat_arrays(one).take(order) for one in by_column(p.values for p in parts)],
        [np.concatenate(one)[order] for one in by_column(p.unchanged for p in parts)],
        has_old[order],
        [pa.concat_arrays(one).take(old_order) for one in by_column(p.old_values for p in parts)],
    )


def _read_run(
    messages: Messages, wanted: Subscription, relation: Relation, rows: Indices
) -> RowChanges:
    """Decode changes that have one set of columns, and give them the table's present columns."""
    table = wanted.table
    if relation.identity is not None and not (table.key and relation.identity == set(table.key)):
        raise CopyNeededError(table, "it had another replica identity for a while")
    sent = messages.read_changes(rows, relation)
    numbers = {name: number for number, name in enumerate(relation.names)}
    found = sent._replace(values=[], unchanged=[], old_values=[])
    for column in table.columns:
        if (number := numbers.get(column.name)) is not None:
            found.values.append(sent.values[number])
            found.unchanged.append(sent.unchanged[number])
            found.old_values.append(sent.old_values[number])
        else:  # the rows are older than the column
            found.values.append(pa.repeat(pa.scalar(column.missing_value, pa.string()), len(rows)))
            found.unchanged.append(np.zeros(len(rows), np.bool_))
            found.old_values.append(found.values[-1][: int(sent.has_old.sum())])
    return found


# Net changes


def net_by_key(changes: TableChanges, policy: LossPolicy, read_stored: ReadStored) -> pa.Table:
    """Return one row for each key that was changed. `_hoodie_is_deleted` marks the deletes."""
    table, sent, count = changes.table, changes.rows, len(changes.rows.kinds)
    if (sent.kinds == INSERT).all():  # so no key comes twice
        return _parse_rows(table, sent.values, policy)

    # The keys of the new rows come first, and then those of the old.
    keys = {
        column.target: table.parse(column, pa.concat_arrays([new, old]), policy)
        for column, new, old in zip(table.columns, sent.values, sent.old_values, strict=True)
        if column.name in table.key
    }
    codes = _number_keys(keys.values())
    old_keys = np.arange(count)
    old_keys[sent.has_old] = np.arange(count, len(codes))
    # A change is two steps: the old key ends, and then the new one gets its row.
    last_steps = np.zeros(codes.max() + 1, np.int64)
    np.maximum.at(last_steps, codes[old_keys], np.arange(0, 2 * count, 2))
    np.maximum.at(last_steps, codes[:count], np.arange(1, 2 * count, 2))
    rows, is_new_key = np.divmod(np.sort(last_steps), 2)
    is_deleted = (is_new_key == 0) | (sent.kinds[rows] == DELETE)
    key_rows = np.where(is_new_key, rows, old_keys[rows])

    previous = None
    if any(mask.any() for mask in sent.unchanged):
        previous = _find_previous_versions(codes[:count], codes[old_keys])
    columns = {}
    for column, text, unchanged in zip(table.columns, sent.values, sent.unchanged, strict=True):
        name = column.target
        if name in keys:
            columns[name] = keys[name].take(key_rows)
            continue
        origins = rows if previous is None else _trace_values(unchanged, previous)[rows]
        chosen: Any = pa.array(origins, mask=is_deleted)
        values = table.parse(column, text.take(chosen), policy)
        if (is_stored := unchanged[origins] & ~is_deleted).any():
            wanted = pa.table(keys).take(old_keys[origins[is_stored]])
            stored = read_stored(wanted.select(list(table.target_key)), name)
            if len(stored) != len(wanted):
                raise CopyNeededError(table, "its copy lacks a row that was updated")
            places = np.where(is_stored, np.cumsum(is_stored) + len(rows) - 1, np.arange(len(rows)))
            values = pa.concat_arrays([values, *stored.cast(values.type).chunks]).take(places)
        columns[name] = values
    net = pa.table(columns)
    if changes.is_truncated:
        return net.filter(pa.array(~is_deleted))
    return net.append_column(IS_DELETED, pa.array(is_deleted)) if is_deleted.any() else net


def split_keyless(changes: TableChanges, policy: LossPolicy) -> tuple[pa.Table, pa.Table]:
    """Return the rows that a table with no key gains, and those of which it loses one each."""
    sent = changes.rows
    rows, is_delete = _parse_rows(changes.table, sent.values, policy), sent.kinds == DELETE
    replaced = _parse_rows(changes.table, sent.old_values, policy)
    deleted = rows.filter(pa.array(is_delete))
    return rows.filter(pa.array(~is_delete)), pa.concat_tables([replaced, deleted])


def _parse_rows(table: SourceTable, text: Sequence[Array], policy: LossPolicy) -> pa.Table:
    columns = [table.parse(*one, policy) for one in zip(table.columns, text, strict=True)]
    return pa.table(columns, schema=table.schema)


def _number_keys(columns: Iterable[Array]) -> Indices:
    """Give equal keys the same number, counting from 0 with no gaps."""
    first, *others = columns
    codes, _ = dictionary_encode(pa.chunked_array([first]))
    for column in others:
        own, distinct = dictionary_encode(pa.chunked_array([column]))
        codes, _ = dictionary_encode(pa.chunked_array([codes * len(distinct) + own]))
    return codes


def _find_previous_versions(new_keys: Indices, old_keys: Indices) -> Indices:
    """Return for each change the last one before it that gave its row, or else itself."""
    count, rows = len(new_keys), np.arange(len(new_keys))
    versions = np.concatenate([[-1], np.sort(new_keys * count + rows)])
    keys, found = np.divmod(versions[np.searchsorted(versions, old_keys * count + rows) - 1], count)
    return np.where(keys == old_keys, found, rows)


def _trace_values(unchanged: Mask, previous: Indices) -> Indices:
    """Return for each change the one that holds its value, or the first of those that lack it."""
    origins = np.where(unchanged, previous, np.arange(len(previous)))
    while not np.array_equal(further := origins[origins], origins):
        origins = further
    return origins
