"""The examples in `clients/`, run by the commands of docs/how-to/languages.md on a server."""

import re
import subprocess
from pathlib import Path

import pytest

from tests.support.server import warehouse, wire

__all__ = ["warehouse", "wire"]

pytestmark = pytest.mark.languages

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/how-to/languages.md").read_text()
COMMANDS = dict(re.findall(r"```sh\ncd clients/(\w+)\n(.*?)```", PAGE, re.DOTALL))
OUTPUT = """\
inserted 1, updated 1
now: trip 1 costs 12.5
now: trip 2 costs 27.25
now: trip 3 costs 5.75
before: trip 1 costs 9.5
before: trip 2 costs 27.25
error: not_found
"""


def run(language, commands, url):
    line = ["bash", "-euc", commands.replace("grpc://127.0.0.1:8815", url)]
    folder = ROOT / "clients" / language
    return subprocess.run(line, cwd=folder, capture_output=True, text=True, timeout=900)


@pytest.mark.parametrize("language", ["java", "go", "node"])
def test_an_example_writes_reads_and_reports_errors(wire, language):
    done = run(language, COMMANDS[language], wire.url)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.sub(r"\x1b\[0m", "", done.stdout) == OUTPUT  # Maven resets the colours
    assert OUTPUT in PAGE

    # A table of that name is somebody's, so the example must stop before it writes or drops.
    table = f"{language}_trips"
    wire.create_trips(table, (7, "sf", 1, 1.0))
    again = run(language, COMMANDS[language].splitlines()[-1], wire.url)
    assert again.returncode != 0
    assert "[already_exists]" in again.stderr
    assert wire.rows(table) == [(7, "sf", 1, 1.0)]
