"""A writer's sequence is never forgotten."""

from functools import partial

import pytest

from hudi_flight_engine import Table
from hudi_flight_engine.commit import inflight
from hudi_flight_engine.errors import ConflictError
from hudi_flight_engine.timeline.archive import Archive
from tests.engine.commit import servers
from tests.engine.write.test_group_commit import commits_of, together
from tests.simulation.world import World
from tests.support.foreign import unpack
from tests.support.tables import SHORT_TIMELINE, create, read, rewrite, rows

ROW = rows((9, 1, "once"))


def assert_remembered(folder):
    table = Table.open(folder / "t")
    assert table.describe().writers == {"w": 5}
    assert table.append(ROW, writer_id="w", sequence=5).duplicate


@pytest.mark.parametrize("version", [6, 9])
def test_it_outlasts_every_other_change(tmp_path, version):
    table = create(tmp_path, table_version=version, properties=SHORT_TIMELINE)
    (before,) = rewrite(table, 1)
    table.append(ROW, writer_id="w", sequence=5)
    for change in (
        partial(table.restore, before),
        partial(table.overwrite_table, rows((1, 1, "a"), (2, 1, "b"))),
        partial(rewrite, table, 2, start=2),
        table.compact,
        partial(table.erase, "id = 2"),
        table.archive,
    ):
        change()
        assert_remembered(tmp_path)


@pytest.mark.parametrize("version", [6, 9])
def test_it_is_found_in_the_archive_behind_commits_that_lack_it(tmp_path, monkeypatch, version):
    table = create(tmp_path, table_version=version, properties=SHORT_TIMELINE)
    table.append(ROW, writer_id="w", sequence=4)
    ours = table.append(ROW, writer_id="w", sequence=5).requested_time
    with monkeypatch.context() as like_spark:
        like_spark.setattr(inflight, "sequence_metadata", lambda _: {})
        for start in (0, 3):
            rewrite(table, 3, start)
            table.archive()
            assert table.describe().writers == {"w": 5}
    assert ours not in [entry.requested_time for entry in table.timeline()]
    assert_remembered(tmp_path)


@pytest.mark.parametrize("name", ["archived_v6", "archived_v9"])
def test_a_table_of_spark_gets_its_first_without_a_search(tmp_path, monkeypatch, name):
    foreign = unpack(name, tmp_path)
    table = Table.open(foreign.path)
    nothing = table.describe().schema.empty_table()
    with monkeypatch.context() as patch:
        patch.setattr(Archive, "record", pytest.fail)
        assert table.upsert(nothing, writer_id="w", sequence=0).requested_time
    again = Table.open(foreign.path)
    assert again.describe().writers == {"w": 0}
    assert again.scan().to_arrow().num_rows == foreign.snapshot.num_rows


def test_a_write_that_changes_no_row_records_it(tmp_path):
    table = create(tmp_path)
    assert table.delete(ROW, writer_id="w", sequence=5).requested_time
    assert_remembered(tmp_path)


def test_calls_with_sequences_share_a_commit(tmp_path):
    table = create(tmp_path)
    results = together(
        table,
        partial(table.append, rows((1, 1, "a")), writer_id="a", sequence=1),
        partial(table.append, rows((2, 1, "b")), advance={"b": (None, 7)}),
        partial(table.append, rows((3, 1, "c")), writer_id="a", sequence=2),
        partial(table.append, rows((4, 1, "repeat")), writer_id="a", sequence=2),
        partial(table.append, rows((5, 1, "stale")), advance={"b": (None, 9)}),
    )
    assert commits_of(results[:3]) == [0, 0, 0]
    assert results[3].duplicate
    assert isinstance(results[4], ConflictError)
    assert table.describe().writers == {"a": 2, "b": 7}
    assert [row[0] for row in read(table)] == [1, 2, 3]


@pytest.mark.parametrize("version", [6, 9])
@pytest.mark.parametrize("rival", ["w", "other", None])
def test_a_write_that_another_server_overtakes(version, rival):
    with World().running(small_writes_hold_lock=False) as world:
        fast = servers.create(world, version=version)
        options = {"writer_id": rival, "sequence": 5} if rival else {}
        waiting = [
            partial(fast.overwrite, ROW.slice(0, 0), **options)
            if rival
            else partial(fast.append, ROW)
        ]

        def meanwhile(verb, _path):
            if verb == "output" and waiting:
                waiting.pop()()

        result = world.server("slow", meanwhile).append(ROW, writer_id="w", sequence=5)
        assert result.duplicate == (rival == "w")
        assert world.server().describe().writers == dict.fromkeys(["w", rival or "w"], 5)
