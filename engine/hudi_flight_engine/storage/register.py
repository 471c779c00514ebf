"""Compare-and-swap on a local disk, with no lock that a stopped process could keep.

A folder holds each content as `TAG`, and one empty file `current-TAG`. Renaming that file is
the swap: of all who know its name, exactly one succeeds.
"""

import errno
import os
import shutil
import uuid
from contextlib import suppress
from pathlib import Path

from hudi_flight_engine.storage.base import Tagged

_CURRENT = "current-"
_LOOKS = 1000


def register_folder(path: str) -> str:
    return f"{path}.d"


class Register:
    def __init__(self, path: str) -> None:
        self._folder = Path(register_folder(path))

    def load(self) -> Tagged | None:
        for _ in range(_LOOKS):  # a listing may miss a file that is being renamed
            try:
                names = os.listdir(self._folder)
            except FileNotFoundError:
                return None
            for tag in (name.removeprefix(_CURRENT) for name in names if name.startswith(_CURRENT)):
                with suppress(FileNotFoundError):
                    return Tagged((self._folder / tag).read_bytes(), tag)
                if (self._folder / f"{_CURRENT}{tag}").exists():
                    return Tagged(b"", tag)  # lost in a power cut
        # A copy of the table dropped the empty file.
        shutil.rmtree(self._folder, ignore_errors=True)
        return None

    def swap(self, data: bytes, tag: str | None) -> str | None:
        new = uuid.uuid4().hex
        swapped = self._start(data, new) if tag is None else self._advance(data, tag, new)
        return new if swapped else None

    def _start(self, data: bytes, new: str) -> bool:
        self._folder.parent.mkdir(exist_ok=True)
        staged = self._folder.with_name(f".{new}.tmp")
        staged.mkdir()
        try:
            (staged / new).write_bytes(data)
            (staged / f"{_CURRENT}{new}").touch()
            staged.rename(self._folder)
        except OSError as error:
            shutil.rmtree(staged)
            if error.errno in (errno.EEXIST, errno.ENOTEMPTY):
                return False
            raise
        return True

    def _advance(self, data: bytes, old: str, new: str) -> bool:
        folder, unused = str(self._folder), new
        try:
            with open(f"{folder}/{new}", "wb") as file:
                file.write(data)
            os.rename(f"{folder}/{_CURRENT}{old}", f"{folder}/{_CURRENT}{new}")
            unused = old
        except FileNotFoundError:
            return False
        finally:
            with suppress(FileNotFoundError):
                os.unlink(f"{folder}/{unused}")
        return True
