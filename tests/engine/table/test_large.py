"""More bytes in one column than Arrow's 32-bit offsets can address."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from tests.support.tables import both_types, counts, create

pytestmark = [pytest.mark.large, both_types]

ROWS, CHUNK_ROWS, VALUE_BYTES = 24_000, 1000, 100_000


def strings(ids, ts):
    """All chunks share their text, so the test itself needs little memory."""
    text = pa.array([f"{ts}{n:04}".ljust(VALUE_BYTES, "x") for n in range(CHUNK_ROWS)])
    values = pa.chunked_array([text] * (ROWS // CHUNK_ROWS))
    return pa.table({"id": ids, "ts": np.full(ROWS, ts), "v": values})


def check(table, ids, ts):
    places, seen = np.argsort(ids) % CHUNK_ROWS, []
    for batch in table.scan().batches():
        seen += batch["id"].to_pylist()
        starts = [f"{ts}{place:04}" for place in places[batch["id"].to_numpy()]]
        assert pc.utf8_slice_codeunits(batch["v"], 0, 5).to_pylist() == starts
        assert pc.binary_length(batch["v"]).unique().to_pylist() == [VALUE_BYTES]
    assert sorted(seen) == list(range(ROWS))


def test_over_two_gigabytes_of_strings_in_one_file_group(tmp_path, type):
    table = create(tmp_path, type=type)
    table.append(pa.table({"id": np.arange(ROWS), "ts": np.zeros(ROWS, int)}))
    assert len(table.file_slices()) == 1
    ids = np.random.default_rng(0).permutation(ROWS)
    assert counts(table.upsert(strings(ids, 1))) == (0, ROWS, 0)
    check(table, ids, 1)
    table.compact()
    only_ts = pa.table({"id": ids[::-1], "ts": np.full(ROWS, 2)})
    assert counts(table.upsert(only_ts, partial=True)) == (0, ROWS, 0)
    check(table, ids, 1)


def test_over_two_gigabytes_of_new_rows(tmp_path, type):
    table = create(tmp_path, type=type)
    ids = np.arange(ROWS)
    assert counts(table.upsert(strings(ids, 1))) == (ROWS, 0, 0)
    check(table, ids, 1)
