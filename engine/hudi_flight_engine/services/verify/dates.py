"""Commits whose dates put them out of order."""

from collections.abc import Iterator
from datetime import datetime

from hudi_flight_engine.services.verify.findings import Finding
from hudi_flight_engine.timeline.state import TableState
from hudi_flight_engine.timeline.times import GREATEST_SKEW, format_time


def future_commits(state: TableState, now: datetime) -> Iterator[Finding]:
    latest = format_time(state.zone.latest_wall_time(now + GREATEST_SKEW))
    for commit in state.timeline.commits.values():
        if commit.effective > latest:
            yield Finding(
                "future_commit",
                f"the commit {commit.requested} is dated in the future, by a wrong clock or time "
                "zone; it can hide what Spark writes to the table before that time",
                state.timeline.path(commit),
            )
