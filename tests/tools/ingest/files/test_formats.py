"""JSON, Parquet and Arrow."""

import gzip
import json
import math
from datetime import date, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hudi_flight_engine.schema.column_types import parse_type
from hudi_flight_tools.ingest.errors import LoadError

RECORDS = [
    {"id": 1, "Order Date": "2026-03-15", "zip": "12", "tags": [], "at": {"zip code": None}},
    {"id": 2, "Order Date": None, "zip": 'é}{"\\', "tags": [1], "at": {"zip code": "007"}},
    {"id": 3, "zip": "NA", "tags": [2.5], "at": None, "late": True},
]
ROWS = pa.table(
    {
        "id": [1, 2, 3],
        "order_date": [date(2026, 3, 15), None, None],
        "zip": ["12", 'é}{"\\', "NA"],
        "tags": [[], [1.0], [2.5]],
        "at": [{"zip_code": None}, {"zip_code": "007"}, None],
        "late": [None, None, True],
    }
)
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]
FORMS = {
    "lines": "\n".join(LINES),
    "windows": ("\r\n  \r\n".join(LINES) + "\r\n").encode("utf-16"),
    "array": json.dumps(RECORDS),
    "indented array": json.dumps(RECORDS, indent=2),
    "indented objects": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "gzip": gzip.compress("\n".join(LINES).encode()),
}


def values(read, *literals, stated=None, **settings):
    lines = "".join(f'{{"v": {literal}}}\n' for literal in literals)
    return read(lines, table=stated and {"v": parse_type(stated)}, **settings)["v"].to_pylist()


def parquet(rows, **options):
    sink = pa.BufferOutputStream()
    pq.write_table(rows, sink, **options)
    return sink.getvalue().to_pybytes()


def arrow(rows, new_writer):
    sink = pa.BufferOutputStream()
    with new_writer(sink, rows.schema) as writer:
        writer.write_table(rows, 2)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("block_bytes", [16, 1 << 20])
def test_forms_of_json(read, form, block_bytes):
    assert read(FORMS[form], block_bytes=block_bytes) == ROWS
    types = dict(zip(ROWS.schema.names, ROWS.schema.types, strict=True))
    assert read(FORMS[form], table=types, block_bytes=block_bytes) == ROWS


@pytest.mark.parametrize("block_bytes", [12, 1 << 20])
@pytest.mark.parametrize(
    ("literals", "stated", "expected"),
    [
        (["1", "2.5", "Infinity"], None, [1.0, 2.5, math.inf]),
        (["1", "1.50", '"x"', "true"], None, ["1", "1.50", "x", "true"]),
        (["1", "123456789012345678901"], None, ["1", "123456789012345678901"]),
        (["9007199254740993", "0.5"], None, ["9007199254740993", "0.5"]),
        (['"2026-03-15"', '"NA"'], None, ["2026-03-15", "NA"]),
        (["{}", "null"], None, [[], None]),
        (["1234567890123456.78", '"1.5"'], "decimal(20,2)", [Decimal("1234567890123456.78"), 1.5]),
        (["12.0", '"13"', '""'], "int", [12, 13, None]),
        (
            ['{"a": 1, "b": null}', '{"c": 2}'],
            "map<string,int>",
            [[("a", 1), ("b", None)], [("c", 2)]],
        ),
        (['{"a": 1}', "[2]", "3.10"], "string", ['{"a": 1}', "[2]", "3.10"]),
    ],
)
def test_json_values(read, literals, stated, expected, block_bytes):
    assert values(read, *literals, stated=stated, block_bytes=block_bytes) == expected


@pytest.mark.parametrize("block_bytes", [12, 1 << 20])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"a": 1}\n\n{"a": 2,}\n', "line 3: it is not valid JSON"),
        ('{"a": 1}\n{"a": 2', "line 2: it is not valid JSON"),
        ('{"a": 1}\n{"a": 2, "a": 3}\n', "line 2: .*a name twice"),
        ('{"a": 1}\n[2]\n', "line 2: each row must be a JSON object"),
        ('{"a": [1]}\n{"a": 2}\n', "line 2: .*--column-type a=string"),
        ('{"a": {"b": 1}}\n{"a": {"b": "x"}}\n', "line 2: .*--column-type a=string"),
        ('{"a b": 1, "a_b": 2}\n', "line 1: .*--rename"),
        ('[{"a": 1},\n 2]', "line 2: each row must be a JSON object"),
        ('[{"a": 1},\n{"a": 2}', "line 2: the array never ends"),
        ('[{"a": 1},\n{"a": \n', "line 2: the object that starts here never ends"),
    ],
)
def test_broken_json(read, content, message, block_bytes):
    with pytest.raises(LoadError, match=f"^in.json, {message}"):
        read(content, name="in.json", block_bytes=block_bytes)


def test_columnar_files(read):
    sent = ROWS.rename_columns({"order_date": "Order Date"})
    sent = sent.set_column(2, "zip", sent["zip"].dictionary_encode())
    sent = sent.set_column(4, "at", pa.array([record["at"] for record in RECORDS]))
    sent = sent.append_column("__index_level_0__", pa.array([7, 8, 9]))
    files = [
        parquet(sent, row_group_size=2),
        gzip.compress(parquet(sent)),
        arrow(sent, pa.ipc.new_file),
        arrow(sent, pa.ipc.new_stream),
    ]
    assert read(*files) == pa.concat_tables([ROWS] * 4)


def test_columnar_files_of_other_schemas_are_united(read):
    narrow = pa.table({"a": pa.array([1], pa.int8()), "b": [None]})
    wide = pa.table({"c": ["x"], "a": [2.5], "b": [date(2026, 3, 15)]})
    assert read(parquet(narrow), parquet(wide)).to_pylist() == [
        {"a": 1.0, "b": None, "c": None},
        {"a": 2.5, "b": date(2026, 3, 15), "c": "x"},
    ]


def test_the_far_dates_of_spark_survive(read):
    rows = pa.table({"at": [datetime(9999, 12, 31)]})
    assert read(parquet(rows, use_deprecated_int96_timestamps=True)) == rows


def test_faults_in_columnar_files(read):
    data = parquet(pa.table({"a": [1, 2, 2**40]}), row_group_size=2)
    with pytest.raises(LoadError, match=r'^in, row 3: in column "a", "1099511627776" does not'):
        read(data, name="in", table={"a": pa.int32()})
    with pytest.raises(LoadError, match=r"^in: it cannot be read as Parquet"):
        read(data[:-9], name="in")
    with pytest.raises(LoadError, match=r'^2in: column "a" does not fit'):
        read(data, parquet(pa.table({"a": ["x"]})), name="in")
