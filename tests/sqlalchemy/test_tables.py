"""Definitions, values and reflection, where SQLAlchemy's own suite does not reach."""

import random
import struct
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal

import pytest
import sqlalchemy as sa
from sqlalchemy import exc
from sqlglot.dialects.duckdb import DuckDB

pytestmark = pytest.mark.sqlalchemy


def create(engine, *items, **options):
    table = sa.Table("t", sa.MetaData(), *items, **options)
    table.create(engine)
    return table


def test_a_float_keeps_all_its_digits(engine):
    generator = random.Random(1)
    drawn = struct.unpack("500d", generator.randbytes(4000))
    values = [0.1 + 0.2, 5e-324, 1.7976931348623157e308, *(one for one in drawn if one == one)]
    table = create(engine, sa.Column("x", sa.Float), sa.Column("y", sa.Float(24)))
    with engine.begin() as connection:
        connection.execute(table.insert(), [{"x": one, "y": one} for one in values])
        assert sorted(connection.execute(table.select())) == [(x, x) for x in sorted(values)]
        for one in values[:6]:
            assert connection.scalar(sa.select(table.c.y).where(table.c.x == one)) == one


def test_values_come_back_and_can_be_found(engine):
    east = timezone(timedelta(hours=5, minutes=30))
    cases = [
        (sa.Numeric(), Decimal("12345678901234567890.0123456789")),
        (sa.REAL(), 0.5),
        (sa.DateTime(), datetime(2026, 3, 29, 2, 30, 0, 1)),
        (sa.DateTime(timezone=True), datetime(2026, 3, 29, 2, 30, 0, 1, east)),
        (sa.Time(), time(9, 5)),
        (sa.LargeBinary(), b"\0'\\x41\xff"),
        (sa.BigInteger(), 2**63 - 1),
    ]
    table = create(engine, *(sa.Column(f"c{n}", kind) for n, (kind, _) in enumerate(cases)))
    row = tuple(value for _, value in cases)
    pairs = list(zip(table.c, row, strict=True))
    literals = [c == sa.literal(value, c.type, literal_execute=True) for c, value in pairs]
    with engine.begin() as connection:
        connection.execute(table.insert().values(row))
        assert connection.execute(table.select().where(*(c == v for c, v in pairs))).all() == [row]
        assert connection.execute(table.select().where(*literals)).all() == [row]
        connection.execute(table.update().values(c1=0.1))
        assert connection.scalar(sa.select(table.c.c1).where(table.c.c1 == 0.1)) != 0.1


