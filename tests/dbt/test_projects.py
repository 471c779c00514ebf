"""What is particular to this adapter: table settings, failures, seeds, and text that stays text."""

import re
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

import pytest
from dbt.adapters.hudi_flight.column import HudiFlightColumn
from dbt.adapters.hudi_flight.cursor import split_statements
from dbt.tests.util import run_dbt, run_dbt_and_capture, write_file

from tests.dbt.conftest import TOKEN
from tests.support.docs import PAGES

AWKWARD = "it's; \"a\" \\' -- /* $$ ? :x {} %s é"


def rows(project, name, columns="*"):
    return project.run_sql(f"select {columns} from {{schema}}.{name} order by all", fetch="all")


def failures(*arguments):
    results = run_dbt(list(arguments), expect_pass=False)
    return {one.node.name: one.message for one in results if one.status == "error"}


def model(first, later, **config):
    """A model with one query at first, and another once the variable `later` is set."""
    settings = ", ".join(f"{name}={value!r}" for name, value in config.items())
    return (
        f"{{{{ config({settings}) }}}}"
        f"{{% if var('later', false) %}} {later} {{% else %}} {first} {{% endif %}}"
    )


LATER = ("run", "--vars", "later: true")
TWO_ROWS = "select * from (values (1, 'sf', 10), (2, 'oslo', 20)) t(id, city, fare)"
NEW_ROWS = "select * from (values (2, 'sf', 5), (3, 'rome', 30)) t(id, city, fare)"
FAILING = "select id, city, cast(city as int) as fare from (values (1, 'sf')) t(id, city)"
FIRST_ROWS = [(1, "sf", 10), (2, "oslo", 20)]
INCREMENTAL = {"materialized": "incremental"}
OVERWRITE = INCREMENTAL | {"incremental_strategy": "insert_overwrite"}


class TestSecondRun:
    @pytest.fixture(scope="class")
    def models(self):
        settings = {"primary_key": "id", "partition_by": ["city"], "ordering": "fare"}
        settings |= {"table_type": "cow", "tblproperties": {"hoodie.note": "it's"}}
        clear = "delete from {{ this }} where id = 1"
        documented = {"persist_docs": {"relation": True, "columns": True}, "post_hook": clear}
        columns = [{"name": "FARE", "description": AWKWARD}]
        notes = {"models": [{"name": "hooked", "description": AWKWARD, "columns": columns}]}
        return {
            "keyed.sql": model(TWO_ROWS, NEW_ROWS, materialized="table", **settings),
            "merged.sql": model(TWO_ROWS, NEW_ROWS, unique_key="id", **INCREMENTAL, **settings),
            "appended.sql": model(TWO_ROWS, NEW_ROWS, **INCREMENTAL),
            "overwritten.sql": model(TWO_ROWS, NEW_ROWS, partition_by="city", **OVERWRITE),
            "hooked.sql": model(TWO_ROWS, NEW_ROWS, unique_key="id", **INCREMENTAL, **documented),
            "notes.yml": notes,
        }

    @pytest.fixture(scope="class", autouse=True)
    def run_twice(self, project):
        run_dbt(["run"])
        run_dbt(list(LATER))

    @pytest.mark.parametrize(
        ("name", "kept"),
        [
            ("keyed", []),
            ("merged", [(1, "sf", 10)]),
            ("appended", FIRST_ROWS),
            ("overwritten", [(2, "oslo", 20)]),
            ("hooked", []),
        ],
    )
    def test_each_strategy_keeps_its_rows(self, project, name, kept):
        assert rows(project, name) == [*kept, (2, "sf", 5), (3, "rome", 30)]

    def test_a_table_has_its_settings_and_its_history(self, project, db):
        table = db.table(f"{project.test_schema}.keyed")
        found = table.describe()
        settings = [list(one) for one in (found.key, found.partition_by, found.ordering)]
        assert (settings, found.type) == ([["id"], ["city"], ["fare"]], "cow")
        assert found.properties["hoodie.note"] == "it's"
        before = table.history()[-2].completion_time
        assert sorted(table.scan(as_of=before).to_arrow()["id"].to_pylist()) == [1, 2]

    def test_descriptions_stay_text(self, project):
        query = (
            "select table_comment, column_comment from information_schema.tables join "
            "information_schema.columns using (table_schema, table_name) "
            "where table_schema = '{schema}' and table_name = 'hooked' and column_name = 'fare'"
        )
        assert project.run_sql(query, fetch="all") == [(AWKWARD, AWKWARD)]

    def test_nothing_is_left_behind(self, project, db):
        assert len(project.get_tables_in_schema()) == 5
        assert not [one for one in db.list_trash() if project.test_schema in one.table]


