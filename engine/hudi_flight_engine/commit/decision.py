"""Changes to files, recorded in the lock file so that any server can carry them out.

A holder may stop at any point and go on much later, when another has long finished its work.
So a decision spells out every name and byte, and carrying it out again changes nothing.
"""

import base64
import hashlib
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
from hudi_flight_engine.storage.base import Storage
from hudi_flight_engine.storage.overlap import at_once
from hudi_flight_engine.timeline.active import Timeline
from hudi_flight_engine.timeline.instants import RESTORE, ROLLBACK, State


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
    basis: str
    """The timeline that it was made on. Once that has moved on, it is done or void."""
    steps: Sequence[Step]

    @classmethod
    def parse(cls, text: str) -> "Decision":
        try:
            content = BytesIO(zlib.decompress(base64.b64decode(text)))
            basis, heads = json.loads(content.readline())
            steps = [Step(Verb(verb), path, content.read(n), tag) for verb, path, n, tag in heads]
            return cls(basis, steps)
        except (TypeError, ValueError, zlib.error) as error:
            raise damaged_lock_file() from error

    def encode(self) -> str:
        heads = [(step.verb, step.path, len(step.data), step.tag) for step in self.steps]
        first_line = json.dumps([self.basis, heads]).encode() + b"\n"
        content = b"".join([first_line, *(step.data for step in self.steps)])
        return base64.b64encode(zlib.compress(content, 1)).decode()

    def carry_out(self, storage: Storage, check_lease: Callable[[], None]) -> None:
        for verb, steps in groupby(self.steps, key=lambda step: step.verb):
            if verb is Verb.DELETE:
                check_lease()
                storage.delete([step.path for step in steps])
            elif verb is Verb.TOUCH:
                check_lease()
                at_once(storage, storage.touch, [step.path for step in steps])
            else:
                for step in steps:
                    check_lease()
                    _take(step, storage)


def basis_of(timeline: Timeline) -> str:
    """It changes with any commit, and when Spark, which may not lock, undoes something."""
    names = [
        instant.file_name
        for instant in timeline.instants
        if instant.state is State.COMPLETED or instant.action in (ROLLBACK, RESTORE)
    ]
    return hashlib.sha256(" ".join(names).encode()).hexdigest()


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
