"""Recognising a bucketed table. Hudi records neither that it is one, nor its bucket count."""

from hudi_flight_engine.config.table import TableConfig
from hudi_flight_engine.errors import InvalidRequestError, UnsupportedError
from hudi_flight_engine.keygen import Buckets, bucket_of_file
from hudi_flight_engine.schema.meta import FILE_NAME, RECORD_KEY
from hudi_flight_engine.timeline.state import TableState
from hudi_flight_engine.write.target import Target

_SETTINGS = "hoodie.bucket.index.num.buckets and hoodie.bucket.index.hash.field"
_INDEX_FOLDER = ".hoodie/.bucket_index"
_NON_BLOCKING_FILE_ID = "-0000-0000-0000-000000000000-0"


def buckets_of(target: Target) -> Buckets | None:
    """How new keys must be spread, if the table prescribes that."""
    state = target.snapshot.state
    if state.storage.names(_INDEX_FOLDER):
        raise UnsupportedError("new keys with consistent hashing or per-partition bucket counts")
    buckets = Buckets.for_table(target.config)
    numbers = {bucket_of_file(file_id) for file_id in _file_ids(state)}
    if buckets is None:
        if _looks_bucketed(target.config, numbers):
            raise UnsupportedError(f"new keys in a bucketed table, until it is given {_SETTINGS}")
        return None

    fits = all(number is not None and number < buckets.count for number in numbers)
    if sample := target.sample():
        stored_in = bucket_of_file(sample[FILE_NAME][0].as_py())
        fits &= bool((buckets.of(sample[RECORD_KEY]) == stored_in).all())
    if not fits:
        raise InvalidRequestError(f"{_SETTINGS} do not match the table's files")
    return buckets


def is_bucketed(state: TableState) -> bool:
    numbers = {bucket_of_file(file_id) for file_id in _file_ids(state)}
    return (
        Buckets.for_table(state.config) is not None
        or _looks_bucketed(state.config, numbers)
        or bool(state.storage.names(_INDEX_FOLDER))
    )


def check_not_non_blocking(state: TableState) -> None:
    """Such writers check no conflicts, so what we decide from the stored rows might not hold."""
    if any(file_id.endswith(_NON_BLOCKING_FILE_ID) for file_id in _file_ids(state)):
        raise UnsupportedError("writing to a table that uses non-blocking concurrency control")


def _looks_bucketed(config: TableConfig, numbers: set[int | None]) -> bool:
    declared = config.text("hoodie.index.type").upper() == "BUCKET"
    return declared or bool(numbers and None not in numbers)


def _file_ids(state: TableState) -> list[str]:
    return [
        file_id
        for groups in state.files.partitions.values()
        for file_id, group in groups.items()
        if not group.replaced_by
    ]
