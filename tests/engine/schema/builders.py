"""Short ways to say a schema, a change and a read."""

import json

import pyarrow as pa

from hudi_flight_engine.schema.column_types import parse_type, type_name
from hudi_flight_engine.schema.evolution import alter_schema
from hudi_flight_engine.schema.projection import plan_projection
from hudi_flight_engine.schema.table_schema import TableSchema


def arrow(columns):
    return pa.schema(list(parse_type(f"struct<{columns}>")))


def table_schema(columns):
    return TableSchema.from_arrow(arrow(columns), "trips")


def foreign(*fields):
    return TableSchema.from_avro(json.dumps({"type": "record", "name": "r", "fields": fields}))


def column_list(schema):
    return type_name(pa.struct(list(schema.arrow))).removeprefix("struct<").removesuffix(">")


def committed(schema, instant):
    """The schema as the next reader of the timeline finds it."""
    stamped = schema.stamped(instant)
    metadata = stamped.commit_metadata()
    return TableSchema.from_avro(
        metadata["schema"],
        latest_schema=metadata.get("latest_schema"),
        history=stamped.history_json,
    )


def altered(schema, instant="100", **changes):
    for kind in changes.keys() & {"add", "retype"}:
        changes[kind] = {name: parse_type(text) for name, text in changes[kind].items()}
    settings = {"protected": (), "allow_on_read": True} | changes
    return committed(alter_schema(schema, **settings), instant)


def read(schema, file, written_at="1", columns=None):
    projection = plan_projection(schema, file.schema, written_at, columns or schema.arrow.names)
    rows = projection.apply(file.select(projection.file_columns))
    rows.validate(full=True)
    return rows
