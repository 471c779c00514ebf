"""Small tables with every index, and a file for each commit and partition."""

from hudi_flight_engine import Table
from tests.support import tables
from tests.support.indexes import ALL_INDEXES
from tests.support.tables import PARTITIONED, rows

MANY_FILES = {"hoodie.parquet.small.file.limit": "0"}


def create(path, schema, properties=None, **settings):
    settings = {"key": "id", "ordering": "ts", "partition_by": "p", "global_keys": True} | settings
    properties = MANY_FILES | (ALL_INDEXES if properties is None else properties)
    return Table.create(path, schema, properties=properties, **settings)


def placed(*tuples):
    return rows(*tuples, schema=PARTITIONED)


def indexed(folder, properties=ALL_INDEXES, **settings):
    settings = {"partition_by": "p", "global_keys": True} | settings
    return tables.create(folder, PARTITIONED, properties=properties, **settings)
