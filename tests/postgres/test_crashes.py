"""Under pgbench, with the ingest, the server and PostgreSQL killed at random.

The variable KILLS sets the length of the run, and SEED repeats its choices.
"""

import os
import random
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial

import pytest

import hudi_flight
from hudi_flight_tools.ingest.sources.postgres.mirror import Mirror
from tests.postgres.mirrors import Mirrored
from tests.processes.control import wait_until
from tests.support.postgres import program, running_postgres
from tests.support.server import serve_process

pytestmark = pytest.mark.postgres

KILLS = int(os.environ.get("KILLS", 6))
TABLES = [f"pgbench_{name}" for name in ("accounts", "branches", "tellers", "history")]
SUMS = """
SELECT (SELECT sum(abalance) FROM public.pgbench_accounts),
    (SELECT sum(bbalance) FROM public.pgbench_branches),
    (SELECT sum(tbalance) FROM public.pgbench_tellers),
    (SELECT coalesce(sum(delta), 0) FROM public.pgbench_history)
"""
"""Each of pgbench's transactions adds the same amount to all four."""


class Run(ExitStack):
    """A server, a workload and an ingest, each of which can be killed and started again."""

    def __init__(self, postgres, folder):
        super().__init__()
        self._warehouse = folder / "warehouse"
        self._server, url = self.enter_context(serve_process(self._warehouse))
        db = self.enter_context(hudi_flight.connect(url))
        self.mirrored = self.enter_context(Mirrored(postgres, url, db, folder))
        line = [program("pgbench"), "--initialize", "--quiet", self.mirrored.uri]
        subprocess.run(line, check=True, capture_output=True)
        self.mirrored.sql("""
            ALTER TABLE pgbench_history REPLICA IDENTITY FULL;
            ALTER TABLE pgbench_accounts ALTER filler TYPE text;
        """)
        self._start_workload()
        self._start_ingest()

    def kill_ingest(self):
        assert self.ingest.process.poll() is None, self.ingest.output
        self.ingest.process.kill()
        self._start_ingest()

    def kill_server(self):
        self._wait_until_started()
        self._server.kill()
        self._server.wait()
        port = self.mirrored.url.rpartition(":")[2]
        self._server, _ = self.enter_context(serve_process(self._warehouse, port=port))

    def kill_postgres(self):
        self._wait_until_started()
        self.mirrored.postgres.crash()
        self.mirrored.postgres.start()
        self._start_workload()

    def has_logged(self, *phrases):
        return any(one in self.ingest.output for one in phrases)

    def stop_workload(self):
        self._workload.kill()
        others = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'pgbench'"
        wait_until(lambda: self.mirrored.sql(others) == [(0,)])

    def _wait_until_started(self):
        """Before that, an ingest waits for only ten seconds."""
        self.ingest.wait_for("following")

    def _start_ingest(self):
        self.ingest = self.mirrored.start("--commit-interval", 0.2)

    def _start_workload(self):
        line = [program("pgbench"), "-n", "--client=2", "--rate=100", "--time=100000"]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._workload = self.enter_context(subprocess.Popen([*line, self.mirrored.uri], **quiet))
        self.callback(self._workload.kill)


def read_sums(url, seen, is_done):
    while not is_done.wait(0.3):
        # The tables are missing at first, and the server is now and then.
        with suppress(hudi_flight.HudiFlightError), hudi_flight.connect(url, retries=0) as db:
            seen.add(tuple(column[0].as_py() for column in db.sql(SUMS).to_arrow().columns))


def test_every_row_arrives_once_and_no_reader_sees_part_of_a_transaction(tmp_path):
    seed = int(os.environ.get("SEED", random.randrange(10**6)))
    print("SEED", seed)
    rng, seen, is_done = random.Random(seed), set(), threading.Event()
    with (
        running_postgres() as postgres,
        Run(postgres, tmp_path) as run,
        ThreadPoolExecutor() as pool,
    ):
        mirrored = run.mirrored
        reader = pool.submit(read_sums, mirrored.url, seen, is_done)
        try:
            for words in ("creating the slot", "taking a snapshot", "copied"):
                run.ingest.wait_until(partial(run.has_logged, words, "following"))
                time.sleep(rng.uniform(0, 0.2))
                run.kill_ingest()
            kills = [run.kill_ingest] * 4 + [run.kill_postgres, run.kill_server]
            for number in range(KILLS):
                if number % len(kills) == 0:
                    rng.shuffle(kills)
                run.ingest.wait_for("INFO")
                if number % 2:  # on a slow machine, no ingest would live to commit
                    count = len(seen)
                    run.ingest.wait_until(lambda count=count: len(seen) > count)
                if number % 3 == 1:
                    default = rng.choice(["7", "floor(random() * 9)"])
                    mirrored.sql(f"ALTER TABLE pgbench_tellers ADD c{number} int DEFAULT {default}")
                time.sleep(rng.uniform(0, 2))
                kills[number % len(kills)]()
            run.stop_workload()
            run.ingest.wait_for("following")
            run.ingest.process.terminate()
            run.ingest.process.wait()
            mirrored.start("--stop-at-end").ends_with(0)
        finally:
            is_done.set()
        mirrored.check(*TABLES)
        assert len(mirrored.db.table_names()) == len(TABLES) + 1
        reader.result()
        assert len(seen) >= KILLS // 2
        assert [one for one in seen if len(set(one)) > 1] == []


class Crash(BaseException):
    pass


@pytest.mark.parametrize(
    "step", ["stage", "add", "commit", "publish_staged_tables", "_write_state", "alter", "drop"]
)
def test_it_goes_on_after_dying_at_each_step_of_a_copy(mirrored, monkeypatch, step):
    """One table is new, one gets its rows replaced, and one is swapped for another."""
    mirrored.sql("""
        CREATE TABLE replaced (id int PRIMARY KEY, n int);
        CREATE TABLE swapped (id int PRIMARY KEY);
        INSERT INTO replaced VALUES (0, 0);
    """)
    mirrored.sync()
    mirrored.sql("""
        CREATE TABLE new (n int); ALTER TABLE new REPLICA IDENTITY FULL;
        ALTER TABLE replaced ALTER n TYPE bigint USING n + 1;
        ALTER TABLE swapped ALTER id TYPE bigint;
    """)
    original, calls_left = getattr(Mirror, step), 0

    def die_around(*arguments):
        nonlocal calls_left
        calls_left -= 2
        if calls_left == -2:
            raise Crash
        result = original(*arguments)
        if calls_left == -1:
            raise Crash
        return result

    for number in range(1, 5):
        calls_left = number - 1
        mirrored.sql(
            "; ".join(f"INSERT INTO {t} VALUES ({number})" for t in ("new", "replaced", "swapped"))
        )
        with monkeypatch.context() as patched, suppress(Crash):
            patched.setattr(Mirror, step, die_around)
            mirrored.sync()
            assert number > 1, "the step was never reached"
    mirrored.sync()
    mirrored.check("new", "replaced", "swapped")
    assert len(mirrored.db.table_names()) == 4
