"""Getting requests through to a store: retries, fresh credentials, and the thread they run on."""

import asyncio
import atexit
import random
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, TypeVar

from hudi_flight_engine.errors import HudiError, UnsupportedError
from hudi_flight_engine.runtime.counters import STORE_REQUESTS
from hudi_flight_engine.runtime.forking import init_per_process, never_free
from hudi_flight_engine.runtime.threads import finish_queued_work, start_task
from hudi_flight_engine.storage.clouds.address import BucketAddress
from hudi_flight_engine.storage.clouds.driver import (
    MOST_REQUESTS,
    Driver,
    Fault,
    RequestError,
    unreachable,
)

Result = TypeVar("Result")

_DRIVERS = {"s3": ("s3", "S3Driver"), "gs": ("gcs", "GcsDriver"), "az": ("azure", "AzureDriver")}
_PAUSES_SECONDS = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6)
_PATIENCE_SECONDS = 12
"""No third attempt starts later. A second may, since the process may have been paused."""
_LONGEST_ATTEMPT_SECONDS = 300
_RELOGIN_SECONDS = 1
"""Credentials that never worked are looked up again no more often than this."""


@dataclass(eq=False)
class _Session:
    driver: Driver
    opened: float = field(default_factory=time.monotonic)
    has_worked: bool = False
    users: int = 0


class StoreConnection:
    """Callers block in `run`; everything else happens on the connection's own event loop."""

    def __init__(self, store: BucketAddress) -> None:
        self._store = store
        self._arguments = store.arguments()
        self._make_driver = _driver_class(store.cloud)
        self._session: _Session | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        init_per_process(self._start)

    def _start(self) -> None:
        if self._loop:  # the parent's
            never_free((self._loop, self._session))
        self._loop = self._session = None
        self._starting = threading.Lock()
        self._opening = asyncio.Lock()
        self._slots = asyncio.Semaphore(MOST_REQUESTS)
        self._is_down = False

    def run(self, work: Coroutine[Any, Any, Result]) -> Result:
        return asyncio.run_coroutine_threadsafe(work, self._running_loop()).result()

    def _running_loop(self) -> asyncio.AbstractEventLoop:
        with self._starting:
            if self._loop is None:
                loop = asyncio.new_event_loop()
                start_task(loop.run_forever, "store")
                atexit.register(self._close_at_exit)
                self._loop = loop
            return self._loop

    def _close_at_exit(self) -> None:
        if self._loop:  # a forked child inherits this call, but may have no loop
            finish_queued_work()  # or it would open the session again
            self.run(self._close())

    async def request(self, send: Callable[[Driver], Awaitable[Result]]) -> Result:
        """Send until there is an answer, or raise `RequestError`. It may take effect twice."""
        async with self._slots:
            # While the store is known to be down, the steps of a failing write do not each wait.
            pauses = iter(_PAUSES_SECONDS[:1] if self._is_down else _PAUSES_SECONDS)
            deadline = time.monotonic() + (1 if self._is_down else _PATIENCE_SECONDS)
            logins_left, may_be_late = 1, not self._is_down
            while True:
                try:
                    return await self._attempt(send)
                except RequestError as error:
                    if error.fault is Fault.CREDENTIALS and logins_left:
                        logins_left -= 1
                        continue
                    is_in_time = may_be_late or time.monotonic() < deadline
                    pause = next(pauses, None) if is_in_time else None
                    may_be_late = False
                    if pause is None or error.fault not in (Fault.BUSY, Fault.UNREACHABLE):
                        self._is_down = error.fault is Fault.UNREACHABLE
                        raise
                await asyncio.sleep(pause * random.uniform(0.5, 1))

    async def driver(self) -> Driver:
        return (await self._current()).driver

    async def _attempt(self, send: Callable[[Driver], Awaitable[Result]]) -> Result:
        session = await self._current()
        session.users += 1
        try:
            async with asyncio.timeout(_LONGEST_ATTEMPT_SECONDS):
                result = await send(session.driver)
        except Exception as error:
            failure = _explained(error, session.driver)
            STORE_REQUESTS.add(failure.fault.name.lower())
            if failure.fault is Fault.CREDENTIALS:
                self._retire(session)
            session.has_worked |= failure.fault in (Fault.MISSING, Fault.CONDITION)
            raise failure from None
        else:
            STORE_REQUESTS.add("ok")
            session.has_worked, self._is_down = True, False
            return result
        finally:
            session.users -= 1
            if session is not self._session and not session.users:
                await session.driver.close()

    def _retire(self, session: _Session) -> None:
        """The next session goes through the credential chain again, and so finds rotated keys."""
        is_due = session.has_worked or time.monotonic() > session.opened + _RELOGIN_SECONDS
        if session is self._session and is_due:
            self._session = None

    async def _current(self) -> _Session:
        async with self._opening:
            if self._session is None:
                self._session = _Session(await self._open())
            return self._session

    async def _open(self) -> Driver:
        try:
            driver = await asyncio.to_thread(self._make_driver, self._store.bucket, self._arguments)
            await driver.open()
        except HudiError:
            raise
        except Exception as error:
            reason = f"check the storage options and credentials ({type(error).__name__})"
            raise RequestError(Fault.OTHER, reason) from None
        return driver

    async def _close(self) -> None:
        if self._session:
            with suppress(Exception):  # the process is ending
                await self._session.driver.close()
            self._session = None


async def together(steps: Iterable[Awaitable[Result]]) -> list[Result]:
    """Results in order. A failure is raised only once no step is left running."""
    results = []
    for outcome in await asyncio.gather(*steps, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome
        results.append(outcome)
    return results


def _explained(error: Exception, driver: Driver) -> RequestError:
    if isinstance(error, RequestError):
        return error
    if known := driver.explain(error):
        return known
    if isinstance(error, TimeoutError | ConnectionError):
        return unreachable()
    return RequestError(Fault.OTHER, f"the request failed with {type(error).__name__}")


def _driver_class(cloud: str) -> Callable[[str, dict[str, Any]], Driver]:
    module, name = _DRIVERS[cloud]
    try:
        found: type[Driver] = getattr(import_module(f"{__package__}.{module}"), name)
    except ModuleNotFoundError as error:
        package = "hudi-flight[azure]" if cloud == "az" else "hudi-flight"
        raise UnsupportedError(
            f"{cloud}:// locations need the module {error.name}: pip install '{package}'"
        ) from error
    return found
