"""`information_schema`, and what ADBC learns of the same tables."""

import pytest

from hudi_flight_engine.errors import StorageError
from hudi_flight_server.core.session import Session
from tests.support.sql import fails


@pytest.fixture(scope="module", autouse=True)
def tables(sql, warehouse):
    for statement in (
        """CREATE TABLE sales.trips (
            id BIGINT NOT NULL COMMENT 'The trip', city STRING DEFAULT 'sf', fare DECIMAL(9, 2),
            seen TIMESTAMP, stop STRUCT(Name STRING)
        ) PARTITIONED BY (city) COMMENT 'All trips' TBLPROPERTIES (key = 'id')""",
        "CREATE VIEW sales.fares (fare COMMENT 'In euros') COMMENT 'Paid' AS "
        "SELECT fare FROM sales.trips",
        "CREATE TABLE notes (id INT)",
        "CREATE TABLE damaged (id INT)",
        "CREATE VIEW broken AS FROM damaged",
        "CREATE SCHEMA empty",
    ):
        sql.update(statement)
    for path in (warehouse / "damaged" / ".hoodie").rglob("*.properties*"):
        path.write_text("hoodie.table.version=2")


@pytest.fixture
def opened(monkeypatch):
    names, open_table = [], Session.table
    monkeypatch.setattr(
        Session, "table", lambda self, name: names.append(name) or open_table(self, name)
    )
    return names


def test_schemas_tables_and_views(sql, opened):
    schemas = "SELECT catalog_name, schema_name FROM hudi.INFORMATION_SCHEMA.SCHEMATA"
    assert sql.rows(schemas) == [("hudi", "default"), ("hudi", "empty"), ("hudi", "sales")]
    assert sql.rows("SELECT table_name, table_type FROM information_schema.tables") == [
        ("broken", "VIEW"),
        ("damaged", "BASE TABLE"),
        ("notes", "BASE TABLE"),
        ("fares", "VIEW"),
        ("trips", "BASE TABLE"),
    ]
    assert sql.rows("SELECT count(*) FROM information_schema.tables") == [(5,)]
    views = "SELECT view_definition FROM information_schema.views WHERE table_schema = 'sales'"
    assert sql.rows(views) == [('SELECT fare FROM hudi."sales"."trips"',)]
    assert sql.rows("FROM information_schema.referential_constraints") == []
    types = "SELECT data_type, create_params FROM information_schema.type_info"
    assert sql.rows(f"{types} WHERE type_name = 'DECIMAL'") == [(3, ["precision", "scale"])]
    assert sql.rows("DESCRIBE information_schema.views")[0][:2] == ("table_catalog", "string")
    assert opened == []


def test_columns_of_one_table_open_no_other(sql, opened):
    columns = """
        SELECT ordinal_position, column_name, data_type, is_nullable, column_default,
            numeric_precision, numeric_scale, column_comment
        FROM information_schema.columns WHERE table_schema = ? AND table_name = ?
    """
    assert sql.rows(columns, "sales", "trips") == [
        (1, "id", "bigint", "NO", None, 19, 0, "The trip"),
        (2, "city", "string", "YES", "'sf'", None, None, None),
        (3, "fare", "decimal(9,2)", "YES", None, 9, 2, None),
        (4, "seen", "timestamp", "YES", None, None, None, None),
        (5, "stop", "struct<Name:string>", "YES", None, None, None, None),
    ]
    assert opened == ["sales.trips"]
    assert sql.rows(columns, "sales", "fares") == [
        (1, "fare", "decimal(9,2)", "YES", None, 9, 2, "In euros")
    ]


def test_keys(sql, opened):
    keys = """
        SELECT constraint_name, constraint_type, column_name, ordinal_position
        FROM information_schema.table_constraints JOIN information_schema.key_column_usage
        USING (table_schema, table_name, constraint_name) WHERE table_name = 'trips' ORDER BY 4
    """
    assert sql.rows(keys) == [
        ("trips_pkey", "PRIMARY KEY", "id", 1),
        ("trips_pkey", "PRIMARY KEY", "city", 2),
    ]
    assert set(opened) == {"sales.trips"}


@pytest.mark.parametrize(
    "condition",
    [
        "table_name IN ('notes', 'fares', NULL)",
        "table_name NOT IN ('notes') AND table_schema <> 'sales'",
        "table_name LIKE 't%' OR column_name = 'id'",
        "table_name LIKE 'tr%' AND ordinal_position > 2",
        "upper(table_name) = 'NOTES'",
    ],
)
def test_a_condition_selects_what_it_would_of_all_rows(sql, condition):
    whole = f"SELECT * EXCLUDE (m) FROM (SELECT *, {condition} AS m FROM information_schema.columns"
    expected = sql.rows(f"{whole} ORDER BY ALL LIMIT 99) WHERE m ORDER BY ALL")
    assert sql.rows(f"FROM information_schema.columns WHERE {condition} ORDER BY ALL") == expected


def test_a_damaged_table_hides_no_other(sql):
    rows = sql.rows("SELECT table_name, table_comment, error FROM information_schema.tables")
    assert [(name, comment, error and error[0]) for name, comment, error in rows] == [
        ("broken", None, "["),
        ("damaged", None, "["),
        ("notes", None, None),
        ("fares", "Paid", None),
        ("trips", "All trips", None),
    ]
    names = "SELECT DISTINCT table_name FROM information_schema.columns ORDER BY 1"
    assert sql.rows(names) == [("fares",), ("notes",), ("trips",)]


def test_storage_that_fails_does_not_look_like_a_table_with_no_columns(sql, monkeypatch):
    def fail(*arguments):
        raise StorageError("the store answered 503")

    monkeypatch.setattr(Session, "table", fail)
    with fails("storage", "503"):
        sql.rows("FROM information_schema.columns")


def test_adbc_lists_the_same(sql):
    assert {"TABLE", "VIEW"} <= set(sql.connection.adbc_get_table_types())
    (catalog,) = sql.connection.adbc_get_objects().read_all().to_pylist()
    schemas = {one["db_schema_name"]: one for one in catalog["catalog_db_schemas"]}
    assert list(schemas) == ["default", "empty", "sales"]
    view, table = schemas["sales"]["db_schema_tables"]
    assert (view["table_type"], table["table_type"]) == ("VIEW", "TABLE")
    columns = [*table["table_columns"][:2], *view["table_columns"]]
    types = [(one["xdbc_type_name"], one["xdbc_data_type"]) for one in columns]
    assert types == [("BIGINT", -5), ("STRING", 12), ("DECIMAL", 3)]
    schema = sql.connection.adbc_get_table_schema("trips", db_schema_filter="sales")
    assert [field.nullable for field in schema] == [False, True, True, True, True]
    assert schema.field("id").metadata[b"ARROW:FLIGHT:SQL:REMARKS"] == b"The trip"
