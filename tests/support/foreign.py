"""Tables that Spark wrote, with what Spark read back. See `tests/fixtures/recipes.py`."""

import struct
import zipfile
from base64 import b64decode
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

ARCHIVES = Path(__file__).parents[1] / "fixtures" / "tables"
NAMES = sorted(archive.stem for archive in ARCHIVES.glob("*.zip"))


@dataclass(frozen=True)
class ForeignTable:
    """The answers have the meta columns, and their rows are in no particular order."""

    path: Path
    snapshot: pa.Table
    as_of: dict[str, pa.Table]
    """The snapshot after each write, by requested time, oldest first; only some recipes ask."""
    changes: pa.Table | None
    """The whole CDC query, for a table with CDC."""


def unpack(name, folder):
    """Put a fresh copy of the table at `folder/name`."""
    path = Path(folder, name)
    answers = {}
    with zipfile.ZipFile(ARCHIVES / f"{name}.zip") as archive:
        for member in archive.infolist():
            section, _, inner = member.filename.partition("/")
            if section == "answers":
                data = pa.BufferReader(archive.read(member))
                answers[Path(inner).stem] = pq.ParquetFile(data).read()
            else:
                member.filename = inner
                archive.extract(member, path)
    snapshot, changes = answers.pop("snapshot"), answers.pop("changes", None)
    as_of = {question.removeprefix("as_of_"): answers[question] for question in sorted(answers)}
    return ForeignTable(path, snapshot, as_of, changes)


def kryo_blocks(release):
    """The contents of delete blocks, by the names that `fixtures/kryo/Deletes.java` gives them."""
    lines = (ARCHIVES.with_name("kryo") / f"{release}.txt").read_text().splitlines()
    bodies = {name: b64decode(text) for name, text in map(str.split, lines)}
    return {
        name: struct.pack(">ii", 1 if name == "keys" else 2, len(body)) + body
        for name, body in bodies.items()
    }
