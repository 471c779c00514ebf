"""Request ids over days of a table's life, and what it costs to remember them."""

import random
from dataclasses import replace

import pytest

from hudi_flight_engine.commit import request_history, request_index
from hudi_flight_engine.commit.request_index import Digest
from hudi_flight_engine.config.table_config import PROPERTIES_FILE
from hudi_flight_engine.errors import (
    AlreadyExistsError,
    ConflictError,
    CorruptError,
    InvalidRequestError,
)
from tests.engine.commit.servers import HOUR, create, once
from tests.simulation.store import Fault
from tests.support.tables import read, rows

DAY = 24 * HOUR
INDEX = ".hoodie/.flight/request_index"
MARKERS = ".hoodie/.flight/requests"
QUICK_ARCHIVAL = {"hoodie.metadata.enable": "false", "hoodie.keep.min.commits": "2"}
both_versions = pytest.mark.parametrize("version", [6, 9])


def new_table(world, version=9, properties=None):
    properties = QUICK_ARCHIVAL | (properties or {})
    return create(world, type="cow", version=version, properties=properties)


def put(table, number):
    return table.upsert(rows((1, number, "a")), request_id=f"put-{number}")


def do_nothing(table, number):
    return table.delete_where("id = 9", request_id=f"nothing-{number}")


def fill(world, table, numbers, pause):
    """Commit and archive, with a pause before each commit. Returns what repeats should get."""
    results = {}
    for number in numbers:
        world.scheduler.sleep(pause)
        results[number] = replace(put(table, number), duplicate=True)
        if number % 3 == 0:
            table.archive()
    return results


def requests_during(world, action):
    """The verb and the path of each request that an action makes."""
    before = len(world.trace)
    action()
    return [tuple(line.split()[2:4]) for line in world.trace[before:] if len(line.split()) > 3]


def remove(world, folder):
    for name in world.store.under(folder):
        del world.store.files[f"{folder}/{name}"]


def is_archive(path):
    return "/history/" in path or "/archived/" in path


@both_versions
def test_an_id_lasts_a_week_on_any_server_and_no_longer(world, version):
    table, idle = new_table(world, version), world.server()
    results = fill(world, idle, [0], 0) | fill(world, table, range(1, 29), 6 * HOUR)
    for server in (table, idle, world.server()):
        assert {number: put(server, number) for number in results} == results
    with pytest.raises(InvalidRequestError, match="different request"):
        world.server().delete_where("id = 1", request_id="put-0")

    world.scheduler.sleep(2 * HOUR)
    assert not put(table, 0).duplicate
    assert put(world.server(), 0).duplicate
    assert put(world.server(), 1) == results[1]


def test_a_repeat_gets_the_whole_first_result_from_the_index(world):
    table, data = new_table(world), rows((1, 1, "a")).append_column("extra", [[1]])
    first = table.upsert(data, request_id="é\n", drop_unknown_columns=True)
    fill(world, table, range(2, 8), HOUR)
    repeat = world.server().upsert(data, request_id="é\n", drop_unknown_columns=True)
    assert (repeat, first.dropped_columns) == (replace(first, duplicate=True), ("extra",))


def test_an_id_that_changed_nothing_lasts_a_week_without_its_marker(world):
    table, idle = new_table(world), world.server()
    do_nothing(idle, 0)
    for number in range(1, 15):
        world.scheduler.sleep(12 * HOUR)
        do_nothing(table, number)
        assert len(world.store.under(MARKERS)) <= 2
    table.upsert(rows((9, 1, "stays")))
    for server in (table, idle, world.server()):
        assert all(do_nothing(server, number).duplicate for number in range(15))
    with pytest.raises(InvalidRequestError, match="changed nothing"):
        idle.delete_where("id = 1", request_id="nothing-0")

    world.scheduler.sleep(2 * HOUR)
    assert do_nothing(table, 0).num_deletes == 1


def test_an_id_that_is_forgotten_and_used_anew_is_remembered_anew(world):
    table = new_table(world)
    for days in (0, 7.1):
        world.scheduler.sleep(days * DAY)
        assert not do_nothing(table, 0).duplicate
        fill(world, table, [1 + int(days), 2 + int(days)], 0.4 * HOUR)
        assert world.store.under(MARKERS) == []
    world.scheduler.sleep(6 * DAY)
    assert do_nothing(world.server(), 0).duplicate


def test_a_marker_stays_until_every_server_knows_the_run_that_has_it(world):
    table, other = new_table(world), world.server(skew=-200)
    other.begin("lists-the-index")
    name = table.begin()
    table.commit(name, [])
    for number in range(8):  # the other server never sweeps
        fill(world, table, [number], 301)
        with pytest.raises(AlreadyExistsError):
            other.begin(name)
    assert world.store.under(MARKERS) == []


