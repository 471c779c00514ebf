"""The driver for Amazon S3, and for the stores that speak its protocol."""

from collections.abc import Mapping, Sequence
from typing import Any

import aiohttp
from botocore import exceptions, handlers, parsers
from s3fs import S3FileSystem

from hudi_flight_engine.storage.base import ByteRange, TaggedBytes
from hudi_flight_engine.storage.clouds import driver
from hudi_flight_engine.storage.clouds.driver import (
    FailureKind,
    ListingPage,
    MultipartUpload,
    ObjectInfo,
    RequestError,
    WriteCondition,
)

_CONFIG = {
    "connect_timeout": driver.CONNECT_TIMEOUT_SECONDS,
    "read_timeout": driver.READ_TIMEOUT_SECONDS,
    "max_pool_connections": driver.MAX_REQUESTS,
    "retries": {"total_max_attempts": 1},
}
_BY_CODE = {
    "400": FailureKind.CREDENTIALS,  # the reply to a HEAD has no body to say that a token expired
    "ExpiredToken": FailureKind.CREDENTIALS,
    "InvalidToken": FailureKind.CREDENTIALS,
    "TokenRefreshRequired": FailureKind.CREDENTIALS,
    "ConditionalRequestConflict": FailureKind.BUSY,
    "OperationAborted": FailureKind.BUSY,
    "RequestTimeout": FailureKind.BUSY,
    "InternalError": FailureKind.BUSY,
    "SlowDown": FailureKind.BUSY,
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
    """Makes requests with the aiobotocore client that s3fs sets up. See `Driver`."""

    max_deletes = 1000
    needs_parts_in_order = False

    def __init__(self, bucket: str, options: Mapping[str, Any]) -> None:
        driver.check_options(options, S3FileSystem, ["profile"])
        options = {**options, "config_kwargs": _CONFIG | options.get("config_kwargs", {})}
        self._bucket = bucket
        self._clients: set[Any] = set()
        self._system = S3FileSystem(**options, asynchronous=True, skip_instance_cache=True)
        options = self._system.storage_options  # with those of fsspec's own configuration
        self._extra_arguments = dict(options.get("s3_additional_kwargs") or {})
        if options.get("requester_pays"):
            self._extra_arguments["RequestPayer"] = "requester"

    async def open(self) -> None:
        self._adopt(await self._system.set_session())

    async def close(self) -> None:
        for client in self._clients:
            await client.close()

    def translate_error(self, error: Exception) -> RequestError | None:
        # s3fs wraps the errors of its own requests, such as the one for a bucket's region.
        cause = error if isinstance(error, exceptions.ClientError) else error.__cause__
        if isinstance(cause, exceptions.ClientError):
            code = cause.response.get("Error", {}).get("Code") or ""
            status = cause.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
            if code == "NoSuchBucket":
                return driver.no_bucket_error()
            return driver.status_error(status, code, _BY_CODE.get(code))
        if isinstance(error, _NO_CREDENTIALS):
            return driver.no_credentials_error()
        return driver.unreachable_error() if isinstance(error, _NO_REPLY) else None

    async def get(self, key: str, byte_range: ByteRange | None) -> TaggedBytes:
        wanted = {"Range": f"bytes={byte_range.start}-{byte_range.end - 1}"} if byte_range else {}
        reply = await self._call("get_object", Key=key, **wanted)
        async with reply["Body"]:
            return TaggedBytes(await reply["Body"].read(), reply["ETag"])

    async def head(self, key: str) -> ObjectInfo:
        reply = await self._call("head_object", Key=key)
        metadata = {name.lower(): value for name, value in reply["Metadata"].items()}
        return ObjectInfo(reply["LastModified"], reply["ETag"], metadata.get(driver.WRITE_ID_KEY))

    async def list_page(self, prefix: str, token: str | None, *, deep: bool) -> ListingPage:
        more = ({} if deep else {"Delimiter": "/"}) | (
            {"ContinuationToken": token} if token else {}
        )
        reply = await self._call("list_objects_v2", Prefix=prefix, **more)
        return ListingPage(
            {entry["Key"]: entry["Size"] for entry in reply.get("Contents", ())},
            [entry["Prefix"] for entry in reply.get("CommonPrefixes", ())],
            reply.get("NextContinuationToken"),
        )

    async def put(self, key: str, data: bytes, condition: WriteCondition | None) -> str:
        more: dict[str, Any] = {}
        if condition:
            more = {"IfMatch": condition.tag} if condition.tag else {"IfNoneMatch": "*"}
            more["Metadata"] = {driver.WRITE_ID_KEY: condition.write_id}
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
            raise driver.status_error(200, code, _BY_CODE.get(code))

    async def delete_directory(self, key: str) -> None:
        """S3 has no directories: a folder is listed only while it holds something."""

    async def begin_upload(self, key: str) -> str:
        return str((await self._call("create_multipart_upload", Key=key))["UploadId"])

    async def put_part(self, upload: MultipartUpload, number: int, byte_range: ByteRange) -> str:
        part = {"PartNumber": number, "Body": upload.part(byte_range)}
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
        """Make one request, with those extra arguments, such as for encryption, that it takes."""
        client = await self._system.get_s3(self._bucket)  # with `cache_regions`, the region's own
        self._adopt(client)
        model = client.meta.service_model.operation_model(
            client.meta.method_to_api_mapping[operation]
        )
        extra = {
            name: value
            for name, value in self._extra_arguments.items()
            if name in model.input_shape.members
        }
        return await getattr(client, operation)(**extra | arguments | {"Bucket": self._bucket})

    def _adopt(self, client: Any) -> None:
        if client not in self._clients:
            self._clients.add(client)
            # Waiting for "100 Continue" before each body would double the time of a small write.
            client.meta.events.unregister("before-call.s3", handlers.add_expect_header)
