"""The steps in docker/, run without Docker. They cover the commands in docs/how-to/operating.md."""

import json
import os
import shutil
import subprocess
from contextlib import ExitStack

import pytest

from tests.packaging.test_installs import ROOT, built_wheel, run
from tests.server.http.served import Served, served
from tests.support.stores import PROGRAMS, bare_minio

PREFIX = "/opt/hudi-flight"
ROW = (1, "sf", 1, 10.0)


def instructions(name):
    """The arguments of each of the Dockerfile's instructions with this name."""
    lines = (ROOT / "docker/Dockerfile").read_text().replace("\\\n", "").splitlines()
    return [line.partition(" ")[2] for line in lines if line.startswith(f"{name} ")]


def copy_as_the_image_does(workdir, prefix):
    for *sources, target in (one.split() for one in instructions("COPY") if "--from" not in one):
        for source in sources:
            place = workdir / target.replace(PREFIX, str(prefix))
            (shutil.copytree if (ROOT / source).is_dir() else shutil.copy)(ROOT / source, place)


def on_loopback(variables):
    ports = {name: "0" for name in variables if name.endswith("_PORT")}
    return variables | ports | {"HUDI_FLIGHT_HOST": "127.0.0.1", "HUDI_FLIGHT_PORT": "0"}


@pytest.mark.packaging
def test_the_images_steps_give_a_server_that_passes_its_health_check(installed, tmp_path):
    prefix = installed(built_wheel)  # which saves installing the dependencies again

    def here(text):
        return text.replace(PREFIX, str(prefix)).replace("/warehouse", str(tmp_path / "warehouse"))

    (source := tmp_path / "source").mkdir()
    copy_as_the_image_does(source, prefix)
    run(prefix / "bin/pip", "uninstall", "--yes", "hudi-flight", cwd=source)
    run("sh", "-c", here(instructions("RUN")[0].partition("&&")[2]), cwd=source)
    shutil.rmtree(source)

    variables = dict(pair.split("=") for pair in here(*instructions("ENV")).split())
    entry = json.loads(*instructions("ENTRYPOINT")) + json.loads(here(*instructions("CMD")))
    check = json.loads(here(*instructions("HEALTHCHECK")).partition(" CMD ")[2])
    log, environment = tmp_path / "log", on_loopback(variables)
    with (
        log.open("w") as file,
        subprocess.Popen(
            entry, env=environment, cwd="/", stdout=subprocess.PIPE, stderr=file, text=True
        ) as process,
    ):
        try:
            server = Served(process, process.stdout.readline().split()[-1], log)
            environment["HUDI_FLIGHT_METRICS_PORT"] = server.web.rpartition(":")[2]
            assert subprocess.call(check, env=environment) == 0
            assert server.health() == "SERVING"
            server.wire.create_trips("trips", ROW)
            assert server.wire.rows("trips") == [ROW]
        finally:
            process.terminate()
    assert (process.returncode, server.events()[-1]["message"]) == (0, "stopped")
    assert subprocess.call(check, env=environment) == 1


@pytest.mark.stores
def test_the_servers_of_the_compose_file_share_a_bucket(tmp_path):
    line = "--file", "docker/compose.yaml", "config", "--format", "json"
    services = json.loads(run(PROGRAMS / "compose/bin/docker-compose", *line, cwd=ROOT))["services"]
    (tmp_path / "data/lake").mkdir(parents=True)
    with ExitStack() as stack:
        store = stack.enter_context(bare_minio(tmp_path, services.pop("minio")["environment"]))
        servers = []
        for name, service in services.items():
            command = [
                one.replace("minio:9000", f"127.0.0.1:{store.port}") for one in service["command"]
            ]
            variables = os.environ | service["environment"]
            servers.append(
                stack.enter_context(
                    served(command[1], tmp_path / name, *command[2:], env=variables)
                )
            )
        first, second = servers
        first.wire.create_trips("trips", ROW)
        assert second.wire.rows("trips") == [ROW]
        assert second.metrics()["storage_requests_total ok"] > 0
