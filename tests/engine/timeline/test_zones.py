"""No instant of ours is dated ahead of the clock of a LOCAL timeline's other writer."""

import re
import time
from datetime import datetime, timedelta
from unittest.mock import patch
from zoneinfo import ZoneInfo

import pytest

from hudi_flight_engine.config.table_config import CREATED_HERE, TIMELINE_ZONE
from hudi_flight_engine.errors import ConflictError, InvalidRequestError
from hudi_flight_engine.timeline.times import TimelineZone, ZoneFinder, format_time, wall_time
from tests.engine.commit.servers import HOUR, create
from tests.support.tables import SHORT_TIMELINE, all_versions, read, rewrite, rows

LOCAL = {"hoodie.table.timeline.timezone": "LOCAL"}
WEST, EAST = "America/Los_Angeles", "Asia/Tokyo"
ZONES = [WEST, EAST, "UTC", "Asia/Kathmandu", "America/St_Johns", "Pacific/Kiritimati"]


@pytest.fixture(autouse=True)
def move_server(monkeypatch):
    def move(zone):
        patches.setenv("TZ", zone)
        time.tzset()

    with monkeypatch.context() as patches:
        move("UTC")
        yield move
    time.tzset()


def dating_in(zone):
    """Our engine with no regard for other writers."""
    fixed = TimelineZone(ZoneInfo(zone), [ZoneInfo(zone)])
    return patch.object(ZoneFinder, "find", lambda *_: fixed)


def unsigned():
    return patch("hudi_flight_engine.timeline.commit_metadata._COUNTS", "another.engine")


def foreign_table(world, zone, *, properties=None, **settings):
    with dating_in(zone), unsigned():
        table = create(world, properties=LOCAL | (properties or {}), **settings)
        world.scheduler.sleep(60)
        table.upsert(rows((1, 0, "theirs")))
    path = ".hoodie/hoodie.properties"
    content = world.store.files[path].data
    world.store.put(path, content.replace(f"{CREATED_HERE}=true".encode(), b""))
    world.scheduler.sleep(60)
    return world.server()


def copy(world):
    for path, file in list(world.store.files.items()):
        world.store.put(path, file.data)


def clock_in(world, zone):
    return world.scheduler.now().astimezone(ZoneInfo(zone)).replace(tzinfo=None)


def lag(world, zone):
    """How far the latest time in any file's name, the metadata table's too, trails that clock."""
    names = " ".join(path for path in world.store.files if path.startswith(".hoodie"))
    return clock_in(world, zone) - wall_time(max(re.findall(r"(?<!\d)20\d{15}", names)))


def is_current(world, zone):
    return timedelta() <= lag(world, zone) < timedelta(seconds=5)


def go_to(world, moment):
    world.scheduler.sleep((datetime.fromisoformat(moment) - world.scheduler.now()).total_seconds())


@pytest.mark.parametrize("version", [6, 9])
@pytest.mark.parametrize("zone", ZONES)
def test_a_commit_is_dated_in_the_other_writers_zone(world, zone, version):
    table = foreign_table(world, zone, version=version)
    table.upsert(rows((1, 1, "ours")))
    assert is_current(world, zone)
    assert read(table, as_of=world.scheduler.now()) == [(1, 1, "ours")]
    assert read(table, as_of=world.scheduler.now() - timedelta(seconds=30)) == [(1, 0, "theirs")]
    assert table.verify().ok


@all_versions
@pytest.mark.parametrize("is_copy", [False, True])
def test_no_kind_of_instant_is_ahead(world, version, is_copy):
    table = foreign_table(world, WEST, version=version, properties=SHORT_TIMELINE)
    if is_copy:
        copy(world)
    first = table.upsert(rows((2, 1, "ours"))).requested_time
    steps = [
        lambda: table.index("column_stats"),
        lambda: rewrite(table, 4, start=1),
        table.compact,
        lambda: table.restore(first),
        lambda: table.alter(add={"w": "string"}),
        lambda: table.cluster(sort_by="v"),
        lambda: table.remove_savepoint(table.savepoint().requested_time),
        table.savepoint,
        lambda: table.clean(retain_commits=1, retain_hours=0),
        table.archive,
    ]
    for step in steps:
        step()
        assert lag(world, WEST) >= timedelta()
    assert table.verify().ok


@pytest.mark.parametrize("zone", [WEST, EAST, "Etc/GMT+12"])
@pytest.mark.parametrize("delay", [0, 3 * HOUR - 60, 400 * HOUR])
def test_a_copy_is_dated_safely_and_still_travels_in_time(world, zone, delay):
    table = foreign_table(world, zone)
    world.scheduler.sleep(delay)
    copy(world)
    moments = []
    for ts in (1, 2, 3):
        table.upsert(rows((1, ts, "ours")))
        assert lag(world, zone) >= timedelta()
        moments.append(world.scheduler.now())
        world.scheduler.sleep(600)
    for ts, moment in enumerate(moments, 1):
        assert read(table, as_of=moment) == [(1, ts, "ours")]
    assert read(table, query="incremental", start=moments[0], end=moments[1]) == [(1, 2, "ours")]
    assert read(table, query="incremental", start=moments[2]) == []


