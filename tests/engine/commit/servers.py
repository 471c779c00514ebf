"""Servers over a simulated store. Rows are `(id, ts, v)`."""

from hudi_flight_engine.commit.lock import LOCK_FILE
from hudi_flight_engine.config.property_rules import TableDefinition
from hudi_flight_engine.write.definition import create_table
from tests.support.tables import SCHEMA

HOUR = 3600


def create(world, *, type="mor", version=9, properties=None):
    table = world.server()
    layout = TableDefinition("t", type, version, ["id"], [], ["ts"], False)
    create_table(table._context, layout, SCHEMA, properties or {})
    return table


def pending(table):
    return list(table._context.current().timeline.pending)


def once(fault, wanted):
    """Faults for a server: this one, at the first request that `wanted(verb, path)` picks."""
    left = [fault]
    return lambda verb, path: left.pop() if left and wanted(verb, path) else None


def at_commit_point():
    """Picks the swap that follows a write's data files."""
    verbs = set()

    def wanted(verb, path):
        verbs.add(verb)
        return "output" in verbs and (verb, path) == ("swap", LOCK_FILE)

    return wanted


def at_completed_instant(verb, path):
    return verb == "create" and path.endswith("commit") and "metadata" not in path
