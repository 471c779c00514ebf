import shutil
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import numpy as np
import pytest

from hudi_flight_engine import Table
from hudi_flight_engine.errors import CorruptError
from hudi_flight_engine.metadata.files_partition import listing_changes
from hudi_flight_engine.metadata.metadata_table import MetadataTable
from hudi_flight_engine.services.verify import checks
from tests.support import foreign
from tests.support.server import trips

LAYOUT = {"key": "id", "partition_by": "city", "ordering": "ts"}
WITH_METADATA = {"hoodie.metadata.enable": "true"}


def make(folder, **settings):
    """Two partitions, with a log in `city=sf`."""
    table = Table.create(folder, trips().schema, **LAYOUT, **settings)
    table.upsert(trips((1, "sf", 1, 1.0), (2, "sf", 1, 2.0), (3, "nyc", 1, 3.0)))
    table.upsert(trips((1, "sf", 2, 1.5)))
    assert table.verify().ok
    table.scan().to_arrow()  # what is cached must not hide damage
    return table


def found(table):
    return [(finding.kind, finding.path) for finding in table.verify().findings]


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def flip_middle(file):
    data = bytearray(file.read_bytes())
    middle = data.index(b"PAR1") + 30
    data[middle : middle + 40] = bytes(byte ^ 0xFF for byte in data[middle : middle + 40])
    file.write_bytes(data)


@pytest.mark.parametrize("name", foreign.NAMES)
def test_tables_of_spark_are_sound_and_stay_as_they_are(tmp_path, name):
    fixture = foreign.unpack(name, tmp_path)
    before = contents(tmp_path)
    report = Table.open(fixture.path).verify()
    assert (report.findings, report.warnings, report.ok) == ((), (), True)
    assert report.num_rows == fixture.snapshot.num_rows
    assert contents(tmp_path) == before


@pytest.mark.parametrize(("kind", "version"), [("mor", 6), ("mor", 9), ("cow", 8)])
def test_a_busy_writer_causes_no_finding(tmp_path, kind, version):
    def write():
        for ts in range(3, 18):
            table.upsert(trips((1, "sf", ts, 0.0), (ts + 1, f"c{ts % 4}", ts, 0.0)))
            if ts % 5 == 0:
                table.compact()
                table.overwrite(trips((3, "nyc", ts, 0.0)))

    table = make(tmp_path, type=kind, table_version=version, properties=WITH_METADATA)
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(write)
        while not writing.done():
            assert found(table) == []
    writing.result()
    assert found(table) == []


@pytest.mark.parametrize("version", [6, 9])
@pytest.mark.parametrize("pattern", ["*.parquet", ".*.log.*"])
@pytest.mark.parametrize(
    ("kind", "damage"),
    [
        ("missing_file", lambda file: file.unlink()),
        ("wrong_size", lambda file: file.write_bytes(file.read_bytes()[:-9])),
        ("unreadable", lambda file: file.write_bytes(bytes(file.stat().st_size))),
    ],
)
def test_a_damaged_file_is_named_once(tmp_path, version, pattern, kind, damage):
    table = make(tmp_path, table_version=version, properties=WITH_METADATA)
    (file,) = (tmp_path / "city=sf").glob(pattern)
    damage(file)
    assert found(table) == [(kind, f"city=sf/{file.name}")]
    assert table.verify().num_rows == 1


@pytest.mark.parametrize("pattern", ["*.parquet", ".*.log.*"])
def test_damage_inside_parquet_pages_is_found(tmp_path, pattern):
    table = make(tmp_path)
    (file,) = (tmp_path / "city=sf").glob(pattern)
    flip_middle(file)
    assert found(table) == [("unreadable", f"city=sf/{file.name}")]


def test_a_lost_file_of_the_past_is_found(tmp_path):
    table = make(tmp_path)
    (file,) = (tmp_path / "city=sf").glob("*.parquet")
    table.compact()
    file.unlink()
    assert found(table) == [("missing_file", f"city=sf/{file.name}")]


