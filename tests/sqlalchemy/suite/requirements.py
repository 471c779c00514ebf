"""What SQLAlchemy's suite tests here, and all that it leaves out, with the reasons.

The suite also leaves out what the dialect says that it lacks (`RETURNING`, sequences and native
UUIDs), and what it tests only on request and `SUPPORTED` does not name. That is JSON, columns of
intervals, times of day with a zone, savepoints, two-phase commits, computed and identity columns,
temporary and materialized views, `FETCH` with ties or a percentage, `%` in a table's name, and the
reflection of table options, collations and constraints' names.
"""

from sqlalchemy.testing import exclusions
from sqlalchemy.testing.requirements import SuiteRequirements

SUPPORTED = """
    aggregate_order_by array_type autocommit boolean_col_expressions comment_reflection
    comment_reflection_full_unicode create_or_replace_view create_table_as create_temp_table_as ctes
    ctes_with_update_delete ctes_with_values date_historic datetime_historic datetime_literals
    datetime_timezone datetime_timezone_historic default_schema_name_switch delete_from except_
    expression_server_defaults fetch_expression fetch_first fetch_no_order_by has_temp_table
    infinity_floats intersect isolation_level mod_operator_as_percent_sign nullsordering
    nvarchar_types order_by_label_with_expression precision_numerics_enotation_small
    precision_numerics_many_significant_digits precision_numerics_retains_significant_digits
    regexp_match regexp_replace schema_create_delete server_defaults skip_autocommit_rollback
    supports_bitwise_and supports_bitwise_not supports_bitwise_or supports_bitwise_shift
    supports_bitwise_xor table_ddl_if_exists table_value_constructor temp_table_comment_reflection
    temp_table_names timestamp_microseconds tuple_in unicode_ddl update_from views window_functions
    window_range window_range_non_numeric window_range_numeric
"""
"""The requirements that the suite tests only on request."""

_NO_AUTOINCREMENT = "the server generates no keys"
_NO_CONSTRAINTS = "Hudi has no foreign keys, unique constraints or named indexes"

LACKING = {
    _NO_AUTOINCREMENT: ["autoincrement_insert", "autoincrement_without_sequence", "empty_inserts"],
    _NO_CONSTRAINTS: [
        "foreign_key_constraint_reflection",
        "index_reflection",
        "temp_table_reflect_indexes",
        "unique_constraint_reflection",
    ],
    "a date column refuses a time of day, and does not cut it off": ["date_coerces_from_datetime"],
}
"""The requirements that the suite assumes, by the reason why they do not hold."""

SKIPPED = {
    _NO_AUTOINCREMENT: [
        r"InsertBehaviorTest.test_no_results_for_non_returning_insert",
        r"InsertBehaviorTest.test_insert_from_select_autoinc",
        r"ServerSideCursorsTest.test_roundtrip_",
    ],
    _NO_CONSTRAINTS: [r"LongNameBlowoutTest.test_long_convention_name\[ix"],
    "a table's name is its folder's, and has only letters, digits, _ and -": [
        r"QuotedNameArgumentTest",
        r"BizarroCharacterTest.test_reflect_comments\[(?!plain-)",
    ],
    "a column whose name Hudi does not allow is reflected by the name that it is stored under": [
        r"UnicodeSchemaTest.test_reflect",
    ],
    "Hudi stores no length for a string": [
        r"ComponentReflectionTestExtra.test_string_length_reflection",
        r"ComponentReflectionTest.test_reflect_table_temp_table",
    ],
    "DuckDB divides decimals as doubles, so a quotient is right only to about 15 digits": [
        r"TrueDivTest.test_truediv_divisor\[numeric_(38_digit|many_decimals)",
    ],
    "the test expects an order of rows, and its query asks for none": [
        r"WindowFunctionTest.test_window_range(_numeric)?$",
    ],
    "there is only one isolation level": [
        r"IsolationLevelTest.test_dialect_user_setting_is_restored",
    ],
    "a transaction takes no locks, so FOR UPDATE is refused": [
        r"ServerSideCursorsTest.test_ss_cursor_status\[for_update",
    ],
}
"""Tests that assume something and name no requirement for it, as patterns of `Class.test`."""


class Requirements(SuiteRequirements):
    def get_order_by_collation(self, config):
        return "nocase"


for _name in SUPPORTED.split():
    setattr(Requirements, _name, property(lambda self: exclusions.open()))
for _reason, _names in LACKING.items():
    for _name in _names:
        setattr(Requirements, _name, property(lambda self, why=_reason: exclusions.closed(why)))
