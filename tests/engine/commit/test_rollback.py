import pytest

from hudi_flight_engine.commit.markers import HEARTBEAT_FOLDER, heartbeat_path
from hudi_flight_engine.format.file_names import MARKER_FOLDER
from hudi_flight_engine.format.log_blocks import BlockType, Header, frame_block
from hudi_flight_engine.timeline.times import format_time
from tests.engine.commit.servers import HOUR, at_commit_point, create, once, pending
from tests.simulation.store import Crash, Fault
from tests.support.tables import read, rows

ROW = (1, 1, "a")


def spark_begins(world, *files, folder=".hoodie/timeline", action="deltacommit", heartbeat=True):
    """Returns its time, which stands in for `{}` in the names of the files."""
    world.scheduler.sleep(1)
    time = format_time(world.scheduler.now())
    instants = [f"{folder}/{time}.{action}.{state}" for state in ("requested", "inflight")]
    for path in (*instants, *files, *[heartbeat_path(time)] * heartbeat):
        world.store.put(path.format(time), b"")
    return time


def write_after(world, seconds):
    world.scheduler.sleep(seconds)
    table = world.server()
    table.append(rows((9, 1, "later")))
    return table


def traces_of(world, time):
    """All but its markers and heartbeat, which stay for some hours."""
    signs = MARKER_FOLDER, HEARTBEAT_FOLDER
    return [path for path in world.store.files if time in path and not path.startswith(signs)]


@pytest.mark.parametrize("markers", ["direct", "by timeline server", "none"])
def test_a_dead_spark_write_is_rolled_back(world, markers):
    create(world)
    time = spark_begins(world, "p/f-0_1-2-3_{}.parquet", "p/.g-0_{}.log.1_1-2-3")
    names = [f"p/f-0_1-2-3_{time}.parquet.marker.MERGE", f"p/.g-0_{time}.log.1_1-2-3.marker.APPEND"]
    if markers == "direct":
        for name in names:
            world.store.put(f"{MARKER_FOLDER}/{time}/{name}", b"")
    elif markers == "by timeline server":
        world.store.put(f"{MARKER_FOLDER}/{time}/MARKERS.type", b"TIMELINE_SERVER_BASED")
        world.store.put(f"{MARKER_FOLDER}/{time}/MARKERS0", "\n".join(names).encode())
    write_after(world, 130)
    assert traces_of(world, time) == []


@pytest.mark.parametrize(("heartbeat", "alive", "dead"), [(True, 110, 20), (False, 5 * HOUR, HOUR)])
def test_a_write_that_may_be_alive_is_left_alone(world, heartbeat, alive, dead):
    create(world)
    time = spark_begins(world, "p/f-0_1-2-3_{}.parquet", heartbeat=heartbeat)
    before = traces_of(world, time)
    write_after(world, alive)
    assert traces_of(world, time) == before
    write_after(world, dead + 1)
    assert traces_of(world, time) == []


def test_a_slow_write_of_ours_is_left_alone(world, monkeypatch):
    def crawl(verb, _path):
        world.scheduler.sleep(100 if verb == "output" else 0)

    monkeypatch.setattr("hudi_flight_engine.write.committer._SMALL_WRITE_BYTES", 0)
    create(world)
    world.is_local = True  # where a file takes two requests
    results = []
    slow = world.server(faults=crawl)
    world.scheduler.run(
        lambda: results.append(slow.append(rows(ROW))),
        lambda: results.append(write_after(world, 150)),
    )
    assert results[1].requested_time < results[0].timeline()[-1].requested_time
    assert read(slow) == [ROW, (9, 1, "later")]