class TestFailures:
    @pytest.fixture(scope="class")
    def models(self):
        def if_later(sql):
            return f"{{% if var('later', false) %}} {sql} {{% endif %}}"

        def changing(first, later):
            kind = f"{later!r} if var('later', false) else {first!r}"
            return f"{{{{ config(materialized={kind}) }}}}"

        twice = "select * from (values (1, 'a'), (1, 'b')) t(id, city)"
        repartitioned = "{{ config(partition_by='city' if var('later', false) else 'id') }}"
        return {
            "replaced.sql": model(TWO_ROWS, FAILING, materialized="table"),
            "viewed.sql": model(TWO_ROWS, "select missing", materialized="view"),
            "to_view.sql": changing("table", "view") + model(TWO_ROWS, "select missing", tags=[]),
            "to_table.sql": changing("view", "table") + model(TWO_ROWS, FAILING, tags=[]),
            "pre_hooked.sql": model(
                TWO_ROWS, FAILING, pre_hook=if_later("delete from {{ this }}"), **INCREMENTAL
            ),
            "post_hooked.sql": model(
                TWO_ROWS, NEW_ROWS, post_hook=if_later(FAILING), **INCREMENTAL
            ),
            "narrowed.sql": model(
                TWO_ROWS, twice, unique_key="id", on_schema_change="sync_all_columns", **INCREMENTAL
            ),
            "half_done.sql": model(
                TWO_ROWS,
                "select 1 as id, 'sf' as city, 1.5 as fare",
                unique_key="id",
                incremental_strategy="delete+insert",
                **INCREMENTAL,
            ),
            "repartitioned.sql": repartitioned + model(TWO_ROWS, NEW_ROWS, **OVERWRITE),
            "granted.sql": "{{ config(grants={'select': ['x']} if var('later', false) else {}) }}"
            + model(TWO_ROWS, NEW_ROWS, materialized="table"),
        }

    def test_a_model_that_fails_leaves_the_old_rows(self, project, models):
        names = [name.removesuffix(".sql") for name in models]
        run_dbt(["run"])
        before = project.get_tables_in_schema()
        errors = failures(*LATER)
        assert sorted(errors) == sorted(names)
        assert "--full-refresh" in errors["repartitioned"]
        assert "token file" in errors["granted"]
        assert "1.5" in errors["half_done"]
        assert {name: rows(project, name) for name in names} == dict.fromkeys(names, FIRST_ROWS)
        assert project.get_tables_in_schema() == before


class TestSeeds:
    @pytest.fixture(scope="class")
    def seeds(self):
        text = '"' + AWKWARD.replace('"', '""') + '"'
        return {
            "mixed.csv": "Sample Number,big,ratio,exact,day,at,flag,nothing,note\n"
            f"1,3000000000,0.1,0.12345678901234567891,2026-01-02,2026-01-02T03:00:00+01:00,true,,{text}\n"
            "2,,,,,,,,\n",
            "typed.csv": "id,zip\n1,007\n",
        }

    @pytest.fixture(scope="class")
    def project_config_update(self):
        return {"seeds": {"test": {"typed": {"+column_types": {"id": "bigint", "zip": "text"}}}}}

    def test_every_value_is_kept_or_the_seed_is_refused(self, project):
        run_dbt(["seed"])
        exact, at = Decimal("0.12345678901234567891"), datetime(2026, 1, 2, 2, tzinfo=UTC)
        assert rows(project, "mixed") == [
            (1, 3000000000, 0.1, exact, date(2026, 1, 2), at, True, None, AWKWARD),
            (2, *[None] * 8),
        ]
        assert rows(project, "mixed", '"Sample Number"') == [(1,), (2,)]
        write_file("id,zip\n2,a\n2.5,b\n", project.project_root, "seeds", "typed.csv")
        assert "2.5" in failures("seed", "--select", "typed")["typed"]
        assert rows(project, "typed") == [(1, "007")]


