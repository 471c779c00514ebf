"""Cloning a table: what the copy holds, how it behaves afterwards, and what is refused."""

import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hudi import HudiTableBuilder

from hudi_flight_engine import Runtime, Table
from hudi_flight_engine.errors import (
    AlreadyExistsError,
    ConflictError,
    CorruptError,
    HistoryExpiredError,
    InvalidRequestError,
    NotFoundError,
)
from hudi_flight_engine.services.clone import table_copy
from hudi_flight_engine.timeline.extended_history import MOVED_FOLDER
from hudi_flight_engine.write import committer
from tests.support import foreign
from tests.support.clock import SimulatedClock
from tests.support.indexes import ALL_INDEXES, assert_verifies, list_metadata_partitions
from tests.support.tables import (
    PARTITIONED,
    SHORT_TIMELINE,
    all_versions,
    both_types,
    counts,
    create,
    data_files,
    marked,
    read,
    records,
    rewrite,
    rows,
)

_RESTAMPED = ["_hoodie_commit_time", "_hoodie_file_name"]


def cloned(table, folder, **request):
    table.clone(folder / "copy", **request)
    return Table.open(folder / "copy")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def random_rows(rng):
    tuples = [
        (rng.randrange(12), rng.randrange(9), str(rng.random()), rng.choice(["a", "b/c", None]))
        for _ in range(6)
    ]
    return marked(rows(*tuples, schema=PARTITIONED), *(rng.random() < 0.25 for _ in tuples))


@both_types
@all_versions
@pytest.mark.parametrize(
    "settings",
    [
        {"global_keys": True, "properties": ALL_INDEXES},
        {"properties": {"hoodie.index.type": "BUCKET", "hoodie.bucket.index.num.buckets": "2"}},
    ],
    ids=["indexes", "buckets"],
)
def test_later_upserts_do_to_the_copy_what_they_do_to_the_source(tmp_path, type, version, settings):
    rng = random.Random(f"{type}{version}")
    layout = {"type": type, "table_version": version, "partition_by": "p"}
    table = create(tmp_path, PARTITIONED, **layout, **settings)
    for _ in range(3):
        table.upsert(random_rows(rng))
    copy = cloned(table, tmp_path)

    assert read(copy) == read(table)
    assert list_metadata_partitions(copy) == list_metadata_partitions(table)
    for _ in range(3):
        batch = random_rows(rng)
        assert counts(copy.upsert(batch)) == counts(table.upsert(batch))
        assert read(copy) == read(table)
    assert_verifies(copy)


@both_types
@all_versions
def test_a_copy_of_the_past_stands_alone(tmp_path, type, version):
    table = create(tmp_path, type=type, table_version=version, properties=SHORT_TIMELINE)
    table.upsert(rows((1, 1, "a"), (2, 1, "b"), (3, 1, "c")))
    then = table.upsert(marked(rows((1, 2, "new"), (2, 2, "gone")), False, True))
    rewrite(table, 4, start=5)
    table.archive()
    before = contents(tmp_path / "t")

    result = table.clone(tmp_path / "deep/er/copy", as_of=then.requested_time)

    assert contents(tmp_path / "t") == before
    shutil.rmtree(tmp_path / "t")
    path = tmp_path / "deep/er/copy"
    copy, (file,) = Table.open(path), path.glob("*.parquet")
    assert read(copy) == [(1, 2, "new"), (3, 1, "c")]
    assert (result.as_of, result.num_rows) == (then.requested_time, 2)
    assert (result.num_files, result.num_bytes) == (1, file.stat().st_size)
    assert {one.name for one in path.iterdir()} == {
        ".hoodie",
        ".hoodie_partition_metadata",
        file.name,
    }
    found = pa.Table.from_batches(HudiTableBuilder.from_base_uri(str(path)).build().read())
    assert sorted(found["v"].to_pylist()) == ["c", "new"]


@pytest.mark.parametrize(("type", "version"), [("cow", 6), ("mor", 9)])
def test_a_copy_comes_from_the_extended_history_and_gets_its_own(tmp_path, type, version):
    def write_for_days(table):
        for ts in range(2, 16):
            table.upsert(rows((1, ts, "later")), writer_id="w", sequence=ts)
            clock.advance(hours=2)

    with SimulatedClock(ago=timedelta(days=30)) as clock:
        runtime = clock.runtime(maintenance=True)
        layout = {"type": type, "table_version": version, "properties": SHORT_TIMELINE}
        table = create(tmp_path, **layout, runtime=runtime)
        then = table.upsert(rows((1, 1, "a"), (2, 1, "b")), writer_id="w", sequence=1)
        write_for_days(table)
        assert list((tmp_path / "t" / MOVED_FOLDER).iterdir())

        table.clone(tmp_path / "copy", as_of=then.requested_time)

        copy = Table.open(tmp_path / "copy", runtime=runtime)
        (first,) = copy.timeline()
        assert copy.describe().writers == {"w": 1}
        write_for_days(copy)
        cold = Table.open(tmp_path / "copy", runtime=clock.runtime())
        assert first not in cold.timeline()
        assert read(cold, as_of=first.requested_time) == [(1, 1, "a"), (2, 1, "b")]
        assert read(cold) == read(table)
        assert_verifies(cold)