def test_only_version_6_logs_of_the_dead_write_alone_are_removed(world):
    table = create(world, version=6)
    base = table.upsert(rows(ROW)).requested_time
    table.upsert(rows((1, 2, "b")))
    (one,) = table.file_slices()
    time = spark_begins(world, folder=".hoodie")
    block = frame_block(BlockType.DELETE, {Header.INSTANT: time}, b"")
    shared, own = one.log_files[0], f".{one.file_id}_{base}.log.2_1-0-1"
    world.store.put(shared, world.store.files[shared].data + block)
    world.store.put(own, block)
    for log in (shared, own):
        world.store.put(f"{MARKER_FOLDER}/{time}/{log}.marker.APPEND", b"")

    table = write_after(world, 130)

    assert (shared in world.store.files, own in world.store.files) == (True, False)
    assert (read(table), pending(table)) == ([(1, 2, "b"), (9, 1, "later")], [])


def test_a_rollback_that_spark_has_begun_is_left_to_spark(world):
    create(world)
    times = [spark_begins(world), spark_begins(world, action="rollback")]
    assert pending(write_after(world, 130)) == times


def test_the_logs_of_a_rollback_that_spark_completed_stay(world):
    create(world, version=6)
    log = ".f-0_20200101000000000.log.2_1-0-1"
    marker = f"{MARKER_FOLDER}/{{}}/{log}.marker.APPEND"
    time = spark_begins(world, ".hoodie/{}.rollback", marker, folder=".hoodie", action="rollback")
    world.store.put(log, frame_block(BlockType.COMMAND, {Header.INSTANT: time}, b""))
    write_after(world, 7 * HOUR)
    assert (log in world.store.files, world.store.under(MARKER_FOLDER)) == (True, [])


@pytest.mark.parametrize(
    ("version", "folder", "action"),
    [(6, ".hoodie", "replacecommit"), (9, ".hoodie/timeline", "clustering")],
)
def test_a_replacement_that_was_half_rolled_back_blocks_nobody(world, version, folder, action):
    table = create(world, version=version)
    time = spark_begins(world, folder=folder, action=action)
    del world.store.files[f"{folder}/{time}.{action}.requested"]
    assert read(table) == []
    assert pending(write_after(world, 130)) == []


def test_a_compaction_that_died_is_finished_and_writes_go_on_meanwhile(world):
    table = create(world)
    for ts in (1, 2):
        table.upsert(rows((1, ts, "a")))
    with pytest.raises(Crash):
        world.server(faults=once(Fault.CRASH, at_commit_point())).compact()
    table.upsert(rows((1, 3, "b")))
    assert (read(table), len(pending(table))) == ([(1, 3, "b")], 1)

    table = write_after(world, 130)

    assert (read(table)[0], pending(table)) == ((1, 3, "b"), [])
    assert read(table, query="read_optimized")[0] == (1, 2, "a")


def test_reading_recovers_nothing(world):
    create(world)
    spark_begins(world)
    world.scheduler.sleep(7 * HOUR)
    before = dict(world.store.files)
    assert read(world.server()) == []
    assert world.store.files == before


def test_a_file_written_after_the_rollback_goes_too_and_then_its_markers_and_heartbeat(world):
    create(world)
    time = spark_begins(world, MARKER_FOLDER + "/{0}/p/f-0_1-2-3_{0}.parquet.marker.CREATE")
    write_after(world, 130)
    world.store.put(f"p/f-0_1-2-3_{time}.parquet", b"")
    write_after(world, 600)
    assert traces_of(world, time) == []
    write_after(world, 6 * HOUR)
    assert [path for path in world.store.files if time in path] == []


def test_the_late_file_of_an_attempt_at_a_finished_compaction_goes_too(world):
    table = create(world)
    for ts in (1, 2):
        table.upsert(rows((1, ts, "a")))
    time = table.compact().requested_time
    late = f"f-0_0-0-7_{time}.parquet"
    world.store.put(f"{MARKER_FOLDER}/{time}/{late}.marker.CREATE", b"")
    write_after(world, 130)
    world.store.put(late, b"")
    write_after(world, 130)
    assert late not in world.store.files
    write_after(world, 6 * HOUR)
    assert world.store.under(MARKER_FOLDER) == []