def test_a_staged_transaction_is_committed_once_in_a_week(world):
    table = new_table(world)
    parts = [table.stage(table.begin("load"), "append", rows((5, 1, "a")))]
    first = table.commit("load", parts)
    fill(world, table, range(1, 14), 12 * HOUR)
    assert world.server().commit("load", parts) == replace(first, duplicate=True)
    with pytest.raises(AlreadyExistsError):
        world.server().begin("load")


@pytest.mark.parametrize(
    ("properties", "hours", "commits"),
    [
        ({"hoodie.flight.history.days": "30"}, 30 * 24, 10),
        ({"hoodie.flight.history.days": "0"}, 1, 10),
        (
            {"hoodie.clean.policy": "KEEP_LATEST_BY_HOURS", "hoodie.clean.hours.retained": "50"},
            50,
            1,
        ),
        ({"hoodie.clean.commits.retained": "1", "hoodie.clean.hours.retained": "0"}, 1, 1),
        ({"hoodie.clean.commits.retained": "16"}, 1, 16),
        ({"hoodie.clean.policy": "KEEP_LATEST_FILE_VERSIONS"}, 7 * 24, 10),
    ],
)
def test_ids_follow_the_policy_by_time_and_by_count(world, properties, hours, commits):
    table = new_table(world, properties=properties)
    results = fill(world, table, range(19), 1)
    world.scheduler.sleep(hours * HOUR)
    assert put(world.server(), 0) == results[0]
    world.scheduler.sleep(100 * DAY)
    for server in (table, world.server()):
        assert put(server, 19 - commits) == results[19 - commits]
    assert not put(table, 18 - commits).duplicate


def test_a_longer_policy_reaches_ids_that_had_expired(world):
    table = new_table(world, properties={"hoodie.flight.history.days": "1"})
    results = fill(world, table, range(16), 8 * HOUR)
    table.alter(properties={"hoodie.flight.history.days": "7"})
    assert put(table, 0) == results[0]


def test_a_policy_that_makes_no_sense_does_not_stop_writes(world):
    table = new_table(world)
    data = world.store.files[PROPERTIES_FILE].data
    world.store.put(PROPERTIES_FILE, data + b"hoodie.clean.commits.retained=0\n")
    assert [put(table, 0).duplicate for _ in range(2)] == [False, True]


def test_cleaning_forgets_no_id(world):
    table = new_table(world)
    results = fill(world, table, range(7), HOUR)
    table.clean(retain_commits=1)
    assert put(world.server(), 0) == results[0]


@both_versions
@pytest.mark.parametrize("is_warm", [False, True])
@pytest.mark.parametrize(
    "harm", ["all lost", "one lost", "empty", "zeros", "first byte", "last byte"]
)
def test_the_index_is_built_again_from_the_archive(world, version, harm, is_warm, monkeypatch):
    monkeypatch.setattr(request_history, "_IDS_PER_RUN", 3)
    table = new_table(world, version)
    results = fill(world, table, range(10), HOUR)
    paths = [f"{INDEX}/{name}" for name in world.store.under(INDEX)]
    assert len(paths) > 1
    for path in paths[:1] if harm == "one lost" else paths:
        data = world.store.files.pop(path).data
        damaged = {
            "empty": b"",
            "zeros": bytes(len(data)),
            "first byte": bytes([data[0] ^ 1]) + data[1:],
            "last byte": data[:-1] + bytes([data[-1] ^ 1]),
        }
        if harm in damaged:
            world.store.put(path, damaged[harm])
    server = table if is_warm else world.server()
    assert {number: put(server, number) for number in results} == results


def test_a_damaged_run_that_cannot_be_built_again_refuses_writes_until_it_is_deleted(world):
    table = new_table(world)
    do_nothing(table, 0)
    fill(world, table, [1, 2], HOUR)
    (name,) = world.store.under(f"{INDEX}/no_ops")
    world.store.put(f"{INDEX}/no_ops/{name}", b"damaged")
    server = world.server()
    with pytest.raises(CorruptError, match=f"{name} is damaged.*delete it"):
        do_nothing(server, 0)
    remove(world, f"{INDEX}/no_ops")
    assert not do_nothing(server, 0).duplicate


@both_versions
def test_a_savepointed_commit_that_is_archived_late_hides_no_id(world, version):
    properties = {"hoodie.archive.beyond.savepoint": "true", "hoodie.flight.history.days": "1"}
    table = new_table(world, version, properties)
    saved = put(table, 0).requested_time
    table.savepoint(saved)
    world.scheduler.sleep(2 * DAY)
    results = fill(world, table, range(1, 16), HOUR)
    table.remove_savepoint(saved)
    remove(world, INDEX)
    server = world.server()
    assert {number: put(server, number) for number in results} == results


