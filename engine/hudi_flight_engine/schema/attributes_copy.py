"""The copy of a table's comments, NOT NULL and defaults that is kept in its properties.

Spark records the schema of its own rows with each commit, which lacks them. The copy then supplies
them, and our next commit records them again.

The copy is dated, and its columns are matched to the table's as those of a data file are: by name,
or with schema-on-read by the ids that they had then. So it also outlasts a rename by Spark.
"""

import json
from dataclasses import asdict, replace
from functools import lru_cache

from hudi_flight_engine.errors import CorruptError
from hudi_flight_engine.schema.attributes import AttributeChanges, ColumnAttributes
from hudi_flight_engine.schema.avro import compact_json, format_avro
from hudi_flight_engine.schema.table_schema import TableSchema

_BEGINNING = "0"


def copy_attributes(schema: TableSchema, time: str = _BEGINNING) -> str:
    """Return the copy for the schema as of an instant time. It is empty if nothing is declared."""
    columns = {
        name: {key: value for key, value in asdict(one).items() if value}
        for name, one in schema.attributes.items()
        if one != ColumnAttributes()
    }
    if not (columns or schema.comment):
        return ""
    return compact_json({"time": time, "comment": schema.comment, "columns": columns})


def is_copy_stale(copy: str, schema: TableSchema) -> bool:
    return copy_attributes(schema, _parse(copy)[0] if copy else _BEGINNING) != copy


@lru_cache(maxsize=256)
def with_copied_attributes(schema: TableSchema, copy: str, time: str) -> TableSchema:
    """Complete the schema that another engine committed at `time`. Its own comments stay."""
    copied_at, comment, copied = _parse(copy)
    if time < copied_at:
        return schema
    names = {name: name for name in schema.row.by_name}
    if schema.history:
        now = {column.id: column.name for column in schema.row.children}
        then = schema.history.at(copied_at).row.children
        names = {column.name: now[column.id] for column in then if column.id in now}
    columns = {
        name: replace(one, comment=schema.attributes[name].comment or one.comment)
        for earlier_name, one in copied.items()
        if (name := names.get(earlier_name))
    }
    row = AttributeChanges.declaring(schema.comment or comment, columns).apply(schema.row)
    return TableSchema(format_avro(row), row, schema.history)


def _parse(copy: str) -> tuple[str, str | None, dict[str, ColumnAttributes]]:
    try:
        fields = json.loads(copy)
        columns = {name: ColumnAttributes(**one) for name, one in fields["columns"].items()}
        return str(fields["time"]), fields["comment"], columns
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise CorruptError(
            "the copy of the columns' attributes in hoodie.properties is damaged; remove its line"
        ) from error
