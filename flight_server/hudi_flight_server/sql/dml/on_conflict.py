"""INSERT … ON CONFLICT, its short forms INSERT OR REPLACE and OR IGNORE, and INSERT OR ABORT.

The rows of the INSERT are only proposed. One conflicts if an upsert of it would meet a stored row,
so it is joined to the table by the record key and partition path that the engine gives it. DO
UPDATE is then an UPDATE with each proposed row as one row of parameters, so a key that comes again
sees what was done to it before.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from sqlglot import exp

from hudi_flight_engine.errors import AlreadyExistsError, InvalidRequestError, UnsupportedError
from hudi_flight_engine.spi import (
    META_COLUMNS,
    ROW_IDENTITY,
    Indices,
    MergeInto,
    RowAction,
    Shuffle,
    Spool,
    dictionary_encode,
    read_in_steps,
    take,
    top_level_columns,
    with_column,
)
from hudi_flight_server.sql.dml.evaluation import (
    ClauseBranch,
    RowActionQuery,
    RowChange,
    SetItem,
    WhenClause,
    bind_set_items,
    stored_column,
)
from hudi_flight_server.sql.dml.target import (
    NameMatcher,
    TargetTable,
    resolve_row_target,
    table_alias_name,
)
from hudi_flight_server.sql.dml.update_delete import LAST_RUN, UpdateRounds, is_first_run
from hudi_flight_server.sql.parameters import RUN, ParameterRows
from hudi_flight_server.sql.syntax import column, quoted, select, to_literal, to_sql_type

_EXCLUDED = "excluded"
_RECORD_KEY, _PARTITION_PATH, _SEQUENCE_NUMBER = ROW_IDENTITY
_IDENTITY_PREFIX = "hudi#"
_KEY_NUMBER = "hudi#key number"
_MAX_KEYS_TO_LOOK_UP = 1000
"""Up to this many are listed in the query, so that it need not scan the table."""


def check_conflict_clause(tree: exp.Insert) -> bool:
    """Return whether an INSERT says what to do on a conflict, and refuse what cannot be done."""
    clause, alternative = tree.args.get("conflict"), tree.text("alternative").upper()
    if alternative not in ("", "REPLACE", "IGNORE", "ABORT"):
        raise UnsupportedError(
            f"INSERT OR {alternative} is not supported; use OR REPLACE, OR IGNORE or OR ABORT"
        )
    if bool(clause) + bool(alternative) + bool(tree.args.get("overwrite")) > 1:
        raise InvalidRequestError(
            "an INSERT takes only one of OVERWRITE, OR REPLACE, OR IGNORE, OR ABORT and ON CONFLICT"
        )
    if clause and clause.args.get("duplicate"):
        raise UnsupportedError("ON DUPLICATE KEY is not supported; use ON CONFLICT DO UPDATE")
    if clause and (clause.args.get("constraint") or clause.args.get("index_predicate")):
        raise UnsupportedError(
            "ON CONFLICT cannot name a constraint or a partial index; list the key's columns"
        )
    return bool(clause or alternative)


def can_conflict(target: TargetTable, tree: exp.Insert) -> bool:
    """Whether the table has a key. Raises unless any columns that ON CONFLICT lists are that."""
    clause = tree.args.get("conflict")
    listed = (clause and clause.args.get("conflict_keys")) or []
    if not target.config.key:
        if listed or (clause and clause.expressions):
            raise InvalidRequestError(
                f'"{target.name}" has no key, so no row can conflict; use MERGE INTO'
            )
        return False
    unique = _unique_columns(target)
    written = map(_dotted_name, listed)
    names = {target.names_in().find(name) or NameMatcher(unique).find(name) for name in written}
    if listed and names != set(unique):
        raise InvalidRequestError(
            f'ON CONFLICT must list the columns that are unique in "{target.name}", which are '
            f"({', '.join(unique)}); use MERGE INTO to match rows by others"
        )
    return True


class ConflictResolver:
    """Turns proposed rows into row actions. It alters the tree, so is given a copy.

    `given` are the columns that the statement has values for, which OR REPLACE sets.
    """

    def __init__(
        self, target: TargetTable, tree: exp.Insert, runs: ParameterRows, given: Sequence[str]
    ) -> None:
        self._target = target
        self._runs = runs
        self._memory = target.execution.tables.session.runtime.memory
        self._table: exp.Table = tree.this.this if isinstance(tree.this, exp.Schema) else tree.this
        self._table.set("partition", None)
        resolve_row_target(target.execution, self._table)
        self._alias = table_alias_name(self._table)
        self._clause: exp.OnConflict = tree.args.get("conflict") or exp.OnConflict()
        self._with_clause = tree.args.get("with_") if self._clause.find(exp.Table) else None
        self._replaced = given if tree.text("alternative").upper() == "REPLACE" else ()
        self._aborts = tree.text("alternative").upper() == "ABORT"
        self._identity = [_RECORD_KEY]
        if not target.config.global_keys:
            self._identity.append(_PARTITION_PATH)

    def evaluate(self, proposed: Spool, spools: ExitStack) -> MergeInto:
        """Work out the row actions. With many rows of parameters, `proposed` has the column RUN."""
        names = [name for name in proposed.schema.names if name not in (RUN, *META_COLUMNS)]
        self._bind_excluded(names)
        clauses = self._build_clauses(names)
        actions: Spool | None = None
        for rows in self._group_by_key(proposed, names):
            for finished in self._resolve(self._choose_among_repeats(rows), clauses):
                actions = actions or spools.enter_context(Spool(finished.schema, self._memory))
                actions.add(finished)
        return MergeInto(actions or self._target.schema.empty_table())

    # The clause

    def _bind_excluded(self, names: Sequence[str]) -> None:
        """Point each `excluded.c` at its proposed column, so that a bare `c` is the stored one."""
        proposed = NameMatcher(names)
        for reference in list(self._clause.find_all(exp.Column)):
            qualifier, *parts = (part.name for part in reference.parts)
            if qualifier.lower() != _EXCLUDED or not parts:
                continue
            value: exp.Expr
            if name := proposed.find(self._target.names_in().find(parts[0]) or parts[0]):
                value = _excluded(name)
            else:
                (name,) = self._target.resolve_path(parts[:1], may_be_new=False)
                type = to_sql_type(self._target.schema.field(name).type)
                value = exp.Cast(this=exp.null(), to=type)
            for field in parts[1:]:
                value = exp.Dot(this=exp.Paren(this=value), expression=quoted(field))
            reference.replace(value)

    def _build_clauses(self, names: Sequence[str]) -> list[WhenClause]:
        def copies(names: Sequence[str]) -> list[SetItem]:
            return [SetItem((name,), _excluded(name), may_widen=True) for name in names]

        insert = WhenClause(RowAction.INSERT, copies(names), self._is_new())
        if self._clause.expressions:
            items = bind_set_items(
                self._target, self._alias, self._clause.expressions, may_add=True
            )
            self._check_keys_stay(items)
            return [insert, WhenClause(RowAction.UPDATE, items)]
        if self._replaced:
            items = copies([name for name in names if name in self._replaced])
            return [insert, WhenClause(RowAction.UPDATE, items)]
        return [insert]

    def _check_keys_stay(self, items: Sequence[SetItem]) -> None:
        """A later run would look for the row under the key that it no longer has."""
        unique = top_level_columns(*_unique_columns(self._target))
        for item in items if self._runs else ():
            if (name := item.path[0]) in unique and item.value != _excluded(name):
                raise UnsupportedError(
                    f'ON CONFLICT cannot change the key column "{name}" with several rows of '
                    "parameters; send one row at a time"
                )

    # The proposed rows

    def _group_by_key(self, proposed: Spool, names: Sequence[str]) -> Iterator[pa.Table]:
        """Yield the rows with their identities, in tables that have all the rows of their keys."""
        table, step = self._target.execution.tables.open(self._target.name), self._memory.step_bytes
        shuffle = Shuffle(proposed.nbytes, step // 2) if proposed.nbytes > step else None
        for sent in read_in_steps(proposed, step):
            identity = table.identify_rows(sent.select(names))
            columns = {_excluded(name).name: sent[name] for name in names}
            columns |= {_IDENTITY_PREFIX + name: identity[name] for name in self._identity}
            if self._runs.rows is not None:  # DO UPDATE may have parameters of its own
                parameters = take(self._runs.rows, np.asarray(sent[RUN]))
                columns |= dict(zip(parameters.column_names, parameters.columns, strict=True))
            if shuffle:
                shuffle.add(pa.table(columns), identity[_RECORD_KEY])
            else:
                yield pa.table(columns)
        yield from shuffle or ()

    def _choose_among_repeats(self, rows: pa.Table) -> pa.Table:
        """Of the rows of one key, keep those that count. Then make each row a run of its own."""
        keys = np.zeros(len(rows), np.int64)
        for name in self._identity:
            codes, distinct = dictionary_encode(rows[_IDENTITY_PREFIX + name])
            keys = keys * len(distinct) + codes
        keys = np.unique(keys, return_inverse=True)[1]
        rows = rows.append_column(_KEY_NUMBER, pa.array(keys))
        if self._aborts:
            self._refuse_duplicates(rows, _first_positions(keys), "comes twice among the new rows")
        elif self._clause.expressions:
            runs = np.asarray(rows[RUN]) if self._runs else 0
            self._refuse_repeats(rows, runs * len(rows) + keys)
        elif self._replaced:
            rows = take(rows, len(rows) - 1 - _first_positions(keys[::-1]))
        else:
            rows = take(rows, _first_positions(keys))
        rows = rows.drop_columns(RUN) if self._runs else rows
        return rows.append_column(RUN, pa.array(np.arange(len(rows))))

    def _refuse_repeats(self, rows: pa.Table, keys: Indices) -> None:
        """As in PostgreSQL: the rows of a query have no order in which to apply them."""
        if len(repeats := np.setdiff1d(np.arange(len(keys)), _first_positions(keys))):
            key = rows[_IDENTITY_PREFIX + _RECORD_KEY][int(repeats[0])]
            raise InvalidRequestError(
                f'ON CONFLICT DO UPDATE is given more than one row with the record key "{key}"; '
                "keep one row of each key, or send them as rows of parameters"
            )

    def _refuse_duplicates(self, rows: pa.Table, new: Indices, reason: str) -> None:
        """For OR ABORT: raise unless the positions of the rows with a `new` key are all of them."""
        if len(new) < len(rows):
            position = np.setdiff1d(np.arange(len(rows)), new)[0]
            key = rows[_IDENTITY_PREFIX + _RECORD_KEY][int(position)]
            raise AlreadyExistsError(f'duplicate key "{key}": it {reason}')

    # The queries

    def _resolve(self, rows: pa.Table, clauses: Sequence[WhenClause]) -> Iterator[pa.Table]:
        """Yield the row actions for proposed rows that fit in memory."""
        runs = ParameterRows(rows)
        has_repeats = len(pc.unique(rows[_KEY_NUMBER])) < len(rows)
        found = self._join_table(rows)
        if has_repeats:
            identity = [stored_column(name, self._alias) for name in ROW_IDENTITY]
            found.set("qualify", is_first_run([column(_KEY_NUMBER), *identity]))
        branches, last_run = [ClauseBranch(found, clauses)], {LAST_RUN: column(RUN)}
        change = RowChange(self._alias, branches, self._with_clause, runs.extra_tables, last_run)
        with ExitStack() as spools:
            first = RowActionQuery(self._target, change).spool(spools)
            if self._aborts:
                steps = read_in_steps(first, self._memory.step_bytes // 2)
                new = np.concatenate([np.empty(0, np.int64), *(one[LAST_RUN] for one in steps)])
                self._refuse_duplicates(rows, new, f'is in "{self._alias}" already')
            later = UpdateRounds(self._target, self._build_update(), runs)
            for actions in read_in_steps(first, self._memory.step_bytes // 2):
                if has_repeats and actions.num_rows:
                    yield from later.finish(self._identify_new_rows(actions, rows))
                else:
                    yield actions.drop_columns(LAST_RUN)

    def _join_table(self, rows: pa.Table) -> exp.Select:
        """Pair each proposed row with its stored row, if it has one, unless WHERE rules it out."""
        conditions = self._match_identities()
        for name in self._identity:
            values = pc.unique(rows[_IDENTITY_PREFIX + name])
            if 0 < len(values) <= _MAX_KEYS_TO_LOOK_UP:
                members = list(map(to_literal, values))
                conditions.append(exp.In(this=self._stored(name), expressions=members))
        join = exp.Join(this=self._table.copy(), side="LEFT", on=exp.and_(*conditions, copy=False))
        found = select([], ParameterRows(rows).table, join)
        if where := self._clause.args.get("where"):
            # Unlike OR, CASE keeps DuckDB from testing rows that have no conflict.
            if_new = exp.If(this=self._is_new(), true=exp.true())
            found.set("where", exp.Where(this=exp.Case(ifs=[if_new], default=where.this.copy())))
        return found

    def _build_update(self) -> exp.Update:
        """Build the UPDATE by which a key that comes again changes what was done to it."""
        conditions = self._match_identities()
        if where := self._clause.args.get("where"):
            conditions.append(where.this)
        return exp.Update(
            this=self._table.copy(),
            expressions=[item.copy() for item in self._clause.expressions],
            where=exp.Where(this=exp.and_(*conditions)),
            with_=self._with_clause and self._with_clause.copy(),
        )

    def _identify_new_rows(self, actions: pa.Table, proposed: pa.Table) -> pa.Table:
        """Give new rows the meta columns by which that UPDATE finds them and tells them apart."""
        places = actions[LAST_RUN]
        values: dict[str, Any] = {_SEQUENCE_NUMBER: places.cast(pa.string())}
        values |= {name: proposed[_IDENTITY_PREFIX + name].take(places) for name in self._identity}
        for name, value in values.items():
            actions = with_column(actions, name, pc.coalesce(actions[name], value))
        return actions

    def _match_identities(self) -> list[exp.Expr]:
        return [
            exp.EQ(this=self._stored(name), expression=column(_IDENTITY_PREFIX + name))
            for name in self._identity
        ]

    def _is_new(self) -> exp.Expr:
        return exp.Is(this=self._stored(_RECORD_KEY), expression=exp.null())

    def _stored(self, name: str) -> exp.Expr:
        return stored_column(name, self._alias)


def _unique_columns(target: TargetTable) -> list[str]:
    """The columns in which no two rows are alike. Hudi's own keys are unique in a partition."""
    config = target.config
    return list(dict.fromkeys([*config.key, *(() if config.global_keys else config.partition_by)]))


def _dotted_name(listed: exp.Expr) -> str:
    name = listed.this if isinstance(listed, exp.Ordered) else listed
    return ".".join(part.name for part in name.parts) if isinstance(name, exp.Column) else ""


def _excluded(name: str) -> exp.Column:
    return column(f"{_EXCLUDED}.{name}")


def _first_positions(values: Indices) -> Indices:
    return np.unique(values, return_index=True)[1]
