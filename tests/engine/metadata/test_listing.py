import random
import struct

import pytest

from hudi_flight_engine.errors import CorruptError, UnsupportedError
from hudi_flight_engine.format.hfile.writer import write_hfile
from hudi_flight_engine.format.log_blocks import BlockType, Header
from hudi_flight_engine.metadata import MetadataTable
from hudi_flight_engine.metadata.files_partition import (
    encode_files_log,
    encode_listings,
    encode_rollback_block,
    listing_changes,
)
from tests.engine.metadata.scene import Scene


def cold_listing(scene):
    return MetadataTable(scene.storage).list_files(*scene.state())


def block_of(scene, added, removed):
    schema = scene.view().schema
    content = write_hfile(encode_listings(listing_changes(added, removed), schema), {})
    return content, {Header.SCHEMA: schema}


def test_commits_add_and_remove_files(scene):
    assert scene.listed() == {}
    scene.commit({"a/é": {"one": 1, "two": 2}, "b": {"three": 3}})
    scene.commit({})
    scene.commit({"b": {"four": 4}}, {"a/é": ["one"]})
    assert scene.listed() == {"a/é": {"two": 2}, "b": {"three": 3, "four": 4}}


def test_a_table_without_partitions_lists_under_the_empty_path(scene):
    scene.commit({"": {"one": 1}})
    assert scene.listed() == {"": {"one": 1}}


def test_a_file_keeps_its_greatest_size(scene):
    for size in (5, 9, 7):
        scene.commit({"p": {"log": size}})
    assert scene.listed() == {"p": {"log": 9}}


def test_a_partition_cannot_take_the_name_of_the_partition_list(scene):
    with pytest.raises(UnsupportedError, match="__all_partitions__"):
        scene.commit({"__all_partitions__": {"one": 1}})


def test_files_count_once_the_data_instant_completes(scene):
    pending = scene.begin()
    scene.record(pending, {"p": {"one": 1}})
    assert scene.listed() == {}
    scene.complete(pending)
    assert scene.listed() == {"p": {"one": 1}}


def test_a_second_attempt_replaces_the_first(scene):
    pending = scene.begin()
    scene.record(pending, {"p": {"first": 1}})
    assert scene.listed() == {}
    scene.record(pending, {"p": {"again": 1}})
    scene.complete(pending)
    assert scene.listed() == {"p": {"again": 1}}


def test_undo_leaves_no_trace_and_may_be_repeated(scene):
    scene.commit()
    before = sorted(scene.storage.root.rglob("*"))
    pending = scene.begin()
    scene.record(pending, {"p": {"one": 1}})
    scene.roll_back(pending)
    scene.roll_back(pending)
    assert sorted(scene.storage.root.rglob("*")) == before


def test_undo_cancels_a_block_that_spark_appended_to_an_earlier_log(tmp_path):
    scene = Scene(tmp_path, 6)
    scene.commit({"p": {"kept": 1}})
    pending, log = scene.begin(), scene.last_log()
    lost = encode_files_log(
        pending.requested, listing_changes({"p": {"lost": 1}}, {}), scene.view().schema
    )
    log.write_bytes(log.read_bytes() + lost)

    scene.record(pending, {"p": {"again": 1}})
    scene.complete(pending)

    assert scene.listed() == {"p": {"kept": 1, "again": 1}}


def test_a_rollback_block_cancels_only_the_blocks_before_it(tmp_path):
    scene = Scene(tmp_path, 6)
    time = scene.commit({"p": {"first": 1}})
    scene.add_log(time, encode_rollback_block(time))
    scene.add_log(
        time, encode_files_log(time, listing_changes({"p": {"again": 1}}, {}), scene.view().schema)
    )
    assert scene.listed() == {"p": {"again": 1}}


def test_a_delete_block_removes_a_partitions_record(scene):
    scene.commit({"p": {"one": 1}, "q": {"two": 2}})
    deletes = b"\x02\x02\x02p\x02\x0afiles\x04\x00\x00"
    scene.foreign_commit(BlockType.DELETE, struct.pack(">ii", 3, len(deletes)) + deletes)
    scene.commit({"p": {"three": 3}})
    assert scene.listed() == {"p": {"three": 3}, "q": {"two": 2}}


def test_a_log_compaction_does_not_bring_back_a_file_removed_meanwhile(scene):
    first = scene.commit({"p": {"one": 1, "two": 2}})
    scene.commit({}, {"p": ["one"]})
    content, header = block_of(scene, {"p": {"one": 1, "two": 2}}, {})
    scene.foreign_commit(BlockType.HFILE, content, header | {Header.COMPACTED_INSTANTS: first})
    assert scene.listed() == {"p": {"two": 2}}


def test_a_block_may_keep_its_schema_in_the_header_alone(scene):
    scene.foreign_commit(BlockType.HFILE, *block_of(scene, {"p": {"one": 1}}, {}))
    assert scene.listed() == {"p": {"one": 1}}


def test_a_commit_that_bypassed_it_makes_us_list_folders(scene):
    scene.commit()
    scene.complete(scene.begin())
    assert scene.listed() is None


def test_a_warm_reader_opens_only_new_files(scene):
    scene.commit()
    scene.listed()
    scene.commit()
    scene.storage.reads.clear()
    scene.metadata.list_files(*scene.state())
    opened = [path.rpartition("/")[2] for path in scene.storage.reads if "/files/" in path]
    assert opened == [scene.last_log().name]


def test_a_caller_may_change_the_listing(scene):
    scene.commit({"p": {"one": 1}})
    scene.listed()["p"].clear()
    assert scene.listed() == {"p": {"one": 1}}


@pytest.mark.parametrize("kept_bytes", [0, 10, 200])
def test_the_torn_log_of_a_failed_write_is_ignored(scene, kept_bytes):
    scene.commit()
    time = scene.begin().requested
    scene.add_log(time, encode_files_log(time, {}, scene.view().schema)[:kept_bytes])
    scene.commit()
    assert scene.listed() == scene.model


@pytest.mark.parametrize("pattern", ["*.hfile", ".*.log.*"])
def test_a_missing_file_is_reported(scene, pattern):
    scene.commit()
    next(scene.files_folder.glob(pattern)).unlink()
    with pytest.raises(CorruptError, match=r"\.hoodie/metadata/files lacks what the commit"):
        cold_listing(scene)


def test_a_damaged_log_is_reported_or_changes_nothing(scene):
    scene.commit()
    rng, log = random.Random(scene.version), scene.last_log()
    intact = log.read_bytes()
    hfile_at = intact.index(b"DATABLK*")
    places = [*range(0, 56, 2), *rng.sample(range(hfile_at - 8, hfile_at + 400), 20)]
    variants = [intact[:at] + bytes([intact[at] ^ 1]) + intact[at + 1 :] for at in places]
    reported = 0
    for damaged in [b"", intact[:-1], *variants]:
        log.write_bytes(damaged)
        try:
            assert cold_listing(scene) == scene.model
        except CorruptError:
            reported += 1
    assert reported > 30


def test_a_write_that_was_pending_when_it_was_built_does_not_make_it_look_behind(tmp_path, version):
    scene = Scene(tmp_path, version, initialize=False)
    slow = scene.begin()
    scene.commit()
    scene.metadata.initialize(*scene.state(), scene.model, scene.now)
    scene.record(slow, {"p": {"slow": 1}})
    scene.complete(slow, {"p": {"slow": 1}})
    assert scene.listed() == scene.model