class TestSnapshotOfDates:
    @pytest.fixture(scope="class")
    def snapshots(self):
        config = {"unique_key": "id", "strategy": "timestamp", "updated_at": "day"}
        config |= {"hard_deletes": "invalidate", "post_hook": "select 1"}
        query = "select id, date '2026-01-02' as day from range({}) t(id)"
        body = model(query.format(2), query.format(1), **config)
        return {"days.sql": f"{{% snapshot days %}} {body} {{% endsnapshot %}}"}

    def test_a_delete_has_a_time_of_day(self, project):
        run_dbt(["snapshot"])
        run_dbt(["snapshot", *LATER[1:]])
        recent = "dbt_valid_to > now() - interval 1 hour"
        assert rows(project, "days", f"id, {recent}") == [(0, None), (1, True)]


class TestProfiles:
    @pytest.fixture(scope="class")
    def profiles_config_update(self, dbt_profile_target, unique_schema):
        good = dbt_profile_target | {"schema": unique_schema}
        outputs = {
            "default": good,
            "stranger": good | {"token": "wrong"},
            "folder": good | {"url": "warehouse"},
        }
        return {"test": {"outputs": outputs, "target": "default"}}

    def test_debug_connects_and_shows_no_token(self, project, logs_dir):
        _, output = run_dbt_and_capture(["debug", "--connection"])
        assert "connection ok" in output
        assert TOKEN not in output + Path(logs_dir, "dbt.log").read_text()

    @pytest.mark.parametrize(("target", "cause"), [("stranger", "token"), ("folder", "grpc://")])
    def test_debug_names_the_cause(self, project, target, cause):
        _, output = run_dbt_and_capture(["debug", "--connection", "--target", target], False)
        assert cause in output.partition("Database Error")[2]


class TestGuide:
    """The files of dbt.md."""

    @pytest.fixture(scope="class")
    def files(self):
        return dict(
            re.findall(r"```\w+\n(?:--|#) (\S+)\n(.*?)```", PAGES["dbt.md"].read_text(), re.S)
        )

    @pytest.fixture(scope="class")
    def models(self, files):
        return {"trips.sql": files["models/trips.sql"]}

    @pytest.fixture(scope="class")
    def seeds(self):
        return {"raw_trips.csv": "id,city,ts,fare\n1,sf,1,9.5\n2,oslo,2,27\n"}

    def test_the_project_builds(self, project, files, server, unique_schema, monkeypatch):
        profile = files["~/.dbt/profiles.yml"].replace("grpc://127.0.0.1:8815", server.url)
        profile = profile.replace("schema: analytics", f"schema: {unique_schema}")
        write_file(profile, project.profiles_dir, "profiles.yml")
        write_file(files["dbt_project.yml"], project.project_root, "dbt_project.yml")
        monkeypatch.setenv("DBT_ENV_SECRET_HUDI_TOKEN", TOKEN)
        run_dbt(["build"])
        (result,) = run_dbt(["run"])
        assert rows(project, "trips") == [(1, "sf", 1, 9.5), (2, "oslo", 2, 27.0)]
        assert result.adapter_response["rows_affected"] == 1


@pytest.mark.parametrize(
    "statements",
    [
        [],
        ["select ';', \";\", `;`, $$;$$, $a$;$$;$a$, e'\\';'"],
        ["select '\\'", " select 'é;'"],
        ["/* ; */ show tables", "-- it's;\nselect 1"],
    ],
)
def test_a_script_is_split_only_between_statements(statements):
    assert split_statements(";".join(statements)) == statements
    assert split_statements(";;".join(statements) + "; -- the end") == statements


@pytest.mark.parametrize(
    ("described", "named"),
    [
        ("timestamp", "timestamptz"),
        ("timestamp_ntz", "timestamp_ntz"),
        ("struct<timestamp:timestamp>", "struct<timestamp:timestamptz>"),
        ("array<struct<order:int,b:array<date>>>", "array<struct<order:int,b:array<date>>>"),
        ("array<decimal(9,2)>", "array<decimal(9,2)>"),
        ("decimal(9,2)", "decimal(9,2)"),
        ("string", "string"),
        ("float", "float"),
    ],
)
def test_a_type_means_the_same_in_a_cast(db, described, named):
    assert HudiFlightColumn.from_describe("c", described, False).data_type == named
    cast = db.sql(f"describe select cast(null as {named}) as c").read_all()
    assert cast["type"].to_pylist() == [described]
