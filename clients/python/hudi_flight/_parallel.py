"""Several downloads at once, a few batches ahead of whoever takes them."""

import atexit
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from threading import Condition, Thread
from typing import Any, Generic, TypeVar
from weakref import WeakSet

from hudi_flight._download import Download
from hudi_flight._forks import check_not_inherited, is_inherited
from hudi_flight.errors import TransportError

Item = TypeVar("Item")
Items = Callable[[Download], Generator[Item, None, None]]

_THREADS = 4
_MOST_WAITING = 8
_EXIT_SECONDS = 1.0


def merged(
    downloads: Sequence[Download], items_of: Items[Item], timeout: float | None
) -> Generator[Item, None, None]:
    """The items of all the downloads, as they come. `timeout` is for each wait."""
    if len(downloads) == 1 and timeout is None:
        yield from items_of(downloads[0])
        return
    with closing(_Merge(downloads, items_of)) as merge:
        yield from merge.items(timeout)


class _Merge(Generic[Item]):
    def __init__(self, downloads: Sequence[Download], items_of: Items[Item]) -> None:
        self._downloads = downloads
        self._items_of = items_of
        self._unstarted = iter(downloads)
        self._unfinished = len(downloads)
        self._waiting: deque[Item] = deque()
        self._failure: BaseException | None = None
        self._is_closed = False
        self._changed = Condition()
        self.threads = [
            Thread(target=self._work, name="hudi-download", daemon=True)
            for _ in downloads[:_THREADS]
        ]

    def items(self, timeout: float | None) -> Generator[Item, None, None]:
        _running.add(self)
        for thread in self.threads:
            thread.start()
        while True:
            check_not_inherited()
            with self._changed:
                if not self._changed.wait_for(self._has_news, timeout):
                    raise TransportError(f"the read timed out: no rows came for {timeout} s")
                if self._failure:
                    raise self._failure
                if not self._waiting:
                    return
                item = self._waiting.popleft()
                self._changed.notify_all()
            yield item

    def close(self) -> None:
        if is_inherited():
            return
        with self._changed:
            self._is_closed = True
            self._failure = self._failure or TransportError("the read was cancelled")
            self._waiting.clear()
            self._changed.notify_all()
        for download in self._downloads:
            download.cancel()

    def _has_news(self) -> bool:
        return bool(self._waiting or self._failure or not self._unfinished)

    def _has_room(self) -> bool:
        return len(self._waiting) < _MOST_WAITING

    def _work(self) -> None:
        try:
            for download in self._unstarted:
                if self._is_closed:
                    return
                with closing(self._items_of(download)) as items:
                    if not all(map(self._offer, items)):
                        return
                with self._changed:
                    self._unfinished -= 1
                    self._changed.notify_all()
        except BaseException as error:
            with self._changed:
                self._failure = self._failure or error
                self._changed.notify_all()

    def _offer(self, item: Item) -> bool:
        with self._changed:
            self._changed.wait_for(self._has_room)
            if not self._is_closed:
                self._waiting.append(item)
                self._changed.notify_all()
            return not self._is_closed


_running: WeakSet[_Merge[Any]] = WeakSet()


@atexit.register
def _end_all() -> None:
    """A thread that comes back from Arrow while Python is ending would abort the process."""
    for merge in list(_running):
        merge.close()
        for thread in filter(Thread.is_alive, merge.threads):
            thread.join(_EXIT_SECONDS)