@pytest.mark.parametrize(
    ("pattern", "rename"),
    [
        ("*.parquet", lambda name: f"copy-{name}"),
        ("*.parquet", lambda name: "part-0000.parquet"),
        ("*.parquet", lambda name: "f_0-0-0_20010101000000000.parquet"),
        ("*.parquet", lambda name: "f_0-0-0_29990101000000000.parquet"),
        (".*.log.*", lambda name: name.replace(".log.1", ".log.7")),
    ],
)
def test_an_orphan_file_is_found(tmp_path, pattern, rename):
    table = make(tmp_path)
    (file,) = (tmp_path / "city=sf").glob(pattern)
    shutil.copy(file, file.with_name(rename(file.name)))
    (tmp_path / "city=sf" / "notes.txt").write_text("harmless")
    assert found(table) == [("stray_file", f"city=sf/{rename(file.name)}")]


def test_a_missing_partition_marker_is_found(tmp_path):
    table = make(tmp_path)
    (tmp_path / "city=sf" / ".hoodie_partition_metadata").unlink()
    assert found(table) == [("missing_partition_marker", "city=sf/.hoodie_partition_metadata")]


def test_a_damaged_commit_is_a_finding(tmp_path):
    table = make(tmp_path)
    commit = max(tmp_path.glob(".hoodie/timeline/*.deltacommit"))
    commit.write_bytes(b"junk")
    (finding,) = table.verify().findings
    assert finding.kind == "unreadable"
    assert commit.name in finding.message


@pytest.mark.parametrize("pattern", ["files/.*.log.*", ".hoodie/timeline/*.deltacommit"])
def test_a_metadata_table_that_lost_a_commit_is_found(tmp_path, pattern):
    table = make(tmp_path, properties=WITH_METADATA)
    max((tmp_path / ".hoodie" / "metadata").glob(pattern)).unlink()
    assert table.verify().totals == {"metadata_table": 1}


def test_rows_that_cannot_be_merged_here_are_a_finding(tmp_path):
    table = make(tmp_path)
    with (tmp_path / ".hoodie" / "hoodie.properties").open("a") as properties:
        properties.write("hoodie.table.partial.update.mode=GUESS\n")
    report = table.verify()
    assert (report.ok, report.totals, report.num_rows) == (False, {"unsupported": 1}, 1)
    assert "GUESS" in report.findings[0].message


def test_a_table_with_no_rows_and_a_damaged_schema_is_not_ok(tmp_path):
    table = Table.create(tmp_path, trips().schema, table_version=6)
    (commit,) = tmp_path.glob(".hoodie/*.deltacommit")
    commit.write_text(commit.read_text().replace("fields", "fjelds"))
    with pytest.raises(CorruptError):
        Table.open(tmp_path).scan()
    assert table.verify().totals == {"unreadable": 1}


def test_a_metadata_table_that_lists_other_files_is_found(tmp_path):
    table = make(tmp_path, properties=WITH_METADATA)
    (file,) = (tmp_path / "city=nyc").glob("*.parquet")
    state, time = table._context.current(), file.stem.rpartition("_")[2]
    ghost = f"ghost_0-0-0_{time}.parquet"
    metadata = MetadataTable(state.storage)
    view = metadata.begin_instant(state.config, state.timeline, time, with_indexes=False)
    changes = listing_changes({"city=nyc": {ghost: 9}}, {})
    metadata.record_instant(view, time, changes, lambda: datetime.now(UTC))
    assert ("metadata_table", f"city=nyc/{file.name}") in found(table)
    assert ("metadata_table", f"city=nyc/{ghost}") in found(table)


@pytest.mark.parametrize(
    ("global_keys", "expected"), [(False, [("city=sf", "2")]), (True, [(None, "2"), (None, "3")])]
)
def test_duplicates_are_found_where_keys_must_be_unique(tmp_path, global_keys, expected):
    table = make(tmp_path, global_keys=global_keys)
    table.append(trips((2, "sf", 1, 0.0), (3, "sf", 1, 0.0)))
    assert [(finding.path, finding.key) for finding in table.verify().findings] == expected


def test_keys_with_one_hash_are_not_duplicates(tmp_path, monkeypatch):
    monkeypatch.setattr(checks, "hash_strings", lambda keys: np.zeros(len(keys), np.uint64))
    assert found(make(tmp_path)) == []


def test_findings_are_bounded_and_totals_are_not(tmp_path):
    table = make(tmp_path)
    table.append(trips(*[(key, city, 1, 0.0) for key in range(150) for city in "aabb"]))
    report = table.verify()
    assert (len(report.findings), report.totals) == (100, {"duplicate_key": 300})