@pytest.mark.parametrize("name", [name for name in foreign.NAMES if name != "null_partition_v3"])
def test_a_copy_of_sparks_table_has_what_spark_read(tmp_path, name):
    source = foreign.unpack(name, tmp_path)
    table = Table.open(source.path)
    for number, (time, answer) in enumerate({None: source.snapshot, **source.as_of}.items()):
        copy = cloned(table, tmp_path / str(number), as_of=time)
        expected = table.scan(as_of=time, meta_fields=True).to_arrow().drop_columns(_RESTAMPED)
        found = copy.scan(meta_fields=True).to_arrow().drop_columns(_RESTAMPED)
        assert found.schema == expected.schema
        assert repr(records(found)) == repr(records(expected))
        assert found.num_rows == answer.num_rows
        assert copy.describe().adopted
        assert not copy.verify().findings


def test_the_copy_has_the_columns_of_its_time_and_can_change_them(tmp_path):
    table = create(tmp_path, pa.schema({"id": pa.int64(), "ts": pa.int64(), "n": pa.int32()}))
    table.upsert(pa.table({"id": [1], "ts": [1], "n": [7]}))
    table.alter(rename={"n": "old"}, retype={"n": pa.string()})
    table.alter(add={"n": pa.int32()})
    then = table.upsert(pa.table({"id": [2], "ts": [1], "old": ["x"], "n": [8]})).requested_time
    table.alter(drop=["old"])

    copy = cloned(table, tmp_path, as_of=then)

    assert copy.scan().schema == table.scan(as_of=then).schema
    assert read(copy) == [(1, 1, "7", None), (2, 1, "x", 8)]
    copy.alter(drop=["n"])
    copy.alter(rename={"old": "n"}, add={"old": pa.int32()})
    assert records(Table.open(tmp_path / "copy").scan(columns=["n", "old"])) == [
        {"n": "7", "old": None},
        {"n": "x", "old": None},
    ]


def test_only_the_name_and_what_points_at_the_source_change_in_the_properties(tmp_path):
    sync = "hoodie.datasource.hive_sync.table"
    table = create(tmp_path, properties={sync: "t", "hoodie.clean.hours.retained": "5"})
    ours, theirs = table.describe().properties, cloned(table, tmp_path).describe().properties
    changed = {name for name, _ in ours.items() ^ theirs.items()}
    assert changed == {"hoodie.table.name", "hoodie.table.checksum", sync}
    assert theirs["hoodie.table.name"] == "copy"


def test_rows_with_one_key_or_none_stay_apart(tmp_path):
    for name, key in {"keyed": "id", "keyless": ()}.items():
        table = create(tmp_path / name, key=key)
        table.append(rows((1, 1, "a"), (1, 1, "b")))
        copy = cloned(table, tmp_path / name)
        assert counts(copy.delete_where("v = 'a'")) == (0, 0, 1)
        assert read(copy) == [(1, 1, "b")]


def test_an_index_that_the_past_rows_do_not_allow_is_left_out_with_a_warning(tmp_path):
    table = create(tmp_path)
    then = table.append(rows((1, 1, "a"), (1, 1, "b"))).requested_time
    table.upsert(rows((1, 2, "c")))
    table.index(["column_stats", "record_index"])

    (warning,) = table.clone(tmp_path / "copy", as_of=then).warnings

    assert 'lacks the index "record_index": the key "1" is in the table twice' in warning
    copy = Table.open(tmp_path / "copy")
    assert list_metadata_partitions(copy) == ["column_stats", "files"]
    assert not list((tmp_path / "copy").glob(".hoodie/metadata/record_index/*"))
    assert counts(copy.upsert(rows((1, 2, "c")))) == (0, 1, 0)


@pytest.mark.parametrize("position", [0, 150])
def test_a_row_whose_key_is_not_that_of_its_columns_is_found_in_spite_of_the_index(
    tmp_path, position
):
    create(tmp_path).upsert(rows(*((key, 1, "v") for key in range(200))))
    (file,) = data_files(tmp_path)
    stored = pq.read_table(file)
    ids = pa.array(
        [999 if row == position else key for row, key in enumerate(stored["id"].to_pylist())]
    )
    # Spark's UPDATE of a key column leaves the record key as it was.
    pq.write_table(stored.set_column(stored.column_names.index("id"), "id", ids), file)
    copy = cloned(Table.open(tmp_path / "t"), tmp_path)
    copy.index("record_index")

    history = copy._context.current().history
    assert not history.commit(next(history.newest_first())).is_ours
    assert read(Table.open(tmp_path / "copy"), filter="id = 999") == [(999, 1, "v")]


