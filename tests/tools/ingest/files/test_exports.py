"""Folders of files, and what `export` and `read` write, loaded again."""

import csv
import io
import random
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import hudi_flight
from hudi_flight.protocol.requests import ExportRequest
from hudi_flight_server.core.export.destination import ExportDestination
from hudi_flight_server.core.export.job import ExportJob
from hudi_flight_server.core.export.text import CsvWriter
from hudi_flight_tools.ingest.errors import LoadError
from hudi_flight_tools.ingest.options import FileOptions
from hudi_flight_tools.ingest.sources.files.input_files import open_input_files
from hudi_flight_tools.ingest.sources.files.input_reader import InputReader, TableRules
from tests.support.command import run, run_for_output
from tests.support.server import name, warehouse, wire
from tests.tools.ingest.files.passes import read_all

__all__ = ["name", "warehouse", "wire"]

PIECES = [*"''==+-@ \t\r\n,;\"1aé/%\\", "007", "Total", "NULL", "b", "%2F"]
SHOPS = ["007", "7", "", None, " a/b=c ", "50%", "%41", "é\n", "..", "__HIVE_DEFAULT_PARTITION__"]


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def loaded(*patterns, table=None, **settings):
    with open_input_files(patterns) as files:
        return read_all(InputReader(files, FileOptions(**settings), TableRules(table or {})))[0]


def export(rows, **options):
    with ExportJob(
        ExportRequest(table="", to="", **options), ExportDestination("out", "", {})
    ) as job:
        job.add(rows.to_batches()[0])
        job.commit("now")


def as_csv(rows, **options):
    writer = CsvWriter(**options)
    return b"".join([writer.header(rows.column_names), writer.lines(rows.to_batches()[0].columns)])


def types_of(rows):
    return dict(zip(rows.column_names, rows.schema.types, strict=True))


def save(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(content)


@pytest.mark.parametrize("seed", range(30))
def test_any_text_is_inert_in_a_spreadsheet_and_comes_back(seed):
    chance = random.Random(seed)

    def text():
        return "".join(chance.choices(PIECES, k=chance.randrange(4)))

    names = "abc"[: seed % 3 + 1]
    rows = pa.table(
        {n: [chance.choice([text(), text(), n, None]) for _ in range(80)] for n in names}
    )
    export(rows, format="csv")
    (path,) = Path("out").iterdir()
    for line in csv.reader(io.StringIO(path.read_bytes().decode(), newline="")):
        for cell in line:
            if cell.lstrip().startswith(tuple("=+-@")):
                float(cell.replace(",", ""))
    assert loaded("out", block_bytes=40 + seed * 20) == rows
    assert loaded("out", table=types_of(rows)) == rows
    path.rename("renamed.csv")
    assert loaded("renamed.csv", unescape_formulas=True if len(names) == 1 else None) == rows


def test_an_export_is_read_with_no_guesses(read):
    rows = pa.table(
        {
            "label": ["kg", None, "x", "Total"],
            "digits": ["g", None, "1", "1"],
            "codes": ["1", None, " 2 ", "NA"],
            "days": ["01/02/2026", None, None, None],
            "fare": [None, None, 1.234, 1.234],
        }
    )
    assert read(as_csv(rows)) == rows
    assert read(as_csv(rows) * 2) == pa.concat_tables([rows] * 2)
    assert not read.notes
    times = pa.table({"day": [date.max], "at": [datetime(2026, 3, 15, tzinfo=UTC)], "on": [True]})
    assert read(as_csv(times)) == times


def test_other_files_keep_their_apostrophes(read):
    rows = pa.table({"id": [1, 2], "text": ["'=1+1", "'-' is a sign"]})
    by_arrow = io.BytesIO()
    pyarrow.csv.write_csv(rows, by_arrow)
    files = [by_arrow.getvalue(), as_csv(rows, escape_formulas=False)]
    for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC):
        text = io.StringIO()
        lines = [rows.column_names, *zip(*rows.to_pydict().values(), strict=True)]
        csv.writer(text, quoting=quoting, lineterminator="\n").writerows(lines)
        files.append(text.getvalue())
    for content in files:
        assert read(content) == rows
        assert "is kept as it is" in read.notes
        assert read(content, unescape_formulas=True)["text"][0].as_py() == "=1+1"
    assert read("text\n'=1\n")["text"].to_pylist() == ["'=1"]


@pytest.mark.parametrize("content", ['v\n"\'=1"\n', '"id",v\nx,\'=1\n'])
def test_a_file_that_may_be_an_export_needs_the_flag(read, content):
    with pytest.raises(LoadError, match=r"line 2: .*--no-unescape-formulas"):
        read(content)
    assert read(content, unescape_formulas=False)["v"].to_pylist() == ["'=1"]
    assert read(content, unescape_formulas=True)["v"].to_pylist() == ["=1"]


