"""The week of history that a table keeps by default, and its thinning."""

import random
import shutil
from datetime import timedelta

import pyarrow as pa
import pytest

from hudi_flight_engine import Table
from hudi_flight_engine.errors import CorruptError, HistoryExpiredError, InvalidRequestError
from hudi_flight_engine.storage.local import LocalStorage
from hudi_flight_engine.timeline.extended_history import HISTORY_FOLDER, MOVED_FOLDER
from tests.support.clock import SimulatedClock
from tests.support.indexes import ALL_INDEXES
from tests.support.tables import (
    PARTITIONED,
    SHORT_TIMELINE,
    both_types,
    create,
    data_files,
    forget_origin,
    read,
    rewrite,
    rows,
)

old_and_new = pytest.mark.parametrize("version", [6, 9])
NO_MINIMUM = {"hoodie.flight.history.min.bytes": "0"}
ONE_COMMIT_IN_PLACE = {
    "hoodie.clean.commits.retained": "1",
    "hoodie.clean.hours.retained": "0",
    "hoodie.flight.history.days": "7",
}


@pytest.fixture
def clock():
    """It begins at noon, so that a test's commits fall on the days that it means them to."""
    with SimulatedClock(ago=timedelta(days=30)) as clock:
        clock.advance_to((clock.now() + timedelta(days=1)).replace(hour=12, minute=0))
        yield clock


def extended(table):
    return table._context.current().extended_history()


def moved_files(folder):
    return [path for path in (folder / "t" / MOVED_FOLDER).rglob("*") if path.is_file()]


def is_usable(table, time):
    spans = extended(table).usable_times()
    return any((first or "") <= time <= (last or "9") for first, last in spans)


@both_types
@old_and_new
def test_last_nights_update_can_be_undone_and_followed_days_later(tmp_path, clock, type, version):
    runtime = clock.runtime(maintenance=True)
    table = create(tmp_path, type=type, table_version=version, runtime=runtime)
    good = table.upsert(rows((1, 0, "a"), (2, 0, "b"), (3, 0, "c")))
    table.update({"v": "NULL"})
    table.delete_where("id = 3")
    for day in range(6):
        table.overwrite_table(table.scan().to_arrow())
        for ts in range(12):
            table.upsert(rows((1, 100 * day + ts, "later")))
            clock.advance(hours=2)

    assert moved_files(tmp_path)
    assert len(table.timeline()) < 70
    cold = Table.open(tmp_path / "t", runtime=clock.runtime())
    changes = read(cold, query="changes", start=good.completion_time)
    assert changes == [(1, 511, "later", "update"), (2, 0, None, "update"), (3, 0, "c", "delete")]
    cold.restore(good.requested_time)
    assert read(cold) == [(1, 0, "a"), (2, 0, "b"), (3, 0, "c")]
    assert cold.verify().ok


def test_history_expires_after_seven_days_on_an_idle_table(tmp_path, clock):
    table = create(tmp_path, type="cow", runtime=clock.runtime(maintenance=True))
    times = rewrite(table, 14)
    clock.advance(days=6, hours=23)
    assert read(table, as_of=times[0]) == [(1, 0, "v")]
    assert (len(moved_files(tmp_path)), len(data_files(tmp_path))) == (4, 10)

    clock.advance(hours=2)
    assert not moved_files(tmp_path)
    with pytest.raises(HistoryExpiredError, match=f"earliest usable time is {times[4]}"):
        table.scan(as_of=times[3])


@pytest.mark.parametrize(
    "policy",
    [
        {"hoodie.clean.commits.retained": "10"},
        {"hoodie.cleaner.hours.retained": "1"},
        {"hoodie.flight.history.days": "0"},
    ],
)
def test_a_policy_keeps_no_more_than_it_says(tmp_path, clock, policy):
    table = create(tmp_path, type="cow", properties=policy, runtime=clock.runtime())
    times = rewrite(table, 12)
    clock.advance(hours=2)
    result = table.clean()
    assert (result.num_files_deleted, result.num_files_moved) == (2, 0)
    assert result.earliest_retained == times[2]
    assert not (tmp_path / "t" / HISTORY_FOLDER).exists()


