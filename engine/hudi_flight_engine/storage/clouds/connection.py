"""Reaching a bucket of an object store: its address, retries, credentials and an event loop."""

from __future__ import annotations

import asyncio
import atexit
import json
import random
import re
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from typing import Any, TypeVar

from hudi_flight_engine.errors import HudiError, InvalidRequestError, UnsupportedError
from hudi_flight_engine.runtime.counters import STORE_REQUESTS
from hudi_flight_engine.runtime.forking import init_per_process, never_free
from hudi_flight_engine.runtime.threads import finish_queued_work, start_task
from hudi_flight_engine.storage.clouds.driver import (
    MAX_REQUESTS,
    Driver,
    FailureKind,
    RequestError,
    unreachable_error,
)

Result = TypeVar("Result")

_DRIVERS = {"s3": ("s3", "S3Driver"), "gs": ("gcs", "GcsDriver"), "az": ("azure", "AzureDriver")}
_RETRYABLE = (FailureKind.BUSY, FailureKind.UNREACHABLE)
_BACKOFF_SECONDS = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6)
_RETRY_DEADLINE_SECONDS = 12
"""No retry starts after this, except the first: the process may only have been paused."""
_ATTEMPT_TIMEOUT_SECONDS = 300
_RELOGIN_SECONDS = 1
"""Credentials that never worked are looked up again no more often than this."""

_CLOUDS = {"s3": "s3", "s3a": "s3", "gs": "gs", "az": "az", "abfs": "az", "abfss": "az"}
_BUCKET = re.compile(r"[\w.-]+")
_AZURE_HOST = re.compile(r"([\w-]+)@(\w+)\.(?:dfs|blob)\.([\w.-]+)")
_NUMERIC_SUFFIXES = ("timeout", "size", "concurrency", "connections")
"""Numeric options are known by their names, since a secret may be all digits too."""


class StoreConnection:
    """The connection to one bucket, over which a limited number of requests are in flight.

    Callers block in `run`. Everything else happens on the connection's own event loop.
    """

    def __init__(self, address: BucketAddress) -> None:
        self._bucket = address.bucket
        self._arguments = address.arguments()
        self._driver_class = _import_driver(address.cloud)
        self._current: _OpenDriver | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        init_per_process(self._reset)

    def _reset(self) -> None:
        if self._loop:  # the parent's
            never_free((self._loop, self._current))
        self._loop = self._current = None
        self._starting = threading.Lock()
        self._opening = asyncio.Lock()
        self._slots = asyncio.Semaphore(MAX_REQUESTS)
        self._is_down = False

    def run(self, work: Coroutine[Any, Any, Result]) -> Result:
        """Run a coroutine on the connection's event loop, and wait for its result."""
        return asyncio.run_coroutine_threadsafe(work, self._running_loop()).result()

    def _running_loop(self) -> asyncio.AbstractEventLoop:
        with self._starting:
            if self._loop is None:
                loop = asyncio.new_event_loop()
                loop.set_default_executor(_EngineThreads())
                start_task(loop.run_forever, "store")
                atexit.register(self._close_at_exit)
                self._loop = loop
            return self._loop

    def _close_at_exit(self) -> None:
        if self._loop:  # a forked child inherits this call, but may have no loop
            finish_queued_work()  # or it would open the driver again
            self.run(self._close())

    async def request(self, send: Callable[[Driver], Awaitable[Result]]) -> Result:
        """Send a request until the store answers it, or raise `RequestError`.

        A busy or unreachable store is retried with backoff, and rejected credentials are looked up
        again once. So a request may take effect twice.
        """
        async with self._slots:
            # While the store is known to be down, the steps of a failing write do not each wait.
            pauses = iter(_BACKOFF_SECONDS[:1] if self._is_down else _BACKOFF_SECONDS)
            deadline = time.monotonic() + (1 if self._is_down else _RETRY_DEADLINE_SECONDS)
            logins_left, ignores_deadline = 1, not self._is_down
            while True:
                try:
                    return await self._attempt(send)
                except RequestError as error:
                    if error.kind is FailureKind.CREDENTIALS and logins_left:
                        logins_left -= 1
                        continue
                    is_in_time = ignores_deadline or time.monotonic() < deadline
                    pause = (error.retry_seconds or next(pauses, None)) if is_in_time else None
                    ignores_deadline = False
                    if pause is None or error.kind not in _RETRYABLE:
                        self._is_down = error.kind is FailureKind.UNREACHABLE
                        raise
                await asyncio.sleep(pause * random.uniform(0.5, 1))

    async def driver(self) -> Driver:
        return (await self._current_driver()).driver

    async def _attempt(self, send: Callable[[Driver], Awaitable[Result]]) -> Result:
        in_use = await self._current_driver()
        in_use.users += 1
        try:
            async with asyncio.timeout(_ATTEMPT_TIMEOUT_SECONDS):
                result = await send(in_use.driver)
        except Exception as error:
            failure = _translate_error(error, in_use.driver)
            STORE_REQUESTS.add(failure.kind.name.lower())
            if failure.kind is FailureKind.CREDENTIALS:
                self._retire(in_use)
            in_use.has_worked |= failure.kind in (FailureKind.MISSING, FailureKind.CONDITION)
            raise failure from None
        else:
            STORE_REQUESTS.add("ok")
            in_use.has_worked, self._is_down = True, False
            return result
        finally:
            in_use.users -= 1
            if in_use is not self._current and not in_use.users:
                await in_use.driver.close()

    def _retire(self, in_use: _OpenDriver) -> None:
        """Have the next request go through the credential chain again, and so find rotated keys."""
        is_due = in_use.has_worked or time.monotonic() > in_use.opened + _RELOGIN_SECONDS
        if in_use is self._current and is_due:
            self._current = None

    async def _current_driver(self) -> _OpenDriver:
        async with self._opening:
            if self._current is None:
                self._current = _OpenDriver(await self._open())
            return self._current

    async def _open(self) -> Driver:
        try:
            driver = await asyncio.to_thread(self._driver_class, self._bucket, self._arguments)
            await driver.open()
        except HudiError:
            raise
        except Exception as error:
            reason = f"check the storage options and credentials ({type(error).__name__})"
            raise RequestError(FailureKind.OTHER, reason) from None
        return driver

    async def _close(self) -> None:
        if self._current:
            with suppress(Exception):  # the process is ending
                await self._current.driver.close()
            self._current = None


