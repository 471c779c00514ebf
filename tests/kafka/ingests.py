"""`hudi-flight ingest kafka` as a process."""

import os
import subprocess
from contextlib import ExitStack

import hudi_flight
from tests.processes.control import wait_until
from tests.support.server import COMMAND


class Ingest:
    def __init__(self, process, log):
        self.process, self._log = process, log

    @property
    def output(self):
        return self._log.read_text()

    def wait_until(self, condition):
        wait_until(lambda: condition() or self.process.poll() is not None)
        assert condition(), self.output
        return self

    def wait_for(self, words, times=1):
        return self.wait_until(lambda: self.output.count(words) >= times)

    def ends_with(self, status):
        assert self.process.wait(100) == status, self.output
        assert "Traceback" not in self.output
        return self.output


class Ingests(ExitStack):
    """Kills at the end whatever it started."""

    def __init__(self, broker, url, folder):
        super().__init__()
        self._broker, self._folder, self._count = broker, folder, 0
        self.url = url

    def start(self, topic, table, *options):
        self._count += 1
        log = self._folder / f"ingest{self._count}.log"
        line = [COMMAND, "ingest", "kafka", topic, *([table] if table else [])]
        line += ["--brokers", self._broker.address]
        line += ["--create", "--commit-interval", "0.05", *map(str, options)]
        environment = os.environ | {"HUDI_FLIGHT_URL": self.url}
        with log.open("w") as output:
            process = subprocess.Popen(line, stdout=output, stderr=output, env=environment)
        self.enter_context(process)
        self.callback(process.kill)
        return Ingest(process, log)

    def run(self, topic, table, *options, status=0):
        return self.start(topic, table, "--stop-at-end", *options).ends_with(status)


def ids(db, table):
    if table not in db.table_names():
        return []
    return sorted(db.table(table).scan(columns="id").to_arrow()["id"].to_pylist())


def offsets(db, table):
    """The sum over the partitions, or 0 if the table or its server is not there."""
    try:
        return sum(db.table(table).describe().writers.values())
    except (hudi_flight.NotFoundError, hudi_flight.TransportError):
        return 0


def numbered(numbers):
    return [(b"%d" % number, b'{"id":%d}' % number) for number in numbers]
