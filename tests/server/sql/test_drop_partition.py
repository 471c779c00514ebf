"""ALTER TABLE … DROP PARTITION."""

import pytest

from tests.support.sql import fails


@pytest.fixture
def table(sql, name):
    sql.update(f"CREATE TABLE {name} (id INT) PARTITIONED BY (city STRING, day DATE)")
    sql.update(f"""
        INSERT INTO {name} VALUES (1, 'sf', '2024-01-01'), (2, 'sf', '2024-01-02'),
        (3, 'oslo', '2024-01-01'), (4, NULL, '2024-01-01'), (5, '', '2024-01-01')
    """)
    return name


@pytest.mark.parametrize(
    ("clause", "left"),
    [
        ("PARTITION (DAY = '2024-01-01', city = 'sf')", [2, 3, 4, 5]),
        ("PARTITION (day = DATE '2024-01-01')", [2]),
        ("PARTITION (city = NULL), PARTITION (city = 'sf')", [3, 5]),
        ("IF EXISTS PARTITION (city = 'rome'), PARTITION (city = '')", [1, 2, 3, 4]),
    ],
)
def test_the_rows_of_the_partitions_go(sql, wire, table, clause, left):
    assert sql.update(f"ALTER TABLE {table} DROP {clause}") == 5 - len(left)
    assert [row[0] for row in wire.rows(table)] == left


def test_a_refused_drop_changes_nothing(sql, wire, table):
    for clause, code, words in [
        ("(city = 'sf'), PARTITION (city = 'rome')", "not_found", "rome"),
        ("(city = 'sf'), PARTITION (day = '2024-01-01')", "unsupported", "same columns"),
        ("(id = 1)", "invalid_request", "not a partition column"),
        ("(city)", "invalid_request", "column = value"),
        ("(day < '2025-01-01')", "invalid_request", "DELETE"),
    ]:
        with fails(code, words):
            sql.update(f"ALTER TABLE {table} DROP PARTITION {clause}")
    assert len(wire.rows(table)) == 5
    assert sql.update(f"ALTER TABLE {table} DROP PARTITION (city = ?)", "sf") == 2