def test_a_policy_that_will_cut_the_history_short_says_so(tmp_path):
    table = create(tmp_path)
    (warning,) = table.alter(properties={"hoodie.clean.commits.retained": "20"})
    assert "from 168 hours to 1" in warning
    assert "hoodie.flight.history.days" in warning
    assert table.alter(properties={"hoodie.flight.history.days": "7"}) == ()


def test_arguments_of_a_clean_reach_the_moved_files(tmp_path, clock):
    table = create(tmp_path, type="cow", runtime=clock.runtime())
    old = rewrite(table, 3)
    clock.advance(days=2)
    new = rewrite(table, 12, start=3)
    clock.advance(hours=2)
    planned = table.clean(dry_run=True)
    assert not moved_files(tmp_path)
    assert table.clean() == planned
    assert (planned.num_files_moved, planned.earliest_retained) == (5, None)

    result = table.clean(retain_hours=24)
    assert (result.num_files_deleted, result.earliest_retained) == (2, old[2])
    assert read(table, as_of=old[2]) == [(1, 2, "v")]
    assert table.clean(retain_commits=1).earliest_retained == new[-1]
    assert (len(moved_files(tmp_path)), len(data_files(tmp_path))) == (0, 1)


def test_a_busy_table_keeps_each_day_and_the_state_before_a_mistake(tmp_path, clock):
    runtime = clock.runtime(maintenance=True)
    table = create(tmp_path, type="cow", properties=NO_MINIMUM, runtime=runtime)
    table.upsert(rows(*((key, 0, "good") for key in range(1, 2000))))
    last_of_day, others = {}, []
    for ts in range(1, 8 * 12):
        if ts == 30:
            before_mistake = others[-1]
            table.update({"v": "'oops'"})
        others.append((table.upsert(rows((1, ts, "v"))).requested_time, ts))
        last_of_day[others[-1][0][:8]] = others[-1]
        clock.advance(hours=2)

    assert (
        sum(file.stat().st_size for file in moved_files(tmp_path)) == extended(table).stored_bytes
    )
    assert extended(table).stored_bytes <= 10 * max(f.stat().st_size for f in moved_files(tmp_path))
    for time, ts in list(last_of_day.values())[-8:]:
        assert read(table, as_of=time, filter="id = 1") == [(1, ts, "v")]
    assert read(table, as_of=before_mistake[0], filter="id = 2") == [(2, 0, "good")]

    thinned = next(time for time, _ in others[50:] if not is_usable(table, time))
    spans = extended(table).usable_times()
    earlier = max(last for _, last in spans if last and last < thinned)
    later = min(first for first, _ in spans if first > thinned)
    with pytest.raises(HistoryExpiredError, match=f"beside it are {earlier} and {later}"):
        table.scan(as_of=thinned)
    with pytest.raises(HistoryExpiredError, match=f"{later}.*read changes from the beginning"):
        table.scan(query="changes", start=thinned)
    assert read(table, query="incremental", start=thinned) == [(1, 95, "v")]


def test_a_busy_table_keeps_the_state_before_each_nightly_overwrite(tmp_path, clock):
    table = create(tmp_path, type="cow", properties=NO_MINIMUM, runtime=clock.runtime())
    before_overwrites = []
    for _ in range(7):
        table.overwrite_table(rows(*((key, 0, "v") for key in range(2000))))
        for ts in range(6):
            clock.advance(hours=3, minutes=55)
            time = table.upsert(rows((1, ts, "v"))).requested_time
            table.clean()
        before_overwrites.append(time)
    assert len(extended(table).spans) > 5
    assert all(is_usable(table, time) for time in before_overwrites)


