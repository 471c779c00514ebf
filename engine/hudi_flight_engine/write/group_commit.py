"""Group commit: small writes that wait together become one commit."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hudi_flight_engine.config.table_config import MIB
from hudi_flight_engine.errors import InvalidRequestError, SchemaMismatchError
from hudi_flight_engine.runtime.spool import read_whole
from hudi_flight_engine.timeline.commit_metadata import RequestOutcome
from hudi_flight_engine.write import upsert
from hudi_flight_engine.write.batch import KeyedBatch
from hudi_flight_engine.write.plan import WritePlan, repeated_key_warnings
from hudi_flight_engine.write.request import WriteRequest, WriteRows
from hudi_flight_engine.write.target import WriteTarget

# TODO fold into a docstring (calls.sharing):
# Group commit: small calls that wait together become one write.
#
# Only calls with no key in common share, so applying them at once is applying them in order.


_SHARED_BYTES = 8 * MIB
_MOST_CALLS = 256
_BATCHES = {
    "append": upsert.batch_to_append,
    "upsert": upsert.batch_to_upsert,
    "delete": upsert.batch_to_delete,
}


@dataclass(frozen=True)
class _Member:
    operation: str
    batch: KeyedBatch
    dropped: tuple[str, ...]
    warnings: tuple[str, ...]


def plan_together(
    target: WriteTarget, calls: Sequence[WriteRequest]
) -> tuple[WritePlan, list[RequestOutcome]] | None:
    """A plan for the first few calls, with the outcome of each; None if the first goes alone."""
    members = _members(target, calls[:_MOST_CALLS]) if len(calls) > 1 else []
    if len(members) < 2:
        return None
    batch = KeyedBatch.concat([member.batch for member in members])
    ends = np.cumsum([len(member.batch.origins) for member in members])
    if target.config.key:
        count = _count_without_shared_keys(batch, ends)
        if count < 2:
            return None
        members, ends = members[:count], ends[:count]
        batch = batch.select_if(np.arange(len(batch.origins)) < ends[-1])

    operations = {member.operation for member in members}
    if operations == {"append"}:
        plan = upsert.plan_insert(target, batch)
    else:
        plan = upsert.plan_merge(target, batch, "DELETE" if operations == {"delete"} else "UPSERT")
    spans = zip([0, *ends], ends, members, strict=False)
    return plan, [
        RequestOutcome(plan.counts_of(start, end), one.dropped, one.warnings)
        for start, end, one in spans
    ]


def _members(target: WriteTarget, calls: Sequence[WriteRequest]) -> list[_Member]:
    members: list[_Member] = []
    size, request_ids = 0, set()
    for call in calls:
        rows = call.plan
        if not isinstance(rows, WriteRows) or rows.operation not in _BATCHES:
            break
        if rows.batch_sizes or rows.upserted_columns(target) is not None:
            break
        size += rows.data.nbytes
        if size > _SHARED_BYTES or call.message or call.check or call.request_id in request_ids:
            break
        if members and (rows.operation == "append") != (members[0].operation == "append"):
            break
        try:
            fit = call.fit(target.snapshot)
            if fit.schema != target.schema:
                break
            batch = _BATCHES[rows.operation](target, read_whole(rows.data))
        except (InvalidRequestError, SchemaMismatchError):
            break  # it fails alone, when its turn comes
        repeats = rows.data.num_rows - len(batch.origins) if rows.operation == "upsert" else 0
        members.append(_Member(rows.operation, batch, fit.dropped, repeated_key_warnings(repeats)))
        request_ids |= {call.request_id} if call.request_id else set()
    return members


def _count_without_shared_keys(batch: KeyedBatch, ends: np.ndarray) -> int:
    codes, _ = batch.identities()
    owners = np.searchsorted(ends, np.arange(len(codes)), side="right")
    _, firsts, places = np.unique(codes, return_index=True, return_inverse=True)
    repeats = owners[owners != owners[firsts[places]]]
    return int(repeats.min(initial=len(ends)))
