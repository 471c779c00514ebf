"""The options that get a job into a guarded server."""

import pytest

import hudi_flight
from hudi_flight.spark._types import to_spark_schema
from hudi_flight_server.server import Server
from tests.datasource.scene import TRIPS, run_tasks, source
from tests.support.access import make_token, write_users
from tests.support.certificates import pem
from tests.support.server import trips

__all__ = ["pem"]


def test_a_job_needs_only_the_right_to_write_over_mutual_tls(pair, table, name, pem, tmp_path):
    with Server(
        pair.warehouse,
        tls_cert=pem / "server.crt",
        tls_key=pem / "server.key",
        tls_client_ca=pem / "client.crt",
        token_file=write_users(tmp_path / "users.toml", etl={"*": "write"}),
        maintenance=False,
    ) as server:
        options = {"url": server.url, "token": make_token("etl"), "tls_ca": pem / "server.crt"}
        with pytest.raises(hudi_flight.TransportError):
            source(pair, name, **options, retries=0).schema()

        options |= {"tls_cert": pem / "client.crt", "tls_key": pem / "client.key"}
        made, new = source(pair, name, **options), (5, "sf", 1, 50.0)
        writer = made.writer(made.schema(), False)
        writer.commit([writer.write(iter(trips(new).to_batches()))])
        reader = made.reader(made.schema())
        assert run_tasks(reader, reader.partitions()) == [*TRIPS, new]

        with pytest.raises(hudi_flight.DeniedError):
            source(pair, f"{name}_new", **options).writer(to_spark_schema(trips().schema), False)
