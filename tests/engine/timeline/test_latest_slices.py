"""The latest file slices are carried from one state of a table to the next."""

from random import Random

from hudi_flight_engine.timeline import snapshot
from hudi_flight_engine.timeline.snapshot import Snapshot
from tests.support.histories import RandomWriter, TableShape
from tests.support.tables import all_versions, create, rewrite


def test_a_commit_of_logs_builds_no_slice_again(tmp_path, monkeypatch):
    table = create(tmp_path)
    rewrite(table, 2)
    monkeypatch.setattr(snapshot, "build_slice", None)
    rewrite(table, 3, start=2)
    assert len(table.file_slices()[0].log_files) == 4


@all_versions
def test_carried_slices_are_those_that_the_files_give(tmp_path, version):
    random = Random(f"latest slices {version}")
    writer = RandomWriter(random, TableShape.random(random, "mor", version), tmp_path / "t")
    for step in range(12):
        writer.table.compact() if step == 7 else writer.choose()()
        state = writer.table._context.current()
        carried = Snapshot(state).all_slices()
        state.latest_slices.clear()
        assert carried == Snapshot(state).all_slices()
