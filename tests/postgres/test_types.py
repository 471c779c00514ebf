"""Each type arrives exactly, and the same from a copy as from the log."""

import subprocess
import tempfile
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

import pytest

from hudi_flight_tools.ingest.errors import IngestError
from tests.postgres.mirrors import Mirrored
from tests.support.postgres import running_postgres

pytestmark = pytest.mark.postgres

UUID = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"
INF = float("inf")
VALUES = {
    "boolean": {"t": True, "f": False},
    "smallint": {"-32768": -32768},
    "bigint": {"-9223372036854775808": -(2**63)},
    "real": {"0.5": 0.5, "-Infinity": -INF, "1e-45": 2.0**-149},
    "float8": {"0.30000000000000004": 0.1 + 0.2, "Infinity": INF, "5e-324": 5e-324},
    "numeric(10,2)": {"-1.5": Decimal("-1.50"), "0": Decimal(0)},
    "numeric(3,-2)": {"12345": Decimal(12300)},
    "numeric(2,4)": {"0.0012": Decimal("0.0012")},
    "numeric": {"123456789.5": Decimal("123456789.5")},
    "numeric(65,30)": {"123456789.5": Decimal("123456789.5")},
    "text": {one: one for one in ("\ufeffa", "", "NULL", '"', "a,\r\n\\.\n", "\\N", "größe 名")},
    "char(3)": {"a": "a  "},
    "bytea": {"\\x00ff": b"\0\xff", "": b""},
    "uuid": {UUID.upper(): UUID},
    "json": {'{"a":  1}': '{"a":  1}'},
    "jsonb": {'{"a":1.10}': '{"a": 1.10}'},
    "mood": {"sad": "sad"},
    "price": {"1.5": Decimal("1.50")},
    "date": {"2024-02-29": date(2024, 2, 29), "infinity": date.max, "-infinity": date.min},
    "timestamp": {"1969-12-31 23:59:59.5": datetime(1969, 12, 31, 23, 59, 59, 500_000)},
    "timestamptz": {
        "2024-01-01 05:30+05:30": datetime(2024, 1, 1, tzinfo=UTC),
        "infinity": datetime.max.replace(tzinfo=UTC),
    },
    "time": {"24:00": "24:00:00.000000", "01:02:03.4": "01:02:03.400000"},
    "timetz": {"01:02+05:30": "01:02:00+05:30"},
    "interval": {"1 year 2 mons -3 days 04:05:06.7": "P1Y2M-3DT4H5M6.7S"},
    "inet": {"10.0.0.1/8": "10.0.0.1/8"},
    "int4range": {"[1,3]": "[1,4)"},
    "point": {"(1,2)": "(1,2)"},
    "box[]": {"{(1,1),(0,0);(2,2),(0,0)}": "{(1,1),(0,0);(2,2),(0,0)}"},
    "int[]": {"{1,NULL}": [1, None], "{}": []},
    "int[][]": {"{{1},{2}}": "{{1},{2}}"},
    "text[]": {'{"NULL",NULL,"","a\\\\\\"}",",{"}': ["NULL", None, "", 'a\\"}', ",{"]},
    "bytea[]": {'{"\\\\x01"}': [b"\1"]},
    "mood[]": {"{ok,sad}": ["ok", "sad"]},
    "price[]": {"{1.5}": [Decimal("1.50")]},
    "timestamp[]": {'{"2024-01-01 00:00",-infinity}': [datetime(2024, 1, 1), datetime.min]},
}


def quoted(text):
    return "'{}'".format(text.replace("'", "''"))