def test_attempts_to_repair_a_mistake_do_not_push_out_the_state_before_it(tmp_path, clock):
    room_for_two = NO_MINIMUM | {"hoodie.flight.history.max.multiple": "2"}
    table = create(tmp_path, type="cow", properties=room_for_two, runtime=clock.runtime())
    good = table.upsert(rows(*((key, 0, "good") for key in range(2000))))
    for attempt in range(6):
        table.update({"v": f"'bad {attempt}'"})
    rewrite(table, 11, start=1)
    clock.advance(hours=2)
    assert table.clean().num_files_deleted
    assert read(table, as_of=good.requested_time, filter="id = 2") == [(2, 0, "good")]


@pytest.mark.parametrize("by_key", [False, True])
def test_a_table_that_was_emptied_keeps_what_it_held(tmp_path, clock, by_key):
    table = create(tmp_path, type="cow", properties=NO_MINIMUM, runtime=clock.runtime())
    good = table.upsert(rows(*((key, 0, f"{key * 7919:x}") for key in range(100_000))))
    if by_key:
        table.delete(pa.table({"id": range(100_000)}))
    else:
        table.overwrite_table(rows((1, 0, "all that is left")))
    rewrite(table, 11, start=1)
    clock.advance(hours=2)
    assert table.clean().num_files_moved
    assert table.restore(good.requested_time).num_inserts == 99_999


def test_replaced_files_do_not_hold_up_archival_for_an_hour(tmp_path, clock):
    no_room = NO_MINIMUM | {"hoodie.flight.history.max.multiple": "0"}
    table = create(tmp_path, properties=no_room, runtime=clock.runtime(maintenance=True))
    first = table.upsert(rows((1, 0, "first")))
    table.overwrite_table(rows((1, 0, "second")))
    for ts in range(135):
        table.upsert(rows((1, ts, "v")))
        clock.advance(seconds=10)
    assert table.timeline()[0].requested_time > first.requested_time
    assert read(table, as_of=first.requested_time) == [(1, 0, "first")]  # for the rest of the hour
    clock.advance(hours=1)
    assert not moved_files(tmp_path)


@pytest.mark.parametrize("seed", range(6))
def test_every_time_is_right_or_refused_as_the_usable_times_say(tmp_path, clock, seed):
    rng = random.Random(seed)
    properties = SHORT_TIMELINE | NO_MINIMUM | ONE_COMMIT_IN_PLACE
    properties["hoodie.flight.history.max.multiple"] = rng.choice("369")
    settings = {"type": ["mor", "cow"][seed % 2], "table_version": [9, 6, 8][seed % 3]}
    table = create(
        tmp_path,
        PARTITIONED,
        partition_by="p",
        properties=properties | (ALL_INDEXES if seed == 0 else {}),
        runtime=clock.runtime(),
        **settings,
    )
    if seed >= 4:
        forget_origin(tmp_path)
    states = {}
    for ts in range(24):
        keys = rng.sample(range(8), 3)
        data = rows(*((key, ts, f"v{ts}", "ab"[key % 2]) for key in keys), schema=PARTITIONED)
        kind = rng.choice(["upsert"] * 4 + ["delete", "overwrite", "update"])
        result = table.update({"v": f"'{ts}'"}) if kind == "update" else getattr(table, kind)(data)
        if result.requested_time:
            states[result.requested_time] = read(table)
        clock.advance(hours=rng.choice([0, 0, 1, 7, 30]))
        for service in (table.compact, table.cluster, table.clean, table.archive):
            if rng.random() < 0.35:
                service()
    table.clean()
    table.archive()

    assert len(moved_files(tmp_path)) == extended(table).num_files > 0
    for reader in (table, Table.open(tmp_path / "t", runtime=clock.runtime())):
        for time, expected in states.items():
            if is_usable(reader, time):
                assert read(reader, as_of=time) == expected
                assert read(reader, as_of=time, filter="id > 3") == [
                    r for r in expected if r[0] > 3
                ]
                assert _caught_up(reader, time, expected) == read(reader)
            else:
                with pytest.raises(HistoryExpiredError):
                    read(reader, as_of=time)
        for time in filter(None, sum(extended(reader).usable_times(), ())):
            assert read(reader, as_of=time) == states.get(
                max((one for one in states if one <= time), default=""), []
            )
    assert table.verify().ok


