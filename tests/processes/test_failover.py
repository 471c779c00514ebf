"""One of two busy servers dies or stalls in the middle of a write, with the table's lock."""

import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import count
from threading import Event
from types import SimpleNamespace

import pytest

import hudi_flight
from tests.processes.control import lock_claim, pending, stop_when, wait_until
from tests.support.server import serve_process, trips

pytestmark = pytest.mark.processes

CITIES = ("sf", "nyc", "la")
CLIENTS = 3
_PAUSE_SECONDS = 0.5
"""Between bursts, since the lock is not fair and a server that never rests can keep it."""


def write(table, number):
    """A row in each partition. It is an append, so a write that counts twice shows."""
    rows = trips(*[(number, city, 1, 1.0) for city in CITIES])
    return table.append(rows, request_id=f"write {number}")


class Load:
    """Bursts of writes through one server, until it is told to end or a write fails."""

    def __init__(self, table, numbers):
        self.table = table
        self.sent, self.acknowledged = set(), set()
        self._numbers = numbers
        self._ending = Event()
        self._pool = ThreadPoolExecutor(1 + CLIENTS)
        self._running = self._pool.submit(self._run)

    def wait_for_more(self):
        """More than can have been under way already."""
        wanted = len(self.acknowledged) + CLIENTS + 1
        wait_until(lambda: len(self.acknowledged) >= wanted or self._running.done())
        assert not self._running.done(), self._running.exception()

    def end(self):
        """Returns the error that ended it early, if any."""
        self._ending.set()
        failure = self._running.exception()
        self._pool.shutdown()
        return failure

    def _run(self):
        while not self._ending.wait(_PAUSE_SECONDS):
            numbers = [next(self._numbers) for _ in range(CLIENTS)]
            self.sent.update(numbers)
            list(self._pool.map(self._write, numbers))

    def _write(self, number):
        write(self.table, number)
        self.acknowledged.add(number)


def stored(table):
    """The writes that are there, each of which must be whole and there once."""
    counts = Counter(table.scan(columns="id").to_arrow()["id"].to_pylist())
    assert set(counts.values()) == {len(CITIES)}
    return set(counts) - {0}


@pytest.fixture
def caught(location, monkeypatch):
    """Two servers under load. The victim is stopped."""
    # The victim's clients must outwait its lease, to see what it answers when it continues.
    monkeypatch.setattr("hudi_flight._keepalive._PING_TIMEOUT_SECONDS", 600)
    with ExitStack() as running:
        # With no maintenance, the victim holds the lock only in the middle of a write.
        writing_only = serve_process(*location.arguments(), "--no-maintenance")
        process, victim_url = running.enter_context(writing_only)
        other_process, survivor_url = running.enter_context(serve_process(*location.arguments()))
        first, second = (
            running.enter_context(hudi_flight.connect(url, retries=0))
            for url in (victim_url, survivor_url)
        )
        metadata = {"hoodie.metadata.enable": "true"}
        table = first.create_table(
            "trips", trips().schema, key="id", partition_by="city", properties=metadata
        )
        write(table, 0)
        folder, numbers = location / "trips", count(1)
        owner, observer = lock_claim(folder).owner, folder.open()

        def has_the_lock():
            claim = lock_claim(folder)
            return claim.owner == owner and claim.until

        victim, survivor = Load(table, numbers), Load(second.table("trips"), numbers)
        for step in (victim.end, survivor.end, other_process.kill, process.kill):
            running.callback(step)
        wait_until(lambda: victim.acknowledged and survivor.acknowledged)
        stop_when(process, lambda: has_the_lock() and pending(observer), is_near=has_the_lock)
        yield SimpleNamespace(process=process, victim=victim, survivor=survivor)


def test_a_killed_server_loses_no_acknowledged_write(caught):
    victim, survivor = caught.victim, caught.survivor
    caught.process.kill()
    assert isinstance(victim.end(), hudi_flight.TransportError)
    survivor.wait_for_more()
    assert survivor.end() is None

    found = stored(survivor.table)
    assert victim.acknowledged | survivor.sent <= found <= victim.sent | survivor.sent
    assert victim.sent - victim.acknowledged
    for number in victim.sent - victim.acknowledged:
        assert write(survivor.table, number).duplicate == (number in found)
    assert stored(survivor.table) == victim.sent | survivor.sent
    assert survivor.table.verify().findings == ()


def test_a_stopped_server_does_no_harm_when_it_continues(caught):
    victim, survivor = caught.victim, caught.survivor
    survivor.wait_for_more()
    assert victim.acknowledged <= stored(survivor.table)
    # A client gives up on one write and takes it to the other server; the rest keep waiting.
    write(survivor.table, min(victim.sent - victim.acknowledged))

    caught.process.send_signal(signal.SIGCONT)
    for load in (victim, survivor):
        load.wait_for_more()
    for load in (victim, survivor):
        assert load.end() is None
    for load in (victim, survivor):
        assert stored(load.table) == victim.sent | survivor.sent
    assert survivor.table.verify().findings == ()
