"""The rest of dbt-tests-adapter, which takes minutes. Only `make test-dbt-all` runs it."""

import inspect
import re
from io import StringIO
from pathlib import Path

import pytest
from dbt.tests.adapter import simple_seed
from dbt.tests.adapter.basic import expected_catalog
from dbt.tests.adapter.ephemeral import test_ephemeral
from dbt.tests.util import run_dbt

from tests.dbt.suite import ContractTypes, base

pytestmark = pytest.mark.dbt_slow


class TestSimpleSnapshot(base("*.BaseSimpleSnapshot")): ...


class TestSnapshotCheck(base("*.BaseSnapshotCheck")): ...


class TestSnapshotNewRecordTimestampMode(base("*.BaseSnapshotNewRecordTimestampMode")): ...


class TestSnapshotNewRecordCheckMode(base("*.BaseSnapshotNewRecordCheckMode")): ...


class TestSnapshotNewRecordDbtValidToCurrent(base("*.BaseSnapshotNewRecordDbtValidToCurrent")): ...


class TestSnapshotColumnNames(base("*.BaseSnapshotColumnNames")): ...


class TestSnapshotColumnNamesFromDbtProject(base("*.BaseSnapshotColumnNamesFromDbtProject")): ...


class TestSnapshotInvalidColumnNames(base("*.BaseSnapshotInvalidColumnNames")): ...


class TestSnapshotMultiUniqueKey(base("*.BaseSnapshotMultiUniqueKey")): ...


class TestSnapshotEphemeralHardDeletes(base("*.BaseSnapshotEphemeralHardDeletes")): ...


class TestSnapshotNewColumnTimestampStrategy(base("*.BaseSnapshotNewColumnTimestampStrategy")): ...


class TestSnapshotNewColumnSpecificCheckCols(base("*.BaseSnapshotNewColumnSpecificCheckCols")): ...


class TestSeedConfigFullRefreshOff(base("*.BaseSeedConfigFullRefreshOff")): ...


class TestSeedCustomSchema(base("*.BaseSeedCustomSchema")): ...


class TestSeedWithUniqueDelimiter(base("*.BaseSeedWithUniqueDelimiter")): ...


class TestSeedWithWrongDelimiter(base("*.BaseSeedWithWrongDelimiter")): ...


class TestSeedWithEmptyDelimiter(base("*.BaseSeedWithEmptyDelimiter")): ...


class TestSimpleSeedEnabledViaConfig(base("*.BaseSimpleSeedEnabledViaConfig")): ...


class TestSeedParsing(base("*.BaseSeedParsing")): ...


class TestSimpleSeedWithBOM(base("*.BaseSimpleSeedWithBOM")):
    @pytest.fixture(scope="class")
    def project(self, project):
        project.test_dir = simple_seed.__path__[0]  # where the seed's file is
        return project


class TestSeedSpecificFormats(base("*.BaseSeedSpecificFormats")):
    """The suite's own test cannot pass, since it wants a table with dots in its name."""

    @pytest.fixture(scope="class")
    def test_data_dir(self, tmp_path_factory):
        return tmp_path_factory.mktemp("seeds") / "data"

    @pytest.fixture(scope="class")
    def models(self):
        aliased = "{{ config(alias='c_d') }} select 1 as id"
        return {"a.b.sql": "select 1 as id", "c.d.sql": aliased}

    def test_only_names_with_dots_are_refused(self, project):
        results = run_dbt(["build"], expect_pass=False)
        refused = {one.node.name for one in results if "cannot have a dot" in one.message}
        assert refused == {"seed.with.dots", "a.b"}
        assert set(project.get_tables_in_schema()) == {"big_seed", "seed_unicode", "c_d"}


@pytest.fixture
def views_named_as_in_postgres(monkeypatch):
    """The suite compares a view's statement with PostgreSQL's, of which only the query is ours."""

    def read(path, mode):
        text = Path(path).read_text().replace('"hudi"', '"dbt"').replace("suite_rest", "ephemeral")
        return StringIO(re.sub(r'or replace (view \S+)"', r'\1__dbt_tmp"', text) + ";")

    monkeypatch.setattr(test_ephemeral, "open", read, raising=False)


