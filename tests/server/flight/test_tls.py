"""TLS and mutual TLS, with certificates made for the test."""

import pytest
from pyarrow import flight

import hudi_flight
from hudi_flight_server.server import Server
from hudi_flight_server.settings import SettingError
from tests.support.access import make_token, write_users
from tests.support.server import Wire


def is_served(url, **files):
    with Wire(url, **{key: path.read_bytes() for key, path in files.items()}).client as client:
        try:
            return bool(client.list_actions())
        except flight.FlightUnavailableError:
            return False


def test_tls(tmp_path, pem):
    with Server(tmp_path, tls_cert=pem / "server.crt", tls_key=pem / "server.key") as server:
        assert server.url.startswith("grpc+tls://")
        assert is_served(server.url, tls_root_certs=pem / "server.crt")
        assert not is_served(server.url, tls_root_certs=pem / "other.crt")
        assert not is_served(server.url.replace("+tls", ""))


def test_mutual_tls_goes_with_tokens(tmp_path, pem):
    trust = {"tls_root_certs": pem / "server.crt"}
    with Server(
        tmp_path / "lake",
        tls_cert=pem / "server.crt",
        tls_key=pem / "server.key",
        tls_client_ca=pem / "client.crt",
        token_file=write_users(tmp_path / "users.toml", etl={"*": "read"}),
    ) as server:
        url = server.url
        assert not is_served(url, **trust)
        assert not is_served(
            url, **trust, cert_chain=pem / "other.crt", private_key=pem / "other.key"
        )
        own = {"tls_cert": pem / "client.crt", "tls_key": pem / "client.key"}
        with pytest.raises(flight.FlightUnauthenticatedError):
            is_served(url, **trust, cert_chain=own["tls_cert"], private_key=own["tls_key"])
        with hudi_flight.connect(
            url, token=make_token("etl"), tls_ca=pem / "server.crt", **own
        ) as db:
            assert db.table_names() == []


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"tls_cert": "server.crt"}, "go together"),
        ({"tls_client_ca": "client.crt"}, "needs --tls-cert"),
        ({"tls_cert": "server.crt", "tls_key": "none"}, "--tls-key: cannot read"),
        ({"tls_cert": "server.crt", "tls_key": "other.key"}, "its own"),
        ({"tls_cert": "server.crt", "tls_key": "server.key", "tls_client_ca": "other.key"}, "PEM"),
    ],
)
def test_wrong_files_start_no_server(tmp_path, pem, files, words):
    with pytest.raises(SettingError, match=words):
        Server(tmp_path, **{setting: pem / name for setting, name in files.items()})
