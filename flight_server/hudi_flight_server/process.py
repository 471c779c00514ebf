"""Tuning of the whole process's memory use and imports.

`hudi-flight serve` applies it before Arrow is imported, so this module must not import Arrow at
the top. An embedded server leaves its program's allocator and imports alone.
"""

import ctypes
import os
import sys
from contextlib import suppress
from importlib.abc import MetaPathFinder

_SMALL_MEMORY_LIMIT = 4 << 30
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
"""Options of glibc's `mallopt`."""


def configure_allocator(memory_limit: int | None) -> None:
    """Choose how freed memory goes back to the system. Call it before Arrow is imported.

    By default each thread keeps what it frees, which is fast but comes to hundreds of MiB.
    """
    # Left alone, glibc raises these until each heap keeps 64 MiB that nothing can trim.
    options = {_M_TRIM_THRESHOLD: 16 << 20, _M_MMAP_THRESHOLD: 8 << 20}
    if memory_limit and memory_limit < _SMALL_MEMORY_LIMIT:
        os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
        options = {_M_ARENA_MAX: 1}
    with suppress(AttributeError):  # only glibc has it
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)


def release_free_memory() -> None:
    """Return freed memory to the system, since other threads may not reuse this thread's heap."""
    import pyarrow as pa

    pa.default_memory_pool().release_unused()
    with suppress(AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)


def block_pandas_import() -> None:
    """Keep pyarrow from loading pandas, which would cost a server 35 MB and half a second."""
    if "pyarrow" not in sys.modules:  # otherwise the process is more than a server
        sys.meta_path.insert(0, _PandasBlocker())


class _PandasBlocker(MetaPathFinder):
    def find_spec(self, name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError("the server does not use pandas", name=name)
