"""Writes to tables whose payload class or properties ask for more than "the winner stays"."""

import pyarrow as pa
import pytest

from hudi_flight_engine.errors import InvalidRequestError, UnsupportedError
from tests.support.tables import SCHEMA, both_types, counts, create, marked, read, rows, stages

pytestmark = both_types

WIDE = SCHEMA.append(pa.field("w", pa.string()))
PAYLOAD = "hoodie.compaction.payload.class"
MERGE = "hoodie.record.merge.property."
FILL = "hoodie.table.partial.update.mode"
FILLS = {
    "defaults": (9, {FILL: "IGNORE_DEFAULTS"}, None),
    "unavailable": (
        9,
        {FILL: "FILL_UNAVAILABLE", MERGE + "hoodie.write.partial.update.unavailable.value": "?"},
        "?",
    ),
    "payload": (6, {PAYLOAD: "org.apache.hudi.common.model.PartialUpdateAvroPayload"}, None),
}


def wide(*tuples):
    return rows(*tuples, schema=WIDE)


@pytest.mark.parametrize(("version", "properties", "gap"), FILLS.values(), ids=FILLS)
class TestFillModes:
    @pytest.fixture
    def table(self, tmp_path, type, version, properties):
        return create(tmp_path, WIDE, type=type, table_version=version, properties=properties)

    def test_the_loser_fills_the_winners_gaps(self, tmp_path, table, gap):
        table.upsert(wide((1, 5, "v", "w"), (2, 5, gap, "w"), (3, 5, "v", "w")))
        newer, giving, useless = (1, 6, gap, "new"), (2, 4, "late", "late"), (3, 4, "late", gap)
        assert counts(table.upsert(wide(newer, giving, useless))) == (0, 2, 0)
        for stage in stages(table, tmp_path):
            assert read(stage) == [(1, 6, "v", "new"), (2, 5, "late", "w"), (3, 5, "v", "w")]

    def test_rows_of_one_call_fill_each_other(self, table, gap):
        table.upsert(wide((1, 2, gap, "w"), (1, 1, "v", "loses"), (1, 3, gap, gap)))
        assert read(table) == [(1, 3, "v", "w")]

    def test_a_deleted_row_fills_nothing(self, tmp_path, table, gap):
        table.upsert(wide((1, 1, "v", "w")))
        table.upsert(marked(wide((1, 2, gap, gap))))
        table.upsert(wide((1, 3, gap, "new")))
        for stage in stages(table, tmp_path):
            assert read(stage) == [(1, 3, gap, "new")]

    def test_an_update_can_make_a_gap(self, tmp_path, table, gap):
        table.upsert(wide((1, 1, "v", "w")))
        table.update({"v": f"'{gap}'" if gap else "NULL"})
        for stage in stages(table, tmp_path):
            assert read(stage) == [(1, 1, gap, "w")]


MARKERS = {
    "property": (
        9,
        {MERGE + "hoodie.payload.delete.field": "Op", MERGE + "hoodie.payload.delete.marker": "D"},
    ),
    "payload": (8, {PAYLOAD: "org.apache.hudi.common.model.AWSDmsAvroPayload"}),
}


@pytest.mark.parametrize(("version", "properties"), MARKERS.values(), ids=MARKERS)
def test_a_tables_own_delete_marker_deletes(tmp_path, type, version, properties):
    schema = SCHEMA.set(2, pa.field("Op", pa.string()))
    table = create(tmp_path, schema, type=type, table_version=version, properties=properties)
    table.upsert(rows((1, 1, "I"), (2, 1, "I"), (3, 1, "D"), schema=schema))
    assert counts(table.upsert(rows((1, 2, "D"), (2, 2, None), schema=schema))) == (0, 1, 1)
    with pytest.raises(InvalidRequestError, match="row 0 is a delete marker"):
        table.append(rows((4, 1, "D"), schema=schema))
    with pytest.raises(InvalidRequestError, match="marked as deleted"):
        table.update({"Op": "'D'"})
    for stage in stages(table, tmp_path):
        assert read(stage) == [(2, 2, None)]


def test_the_usual_marker_may_be_a_column_of_the_table(tmp_path, type):
    table = create(tmp_path, marked(rows()).schema, type=type)
    table.upsert(marked(rows((1, 1, "a"), (2, 1, "b")), False, None))
    table.upsert(marked(rows((1, 2, "a"))))
    for stage in stages(table, tmp_path):
        assert read(stage) == [(2, 1, "b", None)]


def test_a_payload_class_of_the_users_own_is_refused(tmp_path, type):
    with pytest.raises(UnsupportedError, match=r"com\.example\.Payload"):
        create(tmp_path, type=type, table_version=6, properties={PAYLOAD: "com.example.Payload"})
