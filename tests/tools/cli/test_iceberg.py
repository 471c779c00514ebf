"""The `iceberg` command, and the catalog of a real `serve --http-port`."""

import json
import re
import signal
import subprocess
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

from tests.support.command import run, run_for_json, run_for_output
from tests.support.server import serve_process


def read_metadata(output):
    assert re.fullmatch(r"file:///.*\.metadata\.json\n", output)
    return json.loads(Path(output.strip().removeprefix("file://")).read_text())


def test_the_command_prints_just_the_file_of_the_latest_commit(trips, warehouse):
    first = run_for_output(f"iceberg {trips}")
    assert run_for_json(f"iceberg {trips}") == first.strip()
    snapshot = read_metadata(first)["current-snapshot-id"]
    embedded = run_for_output(f"iceberg {trips} --warehouse", warehouse)
    assert read_metadata(embedded)["current-snapshot-id"] == snapshot

    run_for_output(f"delete {trips} --filter 'id = 1' --yes")
    assert read_metadata(run_for_output(f"iceberg {trips}"))["current-snapshot-id"] != snapshot
    assert read_metadata(first)["current-snapshot-id"] == snapshot


def test_a_missing_table_prints_no_path(name):
    result = run(f"iceberg {name}")
    assert (result.exit_code, result.stdout) == (4, "")


def test_serve_announces_the_port_logs_its_calls_and_stops_with_a_client_connected(
    trips, warehouse
):
    flags = "--http-port", 0, "--no-maintenance"
    with serve_process(warehouse, *flags, stderr=subprocess.PIPE) as (process, _):
        announced = re.fullmatch(r"http on http://(127\.0\.0\.1:\d+)\n", process.stdout.readline())
        with closing(HTTPConnection(announced[1])) as connection:
            connection.request("GET", f"/iceberg/v1/namespaces/default/tables/{trips}")
            assert json.load(connection.getresponse())["metadata"]["format-version"] == 2
            process.send_signal(signal.SIGTERM)
            assert process.wait() == 0
        log = process.stderr.read()
    assert f"kind=iceberg_load tables={trips} code=ok" in log
    assert set(re.findall(r"level=(\w+)", log)) == {"info"}
