"""The records in timeline files, and their Avro schemas.

A timeline file is an Avro container of one record or, for commits in version 6, JSON.
"""

import io
import json
from collections.abc import Mapping
from typing import Any

import fastavro
from fastavro.types import Schema

from hudi_flight_engine.errors import CorruptError, as_corrupt

Record = dict[str, Any]

_STRING = {"type": "string", "avro.java.string": "String"}
_ONE_RECORD = b"\x02"
_SYNC_BYTES = 16
"""The length of the marker that ends an Avro file's header, and each of its blocks."""


def decode_record(data: bytes, path: str) -> Record:
    """Decode a timeline file in either form. An empty file is an empty record."""
    if not data.strip():
        return {}
    # fastavro has no error type of its own for damage.
    with as_corrupt(f"{path} is damaged or cut short", Exception):
        is_avro = data.startswith(b"Obj\x01")
        record = next(fastavro.reader(io.BytesIO(data))) if is_avro else json.loads(data)
    if not isinstance(record, dict):
        raise CorruptError(f"{path} holds no record")
    return record


def encode_avro(schema: Schema, record: Mapping[str, Any]) -> bytes:
    output = io.BytesIO()
    fastavro.writer(output, schema, [record])
    return output.getvalue()


def encode_commit_avro(record: Record) -> bytes:
    """Encode a `COMMIT`, as `encode_avro` would, in under half the time.

    The file's header is made only once. And the statistics name their branch of the union, or
    fastavro would validate them all just to choose it.
    """
    body, output = io.BytesIO(), io.BytesIO()
    stats = {"partitionToWriteStats": ("map", record["partitionToWriteStats"])}
    fastavro.schemaless_writer(body, COMMIT, record | stats)
    fastavro.schemaless_writer(output, "bytes", body.getvalue())
    return b"".join([_COMMIT_HEADER, _ONE_RECORD, output.getvalue(), _COMMIT_HEADER[-_SYNC_BYTES:]])


def _encode_header(schema: Schema) -> bytes:
    output = io.BytesIO()
    fastavro.writer(output, schema, [])
    return output.getvalue()


def encode_json(record: Mapping[str, Any]) -> bytes:
    return json.dumps(record, indent=1).encode()


def _record(name: str, **fields: Any) -> Record:
    """Make the schema of a record whose fields may all be null.

    Hudi resolves fields by name and has defaults, so only those that we set are listed.
    """
    return {
        "type": "record",
        "name": name,
        "namespace": "org.apache.hudi.avro.model",
        "fields": [
            {"name": field, "type": ["null", kind], "default": None}
            for field, kind in fields.items()
        ],
    }


def _list(items: Any) -> Record:
    return {"type": "array", "items": items}


def _map(values: Any) -> Record:
    return {"type": "map", "values": values, "avro.java.string": "String"}


_WRITE_STAT = _record(
    "HoodieWriteStat",
    fileId=_STRING,
    path=_STRING,
    prevCommit=_STRING,
    numWrites="long",
    numDeletes="long",
    numUpdateWrites="long",
    totalWriteBytes="long",
    totalWriteErrors="long",
    partitionPath=_STRING,
    numInserts="long",
    fileSizeInBytes="long",
    logVersion="int",
    logOffset="long",
    baseFile=_STRING,
    logFiles=_list(_STRING),
    cdcStats=_map("long"),
    prevBaseFile=_STRING,
)
_COMMIT_FIELDS = {
    "partitionToWriteStats": _map(_list(_WRITE_STAT)),
    "compacted": "boolean",
    "extraMetadata": _map(_STRING),
    "version": "int",
    "operationType": _STRING,
}
_COMPACTION_OPERATION = _record(
    "HoodieCompactionOperation",
    baseInstantTime=_STRING,
    deltaFilePaths=_list(_STRING),
    dataFilePath=_STRING,
    fileId=_STRING,
    partitionPath=_STRING,
    metrics=_map("double"),
)
_SLICE_INFO = _record(
    "HoodieSliceInfo",
    dataFilePath=_STRING,
    deltaFilePaths=_list(_STRING),
    fileId=_STRING,
    partitionPath=_STRING,
    bootstrapFilePath=_STRING,
)
_CLUSTERING_GROUP = _record(
    "HoodieClusteringGroup",
    slices=_list(_SLICE_INFO),
    metrics=_map("double"),
    numOutputFileGroups="int",
)
_CLUSTERING_PLAN = _record(
    "HoodieClusteringPlan",
    inputGroups=_list(_CLUSTERING_GROUP),
    strategy=_record(
        "HoodieClusteringStrategy", strategyClassName=_STRING, strategyParams=_map(_STRING)
    ),
    extraMetadata=_map(_STRING),
    version="int",
    preserveHoodieMetadata="boolean",
)

