"""Erase, judged by searching every byte of the table's folder."""

import shutil
from datetime import UTC, datetime, timedelta
from unittest.mock import Mock

import pytest

from hudi_flight_engine import Runtime, Table
from hudi_flight_engine.commit.inflight import InflightCommit
from hudi_flight_engine.errors import (
    ConflictError,
    HistoryExpiredError,
    InvalidRequestError,
    NotFoundError,
)
from tests.support import foreign
from tests.support.tables import (
    PARTITIONED,
    all_versions,
    both_types,
    counts,
    create,
    read,
    records,
    rows,
)

PLAIN = {"hoodie.parquet.compression.codec": "uncompressed"}
KEY = 987654321012
OTHERS = [(1, 1, "one"), (2, 1, "two")]


def holding(folder, *values):
    """The files with any of these values in them."""
    files = (file for file in folder.rglob("*") if file.is_file())
    return sorted(
        file.name for file in files if any(str(one).encode() in file.read_bytes() for one in values)
    )


def with_a_secret(folder, properties=None, **settings):
    table = create(folder, properties=PLAIN | (properties or {}), **settings)
    table.append(rows(*OTHERS, (KEY, 1, "secret")))
    assert holding(folder, "secret")
    return table


def fail_to_commit(monkeypatch, write):
    """As a server that dies with its files written."""
    with monkeypatch.context() as patches:
        patches.setattr(InflightCommit, "close", lambda _: None)
        patches.setattr(InflightCommit, "commit", Mock(side_effect=SystemExit))
        with pytest.raises(SystemExit):
            write()


@both_types
@all_versions
def test_no_version_is_left(tmp_path, type, version):
    by_key = (type == "cow") == (version == 8)
    which = {"keys": [(str(KEY), None)]} if by_key else {"filter": "v = 'secret'"}
    features = {"hoodie.table.cdc.enabled": "true", "hoodie.metadata.enable": str(version != 8)}
    table = with_a_secret(tmp_path, features, type=type, table_version=version)
    table.upsert(rows((KEY, 2, "another version")))
    table.cluster(sort_by="id")
    last = table.upsert(rows((KEY, 3, "secret")))

    traces = KEY, "secret", "another version"
    files = holding(tmp_path, *traces)
    planned = table.erase(**which, dry_run=True)
    assert (counts(planned), planned.requested_time) == ((0, 0, 1), None)
    assert (holding(tmp_path, *traces), planned.num_files) == (files, len(files))

    result = table.erase(**which)
    assert (counts(result), result.num_files) == ((0, 0, 1), len(files))
    assert result.earliest_retained == result.requested_time
    assert holding(tmp_path, *traces) == []
    assert read(table) == read(Table.open(tmp_path / "t")) == OTHERS
    assert read(table, query="incremental", start=last.completion_time) == []
    with pytest.raises(HistoryExpiredError):
        read(table, as_of=last.requested_time)
    assert table.verify().findings == ()


@both_types
@pytest.mark.parametrize("key", ["id", ()])
def test_rows_that_were_deleted_before_go_with_their_tombstones(tmp_path, type, key):
    table = with_a_secret(tmp_path, {"hoodie.table.cdc.enabled": "true"}, type=type, key=key)
    ((record_key,),) = read(table, columns=["_hoodie_record_key"], filter="v = 'secret'")
    table.delete_where("v = 'secret'")
    assert counts(table.erase(keys=[(record_key, None)])) == (0, 0, 0)
    assert holding(tmp_path, record_key, "secret") == []
    assert read(table) == OTHERS


@both_types
def test_a_row_that_no_longer_matches_stays_without_its_past(tmp_path, type):
    table = with_a_secret(tmp_path, type=type)
    table.upsert(rows((KEY, 2, "harmless")))
    assert counts(table.erase("v = 'secret'")) == (0, 0, 0)
    assert holding(tmp_path, "secret") == []
    assert read(table) == [*OTHERS, (KEY, 2, "harmless")]


def test_a_change_log_that_outlived_the_data_files_is_found(tmp_path):
    table = with_a_secret(tmp_path, {"hoodie.table.cdc.enabled": "true"}, type="cow")
    table.delete_where("v = 'secret'")
    table.clean(retain_commits=1)
    assert table.erase("v = 'secret'").num_files == 1
    assert holding(tmp_path, KEY, "secret") == []


def test_if_nothing_matches_nothing_is_lost(tmp_path):
    table = with_a_secret(tmp_path, type="cow")
    table.delete_where("id = 1")
    timeline, files = table.timeline(), holding(tmp_path, "two")
    result = table.erase("v = 'absent'")
    assert (result.requested_time, result.num_files, result.earliest_retained) == (None, 0, None)
    assert (table.timeline(), holding(tmp_path, "two")) == (timeline, files)