@pytest.mark.usefixtures("views_named_as_in_postgres")
class TestEphemeralMulti(base("*.BaseEphemeralMulti")): ...


@pytest.mark.usefixtures("views_named_as_in_postgres")
class TestEphemeralNested(base("*.BaseEphemeralNested")): ...


class TestEphemeralErrorHandling(base("*.BaseEphemeralErrorHandling")): ...


class TestUnitTestInvalidInput(base("*.BaseUnitTestInvalidInput")): ...


class TestUnitTestQuotedReservedWordColumnNames(
    base("*.BaseUnitTestQuotedReservedWordColumnNames")
): ...


class TestUnitTestingTypes(base("*.BaseUnitTestingTypes")): ...


class TestUnitTestingVarcharFixtureNoTruncation(
    base("*.BaseUnitTestingVarcharFixtureNoTruncation")
): ...


class TestStoreTestFailuresAsInteractions(base("*.StoreTestFailuresAsInteractions")): ...


class TestStoreTestFailuresAsProjectLevelOff(base("*.StoreTestFailuresAsProjectLevelOff")): ...


class TestStoreTestFailuresAsProjectLevelView(base("*.StoreTestFailuresAsProjectLevelView")): ...


class TestStoreTestFailuresAsProjectLevelEphemeral(
    base("*.StoreTestFailuresAsProjectLevelEphemeral")
): ...


class TestStoreTestFailuresAsExceptions(base("*.StoreTestFailuresAsExceptions")): ...


class TestStoreTestFailures(base("*.BaseStoreTestFailures")): ...


class TestStoreTestFailuresLimit(base("*.BaseStoreTestFailuresLimit")): ...


class TestPersistDocsColumnMissing(base("*.BasePersistDocsColumnMissing")): ...


class TestPersistDocsAllColumnsMissing(base("*.BasePersistDocsAllColumnsMissing")): ...


class TestPersistDocsQuotedColumnCaseSensitive(
    base("*.BasePersistDocsQuotedColumnCaseSensitive")
): ...


class TestPersistDocsQuotedDescriptionNotAppliedOnMismatch(
    base("*.BasePersistDocsQuotedDescriptionNotAppliedOnMismatch")
): ...


class TestHooksRefsOnSeeds(base("*.BaseHooksRefsOnSeeds")): ...


class TestPrePostModelHooksOnSeedsPlusPrefixed(
    base("*.BasePrePostModelHooksOnSeedsPlusPrefixed")
): ...


class TestPrePostModelHooksOnSeedsPlusPrefixedWhitespace(
    base("*.BasePrePostModelHooksOnSeedsPlusPrefixedWhitespace")
): ...


class TestPrePostModelHooksOnSnapshots(base("*.BasePrePostModelHooksOnSnapshots")): ...


class TestPrePostSnapshotHooksInConfigKwargs(base("*.BasePrePostSnapshotHooksInConfigKwargs")): ...


class TestDuplicateHooksInConfigs(base("*.BaseDuplicateHooksInConfigs")): ...


class TestAliases(base("*.BaseAliases")): ...


class TestAliasErrors(base("*.BaseAliasErrors")): ...


class TestSameAliasDifferentSchemas(base("*.BaseSameAliasDifferentSchemas")): ...


class TestDocsGenerate(base("*.BaseDocsGenerate")):
    @pytest.fixture(scope="class")
    def expected_catalog(self, project):
        return expected_catalog.base_expected_catalog(
            project,
            role=None,
            id_type="int",
            text_type="string",
            time_type="timestamp_ntz",
            view_type="VIEW",
            table_type="BASE TABLE",
            model_stats=expected_catalog.no_stats(),
        )


class TestEmpty(base("*.BaseEmpty")): ...


class TestIncrementalBadStrategy(base("*.BaseIncrementalBadStrategy")): ...


