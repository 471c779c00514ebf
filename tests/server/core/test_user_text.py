"""What users write stays text: it never becomes a path or a property, nor brings one back."""

import shutil
from contextlib import suppress

import pyarrow as pa
import pytest

from tests.support.access import query
from tests.support.server import refused, serving, trips

ODD = ["../../x", "..", "/x", "a/b", "a\\b", "a\nhoodie.table.type=x", "a\r\\", " #=:%s{0}", "a\0"]


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    return tmp_path_factory.mktemp("outside") / "around" / "lake"


@pytest.fixture(scope="module")
def wire(lake):
    with serving(lake) as wire:
        yield wire


@pytest.mark.parametrize("text", ODD, ids=ascii)
def test_text_comes_back_as_it_was_and_stays_in_its_table(wire, lake, name, text):
    before = set(lake.iterdir())
    wire.create_trips(name, properties={f"hoodie.note.{text}": text})
    row = (1, text, 1, 1.0)
    ids = {"request_id": text, "writer_id": text, "sequence": 1, "message": text}
    wire.put(trips(row), table=name, operation="upsert", **ids)
    with refused("invalid_request"):
        wire.act("begin", table=name, transaction=text)
    with refused("invalid_request", "not a table name"):
        wire.create_trips(text)

    described = wire.act("describe", table=name)
    assert (described["type"], described["writers"]) == ("mor", {text: 1})
    assert described["properties"][f"hoodie.note.{text}"] == text
    assert wire.act("timeline", table=name)["instants"][-1]["message"] == text
    assert wire.rows(name) == [row]
    assert set(lake.iterdir()) - before == {lake / name}
    assert [*lake.parents[1].iterdir(), *lake.parent.iterdir()] == [lake.parent, lake]


@pytest.mark.parametrize("damaged", ["city=sf", ".hoodie/timeline", ".hoodie/.temp"])
def test_a_failure_of_storage_names_no_path_of_the_server(wire, lake, name, damaged):
    wire.create_trips(name, (1, "sf", 1, 1.0))
    with suppress(FileNotFoundError):
        shutil.rmtree(lake / name / damaged)
    (lake / name / damaged).write_text("a file where a folder should be")
    said = [str(wire.act("verify", table=name))] if damaged != ".hoodie/timeline" else []
    for call in (
        lambda: wire.get(table=name),
        lambda: query(wire, f"FROM {name}"),
        lambda: wire.put(trips((2, "sf", 1, 1.0)), table=name, operation="upsert"),
    ):
        try:
            call()
        except pa.ArrowException as error:
            said.append(str(error))
    assert any("[storage]" in text or "[corrupt]" in text for text in said)
    assert not [text for text in said if str(lake.parents[1]) in text or "Traceback" in text]
