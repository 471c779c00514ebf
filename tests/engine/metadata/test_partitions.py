"""Creating the metadata table, and dropping the partitions that a write cannot maintain."""

import pytest

from hudi_flight_engine.errors import ConflictError, UnsupportedError
from hudi_flight_engine.timeline.instants import INDEXING
from tests.engine.metadata.fake_data_table import PARTITIONS, Crash, FakeDataTable

DROP_INDEXES = "hoodie.flight.metadata.drop.indexes"


def add_partitions(fake, *names, listed_in=PARTITIONS):
    fake.set({listed_in: ",".join([*fake.state()[0].names(listed_in), *names])})
    for name in names:
        fake.folder.touch(f"{name}/a-file")


def folders(fake):
    return sorted(fake.folder.names(""))


def test_without_a_metadata_table_nothing_is_listed_or_written(tmp_path, version):
    fake = FakeDataTable(tmp_path, version, initialize=False)
    fake.commit()
    fake.roll_back(fake.begin())
    assert fake.listed() is None
    assert folders(fake) == []


@pytest.mark.parametrize("version", [6, 8, 9])
def test_it_can_be_built_for_a_table_with_commits(tmp_path, version):
    fake = FakeDataTable(tmp_path, version, initialize=False)
    fake.commit({"p": {"one": 1}})
    fake.folder.touch("files/.files-0000-0_1.log.1_0-0-0")
    found = {"p": {"one": 1, "empty": 0, ".hoodie_partition_metadata": 96}}

    config = fake.metadata.initialize(*fake.state(), found, fake.now)
    fake.commit({"q": {"two": 2}})

    assert config == fake.state()[0]
    assert fake.listed() == {"p": {"one": 1}, "q": {"two": 2}}


def test_statistics_that_are_not_maintained_are_unlisted_and_deleted(fake):
    add_partitions(fake, "column_stats", "bloom_filters")
    add_partitions(fake, "partition_stats", listed_in=f"{PARTITIONS}.inflight")
    fake.set({"someone.elses": "setting"})

    config = fake.metadata.prepare(*fake.state())

    assert config == fake.state()[0]
    assert config.metadata_partitions == ("files",)
    assert config.text(f"{PARTITIONS}.inflight") == ""
    assert config.text("someone.elses") == "setting"
    assert folders(fake) == [".hoodie", "files"]


def test_a_drop_unlists_first_and_is_finished_by_the_next_write(fake):
    add_partitions(fake, "bloom_filters")
    fake.storage.writes_left = 1
    with pytest.raises(Crash):
        fake.metadata.prepare(*fake.state())
    assert fake.state()[0].metadata_partitions == ("files",)
    assert "bloom_filters" in folders(fake)
    fake.commit()
    assert folders(fake) == [".hoodie", "files"]


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("record_index", "partitioned or unfinished record"),
        ("secondary_index_city", "secondary"),
        ("expr_index_day", "expression"),
        ("of_the_future", "metadata"),
    ],
)
def test_an_index_is_dropped_only_with_consent(tmp_path, name, kind):
    fake = FakeDataTable(tmp_path, 9)
    add_partitions(fake, "column_stats", name)
    with pytest.raises(UnsupportedError, match=f'the {kind} index "{name}".*{DROP_INDEXES}=true'):
        fake.metadata.prepare(*fake.state())
    assert {"column_stats", name} < set(folders(fake))

    fake.set({DROP_INDEXES: "true"})
    assert fake.metadata.prepare(*fake.state()).metadata_partitions == ("files",)
    assert folders(fake) == [".hoodie", "files"]


def test_writing_is_refused_while_an_index_is_being_built(fake):
    fake.set({DROP_INDEXES: "true"})
    time = fake.begin(INDEXING).requested
    with pytest.raises(UnsupportedError, match=f"indexing instant {time}"):
        fake.metadata.prepare(*fake.state())


def test_a_metadata_table_whose_folder_was_deleted_is_unlisted(fake):
    fake.folder.delete_folder("")
    assert fake.listed() is None
    assert fake.metadata.prepare(*fake.state()).metadata_partitions == ()


def test_a_partition_that_appears_during_a_write_is_a_conflict(fake):
    pending = fake.begin()
    add_partitions(fake, "column_stats")
    with pytest.raises(ConflictError, match="column_stats"):
        fake.record(pending, {"p": {"one": 1}})
