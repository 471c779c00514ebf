"""The plans of compactions, clusterings and cleans, as their requested files hold them.

They are in Hudi's own format, so that we and Spark can honour or finish each other's plans.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from hudi_flight_engine.config.table_config import MIB
from hudi_flight_engine.format import timeline_records
from hudi_flight_engine.format.timeline_records import Record
from hudi_flight_engine.storage.base import join_path
from hudi_flight_engine.timeline.file_system_view import FileSlice

SORT_COLUMNS = "hoodie.clustering.plan.strategy.sort.columns"

_PLANNED_HERE = "hudi.flight.planned"
_CLUSTERING_STRATEGY = (
    "org.apache.hudi.client.clustering.run.strategy.SparkSortAndSizeExecutionStrategy"
)

_CLEAN_VERSION = 2


def is_our_plan(plan: Record) -> bool:
    """Whether this engine made a compaction's or a clustering's plan."""
    return _PLANNED_HERE in (plan.get("extraMetadata") or {})


@dataclass(frozen=True)
class CompactionOperation:
    """One file slice to be merged into a new base file."""

    partition: str
    file_id: str
    base_instant: str
    base_file: str | None
    log_files: tuple[str, ...]
    log_bytes: int = 0


def encode_compaction_plan(operations: Iterable[CompactionOperation]) -> bytes:
    records = [
        {
            "partitionPath": operation.partition,
            "fileId": operation.file_id,
            "baseInstantTime": operation.base_instant,
            "dataFilePath": operation.base_file,
            "deltaFilePaths": list(operation.log_files),
            # Spark cannot run a plan without the size of the logs.
            "metrics": {
                "TOTAL_LOG_FILES": float(len(operation.log_files)),
                "TOTAL_LOG_FILES_SIZE": float(operation.log_bytes),
                "TOTAL_IO_READ_MB": operation.log_bytes / MIB,
            },
        }
        for operation in operations
    ]
    plan = {"operations": records, "extraMetadata": {_PLANNED_HERE: "true"}, "version": 2}
    return timeline_records.encode_avro(timeline_records.COMPACTION_PLAN, plan)


def compaction_operations(plan: Record) -> list[CompactionOperation]:
    """List the file slices that a compaction plan merges."""
    return [
        CompactionOperation(
            operation["partitionPath"],
            operation["fileId"],
            operation["baseInstantTime"],
            _file_name(operation["dataFilePath"]) if operation.get("dataFilePath") else None,
            tuple(map(_file_name, operation.get("deltaFilePaths") or ())),
        )
        for operation in plan.get("operations") or ()
    ]


def encode_clustering_plan(bins: Iterable[Sequence[FileSlice]], sort_by: Sequence[str]) -> bytes:
    """Encode the request of a clustering that makes one file group of each bin of file slices."""
    groups = [
        {
            "slices": [_slice_record(one) for one in slices],
            "metrics": {"TOTAL_IO_READ_MB": sum(one.size for one in slices) / MIB},
            "numOutputFileGroups": 1,
        }
        for slices in bins
    ]
    parameters = {SORT_COLUMNS: ",".join(sort_by)} if sort_by else {}
    plan = {
        "inputGroups": groups,
        "strategy": {"strategyClassName": _CLUSTERING_STRATEGY, "strategyParams": parameters},
        "extraMetadata": {},
        "version": 1,
        "preserveHoodieMetadata": True,
    }
    request = {
        "operationType": "CLUSTER",
        "clusteringPlan": plan,
        "extraMetadata": {_PLANNED_HERE: "true"},
        "version": 1,
    }
    return timeline_records.encode_avro(timeline_records.REPLACE_REQUEST, request)


def clustered_groups(request: Record) -> set[tuple[str, str]]:
    """The file groups that a replace request will cluster; none if it is an overwrite's."""
    groups = (request.get("clusteringPlan") or {}).get("inputGroups") or ()
    return {(one["partitionPath"], one["fileId"]) for group in groups for one in group["slices"]}


@dataclass(frozen=True)
class CleanPlan:
    """The files that a clean deletes, and the oldest commit that stays readable."""

    files: Mapping[str, Sequence[str]]
    """The names of the files to delete, by partition."""
    policy: str
    earliest_retained: str
    earliest_action: str
    last_commit: str

    @classmethod
    def from_record(cls, record: Record) -> CleanPlan:
        paths = dict(record.get("filesToBeDeletedPerPartition") or {})
        for partition, files in (record.get("filePathsToBeDeletedPerPartition") or {}).items():
            paths[partition] = [file["filePath"] for file in files]
        earliest = record.get("earliestInstantToRetain") or {}
        return cls(
            {folder: [path.rpartition("/")[2] for path in own] for folder, own in paths.items()},
            record.get("policy") or "KEEP_LATEST_COMMITS",
            earliest.get("timestamp") or "",
            earliest.get("action") or "",
            record.get("lastCompletedCommitTimestamp") or "",
        )

    @property
    def paths(self) -> list[str]:
        return [
            join_path(partition, name) for partition, names in self.files.items() for name in names
        ]

    def encode_request(self, table_uri: str) -> bytes:
        """Encode the contents of the clean's requested and inflight files."""
        files = {
            partition: [
                {
                    "filePath": join_path(table_uri, join_path(partition, name)),
                    "isBootstrapBaseFile": False,
                }
                for name in names
            ]
            for partition, names in self.files.items()
        }
        plan = {
            "earliestInstantToRetain": {
                "timestamp": self.earliest_retained,
                "action": self.earliest_action,
                "state": "COMPLETED",
            },
            "lastCompletedCommitTimestamp": self.last_commit,
            "policy": self.policy,
            "version": _CLEAN_VERSION,
            "filePathsToBeDeletedPerPartition": files,
            "partitionsToBeDeleted": [],
        }
        return timeline_records.encode_avro(timeline_records.CLEAN_PLAN, plan)

    def encode_result(self, time: str) -> bytes:
        """Encode the contents of the clean's completed file."""
        partitions = {
            partition: {
                "partitionPath": partition,
                "policy": self.policy,
                "deletePathPatterns": names,
                "successDeleteFiles": names,
                "failedDeleteFiles": [],
                "isPartitionDeleted": False,
            }
            for partition, names in self.files.items()
        }
        result = {
            "startCleanTime": time,
            "timeTakenInMillis": 0,
            "totalFilesDeleted": len(self.paths),
            "earliestCommitToRetain": self.earliest_retained,
            "lastCompletedCommitTimestamp": self.last_commit,
            "partitionMetadata": partitions,
            "version": _CLEAN_VERSION,
        }
        return timeline_records.encode_avro(timeline_records.CLEAN, result)


def _slice_record(one: FileSlice) -> Record:
    return {
        "partitionPath": one.partition,
        "fileId": one.file_id,
        "dataFilePath": one.base.path if one.base else "",
        "deltaFilePaths": [log.path for log in one.logs],
        "bootstrapFilePath": "",
    }


def _file_name(path: str) -> str:
    """Strip the folders from a path. Plans of Hudi's first format hold whole paths."""
    return path.rpartition("/")[2]
