"""Which version of a row wins, and what deletes leave behind."""

import pyarrow as pa
import pytest

from hudi_flight_engine.errors import InvalidRequestError
from tests.support.histories import ORDERINGS
from tests.support.tables import (
    PARTITIONED,
    SCHEMA,
    both_types,
    counts,
    create,
    marked,
    read,
    rows,
    stages,
)

pytestmark = both_types


@pytest.mark.parametrize("compact_after", [5, 4, 3])
@pytest.mark.parametrize(
    ("mode", "winner"),
    [("EVENT_TIME_ORDERING", (1, 5, "a5")), ("COMMIT_TIME_ORDERING", (1, 3, "a3"))],
)
def test_the_winner_does_not_depend_on_compaction(tmp_path, type, mode, winner, compact_after):
    table = create(tmp_path, type=type, properties={"hoodie.record.merge.mode": mode})
    for ts in (5, 4, 3):
        table.upsert(rows((1, ts, f"a{ts}")))
        if ts == compact_after:
            table.compact()
    assert read(table) == [winner]


def test_the_later_row_of_a_call_wins_a_tie(tmp_path, type):
    table = create(tmp_path, type=type)
    pairs = range(0, 40, 2)
    first = rows(*[(n, 7, "first") for n in range(40)])
    second = rows(*[(n, 7, "second") for n in range(40)])
    data = [marked(first, *[False] * 40), marked(second, *[False, True] * 20)]
    assert counts(table.upsert(pa.concat_tables(data))) == (20, 0, 0)
    for stage in stages(table, tmp_path):
        assert set(read(stage)) == {(n, 7, "second") for n in pairs}


def test_a_filter_sees_only_the_winner(tmp_path, type):
    schema = SCHEMA.set(2, pa.field("v", pa.int64()))
    table = create(tmp_path, schema, type=type)
    table.upsert(rows((1, 2, 1), (2, 1, 5), schema=schema))
    table.upsert(rows((1, 1, 0), (2, 2, 50), schema=schema))
    for stage in stages(table, tmp_path):
        assert read(stage, filter="v < 1") == read(stage, filter="v = 5") == []
        assert read(stage, filter="v = 50") == [(2, 2, 50)]


@pytest.mark.parametrize(("column", "bad"), [("ts", (2, None, "b")), ("id", (None, 1, "b"))])
def test_a_null_key_or_ordering_value_is_refused(tmp_path, type, column, bad):
    table = create(tmp_path, type=type)
    before = table.timeline(pending=True)
    writes = [table.append, table.upsert, table.overwrite, table.overwrite_table, table.delete]
    for write in (*writes, lambda data: table.upsert(data, partial=True)):
        with pytest.raises(InvalidRequestError, match=f'"{column}" is null in row 1'):
            write(rows((1, 1, "a"), bad))
    assert table.timeline(pending=True) == before


@pytest.mark.parametrize("kind", [kind for kind in ORDERINGS if kind != pa.bool_()], ids=str)
def test_a_delete_marker_applies_unless_it_is_late(tmp_path, type, kind):
    schema, ts = SCHEMA.set(1, pa.field("ts", kind)), ORDERINGS[kind]
    table = create(tmp_path, schema, type=type)
    table.upsert(rows((1, ts(2), "a"), schema=schema))
    assert counts(table.upsert(marked(rows((1, ts(0), None), schema=schema)))) == (0, 0, 0)
    assert read(table) == [(1, ts(2), "a")]
    assert counts(table.upsert(marked(rows((1, ts(3), None), schema=schema)))) == (0, 0, 1)
    for stage in stages(table, tmp_path):
        assert read(stage) == []


def test_deletes_and_empty_writes_do_no_harm_to_a_new_table(tmp_path, type):
    table = create(tmp_path, type=type)
    results = [
        table.upsert(marked(rows((9, 1, None)))),
        table.delete(pa.table({"id": [9]})),
        table.delete_keys([("9", "")]),
        table.append(rows()),
    ]
    assert [result.requested_time for result in results] == [None] * 4
    assert table.scan().schema == SCHEMA
    table.append(rows((1, 1, "a")))
    assert read(table) == [(1, 1, "a")]


def test_a_deleted_key_returns_with_any_ordering_value_to_its_file_group(tmp_path, type):
    table = create(tmp_path, type=type)
    table.upsert(rows((1, 10, "old"), (2, 10, "other")))
    table.delete(pa.table({"id": [1]}))
    assert counts(table.upsert(rows((1, 1, "back")))) == (1, 0, 0)
    assert len(table.file_slices()) == 1
    for stage in stages(table, tmp_path):
        assert read(stage) == [(1, 1, "back"), (2, 10, "other")]


def test_duplicates_stay_until_their_key_is_upserted_or_deleted(tmp_path, type):
    table = create(tmp_path, type=type)
    table.append(rows((1, 5, "a"), (1, 7, "b"), (2, 1, "c"), (2, 1, "c")))
    assert len(read(table)) == 4
    assert counts(table.upsert(rows((1, 6, "late")))) == (0, 1, 0)
    assert counts(table.delete(pa.table({"id": [2]}))) == (0, 0, 2)
    for stage in stages(table, tmp_path):
        assert read(stage) == [(1, 7, "b")]


@pytest.mark.parametrize(("global_keys", "homes"), [(True, "c"), (False, "abc")])
def test_table_wide_keys_move_between_partitions(tmp_path, type, global_keys, homes):
    table = create(tmp_path, PARTITIONED, type=type, partition_by="p", global_keys=global_keys)
    for ts, partition in [(1, "a"), (2, "b"), (3, "c"), (0, "a")]:
        table.upsert(rows((1, ts, "v", partition), schema=PARTITIONED))
    for stage in stages(table, tmp_path):
        assert read(stage, columns=["p"]) == [(home,) for home in homes]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"id": "2"}, 'key column "id"'),
        ({"p": "'b'"}, 'partition column "p"'),
        ({"_hoodie_commit_time": "''"}, "meta column"),
        ({"ts": "NULL"}, '"ts" is null'),
    ],
)
def test_an_update_cannot_move_or_unorder_a_row(tmp_path, type, values, message):
    table = create(tmp_path, PARTITIONED, type=type, partition_by="p")
    table.append(rows((1, 1, "v", "a"), schema=PARTITIONED))
    with pytest.raises(InvalidRequestError, match=message):
        table.update(values)
    assert read(table) == [(1, 1, "v", "a")]