def _caught_up(table, time, copy):
    by_key = {row[0]: row for row in copy}
    for row in table.scan(query="changes", start=time).to_arrow().to_pylist():
        if row.pop("_change") == "delete":
            del by_key[row["id"]]
        else:
            by_key[row["id"]] = tuple(row.values())
    return sorted(by_key.values(), key=repr)


def test_an_adopted_table_finds_the_moved_files_that_an_active_commit_superseded(tmp_path):
    table = create(tmp_path, PARTITIONED, partition_by="p", properties=ONE_COMMIT_IN_PLACE)
    table.alter(properties=SHORT_TIMELINE)
    forget_origin(tmp_path)
    for key, partition in [(1, "a"), (1, "a"), (2, "b"), (2, "b")]:
        before = table.upsert(rows((key, 0, "old", partition), schema=PARTITIONED))
    table.overwrite(rows((1, 1, "new", "a"), schema=PARTITIONED))
    assert table.clean().num_files_moved == 2
    assert table.archive().num_instants
    past = read(Table.open(tmp_path / "t"), as_of=before.requested_time)
    assert past == [(1, 0, "old", "a"), (2, 0, "old", "b")]


@both_types
def test_erase_reaches_rows_that_only_moved_files_hold(tmp_path, type):
    uncompressed = {"hoodie.parquet.compression.codec": "uncompressed"}
    table = create(tmp_path, type=type, properties=ONE_COMMIT_IN_PLACE | uncompressed)
    first = table.upsert(rows((1, 0, "a secret"), (2, 0, "v")))
    table.overwrite_table(rows((2, 1, "v")))
    assert table.clean().num_files_moved == 1

    assert table.erase("v = 'nothing'").earliest_retained is None
    assert read(table, as_of=first.requested_time)[0] == (1, 0, "a secret")
    erased = table.erase("v = 'a secret'")
    assert (erased.num_files, erased.earliest_retained) == (1, erased.requested_time)
    files = (path for path in (tmp_path / "t").rglob("*") if path.is_file())
    assert not [path for path in files if b"a secret" in path.read_bytes()]


def test_a_read_that_has_begun_follows_its_files_when_they_move(tmp_path):
    table = create(tmp_path, type="cow", properties=ONE_COMMIT_IN_PLACE)
    times = rewrite(table, 1)
    scan = Table.open(tmp_path / "t").scan()
    rewrite(table, 1, start=1)
    assert table.clean().num_files_moved == 1
    assert scan.to_arrow()["ts"].to_pylist() == [0]
    (one,) = table.file_slices(as_of=times[0])
    assert [tmp_path / "t" / one.base_file] == moved_files(tmp_path)


def test_a_savepoint_needs_files_that_are_in_place(tmp_path):
    table = create(tmp_path, type="cow", properties=ONE_COMMIT_IN_PLACE)
    times = rewrite(table, 3)
    table.savepoint(times[0])
    assert table.clean().num_files_moved == 1
    with pytest.raises(InvalidRequestError, match=f"save a time from {times[2]} on"):
        table.savepoint(times[1])
    table.remove_savepoint(times[0])
    assert table.clean().num_files_moved == 1
    assert [read(table, as_of=time)[0][1] for time in times] == [0, 1, 2]


def test_a_lost_file_of_the_history_is_damage(tmp_path):
    table = create(tmp_path, type="cow", properties=ONE_COMMIT_IN_PLACE)
    times = rewrite(table, 2)
    table.clean()
    (file,) = moved_files(tmp_path)
    file.unlink()
    with pytest.raises(CorruptError, match=f"{file.name} is missing"):
        table.scan(as_of=times[0])
    assert [one.path for one in table.verify().findings] == [f"{MOVED_FOLDER}/{file.name}"]


