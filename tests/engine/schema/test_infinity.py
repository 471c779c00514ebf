"""`infinity` is the last value of the year 9999, and `-infinity` the first of the year 1."""

from datetime import UTC, date, datetime

import pyarrow as pa
import pytest

import hudi_flight
from hudi_flight_engine import Table
from hudi_flight_engine.errors import SchemaMismatchError
from hudi_flight_engine.schema import leaf_casts
from hudi_flight_engine.schema.infinity import cast_times, replace_infinities
from tests.support.tables import both_types, create, read, stages

ZONED, LOCAL, DAY = pa.timestamp("us", "UTC"), pa.timestamp("us"), pa.date32()
ENDS = {
    ZONED: (datetime.min.replace(tzinfo=UTC), datetime.max.replace(tzinfo=UTC)),
    LOCAL: (datetime.min, datetime.max),
    DAY: (date.min, date.max),
}
MOST = 2**63 - 1


def table_of(folder, kind, **settings):
    return create(folder, pa.schema({"id": pa.int64(), "v": kind}), **{"ordering": ()} | settings)


def numbered(values, kind):
    return pa.table({"id": range(len(values)), "v": pa.array(values, kind)})


def ids(table, condition):
    return [row[0] for row in read(table, filter=condition)]


@pytest.mark.parametrize(
    ("sent", "codes", "stored"),
    [
        (ZONED, (-MOST, MOST), ZONED),
        (pa.timestamp("us", "Asia/Tokyo"), (-MOST - 1, MOST), ZONED),
        (pa.timestamp("s"), (-MOST, MOST), LOCAL),
        (pa.timestamp("ms"), (-9_223_372_036_832_400, 9_223_372_036_825_200), LOCAL),
        (pa.timestamp("ns"), (-MOST, MOST), ZONED),
        (LOCAL, (-9_223_372_036_832_400_000, 9_223_372_036_825_200_000), LOCAL),
        (DAY, (1 - 2**31, 2**31 - 1), DAY),
        (DAY, (-2_147_472_691, -2_147_472_692), DAY),
    ],
)
def test_codes_are_stored_as_the_ends_and_found_by_their_names(tmp_path, sent, codes, stored):
    table = table_of(tmp_path, stored)
    table.append(numbered([*codes, 0, None], sent))
    assert read(table)[:2] == list(enumerate(ENDS[stored]))
    assert ids(table, "v = 'infinity'") == [1]
    assert ids(table, "v < 'Infinity' AND v > '-infinity'") == [2]
    assert ids(table, "v IN ('-infinity', '+infinity')") == [0, 1]
    table.update({"v": "'infinity'"}, filter="id = 2")
    assert read(table)[2] == (2, ENDS[stored][1])


def test_codes_are_replaced_at_any_depth(tmp_path):
    kind = pa.struct({"days": pa.list_(DAY), "seen": pa.map_(pa.string(), LOCAL)})
    sent = [None, {"days": [2**31 - 1, None], "seen": [("a", -MOST)]}, {"days": None, "seen": []}]
    expected = [{"days": [date.max, None], "seen": [("a", datetime.min)]}, sent[2]]
    assert replace_infinities(pa.array(sent, kind)[1:]).to_pylist() == expected
    table = table_of(tmp_path, kind)
    table.append(numbered(sent, kind))
    assert read(table) == list(enumerate([None, *expected]))


@both_types
def test_infinity_serves_as_key_partition_and_ordering_value(tmp_path, type):
    def row(until, version, text):
        times = {"until": pa.array([until], DAY), "version": pa.array([version], ZONED)}
        return pa.table({**times, "v": [text]})

    roles = {"key": "until", "partition_by": "until", "ordering": "version"}
    table = create(tmp_path, row(0, 0, "").schema, type=type, **roles)
    table.upsert(row(date.max, 0, "first"))
    table.upsert(row(2**31 - 1, MOST, "last"))
    table.upsert(row(2**31 - 1, datetime(9999, 12, 31), "late"))
    assert read(table) == [(date.max, ENDS[ZONED][1], "last")]


@pytest.mark.parametrize(
    ("kind", "ticks"),
    [(DAY, 2_932_897), (DAY, -719_163), (LOCAL, 2**62), (pa.timestamp("s", "UTC"), 10**12)],
)
def test_other_values_outside_the_years_are_refused(tmp_path, kind, ticks):
    table = table_of(tmp_path, kind)
    with pytest.raises(SchemaMismatchError, match='row 2: column "v" takes only the years 1 to'):
        table.append(numbered([0, None, ticks], kind))
    assert read(table) == []


