"""Changes to files, recorded in the lock file so that any server can carry them out.

A holder may stop at any point and go on much later, when another has long finished its work.
So a decision spells out every name and byte, and carrying it out again changes nothing.
"""

import base64
import json
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from io import BytesIO
from itertools import groupby
from typing import NamedTuple

from hudi_flight_engine.commit.lock_file import damaged_lock_file
from hudi_flight_engine.runtime.threads import concurrent_map
from hudi_flight_engine.storage.base import Storage
from hudi_flight_engine.timeline.active import Timeline
from hudi_flight_engine.timeline.instants import RESTORE, ROLLBACK, Instant, State


class Verb(StrEnum):
    CREATE = "create"
    REPLACE = "replace"
    SWAP = "swap"
    TOUCH = "touch"
    DELETE = "delete"
    DELETE_FOLDER = "delete_folder"


class Step(NamedTuple):
    verb: Verb
    path: str
    data: bytes = b""
    tag: str | None = None
    """For a swap: that of the file which it replaces."""


@dataclass(frozen=True)
class Decision:
    basis: Sequence[str]
    """What the timeline had when it was made."""
    steps: Sequence[Step]

    @classmethod
    def on(cls, timeline: Timeline, steps: Sequence[Step]) -> "Decision":
        return cls([instant.file_name for instant in _milestones(timeline)], steps)

    @classmethod
    def parse(cls, text: str) -> "Decision":
        try:
            content = BytesIO(zlib.decompress(base64.b64decode(text)))
            basis, heads = json.loads(content.readline())
            steps = [Step(Verb(verb), path, content.read(n), tag) for verb, path, n, tag in heads]
            return cls(list(map(str, basis)), steps)
        except (TypeError, ValueError, zlib.error) as error:
            raise damaged_lock_file() from error

    def encode(self) -> str:
        heads = [(step.verb, step.path, len(step.data), step.tag) for step in self.steps]
        first_line = json.dumps([self.basis, heads]).encode() + b"\n"
        content = b"".join([first_line, *(step.data for step in self.steps)])
        return base64.b64encode(zlib.compress(content, 1)).decode()

    def is_due(self, timeline: Timeline) -> bool:
        """Once the timeline has moved on, it is done or void.

        Archival is no move: a stalled server may remove an old instant, or put it back, any time.
        """
        active = (one for one in _milestones(timeline) if one.requested >= timeline.start)
        return {instant.file_name for instant in active} <= set(self.basis)

    def carry_out(self, storage: Storage, check_lease: Callable[[], None]) -> None:
        for verb, steps in groupby(self.steps, key=lambda step: step.verb):
            if verb is Verb.DELETE:
                check_lease()
                storage.delete([step.path for step in steps])
            elif verb is Verb.TOUCH:
                check_lease()
                concurrent_map(storage, storage.touch, [step.path for step in steps])
            else:
                for step in steps:
                    check_lease()
                    _take(step, storage)


def _milestones(timeline: Timeline) -> list[Instant]:
    """Any commit adds one, and so does Spark, which may not lock, when it undoes something."""
    return [
        instant
        for instant in timeline.instants
        if instant.state is State.COMPLETED or instant.action in (ROLLBACK, RESTORE)
    ]


def _take(step: Step, storage: Storage) -> None:
    if step.verb is Verb.CREATE:
        with suppress(FileExistsError):
            storage.create(step.path, step.data)
    elif step.verb is Verb.REPLACE:
        storage.replace(step.path, step.data)
    elif step.verb is Verb.SWAP:
        storage.swap(step.path, step.data, step.tag)
    else:
        storage.delete_folder(step.path)
