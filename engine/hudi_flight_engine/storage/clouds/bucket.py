"""Whole operations on a bucket, each made of as few requests as it can be.

A file of up to 16 MiB is written in one request, and a larger one in parts of 8 MiB, 8 at a time
(on GCS, in turn). Ranges are fetched side by side, in parts of the same size. Objects are deleted
in batches, of as many as the cloud allows.
"""

import asyncio
import uuid
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from hudi_flight_engine.runtime.forking import init_per_process
from hudi_flight_engine.storage.base import ByteRange, TaggedBytes
from hudi_flight_engine.storage.clouds.connection import BucketAddress, StoreConnection, gather_all
from hudi_flight_engine.storage.clouds.driver import (
    Driver,
    FailureKind,
    ListingPage,
    MultipartUpload,
    ObjectInfo,
    RequestError,
    WriteCondition,
)

Result = TypeVar("Result")

_PART_BYTES = 8 << 20
_MAX_CONCURRENT_PARTS = 8

_buckets: dict[BucketAddress, "Bucket"] = {}


def shared_bucket(address: BucketAddress) -> "Bucket":
    """Return the one `Bucket` for an address. Its tables share it for the life of the process."""
    return _buckets.get(address) or _buckets.setdefault(address, Bucket(StoreConnection(address)))


