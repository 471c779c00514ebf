"""The text that SHOW CREATE TABLE gives."""

import pyarrow as pa
from sqlglot import exp

from hudi_flight_engine import ColumnAttributes, Description
from hudi_flight_engine.spi import TableDefinition, non_default_properties, type_name
from hudi_flight_server.core.warehouse import is_temporary, last_part
from hudi_flight_server.sql.syntax import quoted


def create_statement(name: str, table: Description) -> str:
    """Return the CREATE TABLE that makes an empty table like this one."""
    elements = [
        _define_column(column, table.column_attributes[column.name]) for column in table.schema
    ]
    version = max(table.table_version, 6)  # older ones cannot be created
    settings = {"type": table.type, "table_version": str(version)}
    if table.key_scope == "table":
        elements.append(f"PRIMARY KEY ({', '.join(map(_quote_name, table.key))})")
    elif table.key:
        settings["primaryKey"] = ",".join(table.key)
    if table.ordering:
        settings["ordering"] = ",".join(table.ordering)
    definition = TableDefinition(
        name, table.type, version, table.key, table.partition_by, table.ordering, False
    )
    settings |= non_default_properties(definition, table.properties)
    pairs = [
        f"{_string_literal(setting)} = {_string_literal(value)}"
        for setting, value in settings.items()
    ]
    partitions = ", ".join(map(_quote_name, table.partition_by))
    kind, shown = ("TEMPORARY TABLE", last_part(name)) if is_temporary(name) else ("TABLE", name)
    lines = [
        f"CREATE {kind} {'.'.join(map(_quote_name, shown.split('.')))} (",
        ",\n".join(f"  {element}" for element in elements),
        f") PARTITIONED BY ({partitions})" if partitions else ")",
        *([f"COMMENT {_string_literal(table.comment)}"] if table.comment else []),
        f"TBLPROPERTIES ({', '.join(pairs)})",
    ]
    return "\n".join(lines)


def _define_column(column: "pa.Field[pa.DataType]", attributes: ColumnAttributes) -> str:
    words = [_quote_name(column.name), type_name(column.type)]
    if attributes.default:
        words += ["DEFAULT", attributes.default]
    if attributes.not_null:
        words.append("NOT NULL")
    if attributes.comment:
        words += ["COMMENT", _string_literal(attributes.comment)]
    return " ".join(words)


def _quote_name(name: str) -> str:
    return quoted(name).sql("duckdb")


def _string_literal(value: str) -> str:
    return exp.Literal.string(value).sql("duckdb")