COMMIT = fastavro.parse_schema(_record("HoodieCommitMetadata", **_COMMIT_FIELDS))
_COMMIT_HEADER = _encode_header(COMMIT)
REPLACE_COMMIT = fastavro.parse_schema(
    _record(
        "HoodieReplaceCommitMetadata",
        **_COMMIT_FIELDS,
        partitionToReplaceFileIds=_map(_list(_STRING)),
    )
)
REPLACE_REQUEST = fastavro.parse_schema(
    _record(
        "HoodieRequestedReplaceMetadata",
        operationType=_STRING,
        clusteringPlan=_CLUSTERING_PLAN,
        extraMetadata=_map(_STRING),
        version="int",
    )
)
COMPACTION_PLAN = fastavro.parse_schema(
    _record(
        "HoodieCompactionPlan",
        operations=_list(_COMPACTION_OPERATION),
        extraMetadata=_map(_STRING),
        version="int",
    )
)

_CLEAN = _record(
    "HoodieCleanMetadata",
    startCleanTime=_STRING,
    timeTakenInMillis="long",
    totalFilesDeleted="int",
    earliestCommitToRetain=_STRING,
    lastCompletedCommitTimestamp=_STRING,
    partitionMetadata=_map(
        _record(
            "HoodieCleanPartitionMetadata",
            partitionPath=_STRING,
            policy=_STRING,
            deletePathPatterns=_list(_STRING),
            successDeleteFiles=_list(_STRING),
            failedDeleteFiles=_list(_STRING),
            isPartitionDeleted="boolean",
        )
    ),
    version="int",
)
CLEAN = fastavro.parse_schema(_CLEAN)
CLEAN_PLAN = fastavro.parse_schema(
    _record(
        "HoodieCleanerPlan",
        earliestInstantToRetain=_record(
            "HoodieActionInstant", timestamp=_STRING, action=_STRING, state=_STRING
        ),
        lastCompletedCommitTimestamp=_STRING,
        policy=_STRING,
        version="int",
        filePathsToBeDeletedPerPartition=_map(
            _list(_record("HoodieCleanFileInfo", filePath=_STRING, isBootstrapBaseFile="boolean"))
        ),
        partitionsToBeDeleted=_list(_STRING),
    )
)
SAVEPOINT = fastavro.parse_schema(
    _record(
        "HoodieSavepointMetadata",
        savepointedBy=_STRING,
        savepointedAt="long",
        comments=_STRING,
        partitionMetadata=_map(
            _record(
                "HoodieSavepointPartitionMetadata",
                partitionPath=_STRING,
                savepointDataFile=_list(_STRING),
            )
        ),
        version="int",
    )
)
ARCHIVED_ENTRY = _record(
    "HoodieArchivedMetaEntry",
    hoodieCommitMetadata=_record("HoodieCommitMetadata", **_COMMIT_FIELDS),
    hoodieCleanMetadata=_CLEAN,
    commitTime=_STRING,
    actionType=_STRING,
    version="int",
    actionState=_STRING,
    hoodieReplaceCommitMetadata=_record(
        "HoodieReplaceCommitMetadata",
        **_COMMIT_FIELDS | {"partitionToWriteStats": _map(_list(_WRITE_STAT["name"]))},
        partitionToReplaceFileIds=_map(_list(_STRING)),
    ),
    stateTransitionTime=_STRING,
)
"""An instant in a version 6 archive. It is not parsed, since a log block has its schema as text."""
