"""Servers that the engines have attached, and tables whose rows a model works out."""

import uuid
from contextlib import contextmanager
from dataclasses import dataclass

import pyarrow as pa
from fsspec.core import url_to_fs

from hudi_flight_server.server import Server
from tests.iceberg.engines import Engines
from tests.support.deferred import finish_deferred_work
from tests.support.model import Model
from tests.support.stores import BUCKET, KEY, SECRET, StoreLocation


def s3_access(port, bucket=None):
    """How the engines reach MinIO, or a proxy in front of it. A local catalog has no `bucket`."""
    endpoint = f"http://127.0.0.1:{port}"
    return {"endpoint": endpoint, "key": KEY, "secret": SECRET, "bucket": bucket}


def new_name(prefix):
    return f"{prefix}_{uuid.uuid4().hex[:12]}"


@contextmanager
def serving_catalog(warehouse, **settings):
    """Background services are off, so a test knows every commit."""
    settings = {"storage_options": warehouse.options, "maintenance": False} | settings
    with Server(warehouse.uri, http_port=0, **settings) as server:
        yield server


def attach(engines, server, warehouse, s3_port, token=None):
    name, uri = new_name("catalog"), f"{server.http_url}/iceberg"
    s3 = s3_access(s3_port, BUCKET if warehouse.options else None)
    engines.check(lambda engine, answer: answer, "attach", name, uri, token, s3)
    return Catalog(name, uri, server, warehouse, engines)


@dataclass(frozen=True)
class Catalog:
    name: str
    uri: str
    server: Server
    warehouse: StoreLocation
    engines: Engines

    def create(self, schema, **settings):
        return ModelledTable(self, schema, **settings)


class ModelledTable:
    """Each write goes to the model and to a `Table` that is not the server's.

    The key is `id` and the ordering column is `ts`, unless the settings say otherwise.
    """

    def __init__(self, catalog, schema, partition_by=(), name=None, **settings):
        self.name = name or new_name("t")
        self.source = catalog.name, self.name
        self.engines = catalog.engines
        self.location = catalog.warehouse / self.name
        self.schema = schema
        layout = {"key": ("id",), "ordering": ("ts",), "partition_by": tuple(partition_by)}
        layout |= {name: settings.pop(name) for name in ("key", "ordering") if name in settings}
        self.hudi = self.location.create(schema, **layout, **settings)
        self.model = Model(schema.names, **layout, global_keys=settings.get("global_keys", False))

    @property
    def expected(self):
        return pa.Table.from_pylist(self.model.rows(), self.schema)

    def write(self, operation, rows, **options):
        """`rows` are dicts, all with the same columns."""
        fields = [field for field in self.schema if field.name in rows[0]]
        getattr(self.hudi, operation)(pa.Table.from_pylist(rows, pa.schema(fields)), **options)
        if operation == "overwrite_table":
            self.model.overwrite(rows, whole_table=True)
        else:
            getattr(self.model, operation)(rows, **options)

    def alter(self, schema, convert, **changes):
        """`schema` is the one that must result, and `convert` gives a stored row its new form."""
        self.hudi.alter(**changes)
        self.schema = schema
        self.model.convert(schema.names, convert)

    def check_rows(self):
        self.engines.check_rows(self.source, self.expected)

    def check(self):
        """The rows, and the count, which an engine may take from the metadata alone."""
        self.check_rows()
        self.engines.check_count(self.source, self.expected)

    def check_filters(self, *filters):
        for where in filters:
            self.engines.check_rows(self.source, self.expected, where=where)

    def snapshots(self):
        """The time in milliseconds and the id of each, oldest first."""
        return self.engines["pyiceberg"].call("snapshots", self.source)


def list_files(location):
    """The paths of all the files under a location."""
    finish_deferred_work()
    options = location.options | {"use_listings_cache": False, "skip_instance_cache": True}
    filesystem, root = url_to_fs(location.uri, **options)
    return {path.removeprefix(f"{root}/") for path in filesystem.find(root)}
