"""No file that may hold rows is passed over for its name, not even once its commit is archived."""

import shutil

import pytest

from hudi_flight_engine import Table
from hudi_flight_engine.commit import inflight
from hudi_flight_engine.errors import UnsupportedError
from hudi_flight_engine.format import file_names
from hudi_flight_engine.timeline import file_system_view
from tests.support.tables import (
    PARTITIONED,
    SHORT_TIMELINE,
    all_versions,
    create,
    forget_origin,
    read,
    rows,
)

ROWS = [(1, 1, "old", "a"), (2, 2, "new", "a"), (3, 3, "other", "b")]
BASE, LOG = "*.parquet", ".*.log.*"


def archived(folder, version=9, metadata=False):
    """Another engine's table. Only archived commits wrote the base file and the log of `a`."""
    properties = SHORT_TIMELINE | {"hoodie.metadata.enable": str(metadata)}
    table = create(
        folder, PARTITIONED, partition_by="p", table_version=version, properties=properties
    )
    table.upsert(rows((1, 1, "old", "a"), (2, 1, "old", "a"), schema=PARTITIONED))
    last = table.upsert(rows((2, 2, "new", "a"), schema=PARTITIONED))
    for ts in range(4):
        table.upsert(rows((3, ts, "other", "b"), schema=PARTITIONED))
    table.archive()
    assert table.timeline()[0].requested_time > last.requested_time
    forget_origin(folder)
    return folder / "t"


def only(path, pattern):
    (file,) = (path / "p=a").glob(pattern)
    return file


def with_token(monkeypatch, token):
    """Our own writer then names its base files as another would."""
    begin = inflight.InflightCommit.begin

    def beginning(self, *arguments):
        self.token = token
        begin(self, *arguments)

    monkeypatch.setattr(inflight.InflightCommit, "begin", beginning)


@all_versions
@pytest.mark.parametrize("metadata", [False, True])
def test_flinks_base_files_are_read_written_and_cleaned(tmp_path, monkeypatch, version, metadata):
    with monkeypatch.context() as patch:
        with_token(patch, "0-1-0-0")
        path = archived(tmp_path, version, metadata)
    flinks = only(path, "*_0-1-0-0_*")
    table = Table.open(path)
    assert read(table) == ROWS
    assert table.verify().ok
    assert table.upsert(rows(ROWS[0], schema=PARTITIONED)).num_updates == 1
    table.compact()
    table.clean(retain_commits=1)
    assert not flinks.exists()
    assert read(Table.open(path)) == ROWS


@all_versions
def test_flinks_logs_are_read(tmp_path, version):
    path = archived(tmp_path, version)
    log = only(path, LOG)
    log.rename(log.with_name(f"{log.name.rpartition('_')[0]}_0-1-0-0"))
    assert read(Table.open(path)) == ROWS


@pytest.mark.parametrize(("earlier", "later"), [("0-1-0", "0-1-0-0"), ("0-1-0-9", "0-1-0-10")])
def test_of_flinks_files_from_one_commit_the_last_counts(tmp_path, earlier, later):
    path = archived(tmp_path)
    base = only(path, BASE)
    base.with_name(base.name.replace("_0-0-0_", f"_{earlier}_")).write_bytes(b"not to be read")
    base.rename(base.with_name(base.name.replace("_0-0-0_", f"_{later}_")))
    assert read(Table.open(path)) == ROWS


@pytest.mark.parametrize(
    ("pattern", "old", "new"),
    [
        (BASE, "_0-0-0_", "_0-1-0-0-0_"),
        (BASE, "_0-0-0_", "_"),
        (BASE, ".parquet", ".vortex"),
        (LOG, ".log.1_", ".log.1_x"),
    ],
)
def test_any_other_form_is_refused_and_nothing_is_deleted(tmp_path, pattern, old, new):
    path = archived(tmp_path)
    warm = Table.open(path)
    warm.compact()
    file = min((path / "p=a").glob(pattern), key=lambda one: one.name.rpartition("_")[2])
    odd = file.rename(file.with_name(file.name.replace(old, new)))
    before = sorted(path.glob("p=*/*"))
    calls = [
        lambda: read(Table.open(path)),
        lambda: Table.open(path).upsert(rows(ROWS[0], schema=PARTITIONED)),
        warm.verify,
        lambda: warm.clean(retain_commits=1),
        lambda: warm.erase("id = 1"),
    ]
    for call in calls:
        with pytest.raises(UnsupportedError, match=f"p=a/{odd.name} is named like Hudi's"):
            call()
    assert sorted(path.glob("p=*/*")) == before


def test_a_partition_that_has_no_other_file_is_refused(tmp_path):
    path = archived(tmp_path)
    only(path, LOG).unlink()
    base = only(path, BASE)
    base.rename(base.with_name(base.name.replace("_0-0-0_", "_x_")))
    with pytest.raises(UnsupportedError, match="named like Hudi's"):
        read(Table.open(path))


def test_such_a_name_in_the_metadata_table_is_refused(tmp_path, monkeypatch):
    def parse_leniently(name):
        return file_names.parse_file_name(name.replace("_x_", "_0-0-0_"))

    with monkeypatch.context() as patch:
        with_token(patch, "x")
        patch.setattr(file_system_view, "parse_file_name", parse_leniently)
        table = create(tmp_path, properties=SHORT_TIMELINE | {"hoodie.metadata.enable": "true"})
        table.append(rows((1, 1, "v")))
        for number in range(4):
            table.alter(add={f"c{number}": PARTITIONED.field("p").type})
        assert table.archive().num_instants
    forget_origin(tmp_path)
    (file,) = (tmp_path / "t").glob(BASE)
    file.unlink()  # so that a listing could not be what refuses
    with pytest.raises(UnsupportedError, match=f"{file.name} is named like Hudi's"):
        read(Table.open(tmp_path / "t"))


def test_verify_reports_such_a_file_while_the_commits_still_name_every_file(tmp_path):
    table = create(tmp_path)
    time = table.upsert(rows((1, 1, "v"))).requested_time
    (tmp_path / f"t/.f-0_{time}.log.x").write_bytes(b"rows")
    assert table.verify().totals == {"stray_file": 1}


def test_checksums_and_other_programs_files_are_passed_over(tmp_path):
    path = archived(tmp_path)
    for file in only(path, BASE), only(path, LOG):
        for name in f".{file.name}.crc", f"._{file.name}", "_SUCCESS", "sales_2024_01.csv":
            shutil.copy(file, file.with_name(name))
    table = Table.open(path)
    assert read(table) == ROWS
    assert table.verify().ok
