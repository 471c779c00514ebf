"""Every route reads a time in the same way."""

import json

import pytest

from tests.support.command import run, run_for_json, run_for_output
from tests.support.server import refused, trips
from tests.support.sql import connected


@pytest.fixture
def commits(wire, name):
    wire.create_trips(name)
    return [wire.put(trips((n, "sf", 1, 1.0)), table=name, operation="upsert") for n in range(4)]


def test_the_times_that_are_printed_mean_their_commits(wire, name, commits):
    server = "--url", wire.url
    printed = run_for_output(f"history {name}", *server)
    assert all(commit["requested_time"] in printed for commit in commits)
    with connected(wire.url) as sql:
        for kind in ("requested_time", "completion_time"):
            start, end = commits[0][kind], commits[2][kind]
            window = f"read {name} --query changes --start {start} --end {end} --json"
            lines = run_for_output(window, *server).splitlines()
            assert sorted(json.loads(line)["id"] for line in lines) == [1, 2]
            changes = f"SELECT id FROM hudi_changes('{name}', {start}, '{end}') ORDER BY id"
            assert sql.rows(changes) == [(1,), (2,)]
            assert sql.rows(f"SELECT max(id) FROM {name} TIMESTAMP AS OF '{end}'") == [(2,)]
            undone = run_for_json(f"restore {name} --as-of {end} --dry-run", *server)
            assert undone["num_deletes"] == 1


def test_twelve_digits_are_a_time_to_the_minute(wire, name, commits):
    later = 209912300200
    assert wire.get(table=name, as_of=later).num_rows == 4
    assert wire.get(table=name, query="changes", start=str(later)).num_rows == 0
    assert wire.act("restore", table=name, as_of=later)["num_deletes"] == 0
    with connected(wire.url) as sql:
        assert sql.rows(f"SELECT count(*) FROM {name} TIMESTAMP AS OF {later}") == [(4,)]
    with refused("invalid_request", "ambiguous"):
        wire.get(table=name, as_of=2099123002)


def test_a_restore_to_before_the_table_is_refused(wire, name, commits):
    result = run(f"restore {name} --as-of 2020-01-01 --yes", "--url", wire.url)
    assert result.exit_code
    assert "first commit" in result.output
    assert wire.get(table=name).num_rows == 4
