"""Compacting the metadata table loses no file, whatever is pending or crashes."""

import random
from datetime import timedelta
from itertools import count, pairwise

import pytest

from hudi_flight_engine.format.file_names import LogName
from hudi_flight_engine.metadata.compaction import delete_old_slices
from hudi_flight_engine.metadata.metadata_table import MetadataTable
from hudi_flight_engine.metadata.view import path_in_files
from hudi_flight_engine.timeline.instants import (
    COMMIT,
    LOG_COMPACTION,
    Instant,
    InstantState,
    write_instant,
)
from tests.engine.metadata.fake_data_table import COMPACT_AFTER, Crash, FakeDataTable


def compactions(fake):
    return [one.requested for one in fake.view().timeline.of_action(COMMIT)]


def test_a_new_reader_opens_a_bounded_number_of_files(fake):
    for _ in range(28):
        fake.commit()
    fake.storage.reads.clear()
    assert MetadataTable(fake.storage).list_files(*fake.state()) == fake.model
    assert sum("/files/" in path for path in fake.storage.reads) == 1 + 9
    assert len(compactions(fake)) == 2


def test_its_time_is_never_that_of_a_data_instant_even_if_the_clock_stands_still(fake):
    fake.set({COMPACT_AFTER: "1"})
    fake.tick = timedelta(0)
    times = {fake.commit() for _ in range(6)}
    assert compactions(fake)
    assert times.isdisjoint(compactions(fake))
    assert fake.listed() == fake.model


def test_version_6_waits_for_earlier_data_instants(tmp_path):
    fake = FakeDataTable(tmp_path, 6)
    fake.set({COMPACT_AFTER: "1"})
    pending = fake.begin()
    last = fake.commit()
    assert compactions(fake) == []
    fake.roll_back(pending)
    fake.maintain()
    assert compactions(fake) == [f"{last}001"]


def test_an_instant_that_began_before_a_compaction_may_complete_after_it(tmp_path):
    fake = FakeDataTable(tmp_path, 9)
    fake.set({COMPACT_AFTER: "1"})
    slow = fake.begin()
    fake.commit()
    assert slow.requested < compactions(fake)[0]
    fake.record(slow, {"p": {"slow": 1}})
    fake.complete(slow, {"p": {"slow": 1}})
    assert fake.listed() == fake.model


def test_deleting_old_slices_spares_a_slow_write_that_completes_meanwhile(tmp_path):
    fake = FakeDataTable(tmp_path, 9)
    fake.set({COMPACT_AFTER: "1"})
    slow = fake.begin()
    for _ in range(3):
        fake.commit()
    view = fake.view()
    fake.record(slow, {"p": {"slow": 1}})
    fake.complete(slow, {"p": {"slow": 1}})
    delete_old_slices(view, [])
    assert len(list(fake.files_folder.glob("*.hfile"))) == 2
    assert fake.listed() == fake.model


@pytest.mark.parametrize("completes", [True, False])
def test_it_stops_short_of_an_instant_that_may_yet_be_rolled_back(tmp_path, completes):
    fake = FakeDataTable(tmp_path, 9)
    fake.commit()
    unsure = fake.begin()
    fake.record(unsure, {"p": {"unsure": 1}})
    fake.set({COMPACT_AFTER: "1"})
    fake.commit()
    (time,) = compactions(fake)
    assert time < unsure.requested

    if completes:
        fake.complete(unsure, {"p": {"unsure": 1}})
    else:
        fake.roll_back(unsure)
    assert fake.listed() == fake.model


def test_version_6_finishes_a_compaction_that_logs_are_named_after(tmp_path):
    fake = FakeDataTable(tmp_path, 6)
    first = fake.commit()
    fake.commit()
    view = fake.view()
    write_instant(
        fake.folder, view.config, Instant(f"{first}001", "compaction", InstantState.REQUESTED)
    )
    moved = LogName(view.file_id, f"{first}001")
    fake.folder.create(path_in_files(moved), fake.last_log().read_bytes())
    view.folder.delete([path_in_files(view.latest.logs[-1])])
    assert fake.listed() == fake.model

    fake.maintain()

    assert compactions(fake) == [f"{first}001"]
    assert fake.view().latest.logs == [moved]
    assert fake.listed() == fake.model


def test_a_pending_log_compaction_is_removed(fake):
    time = fake.commit() + "005"
    write_instant(
        fake.folder, fake.view().config, Instant(time, LOG_COMPACTION, InstantState.REQUESTED)
    )
    fake.commit()
    assert not fake.view().timeline.pending
    assert fake.listed() == fake.model


def test_a_crash_at_any_write_loses_nothing(tmp_path, version):
    for writes in count():
        fake = FakeDataTable(tmp_path / str(writes), version)
        fake.set({COMPACT_AFTER: "3"})
        fake.commit()
        fake.storage.writes_left = writes
        try:
            fake.commit()
        except Crash:
            assert fake.listed() == fake.model
        else:
            break
        for pending in fake.state()[1].pending.values():
            fake.roll_back(pending)
        fake.commit()
        fake.commit()
        assert fake.listed() == fake.model
        assert compactions(fake)
        assert not fake.view().timeline.pending
    assert writes >= 10


@pytest.mark.parametrize("seed", range(2))
def test_interleaved_writers_agree_with_a_model(fake, seed):
    rng = random.Random(seed)
    fake.set({COMPACT_AFTER: "2"})
    recorded = {}
    for step in range(60):
        pending = rng.choice(list(recorded)) if len(recorded) > rng.randrange(2) else None
        if pending is None:
            recorded[fake.begin()] = None
        elif rng.random() < 0.15:
            fake.roll_back(pending)
            del recorded[pending]
        elif recorded[pending] is None or rng.random() < 0.15:
            recorded[pending] = {rng.choice("pq"): {f"file-{step}": step + 1}}
            fake.record(pending, recorded[pending])
        else:
            fake.complete(pending, recorded.pop(pending))
            fake.maintain()
        assert fake.listed() == fake.model


@pytest.mark.parametrize("commits", [1, 2, 3])
def test_it_carries_on_after_an_upgrade_from_version_6(tmp_path, commits):
    fake = FakeDataTable(tmp_path, 6)
    fake.set({COMPACT_AFTER: "3"})
    for _ in range(commits):
        fake.commit()
    fake.upgrade()
    for _ in range(4):
        assert fake.listed() == fake.model
        fake.commit()
    assert len(compactions(fake)[-1]) == 17
    assert fake.listed() == fake.model


def test_one_may_complete_after_the_time_that_the_next_one_takes(tmp_path):
    fake = FakeDataTable(tmp_path, 9)
    fake.set({COMPACT_AFTER: "1"})
    fake.tick = timedelta(0)
    pending, ahead = fake.begin(), fake.now() + timedelta(milliseconds=6)
    fake.record(pending, {}, now=lambda: ahead)
    fake.complete(pending)
    for _ in range(8):
        fake.commit()
        assert fake.listed() == fake.model
    done = fake.view().timeline.of_action(COMMIT)
    assert any(first.completed >= second.requested for first, second in pairwise(done))