class TestIncrementalNotSchemaChange(base("*.BaseIncrementalNotSchemaChange")): ...


class TestSingularTestsEphemeral(base("*.BaseSingularTestsEphemeral")): ...


class TestTableMaterialization(base("*.BaseTableMaterialization")): ...


class TestArrayAppend(base("*.BaseArrayAppend")): ...


class TestArrayConstruct(base("*.BaseArrayConstruct")): ...


class TestTypeBigInt(base("*.BaseTypeBigInt")): ...


class TestTypeBoolean(base("*.BaseTypeBoolean")): ...


class TestTypeNumeric(base("*.BaseTypeNumeric")): ...


class TestTypeTimestamp(base("*.BaseTypeTimestamp")): ...


class TestTypeFloat(base("*.BaseTypeFloat")): ...


class TestTypeInt(base("*.BaseTypeInt")): ...


class TestTypeString(base("*.BaseTypeString")): ...


class TestEquals(base("*.BaseEquals")): ...


class TestExcept(base("*.BaseExcept")): ...


class TestIntersect(base("*.BaseIntersect")): ...


class TestMixedNullCompare(base("*.BaseMixedNullCompare")): ...


class TestNullCompare(base("*.BaseNullCompare")): ...


class TestCalculateFreshnessMethod(base("*.BaseCalculateFreshnessMethod")): ...


class TestCachingLowercaseModel(base("*.BaseCachingLowercaseModel")): ...


class TestCachingUppercaseModel(base("*.BaseCachingUppercaseModel")): ...


class TestCachingSelectedSchemaOnly(base("*.BaseCachingSelectedSchemaOnly")): ...


class TestNoPopulateCache(base("*.BaseNoPopulateCache")): ...


class TestCloneNotPossible(base("*.BaseCloneNotPossible")): ...


class TestCloneSameTargetAndState(base("*.BaseCloneSameTargetAndState")): ...


class TestShowLimit(base("*.BaseShowLimit")): ...


class TestEmptyInlineSourceRef(base("*.BaseTestEmptyInlineSourceRef")): ...


class TestEmptySeedFlag(base("*.BaseTestEmptySeedFlag")): ...


class TestMetadataWithEmptyFlag(base("*.MetadataWithEmptyFlag")): ...


class TestQueryComments(base("*.BaseQueryComments")): ...


class TestMacroQueryComments(base("*.BaseMacroQueryComments")): ...


class TestMacroArgsQueryComments(base("*.BaseMacroArgsQueryComments")): ...


class TestMacroInvalidQueryComments(base("*.BaseMacroInvalidQueryComments")): ...


class TestNullQueryComments(base("*.BaseNullQueryComments")): ...


class TestEmptyQueryComments(base("*.BaseEmptyQueryComments")): ...


class TestDropSchemaNamed(base("*.BaseDropSchemaNamed")): ...


class TestSampleMode(base("*.BaseSampleModeTest")):
    """The suite sets the clock back, and a server whose clock is wrong writes nothing."""

    @pytest.fixture(scope="class")
    def input_model_sql(self):
        return (
            "{{ config(materialized='table', event_time='event_time') }}"
            "select now() - to_hours(age) as event_time from (values (48), (12), (1)) t(age)"
        )

    def test_sample_mode(self, project):
        with_real_clock = inspect.unwrap(super().test_sample_mode)
        with_real_clock(self, project)


class TestSimpleCopyUppercase(base("*.BaseSimpleCopyUppercase")):
    @pytest.fixture(scope="class")
    def dbt_profile_target(self, profile):
        return profile


class TestSimpleCopy(base("*.SimpleCopyBase")): ...


class TestEmptyModelsArentRun(base("*.EmptyModelsArentRunBase")): ...


class TestViewContracts(ContractTypes, base("*.BaseViewConstraintsColumnsEqual")): ...


class TestIncrementalContracts(ContractTypes, base("*.BaseIncrementalConstraintsColumnsEqual")): ...
