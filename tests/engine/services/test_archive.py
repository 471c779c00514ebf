"""Archival, and reading through it."""

import json

import pyarrow as pa
import pytest

from hudi_flight_engine import Table
from hudi_flight_engine.errors import HistoryExpiredError
from hudi_flight_engine.storage.local import LocalStorage
from hudi_flight_engine.timeline import archive
from tests.support.tables import (
    SHORT_TIMELINE,
    both_types,
    create,
    data_files,
    make_inflight,
    read,
    rewrite,
    rows,
)

old_and_new = pytest.mark.parametrize("version", [6, 9])
OWN_FILES = SHORT_TIMELINE | {"hoodie.parquet.small.file.limit": "0"}


def active(table):
    return [entry.requested_time for entry in table.timeline()]


def add(table, ids):
    return [table.append(rows((id, 0, "v"))).requested_time for id in ids]


def ids(table, **request):
    return sorted(row[0] for row in read(table, **request))


@both_types
@old_and_new
def test_archived_history_reads_as_before(tmp_path, type, version):
    table = create(tmp_path, type=type, table_version=version, properties=SHORT_TIMELINE)
    times = rewrite(table, 5)
    before = table.timeline()
    assert table.archive().num_instants == 4
    for one in (table, Table.open(tmp_path / "t")):
        assert active(one) == times[-2:]
        assert one.timeline(archived=True) == before
        assert [read(one, as_of=time) for time in times] == [[(1, n, "v")] for n in range(5)]
        assert read(one, as_of="2001-01-01") == []


@both_types
def test_a_window_in_cleaned_history_is_whole_or_refused(tmp_path, type):
    table = create(tmp_path, type=type, properties=SHORT_TIMELINE)
    ends = [table.upsert(rows((0, n, "v"), (n, n, "v"))).completion_time for n in range(1, 10)]
    table.compact()
    table.upsert(rows((0, 10, "v")))
    earliest = table.clean(retain_commits=2).earliest_retained
    table.archive()
    for one in (table, Table.open(tmp_path / "t")):
        assert ids(one, query="incremental", start=ends[2]) == [0, *range(4, 10)]
        with pytest.raises(HistoryExpiredError, match=earliest):
            one.scan(query="incremental", start=ends[2], end=ends[5])


@old_and_new
def test_the_files_of_a_pending_write_never_become_data(tmp_path, version):
    table = create(tmp_path, table_version=version, properties=OWN_FILES)
    times = add(table, range(6))
    make_inflight(tmp_path, times[2])
    broken = f"stray-0_0-0-0_{times[2]}.parquet"
    (tmp_path / "t" / broken).write_bytes(b"PAR1")
    assert table.archive().blocked_by == f"the deltacommit {times[2]} is pending"
    assert active(table)[0] == times[1]
    assert ids(Table.open(tmp_path / "t")) == [0, 1, 3, 4, 5]


@old_and_new
def test_a_replace_commit_stays_until_what_it_replaced_is_cleaned(tmp_path, version):
    table = create(tmp_path, table_version=version, properties=OWN_FILES)
    add(table, [1])
    replace = table.overwrite_table(rows((2, 0, "v"))).requested_time
    add(table, [3, 4, 5])
    assert "not cleaned" in table.archive().blocked_by
    assert replace in active(table)
    table.clean(retain_commits=1)
    assert table.archive().blocked_by is None
    assert replace not in active(table)
    for one in (table, Table.open(tmp_path / "t")):
        assert ids(one) == [2, 3, 4, 5]


@old_and_new
def test_archival_passes_a_savepoint_only_if_the_table_says_so(tmp_path, version):
    table = create(tmp_path, table_version=version, properties=OWN_FILES)
    times = add(table, range(6))
    table.savepoint(times[1])
    assert table.archive().blocked_by == f"the savepoint {times[1]}"
    table.alter(properties={"hoodie.archive.beyond.savepoint": "true"})
    table.archive()
    assert times[1] in active(table)
    assert times[2] not in active(table)
    assert ids(Table.open(tmp_path / "t"), as_of=times[1]) == [0, 1]
    assert ids(Table.open(tmp_path / "t"), as_of=times[3]) == [0, 1, 2, 3]
    table.remove_savepoint(times[1])
    for one in (table, Table.open(tmp_path / "t")):
        assert ids(one) == list(range(6))


