"""Planning deletes and updates of the rows that match a filter.

These do not go through `merge_into`, which finds each row again by its key. A filter is evaluated
file slice by file slice, so each row's file group is known, and a rewrite just evaluates it again.
That needs no index look-up on copy-on-write and no shuffle. It also works where keys do not: in a
copy-on-write table whose merger is Java code, and among rows that are alike in every meta column.
"""

from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from itertools import starmap

import numpy as np
import pyarrow as pa

from hudi_flight_engine.arrow.arrays import Mask, rebatch, to_mask, top_level_columns
from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_engine.expr.clauses import Predicate, parse_assignments, parse_filter
from hudi_flight_engine.index.lookup import KeyLocations, KeySearch, find_versions
from hudi_flight_engine.read.file_group_reader import check_mergeable, open_slice
from hudi_flight_engine.read.merger import VersionKind, marked_as_deleted
from hudi_flight_engine.read.plan import Filter
from hudi_flight_engine.read.pruning import list_matching_slices, prune_slices
from hudi_flight_engine.runtime.spill import RowSet
from hudi_flight_engine.schema.coercion import coerce_rows
from hudi_flight_engine.schema.columns import META_COLUMNS, RECORD_KEY
from hudi_flight_engine.timeline.commit_metadata import RowCounts
from hudi_flight_engine.timeline.file_system_view import FileSlice
from hudi_flight_engine.write.batch import check_ordering
from hudi_flight_engine.write.plan import FileGroupEdit, WritePlan, combine_plans
from hudi_flight_engine.write.target import WriteTarget


def plan_delete_where(target: WriteTarget, condition: Filter) -> WritePlan:
    """Plan to delete the rows that match a filter."""
    predicate = parse_filter(condition, target.reader.full_schema, now=target.runtime.clock())

    def plan(current: FileSlice, rows: pa.Table) -> WritePlan:
        versions = target.reader.build_versions(rows, rows[RECORD_KEY], VersionKind.ROW)
        locations = _locate_keys(target, current, versions)
        rewrite = locations is None or bool(locations.is_duplicated.any())
        edit = replace(
            _start_edit(current, predicate, rewrite), removals=RowSet.from_table(versions)
        )
        return WritePlan("DELETE", [edit], RowCounts(deletes=rows.num_rows))

    columns = top_level_columns(RECORD_KEY, *target.reader.ordering, *sorted(predicate.columns))
    plans = starmap(plan, _read_matches(target, predicate, columns))
    return replace(combine_plans("DELETE", plans, target.runtime), reads=None, by_row=True)


def plan_update(
    target: WriteTarget, values: Mapping[str, str], condition: Filter | None
) -> WritePlan:
    """Plan to give columns the values of SQL expressions, in the rows that match a filter."""
    schema, rules = target.reader.full_schema, target.config.merge_rules
    now = target.runtime.clock()
    predicate = parse_filter("TRUE" if condition is None else condition, schema, now=now)
    assignments = parse_assignments(values, schema, now=now)
    _check_settable(target, assignments.targets)
    unchanged = set(schema.names) - set(top_level_columns(*assignments.targets))

    def plan(current: FileSlice, old: pa.Table) -> WritePlan:
        columns = [*target.schema.arrow.names, RECORD_KEY]
        rows = coerce_rows(assignments.apply(old), target.schema, columns, stored=unchanged)
        check_ordering(target, rows)
        if marked_as_deleted(rows, rules).any():
            raise InvalidRequestError("an update cannot leave a row marked as deleted; delete it")
        versions = target.reader.build_versions(rows, rows[RECORD_KEY], VersionKind.ROW)
        # In a partial update mode, a reader would put old values back in place of these nulls.
        locations = None if rules.partial_update_mode else _locate_keys(target, current, versions)
        rewrite = locations is None or bool(
            (locations.is_duplicated | locations.log_would_lose).any()
        )
        edit = replace(_start_edit(current, predicate, rewrite), updates=RowSet.from_table(rows))
        return WritePlan("UPSERT", [edit], RowCounts(updates=rows.num_rows))

    plans = starmap(plan, _read_matches(target, predicate, schema.names))
    return replace(combine_plans("UPSERT", plans, target.runtime), reads=None, by_row=True)


def _start_edit(current: FileSlice, predicate: Predicate, rewrite: bool) -> FileGroupEdit:
    """Start the edit of a file group whose matching rows go."""

    def outdated(rows: pa.Table) -> Mask:
        return to_mask(predicate.evaluate(rows))

    return FileGroupEdit(*current.group, current, rewrite=rewrite, outdated=outdated)


def _read_matches(
    target: WriteTarget, predicate: Predicate, columns: list[str]
) -> Iterator[tuple[FileSlice, pa.Table]]:
    """Yield the matching rows, a batch at a time. Those of a slice come in their stored order."""

    def read(one: FileSlice) -> Iterator[tuple[FileSlice, pa.Table]]:
        pieces = open_slice(target.reader, one, columns, predicate)
        matching = (rows.filter(predicate.evaluate(rows)) for piece in pieces for rows in piece)
        for rows in rebatch(matching, target.reader.batch_bytes):
            yield one, rows

    slices = prune_slices(target.reader, predicate, list_matching_slices(target.reader, predicate))
    sources = {read(one): one.size for one in slices}
    storage = target.context.storage
    with closing(target.runtime.interleave(sources, storage, sources.__getitem__)) as matches:
        yield from matches


def _locate_keys(
    target: WriteTarget, current: FileSlice, versions: pa.Table
) -> KeyLocations | None:
    """Look keys up in one slice, to learn whether a log can change them. None on copy-on-write."""
    if not target.config.merge_on_read:
        return None
    check_mergeable(target.reader)
    search = KeySearch(versions, np.arange(versions.num_rows), [current])
    return KeyLocations(find_versions(target.reader, target.runtime, versions, [search]), versions)


def _check_settable(target: WriteTarget, names: frozenset[str]) -> None:
    """Refuse to set a column that decides a row's identity or its file group."""
    config = target.config
    roles = {"meta": META_COLUMNS, "key": config.key, "partition": config.partition_by}
    for role, fixed in roles.items():
        for column in fixed:
            if any(f"{column}.".startswith(f"{name}.") for name in names):
                raise InvalidRequestError(
                    f'an update cannot set the {role} column "{column}"; '
                    "delete the rows and write them again"
                )