# History, writers and followers


def test_the_copys_history_is_one_commit_that_inserts_every_row(tmp_path):
    table = create(tmp_path)
    table.upsert(rows((1, 1, "a"), (2, 1, "b")), request_id="first")
    checkpoint = table.upsert(rows((1, 2, "c"))).completion_time
    copy = cloned(table, tmp_path)

    (entry,) = copy.timeline()
    assert (entry.num_inserts, entry.message) == (2, f"clone of t as of {checkpoint}")
    assert read(copy, columns=["_hoodie_commit_time"]) == [(entry.requested_time,)] * 2
    assert read(copy, query="incremental") == read(table)
    with pytest.raises(HistoryExpiredError, match="follow it from the beginning"):
        copy.follow(start=checkpoint, resume=True)
    assert not copy.upsert(rows((3, 1, "d")), request_id="first").duplicate


@all_versions
def test_writers_resume_on_the_copy_where_its_rows_end(tmp_path, version):
    table = create(tmp_path, table_version=version)
    table.append(rows((1, 1, "a")), writer_id="w", sequence=1)
    then = table.append(rows((2, 1, "b"))).requested_time
    table.append(rows((3, 1, "c")), writer_id="w", sequence=2)
    table.append(rows((4, 1, "d")), writer_id="later", sequence=1)

    assert cloned(table, tmp_path / "now").describe().writers == {"w": 2, "later": 1}
    copy = cloned(table, tmp_path, as_of=then)
    assert copy.describe().writers == {"w": 1}
    assert copy.append(rows((1, 1, "a")), writer_id="w", sequence=1).duplicate
    assert not copy.append(rows((3, 1, "c")), writer_id="w", sequence=2).duplicate


@all_versions
def test_a_sequence_whose_commit_overtook_the_chosen_one_is_not_copied(
    tmp_path, monkeypatch, version
):
    table = create(tmp_path, PARTITIONED, partition_by="p", table_version=version)
    table.append(rows((1, 1, "a", "x"), schema=PARTITIONED), writer_id="w", sequence=1)
    write = committer.write_file_groups

    def overtaken(*arguments):
        monkeypatch.setattr(committer, "write_file_groups", write)
        fast = rows((2, 1, "b", "x"), schema=PARTITIONED)
        Table.open(tmp_path / "t").append(fast, writer_id="w", sequence=2)
        return write(*arguments)

    monkeypatch.setattr(committer, "_SMALL_WRITE_BYTES", 0)
    monkeypatch.setattr(committer, "write_file_groups", overtaken)
    slow = table.append(rows((3, 1, "c", "y"), schema=PARTITIONED))

    copy = cloned(table, tmp_path, as_of=slow.requested_time)
    assert read(copy, columns=["id"]) == [(1,), (3,)]
    assert copy.describe().writers == {"w": 1}
    assert Table.open(tmp_path / "t").describe().writers == {"w": 2}


# A source that changes or is damaged


def before_the_first_file(monkeypatch, action):
    open_slice = table_copy.open_slice

    def act_once(*arguments):
        monkeypatch.setattr(table_copy, "open_slice", open_slice)
        action()
        return open_slice(*arguments)

    monkeypatch.setattr(table_copy, "open_slice", act_once)


@pytest.mark.parametrize("is_latest", [True, False])
def test_a_clean_that_overtakes_the_copy_gives_a_later_one_or_an_error(
    tmp_path, monkeypatch, is_latest
):
    table = create(tmp_path, type="cow", properties={"hoodie.clean.commits.retained": "1"})
    (then,) = rewrite(table, 1)

    def rewrite_and_clean():
        with Runtime() as runtime:
            rival = Table.open(tmp_path / "t", runtime=runtime)
            rewrite(rival, 2, start=1)
            rival.clean(retain_commits=1)

    before_the_first_file(monkeypatch, rewrite_and_clean)
    if is_latest:
        assert read(cloned(table, tmp_path)) == [(1, 2, "v")]
        assert_verifies(Table.open(tmp_path / "copy"))
    else:
        with pytest.raises(HistoryExpiredError):
            table.clone(tmp_path / "copy", as_of=then)
        assert not list((tmp_path / "copy").iterdir())


