"""SQLAlchemy's own tests of a dialect. `requirements` lists what is left out, and why."""

from sqlalchemy.testing import suite
from sqlalchemy.testing.suite import *  # noqa: F403

_COMMIT_NO_ROWS = """
    Array Binary Collate CompoundSelect CTE Enum Exists ExpandingBoundIn FetchLimitOffset
    InsertBehavior IsOrIsNotDistinctFrom Join NameDenormalize OrderByLabel PostCompileParams
    ReturningGuards RowCount RowFetch SameNamedSchemaTable SimpleUpdateDelete TableViaSelect Text
    UnicodeSchema UnicodeText UnicodeVarchar Uuid WindowFunction
"""
"""These only read their tables, or roll back. Refilling them for each test doubles the time."""

for _name in _COMMIT_NO_ROWS.split():
    _tests = getattr(suite, f"{_name}Test")
    _tests.run_inserts, _tests.run_deletes = "once", None


class ServerSideCursorsTest(suite.ServerSideCursorsTest):
    def _is_server_side(self, cursor):
        """The suite knows how to ask only the drivers that come with SQLAlchemy."""
        return cursor.streams
