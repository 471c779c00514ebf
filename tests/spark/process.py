"""Starting, calling and stopping the Spark worker."""

import json
import os
import select
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

ENVIRONMENT = Path(__file__).parents[2] / ".venv-spark"
CALL_TIMEOUT_SECONDS = 600

OLD_ENVIRONMENT = ENVIRONMENT.with_name(".venv-old-spark")
OLD_SPARKS = {"0.10.0": "3.1.2", "0.12.2": "3.3.4", "0.14.0": "3.3.4"}
"""The Spark that each old Hudi release runs on, with Java 8. Only `make fixtures` uses them."""

# Hudi's timeline server would listen on every interface.
HUDI_DEFAULTS = {"hoodie.embed.timeline.server": "false"}


class SparkError(Exception):
    """Spark refused or failed. The message leads with the causes, without Java's frames."""


class WorkerProcess:
    def __init__(self, release, folder, zone):
        python, class_path, variables = find_installation(release)
        defaults = "".join(f"{name}={value}\n" for name, value in HUDI_DEFAULTS.items())
        (folder / "hudi-defaults.conf").write_text(defaults)
        self._log = folder / "spark.log"
        read_end, write_end = os.pipe()
        script = Path(__file__).with_name("worker.py")
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [python, "-P", script, release, class_path, str(write_end)],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                text=True,
                cwd=folder,
                env=worker_environment(python, folder, zone) | variables,
                pass_fds=[write_end],
                start_new_session=True,
            )
        os.close(write_end)
        self._replies = os.fdopen(read_end)

    def call(self, call, **arguments):
        if self._replies.closed:
            raise SparkError("Spark has stopped")
        try:
            error = self._exchange(json.dumps({"call": call, **arguments}, default=str))
        except BaseException:
            # A late reply would be taken for the answer to the next call.
            self.stop()
            raise
        if error:
            lines = [line for line in error.splitlines() if line and not line[0].isspace()]
            raise SparkError("\n".join([*lines, "", error[-4000:]]))

    def _exchange(self, request):
        with suppress(BrokenPipeError):
            print(request, file=self._process.stdin, flush=True)
        ready, _, _ = select.select([self._replies], [], [], CALL_TIMEOUT_SECONDS)
        reply = self._replies.readline() if ready else ""
        if not reply:
            log = self._log.read_text(errors="replace")
            raise SparkError(f"Spark {'exited' if ready else 'hung'}:\n{log[-4000:]}")
        return json.loads(reply)["error"]

    def stop(self):
        if self._replies.closed:
            return
        # The worker leads its own process group, which holds the JVM too.
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        with suppress(BrokenPipeError):
            self._process.stdin.close()
        self._replies.close()


def find_installation(release):
    """The Python, the class path and the environment variables that run a Hudi release."""
    if release not in OLD_SPARKS:
        jar = ENVIRONMENT / "jars" / f"hudi-spark3.5-bundle_2.12-{release}.jar"
        if not jar.exists():
            raise SparkError(f"{jar.name} is not installed; `make test-spark` installs it")
        return ENVIRONMENT / "bin" / "python", str(jar), {}
    spark = OLD_SPARKS[release]
    jars = list(OLD_ENVIRONMENT.glob(f"jars/hudi-spark*-{release}.jar"))
    if not jars:
        raise SparkError(f"Hudi {release} is not installed; `make fixtures` installs it")
    jars += OLD_ENVIRONMENT.glob(f"jars/spark-avro*-{spark}.jar")
    variables = {
        "JAVA_HOME": str(OLD_ENVIRONMENT / "java"),
        "PYTHONPATH": str(OLD_ENVIRONMENT / f"pyspark-{spark}"),
    }
    return sys.executable, os.pathsep.join(map(str, jars)), variables


def worker_environment(python, folder, zone="UTC"):
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("SPARK_", "PYSPARK_", "PYTHON", "HADOOP_"))
    }
    return inherited | {
        "TZ": zone,
        "LC_ALL": "C.UTF-8",
        "SPARK_LOCAL_IP": "127.0.0.1",
        "SPARK_LOCAL_HOSTNAME": "localhost",
        "PYSPARK_PYTHON": str(python),
        "HUDI_CONF_DIR": str(folder),
    }
