"""Group commit: small writes that wait in the queue together become one commit.

Only requests with no key in common share a commit, so applying them at once is the same as
applying them in order. Each still gets its own counts, and its own record of its request id.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from hudi_flight_engine.commit.context import TableContext
from hudi_flight_engine.commit.idempotency import WriteResult, build_write_result
from hudi_flight_engine.config.table_config import MIB
from hudi_flight_engine.errors import HudiError
from hudi_flight_engine.runtime.spool import read_whole
from hudi_flight_engine.timeline.commit_metadata import RequestOutcome, RequestRecord
from hudi_flight_engine.timeline.instants import Instant
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.write.batch import KeyedBatch
from hudi_flight_engine.write.committer import CommitInfo
from hudi_flight_engine.write.plan import (
    WritePlan,
    WriteTarget,
    repeated_key_warnings,
    sum_row_counts,
)
from hudi_flight_engine.write.precombine import check_rows
from hudi_flight_engine.write.request import DeleteByKey, TableChange, WriteRequest, WriteRows
from hudi_flight_engine.write.staged_files import StagedFiles

MAX_GROUP_REQUESTS = 256
_MAX_GROUP_BYTES = 8 * MIB
_SHARING_OPERATIONS = ("append", "upsert", "delete")


class CommitGroup:
    """The requests that one attempt puts into one commit. Most often there is just one."""

    def __init__(self, context: TableContext, leader: WriteRequest) -> None:
        self.leader = leader
        """The request at the head of the queue, whose thread does the work."""
        self.requests = [leader]
        self.batches: list[KeyedBatch] = []
        """If several requests share the commit: one batch with the checked rows of them all."""
        self.has_reached_commit = False
        self._context = context
        self._members: list[_Member] = []
        self._outcomes: list[RequestOutcome] = []

    def admit(self, snapshot: Snapshot, waiting: Sequence[WriteRequest]) -> None:
        """Let the first few of the waiting requests share the leader's commit, if they can."""
        if not waiting:
            return
        target = WriteTarget(self._context, snapshot)
        members = _choose_members(target, [self.leader, *waiting])
        if len(members) < 2:
            return
        members, batches = _check_members(target, members)
        if len(members) < 2:
            return
        batch = batches[0] if len(batches) == 1 else KeyedBatch.concat(batches)
        ends = np.cumsum([member.num_rows for member in members])
        count = _count_without_shared_keys(batch, ends) if target.config.key else len(members)
        if count > 1:
            self.batches = [batch.select_if(np.arange(batch.num_rows) < ends[count - 1])]
            self._members = members[:count]
            self.requests += waiting[: count - 1]

    @property
    def only_deletes(self) -> bool:
        return all(_is_delete(request.change) for request in self.requests)

    def describe_commit(self, target: WriteTarget, plan: WritePlan) -> CommitInfo:
        """Work out each request's outcome from the plan, and return what the commit records."""
        self._outcomes = list(self._split_outcome(target, plan))
        records = {
            request.request_id: RequestRecord(request.fingerprint, outcome)
            for request, outcome in zip(self.requests, self._outcomes, strict=True)
            if request.request_id
        }
        sequences = {
            writer: sequence
            for request in self.requests
            for writer, sequence in request.sequence_update.new_sequences.items()
        }
        users = [request.author.name for request in self.requests]
        has_read_table = self.leader.read_snapshot is not None
        return CommitInfo(self.leader.message, records, sequences, users, has_read_table)

    def before_commit(self) -> None:
        """Make the last check, under the table's lock. After it, the commit may have happened."""
        if (transaction := self.leader.staged_transaction) is not None:
            context = self._context
            StagedFiles(context.storage).check_open(transaction, context.runtime.clock())
        self.has_reached_commit = True

    def results(self, instant: Instant | None) -> list[WriteResult]:
        """Each request's result, given the completed instant, or None if nothing changed."""
        return [build_write_result(instant, outcome) for outcome in self._outcomes]

    def _split_outcome(self, target: WriteTarget, plan: WritePlan) -> Iterator[RequestOutcome]:
        if not self._members or plan.counts_by_row is None:
            warnings = target.warnings + _warn_of_repeats(self.leader.change, plan.num_repeats)
            yield RequestOutcome(plan.counts, target.dropped_columns, warnings)
            return
        start = 0
        for member in self._members:
            counts = sum_row_counts(plan.counts_by_row[start : start + member.num_rows])
            warnings = _warn_of_repeats(member.change, member.num_repeats)
            yield RequestOutcome(counts, member.dropped_columns, warnings)
            start += member.num_rows