def test_the_id_of_a_commit_that_spark_rolled_back_is_free(world):
    table = new_table(world)
    undone = fill(world, table, range(5), HOUR)[4].requested_time
    put(table, 0)
    for path in [path for path in world.store.files if undone in path and INDEX not in path]:
        del world.store.files[path]
    other = world.server()
    fill(world, other, [5], 1)
    fill(world, table, range(6, 10), HOUR)
    assert not put(table, 4).duplicate


def test_a_stalled_server_leaves_no_ids_to_the_next_table_of_that_name(world):
    fill(world, new_table(world), range(4), 1)
    slow = world.server(
        faults=once(Fault.PAUSE, lambda verb, path: verb == "create" and INDEX in path)
    )

    def write_slowly():
        with pytest.raises(ConflictError):
            slow.begin()

    def make_again():
        world.scheduler.sleep(1)
        world.store.files.clear()
        new_table(world)

    world.scheduler.run(write_slowly, make_again)
    assert world.store.under(INDEX) == []


# What it costs


@both_versions
def test_a_write_asks_storage_for_one_marker_and_nothing_else(world, version):
    table = new_table(world, version)
    do_nothing(table, 0)
    fill(world, table, range(20), HOUR)
    asked = requests_during(world, lambda: put(table, 20))
    assert [one for one in asked if "/request" in one[1] or is_archive(one[1])] == [
        ("read", f"{MARKERS}/{Digest.of('put-20')}")
    ]


@pytest.mark.parametrize("has_ids", [False, True])
def test_a_cold_server_reads_only_the_end_of_the_archive(world, has_ids):
    table = new_table(
        world, 6, {"hoodie.clean.commits.retained": "1", "hoodie.flight.history.days": "7"}
    )
    for number in range(45):
        world.scheduler.sleep(3 * HOUR)
        table.upsert(rows((1, number, "a")), request_id=str(number) if has_ids else None)
        if number % 2:
            table.archive()
    asked = requests_during(world, lambda: put(world.server(), 50))
    assert len({path for verb, path in asked if is_archive(path)}) <= 4


def test_the_index_and_what_a_server_holds_stay_small(world):
    table = new_table(world, properties={"hoodie.flight.history.days": "1"})
    for number in range(0, 90, 3):
        fill(world, table, range(number, number + 3), HOUR)
        do_nothing(table, number)
    for folder, most in (("commits", 2 * 26), ("no_ops", 2 * 9)):
        names = world.store.under(f"{INDEX}/{folder}")
        assert len(names) <= 8
        assert sum(int(name.split("_")[2]) for name in names) <= most
    assert len(table.writers.coordinator.requests._committed._entries) <= 6


def test_a_burst_is_indexed_before_the_next_sweep(world, monkeypatch):
    monkeypatch.setattr(request_history, "_MAX_UNINDEXED", 3)
    table = new_table(world)
    results = fill(world, table, range(20), 0)
    assert len(table.writers.coordinator.requests._committed._entries) <= 8
    assert {number: put(table, number) for number in results} == results


def test_the_markers_of_the_released_version_are_indexed_or_expired(world):
    table = new_table(world)
    for number in range(600):
        world.scheduler.sleep(8 * DAY if number == 300 else 0)
        world.store.put(f"{MARKERS}/{Digest.of(f'nothing-{number}')}", b"")
    assert str(Digest.of("r")) == "2659efe5502f101c13c3d4f2b330ba7b"
    fill(world, table, [1, 2], HOUR)
    assert world.store.under(MARKERS) == []
    assert [do_nothing(table, number).duplicate for number in (299, 300, 599)] == [
        False,
        True,
        True,
    ]
    assert read(table) == [(1, 2, "a")]


@pytest.mark.parametrize("seed", range(4))
def test_servers_that_take_turns_agree_on_every_id(world, seed, monkeypatch):
    monkeypatch.setattr(request_history, "_IDS_PER_RUN", 2)
    monkeypatch.setattr(request_index, "_MAX_MERGED_IDS", 12)
    rng, made = random.Random(seed), {}
    servers = [new_table(world, rng.choice([6, 9])), world.server(skew=-90), world.server(skew=90)]
    for number in range(80):
        world.scheduler.sleep(rng.choice([0, 400, 1500, 3 * HOUR, 12 * HOUR]))
        server, send = rng.choice(servers), rng.choice([put, put, do_nothing])
        made[send, number] = world.scheduler.elapsed, replace(send(server, number), duplicate=True)
        if rng.random() < 0.4:
            rng.choice(servers).archive()
        if rng.random() < 0.1 and (names := world.store.under(f"{INDEX}/commits")):
            del world.store.files[f"{INDEX}/commits/{rng.choice(names)}"]
        if rng.random() < 0.1:
            servers[rng.randrange(3)] = world.server()
        recent = [
            one for one, (time, _) in made.items() if world.scheduler.elapsed - time < 7 * DAY
        ]
        for repeat, old in (recent[0], rng.choice(recent)):
            assert repeat(rng.choice(servers), old) == made[repeat, old][1]
