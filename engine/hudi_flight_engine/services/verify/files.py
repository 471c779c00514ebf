"""The timeline against the files, and the metadata table against both."""

from collections.abc import Iterator

from hudi_flight_engine.format.file_names import (
    PARTITION_MARKER,
    BaseName,
    LogName,
    looks_like_data,
    parse_file_name,
)
from hudi_flight_engine.format.log_blocks import BlockType, scan_blocks
from hudi_flight_engine.services.verify.findings import Finding
from hudi_flight_engine.services.verify.survey import Survey, sizes_by_path
from hudi_flight_engine.storage.base import join_path
from hudi_flight_engine.timeline.files import AnyFile, Listed

_BASE_EXTENSIONS = (".parquet", ".orc")


def lost_files(survey: Survey) -> Iterator[Finding]:
    for path, file in survey.committed.items():
        size = survey.sizes.get(path)
        if size is None and _is_needed(survey, file):
            message = f"{path} is missing, though a completed commit wrote it"
            yield Finding("missing_file", message, path)
        elif size is not None and not _is_right_size(survey, file, size):
            message = f"{path} has {size} bytes, but its commit wrote {file.size}"
            yield Finding("wrong_size", message, path)


def stray_files(survey: Survey) -> Iterator[Finding]:
    for path in survey.sizes:
        # A write that failed meanwhile took its files away before its instant.
        if _is_stray(survey, path) and survey.storage.modified(path):
            message = f"no commit wrote {path}, but Spark could take it for data"
            yield Finding("stray_file", message, path)


def missing_markers(survey: Survey) -> Iterator[Finding]:
    for partition in sorted({file.partition for file in survey.in_use.values()}):
        names = survey.folders.get(partition)
        if names and not any(name.startswith(PARTITION_MARKER) for name in names):
            path = join_path(partition, PARTITION_MARKER)
            message = f"{path} is missing, so Spark may pass over the partition"
            yield Finding("missing_partition_marker", message, path)


def metadata_differences(survey: Survey, listed: Listed) -> Iterator[Finding]:
    indexed = sizes_by_path(listed)
    for path, file in survey.in_use.items():
        if path not in indexed and file.size:
            yield Finding("metadata_table", f"the metadata table does not list {path}", path)
        elif path in indexed and not _is_right_size(survey, file, indexed[path]):
            message = f"the metadata table gives {path} {indexed[path]} bytes, not {file.size}"
            yield Finding("metadata_table", message, path)
    if survey.is_being_cleaned:
        return  # files go before the metadata table hears of it
    for path in sorted(indexed.keys() - survey.sizes.keys() - survey.in_use.keys()):
        name = _name(path)
        if name and survey.before.timeline.is_committed(name.instant):
            yield Finding("metadata_table", f"the metadata table lists {path}, which is gone", path)


def _is_needed(survey: Survey, file: AnyFile) -> bool:
    """Until a cleaner has run, time travel needs the files of every active commit."""
    is_active = any(time in survey.after.timeline.commits for time in file.writers)
    return file.path in survey.in_use or (is_active and not survey.was_cleaned)


def _is_right_size(survey: Survey, file: AnyFile, size: int) -> bool:
    may_grow = isinstance(file.name, LogName) and survey.before.config.version == 6
    return not file.size or size == file.size or (may_grow and size > file.size)


def _is_stray(survey: Survey, path: str) -> bool:
    known, name = survey.known.get(path), _name(path)
    if known and known.writers:
        return False
    if isinstance(name, LogName):
        return _holds_committed_rows(survey, path)
    if name is None:
        text = path.rpartition("/")[2]
        is_base_file = text.endswith(_BASE_EXTENSIONS) and not text.startswith(".")
        return is_base_file or looks_like_data(text)
    # Even with an instant that never completed, it will pass for committed after archival.
    return not survey.was_pending(name.instant) and not _is_forgotten(survey, name.instant)


def _holds_committed_rows(survey: Survey, path: str) -> bool:
    """Readers go by the times in a log's blocks, and rollbacks leave logs that no commit names."""
    try:
        blocks = scan_blocks(survey.storage.read(path))
    except FileNotFoundError:
        return False
    history = survey.before.history
    return any(
        block.type != BlockType.COMMAND and history.find_commit(block.instant) for block in blocks
    )


def _is_forgotten(survey: Survey, time: str) -> bool:
    """Whether the time is before all that the archive still tells."""
    history = survey.after.history
    archived = (commit.requested for commit in history.archived_commits())
    first = history.find_commit(min(archived, default=history.timeline.start))
    return first is not None and time < first.requested and not history.commit(first).is_first


def _name(path: str) -> BaseName | LogName | None:
    return parse_file_name(path.rpartition("/")[2])