@pytest.mark.parametrize(("global_keys", "left"), [(False, ["b"]), (True, [])])
def test_a_key_means_what_it_does_in_the_table(tmp_path, global_keys, left):
    layout = {"partition_by": "p", "global_keys": global_keys}
    table = create(tmp_path, PARTITIONED, properties=PLAIN, **layout)
    for partition in "ab":
        table.upsert(rows((KEY, 1, "", partition), schema=PARTITIONED))
    table.erase(keys=[(str(KEY), "p=a")])
    assert [row[3] for row in read(table)] == left
    assert len(holding(tmp_path, KEY)) == len(left)


def test_orphan_files_go_and_cost_no_history(tmp_path):
    with_a_secret(tmp_path / "other")
    (source,) = tmp_path.glob("other/t/*.parquet")
    table = create(tmp_path, type="cow")
    first = table.upsert(rows(*OTHERS))
    table.delete_where("id = 1")
    shutil.copy(source, tmp_path / "t" / "whole-0_0-0-0_29990101000000000.parquet")
    (tmp_path / "t" / "torn-0_0-0-0_29990101000000000.parquet").write_bytes(
        source.read_bytes()[:-9]
    )
    assert table.erase("v = 'secret'").num_files == 2
    assert holding(tmp_path / "t", "secret") == []
    assert read(table, as_of=first.requested_time) == OTHERS


def test_only_the_staged_parts_that_hold_the_rows_go(tmp_path):
    table = with_a_secret(tmp_path)
    table.begin("load")
    harmless = table.stage("load", "upsert", rows((3, 1, "three")))
    doomed = [table.stage("load", "upsert", rows(row)) for row in [(KEY, 2, ""), (4, 1, "secret")]]
    assert any('"load"' in warning for warning in table.erase("v = 'secret'").warnings)
    assert [file.stem for file in tmp_path.rglob("*.arrow")] == [harmless]
    with pytest.raises(NotFoundError, match="has no part"):
        table.commit("load", [harmless, *doomed])
    assert read(table) == OTHERS


def test_a_savepoint_blocks_it_only_if_it_keeps_the_rows(tmp_path):
    table = create(tmp_path, properties=PLAIN)
    table.upsert(rows(*OTHERS))
    table.savepoint()
    saved = table.upsert(rows((KEY, 1, "secret"))).requested_time
    table.savepoint()
    for dry_run in (True, False):
        with pytest.raises(InvalidRequestError, match=rf"savepoint.*\({saved}\)"):
            table.erase("v = 'secret'", dry_run=dry_run)
    assert len(read(table)) == 3
    table.remove_savepoint(saved)
    table.erase("v = 'secret'")
    assert holding(tmp_path, "secret") == []


@all_versions
def test_a_pending_write_blocks_it_until_that_is_dead(tmp_path, monkeypatch, version):
    table = with_a_secret(tmp_path, table_version=version)
    fail_to_commit(monkeypatch, lambda: table.upsert(rows((KEY, 2, "uncommitted"))))
    pending = table.timeline(pending=True)[-1].requested_time
    with pytest.raises(ConflictError, match=f"{pending} is pending"):
        Table.open(tmp_path / "t").erase("v = 'secret'")
    assert len(read(table)) == 3

    with Runtime(clock=lambda: datetime.now(UTC) + timedelta(minutes=5)) as later:
        Table.open(tmp_path / "t", runtime=later).erase("v = 'secret'")
    assert holding(tmp_path, KEY, "uncommitted") == []


def test_the_cache_forgets_the_table(tmp_path):
    with Runtime() as runtime:
        table = with_a_secret(tmp_path, runtime=runtime)
        table.upsert(rows((KEY, 2, "secret")))
        read(table)
        assert runtime.memory.cache.nbytes > 0
        table.erase("v = 'secret'")
        assert runtime.memory.cache.nbytes == 0


def test_a_repeat_with_the_same_id_spares_newer_rows_and_history(tmp_path):
    table = with_a_secret(tmp_path, type="cow")
    first = table.erase("v = 'secret'", request_id="forget")
    back = table.upsert(rows((KEY, 2, "secret")))
    table.delete_where("id = 1")
    again = table.erase("v = 'secret'", request_id="forget")
    assert (again.duplicate, again.requested_time) == (True, first.requested_time)
    assert read(table, as_of=back.requested_time) == [*OTHERS, (KEY, 2, "secret")]


@pytest.mark.parametrize("name", ["cdc_v9", "archived_v6", "archived_v9", "pending_compaction_v9"])
def test_tables_that_spark_wrote(tmp_path, name):
    written = foreign.unpack(name, tmp_path)
    table, everything = Table.open(written.path), records(written.snapshot.select(["id"]))
    condition = f"id = {everything[0]['id']}"
    assert table.erase(condition).num_deletes == 1
    assert records(table.scan(columns=["id"])) == everything[1:]
    assert table.erase(condition, dry_run=True).num_files == 0
    assert table.verify().findings == ()
