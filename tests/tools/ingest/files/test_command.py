"""`hudi-flight load` against a server."""

import gzip
import json
from datetime import date, datetime
from pathlib import Path

import pytest
from typer.testing import CliRunner

import hudi_flight
from hudi_flight_tools.cli import app
from tests.support.server import name, warehouse, wire

__all__ = ["name", "warehouse", "wire"]

TRIPS = "Trip ID,City,Fare\n1,sf,10.5\n2,nyc,20\n"
CREATE = ("--create", "--key", "Trip ID", "--partition-by", "city")


@pytest.fixture(scope="module")
def db(wire):
    with hudi_flight.connect(wire.url) as connection:
        yield connection


@pytest.fixture
def load(wire, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, input=None, code=0):
        line = ["load", name, *arguments, "--url", wire.url]
        result = CliRunner().invoke(app, line, input=input, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result.output

    return run


def rows(db, name):
    return sorted(tuple(row.values()) for row in db.table(name).scan().to_arrow().to_pylist())


def test_files_make_a_table_in_one_commit(load, db, name):
    Path("a [1].csv").write_text(TRIPS)
    Path("b.csv.gz").write_bytes(gzip.compress(b"fare;trip id;city\n1,5;3;sf\n"))
    output = load("a [1].csv", "*.gz", "./b.csv.gz", *CREATE, "--message", "first")
    assert f"Loaded 3 rows into the new table {name}: 3 inserted, 0 updated." in output
    assert rows(db, name) == [(1, "sf", 10.5), (2, "nyc", 20.0), (3, "sf", 1.5)]
    (commit,) = [one for one in db.table(name).history() if one.num_inserts]
    assert commit.message == "first"


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], [(1, "sf", 9.0), (2, "nyc", 20.0), (3, "sf", 1.0)]),
        (
            ["--operation", "append"],
            [(1, "sf", 9.0), (1, "sf", 10.5), (2, "nyc", 20.0), (3, "sf", 1.0)],
        ),
        (["--operation", "overwrite", "--yes"], [(1, "sf", 9.0), (2, "nyc", 20.0)]),
        (["--operation", "overwrite_table", "--yes"], [(1, "sf", 9.0)]),
    ],
)
def test_operations(load, db, name, flags, expected):
    load(*CREATE, input=TRIPS + "3,sf,1\n")
    load("-", *CREATE, *flags, input='{"trip_id": 1, "city": "sf", "fare": 9}')
    assert rows(db, name) == expected


def test_a_fault_in_the_last_line_commits_nothing(load, db, name):
    Path("a.csv").write_text(TRIPS)
    Path("b.csv").write_text(TRIPS + "3,sf\n")
    assert "b.csv, line 4: the row has 2 fields" in load("*.csv", *CREATE, code=1)
    assert name not in db.table_names()
    load("a.csv", *CREATE)
    history = db.table(name).history(pending=True)
    Path("b.csv").write_text(TRIPS + "3,sf,free\n")
    for flags in ([], ["--dry-run"]):
        assert 'b.csv, line 4: in column "fare", "free"' in load("*.csv", *flags, code=1)
    assert db.table(name).history(pending=True) == history


def test_a_wrong_guess_leaves_nothing_behind(load, db, name):
    Path("a.csv").write_text("id\n7\n")
    Path("b.csv").write_text("id\n007\n")
    load("a.csv", "b.csv", "--create")
    assert rows(db, name) == [("007",), ("7",)]


def test_unknown_columns(load, db, name):
    load(*CREATE, input=TRIPS)
    more = "trip_id,city,fare,Tip\n1,sf,1,2\n"
    assert "--schema-strategy merge" in load(input=more, code=1)
    assert 'column "Tip" is left out' in load("--drop-unknown-columns", input=more)
    load("--schema-strategy", "merge", input=more)
    assert rows(db, name) == [(1, "sf", 1.0, 2), (2, "nyc", 20.0, None)]


def test_a_dry_run_shows_and_writes_nothing(load, db, name, tmp_path):
    content = "Report\n\nid;price\n1;2,5\n"
    output = load("--create", "--dry-run", "--column-type", "price=decimal(9,2)", input=content)
    assert "delimiter ';', header line 3, decimal ','" in output
    assert "price  decimal(9,2)  2.50" in output
    assert name not in db.table_names()
    line = ["load", "t", "--create", "--dry-run", "--json", "--warehouse", str(tmp_path / "new")]
    summary = json.loads(CliRunner().invoke(app, line, input=content).output)
    assert summary["columns"][1] == {"name": "price", "type": "double"}
    assert (summary["num_rows"], summary["created"]) == (1, False)
    assert not (tmp_path / "new").exists()


