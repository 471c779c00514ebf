"""Whole operations on a bucket, each made of as few requests as it can be."""

import asyncio
import uuid
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from hudi_flight_engine.runtime.forking import init_per_process
from hudi_flight_engine.storage.base import ByteRange, TaggedBytes
from hudi_flight_engine.storage.clouds.address import BucketAddress
from hudi_flight_engine.storage.clouds.connection import StoreConnection, together
from hudi_flight_engine.storage.clouds.driver import (
    Condition,
    Driver,
    Fault,
    Head,
    MultipartUpload,
    Page,
    RequestError,
)

_PART_BYTES = 8 << 20
_PARTS_AT_ONCE = 8

_buckets: dict[BucketAddress, "Bucket"] = {}


def bucket_of(store: BucketAddress) -> "Bucket":
    """All tables of a store share its connection, for as long as the process lives."""
    return _buckets.get(store) or _buckets.setdefault(store, Bucket(StoreConnection(store)))


class Bucket:
    """Pass its coroutines to `run`. They raise `RequestError`."""

    def __init__(self, connection: StoreConnection) -> None:
        self.run = connection.run
        self._request = connection.request
        self._driver = connection.driver
        self._honours_conditions: bool | None = None
        init_per_process(self._start)

    def _start(self) -> None:
        self._one_at_a_time = asyncio.Lock()

    async def get(self, key: str) -> TaggedBytes:
        return await self._request(lambda driver: driver.get(key, None))

    async def get_spans(self, key: str, spans: Sequence[ByteRange]) -> list[bytes]:
        async def get_span(span: ByteRange) -> bytes:
            return b"".join(await together(self._get_part(key, part) for part in _parts(span)))

        return await together(map(get_span, spans))

    async def head(self, key: str) -> Head | None:
        try:
            return await self._request(lambda driver: driver.head(key))
        except RequestError as error:
            if error.fault is Fault.MISSING:
                return None
            raise

    async def list_keys(self, prefix: str, *, deep: bool) -> Page:
        found, token = Page({}, [], None), None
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
            await self._request(lambda driver: driver.put(key, bytes(data), None))
            return
        upload_id = await self._request(lambda driver: driver.begin_upload(key))
        upload = MultipartUpload(key, upload_id, memoryview(data))
        try:
            await self._finish(upload, await self._put_parts(upload))
        except RequestError:
            with suppress(RequestError):
                await self._request(lambda driver: driver.abort_upload(upload))
            raise

    async def put_if(self, key: str, data: bytes, tag: str | None) -> str | None:
        """The new tag, or None if the object has another tag, or with None, if it exists."""
        condition = Condition(tag, uuid.uuid4().hex)
        try:
            return await self._request(lambda driver: driver.put(key, data, condition))
        except RequestError as error:
            if error.fault is not Fault.CONDITION and not (tag and error.fault is Fault.MISSING):
                raise
        # It may have run into itself: we send it again after a lost reply, and so does aiohttp.
        found = await self.head(key)
        return found.tag if found and found.writer == condition.writer else None

    async def look_and_put(self, key: str, data: bytes, tag: str | None) -> str | None:
        """As `put_if`, for a store with no conditions. It holds only within this process."""
        async with self._one_at_a_time:
            found = await self.head(key)
            if (found.tag if found else None) != tag:
                return None
            return await self._request(lambda driver: driver.put(key, data, None))

    async def honours_conditions(self, scratch_key: str) -> bool:
        """Found out once, by trying it."""
        if self._honours_conditions is None:
            async with self._one_at_a_time:
                if self._honours_conditions is None:
                    self._honours_conditions = await self._probe(scratch_key)
        return self._honours_conditions

    async def copy(self, source: str, target: str) -> None:
        await self._request(lambda driver: driver.copy(source, target))

    async def delete(self, keys: Sequence[str]) -> None:
        most = (await self._driver()).most_deletes
        await together(self._delete(keys[at : at + most]) for at in range(0, len(keys), most))

    async def delete_folder(self, prefix: str) -> None:
        """A real directory can go only once it is empty."""
        found = await self.list_keys(prefix, deep=True)
        await self.delete(list(found.sizes))
        directories = [*found.directories, *([prefix.removesuffix("/")] if prefix else [])]
        for depth in sorted({key.count("/") for key in directories}, reverse=True):
            level = (key for key in directories if key.count("/") == depth)
            await together(map(self._delete_directory, level))

    async def _probe(self, key: str) -> bool:
        try:
            first = await self.put_if(key, b"1", None)
            if first is None or await self.put_if(key, b"2", first) is None:
                return False
            return all(await together(self._refuses(key, b"3", tag) for tag in (None, first)))
        except RequestError as error:
            if error.fault is Fault.NOT_IMPLEMENTED:
                return False
            raise
        finally:
            with suppress(RequestError):
                await self._delete([key])

    async def _refuses(self, key: str, data: bytes, tag: str | None) -> bool:
        """Unlike `put_if`, it need not ask whose write was in the way."""
        condition = Condition(tag, uuid.uuid4().hex)
        try:
            await self._request(lambda driver: driver.put(key, data, condition))
        except RequestError as error:
            if error.fault is not Fault.CONDITION:
                raise
            return True
        return False

    async def _page(self, prefix: str, token: str | None, deep: bool) -> Page:
        return await self._request(lambda driver: driver.page(prefix, token, deep=deep))

    async def _delete(self, keys: Sequence[str]) -> None:
        await self._request(lambda driver: driver.delete(keys))

    async def _delete_directory(self, key: str) -> None:
        await self._request(lambda driver: driver.delete_directory(key))

    async def _get_part(self, key: str, span: ByteRange) -> bytes:
        try:
            return (await self._request(lambda driver: driver.get(key, span))).data
        except RequestError as error:
            if error.fault is Fault.RANGE:
                return b""
            raise

    async def _put_parts(self, upload: MultipartUpload) -> list[str]:
        at_once = 1 if (await self._driver()).parts_in_order else _PARTS_AT_ONCE
        waiting = enumerate(_parts(ByteRange(0, len(upload.data))), 1)
        receipts: dict[int, str] = {}

        async def put(number: int, span: ByteRange, driver: Driver) -> str:
            return await driver.put_part(upload, number, span)

        async def keep_putting() -> None:
            for number, span in waiting:
                receipts[number] = await self._request(partial(put, number, span))

        await together(keep_putting() for _ in range(at_once))
        return [receipts[number] for number in sorted(receipts)]

    async def _finish(self, upload: MultipartUpload, receipts: list[str]) -> None:
        try:
            await self._request(lambda driver: driver.finish_upload(upload, receipts))
        except RequestError as error:
            # If the first reply was lost, S3 has forgotten the upload by the second attempt.
            end = len(upload.data)
            last = ByteRange(end - 1, end + 1)
            if error.fault is not Fault.MISSING or len(await self._get_part(upload.key, last)) != 1:
                raise


def _parts(span: ByteRange) -> list[ByteRange]:
    starts = range(span.start, span.end, _PART_BYTES)
    return [ByteRange(start, min(start + _PART_BYTES, span.end)) for start in starts]
