"""The signs by which Hudi's writers know that a write is alive, and which files it made."""

from hudi_flight_engine.format.file_names import MARKER_FOLDER, BaseName, LogName
from hudi_flight_engine.storage.base import Storage, join_path

HEARTBEAT_FOLDER = ".hoodie/.heartbeat"
HEARTBEAT_SECONDS = 30
DEAD_AFTER_SECONDS = 120


def heartbeat_path(instant: str) -> str:
    return join_path(HEARTBEAT_FOLDER, instant)


def own_write_path(instant: str) -> str:
    """An empty file among a write's markers that shows the write to be this engine's.

    It is written only in a table that is not adopted, where no other writer's are rolled back.
    """
    return f"{MARKER_FOLDER}/{instant}/hudi-flight"


def marker_path(instant: str, partition: str, name: BaseName | LogName | str, version: int) -> str:
    """Spark's rollback deletes only the files that have one."""
    kind = "APPEND" if version == 6 and isinstance(name, LogName) else "CREATE"
    return f"{MARKER_FOLDER}/{instant}/{join_path(partition, str(name))}.marker.{kind}"


def marked_files(storage: Storage, instant: str) -> list[str]:
    """The paths that any writer's markers name."""
    root = join_path(MARKER_FOLDER, instant)
    markers, waiting = [], [""]
    while waiting:
        folder = waiting.pop()
        listing = storage.listing(join_path(root, folder).rstrip("/"))
        waiting += [join_path(folder, name) for name in listing.folders]
        for name in listing.files:
            if not folder and name.removeprefix("MARKERS").isdigit():  # Spark's, a line each
                markers += storage.read(join_path(root, name)).decode(errors="replace").splitlines()
            else:
                markers.append(join_path(folder, name))
    return [marker.rpartition(".marker.")[0] for marker in markers if ".marker." in marker]