def test_text_in_a_file_cannot_drive_the_terminal(load):
    output = load("--create", "--dry-run", input="a\x9b,b\n\x1b[2J,\x07\n")
    assert not set(output) & set("\x1b\x9b\x07")
    assert "\\x1b[2J" in output


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        ([], 4, "--create makes the table"),
        (["nothing*.csv"], 1, "no file matches"),
        (["--operation", "overwrite_table"], 2, "give --yes"),
        (["."], 1, "no file with data in ."),
        (["--create", "--key", "id"], 1, 'no key column "id", only trip_id, city, fare'),
        (["--create", "--operation", "upsert"], 1, "needs a table with a key"),
        (["--create", "--rename", "town=x"], 1, '--rename names "town"'),
        (["--create", "--column-type", "fair=int"], 1, '--column-type names "fair"'),
        (["--column-type", "fare=money"], 2, "money"),
        (["--encoding", "base64"], 2, "--encoding"),
        (["--timezone", "Mars/Base"], 2, "--timezone"),
        (["--delimiter", "ab"], 2, "--delimiter"),
    ],
)
def test_mistakes(load, db, name, flags, code, message):
    assert message in load(*flags, input=TRIPS, code=code)
    assert name not in db.table_names()


def test_the_key_of_a_table_cannot_be_changed(load):
    load(*CREATE, input=TRIPS)
    assert "its --key is trip_id" in load("--create", "--key", "city", input=TRIPS, code=1)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "first",
    ["id,v\n1.0,a\n2.00,a\n", "id;v\n1,0;a\n2,0;a\n", '{"id":1.0,"v":"a"}\n{"id":2.0,"v":"a"}'],
)
def test_a_whole_key_is_the_same_with_a_point(load, db, name, first, order):
    for content in [first, "id,v\n1,a\n"][::order]:
        load("--create", "--key", "id", input=content)
    assert rows(db, name) == [(1, "a"), (2, "a")]


def test_keys_that_repeat_are_counted_across_files(load, db, name):
    Path("a.csv").write_text("id,v\n1,a\n2,a\n1.0,b\n")
    Path("b.csv").write_text("id,v\n1,c\n2,c\n3,c\n")
    for flags in (["--create", "--key", "id"], [], ["--json"]):
        assert "3 rows repeat the key" in load("a.csv", "b.csv", *flags)
        assert rows(db, name) == [(1, "c"), (2, "c"), (3, "c")]


@pytest.mark.parametrize("operation", ["upsert", "overwrite", "overwrite_table", "append"])
@pytest.mark.parametrize(
    ("layout", "count"),
    [
        (["--key", "id"], 4),
        (["--key", "id,v"], 1),
        (["--key", "id", "--partition-by", "city"], 2),  # null and "" share a folder
        (["--key", "id", "--partition-by", "city", "--global-keys"], 4),
    ],
)
def test_a_dry_run_counts_repeated_keys_as_the_load_does(load, operation, layout, count):
    Path("a.csv").write_text('id,city,v\n1,sf,a\n1,oslo,b\n2,,a\n2,"",b\n')
    Path("b.csv").write_text("id,city,v\n1.0,sf,c\n2,sf,a\n3,sf,a\n")
    line = ["a.csv", "b.csv", "--create", *layout, "--operation", operation, "--yes", "--json"]
    new, real, known = (
        json.loads(load(*line, *flags))["warnings"] for flags in (["--dry-run"], [], ["--dry-run"])
    )
    assert new == real == known
    assert [int(text.split()[0]) for text in real] == [count] * (operation != "append")


@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
def test_an_empty_key_is_refused(load, flags):
    output = load("--create", "--key", "id", *flags, input='id,v\na,1\n"",2\n', code=1)
    assert 'the key ("id") is empty in row 1' in output


@pytest.mark.parametrize(
    "content",
    [
        '{"id": 1, "l": ["infinity", "2026-03-15"], "s": {"t": "-infinity"}}',
        'id,l,s\n1,"[""infinity"", ""2026-03-15""]","{""t"": ""-infinity""}"\n',
    ],
)
def test_infinity_is_read_inside_arrays_and_structs(load, db, name, content):
    db.sql(f"CREATE TABLE {name} (id INT, l ARRAY<DATE>, s STRUCT<t: TIMESTAMP_NTZ>)").read_all()
    load(input=content)
    assert rows(db, name) == [(1, [date.max, date(2026, 3, 15)], {"t": datetime.min})]


