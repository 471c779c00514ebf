"""The crate `hudi`, in process, through the driver in `workers/hudi_rs`."""

import os
import tomllib

from benchmarks.speed.contenders.base import ROOT, RunCounts, SkippedError, Worker

_MANIFEST = ROOT / "benchmarks/speed/workers/hudi_rs/Cargo.toml"


class HudiRs(Worker):
    """Its default: a metadata table with a record index."""

    runs = RunCounts(long=1, usual=3, short=3)
    ways = ("read", "read_stream")
    flags = ()

    def start(self):
        target = ROOT / os.environ.get("CARGO_TARGET_DIR", ".cache/cargo")
        driver = target / "release/hudi-rs-driver"
        if not driver.exists():
            raise SkippedError("the driver is not built; `make bench-peers` builds it")
        pin = tomllib.loads(_MANIFEST.read_text())["dependencies"]["hudi"]["version"]
        self.version = f"hudi-rs {pin.removeprefix('=')}"
        self.spawn([driver, *self.flags])


class HudiRsBare(HudiRs):
    runs = RunCounts(long=1, usual=2, short=2)
    flags = ("--no-metadata-table",)
