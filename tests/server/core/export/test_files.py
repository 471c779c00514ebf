"""The files of an export, made with no server."""

import os
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pytest
from pyarrow import csv, dataset, parquet

from hudi_flight.protocol.requests import ExportRequest
from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_server.core.export import writer
from hudi_flight_server.core.export.destination import ExportDestination
from hudi_flight_server.core.export.job import ExportJob

ODD = ["a", "a/", "a/b", "a=b", "50%", "a%2Fb", "x y", "<é>", "..", "../../up", "a\nb", "a+b"]
ROWS = pa.table(
    {
        "id": range(len(ODD) + 1),
        "part": [*ODD, None],
        "note": [*(f'"{text}",' for text in ODD), None],
        "fare": [-0.5, None, *map(float, range(len(ODD) - 1))],
    }
)
CODECS = {
    "parquet": [None, "zstd", "gzip", "lz4", "none"],
    "feather": [None, "zstd", "lz4"],
    "csv": [None, "gzip", "zstd"],
    "json": [None, "gzip", "zstd"],
}


def job_in(folder, buffer_bytes=1 << 20, **options):
    return ExportJob(
        ExportRequest(table="", to="", **options),
        ExportDestination(str(folder), "", {}),
        buffer_bytes,
    )


def export(folder, rows, **options):
    with job_in(folder, **options) as job:
        for batch in rows.to_batches(1000):
            job.add(batch)
        return job.commit("now")


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def folders(report):
    return [path.rpartition("/")[0] for path in report.files]


@pytest.mark.parametrize(
    ("format", "codec"), [(format, codec) for format in CODECS for codec in CODECS[format]]
)
def test_pyarrow_and_duckdb_read_it_back(tmp_path, format, codec):
    report = export(tmp_path, ROWS, partition_by=["part"], format=format, compression=codec)
    assert report.files == files_in(tmp_path)
    assert report.num_bytes == sum((tmp_path / path).stat().st_size for path in report.files)
    if format == "csv":
        options = csv.ConvertOptions(strings_can_be_null=True)
        kind = dataset.CsvFileFormat(
            csv.ParseOptions(newlines_in_values=True), convert_options=options
        )
    else:
        kind = format
    for path in list(tmp_path.rglob("*.zst")):  # pyarrow's datasets know only another suffix
        path.with_suffix(".zstd").hardlink_to(path)
    paths = [str(path) for path in tmp_path.glob("*/*") if path.suffix != ".zst"]
    found = dataset.dataset(paths, ROWS.schema, kind, partitioning="hive").to_table()
    assert found.sort_by("id").equals(ROWS)
    if format != "feather":
        pattern = f"{tmp_path}/*/*{Path(report.files[0]).suffix}"
        source = f"read_{format}('{pattern}', hive_partitioning = true, union_by_name = true)"
        query = f"SELECT id, part, note, fare::DOUBLE FROM {source} ORDER BY id"
        assert duckdb.sql(query).fetchall() == [tuple(row.values()) for row in ROWS.to_pylist()]


def test_folders_are_spelled_as_hive_does(tmp_path):
    rows = pa.table(
        {
            "text": ["", None, "a/b:c"],
            "at": [datetime(2024, 1, 2, 3, 4, 50, tzinfo=UTC)] * 2
            + [datetime(2024, 1, 2, 0, 0, 0, 120000, UTC)],
            "day": [date(2024, 1, 2)] * 3,
            "a=b": [Decimal("1.50")] * 3,
            "on": [True] * 3,
            "id": [1, 2, 3],
        }
    )
    report = export(tmp_path, rows, partition_by=rows.column_names[:-1])
    rest = "day=2024-01-02/a%3Db=1.50/on=true"
    assert folders(report) == [
        f"text=__HIVE_DEFAULT_PARTITION__/at=2024-01-02 03%3A04%3A50/{rest}",
        f"text=__HIVE_DEFAULT_PARTITION__/at=2024-01-02 03%3A04%3A50/{rest}",
        f"text=a%2Fb%3Ac/at=2024-01-02 00%3A00%3A00.12/{rest}",
    ]
    with parquet.ParquetFile(tmp_path / report.files[0]) as file:
        assert file.read().to_pydict() == {"id": [2]}
    assert Path(report.files[1]).name.startswith("empty-text.")


@pytest.mark.parametrize(
    ("format", "codec"), [("parquet", None), ("feather", None), ("csv", "gzip"), ("json", None)]
)
def test_files_are_cut_at_max_size_and_named_in_order(tmp_path, format, codec):
    rows = pa.table({"id": range(40_000), "x": np.random.default_rng(0).random(40_000)})
    before = time.time()
    report = export(tmp_path, rows, format=format, compression=codec, max_size="100K")
    sizes = [(tmp_path / path).stat().st_size for path in report.files]
    assert len(sizes) > 3
    assert all(90_000 <= size <= 105_000 for size in sizes[:-1])
    paths = [str(tmp_path / path) for path in report.files]
    assert dataset.dataset(paths, format=format).to_table().equals(rows)
    for name in (uuid.UUID(path.partition(".")[0]) for path in report.files):
        assert name.version == 7
        assert before - 1 < (name.int >> 80) / 1000 < time.time() + 1