@pytest.mark.parametrize("damage", ["lost", "changed"])
def test_a_damaged_source_gives_no_copy_and_leaves_the_name_free(tmp_path, damage):
    table = create(tmp_path, PARTITIONED, partition_by="p")
    table.upsert(rows((1, 1, "a", "x"), (2, 1, "b", "y"), schema=PARTITIONED))
    (file,) = (tmp_path / "t/p=y").glob("*.parquet")
    data = file.read_bytes()
    file.unlink() if damage == "lost" else file.write_bytes(data.replace(b"\0\0\0b", b"\0\0\0c"))

    with pytest.raises(CorruptError, match=file.name):
        Table.open(tmp_path / "t").clone(tmp_path / "copy")

    assert not list((tmp_path / "copy").iterdir())


def test_a_source_that_is_dropped_meanwhile_gives_no_copy(tmp_path, monkeypatch):
    table = create(tmp_path)
    table.upsert(rows((1, 1, "a")))
    before_the_first_file(monkeypatch, lambda: shutil.rmtree(tmp_path / "t"))
    with pytest.raises(NotFoundError):
        Table.open(tmp_path / "t").clone(tmp_path / "copy")
    assert not Table.exists(tmp_path / "copy")


# The target


def test_a_table_other_files_or_the_source_itself_are_never_written_to(tmp_path):
    table = create(tmp_path)
    table.upsert(rows((1, 1, "a")))
    create(tmp_path / "other")
    shutil.copytree(tmp_path / "t", tmp_path / "headless")
    (tmp_path / "headless/.hoodie/hoodie.properties").unlink()
    (tmp_path / "files").mkdir()
    shutil.copy(data_files(tmp_path)[0], tmp_path / "files")
    (tmp_path / "link").symlink_to(tmp_path / "t")
    before = contents(tmp_path), set(tmp_path.rglob("*"))

    for name in ("t", "link", "other/t"):
        with pytest.raises(AlreadyExistsError, match="there is a table"):
            table.clone(tmp_path / name)
    for name in ("", "other", "headless", "files"):
        with pytest.raises(AlreadyExistsError, match="holds other files"):
            table.clone(tmp_path / name)
    for name in ("t/backup", "t/.hoodie/backup", "link/a/b", "other/../t/backup"):
        with pytest.raises(InvalidRequestError, match="inside the table"):
            table.clone(tmp_path / name)
    with pytest.raises(InvalidRequestError, match="before the table's first commit"):
        table.clone(tmp_path / "copy", as_of="2020-01-01")

    assert (contents(tmp_path), set(tmp_path.rglob("*"))) == before
    assert table.clone(tmp_path / "t2").num_rows == 1


@pytest.mark.parametrize("successor", ["clone", "create"])
def test_what_a_killed_clone_left_on_a_disk_is_replaced(tmp_path, monkeypatch, successor):
    table = create(tmp_path, PARTITIONED, partition_by="p", properties=ALL_INDEXES)
    table.upsert(rows((1, 1, "a", "x"), schema=PARTITIONED))
    with monkeypatch.context() as killing:
        killing.setattr(table_copy.FolderClaim, "publish", lambda _: None)
        killing.setattr(table_copy.FolderClaim, "_abort", lambda _: None)
        table.clone(tmp_path / "copy")
    (left,) = (tmp_path / "copy/p=x").iterdir()
    assert not Table.exists(tmp_path / "copy")

    with Runtime(sleep=lambda _: None) as runtime:
        if successor == "clone":
            Table.open(tmp_path / "t", runtime=runtime).clone(tmp_path / "copy")
        else:
            Table.create(tmp_path / "copy", PARTITIONED, runtime=runtime)

    copy = Table.open(tmp_path / "copy")
    assert read(copy) == (read(table) if successor == "clone" else [])
    assert not left.exists()
    assert not list((tmp_path / "copy").glob(".cloning*"))
    assert_verifies(copy)


def test_of_creators_that_race_for_a_folder_on_a_disk_one_wins(tmp_path):
    table = create(tmp_path, PARTITIONED, partition_by="p")
    table.upsert(rows((1, 1, "a", "x"), (2, 1, "b", "y"), schema=PARTITIONED))

    def attempt(path, kind):
        with suppress(AlreadyExistsError, ConflictError):
            table.clone(path) if kind == "clone" else Table.create(path, PARTITIONED)
            return kind
        return None

    for number in range(6):
        path, kinds = (
            tmp_path / str(number),
            ["clone", "clone", "create" if number % 2 else "clone"],
        )
        with ThreadPoolExecutor(3) as pool:
            (winner,) = filter(None, pool.map(partial(attempt, path), kinds))
        assert read(Table.open(path)) == (read(table) if winner == "clone" else [])
        assert len(list(path.rglob("*.parquet"))) == (2 if winner == "clone" else 0)