def test_every_type_arrives_exactly(mirrored):
    for setting in ("DateStyle = German", "TimeZone = 'Asia/Tokyo'", "extra_float_digits = -5"):
        mirrored.sql(f"ALTER DATABASE {mirrored.database} SET {setting}")
    mirrored.sql(f"ALTER DATABASE {mirrored.database} SET bytea_output = escape")
    columns = ", ".join(f"c{number} {kind}" for number, kind in enumerate(VALUES))
    mirrored.sql(f"""
        CREATE TYPE mood AS ENUM ('sad', 'ok');
        CREATE DOMAIN price AS numeric(6,2);
        CREATE TABLE t ({columns}, id int PRIMARY KEY);
    """)
    texts = [[*map(quoted, values), *["NULL"] * 8] for values in VALUES.values()]
    for first in (0, 8):
        for row in range(8):
            mirrored.sql(
                f"INSERT INTO t VALUES ({', '.join(t[row] for t in texts)}, {first + row})"
            )
        mirrored.sync()
    copy = mirrored.read("t").sort_by("id")
    for column, (kind, values) in zip(copy.columns, VALUES.items(), strict=False):
        assert column.to_pylist() == 2 * [*values.values(), *[None] * 8][:8], kind


@pytest.mark.parametrize(
    ("kind", "values", "stored"),
    [
        ("bytea", "'\\x00ff', '\\x01'", "00ff"),
        ("float8", "0.1, 2", "0.1"),
        ("int[]", "'{1}', '{2}'", "{1}"),
        ("numeric", "1.0, 2", Decimal(1)),
        ("timestamp", "'2024-01-01', '2025-01-01'", datetime(2024, 1, 1)),
    ],
)
def test_any_type_can_be_a_key(mirrored, kind, values, stored):
    mirrored.sql(f"CREATE TABLE t (id {kind} PRIMARY KEY, n serial, large text)")
    mirrored.sql("ALTER TABLE t ALTER large SET STORAGE EXTERNAL")
    mirrored.sql(f"INSERT INTO t (id) VALUES ({values.replace(', ', '), (')})")
    mirrored.sql("UPDATE t SET large = repeat('x', 5000)")
    mirrored.sync()
    mirrored.sql("DELETE FROM t WHERE n = 2; UPDATE t SET n = 3")
    mirrored.sync()
    assert mirrored.rows("t") == [(stored, 3, "x" * 5000)]


def test_names_that_hudi_forbids_are_changed(mirrored):
    mirrored.sql("""
        CREATE TABLE "Order Lines%" ("Line No" int PRIMARY KEY, a int, "A" int, _change int,
            _hoodie_is_deleted int, twice int GENERATED ALWAYS AS (a * 2) STORED);
        INSERT INTO "Order Lines%" VALUES (1, 2, 3, 4, 5);
    """)
    mirrored.sync()
    mirrored.sql('UPDATE "Order Lines%" SET "Line No" = 7')
    mirrored.sync()
    assert mirrored.read("order_lines_pct").to_pylist() == [
        {"line_no": 7, "a": 2, "A_3": 3, "source_change": 4, "source_hoodie_is_deleted": 5}
    ]


def test_a_first_copy_takes_text_where_nothing_else_is_exact(mirrored):
    mirrored.sql("""
        CREATE TABLE t (id int PRIMARY KEY, n numeric, fits numeric, a int[]);
        INSERT INTO t VALUES (0, 1/3.0, 1, '{{1},{2}}');
        INSERT INTO t SELECT i, 1, 1, '{}' FROM generate_series(1, 100000) i;
    """)
    mirrored.sync()
    mirrored.sql("DELETE FROM t WHERE id = 1; UPDATE t SET n = 'NaN', a = '[0:0]={1}' WHERE id = 2")
    mirrored.sync()
    assert mirrored.db.table("public.t").get([0, 1, 2]).to_pylist() == [
        {"id": 0, "n": "0.33333333333333333333", "fits": 1, "a": "{{1},{2}}"},
        {"id": 2, "n": "NaN", "fits": 1, "a": "[0:0]={1}"},
    ]


