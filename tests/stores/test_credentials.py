"""Credentials come from the usual chain, and change with no restart."""

import json
import subprocess
from dataclasses import replace

import pytest

from hudi_flight_engine.errors import StorageError
from tests.support.proxy import s3_error
from tests.support.server import COMMAND, serving, trips
from tests.support.stores import KEY

pytestmark = pytest.mark.stores


class Provider:
    """Issues MinIO's temporary tokens through a `credential_process`, and counts the calls."""

    def __init__(self, minio, folder):
        self._minio = minio
        self._token, self._calls = folder / "token", folder / "calls"
        self.config = folder / "config"
        command = f'sh -c "echo >> {self._calls}; cat {self._token}"'
        self.config.write_text(f"[default]\ncredential_process = {command}\n")

    @property
    def calls(self):
        return len(self._calls.read_text())

    def issue(self):
        with self._minio.boto("sts") as client:
            role = {"RoleArn": "arn:minio:iam:::role/test", "RoleSessionName": "test"}
            token = client.assume_role(**role, DurationSeconds=3600)["Credentials"]
        self._token.write_text(json.dumps({"Version": 1, **token}, default=str))
        return token["AccessKeyId"]


@pytest.mark.parametrize("refusal", [(400, "ExpiredToken"), (403, "InvalidAccessKeyId")])
def test_a_rejected_token_is_replaced(minio, tmp_path, monkeypatch, refusal):
    provider = Provider(minio, tmp_path)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(provider.config))
    first = provider.issue()
    before, after = (1, "oslo", 1, 1.0), (2, "oslo", 1, 2.0)
    with minio.proxied() as (proxy, location):
        options = {"endpoint_url": location.options["endpoint_url"]}
        with serving(location.uri, storage_options=options) as wire:
            wire.create_trips("t", before)
            assert (wire.rows("t"), provider.calls) == ([before], 1)

            provider.issue()
            proxy.intercept = lambda request: (
                s3_error(*refusal)
                if first in request.headers["authorization"]
                else proxy.forward(request)
            )
            wire.put(trips(after), table="t", operation="upsert")
            assert (wire.rows("t"), provider.calls) == ([before, after], 2)


def test_a_wrong_secret_is_named_as_such(minio):
    location = minio.location()
    with pytest.raises(StorageError, match=r"403 \(SignatureDoesNotMatch\)"):
        replace(location, options=location.options | {"secret": "wrong"}).storage().names("")


def test_no_credentials_at_all(minio):
    with pytest.raises(StorageError, match="no usable credentials"):
        replace(minio.location(), options={"endpoint_url": minio.endpoint}).storage().names("")


def test_keys_from_the_environment(minio, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", minio.options["secret"])
    with minio.proxied() as (_, location):
        location.storage().touch("x")
        options = {"endpoint_url": location.options["endpoint_url"]}
        assert replace(location, options=options).storage().names("") == ["x"]


def test_an_azure_uri_in_hadoop_form(azurite):
    location = azurite.location()
    location.storage().touch("x")
    _, _, container, folder = location.uri.split("/")
    # The connection string decides where the requests go.
    uri = f"abfs://{container}@testaccount.dfs.invalid/{folder}"
    assert replace(location, uri=uri).storage().names("") == ["x"]


@pytest.mark.parametrize(
    ("option", "complaint"),
    [("secret=hush", "SignatureDoesNotMatch"), ("secrt=hush", '"secret"?'), ("hush", "KEY=VALUE")],
)
def test_a_server_does_not_start_with_a_bad_option(minio, option, complaint):
    arguments = [one for one in minio.location().arguments() if "=secret=" not in one]
    line = [COMMAND, "serve", *arguments, "--port=0", f"--storage-option={option}"]
    ended = subprocess.run(line, capture_output=True, text=True, timeout=120)
    assert ended.returncode != 0
    assert complaint in ended.stderr
    assert "hush" not in ended.stderr
