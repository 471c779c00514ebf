"""What a clean plans and records."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hudi_flight_engine.format import timeline_records
from hudi_flight_engine.format.timeline_records import Record
from hudi_flight_engine.storage.base import join_path

_VERSION = 2


@dataclass(frozen=True)
class CleanPlan:
    files: Mapping[str, Sequence[str]]
    """Names, by partition."""
    policy: str
    earliest_retained: str
    earliest_action: str
    last_commit: str

    @classmethod
    def from_record(cls, record: Record) -> "CleanPlan":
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
            "version": _VERSION,
            "filePathsToBeDeletedPerPartition": files,
            "partitionsToBeDeleted": [],
        }
        return timeline_records.encode_avro(timeline_records.CLEAN_PLAN, plan)

    def encode_result(self, time: str) -> bytes:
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
            "version": _VERSION,
        }
        return timeline_records.encode_avro(timeline_records.CLEAN, result)