@pytest.mark.parametrize(
    ("kind", "value", "rounded"),
    [
        ("numeric", "0.33333333333333333333", Decimal("0.333333333333333333")),
        ("numeric(5,2)", "NaN", None),
        ("date", "10000-01-01", date.max),
    ],
)
def test_a_value_that_does_not_fit_stops_with_two_remedies(mirrored, kind, value, rounded):
    mirrored.sql(f"CREATE TABLE t (id int PRIMARY KEY, v {kind})")
    mirrored.sync()
    mirrored.sql(f"INSERT INTO t VALUES (1, NULL), (2, '{value}')")
    with pytest.raises(IngestError, match=f"{value}.*--allow-lossy.*--as-text 'public.t.v'"):
        mirrored.sync()
    assert mirrored.rows("t") == []
    mirrored.sync(allow_lossy=True)
    assert mirrored.rows("t") == [(1, None), (2, rounded)]
    mirrored.sync(as_text=("public.t.v",))
    mirrored.sync()
    assert mirrored.rows("t") == [(1, None), (2, value)]


def test_a_row_that_hudi_refuses_stops_with_a_remedy(mirrored):
    mirrored.sql("CREATE TABLE t (id text PRIMARY KEY)")
    mirrored.sync()
    mirrored.sql("INSERT INTO t VALUES ('a'), ('')")
    with pytest.raises(IngestError, match=r"row of public\.t: .*is empty.*--copy-again"):
        mirrored.sync()
    assert mirrored.rows("t") == []
    mirrored.sql("UPDATE t SET id = 'b' WHERE id = ''")
    mirrored.sync(copy_again=("t",))
    assert mirrored.rows("t") == [("a",), ("b",)]


def test_money_is_in_the_currency_of_the_database(mirrored, monkeypatch, tmp_path):
    with tempfile.TemporaryDirectory() as locales:
        Path(locales).chmod(0o755)  # PostgreSQL may run as another user
        subprocess.run(["localedef", "-i", "is_IS", "-f", "UTF-8", f"{locales}/kronur"], check=True)
        monkeypatch.setenv("LOCPATH", locales)
        with (
            running_postgres(lc_monetary="kronur") as server,
            Mirrored(server, mirrored.url, mirrored.db, tmp_path) as other,
        ):
            other.sql("CREATE TABLE t (id int PRIMARY KEY, v money)")
            for key in (1, 2):
                other.sql(f"INSERT INTO t VALUES ({key}, 500)")
                other.sync()
            assert other.rows("t") == [(1, "500 kr"), (2, "500 kr")]
            other.sql(f"ALTER DATABASE {other.database} SET lc_monetary = 'C'")
            other.sync()
            assert other.rows("t") == [(1, "$5.00"), (2, "$5.00")]


def test_an_infinite_key_needs_text(mirrored):
    mirrored.sql("CREATE TABLE t (d date PRIMARY KEY); INSERT INTO t VALUES ('9999-12-31')")
    mirrored.sync()
    mirrored.sql("INSERT INTO t VALUES ('infinity')")
    with pytest.raises(IngestError, match=r"is infinite.*--as-text 'public\.t\.d'"):
        mirrored.sync(allow_lossy=True)
    mirrored.sync(as_text=("public.t.d",))
    assert mirrored.rows("t") == [("9999-12-31",), ("infinity",)]


def test_bytes_that_are_not_text_stop_with_a_remedy(mirrored, tmp_path):
    with Mirrored(mirrored.postgres, mirrored.url, mirrored.db, tmp_path, "SQL_ASCII") as other:
        other.sql("CREATE TABLE t (id int PRIMARY KEY, v text)")
        other.sync()
        other.sql(r"INSERT INTO t VALUES (1, E'\xe9')")
        with pytest.raises(IngestError, match=r"public\.t\.v is not UTF-8.*--copy-again"):
            other.sync()
        with pytest.raises(IngestError, match=r"public\.t is not UTF-8.*0xe9.*Change that row"):
            other.sync(copy_again=("t",))
        other.sql("UPDATE t SET v = 'e'")
        other.sync(copy_again=("t",))
        other.sql(r"INSERT INTO t VALUES (2, E'\xc3\xa9')")
        other.sync()
        assert other.rows("t") == [(1, "e"), (2, "é")]
