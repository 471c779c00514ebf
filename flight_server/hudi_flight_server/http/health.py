"""The standard gRPC health service, on a port of its own since Arrow cannot add it to Flight's."""

from concurrent.futures import ThreadPoolExecutor

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

_SERVICES = ("", "arrow.flight.protocol.FlightService")
_OPTIONS = [("grpc.so_reuseport", 0)]
"""Otherwise two servers could share a port, and answer for each other."""


class HealthPort:
    """Listens from when it is made, and answers NOT_SERVING until it is set ready."""

    def __init__(self, host: str, port: int) -> None:
        self._servicer = health.HealthServicer()
        self.set_ready(False)
        self._server = grpc.server(ThreadPoolExecutor(2, "hudi-health"), options=_OPTIONS)
        health_pb2_grpc.add_HealthServicer_to_server(self._servicer, self._server)
        try:
            self.port: int = self._server.add_insecure_port(f"{host}:{port}")
        except RuntimeError as error:
            raise OSError(error) from error
        self._server.start()

    def set_ready(self, is_ready: bool) -> None:
        states = health_pb2.HealthCheckResponse
        for service in _SERVICES:
            self._servicer.set(service, states.SERVING if is_ready else states.NOT_SERVING)

    def close(self) -> None:
        self._server.stop(None).wait()
