"""A fresh Python process that makes calls for a forked one.

The threads of DataFusion are lost in a fork, and it has no way to start them again.
"""

import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

from hudi_flight_engine.errors import StorageError
from hudi_flight_engine.forking import never_free

Result = TypeVar("Result")

_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


class Relay:
    """The process starts with the first call, and ends when this one does."""

    def __init__(self) -> None:
        self._process: Any = None
        self._lock = threading.Lock()

    def call(self, function: Callable[..., Result], *arguments: object) -> Result:
        """Everything travels by `pickle`, including what the function raises."""
        with self._lock:
            try:
                failure, result = self._exchange((function, arguments))
            except BaseException as error:
                self._end()  # or the next call would get this one's answer
                if isinstance(error, Exception) and not isinstance(error, MemoryError):
                    raise StorageError("the process that decodes Avro has failed") from error
                raise
        if failure:
            raise failure
        return cast(Result, result)

    def _exchange(self, request: object) -> Any:
        if self._process is None:
            command, pipe = [sys.executable, "-c", _PROGRAM, *sys.path], subprocess.PIPE
            # In a session of its own, so that Ctrl-C reaches only the caller.
            self._process = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, start_new_session=True
            )
            never_free(self._process)  # a further child must not flush half a request
        pickle.dump(request, self._process.stdin)
        self._process.stdin.flush()
        return pickle.load(self._process.stdout)

    def _end(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(OSError), process:
                process.kill()


def serve() -> None:
    """The other end."""
    with suppress(EOFError, BrokenPipeError):
        while True:
            function, arguments = pickle.load(sys.stdin.buffer)
            answer: tuple[Exception | None, object]
            try:
                answer = None, function(*arguments)
            except Exception as error:
                answer = error, None
            pickle.dump(answer, sys.stdout.buffer)
            sys.stdout.buffer.flush()
