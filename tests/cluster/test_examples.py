"""The examples of clusters.md, with real worker processes that talk to loopback only."""

import os
import subprocess
import sys

import pytest

from tests.support.docs import blocks
from tests.support.server import serving

pytestmark = pytest.mark.cluster

URL = "grpc://127.0.0.1:8815"
SPLIT, DASK, RAY = blocks("clusters.md")

ENVIRONMENT = {
    "DASK_SCHEDULER": "processes",  # which opens no socket
    "DASK_NUM_WORKERS": "1",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps a node on loopback
    "RAY_USAGE_STATS_ENABLED": "0",
}
START_RAY = """
import ray
ray.init(
    address="local",
    num_cpus=1,
    num_gpus=0,
    resources={"TPU": 0},  # or a machine with one would ask the cloud's metadata service
    object_store_memory=80 << 20,
    include_dashboard=False,
)
assert ray.util.get_node_ip_address() == "127.0.0.1"
"""


def run_example(folder, *sources):
    """Run code in a new process, whose server gives each of the table's partitions a part."""
    # Without this file, Ray asks metadata services for its cloud, even with statistics off.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    with pytest.MonkeyPatch.context() as patch, serving(folder / "warehouse") as wire:
        patch.setattr("hudi_flight_engine.read.plan._MIN_SPLIT_BYTES", 1)
        code = "\n".join([SPLIT.text, "assert len(parts) == 2", *sources]).replace(URL, wire.url)
        done = subprocess.run(
            [sys.executable, "-c", code],
            env=inherited | ENVIRONMENT | {"HOME": str(folder)},
            capture_output=True,
            text=True,
            timeout=300,
        )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_dask(tmp_path):
    output = run_example(tmp_path, DASK.text, 'print(frame["tip"].compute().dtype)')
    assert DASK.notes["prints"] in output
    assert "int64[pyarrow]" in output


def test_ray(tmp_path):
    assert RAY.notes["prints"] in run_example(tmp_path, START_RAY, RAY.text)
