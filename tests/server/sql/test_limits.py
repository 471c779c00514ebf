"""SQL is untrusted: what it cannot reach, and how much it may use."""

import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from random import Random

import duckdb
import pyarrow as pa
import pytest

from hudi_flight_server.core import session
from hudi_flight_server.sql.sandbox import Sandbox
from tests.support.server import serving
from tests.support.sql import connected, fails

pytestmark = pytest.mark.sql

REFUSED = r"\[(unsupported|invalid_request|not_found)\] "
ENDLESS = "SELECT sum(hash(range)) FROM range(1e15::BIGINT)"


@pytest.fixture
def places(tmp_path):
    """A file and a listener that no statement may touch."""
    secret = tmp_path / "secret.csv"
    secret.write_text("word\nswordfish\n")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        yield {"file": secret, "folder": tmp_path, "url": url}
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert list(tmp_path.iterdir()) == [secret]


OUTSIDE = [
    "FROM read_csv('{file}')",
    "FROM '{file}'",
    "FROM range(1), LATERAL read_text('{file}')",
    "FROM glob('{folder}/*')",
    "FROM read_parquet('{url}/a.parquet')",
    "FROM query('FROM read_text(''{file}'')')",
    "COPY (SELECT 1) TO '{folder}/out.csv'",
    "EXPORT DATABASE '{folder}/out'",
    "ATTACH '{folder}/out.db'",
    "INSTALL nothing FROM '{url}'",
    "LOAD '{file}'",
    "SET enable_external_access = true",
    "SET threads = 64",
    "FROM places",
]
INSIDE = [
    "SELECT current_setting('temp_directory')",
    "SELECT ('temp_directory').current_setting()",
    "SELECT json_serialize_plan('SELECT 1')",
    "SELECT pg_sleep(0)",
    "SELECT get_block_size('memory')",
    "FROM duckdb_settings()",
    "FROM pg_catalog.pg_settings",
    "WITH RECURSIVE pg_settings AS (FROM pg_settings) FROM pg_settings",
    "FROM (SHOW ALL TABLES)",
    "SET memory_limit = '1TB'",
    "PRAGMA database_list",
    "EXPLAIN ANALYZE SELECT current_setting('temp_directory')",
]


def test_a_statement_reaches_nothing_but_tables(sql, places):
    for text in OUTSIDE + INSIDE:
        with pytest.raises(Exception, match=REFUSED) as caught:
            sql.rows(text.format(**places))
        assert "swordfish" not in str(caught.value)
        assert "hudi-flight-sql-" not in str(caught.value)


def test_duckdb_is_locked_even_with_no_guard_in_front(places):
    sandbox = Sandbox(threads=1)
    for text in OUTSIDE:
        with pytest.raises(duckdb.Error, match=r"(?i)disabled|locked|does not exist"):
            sandbox.connection.execute(text.format(**places)).fetchall()
    sandbox.close()


def test_a_statement_ends_at_the_time_limit(tmp_path):
    with (
        serving(tmp_path, sql_timeout=0.3) as wire,
        connected(wire.url) as sql,
        fails("too_large", "0.3 s", "--sql-timeout"),
    ):
        sql.rows(ENDLESS)


def test_queries_share_a_small_budget_and_spill(tmp_path, monkeypatch):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    with serving(tmp_path / "warehouse", memory_limit=64 << 20) as wire:
        wire.put(pa.table({"n": range(20_000)}), table="t", operation="append", create={})

        def join(_):
            with connected(wire.url) as sql:
                return sql.rows("SELECT count(*) FROM t a JOIN t b USING (n) JOIN t c USING (n)")

        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(join, range(4))) == [[(20_000,)]] * 4
        with connected(wire.url) as sql:
            wide = "SELECT repeat('x', 200) || range AS s FROM range(400000) ORDER BY s OFFSET 1"
            assert sql.rows(f"SELECT count(s) FROM ({wide})") == [(399_999,)]
            with fails("too_large", "memory"):
                sql.rows("SELECT len(list(range)) FROM range(100000000)")
    assert not list(scratch.iterdir())


def test_wide_rows_leave_duckdb_in_small_batches(sql, wire, name, monkeypatch):
    random, sizes = Random(0), []
    blobs = pa.table({"blob": [random.randbytes(100_000) for _ in range(200)]})
    wire.put(blobs, table=name, operation="append", create={})
    monkeypatch.setattr(session, "split_batch", lambda one, _: sizes.append(one.nbytes) or [one])
    assert sql.table(f"FROM {name}").num_rows == 200
    assert max(sizes) < 4 << 20


def test_a_server_starts_without_loading_duckdb():
    code = "import sys, hudi_flight_server.server; sys.exit('duckdb' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