class _EngineThreads(ThreadPoolExecutor):
    """Runs a loop's blocking calls on the engine's threads. asyncio takes no other base class.

    Its own threads stop before the process exits, when a lock may have yet to be released.
    """

    def submit(self, work: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Future[Result]:
        return start_task(partial(work, *args, **kwargs), "store-call")


@dataclass(eq=False)
class _OpenDriver:
    """An open driver with its credentials. Once retired, it is closed by its last user."""

    driver: Driver
    opened: float = field(default_factory=time.monotonic)
    has_worked: bool = False
    users: int = 0


async def gather_all(steps: Iterable[Awaitable[Result]]) -> list[Result]:
    """Like `asyncio.gather`, but a failure is raised only once no step is left running."""
    results = []
    for outcome in await asyncio.gather(*steps, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome
        results.append(outcome)
    return results


def _translate_error(error: Exception, driver: Driver) -> RequestError:
    if isinstance(error, RequestError):
        return error
    if known := driver.translate_error(error):
        return known
    if isinstance(error, TimeoutError | ConnectionError):
        return unreachable_error()
    return RequestError(FailureKind.OTHER, f"the request failed with {type(error).__name__}")


def _import_driver(cloud: str) -> Callable[[str, dict[str, Any]], Driver]:
    """Import a cloud's driver only when it is needed, since its SDK is slow to load."""
    module, name = _DRIVERS[cloud]
    try:
        found: type[Driver] = getattr(import_module(f"{__package__}.{module}"), name)
    except ModuleNotFoundError as error:
        package = "hudi-flight[azure]" if cloud == "az" else "hudi-flight"
        raise UnsupportedError(
            f"{cloud}:// locations need the module {error.name}; run pip install '{package}'"
        ) from error
    return found


# URIs and storage options


@dataclass(frozen=True)
class BucketAddress:
    """A bucket, with the options by which it is reached."""

    cloud: str
    bucket: str
    options: frozenset[tuple[str, str]] = field(repr=False)

    @property
    def rewrite_seconds(self) -> float:
        """The least time between two writes to one object. GCS refuses any that come sooner."""
        return 1.0 if self.cloud == "gs" else 0.0

    def arguments(self) -> dict[str, Any]:
        """Return the options as the fsspec file system takes them: typed, with `a.b` inside `a`."""
        arguments: dict[str, Any] = {}
        for name, text in sorted(self.options):
            *outer, last = name.split(".")
            nested = arguments
            for part in outer:
                nested = nested.setdefault(part, {})
                if not isinstance(nested, dict):
                    raise InvalidRequestError(f'the storage option "{part}" must be a JSON object')
            nested[last] = _parse_option(name, text)
        return arguments


def parse_uri(uri: str, options: Mapping[str, str]) -> tuple[BucketAddress, str]:
    """Return the bucket, and the folder in it. Names are taken as they stand, with no % escapes."""
    scheme, _, rest = uri.partition("://")
    if scheme not in _CLOUDS:
        raise UnsupportedError(
            f"{scheme}:// locations are not supported; give a local folder, or s3://, gs://, az:// "
            "or abfs://"
        )
    cloud = _CLOUDS[scheme]
    bucket, _, folder = rest.rstrip("/").partition("/")
    chosen = _select_options(cloud, options)
    if cloud == "az" and (host := _AZURE_HOST.fullmatch(bucket)):
        bucket, account, domain = host.groups()
        chosen = {"account_name": account, "account_host": f"{account}.blob.{domain}", **chosen}
    if not _BUCKET.fullmatch(bucket) or (folder and {"", ".", ".."} & set(folder.split("/"))):
        raise InvalidRequestError(f"a location must look like {scheme}://BUCKET/FOLDER")
    return BucketAddress(cloud, bucket, frozenset(chosen.items())), folder


def _select_options(cloud: str, options: Mapping[str, str]) -> dict[str, str]:
    """Keep the options for one cloud. `s3.NAME` is for S3 alone, and wins over a plain `NAME`."""
    shared, own = {}, {}
    for name, text in options.items():
        scheme, _, rest = name.partition(".")
        if not rest or scheme not in _CLOUDS:
            shared[name] = text
        elif _CLOUDS[scheme] == cloud:
            own[rest] = text
    return shared | own


def _parse_option(name: str, text: str) -> Any:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if not text.startswith("{") and not name.endswith(_NUMERIC_SUFFIXES):
        return text
    try:
        return json.loads(text)
    except ValueError:
        kind = "a JSON object" if text.startswith("{") else "a number"
        raise InvalidRequestError(f'the storage option "{name}" must be {kind}') from None
