"""A real `hudi-flight serve` with its two extra ports, and its log in a file."""

import json
from contextlib import contextmanager
from http.client import HTTPConnection

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from tests.support.server import Wire, serve_process


class Served:
    def __init__(self, process, url, log):
        self.process, self.wire, self._log = process, Wire(url), log
        self.web, self._health = (process.stdout.readline().split("//")[1].strip() for _ in "ab")

    def get(self, path):
        connection = HTTPConnection(self.web)
        connection.request("GET", path)
        with connection.getresponse() as response:
            return response.status, response.read().decode()

    def metrics(self):
        """By name, less its prefix, and then the labels' values: `calls_total ok read`."""
        return {
            " ".join([one.name.removeprefix("hudi_flight_"), *one.labels.values()]): one.value
            for family in text_string_to_metric_families(self.get("/metrics")[1])
            for one in family.samples
        }

    def health(self, service=""):
        with grpc.insecure_channel(self._health, [("grpc.enable_http_proxy", 0)]) as channel:
            request = health_pb2.HealthCheckRequest(service=service)
            status = health_pb2_grpc.HealthStub(channel).Check(request).status
        return health_pb2.HealthCheckResponse.ServingStatus.Name(status)

    def events(self):
        return [json.loads(line) for line in self._log.read_text().split("\n")[:-1]]


@contextmanager
def served(warehouse, log, *options, env=None):
    flags = ["--metrics-port", 0, "--health-port", 0, "--log-format", "json", *options]
    with (
        log.open("w") as file,
        serve_process(warehouse, *flags, stderr=file, env=env) as (process, url),
    ):
        server = Served(process, url, log)
        with server.wire.client:
            yield server
