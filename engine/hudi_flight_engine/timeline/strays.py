"""Telling the files of archived commits from those that a failed write made too late.

A writer that stalls may be rolled back, be passed by archival, and then go on writing. By their
names, its files look committed. Its markers, which come first, show that they are not.
"""

from collections.abc import Callable

from hudi_flight_engine.format.file_names import MARKER_FOLDER, parse_file_name
from hudi_flight_engine.storage.base import Storage
from hudi_flight_engine.timeline.files import Listed
from hudi_flight_engine.timeline.history import History
from hudi_flight_engine.timeline.properties import check_not_dropped


def without_strays(storage: Storage, history: History, list_files: Callable[[], Listed]) -> Listed:
    marked = set(storage.names(MARKER_FOLDER))  # also before, as the writer may tidy up meanwhile
    listed = list_files()
    marked.update(storage.names(MARKER_FOLDER))
    failed = {time for time in marked if time.isdigit() and has_failed(time, history)}
    check_not_dropped(storage)  # or the listing may lack what the drop has reached
    if not failed:
        return listed

    def is_stray(text: str) -> bool:
        name = parse_file_name(text)
        return name is not None and (name.instant in failed or name.written_at in failed)

    return {
        partition: {name: size for name, size in files.items() if not is_stray(name)}
        for partition, files in listed.items()
    }


def has_failed(time: str, history: History) -> bool:
    """For a time that archival has passed. Only an archive that reaches further back proves it."""
    if not history.timeline.is_archived(time) or history.archive.find(time):
        return False
    return any(instant.requested < time for instant in history.archive.newest_first())