class _Member(NamedTuple):
    """One request in a shared commit."""

    change: WriteRows
    dropped_columns: tuple[str, ...]
    num_repeats: int = 0

    @property
    def num_rows(self) -> int:
        """How many of the batch's rows are its own."""
        return self.change.data.num_rows - self.num_repeats


def _choose_members(target: WriteTarget, requests: Sequence[WriteRequest]) -> list[_Member]:
    """Take the requests in order, up to the first that must have its own commit."""
    members: list[_Member] = []
    size, request_ids, appends = 0, set[str](), set[bool]()
    for request in requests:
        rows = request.change
        if not (isinstance(rows, WriteRows) and _may_share(target, request, rows)):
            break
        size += rows.data.nbytes
        appends.add(rows.operation == "append")  # which does not mix with the other operations
        if size > _MAX_GROUP_BYTES or len(appends) > 1 or request.request_id in request_ids:
            break
        if members and _are_alike(members[-1].change, rows):
            members.append(members[-1]._replace(change=rows))
        else:
            try:
                reconciled = rows.reconcile(target.snapshot)
            except HudiError:
                break  # it fails alone, when its turn comes
            if reconciled.schema != target.schema:
                break
            members.append(_Member(rows, reconciled.dropped))
        request_ids |= {request.request_id} if request.request_id else set()
    return members


def _check_members(
    target: WriteTarget, members: list[_Member]
) -> tuple[list[_Member], list[KeyedBatch]]:
    """Check and precombine the members' rows, up to the first member that is refused.

    Checking ten rows costs as much as checking hundreds, so requests that are alike are first tried
    as one. That settles it unless a row is refused, or precombining drops one.
    """
    first = members[0].change
    if all(_are_alike(first, member.change) for member in members):
        # An `AppendSpool` gives its text back decoded, which does not join with encoded text.
        with suppress(HudiError, pa.ArrowInvalid):
            sent = pa.concat_tables(read_whole(member.change.data) for member in members)
            if not (batch := check_rows(target, first, sent)).num_repeats:
                return members, [batch]
    batches: list[KeyedBatch] = []
    with suppress(HudiError):  # it fails alone, when its turn comes
        for member in members:
            batches.append(check_rows(target, member.change, read_whole(member.change.data)))
    checked = zip(members, batches, strict=False)
    return [member._replace(num_repeats=batch.num_repeats) for member, batch in checked], batches


def _are_alike(one: WriteRows, other: WriteRows) -> bool:
    """Whether two changes differ only in the values of their rows, of which both have some."""
    if not (one.data.num_rows and other.data.num_rows and one.data.schema == other.data.schema):
        return False
    return all(value == vars(other)[name] for name, value in vars(one).items() if name != "data")


def _may_share(target: WriteTarget, request: WriteRequest, rows: WriteRows) -> bool:
    if request.message or request.staged_transaction or request.read_snapshot is not None:
        return False
    is_plain = not rows.batch_sizes and rows.partial_columns(target) is None
    return is_plain and rows.operation in _SHARING_OPERATIONS


def _count_without_shared_keys(batch: KeyedBatch, ends: np.ndarray) -> int:
    """Count the requests before the first that repeats an earlier one's key."""
    codes, _ = batch.number_keys()
    owners = np.searchsorted(ends, np.arange(len(codes)), side="right")
    _, firsts, key_of_row = np.unique(codes, return_index=True, return_inverse=True)
    repeating = owners[owners != owners[firsts[key_of_row]]]
    return int(repeating.min(initial=len(ends)))


def _is_delete(change: TableChange) -> bool:
    return isinstance(change, DeleteByKey) or (
        isinstance(change, WriteRows) and change.operation == "delete"
    )


def _warn_of_repeats(change: TableChange, num_repeats: int) -> tuple[str, ...]:
    """Warn of repeated keys. They are harmless in a delete, and expected in a stream."""
    is_stream = isinstance(change, WriteRows) and change.batch_sizes
    return () if is_stream or _is_delete(change) else repeated_key_warnings(num_repeats)