@pytest.mark.parametrize("flags", [[], ["--dry-run"], ["--operation", "overwrite", "--yes"]])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("trip_id,fare\n1,9\n", 'no partition column "city"'),
        ('{"trip_id":1,"fare":9}', 'line 1: the row lacks the partition column "city"'),
        ('{"trip_id":2,"city":null}\n{"trip_id":1}', "line 2: the row lacks the partition column"),
    ],
)
def test_an_absent_partition_is_no_null(load, db, name, content, message, flags):
    load(*CREATE, input=TRIPS)
    assert message in load(*flags, input=content, code=1)
    assert rows(db, name) == [(1, "sf", 10.5), (2, "nyc", 20.0)]


@pytest.mark.parametrize("number", ["1", "NaN"])  # the second is not read by Arrow
def test_an_absent_field_of_a_nested_partition_is_no_null(load, db, name, number):
    def row(key, at):
        return f'{{"id":{key},"x":{number},"at":{at}}}\n'

    load("--create", "--key", "id", "--partition-by", "at.city", input=row(1, '{"city":"sf"}'))
    output = load(input=row(2, '{"city":"sf"}') + row(1, "{}"), code=1)
    assert 'line 2: the row lacks the partition column "at.city"' in output
    assert "2 inserted" in load(input=row(2, '{"city":null}') + row(3, "null"))


def test_an_upsert_keeps_the_values_of_columns_that_the_input_lacks(load, db, name):
    load(*CREATE, input=TRIPS)
    Path("a.csv").write_text("trip_id,city\n1,sf\n3,sf\n")
    Path("b.csv").write_text("trip_id,city,fare\n2,nyc,\n")
    assert 'a.csv: it lacks the column "fare"' in load("*.csv", code=1)
    assert "stored rows keep their fare" in load("a.csv")
    assert rows(db, name) == [(1, "sf", 10.5), (2, "nyc", 20.0), (3, "sf", None)]
    load(input="trip_id,city,_hoodie_is_deleted\n1,sf,false\n3,sf,true\n")
    assert rows(db, name) == [(1, "sf", 10.5), (2, "nyc", 20.0)]
    load("*.csv", "--missing-columns", "null")
    assert rows(db, name) == [(1, "sf", None), (2, "nyc", None), (3, "sf", None)]


@pytest.mark.parametrize("number", ["1", "NaN"])  # the second is not read by Arrow
def test_an_absent_member_does_not_erase_a_stored_value(load, db, name, number):
    db.sql(
        f"CREATE TABLE {name} (id INT PRIMARY KEY, x DOUBLE, v STRING, s STRUCT<v: INT>)"
    ).close()
    load(input='{"id":2,"v":"old"}\n{"id":3,"v":"old"}\n{"id":4,"v":"old"}')
    first = f'{{"id":1,"x":{number},"v":"\\"v\\":null","s":null}}\n'
    lacking = first + '{"id":2,"x":null,"s":{"v":null}}\n'
    assert 'line 2: it lacks the column "v"' in load(input=lacking, code=1)
    load(
        input=first + '{"id":3,"x":null,"\\u0076" : null,"s":null}\n'
        '{"id":4,"_hoodie_is_deleted":true}'
    )
    assert [row[::2] for row in rows(db, name)] == [(1, '"v":null'), (2, "old"), (3, None)]
    load("--missing-columns", "null", input=lacking)
    assert rows(db, name)[1] == (2, None, None, {"v": None})


def test_with_global_keys_an_absent_partition_is_kept(load, db, name):
    load(*CREATE, "--global-keys", input=TRIPS)
    Path("a.csv").write_text("trip_id,fare\n1,9\n")
    Path("b.csv").write_text("trip_id,city,fare\n2,oslo,8\n")
    assert "a.csv, line 2: the row lacks the partition column" in load("*.csv", code=1)
    assert "nulls" not in load("a.csv")
    load("b.csv")
    assert rows(db, name) == [(1, "sf", 9.0), (2, "oslo", 8.0)]


def test_an_infinite_key_is_refused(load, db, name):
    db.sql(f"CREATE TABLE {name} (d DATE PRIMARY KEY, n INT)").read_all()
    output = load("--allow-lossy", input="d,n\n9999-12-31,1\ninfinity,2\n", code=1)
    assert "line 3" in output
    assert "a key must be exact" in output
