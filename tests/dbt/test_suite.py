"""dbt's own suite for adapters, dbt-tests-adapter. `skipped.py` lists what is left out."""

import inspect
from fnmatch import fnmatchcase

import pytest
from dbt.tests.adapter.basic import expected_catalog
from dbt.tests.adapter.simple_snapshot import test_various_configs
from dbt.tests.util import run_dbt, run_sql_with_adapter

from tests.dbt import skipped, test_suite_rest
from tests.dbt.suite import SUITE, ContractTypes, base


class TestMaterializations(base("basic.*.BaseSimpleMaterializations")): ...


class TestEphemeral(base("basic.*.BaseEphemeral")): ...


class TestSingularTests(base("basic.*.BaseSingularTests")): ...


class TestGenericTests(base("basic.*.BaseGenericTests")): ...


class TestAdapterMethods(base("basic.*.BaseAdapterMethod")): ...


class TestValidateConnection(base("basic.*.BaseValidateConnection")): ...


class TestValidateSql(base("*.BaseValidateSqlMethod")): ...


class TestChangeOfType(base("*.BaseChangeRelationTypeValidator")): ...


class TestThreads(base("*.BaseConcurrency")): ...


class TestIncremental(base("basic.*.BaseIncremental")): ...


class TestUniqueKey(base("*.BaseIncrementalUniqueKey")): ...


class TestOnSchemaChange(base("*.BaseIncrementalOnSchemaChange")): ...


class TestMergeExcludeColumns(base("*.BaseMergeExcludeColumns")): ...


class TestPredicates(base("*.BaseIncrementalPredicates")): ...


class TestMicrobatch(base("*.BaseMicrobatch")):
    """DuckDB reads an offset only with two digits, and the suite writes `-0`."""

    @pytest.fixture(scope="class")
    def input_model_sql(self):
        rows = " union all ".join(f"select {self.row(day)}" for day in (1, 2, 3))
        return "{{ config(materialized='table', event_time='event_time') }}" + rows

    @pytest.fixture(scope="class")
    def insert_two_rows_sql(self):
        return f"insert into {{schema}}.input_model select {self.row(4)} union select {self.row(5)}"

    def row(self, day):
        return f"{day} as id, timestamp '2020-01-0{day}' as event_time"


class TestEmptyFlag(base("empty.*.BaseTestEmpty")): ...


class TestSnapshotByCheck(base("basic.*.BaseSnapshotCheckCols")): ...


class TestSnapshotByTimestamp(base("basic.*.BaseSnapshotTimestamp")): ...


class TestSnapshotOfDeletes(base("*.BaseSnapshotNewColumnWithDeletes")): ...


class TestSnapshotValidToCurrent(base("*.BaseSnapshotDbtValidToCurrent")):
    @pytest.fixture(autouse=True)
    def columns_with_no_zone(self, project, monkeypatch):
        """The suite expects that of its TIMESTAMP columns, but here they have one, as in Spark."""
        run_sql = project.run_sql
        monkeypatch.setattr(
            project, "run_sql", lambda sql: run_sql(sql.replace(" TIMESTAMP", " TIMESTAMP_NTZ"))
        )

    @pytest.fixture(autouse=True)
    def rows_in_order_of_insertion(self, monkeypatch):
        """The suite expects that of a query with no ORDER BY."""
        order = " order by row_number() over (partition by id order by test_valid_from), id"
        monkeypatch.setattr(
            test_various_configs,
            "run_sql_with_adapter",
            lambda adapter, sql, fetch: run_sql_with_adapter(adapter, sql + order, fetch),
        )


class TestEmptySeed(base("simple_seed.*.BaseTestEmptySeed")): ...


class TestHooksOnSeeds(base("*.BasePrePostModelHooksOnSeeds")): ...


class TestPersistDocs(base("*.BasePersistDocs")): ...


class TestShow(base("*.BaseShowSqlHeader")): ...


class TestStoreFailures(base("*.StoreTestFailuresAsGeneric")): ...


class TestUnitTests(base("*.BaseUnitTestCaseInsensivity")): ...


class TestContracts(ContractTypes, base("*.BaseTableConstraintsColumnsEqual")): ...


class TestArrays(base("*.BaseArrayConcat")): ...


class TestCurrentTimestamp(base("*.BaseCurrentTimestampAware")): ...


class TestDocsGenerate(base("*.BaseDocsGenReferences")):
    WRITES_JSON = True

    @pytest.fixture(scope="class")
    def expected_catalog(self, project):
        return expected_catalog.expected_references_catalog(
            project,
            role=None,
            id_type="int",
            text_type="string",
            time_type="timestamp_ntz",
            bigint_type="bigint",
            view_type="VIEW",
            table_type="BASE TABLE",
            model_stats=expected_catalog.no_stats(),
        )


MACRO_CASES = [
    base(f"utils.*.Base{name}")
    for name in (
        *("AnyValue", "BoolOr", "Cast", "CastBoolToText", "Concat", "Date", "DateAdd", "DateDiff"),
        *("DateSpine", "DateTrunc", "EscapeSingleQuotesQuote", "GenerateSeries", "GetPowersOfTwo"),
        *("Hash", "LastDay", "Length", "Listagg", "Position", "Replace", "Right", "SafeCast"),
        *("SplitPart", "StringLiteral"),
    )
]


def files_of_macro_cases(folder):
    fixtures = ((case, getattr(case, folder, None)) for case in MACRO_CASES)
    files = (inspect.unwrap(fixture)(case()) for case, fixture in fixtures if fixture)
    return {name: text for one in files for name, text in one.items()}


class TestMacros(base("*.BaseUtils")):
    """Each of these cases only builds its own files, so one project serves for all."""

    @pytest.fixture(scope="class")
    def seeds(self):
        return files_of_macro_cases("seeds")

    @pytest.fixture(scope="class")
    def models(self):
        return files_of_macro_cases("models")

    def test_build_assert_equal(self, project):
        tests = [one for one in run_dbt(["build"]) if one.node.resource_type == "test"]
        assert len(tests) >= len(MACRO_CASES)


def test_every_class_is_run_or_listed():
    names = (*globals().items(), *vars(test_suite_rest).items())
    ours = [one for name, one in names if name.startswith("Test")]
    run = {parent for one in (*ours, *MACRO_CASES) for parent in one.__mro__}
    left = {name for name, one in SUITE.items() if one not in run}
    patterns = [pattern for group in skipped.CLASSES.values() for pattern in group]
    covered = {one: {name for name in left if fnmatchcase(name, one)} for one in patterns}
    assert left - set().union(*covered.values()) == set()
    assert [pattern for pattern, names in covered.items() if not names] == []