@pytest.mark.parametrize("pattern", ["*.json", "*.parquet"])
def test_a_damaged_record_stops_only_cleaning_and_says_what_to_do(tmp_path, pattern):
    table = create(tmp_path, type="cow", properties=ONE_COMMIT_IN_PLACE)
    rewrite(table, 2)
    table.clean()
    (file,) = (tmp_path / "t" / HISTORY_FOLDER).glob(pattern)
    file.write_bytes(file.read_bytes()[:20])
    times = rewrite(table, 1, start=2)
    assert read(table) == [(1, 2, "v")]
    with pytest.raises(CorruptError, match=f"deleting the folder {HISTORY_FOLDER}"):
        table.clean()
    shutil.rmtree(tmp_path / "t" / HISTORY_FOLDER)
    assert table.clean().earliest_retained < times[0]


def test_another_engines_clean_leaves_a_gap_and_what_came_before(tmp_path):
    table = create(tmp_path, type="cow", properties=ONE_COMMIT_IN_PLACE)
    times = rewrite(table, 3)
    table.clean()
    times += rewrite(table, 2, start=3)
    # To a cleaner that knows nothing of the extended history, it is as if it were not there.
    (tmp_path / "t" / HISTORY_FOLDER).rename(tmp_path / "aside")
    table.clean(retain_commits=1)
    (tmp_path / "aside").rename(tmp_path / "t" / HISTORY_FOLDER)

    for _ in range(2):
        assert [is_usable(table, time) for time in times] == [True, True, False, False, True]
        assert read(table, as_of=times[1]) == [(1, 1, "v")]
        with pytest.raises(HistoryExpiredError, match=f"and {times[4]}"):
            table.scan(as_of=times[2])
        rewrite(table, 1, start=5)
        table.clean()


def test_what_a_clean_that_died_left_is_removed_by_the_next(tmp_path):
    class Dying(LocalStorage):
        def delete(self, paths):
            if any(path.startswith(MOVED_FOLDER) for path in list(paths)):
                raise KeyboardInterrupt

    table = create(tmp_path, type="cow", properties=ONE_COMMIT_IN_PLACE)
    rewrite(table, 3)
    table.clean()
    with pytest.raises(KeyboardInterrupt):
        Table(Dying(tmp_path / "t")).clean(retain_commits=1)
    assert moved_files(tmp_path)
    table.clean()
    assert not moved_files(tmp_path)
    assert len(list((tmp_path / "t" / HISTORY_FOLDER).glob("*.*"))) == 2


def test_a_late_move_does_not_save_a_file_that_has_expired_meanwhile(tmp_path):
    class Stalling(LocalStorage):
        def move(self, targets):
            oldest = min(targets, key=lambda path: path.rpartition("_")[2])
            super().move({path: new for path, new in targets.items() if path != oldest})
            table.clean(retain_commits=2)
            super().move(targets)

    table = create(tmp_path, type="cow", properties=ONE_COMMIT_IN_PLACE)
    rewrite(table, 4)
    before = read(table)
    Table(Stalling(tmp_path / "t")).clean()
    state = table._context.current()
    assert len(moved_files(tmp_path)) == state.extended_history().read_index(state.storage).num_rows
    assert read(table) == before


def test_a_column_that_was_dropped_is_still_there_in_the_past(tmp_path):
    table = create(tmp_path, type="cow", properties=ONE_COMMIT_IN_PLACE | SHORT_TIMELINE)
    first = table.upsert(rows((1, 0, "kept")))
    table.alter(drop=["v"])
    for ts in range(1, 6):
        table.upsert(pa.table({"id": [1], "ts": [ts]}))
    table.clean()
    table.archive()
    assert read(Table.open(tmp_path / "t"), as_of=first.requested_time) == [(1, 0, "kept")]


@pytest.mark.parametrize("name", ["days", "max.multiple", "min.bytes", "day"])
def test_a_senseless_or_misspelt_limit_is_refused(tmp_path, name):
    with pytest.raises(InvalidRequestError, match=f"hoodie.flight.history.{name}"):
        create(tmp_path, properties={f"hoodie.flight.history.{name}": "-1"})
