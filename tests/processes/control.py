"""Catching a server at a chosen moment."""

import os
import signal
import time

from hudi_flight_engine.commit.lock import LOCK_FILE, LockRecord

_PATIENCE_SECONDS = 100


def wait_until(condition):
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def stop_when(process, condition, is_near=lambda: True):
    """Leaves the process stopped at a moment when the condition holds.

    It is stopped for each look, which slows it, so looking starts when the moment `is_near`.
    """

    def try_now():
        if not is_near():
            return False
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        if condition():
            return True
        process.send_signal(signal.SIGCONT)
        return False

    wait_until(try_now)


def lock_claim(location):
    return LockRecord.parse(location.storage().load(LOCK_FILE).data)


def pending(table):
    return [one for one in table.timeline(pending=True) if one.completion_time is None]