def test_a_column_in_milliseconds_has_ends_of_its_own():
    stored = cast_times(pa.array([MOST, None, -MOST, 1000], LOCAL), pa.timestamp("ms"))
    last, one = datetime.max.replace(microsecond=999_000), datetime(1970, 1, 1, microsecond=1000)
    assert stored.to_pylist() == [last, None, datetime.min, one]


def store_as_they_are(table, monkeypatch, *batches):
    with monkeypatch.context() as patch:
        patch.setattr(leaf_casts, "cast_times", lambda values, to: values)
        for batch in batches:
            table.upsert(batch)


@both_types
@pytest.mark.parametrize(
    ("kind", "codes"), [(ZONED, (-MOST, MOST)), (DAY, (-2_147_472_691, -2_147_472_692))]
)
def test_codes_that_files_hold_are_read_as_the_ends(tmp_path, monkeypatch, type, kind, codes):
    sent = numbered([*codes, 0], kind).append_column("p", pa.array(["a", "b", "c"]))
    table = create(tmp_path, sent.schema, ordering=(), partition_by="p", type=type)
    store_as_they_are(table, monkeypatch, sent, sent[1:])
    for stage in stages(table, tmp_path):
        assert [row[1] for row in read(stage)[:2]] == list(ENDS[kind])
        assert ids(stage, "v = 'infinity'") == ids(stage, "year(v) = 9999") == [1]
        assert ids(stage, "v > '2000-01-01'") == [1]
        assert ids(stage, "v = '-infinity'") == [0]


@both_types
def test_a_table_whose_key_holds_a_code_takes_writes(tmp_path, monkeypatch, type):
    sent = numbered([0, MOST], LOCAL)
    store_as_they_are(table_of(tmp_path, LOCAL, key="v", type=type), monkeypatch, sent)
    table = Table.open(tmp_path / "t")
    assert ids(table, "v = 'infinity'") == [1]
    table.upsert(numbered([1], LOCAL))
    table.overwrite_table(table.scan().to_arrow())
    table.upsert(numbered([MOST], LOCAL))
    assert ids(table, "v = 'infinity'") == [0]
    assert len(read(table)) == 3


@both_types
@pytest.mark.parametrize(
    "codes",
    [(-MOST, MOST), (-MOST - 1, MOST), (-9_223_372_036_832_400_000, 9_223_372_036_825_200_000)],
)
def test_a_key_that_holds_codes_is_the_key_of_the_ends(tmp_path, monkeypatch, type, codes):
    def rows(ids, text, since, until):
        times = {"since": pa.scalar(since, ZONED), "until": pa.scalar(until, ZONED)}
        constants = {name: pa.repeat(one, len(ids)) for name, one in (times | {"v": text}).items()}
        return pa.table({"id": ids, **constants})

    stored = rows([1, 2, 3], "old", *codes)
    table = create(tmp_path, stored.schema, key=["id", "since", "until"], ordering=(), type=type)
    store_as_they_are(table, monkeypatch, stored)
    table.upsert(
        pa.concat_tables([rows([1], "finite", 0, 0), rows([4, 1, 1], "new", *ENDS[ZONED])])
    )
    table.update({"v": "'set'"}, filter="id = 2")
    table.delete(rows([3], "", *codes))
    for stage in stages(table, tmp_path):
        assert read(stage, columns=["id", "v"]) == [
            (1, "finite"),
            (1, "new"),
            (2, "set"),
            (4, "new"),
        ]


@both_types
def test_rows_that_hold_times_outside_the_years_can_be_changed(tmp_path, monkeypatch, type):
    # Spark stores the first for the last second of 9999 in Los Angeles.
    ticks = [253_402_329_599_000_000, -62_135_600_400_000_000]
    sent = numbered(ticks, ZONED).append_column("n", pa.array([0, 0]))
    table = create(tmp_path, sent.schema, ordering="v", type=type)
    store_as_they_are(table, monkeypatch, sent)

    table.update({"n": "n + 1"})
    table.upsert(pa.table({"id": [0], "n": [5]}), partial=True)
    with hudi_flight.connect(str(tmp_path)) as db:
        db.sql("UPDATE t SET n = n + 10")
        with pytest.raises(hudi_flight.SchemaMismatchError, match="only the years 1 to 9999"):
            db.sql("UPDATE t SET v = v + INTERVAL 1 SECOND")
    assert read(table, columns=["id", "n"]) == [(0, 15), (1, 11)]
    assert table.scan().to_arrow().sort_by("id")["v"].equals(sent["v"])
    with pytest.raises(SchemaMismatchError, match="only the years 1 to 9999"):
        table.upsert(sent, partial=True)

    table.delete(sent[1:])
    table.update({"v": "'infinity'"}, "v > 'infinity'")
    assert read(table) == [(0, ENDS[ZONED][1], 15)]
