"""The tables of `information_schema`, which describe what the user may read.

Their rows are worked out only when DuckDB scans them. It passes on the query's columns and its
conditions on names, so no table is opened that the answer does not need.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from hudi_flight_engine.spi import type_name
from hudi_flight_server.sql.catalog.listing import CatalogEntry, CatalogListing, EntryDetails
from hudi_flight_server.sql.catalog.types import TYPE_INFO_SCHEMA, list_type_info
from hudi_flight_server.sql.tables import CATALOG

INFORMATION_SCHEMA = "information_schema"

_Row = dict[str, Any]
_TEXT: pa.DataType = pa.string()
_NUMBER: pa.DataType = pa.int32()
_TABLE_NAME = dict.fromkeys(("table_catalog", "table_schema", "table_name"), _TEXT)
_KEY_NAME = dict.fromkeys(("constraint_catalog", "constraint_schema", "constraint_name"), _TEXT)
_MICROSECOND_DIGITS = 6


@dataclass(frozen=True)
class InformationTable:
    """One of the tables. A row has the columns of what is listed, and then those of its details."""

    listed: dict[str, pa.DataType]
    """The columns that need nothing opened."""
    list_rows: Callable[[CatalogListing], Iterable[_Row]]
    detailed: dict[str, pa.DataType]
    detail_rows: Callable[[EntryDetails], Iterable[_Row]] | None = None
    """Gives the rows of a listed table or view."""
    has_row_for_each: bool = False
    """Whether that is always one row, so that details are needed only for their own columns."""

    @property
    def schema(self) -> pa.Schema:
        return pa.schema(self.listed | self.detailed)

    def read(
        self, listing: CatalogListing, columns: Collection[str], matches: Callable[[_Row], bool]
    ) -> pa.Table:
        """Return these columns of the rows that meet a condition on the `listed` columns."""
        rows = list(filter(matches, self.list_rows(listing)))
        is_answered = self.has_row_for_each and self.detailed.keys().isdisjoint(columns)
        if self.detail_rows and not is_answered:
            rows = [
                row | details
                for row in rows
                for details in self.detail_rows(listing.describe(row["entry"]))
            ]
        return pa.Table.from_pylist(rows, self.schema).select(list(columns))


def find_information_table(name: str) -> InformationTable | None:
    schema, _, table = name.lower().partition(".")
    return _TABLES.get(table) if schema == INFORMATION_SCHEMA else None


def _name_entry(entry: CatalogEntry) -> _Row:
    return {
        "entry": entry,
        "table_catalog": CATALOG,
        "table_schema": entry.schema,
        "table_name": entry.table,
    }


def _list_schemas(listing: CatalogListing) -> Iterator[_Row]:
    for schema in listing.schemas():
        yield {"catalog_name": CATALOG, "schema_name": schema}


def _list_tables(listing: CatalogListing) -> Iterator[_Row]:
    for entry in listing.entries():
        yield _name_entry(entry) | {"table_type": entry.type.replace("TABLE", "BASE TABLE")}


def _list_views(listing: CatalogListing) -> Iterator[_Row]:
    for entry in listing.views():
        fixed = {"check_option": "NONE", "is_updatable": "NO", "is_insertable_into": "NO"}
        yield _name_entry(entry) | fixed | {"view_definition": entry.view and entry.view.sql}


def _list_keys(listing: CatalogListing) -> Iterator[_Row]:
    for entry in listing.entries():
        if not entry.view:
            key_name = dict(zip(_KEY_NAME, (CATALOG, entry.schema, entry.key_name), strict=True))
            yield _name_entry(entry) | key_name


def _table_details(details: EntryDetails) -> Iterator[_Row]:
    yield {"table_comment": details.comment, "error": details.error}


def _column_details(details: EntryDetails) -> Iterator[_Row]:
    for position, column in enumerate(details.columns, 1):
        has_time = pa.types.is_timestamp(column.type) or pa.types.is_time(column.type)
        yield {
            "column_name": column.name,
            "ordinal_position": position,
            "column_default": column.attributes.default,
            "is_nullable": "NO" if column.attributes.not_null else "YES",
            "data_type": type_name(column.type),
            "numeric_precision": column.precision,
            "numeric_precision_radix": column.precision and 10,
            "numeric_scale": column.scale,
            "datetime_precision": _MICROSECOND_DIGITS if has_time else None,
            "column_comment": column.attributes.comment,
        }


def _constraint_details(details: EntryDetails) -> Iterator[_Row]:
    if details.primary_key:
        yield {"constraint_type": "PRIMARY KEY", "is_deferrable": "NO", "initially_deferred": "NO"}


def _key_column_details(details: EntryDetails) -> Iterator[_Row]:
    for position, column in enumerate(details.primary_key, 1):
        yield {"column_name": column, "ordinal_position": position}


def _texts(*names: str) -> dict[str, pa.DataType]:
    return dict.fromkeys(names, _TEXT)


def _numbers(*names: str) -> dict[str, pa.DataType]:
    return dict.fromkeys(names, _NUMBER)


_TABLES = {
    "schemata": InformationTable(
        _texts("catalog_name", "schema_name", "schema_owner"), _list_schemas, {}
    ),
    "tables": InformationTable(
        _TABLE_NAME | _texts("table_type"),
        _list_tables,
        _texts("table_comment", "error"),
        _table_details,
        has_row_for_each=True,
    ),
    "views": InformationTable(
        _TABLE_NAME
        | _texts("view_definition", "check_option", "is_updatable", "is_insertable_into"),
        _list_views,
        {},
    ),
    "columns": InformationTable(
        _TABLE_NAME,
        _list_tables,
        _texts("column_name")
        | _numbers("ordinal_position")
        | _texts("column_default", "is_nullable", "data_type")
        | _numbers("character_maximum_length", "character_octet_length", "numeric_precision")
        | _numbers("numeric_precision_radix", "numeric_scale", "datetime_precision")
        | _texts("column_comment"),
        _column_details,
    ),
    "table_constraints": InformationTable(
        _KEY_NAME | _TABLE_NAME,
        _list_keys,
        _texts("constraint_type", "is_deferrable", "initially_deferred"),
        _constraint_details,
    ),
    "key_column_usage": InformationTable(
        _KEY_NAME | _TABLE_NAME,
        _list_keys,
        _texts("column_name") | _numbers("ordinal_position", "position_in_unique_constraint"),
        _key_column_details,
    ),
    # For our JDBC driver, which cannot send Flight SQL's command for it through Arrow's.
    "type_info": InformationTable(
        {},
        lambda listing: list_type_info(None).to_pylist(),
        {field.name: field.type for field in TYPE_INFO_SCHEMA},
    ),
    # Hudi has no foreign keys, but tools ask for them.
    "referential_constraints": InformationTable(
        _KEY_NAME
        | _texts(*(f"unique_{name}" for name in _KEY_NAME))
        | _texts("match_option", "update_rule", "delete_rule"),
        lambda listing: (),
        {},
    ),
}
