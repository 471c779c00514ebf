"""Batches that share a commit, judged by a model that takes them one by one."""

import random

import pyarrow as pa
import pytest

from hudi_flight_engine.errors import InvalidRequestError
from tests.support.model import DELETED, Model
from tests.support.tables import (
    PARTITIONED,
    SCHEMA,
    both_types,
    counts,
    create,
    marked,
    read,
    records,
    rows,
    stages,
)


def write(table, *batches, sequences=None, **options):
    sizes = list(zip(map(len, batches), sequences or [None] * len(batches), strict=True))
    return list(table.write_batches("upsert", pa.concat_tables(batches), sizes, **options))


def kept(*tuples):
    return marked(rows(*tuples), *[False] * len(tuples))


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.large) for seed in range(1, 8))]
)
def test_batches_apply_as_if_each_had_its_own_commit(tmp_path, seed):
    rng = random.Random(seed)
    global_keys, partial, ordering = seed & 2 > 0, seed in (4, 7), ("ts",) * (seed != 5)
    settings = {"partition_by": ("p",), "ordering": ordering, "global_keys": global_keys}
    table = create(tmp_path, PARTITIONED, type=("mor", "cow")[seed & 1], **settings)
    model = Model(PARTITIONED.names, ("id",), **settings)
    schema = PARTITIONED.append(pa.field(DELETED, pa.bool_()))

    def some_rows(count, share_deleted):
        def row():
            key, ts, v, p = rng.randrange(12), rng.randrange(6), str(rng.random()), rng.choice("ab")
            return key, ts, v, p, rng.random() < share_deleted

        return rows(*(row() for _ in range(count)), schema=schema)

    first = some_rows(12, 0).drop_columns(DELETED)
    first = first.group_by(["id", "ts"], use_threads=False).aggregate([("v", "min"), ("p", "min")])
    first = first.rename_columns(PARTITIONED.names)
    table.append(first)  # with duplicates, but no tie among them
    model.append(first.to_pylist())
    for _ in range(4):
        share = rng.choice((0, 0.3, 0.5))
        batches = [some_rows(rng.randrange(12), share) for _ in range(3 if partial else 6)]
        batches = [batch.drop_columns(["v"] * partial) for batch in batches]
        results = write(table, *batches, partial=partial)
        for batch in batches:
            model.upsert(batch.to_pylist(), partial)
        assert partial or len(results) == 1
        assert records(table.scan()) == records(model.rows())
    for stage in stages(table, tmp_path):
        assert records(stage.scan()) == records(model.rows())


@both_types
def test_a_row_after_a_delete_starts_afresh_only_in_a_later_batch(tmp_path, type):
    table = create(tmp_path, type=type)
    table.upsert(rows((1, 5, "old"), (2, 5, "old"), (3, 5, "old")))
    deletes = marked(
        rows((1, 9, None), (2, 4, None), (3, 9, None), (3, 1, "lost")), True, True, True, False
    )
    (result,) = write(table, deletes, kept((1, 1, "new"), (2, 1, "late")))
    assert counts(result) == (0, 1, 1)
    for stage in stages(table, tmp_path):
        assert read(stage) == [(1, 1, "new"), (2, 5, "old")]


def test_batches_that_fill_each_other_get_commits_of_their_own(tmp_path):
    table = create(tmp_path, properties={"hoodie.table.partial.update.mode": "IGNORE_DEFAULTS"})
    table.upsert(rows((1, 5, "stored")))
    batches = rows((1, 1, "late")), rows((2, 1, "b")), rows((1, 9, None)), rows((3, 1, "c"))
    results = write(table, *batches, sequences=[1, 2, 3, 4], writer_id="w")
    assert [result.sequence for result in results] == [2, 4]
    assert read(table) == [(1, 9, "stored"), (2, 1, "b"), (3, 1, "c")]


def test_batches_at_or_below_the_last_are_skipped(tmp_path):
    table = create(tmp_path)
    table.upsert(SCHEMA.empty_table(), writer_id="w", sequence=2)
    batches = [rows((n, 1, "v")) for n in range(5)]
    (result,) = write(table, *batches, sequences=[1, 2, 5, 4, 6], writer_id="w")
    assert (result.sequence, result.num_skipped, result.duplicate) == (6, 3, False)
    (result,) = write(table, *batches[:2], sequences=[1, 2], writer_id="w")
    assert (result.sequence, result.num_skipped, result.duplicate) == (2, 2, True)
    assert [row[0] for row in read(table)] == [2, 4]


def test_a_bad_row_is_named_by_its_batch(tmp_path):
    table = create(tmp_path)
    batches = rows((1, 1, "a"), (2, 1, "b")), rows((3, 1, "c"), (4, None, "d"))
    with pytest.raises(InvalidRequestError, match=r"sequence 8: .* null in row 1$"):
        write(table, *batches, sequences=[7, 8], writer_id="w")
    assert (read(table), table.describe().writers) == ([], {})
