"""A real PostgreSQL on loopback, from Debian's packages, in a folder of its own."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import uuid
from contextlib import contextmanager
from pathlib import Path

import psycopg

_SETTINGS = {
    "listen_addresses": "127.0.0.1",
    "unix_socket_directories": "",
    "wal_level": "logical",
    "max_replication_slots": 50,
    "fsync": "off",
    "wal_writer_delay": "10ms",
}
# PostgreSQL refuses to run as root.
_AS_USER = {"user": "nobody", "group": "nogroup", "extra_groups": []} if os.geteuid() == 0 else {}


def program(name):
    found = Path("/usr/lib/postgresql").glob(f"*/bin/{name}")
    newest = max(found, key=lambda path: int(path.parts[-3]), default=None)
    assert newest, "PostgreSQL is not installed; run `make postgresql`"
    return str(newest)


class Postgres:
    def __init__(self, folder, settings):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.folder, self._settings = folder, _SETTINGS | {"port": self.port} | settings
        line = [program("initdb"), "-D", folder / "data", "-U", "postgres", "-E", "UTF8"]
        line += ["--auth=trust", "--no-sync", "--no-locale"]
        subprocess.run(line, check=True, capture_output=True, cwd=folder, **_AS_USER)
        (folder / "data" / "pg_hba.conf").write_text(
            "host all postgres 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 scram-sha-256\n"
        )

    def start(self):
        line = [program("postgres"), "-D", self.folder / "data"]
        line += [f"--{name}={value}" for name, value in self._settings.items()]
        with (self.folder / "log").open("a") as log:
            self._process = subprocess.Popen(line, stderr=log, cwd=self.folder, **_AS_USER)
        while True:
            try:
                return psycopg.connect(self.uri("postgres")).close()
            except psycopg.OperationalError:
                assert self._process.poll() is None, (self.folder / "log").read_text()
                time.sleep(0.05)

    def crash(self):
        """An immediate shutdown, after which the server must recover from its log."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()

    def uri(self, database, user="postgres"):
        return f"postgresql://{user}@127.0.0.1:{self.port}/{database}"

    def run(self, statement, database="postgres"):
        with psycopg.connect(self.uri(database), autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def create_database(self, encoding="UTF8"):
        name = f"d{uuid.uuid4().hex[:8]}"
        self.run(f"CREATE DATABASE {name} ENCODING {encoding} TEMPLATE template0")
        return name


@contextmanager
def running_postgres(**settings):
    with tempfile.TemporaryDirectory() as folder:  # pytest's own are closed to other users
        if _AS_USER:
            shutil.chown(folder, _AS_USER["user"])
        server = Postgres(Path(folder), settings)
        server.start()
        try:
            yield server
        finally:
            server.crash()
