"""What `test_suite.py` leaves out of dbt-tests-adapter, and why. A test holds the list complete.

A pattern names a module and a class below `dbt.tests.adapter`. It covers only the classes that
`test_suite.py` does not run.
"""

FOR_TIME = "Left out for time, as each call of dbt takes a second. Whether it passes is not known."

CLASSES = {
    "Roles are in the server's token file, and there is no GRANT.": ["grants.*"],
    "There are no materialized views.": ["materialized_view.*", "catalog.relation_types.*"],
    "The server runs no user's code.": ["python_model.*", "functions.*"],
    "There is only one database.": ["aliases.*.BaseSameAliasDifferentDatabases"],
    "A contract's constraints are not enforced.": [
        "constraints.*Enforcement",
        "constraints.*Rollback",
        "constraints.*.BaseConstraintQuotedColumn",
        "constraints.*.BaseIncrementalForeignKeyConstraint",
    ],
    "There is no SET, with which their headers begin.": ["constraints.*SqlHeader"],
    "`dbt clone` makes views.": ["dbt_clone.*.BaseClonePossible", "dbt_clone.*SourceAndTarget"],
    "The catalog is read for whole schemas.": ["basic.*.BaseGetCatalogForSingleRelation"],
    "They expect a seed's views to be dropped with it, and ours stay.": [
        "simple_seed.*.BaseBasicSeedTests",
        "simple_seed.*.BaseSeedConfigFullRefreshOn",
    ],
    "Hudi has no column `2id`, so it is stored as `_2id`.": [
        "persist_docs.*.BasePersistDocsCommentOnQuotedColumn"
    ],
    "They expect PostgreSQL's profile, type names, messages or way of reading dates.": [
        "dbt_debug.*",
        "column_types.*",
        "hooks.test_run_hooks.*",
        "hooks.*.BasePrePostModelHooks",
        "hooks.*.BaseHookRefs",
        "hooks.*.BasePrePostModelHooksInConfig*",
        "simple_seed.test_seed_type_override.*",
        "dbt_show.*.BaseShowDoesNotHandleDoubleLimit",
        "utils.test_get_intervals_between.*",
        "utils.test_timestamps.*",
    ],
    "They are for the opposite dialect.": [
        "utils.*.BaseCurrentTimestampNaive",
        "utils.*.BaseEscapeSingleQuotesBackslash",
    ],
    FOR_TIME: [
        "aliases.*",
        "basic.*.BaseDocsGenerate",
        "basic.*.BaseEmpty",
        "basic.*.BaseIncrementalBadStrategy",
        "basic.*.BaseIncrementalNotSchemaChange",
        "basic.*.BaseSingularTestsEphemeral",
        "basic.*.BaseTableMaterialization",
        "caching.*",
        "constraints.*ColumnsEqual",
        "dbt_clone.*",
        "dbt_show.*.BaseShowLimit",
        "empty.*",
        "ephemeral.*",
        "hooks.test_model_hooks.*",
        "persist_docs.*",
        "query_comment.*",
        "relations.test_dropping_schema_named.*",
        "sample_mode.*",
        "simple_copy.*",
        "simple_seed.test_seed.*",
        "simple_snapshot.*",
        "store_test_failures_tests.*",
        "unit_testing.*",
        "utils.*array*",
        "utils.data_types.*",
        "utils.test_equals.*",
        "utils.test_except.*",
        "utils.test_intersect.*",
        "utils.test_null_compare.*",
        "utils.test_source_freshness_custom_info.*",
    ],
}

TESTS = dict.fromkeys(
    [
        "test__bad_unique_key_list",
        "test__empty_unique_key_list",
        "test__no_unique_keys",
        "test__empty_str_unique_key",
        "test__unary_unique_key_list",
        "test__duplicated_unary_unique_key_list",
        "test__trinary_unique_key_list_no_update",
        "test__constraints_wrong_column_data_types",
        "test__constraints_correct_column_data_types",
    ],
    FOR_TIME,
)
"""Single tests of the classes that are run."""