def test_expressions_give_exact_values_of_their_own_types(engine):
    noon, half_a_day = datetime(2026, 1, 2, 12, tzinfo=UTC), timedelta(hours=12)
    cases = [
        (sa.literal(noon) - half_a_day, noon - half_a_day),
        (sa.literal(noon) - (noon - half_a_day), half_a_day),
        (sa.literal(-half_a_day, literal_execute=True), -half_a_day),
        (sa.literal(date(2026, 1, 2)) + 1, date(2026, 1, 3)),
        (sa.literal(2**62 + 1) // 1, 2**62 + 1),
        (sa.literal(3) / 2, Decimal("1.5")),
        (sa.func.sum(sa.literal(2**62)), 2**62),
        (sa.func.round(sa.literal(1.26), 1), 1.3),
        (sa.cast("09:05", sa.Time), time(9, 5)),
        (sa.func.aggregate_strings(sa.literal("a"), ","), "a"),
        (sa.literal("Ab").regexp_match("^a", flags="i"), True),
    ]
    with engine.connect() as connection:
        row = connection.execute(sa.select(*(expression for expression, _ in cases))).one()
    assert [(type(one), one) for one in row] == [(type(one), one) for _, one in cases]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_any_keyword_can_name_a_column(engine):
    words = sorted(one.lower() for one in DuckDB.Tokenizer.KEYWORDS if one.isidentifier())
    table = create(engine, *(sa.Column(word, sa.Integer) for word in words))
    row = tuple(range(len(words)))
    bare = list(map(sa.column, words))
    with engine.begin() as connection:
        connection.execute(table.insert().values(row))
        query = sa.select(*bare).select_from(table).order_by(*(one.desc() for one in bare))
        assert connection.execute(query).all() == [row]


def test_hudis_options(engine, db):
    create(
        engine,
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("city", sa.String, server_default="it's"),
        sa.Column("ts", sa.Integer),
        hudi_type="cow",
        hudi_partition_by="city",
        hudi_ordering=["ts"],
        hudi_properties={"hoodie.table.cdc.enabled": True},
    )
    found = db.table(f"{engine.url.database}.t").describe()
    assert (found.type, found.global_keys) == ("cow", True)
    assert [*found.key, *found.partition_by, *found.ordering] == ["id", "city", "ts"]
    assert found.properties["hoodie.table.cdc.enabled"] == "true"
    assert sa.inspect(engine).get_columns("T")[1]["default"] == "'it''s'"


def test_what_would_not_be_honoured_is_refused_before_there_is_a_table(engine):
    cases = [
        (sa.Column("x", sa.ForeignKey("t.id")), "foreign key"),
        (sa.Column("x", sa.ForeignKey("t.id", use_alter=True)), "foreign key"),
        (sa.Column("x", sa.Integer, unique=True), "unique constraint"),
        (sa.Column("x", sa.Integer, unique=True, index=True), "unique index"),
        (sa.Column("x", sa.Integer, sa.CheckConstraint("x > 0")), "check"),
        (sa.CheckConstraint("id > 0"), "check"),
        (sa.Column("x", sa.Integer, sa.Identity()), "generates no numbers"),
        (sa.Column("x", sa.Integer, sa.Sequence("s")), "generates no numbers"),
        (sa.Column("x", sa.Interval), "no interval"),
        (sa.Column("x", sa.Time(timezone=True)), "zone"),
    ]
    for item, message in cases:
        with pytest.raises(exc.CompileError, match=message):
            create(engine, sa.Column("id", sa.Integer, primary_key=True), item)
    assert sa.inspect(engine).get_table_names() == []


def test_a_reflected_table_makes_the_same_columns(engine):
    columns = (
        "a BOOLEAN, b INT NOT NULL, c BIGINT DEFAULT 7, d FLOAT, e DOUBLE COMMENT 'e', "
        "f DECIMAL(9, 2), g STRING, h BINARY, i DATE, j TIMESTAMP, k TIMESTAMP_NTZ, "
        "l ARRAY<ARRAY<DECIMAL(3, 1)>>, m MAP<STRING, INT>, n ARRAY<STRUCT<x: INT>>"
    )
    nested = {"l": [[Decimal("1.5")]], "m": {"k": 1}, "n": [{"x": 1}]}
    with engine.begin() as connection:
        connection.exec_driver_sql(f"CREATE TABLE t ({columns}, PRIMARY KEY (b))")
        table = sa.Table("t", sa.MetaData(), autoload_with=connection)
        table.to_metadata(sa.MetaData(), name="u").create(connection)
        described = [connection.exec_driver_sql(f"DESCRIBE {one}").all() for one in ("t", "u")]
        assert described[0] == described[1]
        connection.exec_driver_sql(
            "INSERT INTO t (b, l, m, n) VALUES (1, [[1.5]], MAP {'k': 1}, [{'x': 1}])"
        )
        assert connection.execute(sa.select(*table.c["l", "m", "n"])).mappings().all() == [nested]


def test_a_view_that_fails_hides_no_other_table(engine):
    with engine.begin() as connection:
        for statement in (
            "CREATE TABLE t (x INT)",
            "CREATE VIEW v AS SELECT x FROM t",
            "ALTER TABLE t RENAME TO u",
        ):
            connection.exec_driver_sql(statement)
    metadata = sa.MetaData()
    with pytest.warns(exc.SAWarning, match="Skipping table v"):
        metadata.reflect(engine, views=True)
    assert list(metadata.tables) == ["u"]
    with pytest.raises(exc.UnreflectableTableError):
        sa.inspect(engine).get_columns("v")
