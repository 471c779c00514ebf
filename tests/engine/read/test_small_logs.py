"""The small logs at the end of a slice share one entry of the key index."""

from random import Random

import numpy as np
import pytest

from hudi_flight_engine import Runtime, Table
from hudi_flight_engine.read import key_index, small_logs
from hudi_flight_engine.read.decoder import FileDecoder
from hudi_flight_engine.write import handles
from tests.support.tables import all_versions, counts, create, read, rows


def test_a_small_upsert_opens_none_of_the_logs_before_it(tmp_path, monkeypatch):
    table = create(tmp_path)
    table.append(rows(*((key, 0, "v") for key in range(20))))
    monkeypatch.setattr(FileDecoder, "contents", None)
    for ts in range(1, 10):
        assert counts(table.upsert(rows((ts, ts, "v"), (0, ts, "v")))) == (0, 2, 0)
        assert counts(table.upsert(rows((ts, ts - 1, "late"), (0, ts - 1, "late")))) == (0, 0, 0)


def test_all_blocks_of_a_small_log_count(tmp_path, monkeypatch):
    monkeypatch.setattr(handles, "_BLOCK_BYTES", 1)
    table = create(tmp_path)
    table.append(rows((1, 0, "v"), (2, 0, "v"), (3, 0, "v")))
    table.upsert(rows((1, 5, "v"), (2, 5, "v"), (3, 5, "v")))
    assert counts(table.upsert(rows((1, 4, "late"), (2, 4, "late"), (3, 4, "late")))) == (0, 0, 0)


@all_versions
@pytest.mark.parametrize("hashes_collide", [False, True])
def test_two_writers_find_each_key_among_small_and_large_logs(
    tmp_path, monkeypatch, version, hashes_collide
):
    if hashes_collide:
        monkeypatch.setattr(key_index, "hash_strings", lambda keys: np.zeros(len(keys), np.uint64))
    monkeypatch.setattr(small_logs, "SMALL_LOG_BYTES", 4000)
    random, first = Random(version), create(tmp_path, table_version=version)
    stored = dict.fromkeys(range(12), (0, "v"))
    first.append(rows(*((key, *row) for key, row in stored.items())))
    with Runtime() as runtime:
        second = Table.open(tmp_path / "t", runtime=runtime)
        for step in range(25):
            table, keys = random.choice([first, first, second]), random.sample(range(12), 3)
            if step % 6 == 5:
                deleted = stored.pop(keys[0], None)
                assert table.delete_where(f"id = {keys[0]}").num_deletes == bool(deleted)
                continue
            text = random.randbytes(random.choice([1, 1, 1, 3000])).hex()
            sent = {key: (step + random.randrange(-8, 3), text) for key in keys}
            wins = {key: row for key, row in sent.items() if row[0] >= stored.get(key, row)[0]}
            result = table.upsert(rows(*((key, *row) for key, row in sent.items())))
            assert counts(result) == (len(wins.keys() - stored), len(wins.keys() & stored), 0)
            stored |= wins
    assert read(first) == sorted(((key, *row) for key, row in stored.items()), key=repr)
