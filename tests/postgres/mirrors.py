"""A database and its mirror, with ingests in this process or as processes of their own."""

import os
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial

import psycopg
import pyarrow as pa

import hudi_flight
from hudi_flight_tools.ingest.connection import IngestLifecycle
from hudi_flight_tools.ingest.sources.postgres.ingest import ingest_database
from hudi_flight_tools.ingest.sources.postgres.source import PostgresOptions
from tests.kafka.ingests import Ingest
from tests.processes.control import wait_until
from tests.support.server import COMMAND

LARGE = "(SELECT string_agg(md5(random()::text), '') FROM generate_series(1, 200))"
"""Text that does not compress, so PostgreSQL stores it out of line."""


class Mirrored(ExitStack):
    def __init__(self, postgres, url, db, folder, encoding="UTF8"):
        super().__init__()
        self.postgres, self.url, self.db, self._folder = postgres, url, db, folder
        self.database = postgres.create_database(encoding)
        self.uri = postgres.uri(self.database)
        self.slot = f"hudi_flight_{self.database}"
        self._count = 0
        self.callback(postgres.run, f"DROP DATABASE {self.database} WITH (FORCE)")
        self.callback(wait_until, self.has_no_active_slot)

    def sql(self, statements):
        """Several statements make one transaction."""
        return self.postgres.run(statements, self.database)

    def sync(self, lifecycle=None, **options):
        """Run an ingest in this process, by default until it is up to date."""
        defaults = {"uri": self.uri, "stop_at_end": True, "commit_seconds": 0.05}
        ingest_database(
            partial(hudi_flight.connect, self.url, retries=0),
            PostgresOptions(**defaults | options),
            lifecycle or IngestLifecycle(),
            lambda table, rows: nullcontext(lambda count: None),
        )

    @contextmanager
    def following(self, **options):
        """Run an ingest on a thread, and give a function that waits until tables are equal."""
        lifecycle = IngestLifecycle()
        with ThreadPoolExecutor(1) as executor:
            ingest = executor.submit(self.sync, lifecycle, stop_at_end=False, **options)

            def catch_up(*tables):
                wait_until(lambda: ingest.done() or all(map(self.is_equal, tables)))
                assert not ingest.done(), ingest.result()

            try:
                yield catch_up
            finally:
                lifecycle.stop()
            ingest.result()

    def start(self, *options, command="postgres", uri=None):
        """Start the command as a process, which is killed at the end of the test."""
        self._count += 1
        log = self._folder / f"ingest{self._count}.log"
        line = [COMMAND, "ingest", command, uri or self.uri, *map(str, options)]
        with log.open("w") as output:
            environment = os.environ | {"HUDI_FLIGHT_URL": self.url}
            process = subprocess.Popen(line, stdout=output, stderr=output, env=environment)
        self.enter_context(process)
        self.callback(process.kill)
        return Ingest(process, log)

    def read(self, table):
        return self.db.table(_qualified(table)).scan().to_arrow()

    def rows(self, table):
        return sorted((tuple(row.values()) for row in self.read(table).to_pylist()), key=repr)

    def check(self, *tables):
        for table in tables:
            ours, theirs = self._read_both(table)
            assert (ours - theirs, theirs - ours) == (Counter(), Counter()), table

    def is_equal(self, table):
        try:
            ours, theirs = self._read_both(table)
        except (hudi_flight.HudiFlightError, psycopg.Error):
            return False
        return ours == theirs

    def _read_both(self, table):
        """Count each row of the copy, and of the source as PostgreSQL's own driver parses it."""
        copy = self.read(table)
        as_text = {pa.string(): "text", pa.list_(pa.string()): "text[]"}
        with psycopg.connect(self.uri, options="-c TimeZone=UTC") as source:
            columns = source.execute(f"SELECT * FROM {table} LIMIT 0").description
            if sorted(one.name for one in columns) != sorted(copy.column_names):
                return Counter(copy.column_names), Counter(one.name for one in columns)
            selected = [
                f"{one.name}::{as_text[one.type]}" if one.type in as_text else one.name
                for one in copy.schema
            ]
            theirs = source.execute(f"SELECT {', '.join(selected)} FROM {table}").fetchall()
        ours = zip(*(column.to_pylist() for column in copy.columns), strict=True)
        return Counter(map(_hashable, ours)), Counter(map(_hashable, theirs))

    def has_no_active_slot(self):
        slots = f"SELECT FROM pg_replication_slots WHERE active AND database = '{self.database}'"
        return self.postgres.run(f"SELECT NOT EXISTS ({slots})")[0][0]


def _qualified(table):
    return table if "." in table else f"public.{table}"


def _hashable(row):
    return tuple(tuple(value) if isinstance(value, list) else value for value in row)
