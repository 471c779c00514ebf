"""The `files` partition: what it lists as commits complete, fail and are damaged."""

import random
import struct

import pytest

from hudi_flight_engine.errors import CorruptError, UnsupportedError
from hudi_flight_engine.format.hfile import write_hfile
from hudi_flight_engine.format.log_blocks import BlockType, Header
from hudi_flight_engine.metadata.files_partition import (
    encode_files_log,
    encode_listings,
    encode_rollback_block,
    listing_changes,
)
from hudi_flight_engine.metadata.metadata_table import MetadataTable
from tests.engine.metadata.fake_data_table import FakeDataTable


def cold_listing(fake):
    return MetadataTable(fake.storage).list_files(*fake.state())


def block_of(fake, added, removed):
    schema = fake.view().schema
    content = write_hfile(encode_listings(listing_changes(added, removed), schema), {})
    return content, {Header.SCHEMA: schema}


def test_commits_add_and_remove_files(fake):
    assert fake.listed() == {}
    fake.commit({"a/é": {"one": 1, "two": 2}, "b": {"three": 3}})
    fake.commit({})
    fake.commit({"b": {"four": 4}}, {"a/é": ["one"]})
    assert fake.listed() == {"a/é": {"two": 2}, "b": {"three": 3, "four": 4}}


def test_a_table_without_partitions_lists_under_the_empty_path(fake):
    fake.commit({"": {"one": 1}})
    assert fake.listed() == {"": {"one": 1}}


def test_a_file_keeps_its_greatest_size(fake):
    for size in (5, 9, 7):
        fake.commit({"p": {"log": size}})
    assert fake.listed() == {"p": {"log": 9}}


def test_a_partition_cannot_take_the_name_of_the_partition_list(fake):
    with pytest.raises(UnsupportedError, match="__all_partitions__"):
        fake.commit({"__all_partitions__": {"one": 1}})


def test_files_count_once_the_data_instant_completes(fake):
    pending = fake.begin()
    fake.record(pending, {"p": {"one": 1}})
    assert fake.listed() == {}
    fake.complete(pending)
    assert fake.listed() == {"p": {"one": 1}}


def test_a_second_attempt_replaces_the_first(fake):
    pending = fake.begin()
    fake.record(pending, {"p": {"first": 1}})
    assert fake.listed() == {}
    fake.record(pending, {"p": {"again": 1}})
    fake.complete(pending)
    assert fake.listed() == {"p": {"again": 1}}


def test_a_rollback_leaves_no_trace_and_may_be_repeated(fake):
    fake.commit()
    before = sorted(fake.storage.root.rglob("*"))
    pending = fake.begin()
    fake.record(pending, {"p": {"one": 1}})
    fake.roll_back(pending)
    fake.roll_back(pending)
    assert sorted(fake.storage.root.rglob("*")) == before


def test_a_rollback_cancels_a_block_that_spark_appended_to_an_earlier_log(tmp_path):
    fake = FakeDataTable(tmp_path, 6)
    fake.commit({"p": {"kept": 1}})
    pending, log = fake.begin(), fake.last_log()
    lost = encode_files_log(
        pending.requested, listing_changes({"p": {"lost": 1}}, {}), fake.view().schema
    )
    log.write_bytes(log.read_bytes() + lost)

    fake.record(pending, {"p": {"again": 1}})
    fake.complete(pending)

    assert fake.listed() == {"p": {"kept": 1, "again": 1}}


def test_a_rollback_block_cancels_only_the_blocks_before_it(tmp_path):
    fake = FakeDataTable(tmp_path, 6)
    time = fake.commit({"p": {"first": 1}})
    fake.add_log(time, encode_rollback_block(time))
    fake.add_log(
        time, encode_files_log(time, listing_changes({"p": {"again": 1}}, {}), fake.view().schema)
    )
    assert fake.listed() == {"p": {"again": 1}}


def test_a_delete_block_removes_a_partitions_record(fake):
    fake.commit({"p": {"one": 1}, "q": {"two": 2}})
    deletes = b"\x02\x02\x02p\x02\x0afiles\x04\x00\x00"
    fake.foreign_commit(BlockType.DELETE, struct.pack(">ii", 3, len(deletes)) + deletes)
    fake.commit({"p": {"three": 3}})
    assert fake.listed() == {"p": {"three": 3}, "q": {"two": 2}}


def test_a_log_compaction_does_not_bring_back_a_file_removed_meanwhile(fake):
    first = fake.commit({"p": {"one": 1, "two": 2}})
    fake.commit({}, {"p": ["one"]})
    content, header = block_of(fake, {"p": {"one": 1, "two": 2}}, {})
    fake.foreign_commit(BlockType.HFILE, content, header | {Header.COMPACTED_INSTANTS: first})
    assert fake.listed() == {"p": {"two": 2}}


def test_a_block_may_keep_its_schema_in_the_header_alone(fake):
    fake.foreign_commit(BlockType.HFILE, *block_of(fake, {"p": {"one": 1}}, {}))
    assert fake.listed() == {"p": {"one": 1}}


def test_a_commit_that_bypassed_it_makes_us_list_folders(fake):
    fake.commit()
    fake.complete(fake.begin())
    assert fake.listed() is None


def test_a_warm_reader_opens_only_new_files(fake):
    fake.commit()
    fake.listed()
    fake.commit()
    fake.storage.reads.clear()
    fake.metadata.list_files(*fake.state())
    opened = [path.rpartition("/")[2] for path in fake.storage.reads if "/files/" in path]
    assert opened == [fake.last_log().name]


def test_a_caller_may_change_the_listing(fake):
    fake.commit({"p": {"one": 1}})
    fake.listed()["p"].clear()
    assert fake.listed() == {"p": {"one": 1}}


@pytest.mark.parametrize("kept_bytes", [0, 10, 200])
def test_the_torn_log_of_a_failed_write_is_ignored(fake, kept_bytes):
    fake.commit()
    time = fake.begin().requested
    fake.add_log(time, encode_files_log(time, {}, fake.view().schema)[:kept_bytes])
    fake.commit()
    assert fake.listed() == fake.model


@pytest.mark.parametrize("pattern", ["*.hfile", ".*.log.*"])
def test_a_missing_file_is_reported(fake, pattern):
    fake.commit()
    next(fake.files_folder.glob(pattern)).unlink()
    with pytest.raises(CorruptError, match=r"\.hoodie/metadata/files lacks what the commit"):
        cold_listing(fake)


def test_a_damaged_log_is_reported_or_changes_nothing(fake):
    fake.commit()
    rng, log = random.Random(fake.version), fake.last_log()
    intact = log.read_bytes()
    hfile_at = intact.index(b"DATABLK*")
    places = [*range(0, 56, 2), *rng.sample(range(hfile_at - 8, hfile_at + 400), 20)]
    variants = [intact[:at] + bytes([intact[at] ^ 1]) + intact[at + 1 :] for at in places]
    reported = 0
    for damaged in [b"", intact[:-1], *variants]:
        log.write_bytes(damaged)
        try:
            assert cold_listing(fake) == fake.model
        except CorruptError:
            reported += 1
    assert reported > 30


def test_a_write_that_was_pending_when_it_was_built_does_not_make_it_look_behind(tmp_path, version):
    fake = FakeDataTable(tmp_path, version, initialize=False)
    slow = fake.begin()
    fake.commit()
    fake.metadata.initialize(*fake.state(), fake.model, fake.now)
    fake.record(slow, {"p": {"slow": 1}})
    fake.complete(slow, {"p": {"slow": 1}})
    assert fake.listed() == fake.model