@pytest.mark.parametrize("seed", range(4))
def test_spilling_keeps_every_row_in_its_order(tmp_path, seed, monkeypatch):
    monkeypatch.setattr(writer, "_MAX_RUNS", 5)
    rng = np.random.default_rng(seed)
    ids = np.arange(20_000)
    parts = np.where(rng.random(len(ids)) < seed / 4, ids // 700, rng.integers(0, 30, len(ids)))
    rows = pa.table({"id": ids, "part": parts})
    report = export(tmp_path, rows, partition_by=["part"], buffer_bytes=20_000, format="feather")
    found = {}
    for folder, path in zip(folders(report), report.files, strict=True):
        found.setdefault(folder, []).extend(
            pa.ipc.open_file(tmp_path / path).read_all()[0].to_pylist()
        )
    assert found == {f"part={part}": ids[parts == part].tolist() for part in set(parts)}


@pytest.mark.parametrize("count", [100, pytest.param(10_000, marks=pytest.mark.large)])
def test_many_partitions_take_little_memory_and_few_handles(tmp_path, count):
    def handles():
        return len(os.listdir("/proc/self/fd"))

    buffer_bytes, batches, size = 200_000, 40, 12_500
    memory, most_handles, peak = pa.total_allocated_bytes(), handles() + 80, 0
    with job_in(tmp_path, buffer_bytes, partition_by=["part"]) as job:
        for _ in range(batches):
            job.add(pa.record_batch({"id": pa.repeat(1, size), "part": np.arange(size) % count}))
            peak = max(peak, pa.total_allocated_bytes() - memory)
        with ThreadPoolExecutor(1) as pool:
            settling = pool.submit(job.commit, "now")
            while not settling.done():
                assert handles() < most_handles
                peak = max(peak, pa.total_allocated_bytes() - memory)
                time.sleep(0.01)
    assert peak < 8 * buffer_bytes < batches * size * 16 / 4
    assert Counter(folders(settling.result())) == {f"part={part}": 1 for part in range(count)}
    assert dataset.dataset(tmp_path).count_rows() == batches * size


def test_two_exports_share_a_folder_and_a_failed_one_takes_back_only_its_own(tmp_path):
    rows = pa.table({"id": range(30_000), "part": ["a"] * 30_000})
    options = {"partition_by": ["part"], "max_size": "20K", "buffer_bytes": 50_000}
    with job_in(tmp_path, **options) as failing, ThreadPoolExecutor(2) as pool:
        failing.add(rows.to_batches()[0])
        exports = [pool.submit(export, tmp_path, rows, **options) for _ in range(2)]
        while not all(one.done() for one in exports):
            for path in tmp_path.rglob("*.parquet"):
                assert parquet.read_metadata(path).num_rows
        assert dataset.dataset(tmp_path).count_rows() > 60_000
    assert files_in(tmp_path) == sorted(path for one in exports for path in one.result().files)
    assert dataset.dataset(tmp_path).count_rows() == 60_000


def test_formulas_stay_text_unless_raw_output_is_asked_for(tmp_path):
    live = ["=1+1", " @a", "-", "\tb", "+1-2", "-5+A1", "'=1", "\uff1d1"]
    inert = ["a=b", "-5", "+4915112345678", "-1,234.5e3", "'a", ""]
    rows = pa.table({"=x": [*live, *inert, None], "n": [-1] * 15})

    def written(**options):
        report = export(tmp_path, rows, format="csv", **options)
        return (tmp_path / report.files[0]).read_text().splitlines(), report.num_escaped

    def lines(texts):
        return [*(f'"{text}",-1' for text in texts), ",-1"]

    assert written(escape_formulas=False) == (['"=x","n"', *lines(live + inert)], 0)
    assert written() == (['"\'=x",n', *lines([f"'{text}" for text in live] + inert)], 9)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"partition_by": ["prt"]}, 'did you mean "part"'),
        ({"partition_by": ["part", "part"]}, "twice"),
        ({"partition_by": ["raw"]}, "which is binary"),
        ({"partition_by": ["long"]}, "too long"),
        ({"format": "feather", "compression": "gzip"}, "none, zstd, lz4"),
        ({"max_size": "big"}, "max_size"),
        ({"max_size": 0}, "max_size"),
        ({"timeout": "5 days"}, "timeout"),
        ({"timeout": -1}, "timeout"),
    ],
)
def test_what_is_refused(tmp_path, options, words):
    rows = pa.table({"part": ["a"], "raw": [b"a"], "long": ["%" * 90]})
    with pytest.raises(InvalidRequestError, match=words):
        export(tmp_path, rows, **options)
    assert not files_in(tmp_path)