def test_every_command_escapes_and_counts(wire, name):
    rows = pa.table({"id": [1, 2, 3], "v": ["=1+1", "-5", "'@a"]})
    with hudi_flight.connect(wire.url) as db:
        db.create_table(name, rows, key="id")
        for number, line in enumerate([f"read {name}", f"sql 'FROM {name}'"]):
            result = run(f"{line} --format csv --url {wire.url}")
            assert result.stdout == '"id",v\n1,"\'=1+1"\n2,"-5"\n3,"\'\'@a"\n'
            assert "keeps 2 cells as text" in result.stderr
            raw = run(f"{line} --format csv --no-escape-formulas --url {wire.url}")
            assert raw.output == '"id","v"\n1,"=1+1"\n2,"-5"\n3,"\'@a"\n'
            run(f"load {name}_{number} --create --url {wire.url}", input=result.stdout)
            assert db.table(f"{name}_{number}").scan().to_arrow().to_pydict() == rows.to_pydict()
    assert "keeps 2 cells" in run(f"export {name} out --format csv --url {wire.url}").stderr


@pytest.mark.parametrize("format", ["parquet", "feather", "csv", "json"])
def test_partitions_come_back(format):
    count = len(SHOPS)
    rows = pa.table(
        {
            "id": range(count),
            "shop": SHOPS,
            "_n": [-1, None] * (count // 2),
            "day": [date(2026, 3, 15), date.max] * (count // 2),
            "at": [datetime(2026, 3, 15, 1, 2, 3, 400)] * count,
            "on": [True] * count,
            "rate": [1.234] * count,
        }
    )
    export(rows, format=format, partition_by=rows.column_names[1:])
    for pattern in ("out", "out/*", "out/**", f"out/**/*.{format}"):
        assert loaded(pattern).sort_by("id") == rows
    assert loaded("out", table=types_of(rows)).sort_by("id") == rows


@pytest.mark.parametrize("format", ["parquet", "feather"])
def test_partitions_keep_their_types_in_files_that_have_types(format):
    rows = pa.table(
        {
            "id": [1],
            "shop": ["7"],
            "n": pa.array([7], pa.int32()),
            "none": pa.array([None], pa.date32()),
            "price": [Decimal("1.50")],
            "at": [datetime(2026, 3, 15, tzinfo=UTC)],
        }
    )
    export(rows, format=format, partition_by=rows.column_names[1:])
    assert loaded("out") == rows


def test_a_table_goes_out_and_comes_back(wire, name):
    rows = pa.table({"id": range(len(SHOPS)), "shop": SHOPS})
    with hudi_flight.connect(wire.url) as db:
        table = db.create_table(name, rows, key="id")
        run_for_output(f"export {name} out --partition-by shop --url {wire.url}")
        run_for_output(f"load {name} out/**/*.parquet --url {wire.url}")
        assert table.scan().to_arrow().sort_by("id").to_pydict() == rows.to_pydict()


def test_what_is_no_data_is_passed_over():
    save("in/a=1/part-0.csv", "id\n1\n")
    for path in ("_SUCCESS", "a=1/.part-0.csv.crc", "_committed_12", "_temporary/0/a=1/x.csv"):
        save(f"in/{path}", "id\n2\n")
    save("in/a=1/part-1.csv", "")
    for patterns in (
        ["in"],
        ["in/*"],
        ["in/_SUCCESS", "in/_temporary", "in/a=1"],
        ["in/**/*0.csv"],
    ):
        assert loaded(*patterns).to_pylist() == [{"id": 1, "a": 1}]


def test_a_glob_enters_no_other_folders_than_partitions():
    save("in/a.csv", "id\n1\n")
    save("in/done/a.csv", "id\n2\n")
    assert loaded("in/*").to_pylist() == [{"id": 1}]


def test_a_column_of_the_file_comes_before_its_folder():
    Path("in/day=2026").mkdir(parents=True)
    pq.write_table(pa.table({"Day": [date(2026, 3, 15)]}), "in/day=2026/x")
    assert loaded("in").to_pylist() == [{"Day": date(2026, 3, 15)}]


def test_a_folder_that_the_table_lacks_is_left_out_only_if_all_files_share_it():
    table = {"id": pa.int64()}
    save("run=1/a.csv", "id\n1\n")
    save("run=2/a.csv", "id\n2\n")
    assert loaded("run=1/a.csv", table=table).to_pylist() == [{"id": 1}]
    with pytest.raises(LoadError, match='the table has no column "run"'):
        loaded(".", table=table)


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("n=x/a.csv", r'n=x/a.csv: in column "n", "x" is not a number'),
        ("n=%FF/a.csv", "not UTF-8"),
        ("t/.hoodie/hoodie.properties", "belongs to a table"),
        ("t/_delta_log/0.json", "belongs to a table"),
    ],
)
def test_folders_that_are_refused(path, message):
    save(path, "id\n1\n")
    with pytest.raises(LoadError, match=message):
        loaded(".", table={"id": pa.int64(), "n": pa.int64()})
