"""The client in the child of a `fork` works or is refused, and the parent goes on."""

from tests.support import forking
from tests.support.server import serving


def test_with_a_server(tmp_path):
    with serving(tmp_path) as wire:
        forking.run(forking.connecting, wire.url)


def test_with_a_warehouse(tmp_path):
    forking.run(forking.connecting, str(tmp_path))
