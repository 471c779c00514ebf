"""The parts of a scan: one snapshot, in any process, with no secret in a pickle."""

import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import pyarrow as pa
import pytest

import hudi_flight
from hudi_flight import InvalidRequestError, ScanPart, UnauthenticatedError
from hudi_flight_engine.read import plan
from tests.support.access import make_token, write_users
from tests.support.server import serving, trips, tuples


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(plan, "_MIN_SPLIT_BYTES", 1)


def copied(parts):
    return pickle.loads(pickle.dumps(parts))


def read(parts):
    return tuples(pa.concat_tables(part.to_arrow() for part in parts))


def test_another_process_reads_the_snapshot_of_the_scan(connect, table):
    with connect() as db:
        scan = db.table(table.name).scan(columns=["id", "fare"], filter="id > 1")
        expected = tuples(scan.to_arrow())
        table.upsert(trips((2, "sf", 2, 0.0), (4, "rome", 1, 40.0)))
        parts = scan.split()
    assert len(parts) == 2
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert tuples(pa.concat_tables(pool.map(ScanPart.to_arrow, parts))) == expected
    assert expected == [(2, 20.0), (3, 30.0)]


def test_a_part_is_read_in_every_form(table):
    (part,) = copied(table.scan(columns=["id"], filter="city = 'nyc'").split())
    assert part.to_pandas()["id"].tolist() == part.to_polars()["id"].to_list() == [3]
    assert tuples(pa.table(part)) == tuples(pa.Table.from_batches(part.to_batches())) == [(3,)]


def test_limits_changes_and_empty_tables_split_too(db, table):
    assert len(read(table.scan(limit=2).split())) == 2
    changes = table.changes(start=table.scan().checkpoint, end=table.delete("id > 1"))
    assert sorted(read(changes.split())) == sorted(tuples(changes.to_arrow())) != []
    (part,) = copied(db.create_table(f"{table.name}_empty", table.schema).scan().split())
    assert part.to_arrow().equals(table.schema.empty_table())


def test_parts_see_the_writes_of_their_transaction(db, table):
    with db.transaction():
        table.upsert(trips((4, "rome", 1, 40.0)))
        assert read(copied(table.scan(columns=["id"]).split())) == [(1,), (2,), (3,), (4,)]


def test_a_relative_folder_is_found_from_anywhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with hudi_flight.connect("here") as db:
        parts = db.create_table("t", {"id": [1]}).scan().split()
    monkeypatch.chdir(tmp_path.parent)
    assert read(copied(parts)) == [(1,)]


def test_a_token_is_pickled_only_when_asked(tmp_path, monkeypatch):
    monkeypatch.delenv("HUDI_FLIGHT_TOKEN", raising=False)
    users, token = write_users(tmp_path / "users.toml", ada={"*": "admin"}), make_token("ada")
    with (
        serving(tmp_path / "w", token_file=users) as wire,
        hudi_flight.connect(wire.url, token=token) as db,
    ):
        scan = db.create_table("t", {"id": [1]}).scan()
        parts = scan.split()
        assert token.encode() not in pickle.dumps(parts)
        assert read(parts) == read(copied(scan.split(with_credentials=True))) == [(1,)]
        with pytest.raises(UnauthenticatedError, match="HUDI_FLIGHT_TOKEN"):
            read(copied(parts))
        monkeypatch.setenv("HUDI_FLIGHT_TOKEN", token)
        assert read(copied(copied(parts))) == [(1,)]


def test_storage_options_are_pickled_only_when_asked(tmp_path):
    with hudi_flight.connect(tmp_path, storage_options={"secret": "s3cret"}) as db:
        scan = db.create_table("t", {"id": [1]}).scan()
        with pytest.raises(InvalidRequestError, match="with_credentials"):
            pickle.dumps(scan.split())
        assert read(copied(scan.split(with_credentials=True))) == [(1,)]
