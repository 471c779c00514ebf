"""A healthy table is never called corrupt, or treated so, because the machine failed."""

import errno
import os
import subprocess
import sys

import fastavro
import pyarrow as pa
import pytest

from hudi_flight_engine import Table
from hudi_flight_engine.errors import BusyError, StorageError
from hudi_flight_engine.format.base_files import ParquetFooter
from tests.support.tables import SHORT_TIMELINE, create, marked, read, rewrite, rows

EXPECTED = [(1, 2, "new"), (3, 1, "c")]
FAILURES = [
    (MemoryError(), MemoryError, None),
    (pa.ArrowMemoryError("malloc failed"), MemoryError, None),
    (OSError(errno.ENOMEM, "/a/path"), BusyError, "out of memory"),
    (OSError(errno.EMFILE, "/a/path"), StorageError, "Too many open files$"),
    (OSError(errno.EIO, "/a/path"), StorageError, "Input/output error$"),
]
USES = {
    "scan": read,
    "verify": Table.verify,
    "compact": Table.compact,
    "erase": lambda table: table.erase(filter="v = 'a'"),
}


def with_avro_logs(folder):
    table = create(folder, table_version=6)
    table.append(rows((1, 1, "a"), (2, 1, "b"), (3, 1, "c")))
    table.upsert(marked(rows((1, 2, "new"), (2, 2, None)), False, True))
    return Table.open(folder / "t")


def failing(error):
    def fail(*_, **__):
        raise error

    return fail


@pytest.mark.parametrize("use", USES)
def test_a_temporary_directory_that_is_gone_is_named(tmp_path, monkeypatch, use):
    table = with_avro_logs(tmp_path)
    with monkeypatch.context() as broken:
        broken.setattr("tempfile.tempdir", str(tmp_path / "gone"))
        with pytest.raises(StorageError, match="temporary directory: No such file"):
            USES[use](table)
    assert read(table) == EXPECTED
    assert not table.verify().findings


@pytest.mark.parametrize(("error", "kind", "words"), FAILURES)
@pytest.mark.parametrize("use", USES)
def test_a_failure_while_rows_are_decoded_is_not_damage(
    tmp_path, monkeypatch, use, error, kind, words
):
    table = with_avro_logs(tmp_path)
    with monkeypatch.context() as broken:
        broken.setattr(ParquetFooter, "read", failing(error))
        with pytest.raises(kind, match=words):
            USES[use](table)
    assert read(table) == EXPECTED


@pytest.mark.parametrize("decoder", ["reader", "schemaless_reader"])
def test_no_memory_for_the_timeline_or_an_index_is_not_damage(tmp_path, monkeypatch, decoder):
    table = create(tmp_path, properties=SHORT_TIMELINE)
    rewrite(table, 5)
    table.index()
    table.archive()
    with monkeypatch.context() as broken:
        broken.setattr(fastavro, decoder, failing(MemoryError()))
        with pytest.raises(MemoryError):
            Table.open(tmp_path / "t").verify()
    assert not table.verify().findings


_WITH_FEW_FILES = """
import os, resource, sys
import datafusion
from hudi_flight_engine import Table
from hudi_flight_engine.errors import StorageError

Table.open(sys.argv[1]).scan(query="read_optimized").to_arrow()
limits = resource.getrlimit(resource.RLIMIT_NOFILE)
for spare in range(20):
    table = Table.open(sys.argv[1])
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) - 1 + spare, limits[1]))
    try:
        print(table.scan().to_arrow().num_rows)
    except (StorageError, OSError) as error:
        print("Too many open files" in str(error))
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)
"""


def test_too_many_open_files_are_named_wherever_they_run_out(tmp_path):
    with_avro_logs(tmp_path)
    command = [sys.executable, "-c", _WITH_FEW_FILES, os.fspath(tmp_path / "t")]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert set(done.stdout.split()) == {"True", "2"}
