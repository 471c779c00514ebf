"""Working on in the child of a `fork`, which has its parent's memory but only one of its threads.

There, a pool waits for workers that do not exist, and a lock may be held for ever.
"""

import ctypes
import os
from collections.abc import Callable
from types import MethodType
from typing import Any, cast
from weakref import WeakKeyDictionary

from hudi_flight_engine.errors import InvalidRequestError

_starts: WeakKeyDictionary[object, Callable[[Any], None]] = WeakKeyDictionary()
"""Oldest first, so that a runtime is ready before its tables."""


def init_per_process(start: Callable[[], None]) -> None:
    """Call this bound method now, and again in every forked child while its object lives."""
    start()
    method = cast(MethodType, start)
    _starts[method.__self__] = method.__func__


def check_same_process(process_id: int) -> None:
    if process_id != os.getpid():
        raise InvalidRequestError(
            "this read was under way when the process forked; begin it again in the child"
        )


def never_free(inherited: Any) -> None:
    """Its finalizers would act on sockets that the parent still uses, even as the child exits."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


def _start_again() -> None:
    for owner, start in list(_starts.items()):
        start(owner)


os.register_at_fork(after_in_child=_start_again)
