"""Amazon S3, and the stores that speak its protocol."""

from collections.abc import Mapping, Sequence
from typing import Any

import aiohttp
from botocore import exceptions, handlers, parsers
from s3fs import S3FileSystem

from hudi_flight_engine.storage.base import ByteRange, TaggedBytes
from hudi_flight_engine.storage.clouds import driver
from hudi_flight_engine.storage.clouds.driver import (
    Condition,
    Fault,
    Head,
    MultipartUpload,
    Page,
    RequestError,
)

_CONFIG = {
    "connect_timeout": driver.CONNECT_SECONDS,
    "read_timeout": driver.SILENCE_SECONDS,
    "max_pool_connections": driver.MOST_REQUESTS,
    "retries": {"total_max_attempts": 1},
}
_BY_CODE = {
    "400": Fault.CREDENTIALS,  # the reply to a HEAD has no body to say that a token expired
    "ExpiredToken": Fault.CREDENTIALS,
    "InvalidToken": Fault.CREDENTIALS,
    "TokenRefreshRequired": Fault.CREDENTIALS,
    "ConditionalRequestConflict": Fault.BUSY,
    "OperationAborted": Fault.BUSY,
    "RequestTimeout": Fault.BUSY,
    "InternalError": Fault.BUSY,
    "SlowDown": Fault.BUSY,
}
_NO_REPLY = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    parsers.ResponseParserError,
    aiohttp.ClientError,
)
_NO_CREDENTIALS = (
    exceptions.NoCredentialsError,
    exceptions.PartialCredentialsError,
    exceptions.CredentialRetrievalError,
    exceptions.ProfileNotFound,
)


class S3Driver:
    most_deletes = 1000
    parts_in_order = False

    def __init__(self, bucket: str, options: Mapping[str, Any]) -> None:
        driver.check_options(options, S3FileSystem, ["profile"])
        options = {**options, "config_kwargs": _CONFIG | options.get("config_kwargs", {})}
        self._bucket = bucket
        self._system = S3FileSystem(**options, asynchronous=True, skip_instance_cache=True)
        self._system.retries = 1

    async def open(self) -> None:
        client = await self._system.set_session()
        # Asking leave to send each body would double the time of a small write.
        client.meta.events.unregister("before-call.s3", handlers.add_expect_header)

    async def close(self) -> None:
        await self._system._s3creator.__aexit__(None, None, None)

    def explain(self, error: Exception) -> RequestError | None:
        cause = error if isinstance(error, exceptions.ClientError) else error.__cause__
        if isinstance(cause, exceptions.ClientError):
            code = cause.response.get("Error", {}).get("Code") or ""
            status = cause.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
            if code == "NoSuchBucket":
                return driver.no_bucket()
            return driver.answered(status, code, _BY_CODE.get(code))
        if isinstance(error, _NO_CREDENTIALS):
            return driver.no_credentials()
        return driver.unreachable() if isinstance(error, _NO_REPLY) else None

    async def get(self, key: str, span: ByteRange | None) -> TaggedBytes:
        wanted = {"Range": f"bytes={span.start}-{span.end - 1}"} if span else {}
        reply = await self._call("get_object", Key=key, **wanted)
        async with reply["Body"]:
            return TaggedBytes(await reply["Body"].read(), reply["ETag"])

    async def head(self, key: str) -> Head:
        reply = await self._call("head_object", Key=key)
        metadata = {name.lower(): value for name, value in reply["Metadata"].items()}
        return Head(reply["LastModified"], reply["ETag"], metadata.get(driver.WRITER))

    async def page(self, prefix: str, token: str | None, *, deep: bool) -> Page:
        more = ({} if deep else {"Delimiter": "/"}) | (
            {"ContinuationToken": token} if token else {}
        )
        reply = await self._call("list_objects_v2", Prefix=prefix, **more)
        return Page(
            {entry["Key"]: entry["Size"] for entry in reply.get("Contents", ())},
            [entry["Prefix"] for entry in reply.get("CommonPrefixes", ())],
            reply.get("NextContinuationToken"),
        )

    async def put(self, key: str, data: bytes, condition: Condition | None) -> str:
        more: dict[str, Any] = {}
        if condition:
            more = {"IfMatch": condition.tag} if condition.tag else {"IfNoneMatch": "*"}
            more["Metadata"] = {driver.WRITER: condition.writer}
        return str((await self._call("put_object", Key=key, Body=data, **more))["ETag"])

    async def copy(self, source: str, target: str) -> None:
        origin = {"Bucket": self._bucket, "Key": source}
        await self._call("copy_object", Key=target, CopySource=origin)

    async def delete(self, keys: Sequence[str]) -> None:
        if len(keys) == 1:
            await self._call("delete_object", Key=keys[0])
            return
        objects = [{"Key": key} for key in keys]
        reply = await self._call("delete_objects", Delete={"Objects": objects, "Quiet": True})
        for code in {error["Code"] for error in reply.get("Errors", ())} - {"NoSuchKey"}:
            raise driver.answered(200, code, _BY_CODE.get(code))

    async def delete_directory(self, key: str) -> None:
        """A folder is listed only while it holds something."""

    async def begin_upload(self, key: str) -> str:
        return str((await self._call("create_multipart_upload", Key=key))["UploadId"])

    async def put_part(self, upload: MultipartUpload, number: int, span: ByteRange) -> str:
        part = {"PartNumber": number, "Body": upload.part(span)}
        reply = await self._call("upload_part", Key=upload.key, UploadId=upload.id, **part)
        return str(reply["ETag"])

    async def finish_upload(self, upload: MultipartUpload, receipts: list[str]) -> None:
        parts = [{"PartNumber": number, "ETag": tag} for number, tag in enumerate(receipts, 1)]
        await self._call(
            "complete_multipart_upload",
            Key=upload.key,
            UploadId=upload.id,
            MultipartUpload={"Parts": parts},
        )

    async def abort_upload(self, upload: MultipartUpload) -> None:
        await self._call("abort_multipart_upload", Key=upload.key, UploadId=upload.id)

    async def _call(self, operation: str, **arguments: Any) -> Any:
        """Through s3fs, which adds what the options ask for, such as encryption."""
        return await self._system._call_s3(operation, Bucket=self._bucket, **arguments)
