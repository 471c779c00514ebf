"""The server that `hudi_flight.connect` starts inside a program that opens a warehouse directly.

The client can be installed without the server, so it loads this module by name.
"""

import math
from collections.abc import Mapping

from hudi_flight_engine.errors import HudiError
from hudi_flight_server.server import Server

StartError = HudiError
"""What `start_server` raises, for the client, which cannot import the engine."""


def start_server(
    warehouse: str, storage_options: Mapping[str, str], maintenance: bool, token: str
) -> Server:
    """Start a server on a free loopback port, for the holder of `token` alone."""
    return Server(
        warehouse,
        host="127.0.0.1",
        port=0,
        storage_options=dict(storage_options),
        maintenance=maintenance,
        owner_token=token,
        sql_timeout=math.inf,  # there are no other users to protect
    )
