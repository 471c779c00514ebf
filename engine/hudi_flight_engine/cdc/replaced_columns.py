"""The columns that a replacement of a table has ended, for what compares its past and present.

A replacement is an overwrite of the whole table that may drop any column, or give its name to one
of an unrelated type. The files from before it then cannot be read under the present schema.
"""

from itertools import takewhile

from hudi_flight_engine.schema.columns import NodeKind, SchemaNode
from hudi_flight_engine.schema.promotion import TypeChange, classify_change
from hudi_flight_engine.timeline.snapshot import Snapshot


def find_replaced_columns(past: Snapshot, present: Snapshot) -> list[str]:
    """Return the columns of the past whose values a replacement has left no place for."""
    if past.schema == present.schema or present.schema.on_read:  # then ids tell columns apart
        return []
    columns = present.schema.row.by_name
    names = [
        old.name
        for old in past.schema.row.children
        if old.name not in columns or not _can_become(old, columns[old.name])
    ]
    return names if names and _was_overwritten(past, present) else []


def _can_become(old: SchemaNode, new: SchemaNode) -> bool:
    """Whether an alteration could have led from the one to the other."""
    if old.type == new.type or old.is_untyped:
        return True
    if old.kind is not new.kind:
        return False
    if old.kind is NodeKind.LEAF:
        return classify_change(old, new.leaf) is TypeChange.BY_NAME
    inner = new.by_name
    return all(one.name in inner and _can_become(one, inner[one.name]) for one in old.children)


def _was_overwritten(past: Snapshot, present: Snapshot) -> bool:
    history = present.state.history
    since = takewhile(lambda instant: instant != past.last_commit, history.newest_first())
    commits = map(history.commit, since)
    return any(one.is_ours and one.operation == "INSERT_OVERWRITE_TABLE" for one in commits)
