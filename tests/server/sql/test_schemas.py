"""CREATE SCHEMA, DROP SCHEMA and SHOW SCHEMAS."""

from tests.support.sql import fails


def exists(sql, schema):
    return (schema,) in sql.rows("SHOW SCHEMAS")


def test_a_created_schema_lasts_until_it_is_dropped(sql, name):
    sql.update(f'CREATE SCHEMA "hudi"."{name}"')
    sql.update(f"CREATE SCHEMA IF NOT EXISTS {name}")
    with fails("already_exists", name):
        sql.update(f"CREATE SCHEMA {name.upper()}")
    with fails("invalid_request", "is a schema"):
        sql.update(f"CREATE TABLE {name} (id INT)")
    sql.update(f"CREATE TABLE {name}.t (id INT)")
    sql.update(f"DROP TABLE {name}.t")
    assert exists(sql, name)
    sql.update(f"DROP SCHEMA {name.upper()} RESTRICT")
    assert not exists(sql, name)
    sql.update(f"DROP SCHEMA IF EXISTS {name}")
    with fails("not_found", name):
        sql.update(f"DROP SCHEMA {name}")


def test_a_schema_exists_while_it_holds_something(sql, name):
    for create, drop in (("TABLE {} (id INT)", "TABLE {}"), ("VIEW {} AS SELECT 1", "VIEW {}")):
        sql.update("CREATE " + create.format(f"{name}.x"))
        with fails("already_exists"):
            sql.update(f"CREATE SCHEMA {name}")
        with fails("invalid_request", "not empty", "CASCADE"):
            sql.update(f"DROP SCHEMA {name}")
        sql.update("DROP " + drop.format(f"{name}.x"))
        assert not exists(sql, name)


def test_cascade_puts_the_tables_in_the_trash(sql, wire, name):
    sql.update(f"CREATE SCHEMA {name}")
    sql.update(f"CREATE TABLE {name}.t AS SELECT 1 AS id")
    sql.update(f"CREATE VIEW {name}.v AS FROM {name}.t")
    sql.update(f"CREATE TABLE {name}.inner_schema.t (id INT)")
    sql.update(f"DROP SCHEMA {name} CASCADE")
    assert (exists(sql, name), exists(sql, f"{name}.inner_schema")) == (False, True)
    wire.act("restore_from_trash", table=f"{name}.t")
    assert sql.rows(f"SHOW TABLES FROM {name}") == [(f"{name}.t",)]
    assert sql.rows(f"FROM {name}.t") == [(1,)]


def test_some_names_are_refused(sql, name):
    sql.update(f"CREATE TABLE {name} (id INT)")
    sql.update("CREATE SCHEMA IF NOT EXISTS DEFAULT")
    for statement, code, words in [
        ("CREATE SCHEMA default", "already_exists", "default"),
        ("DROP SCHEMA default CASCADE", "invalid_request", "cannot be dropped"),
        ("CREATE SCHEMA information_schema", "invalid_request", "the server's own"),
        ('CREATE SCHEMA "../up"', "invalid_request", "not a schema name"),
        ('DROP SCHEMA "*" CASCADE', "invalid_request", "not a schema name"),
        (f"CREATE SCHEMA {name}.below", "invalid_request", "inside the table"),
    ]:
        with fails(code, words):
            sql.update(statement)
