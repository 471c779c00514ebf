"""The commands of postgres.md, from an empty database to a query."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.support.docs import blocks
from tests.support.postgres import program
from tests.support.server import COMMAND

pytestmark = pytest.mark.postgres


def test_the_guide_runs(postgres, tmp_path):
    path = [Path(COMMAND).parent, Path(program("psql")).parent, os.environ["PATH"]]
    environment = os.environ | {
        "PATH": os.pathsep.join(map(str, path)),
        "PGHOST": "127.0.0.1",
        "PGPORT": str(postgres.port),
        "PGUSER": "postgres",
    }
    scripts = [block for block in blocks("postgres.md") if block.language == "sh"]
    assert sum("prints" in block.notes for block in scripts) == 3
    for block in scripts:
        line = ["bash", "-ec", block.text]
        done = subprocess.run(line, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert block.notes.get("prints", "") in done.stdout