class Bucket:
    """The operations on one bucket, as coroutines to pass to `run`. They raise `RequestError`."""

    def __init__(self, connection: StoreConnection) -> None:
        self._connection = connection
        self._honours_conditions: bool | None = None
        init_per_process(self._reset)

    def _reset(self) -> None:
        self._lock = asyncio.Lock()

    def run(self, operation: Coroutine[Any, Any, Result]) -> Result:
        """Run one of the operations below, and wait for its result."""
        return self._connection.run(operation)

    async def get(self, key: str) -> TaggedBytes:
        return await self._connection.request(lambda driver: driver.get(key, None))

    async def get_ranges(self, key: str, ranges: Sequence[ByteRange]) -> list[bytes]:
        async def get_range(byte_range: ByteRange) -> bytes:
            parts = _split_into_parts(byte_range)
            return b"".join(await gather_all(self._get_part(key, part) for part in parts))

        return await gather_all(map(get_range, ranges))

    async def head(self, key: str) -> ObjectInfo | None:
        """Return what the store knows of an object, or None if it is missing."""
        try:
            return await self._connection.request(lambda driver: driver.head(key))
        except RequestError as error:
            if error.kind is FailureKind.MISSING:
                return None
            raise

    async def list_keys(self, prefix: str, *, deep: bool) -> ListingPage:
        """List all the keys with a prefix, or unless `deep`, only down to the next slash."""
        found, token = ListingPage({}, [], None), None
        directories: list[str] = []
        while True:
            page = await self._page(prefix, token, deep)
            found.sizes.update(page.sizes)
            found.prefixes.extend(page.prefixes)
            directories += page.directories
            if not (token := page.next_token):
                return found._replace(directories=directories)

    async def put(self, key: str, data: bytes | memoryview) -> None:
        if len(data) <= 2 * _PART_BYTES:
            await self._connection.request(lambda driver: driver.put(key, bytes(data), None))
            return
        upload_id = await self._connection.request(lambda driver: driver.begin_upload(key))
        upload = MultipartUpload(key, upload_id, memoryview(data))
        try:
            await self._finish(upload, await self._put_parts(upload))
        except RequestError:
            with suppress(RequestError):
                await self._connection.request(lambda driver: driver.abort_upload(upload))
            raise

    async def put_if(self, key: str, data: bytes, tag: str | None) -> str | None:
        """Write an object if it has this tag, or with None, if it is missing.

        Returns the new tag, or None if the condition failed.
        """
        condition = WriteCondition(tag, uuid.uuid4().hex)
        try:
            return await self._connection.request(lambda driver: driver.put(key, data, condition))
        except RequestError as error:
            is_gone = tag and error.kind is FailureKind.MISSING
            if error.kind is not FailureKind.CONDITION and not is_gone:
                raise
        # The write may have conflicted with itself: after a lost reply, we or aiohttp resend it.
        found = await self.head(key)
        return found.tag if found and found.write_id == condition.write_id else None

    async def check_and_put(self, key: str, data: bytes, tag: str | None) -> str | None:
        """Emulate `put_if` on a store without conditions. It is safe only within this process."""
        async with self._lock:
            found = await self.head(key)
            if (found.tag if found else None) != tag:
                return None
            return await self._connection.request(lambda driver: driver.put(key, data, None))

    async def honours_conditions(self, scratch_key: str) -> bool:
        """Whether the store refuses a second create and a stale swap. It is tried only once."""
        if self._honours_conditions is None:
            async with self._lock:
                if self._honours_conditions is None:
                    self._honours_conditions = await self._probe(scratch_key)
        return self._honours_conditions

    async def copy(self, source: str, target: str) -> None:
        await self._connection.request(lambda driver: driver.copy(source, target))

    async def delete(self, keys: Sequence[str]) -> None:
        step = (await self._connection.driver()).max_deletes
        await gather_all(self._delete(keys[at : at + step]) for at in range(0, len(keys), step))

    async def delete_folder(self, prefix: str) -> None:
        """Delete all the objects with a prefix, and then any real directories, deepest first."""
        found = await self.list_keys(prefix, deep=True)
        await self.delete(list(found.sizes))
        directories = [*found.directories, *([prefix.removesuffix("/")] if prefix else [])]
        for depth in sorted({key.count("/") for key in directories}, reverse=True):
            level = (key for key in directories if key.count("/") == depth)
            await gather_all(map(self._delete_directory, level))

    async def _probe(self, key: str) -> bool:
        try:
            first = await self.put_if(key, b"1", None)
            if first is None or await self.put_if(key, b"2", first) is None:
                return False
            return all(await gather_all(self._refuses(key, b"3", tag) for tag in (None, first)))
        except RequestError as error:
            if error.kind is FailureKind.NOT_IMPLEMENTED:
                return False
            raise
        finally:
            with suppress(RequestError):
                await self._delete([key])

    async def _refuses(self, key: str, data: bytes, tag: str | None) -> bool:
        """Whether a conditional write fails. Unlike `put_if`, it does not ask who won."""
        condition = WriteCondition(tag, uuid.uuid4().hex)
        try:
            await self._connection.request(lambda driver: driver.put(key, data, condition))
        except RequestError as error:
            if error.kind is not FailureKind.CONDITION:
                raise
            return True
        return False

    async def _page(self, prefix: str, token: str | None, deep: bool) -> ListingPage:
        return await self._connection.request(
            lambda driver: driver.list_page(prefix, token, deep=deep)
        )

    async def _delete(self, keys: Sequence[str]) -> None:
        await self._connection.request(lambda driver: driver.delete(keys))

    async def _delete_directory(self, key: str) -> None:
        await self._connection.request(lambda driver: driver.delete_directory(key))

    async def _get_part(self, key: str, byte_range: ByteRange) -> bytes:
        try:
            return (await self._connection.request(lambda driver: driver.get(key, byte_range))).data
        except RequestError as error:
            if error.kind is FailureKind.RANGE:
                return b""
            raise

    async def _put_parts(self, upload: MultipartUpload) -> list[str]:
        driver = await self._connection.driver()
        concurrency = 1 if driver.needs_parts_in_order else _MAX_CONCURRENT_PARTS
        waiting = enumerate(_split_into_parts(ByteRange(0, len(upload.data))), 1)
        receipts: dict[int, str] = {}

        async def put(number: int, byte_range: ByteRange, driver: Driver) -> str:
            return await driver.put_part(upload, number, byte_range)

        async def keep_putting() -> None:
            for number, byte_range in waiting:
                receipts[number] = await self._connection.request(partial(put, number, byte_range))

        await gather_all(keep_putting() for _ in range(concurrency))
        return [receipts[number] for number in sorted(receipts)]

    async def _finish(self, upload: MultipartUpload, receipts: list[str]) -> None:
        try:
            await self._connection.request(lambda driver: driver.finish_upload(upload, receipts))
        except RequestError as error:
            if error.kind is not FailureKind.MISSING:
                raise
            # If the first reply was lost, S3 has forgotten the upload by the second attempt.
            # It succeeded if the object has our size: a range across its end then has one byte.
            size = len(upload.data)
            if len(await self._get_part(upload.key, ByteRange(size - 1, size + 1))) != 1:
                raise


def _split_into_parts(byte_range: ByteRange) -> list[ByteRange]:
    starts = range(byte_range.start, byte_range.end, _PART_BYTES)
    return [ByteRange(start, min(start + _PART_BYTES, byte_range.end)) for start in starts]
