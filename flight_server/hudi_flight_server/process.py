"""Choices for the whole process."""

import ctypes
import os
import sys
from contextlib import suppress
from importlib.abc import MetaPathFinder

_TIGHT_BYTES = 4 << 30
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def configure_allocator(memory_limit: int | None) -> None:
    """Call it before Arrow is imported.

    By default each thread keeps what it frees, which is fast but comes to hundreds of MiB.
    """
    # Left alone, glibc raises these until each heap keeps 64 MiB that nothing can trim.
    options = {_M_TRIM_THRESHOLD: 16 << 20, _M_MMAP_THRESHOLD: 8 << 20}
    if memory_limit and memory_limit < _TIGHT_BYTES:
        os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
        options = {_M_ARENA_MAX: 1}
    with suppress(AttributeError):  # only glibc has it
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)


def release_free_memory() -> None:
    """After a large upload. Each thread has its own heap, so the next may not reuse this one's."""
    import pyarrow as pa

    pa.default_memory_pool().release_unused()
    with suppress(AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)


class _Refusal(MetaPathFinder):
    def find_spec(self, name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError("the server does not use pandas", name=name)


def block_pandas_import() -> None:
    """Only for a process that is nothing but a server, before Arrow is imported."""
    if "pyarrow" not in sys.modules:  # or the process has other users
        sys.meta_path.insert(0, _Refusal())
