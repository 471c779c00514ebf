"""Refusing to use gRPC in the child of a process that had it running.

Its threads are lost in a `fork`. A call in the child would hang, and so would the parent's next.
"""

import ctypes
import os
from weakref import WeakSet, finalize

from pyarrow import flight

from hudi_flight.errors import UnsupportedError

grpc_users: WeakSet[object] = WeakSet()
"""Flight clients, readers and servers. gRPC runs until the last of them is freed."""


def is_inherited() -> bool:
    return _is_inherited


def check_not_inherited() -> None:
    if _is_inherited:
        raise UnsupportedError(
            "this process was forked from one that had a connection, and gRPC does not survive "
            'that; use multiprocessing.get_context("spawn"), or connect only after the fork'
        )


def _after_fork() -> None:
    global _is_inherited
    for user in grpc_users:
        _is_inherited = True
        # Freeing it, even as the child exits, would shut the parent's sockets down.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(user))
    # pyarrow stops its servers at exit, which would wait for threads that the child lacks.
    for finalizer in list(finalize._registry):  # type: ignore[attr-defined]
        if (found := finalizer.peek()) and isinstance(found[0], flight.FlightServerBase):
            finalizer.detach()


_is_inherited = False
if hasattr(os, "register_at_fork"):  # Windows has no `fork`
    os.register_at_fork(after_in_child=_after_fork)
