"""Background services leave a table that another engine made alone, until it is adopted."""

import os
import shutil
from pathlib import Path

import pytest

from hudi_flight_engine import Runtime, Table
from hudi_flight_engine.commit.inflight import InflightCommit
from hudi_flight_engine.config.table_config import ADOPTED
from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_engine.services import scheduling
from tests.fixtures.rows import trips
from tests.support.foreign import unpack
from tests.support.tables import (
    SHORT_TIMELINE,
    all_versions,
    create,
    data_files,
    read,
    rewrite,
    rows,
)

RELEASED = Path(__file__).parents[2] / "fixtures" / "released" / "0.1.0.zip"
EAGER = SHORT_TIMELINE | {
    "hoodie.keep.max.commits": "3",
    "hoodie.clean.commits.retained": "1",
    "hoodie.clean.hours.retained": "0",
}
"""Properties with which a few commits make every service due."""


@pytest.fixture
def runtime():
    with Runtime(maintenance=True) as one:
        yield one


def update(table, count):
    """Each write is followed by whatever it sets off."""
    results = []
    for ts in range(100, 100 + count):
        results.append(table.upsert(trips([0], ts)))
        table.await_compaction()
    return results


def files(path):
    found = {str(one.relative_to(path)) for one in path.rglob("*") if one.is_file()}
    return {name for name in found if not name.startswith(".hoodie/.locks/")}


def actions(table):
    return {one.action for one in table.timeline(archived=True)}


@pytest.mark.parametrize("name", ["cdc_v9", "record_index_v9", "archived_v6"])
def test_sparks_table_loses_no_file_and_gains_only_our_writes(tmp_path, runtime, name):
    path = unpack(name, tmp_path).path
    table = Table.open(path, runtime=runtime)
    table.alter(properties=EAGER)
    before, instants = files(path), table.timeline()
    written = update(table, 7)
    assert before <= files(path)
    assert [one.requested_time for one in table.timeline()] == [
        one.requested_time for one in (*instants, *written)
    ]
    assert not table.describe().adopted

    stored = read(table)
    table.adopt()
    table.await_compaction()
    found = table.describe()
    assert (found.adopted, found.last_error) == (True, None)
    assert found.earliest_retained >= written[-1].requested_time
    assert not before <= files(path)
    assert read(table) == stored


@pytest.mark.parametrize("has_heartbeat", [False, True])
def test_another_engines_failed_write_is_left_to_it(tmp_path, runtime, has_heartbeat):
    path = unpack("cdc_v9", tmp_path).path
    time = int(update(Table.open(path), 1)[0].completion_time) + 2
    names = [f"timeline/{time}.deltacommit.requested", f".temp/{time - 1}/MARKERS.type"]
    left = [path / ".hoodie" / name for name in names + [f".heartbeat/{time}"] * has_heartbeat]
    for file in left:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
        os.utime(file, (0, 0))
    update(Table.open(path, runtime=runtime), 1)
    assert all(file.exists() for file in left)
    table = Table.open(path, runtime=runtime)
    table.adopt()
    table.await_compaction()
    assert not any(file.exists() for file in left)


def test_our_own_failed_write_is_rolled_back_all_the_same(tmp_path, monkeypatch):
    path = unpack("cdc_v9", tmp_path).path
    before, stored = files(path), read(Table.open(path))
    with monkeypatch.context() as patch:  # as if the server died with its files written
        patch.setattr(InflightCommit, "commit", lambda *_, **__: None)
        patch.setattr(InflightCommit, "close", lambda _: None)
        Table.open(path).upsert(trips([0], 100))
    left = files(path) - before
    assert any(name.endswith(".inflight") for name in left)
    for name in left:
        os.utime(path / name, (0, 0))
    table = Table.open(path)
    table.delete_where("id < 0")
    assert files(path) == before
    assert read(table) == stored


def test_describe_says_when_to_compact_and_compact_works(tmp_path, runtime):
    table = create(tmp_path, runtime=runtime, properties={ADOPTED: "false"})
    rewrite(table, 2)
    assert table.describe().warnings == ()
    rewrite(table, 5, start=2)
    (warning,) = table.describe().warnings
    assert "needs compacting" in warning
    assert "hudi-flight adopt" in warning
    assert table.compact().num_log_files == 6
    assert table.describe().warnings == ()


def test_every_kind_of_write_says_so_too_and_the_log_has_it_once(tmp_path, runtime, caplog):
    table = create(tmp_path, runtime=runtime, properties={ADOPTED: "false"})
    assert table.upsert(rows((1, 0, "v"), (2, 0, "v"), (3, 0, "v"))).warnings == ()
    times = rewrite(table, 6)
    (warning,) = table.describe().warnings
    results = [
        table.upsert(rows((1, 10, "v"))),
        table.update({"v": "'w'"}, "id = 1"),
        table.delete_where("id = 2"),
    ]
    assert {result.warnings for result in results} == {(warning,)}
    assert caplog.messages == [f"t: {warning}"]
    table.adopt()
    assert table.restore(times[-1]).warnings == ()


@all_versions
def test_a_released_versions_table_is_maintained_under_any_name(tmp_path, runtime, version):
    shutil.unpack_archive(RELEASED, tmp_path / "released")
    table = Table.open((tmp_path / f"released/v{version}").rename(tmp_path / "t"), runtime=runtime)
    assert (table.describe().adopted, read(table)) == (True, [(1, 0, "kept")])
    rewrite(table, 1, start=1)
    table.await_compaction()
    assert (len(data_files(tmp_path)), read(table)) == (1, [(1, 1, "v")])


def test_a_table_made_here_is_maintained_until_that_is_undone(tmp_path, runtime):
    table = create(tmp_path, type="cow", properties=EAGER, runtime=runtime)
    assert table.describe().adopted
    Table.open(tmp_path / "t").adopt(undo=True)
    rewrite(table, 6)
    table.await_compaction()
    assert (len(data_files(tmp_path)), actions(table)) == (6, {"commit"})
    table.adopt()
    table.await_compaction()
    assert len(data_files(tmp_path)) == 1


def test_a_round_that_has_begun_cleans_nothing_once_the_table_is_taken_back(
    tmp_path, runtime, monkeypatch
):
    owner = create(tmp_path, type="cow", properties=EAGER)
    rewrite(owner, 4)
    earliest_to_retain = scheduling.earliest_to_retain

    def taken_back(*arguments):
        owner.adopt(undo=True)
        return earliest_to_retain(*arguments)

    monkeypatch.setattr(scheduling, "earliest_to_retain", taken_back)
    table = Table.open(tmp_path / "t", runtime=runtime)
    rewrite(table, 1, start=4)
    table.await_compaction()
    assert not table.describe().adopted
    assert (len(data_files(tmp_path)), len(table.timeline())) == (5, 6)


def test_the_property_is_true_or_false(tmp_path):
    with pytest.raises(InvalidRequestError, match='"true" or "false"'):
        create(tmp_path).alter(properties={ADOPTED: "yes"})