def test_readers_survive_the_merging_of_history_files(tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "_FILES_TO_MERGE", 2)
    table = create(tmp_path, properties=SHORT_TIMELINE)
    times = rewrite(table, 3)
    table.archive()
    slow = Table.open(tmp_path / "t")._context.current().history
    assert slow.archive.manifest.number == 1
    for ts in range(3, 10):
        times += rewrite(table, 1, start=ts)
        table.archive()
    assert slow.commit(slow.find_commit(times[0])).counts == (1, 0, 0)
    assert [one.requested_time for one in table.timeline(archived=True)][1:] == times
    history = tmp_path / "t/.hoodie/timeline/history"
    manifests = [json.loads(file.read_bytes())["files"] for file in history.glob("manifest_*")]
    assert len(manifests) == 3
    listed = {file["fileName"] for files in manifests for file in files}
    assert {file.name for file in history.glob("*.parquet")} == listed
    assert any(name.endswith("_2.parquet") for name in listed)


def test_a_listing_that_races_archival_leaves_no_gap(tmp_path):
    table = create(tmp_path, properties=OWN_FILES)
    times = add(table, range(6))
    timeline = ".hoodie/timeline"
    whole = LocalStorage(tmp_path / "t").names(timeline)
    table.archive()
    listings = [[name for name in whole if not name.startswith(times[1])], whole]

    class Racing(LocalStorage):
        def names(self, folder):
            return listings.pop() if folder == timeline and listings else super().names(folder)

    assert ids(Table(Racing(tmp_path / "t"))) == list(range(6))


@old_and_new
def test_a_commit_that_is_written_again_leaves_no_gap(tmp_path, version):
    table = create(tmp_path, table_version=version, properties=OWN_FILES)
    times = add(table, range(6))
    (file,) = (tmp_path / "t/.hoodie").glob(f"**/{times[0]}*commit")
    content = file.read_bytes()
    table.archive()
    file.write_bytes(content)
    for one in (table, Table.open(tmp_path / "t")):
        assert ids(one) == list(range(6))
    table.archive()
    assert not file.exists()


@old_and_new
def test_a_compaction_that_is_requested_again_stays_finished(tmp_path, version):
    table = create(tmp_path, table_version=version, properties=OWN_FILES)
    rewrite(table, 2)
    time = table.compact().requested_time
    (file,) = (tmp_path / "t/.hoodie").glob(f"**/{time}.compaction.requested")
    content = file.read_bytes()
    add(table, [2, 3])
    table.clean(retain_commits=1)
    table.archive()
    file.write_bytes(content)
    for one in (table, Table.open(tmp_path / "t")):
        assert ids(one) == [1, 2, 3]
    table.archive()
    assert not file.exists()


@old_and_new
def test_the_metadata_table_stays_small_and_right(tmp_path, version):
    properties = SHORT_TIMELINE | {"hoodie.metadata.enable": "true"}
    table = create(tmp_path, type="cow", table_version=version, properties=properties)
    rewrite(table, 12)
    table.clean(retain_commits=3)
    table.archive()
    metadata = tmp_path / "t/.hoodie/metadata"
    assert len(list(metadata.glob(".hoodie/**/*commit"))) < 10
    assert len(list(metadata.glob("files/*.hfile"))) == 2
    context = Table.open(tmp_path / "t")._context
    state = context.current()
    listed = context.metadata.list_files(state.config, state.timeline)
    assert set(listed[""]) == {file.name for file in data_files(tmp_path)}


def test_renamed_columns_survive(tmp_path):
    table = create(tmp_path, properties=OWN_FILES)
    add(table, [1])
    table.alter(rename={"v": "w"})
    for id in range(2, 8):
        table.append(pa.table({"id": [id], "ts": [0], "w": ["v"]}))
        table.archive()
    assert read(Table.open(tmp_path / "t"), columns=["w"]) == [("v",)] * 7
    assert len(list((tmp_path / "t/.hoodie/.schema").glob("*.schemacommit"))) <= 3


@old_and_new
def test_a_retry_is_known_after_its_commit_was_archived(tmp_path, version):
    table = create(tmp_path, table_version=version, properties=SHORT_TIMELINE)
    first = table.append(rows((9, 0, "v")), request_id="once")
    rewrite(table, 3)
    table.archive()
    for one in (table, Table.open(tmp_path / "t")):
        again = one.append(rows((9, 0, "v")), request_id="once")
        assert (again.duplicate, again.requested_time) == (True, first.requested_time)


@both_types
def test_a_writer_keeps_up_without_listing_or_remembering_old_files(tmp_path, type):
    create(tmp_path, type=type, properties=SHORT_TIMELINE)
    listed = []

    class Counting(LocalStorage):
        def listing(self, folder):
            listed.append(folder)
            return super().listing(folder)

    table = Table(Counting(tmp_path / "t"))
    for start in range(0, 12, 3):
        rewrite(table, 3, start=start)
        table.compact()
        table.archive()
    assert "" not in listed
    assert len(data_files(tmp_path)) >= 12
    assert len(table._context.current().files.in_partition("")) <= 5
