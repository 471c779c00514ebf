"""Work follows the call, not the table."""

import gc
import weakref

import numpy as np
import pyarrow as pa
import pytest

from hudi_flight_engine import Runtime
from tests.support.tables import both_types, counts, create

FILES, ROWS_PER_FILE = 40, 500


def ordered_rows(first, count, ts=1):
    ids = np.char.zfill(np.arange(first, first + count).astype(str), 8)
    return pa.table({"id": ids.tolist(), "ts": np.full(count, ts)})


@pytest.fixture
def runtime():
    with Runtime(workers=2, memory_limit=64 << 20) as small:
        yield small


def load(folder, runtime, type):
    apart = {"hoodie.parquet.small.file.limit": "0"}
    table = create(folder, ordered_rows(0, 1).schema, type=type, properties=apart, runtime=runtime)
    for number in range(FILES):
        table.append(ordered_rows(number * ROWS_PER_FILE, ROWS_PER_FILE))
    return table


@both_types
def test_one_row_touches_and_indexes_one_file_group(tmp_path, runtime, type, monkeypatch):
    table = load(tmp_path, runtime, type)
    before, indexed, keep = set(table.file_slices()), [], runtime.memory.choose_cache
    monkeypatch.setattr(
        runtime.memory, "choose_cache", lambda *run: indexed.append(run) or keep(*run)
    )

    assert counts(table.upsert(ordered_rows(7777, 1, ts=2))) == (0, 1, 0)
    assert table.upsert(ordered_rows(0, 1)[:0]).requested_time is None
    assert len(set(table.file_slices()) - before) == 1
    assert len(indexed) == 1


def test_a_cancelled_scan_gives_its_memory_back_and_reads_no_further(tmp_path, runtime):
    table = load(tmp_path, runtime, "cow")
    for one in table.file_slices()[FILES // 2 :]:
        (tmp_path / "t" / one.base_file).unlink()  # reaching these would fail the scan
    for _ in range(20):
        batches = table.scan().batches()
        assert next(batches).num_rows == ROWS_PER_FILE
        assert runtime.memory.reserved_bytes > 0
        batches.close()
        assert runtime.memory.reserved_bytes == 0


@pytest.mark.parametrize("operation", ["append", "upsert", "overwrite_table"])
def test_a_first_write_frees_its_rows_with_no_garbage_collection(tmp_path, runtime, operation):
    rows = ordered_rows(0, ROWS_PER_FILE)
    table, sent = create(tmp_path, rows.schema, runtime=runtime), weakref.ref(rows)
    gc.disable()
    try:
        assert counts(getattr(table, operation)(rows)) == (ROWS_PER_FILE, 0, 0)
        del rows
        assert sent() is None
    finally:
        gc.enable()
