"""What we leave out of dbt-tests-adapter, and why. A test holds the list complete.

A pattern names a module and a class below `dbt.tests.adapter`. It covers only the classes that
neither `test_suite.py` nor `test_suite_rest.py` runs.
"""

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
}

TESTS = {
    "There are no materialized views.": ["*::test_simple_copy_with_materialized_views"],
    "A table's name cannot have a dot.": ["*::TestSeedSpecificFormats::test_simple_seed"],
    "In dbt 1.11, `--empty` does not apply to seeds.": [
        "*::test_seed_empty_*",
        "*::test_build_empty_with_seed",
    ],
}
"""Single tests of the classes that are run, as patterns of pytest's ids."""
