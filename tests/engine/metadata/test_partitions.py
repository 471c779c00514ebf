import pytest

from hudi_flight_engine.errors import ConflictError, UnsupportedError
from hudi_flight_engine.timeline.instants import INDEXING
from tests.engine.metadata.scene import PARTITIONS, Crash, Scene

DROP_INDEXES = "hoodie.flight.metadata.drop.indexes"


def add_partitions(scene, *names, listed_in=PARTITIONS):
    scene.set({listed_in: ",".join([*scene.state()[0].names(listed_in), *names])})
    for name in names:
        scene.folder.touch(f"{name}/a-file")


def folders(scene):
    return sorted(scene.folder.names(""))


def test_without_a_metadata_table_nothing_is_listed_or_written(tmp_path, version):
    scene = Scene(tmp_path, version, initialize=False)
    scene.commit()
    scene.roll_back(scene.begin())
    assert scene.listed() is None
    assert folders(scene) == []


@pytest.mark.parametrize("version", [6, 8, 9])
def test_it_can_be_built_for_a_table_with_commits(tmp_path, version):
    scene = Scene(tmp_path, version, initialize=False)
    scene.commit({"p": {"one": 1}})
    scene.folder.touch("files/.files-0000-0_1.log.1_0-0-0")
    found = {"p": {"one": 1, "empty": 0, ".hoodie_partition_metadata": 96}}

    config = scene.metadata.initialize(*scene.state(), found, scene.now)
    scene.commit({"q": {"two": 2}})

    assert config == scene.state()[0]
    assert scene.listed() == {"p": {"one": 1}, "q": {"two": 2}}


def test_statistics_that_are_not_kept_up_are_unlisted_and_deleted(scene):
    add_partitions(scene, "column_stats", "bloom_filters")
    add_partitions(scene, "partition_stats", listed_in=f"{PARTITIONS}.inflight")
    scene.set({"someone.elses": "setting"})

    config = scene.metadata.prepare(*scene.state())

    assert config == scene.state()[0]
    assert config.metadata_partitions == ("files",)
    assert config.text(f"{PARTITIONS}.inflight") == ""
    assert config.text("someone.elses") == "setting"
    assert folders(scene) == [".hoodie", "files"]


def test_a_drop_unlists_first_and_is_finished_by_the_next_write(scene):
    add_partitions(scene, "bloom_filters")
    scene.storage.writes_left = 1
    with pytest.raises(Crash):
        scene.metadata.prepare(*scene.state())
    assert scene.state()[0].metadata_partitions == ("files",)
    assert "bloom_filters" in folders(scene)
    scene.commit()
    assert folders(scene) == [".hoodie", "files"]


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
    scene = Scene(tmp_path, 9)
    add_partitions(scene, "column_stats", name)
    with pytest.raises(UnsupportedError, match=f'the {kind} index "{name}".*{DROP_INDEXES}=true'):
        scene.metadata.prepare(*scene.state())
    assert {"column_stats", name} < set(folders(scene))

    scene.set({DROP_INDEXES: "true"})
    assert scene.metadata.prepare(*scene.state()).metadata_partitions == ("files",)
    assert folders(scene) == [".hoodie", "files"]


def test_writing_is_refused_while_an_index_is_being_built(scene):
    scene.set({DROP_INDEXES: "true"})
    time = scene.begin(INDEXING).requested
    with pytest.raises(UnsupportedError, match=f"indexing instant {time}"):
        scene.metadata.prepare(*scene.state())


def test_a_metadata_table_whose_folder_was_deleted_is_unlisted(scene):
    scene.folder.delete_folder("")
    assert scene.listed() is None
    assert scene.metadata.prepare(*scene.state()).metadata_partitions == ()


def test_a_partition_that_appears_during_a_write_is_a_conflict(scene):
    pending = scene.begin()
    add_partitions(scene, "column_stats")
    with pytest.raises(ConflictError, match="column_stats"):
        scene.record(pending, {"p": {"one": 1}})
