"""Keeping the engine usable in the child of a `fork`.

The child has its parent's memory but only one of its threads. There, a pool would wait for
workers that do not exist, and a lock may be held for ever. So each object that has threads or
locks creates them in a method that it passes to `init_per_process`.
"""

import ctypes
import os
from collections.abc import Callable
from types import MethodType
from typing import Any, cast
from weakref import WeakKeyDictionary

from hudi_flight_engine.errors import InvalidRequestError

_initializers: WeakKeyDictionary[object, Callable[[Any], None]] = WeakKeyDictionary()
"""One for each object. The oldest comes first, so that a runtime is ready before its tables."""


def init_per_process(initialize: Callable[[], None]) -> None:
    """Call this bound method now, and again in every forked child while its object lives."""
    initialize()
    method = cast(MethodType, initialize)
    _initializers[method.__self__] = method.__func__


def check_same_process(process_id: int) -> None:
    """Refuse to go on with a read that another process began, since its threads are gone."""
    if process_id != os.getpid():
        raise InvalidRequestError(
            "this read was under way when the process forked; begin it again in the child"
        )


def never_free(inherited: Any) -> None:
    """Leak an object, so that its finalizers never run, not even when the child exits.

    They would act on sockets or pipes that the parent still uses.
    """
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


def _initialize_child() -> None:
    for owner, initialize in list(_initializers.items()):
        initialize(owner)


os.register_at_fork(after_in_child=_initialize_child)
