"""Object store emulators on loopback. `make test-stores` installs them.

A fixture yields an `Emulator`, and `emulator.location()` is a new folder in its bucket.
"""

import http.client
import os
import socket
import subprocess
import time
import uuid
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
from azure.storage.blob import BlobServiceClient
from botocore.session import Session

from hudi_flight_engine import Table
from hudi_flight_engine.storage.locations import open_storage
from tests.support.deferred import finish_deferred_work
from tests.support.proxy import Proxy

PROGRAMS = Path(__file__).parents[2] / ".venv-stores"
BUCKET = "testbucket"
KEY, SECRET = "testkey", "testsecret"
AZURE_ACCOUNT, AZURE_KEY = "testaccount", "dGVzdHNlY3JldA=="

_START_SECONDS = 90


@dataclass(frozen=True)
class StoreLocation:
    """A location, with the options that reach it."""

    uri: str
    options: dict

    def __truediv__(self, name):
        return replace(self, uri=f"{self.uri}/{name}")

    def storage(self, **settings):
        """The files, once earlier writes have released their locks and deleted their markers."""
        finish_deferred_work()
        return open_storage(self.uri, self.options, **settings)

    def create(self, schema, **settings):
        return Table.create(self.uri, schema, storage_options=self.options, **settings)

    def open(self, **settings):
        return Table.open(self.uri, storage_options=self.options, **settings)

    def arguments(self):
        """For `hudi-flight serve`."""
        return [self.uri, *(f"--storage-option={key}={text}" for key, text in self.options.items())]

    def fill_from(self, folder):
        storage = self.storage()
        for file in filter(Path.is_file, folder.rglob("*")):
            storage.replace(file.relative_to(folder).as_posix(), file.read_bytes())


@dataclass(frozen=True)
class Emulator:
    scheme: str
    port: int

    @property
    def endpoint(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def options(self):
        if self.scheme == "s3":
            return {"endpoint_url": self.endpoint, "key": KEY, "secret": SECRET}
        if self.scheme == "gs":
            return {"endpoint_url": self.endpoint, "token": "anon", "project": "test"}
        account = f"AccountName={AZURE_ACCOUNT};AccountKey={AZURE_KEY}"
        return {"connection_string": f"{account};BlobEndpoint={self.endpoint}/{AZURE_ACCOUNT}"}

    def location(self):
        return StoreLocation(f"{self.scheme}://{BUCKET}/f{uuid.uuid4().hex[:12]}", self.options)

    @contextmanager
    def proxied(self):
        """Yields a proxy, and a new location that is reached through it on a new connection."""
        with Proxy(self.port) as proxy:
            yield proxy, replace(self, port=proxy.port).location()

    def boto(self, service):
        return closing(
            Session().create_client(
                service,
                region_name="us-east-1",
                endpoint_url=self.endpoint,
                aws_access_key_id=KEY,
                aws_secret_access_key=SECRET,
            )
        )


@contextmanager
def running_minio(folder):
    root = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET}
    with bare_minio(folder, root) as emulator:
        with emulator.boto("s3") as client:
            client.create_bucket(Bucket=BUCKET)
        yield emulator


@contextmanager
def bare_minio(folder, variables):
    emulator = Emulator("s3", _free_port())
    line = ["server", folder / "data", "--address", f"127.0.0.1:{emulator.port}"]
    line += ["--certs-dir", folder / "certs", "--quiet"]
    settings = variables | {
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_CALLHOME_ENABLE": "off",
    }
    with _running("minio/bin/minio", line, settings) as process:
        _wait_for(process, emulator.port, "/minio/health/cluster", 200)
        yield emulator


@contextmanager
def running_azurite():
    emulator = Emulator("az", _free_port())
    line = ["--blobHost", "127.0.0.1", "--blobPort", emulator.port, "--inMemoryPersistence"]
    line += ["--disableTelemetry", "--skipApiVersionCheck", "--silent"]
    settings = {"AZURITE_ACCOUNTS": f"{AZURE_ACCOUNT}:{AZURE_KEY}"}
    with _running("azurite/node_modules/.bin/azurite-blob", line, settings) as process:
        _wait_for(process, emulator.port, "/", 400)
        address = emulator.options["connection_string"]
        with BlobServiceClient.from_connection_string(address) as client:
            client.create_container(BUCKET)
        yield emulator


@contextmanager
def running_fake_gcs(folder):
    emulator = Emulator("gs", _free_port())
    (folder / BUCKET).mkdir()
    line = ["-scheme", "http", "-host", "127.0.0.1", "-port", emulator.port, "-data", folder]
    line += ["-backend", "memory", "-log-level", "error", "-external-url", emulator.endpoint]
    line += ["-public-host", f"127.0.0.1:{emulator.port}"]
    with _running("gcs/**/fake-gcs-server-linux-amd64", line, {}) as process:
        _wait_for(process, emulator.port, f"/storage/v1/b/{BUCKET}", 200)
        yield emulator


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    with running_minio(tmp_path_factory.mktemp("minio")) as emulator:
        yield emulator


@pytest.fixture(scope="module")
def azurite():
    """One for each module, so that none lasts until its garbage collection after ten minutes."""
    with running_azurite() as emulator:
        yield emulator


@pytest.fixture(scope="session")
def fake_gcs(tmp_path_factory):
    with running_fake_gcs(tmp_path_factory.mktemp("gcs")) as emulator:
        yield emulator


@contextmanager
def _running(pattern, arguments, settings):
    program = next(PROGRAMS.glob(pattern), None)
    assert program, f"{pattern} is not installed; run make test-stores"
    line = [program, *map(str, arguments)]
    with subprocess.Popen(line, env=os.environ | settings, stdout=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            finish_deferred_work()
            process.kill()


def _wait_for(process, port, path, status):
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with (
            suppress(OSError),
            closing(http.client.HTTPConnection("127.0.0.1", port, 5)) as connection,
        ):
            connection.request("GET", path)
            if connection.getresponse().status == status:
                return
        time.sleep(0.1)
    raise AssertionError(f"{process.args[0]} did not start")


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
