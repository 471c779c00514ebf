import random
from datetime import timedelta
from itertools import count, pairwise

import pytest

from hudi_flight_engine.format.file_names import LogName
from hudi_flight_engine.metadata import MetadataTable
from hudi_flight_engine.metadata.compaction import delete_old_slices
from hudi_flight_engine.metadata.view import path_in_files
from hudi_flight_engine.timeline.instants import (
    COMMIT,
    LOG_COMPACTION,
    Instant,
    InstantState,
    write_instant,
)
from tests.engine.metadata.scene import COMPACT_AFTER, Crash, Scene


def compactions(scene):
    return [one.requested for one in scene.view().timeline.of_action(COMMIT)]


def test_a_new_reader_opens_a_bounded_number_of_files(scene):
    for _ in range(28):
        scene.commit()
    scene.storage.reads.clear()
    assert MetadataTable(scene.storage).list_files(*scene.state()) == scene.model
    assert sum("/files/" in path for path in scene.storage.reads) == 1 + 9
    assert len(compactions(scene)) == 2


def test_its_time_is_never_that_of_a_data_instant_even_if_the_clock_stands_still(scene):
    scene.set({COMPACT_AFTER: "1"})
    scene.tick = timedelta(0)
    times = {scene.commit() for _ in range(6)}
    assert compactions(scene)
    assert times.isdisjoint(compactions(scene))
    assert scene.listed() == scene.model


def test_version_6_waits_for_earlier_data_instants(tmp_path):
    scene = Scene(tmp_path, 6)
    scene.set({COMPACT_AFTER: "1"})
    pending = scene.begin()
    last = scene.commit()
    assert compactions(scene) == []
    scene.roll_back(pending)
    scene.maintain()
    assert compactions(scene) == [f"{last}001"]


def test_an_instant_that_began_before_a_compaction_may_complete_after_it(tmp_path):
    scene = Scene(tmp_path, 9)
    scene.set({COMPACT_AFTER: "1"})
    slow = scene.begin()
    scene.commit()
    assert slow.requested < compactions(scene)[0]
    scene.record(slow, {"p": {"slow": 1}})
    scene.complete(slow, {"p": {"slow": 1}})
    assert scene.listed() == scene.model


def test_deleting_old_slices_spares_a_slow_write_that_completes_meanwhile(tmp_path):
    scene = Scene(tmp_path, 9)
    scene.set({COMPACT_AFTER: "1"})
    slow = scene.begin()
    for _ in range(3):
        scene.commit()
    view = scene.view()
    scene.record(slow, {"p": {"slow": 1}})
    scene.complete(slow, {"p": {"slow": 1}})
    delete_old_slices(view, [])
    assert len(list(scene.files_folder.glob("*.hfile"))) == 2
    assert scene.listed() == scene.model


@pytest.mark.parametrize("completes", [True, False])
def test_it_stops_short_of_an_instant_that_may_yet_be_rolled_back(tmp_path, completes):
    scene = Scene(tmp_path, 9)
    scene.commit()
    unsure = scene.begin()
    scene.record(unsure, {"p": {"unsure": 1}})
    scene.set({COMPACT_AFTER: "1"})
    scene.commit()
    (time,) = compactions(scene)
    assert time < unsure.requested

    if completes:
        scene.complete(unsure, {"p": {"unsure": 1}})
    else:
        scene.roll_back(unsure)
    assert scene.listed() == scene.model


def test_version_6_finishes_a_compaction_that_logs_are_named_after(tmp_path):
    scene = Scene(tmp_path, 6)
    first = scene.commit()
    scene.commit()
    view = scene.view()
    write_instant(
        scene.folder, view.config, Instant(f"{first}001", "compaction", InstantState.REQUESTED)
    )
    moved = LogName(view.file_id, f"{first}001")
    scene.folder.create(path_in_files(moved), scene.last_log().read_bytes())
    view.folder.delete([path_in_files(view.latest.logs[-1])])
    assert scene.listed() == scene.model

    scene.maintain()

    assert compactions(scene) == [f"{first}001"]
    assert scene.view().latest.logs == [moved]
    assert scene.listed() == scene.model


def test_a_pending_log_compaction_is_removed(scene):
    time = scene.commit() + "005"
    write_instant(
        scene.folder, scene.view().config, Instant(time, LOG_COMPACTION, InstantState.REQUESTED)
    )
    scene.commit()
    assert not scene.view().timeline.pending
    assert scene.listed() == scene.model


def test_a_crash_at_any_write_loses_nothing(tmp_path, version):
    for writes in count():
        scene = Scene(tmp_path / str(writes), version)
        scene.set({COMPACT_AFTER: "3"})
        scene.commit()
        scene.storage.writes_left = writes
        try:
            scene.commit()
        except Crash:
            assert scene.listed() == scene.model
        else:
            break
        for pending in scene.state()[1].pending.values():
            scene.roll_back(pending)
        scene.commit()
        scene.commit()
        assert scene.listed() == scene.model
        assert compactions(scene)
        assert not scene.view().timeline.pending
    assert writes >= 10


@pytest.mark.parametrize("seed", range(2))
def test_interleaved_writers_agree_with_a_model(scene, seed):
    rng = random.Random(seed)
    scene.set({COMPACT_AFTER: "2"})
    recorded = {}
    for step in range(60):
        pending = rng.choice(list(recorded)) if len(recorded) > rng.randrange(2) else None
        if pending is None:
            recorded[scene.begin()] = None
        elif rng.random() < 0.15:
            scene.roll_back(pending)
            del recorded[pending]
        elif recorded[pending] is None or rng.random() < 0.15:
            recorded[pending] = {rng.choice("pq"): {f"file-{step}": step + 1}}
            scene.record(pending, recorded[pending])
        else:
            scene.complete(pending, recorded.pop(pending))
            scene.maintain()
        assert scene.listed() == scene.model


@pytest.mark.parametrize("commits", [1, 2, 3])
def test_it_carries_on_after_an_upgrade_from_version_6(tmp_path, commits):
    scene = Scene(tmp_path, 6)
    scene.set({COMPACT_AFTER: "3"})
    for _ in range(commits):
        scene.commit()
    scene.upgrade()
    for _ in range(4):
        assert scene.listed() == scene.model
        scene.commit()
    assert len(compactions(scene)[-1]) == 17
    assert scene.listed() == scene.model


def test_one_may_complete_after_the_time_that_the_next_one_takes(tmp_path):
    scene = Scene(tmp_path, 9)
    scene.set({COMPACT_AFTER: "1"})
    scene.tick = timedelta(0)
    pending, ahead = scene.begin(), scene.now() + timedelta(milliseconds=6)
    scene.record(pending, {}, now=lambda: ahead)
    scene.complete(pending)
    for _ in range(8):
        scene.commit()
        assert scene.listed() == scene.model
    done = scene.view().timeline.of_action(COMMIT)
    assert any(first.completed >= second.requested for first, second in pairwise(done))
