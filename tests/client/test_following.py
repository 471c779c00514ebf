"""Followers that come back after their checkpoint's history has gone."""

import random
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

import hudi_flight
from hudi_flight_server.core import manager
from hudi_flight_server.server import Server
from tests.support.clock import SimulatedClock
from tests.support.server import trips, tuples

LITTLE_SPACE = {"hoodie.flight.history.min.bytes": "0", "hoodie.flight.history.max.multiple": "4"}


def first_increment(table, start, **options):
    with closing(table.follow(start, resume=True, **options)) as increments:
        return next(increments)


@pytest.fixture
def expired(db, name):
    """A table, and a checkpoint of it whose files are gone."""
    table = db.create_table(name, trips((1, "sf", 1, 1.0), (2, "sf", 1, 2.0)), key="id", type="cow")
    checkpoint = table.describe().checkpoint
    table.delete("id = 1")
    table.upsert(trips((3, "la", 1, 3.0)))
    table.clean(retain_commits=1)
    return table, checkpoint


def test_an_expired_checkpoint_is_an_error_that_says_how_to_go_on(expired):
    with pytest.raises(hudi_flight.HistoryExpiredError, match=r"follow\(reload=True\)"):
        first_increment(*expired)


def test_a_reload_is_marked_and_the_commits_after_it_are_not(expired):
    table, checkpoint = expired
    with closing(table.follow(checkpoint, resume=True, reload=True, columns="id")) as increments:
        reload = next(increments)
        table.delete("id = 2")
        later = next(increments)
    assert (reload.is_reload, tuples(reload.rows)) == (True, [(2, "insert"), (3, "insert")])
    assert (later.is_reload, tuples(later.rows)) == (False, [(2, "delete")])
    assert checkpoint < reload.checkpoint < later.checkpoint
    assert not first_increment(table, None, reload=True).is_reload


def test_a_reload_of_no_rows_still_comes(expired):
    table, checkpoint = expired
    increment = first_increment(table, checkpoint, reload=True, filter="id = 1")
    assert (increment.is_reload, increment.rows.num_rows) == (True, 0)


def test_another_table_of_the_name_is_never_reloaded(db, name, expired):
    db.drop_table(name)
    with pytest.raises(hudi_flight.HistoryExpiredError, match="dropped"):
        first_increment(*expired, reload=True)
    db.create_table(name, trips((9, "sf", 1, 9.0)), key="id")
    with pytest.raises(hudi_flight.HistoryExpiredError, match="dropped or rolled back"):
        first_increment(*expired, reload=True)


class Copy:
    """Rows by id, kept in step with a table by a job that runs now and then."""

    def __init__(self, table, filter):
        self.table, self.filter = table, filter
        self.rows, self.checkpoint, self.num_recoveries = {}, None, 0

    def apply(self, rows):
        for row in rows.to_pylist():
            if row.pop("_change", None) == "delete":
                del self.rows[row["id"]]
            else:
                self.rows[row["id"]] = tuple(row.values())


class ReloadingCopy(Copy):
    def catch_up(self, latest):
        following = self.table.follow(self.checkpoint, resume=True, reload=True, filter=self.filter)
        with closing(following) as increments:
            while self.checkpoint != latest:
                increment = next(increments)
                if increment.is_reload:
                    self.rows.clear()
                    self.num_recoveries += 1
                self.apply(increment.rows)
                self.checkpoint = increment.checkpoint


class KeyComparingCopy(Copy):
    def catch_up(self, latest):
        try:
            scan = self.table.changes(self.checkpoint, filter=self.filter)
            self.apply(scan.to_arrow())
        except hudi_flight.HistoryExpiredError:
            scan = self.table.scan(query="incremental", start=self.checkpoint, filter=self.filter)
            self.apply(scan.to_arrow())
            keys = self.table.scan(columns="id", filter=self.filter, as_of=scan.checkpoint)
            kept = set(keys.to_arrow()["id"].to_pylist())
            self.rows = {key: row for key, row in self.rows.items() if key in kept}
            self.num_recoveries += 1
        self.checkpoint = scan.checkpoint


def write_at_random(table, model, rng):
    """Make one commit, and the same change to the model."""
    ids = rng.sample(range(12), 4)
    rows = [(id, ("sf", "la")[id % 2], 1, float(rng.randrange(100))) for id in ids]
    kind = rng.choices(["upsert", "delete", "update", "overwrite_table"], [5, 3, 2, 1])[0]
    if kind == "delete":
        table.delete([("id", "in", ids)])
        return {id: row for id, row in model.items() if id not in ids}
    if kind == "update":
        table.update({"fare": "99 - fare"})
        return {id: (*row[:3], 99 - row[3]) for id, row in model.items()}
    getattr(table, kind)(trips(*rows))
    return (model if kind == "upsert" else {}) | {row[0]: row for row in rows}


def is_usable(time, description):
    return any((one.first or "") <= time <= (one.last or "9") for one in description.usable_times)


@pytest.mark.parametrize(("seed", "type", "version"), [(1, "cow", 9), (2, "mor", 9), (3, "mor", 6)])
def test_a_follower_converges_however_long_it_was_away(tmp_path, monkeypatch, seed, type, version):
    rng, model = random.Random(seed), {}
    # Thinning goes by calendar days, so the hour of the start decides which checkpoints expire.
    today = datetime.now(UTC)
    start = (today - timedelta(days=60)).replace(hour=8, minute=0, second=0, microsecond=0)
    with SimulatedClock(ago=today - start) as clock:
        monkeypatch.setattr(manager, "_create_runtime", lambda _: clock.runtime(maintenance=False))
        with Server(tmp_path, maintenance=False) as server, hudi_flight.connect(server.url) as db:
            settings = {"type": type, "table_version": version, "properties": LITTLE_SPACE}
            table = db.create_table("t", trips().schema, key="id", partition_by="city", **settings)
            copies = [
                kind(table, filter)
                for kind in (ReloadingCopy, KeyComparingCopy)
                for filter in (None, "fare < 50")
            ]
            for _ in range(8):
                for _ in range(rng.choice([2, 8, 14])):
                    model = write_at_random(table, model, rng)
                    clock.advance(minutes=rng.choice([1, 20, 300]))
                    if rng.random() < 0.4:
                        table.compact()
                table.clean()
                table.archive()
                now = table.describe()
                for copy in rng.sample(copies, 2):
                    had_history = copy.checkpoint is None or is_usable(copy.checkpoint, now)
                    before = copy.num_recoveries
                    copy.catch_up(now.checkpoint)
                    wanted = {
                        id: row for id, row in model.items() if not copy.filter or row[3] < 50
                    }
                    assert copy.rows == wanted
                    assert not (had_history and copy.num_recoveries > before)
    for kind in (ReloadingCopy, KeyComparingCopy):
        assert sum(copy.num_recoveries for copy in copies if isinstance(copy, kind))
