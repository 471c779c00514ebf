"""50 mixed clients on two servers: no wrong row, no error but `busy`, and flat memory."""

import argparse
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from random import Random
from statistics import median

import hudi_flight
from tests.server.http.served import served
from tests.soak import model
from tests.soak.clients import READ_ONLY_ROWS, READ_ONLY_TABLE, Client, find_error_code

_WRITERS = {"upserts": 10, "streams": 4, "sql_writes": 2}
_OTHERS = {"reads": 12, "planned_reads": 4, "sql_reads": 8, "cancels": 5, "bad_requests": 5}
_TABLES = ("mor", "cow")
_ALLOWED = {"ok", "busy", "cancelled", "not_found", "invalid_request", "schema_mismatch"}
"""In the servers' own counts. Only `bad_requests` tolerates the last three."""
_SAMPLES = 40
_TIMEOUT_SECONDS = 120
_MIN_SECONDS_TO_CHECK_MEMORY = 300
_FLAT_GROWTH = 1.1
_MIB = 1 << 20


class Soak:
    def __init__(self, servers, seed):
        self.faults, self.rounds, self.busy = [], Counter(), Counter()
        self.is_over = threading.Event()
        self._servers, self._random = servers, Random(seed)
        kinds = list(Counter(_WRITERS).elements())
        self._writers = [model.Writer(_TABLES[n % 5 == 4], n) for n in range(len(kinds))]
        self._roles = [*zip(kinds, self._writers, strict=True)]
        self._roles += [(kind, None) for kind in Counter(_OTHERS).elements()]
        self._lock = threading.Lock()

    def create_tables(self):
        with hudi_flight.connect(self._servers[0].wire.url) as connection:
            connection.create_table(READ_ONLY_TABLE, model.rows(range(READ_ONLY_ROWS), 0))
            for name in _TABLES:
                layout = {"key": "id", "partition_by": "part", "ordering": "step", "type": name}
                connection.create_table(name, model.rows([], 0).schema, **layout)

    def start(self):
        threads = []
        for number, (kind, own) in enumerate(self._roles):
            url, random = self._servers[number % 2].wire.url, Random(self._random.random())
            client = Client(url, random, self._writers, own)
            work = partial(self._work, client, kind, random)
            threads.append(threading.Thread(target=work, name=kind, daemon=True))
            threads[-1].start()
        return threads

    def check_tables(self):
        for server in self._servers:
            for name in _TABLES:
                writers = [writer for writer in self._writers if writer.table == name]
                model.check_read(writers, partial(server.wire.get, table=name))
                if not (found := server.wire.act("verify", table=name))["ok"]:
                    self.faults.append(f"{name} is damaged: {found}")

    def _work(self, client, kind, random):
        pause = 0.2 if kind in _WRITERS else 2  # or reads would leave few commits to check
        with closing(client):
            while not self.is_over.is_set():
                try:
                    with closing(getattr(client, kind)()) as rounds:
                        for _ in rounds:
                            self._count(self.rounds, kind)
                            if self.is_over.wait(random.uniform(0, pause)):
                                break
                except Exception as error:
                    if find_error_code(error) == "busy":
                        self._count(self.busy, kind)
                    else:
                        self.faults.append(f"{kind}: {traceback.format_exc()}")
                        self.is_over.set()

    def _count(self, counter, kind):
        with self._lock:
            counter[kind] += 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--memory-limit", default="512MiB", help="of each server")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="soak-")))
        flags = "--memory-limit", options.memory_limit, "--log-level", "warning"
        servers = [stack.enter_context(served(folder / "w", folder / n, *flags)) for n in "ab"]
        soak = Soak(servers, options.seed)
        soak.create_tables()
        threads = soak.start()
        samples = _sample_memory(soak, servers, options.seconds)
        _finish(soak, threads)
        for number, server in enumerate(servers):
            soak.faults += _stop_and_list_faults(server)
            is_flat = _report_memory(number, [sample[number] for sample in samples])
            if not is_flat and options.seconds >= _MIN_SECONDS_TO_CHECK_MEMORY:
                soak.faults.append(f"the memory of server {number} is not flat")
    for kind in _WRITERS | _OTHERS:
        print(f"{kind:14}{soak.rounds[kind]:8,} rounds{soak.busy[kind]:6,} busy")
        soak.faults += [] if soak.rounds[kind] else [f"{kind} never finished a round"]
    print(*soak.faults or ["passed"], sep="\n")
    return int(bool(soak.faults))


def _sample_memory(soak, servers, seconds):
    """Each server's resident MiB over time."""
    samples, began = [], time.monotonic()
    print("seconds  rounds   resident MiB   open files")
    while time.monotonic() - began < seconds and not soak.is_over.wait(seconds / _SAMPLES):
        metrics = [server.metrics() for server in servers]
        samples.append([one["process_resident_memory_bytes"] // _MIB for one in metrics])
        columns = [*samples[-1], *(one["process_open_fds"] for one in metrics)]
        line = f"{time.monotonic() - began:7.0f}{soak.rounds.total():8}"
        print(line, *(f"{one:6.0f}" for one in columns), flush=True)
    return samples


def _finish(soak, threads):
    soak.is_over.set()
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
    if stuck := [thread.name for thread in threads if thread.is_alive()]:
        soak.faults.append(f"clients that never ended: {stuck}")
    else:
        soak.check_tables()


def _stop_and_list_faults(server):
    """Check that the server has released what its clients held, and that it stops cleanly."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while (
        held := _list_held_resources(metrics := server.metrics())
    ) and time.monotonic() < deadline:
        time.sleep(0.5)
    codes = {key.split()[1] for key in metrics if key.startswith("calls_total ")}
    print({key: int(n) for key, n in metrics.items() if key.startswith(("commits", "conflicts"))})
    server.process.terminate()
    status = server.process.wait(_TIMEOUT_SECONDS)
    return [
        *([f"still held: {held}"] if held else []),
        *(f"calls ended with {code}" for code in codes - _ALLOWED),
        *([f"the server's exit code was {status}"] if status else []),
        *(f"logged: {event}" for event in server.events() if event.get("code") != "busy"),
    ]


def _list_held_resources(metrics):
    names = "running_calls", "memory_reserved_bytes"
    return {key: value for key, value in metrics.items() if key.startswith(names) and value}


def _report_memory(number, sizes):
    """The first quarter warms the server up."""
    if not (quarter := len(sizes) // 4):
        print(f"server {number}: too few samples of memory")
        return False
    early, late = median(sizes[quarter : 2 * quarter]), median(sizes[-quarter:])
    is_flat = late <= early * _FLAT_GROWTH
    print(
        f"server {number}: {early:.0f} MiB in the second quarter, {late:.0f} in the last, "
        f"{max(sizes):.0f} at most: {'flat' if is_flat else 'not flat'}"
    )
    return is_flat


if __name__ == "__main__":
    sys.exit(main())
