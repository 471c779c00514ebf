"""What a table must hold after any writes, worked out row by row with plain dicts."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import NamedTuple

DELETED = "_hoodie_is_deleted"


class Counts(NamedTuple):
    inserts: int = 0
    updates: int = 0
    deletes: int = 0


class StoredRow(NamedTuple):
    values: dict
    write: int
    """The number of the write that last wrote it."""
    origin: tuple = ()
    """In a table with no key, this identifies the row: its write, and its position in that."""


@dataclass
class Model:
    """Each write returns the counts that the table must report. No `StoredRow` is ever changed."""

    columns: list
    key: tuple = ()
    partition_by: tuple = ()
    ordering: tuple = ()
    global_keys: bool = False
    stored: list = field(default_factory=list)
    writes: int = 0

    def copy(self):
        return replace(self, stored=list(self.stored))

    def rows(self, after=0):
        """The snapshot, cut to what the writes after this one wrote."""
        return [one.values for one in self.stored if one.write > after]

    def append(self, rows):
        self.writes += 1
        self._add(rows)
        return Counts(inserts=len(rows))

    def upsert(self, rows, partial=False):
        self.writes += 1
        inserts = updates = deletes = 0
        for row in self._winners(rows):
            versions = self.versions(row)
            best = max(versions, key=self.precedence).values if versions else None
            if partial and best:
                row = merge_partial_row(best, row)
            late = bool(best) and self._has_ordering(row) and self._rank(row) < self._rank(best)
            if late and (row.get(DELETED) or len(versions) == 1):
                continue
            removed = self._remove_key(row)
            if row.get(DELETED):
                deletes += removed
            else:
                self._add([best if late else row])
                inserts, updates = inserts + (not removed), updates + bool(removed)
        return Counts(inserts, updates, deletes)

    def delete(self, rows):
        return self.upsert([row | {DELETED: True} for row in rows])

    def delete_where(self, matches):
        self.writes += 1
        return Counts(deletes=self._remove(matches))

    def update(self, change, matches):
        self.writes += 1
        changed = [row | change(row) for row in self.rows() if matches(row)]
        origins = [one.origin for one in self.stored if matches(one.values)]
        self._remove(matches)
        self._add(changed, origins)
        return Counts(updates=len(changed))

    def overwrite(self, rows, whole_table=False):
        self.writes += 1
        partitions = {self._partition(row) for row in rows}
        deletes = self._remove(lambda row: whole_table or self._partition(row) in partitions)
        if self.key:
            rows = [row for row in self._winners(rows) if not row.get(DELETED)]
            deletes += sum(map(self._remove_key, rows))
        self._add(rows)
        return Counts(len(rows), 0, deletes)

    def restore(self, then):
        """A row that is still as it was then does not count as written."""
        self.writes += 1
        present = {id(one) for one in self.stored} & {id(one) for one in then.stored}
        back = [one for one in then.stored if id(one) not in present]
        gone = [one for one in self.stored if id(one) not in present]
        self.stored = [one for one in self.stored if id(one) in present]
        self.stored += [one._replace(write=self.writes) for one in back]
        updates = (Counter(map(self._name, back)) & Counter(map(self._name, gone))).total()
        return Counts(len(back) - updates, updates, len(gone) - updates)

    def erase(self, matches):
        """Duplicates of a matching row's key go with it."""
        self.writes += 1
        names = {self._name(one) for one in self.stored if matches(one.values)}
        before = len(self.stored)
        self.stored = [one for one in self.stored if self._name(one) not in names]
        return Counts(deletes=before - len(self.stored))

    def convert(self, columns, change):
        """A schema change: every row takes a new form, and none counts as written."""
        self.columns = list(columns)
        self.stored = [one._replace(values=change(one.values)) for one in self.stored]

    def versions(self, row):
        """The stored rows with this row's key; `append` can leave several."""
        return [one for one in self.stored if self._identity(one.values) == self._identity(row)]

    def precedence(self, stored):
        return self._rank(stored.values), stored.write

    def _winners(self, rows):
        winners = {}
        for row in rows:
            current = winners.get(self._identity(row))
            if not current or not self._has_ordering(row) or self._rank(row) >= self._rank(current):
                winners[self._identity(row)] = row
        return list(winners.values())

    def _add(self, rows, origins=()):
        for position, row in enumerate(rows):
            values = {name: row.get(name) for name in self.columns}
            origin = origins[position] if origins else (self.writes, position)
            self.stored.append(StoredRow(values, self.writes, origin))

    def _remove(self, matches):
        before = len(self.stored)
        self.stored = [one for one in self.stored if not matches(one.values)]
        return before - len(self.stored)

    def _remove_key(self, row):
        return self._remove(lambda other: self._identity(other) == self._identity(row))

    def _name(self, stored):
        return self._identity(stored.values) if self.key else stored.origin

    def _identity(self, row):
        return tuple(row[name] for name in self.key), self.global_keys or self._partition(row)

    def _partition(self, row):
        return tuple(row[name] for name in self.partition_by)

    def _has_ordering(self, row):
        return all(name in row for name in self.ordering)

    def _rank(self, row):
        return tuple(row[name] for name in self.ordering)


def merge_partial_row(stored, sent):
    """What is not sent keeps its value, also inside structs."""
    merged = stored | sent
    for name, value in sent.items():
        if isinstance(value, dict) and isinstance(stored.get(name), dict):
            merged[name] = merge_partial_row(stored[name], value)
    return merged