def test_a_window_from_now_has_a_commit_that_is_held_back(world):
    table = foreign_table(world, WEST)
    copy(world)
    checkpoint = table.scan(query="incremental", start=world.scheduler.now()).checkpoint
    table.upsert(rows((2, 1, "ours")))
    assert read(table, query="incremental", start=checkpoint) == [(2, 1, "ours")]


def test_a_table_with_no_commit_is_dated_safely(world):
    foreign_table(world, WEST)
    for path in list(world.store.files):
        if path != ".hoodie/hoodie.properties":
            del world.store.files[path]
    world.server().upsert(rows((1, 1, "ours")))
    assert lag(world, "Etc/GMT+12") >= timedelta()


@pytest.mark.parametrize("zone", [WEST, EAST])
def test_a_table_in_the_servers_own_zone_needs_no_setting(world, move_server, zone):
    move_server(zone)
    foreign_table(world, zone).upsert(rows((1, 1, "ours")))
    assert is_current(world, zone)


def test_the_zone_outlasts_archival_and_copying(world):
    table = foreign_table(world, WEST, properties=SHORT_TIMELINE)
    rewrite(table, 6, start=1)
    table.clean(retain_commits=1, retain_hours=0)
    assert table.archive().num_instants
    world.scheduler.sleep(20 * HOUR)
    copy(world)
    world.server().upsert(rows((1, 9, "ours")))
    assert is_current(world, WEST)


def test_a_writer_that_moves_is_followed(world):
    table = foreign_table(world, WEST)
    table.upsert(rows((1, 1, "ours")))
    with dating_in(EAST), unsigned():
        rewrite(world.server(), 2, start=1)
    world.scheduler.sleep(60)
    table.upsert(rows((1, 3, "ours")))
    assert is_current(world, EAST)


@pytest.mark.parametrize("properties", [{}, {TIMELINE_ZONE: WEST}])
@pytest.mark.parametrize("moment", ["2030-11-03T08:40Z", "2030-11-03T09:10Z", "2030-12-01T00:00Z"])
def test_clocks_may_be_put_back_after_the_other_writers_last_commit(world, properties, moment):
    go_to(world, "2030-10-01T00:00Z")
    table = foreign_table(world, WEST, properties=properties)
    go_to(world, moment)
    table.upsert(rows((1, 1, "ours")))
    for _ in range(6):
        assert lag(world, WEST) >= timedelta()
        world.scheduler.sleep(HOUR / 4)


def test_the_setting_names_the_zone_of_a_copy(world):
    table = foreign_table(world, EAST)
    copy(world)
    with pytest.raises(InvalidRequestError, match="must name a time zone"):
        table.alter(properties={TIMELINE_ZONE: "Tokio"})
    table.alter(properties={TIMELINE_ZONE: EAST})
    table.upsert(rows((1, 1, "ours")))
    assert is_current(world, EAST)


def test_commits_that_were_dated_early_are_retained_for_the_full_time(world):
    table = foreign_table(world, EAST)
    world.scheduler.sleep(48 * HOUR)
    copy(world)
    first, *_ = rewrite(table, 4, start=1)
    table.compact()
    table.alter(properties={TIMELINE_ZONE: EAST})
    rewrite(table, 2, start=5)
    table.clean(retain_commits=1, retain_hours=1)
    assert read(table, as_of=first) == [(1, 1, "v")]


def test_a_commit_from_the_wrong_zone_is_reported_and_waited_out(world):
    table = foreign_table(world, WEST)
    with dating_in("UTC"):
        world.server().upsert(rows((1, 1, "ahead")))
    assert table.verify().totals == {"future_commit": 1}
    assert read(table, as_of=world.scheduler.now()) == [(1, 1, "ahead")]
    with pytest.raises(ConflictError, match=f"minutes in the future.*{TIMELINE_ZONE}"):
        table.upsert(rows((1, 2, "ours")))

    world.scheduler.sleep(8 * HOUR)
    table.upsert(rows((1, 2, "ours")))
    assert is_current(world, WEST)
    assert table.verify().ok


def test_a_request_is_remembered_though_its_commit_is_held_back(world):
    foreign_table(world, WEST)
    world.scheduler.sleep(20 * HOUR)
    copy(world)
    first = world.server().append(rows((2, 1, "once")), request_id="r")
    assert first.requested_time < format_time(clock_in(world, WEST))
    world.scheduler.sleep(HOUR / 2)
    assert world.server().append(rows((2, 1, "once")), request_id="r").duplicate
