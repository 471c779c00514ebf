"""A small Iceberg reader, written from the specification, which also checks what manifests claim.

`make test-iceberg` has the real readers.
"""

import json
from decimal import Decimal
from pathlib import Path

import fastavro
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tests.support.tables import records


def local(uri):
    assert uri.startswith("file:///")
    return Path(uri.removeprefix("file://"))


class IcebergTable:
    def __init__(self, exported):
        self.metadata = json.loads(local(exported.location).read_text())
        assert self.metadata == json.loads(exported.text)
        self.snapshots = self.metadata["snapshots"]
        """Oldest first."""
        times = [one["timestamp-ms"] for one in self.snapshots]
        assert times == sorted(set(times))
        if self.snapshots:
            assert self.metadata["current-snapshot-id"] == self.snapshots[-1]["snapshot-id"]

    def fields(self, at=-1):
        schemas = {schema["schema-id"]: schema for schema in self.metadata["schemas"]}
        return schemas[self.snapshots[at]["schema-id"]]["fields"]

    def files(self, at=-1, content=0):
        """The manifest entries of a snapshot's data files, or with `content=1` of its deletes."""
        found = []
        for manifest in _read_avro(self.snapshots[at]["manifest-list"]):
            assert local(manifest["manifest_path"]).stat().st_size == manifest["manifest_length"]
            if manifest["content"] == content:
                found += [entry["data_file"] for entry in _read_avro(manifest["manifest_path"])]
        return found

    def copies(self):
        """The data files that are not Hudi's own."""
        return [file for file in self.files() if "/.hoodie/" in file["file_path"]]

    def rows(self, at=-1, meta_fields=False):
        fields = [f for f in self.fields(at) if meta_fields or not f["name"].startswith("_hoodie")]
        mapping = json.loads(self.metadata["properties"]["schema.name-mapping.default"])
        deletes = {file["referenced_data_file"]: file for file in self.files(at, content=1)}
        found = []
        for file in self.files(at):
            stored = _read_parquet(file)
            _check_claims(file, stored, self.fields(at), mapping)
            live = np.ones(len(stored), bool)
            if deleted := deletes.pop(file["file_path"], None):
                positions = _read_parquet(deleted)
                assert deleted["partition"] == file["partition"]
                assert set(positions["file_path"].to_pylist()) == {file["file_path"]}
                live[np.asarray(positions["pos"])] = False
            kind, struct = pa.struct(list(stored.schema)), {"type": "struct", "fields": fields}
            found += [
                _project(row, kind, struct, mapping) for row in stored.filter(live).to_pylist()
            ]
        summary = self.snapshots[at]["summary"]
        assert not deletes
        assert len(found) == int(summary["total-records"]) - int(summary["total-position-deletes"])
        return records(found)


def _read_avro(uri):
    with local(uri).open("rb") as file:
        return list(fastavro.reader(file))


def _read_parquet(file):
    path = local(file["file_path"])
    rows = pq.ParquetFile(path).read()
    assert (path.stat().st_size, len(rows)) == (file["file_size_in_bytes"], file["record_count"])
    return rows


def _by_id(fields, mapping):
    """A file's fields by their ids, each with the name mapping for its children."""
    by_name = {name: entry for entry in mapping for name in entry["names"]}
    found = {}
    for field in fields:
        entry, own = by_name.get(field.name, {}), (field.metadata or {}).get(b"PARQUET:field_id")
        found[int(own) if own else entry["field-id"]] = field, entry.get("fields", [])
    return found


def _project(value, stored, wanted, mapping):
    if value is None or isinstance(wanted, str):
        return value
    if wanted["type"] == "struct":
        by_id, row = _by_id(stored, mapping), {}
        for one in wanted["fields"]:
            field, inner = by_id.get(one["id"], (None, None))
            row[one["name"]] = field and _project(value[field.name], field.type, one["type"], inner)
        return row
    if wanted["type"] == "list":
        field, inner = _by_id([stored.value_field], mapping)[wanted["element-id"]]
        return [_project(item, field.type, wanted["element"], inner) for item in value]
    field, inner = _by_id([stored.key_field, stored.item_field], mapping)[wanted["value-id"]]
    return [(key, _project(item, field.type, wanted["value"], inner)) for key, item in value]


def _check_claims(file, stored, fields, mapping):
    columns = {id: stored[field.name] for id, (field, _) in _by_id(stored.schema, mapping).items()}
    for field in fields:
        if field["name"] in file["partition"]:
            assert set(columns[field["id"]].to_pylist()) == {file["partition"][field["name"]]}
    for count in file["null_value_counts"]:
        if count["key"] in columns:
            assert columns[count["key"]].null_count == count["value"]
    for end, bounds in (("min", file["lower_bounds"]), ("max", file["upper_bounds"])):
        for bound in (one for one in bounds if one["key"] in columns):
            values = columns[bound["key"]]
            assert _decode_bound(bound["value"], values.type) == pc.min_max(values)[end].as_py()


def _decode_bound(data, kind):
    if kind in (pa.string(), pa.binary()):
        return data.decode() if kind == pa.string() else data
    if pa.types.is_decimal(kind):
        return Decimal(f"{int.from_bytes(data, signed=True)}E-{kind.scale}")
    number = int.from_bytes(data, "little", signed=True)
    return bool(number) if kind == pa.bool_() else pa.scalar(number, kind).as_py()
