"""The figures on disk: a file for each section and contender, so that one can be run again."""

import json
import os
import platform
import re
import statistics
from pathlib import Path

import pyarrow as pa


class Results:
    def __init__(self, folder):
        self._folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def save(self, section, contender, values, version):
        self._write(section, contender, values=values, version=version, machine=_machine())

    def add(self, section, contender, values, version):
        """Pools the runs with those of earlier rounds. A failure in one of those stands."""
        if earlier := self.part(section, contender).get("values"):
            pooled = {measure: earlier[measure] + found for measure, found in values.items()}
            self.save(section, contender, pooled, version)

    def skip(self, section, contender, reason):
        """Figures from when it was installed stay."""
        if "values" not in self.part(section, contender):
            self._write(section, contender, state="skipped", reason=reason)

    def fail(self, section, contender, reason):
        self._write(section, contender, state="failed", reason=reason)

    def part(self, section, contender):
        file = self._folder / f"{section}.{contender}.json"
        return json.loads(file.read_text()) if file.exists() else {"state": "not run"}

    def parts(self):
        names = [tuple(file.stem.split(".")) for file in sorted(self._folder.glob("*.json"))]
        return {name: self.part(*name) for name in names}

    def best(self, section, contenders, measure):
        """The values with the least median, or else a word for why there are none."""
        parts = [self.part(section, contender) for contender in contenders]
        found = [part["values"][measure] for part in parts if measure in part.get("values", ())]
        return min(found, key=statistics.median) if found else parts[0].get("state", "")

    def _write(self, section, contender, **part):
        (self._folder / f"{section}.{contender}.json").write_text(json.dumps(part, indent=1))


def _machine():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return (
        f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}, "
        f"{memory:.0f} GiB, Python {platform.python_version()}, pyarrow {pa.__version__}"
    )
