"""Spark reads the overwrites that it cannot make itself: of part of a folder, and with no rows."""

import pyarrow as pa
import pytest

from hudi_flight_engine import Table
from hudi_flight_engine.write.overwrite import StaticOverwrite

SCHEMA = pa.schema({"id": pa.int64(), "city": pa.string()})


def rows(*pairs):
    return pa.table(list(zip(*pairs, strict=True)), schema=SCHEMA)


@pytest.mark.parametrize(("type", "version"), [("mor", 9), ("cow", 9), ("mor", 6)])
def test_spark_sees_only_the_named_rows_go(spark_for, tmp_path, type, version):
    path = tmp_path / "t"
    table = Table.create(
        path, SCHEMA, type=type, key="id", partition_by="city", table_version=version
    )
    table.append(rows((1, None), (2, ""), (3, "sf"), (4, "oslo")))
    table.upsert(rows((1, None), (5, "")))

    table.overwrite(rows((6, "")))
    emptying = StaticOverwrite(SCHEMA.empty_table(), pa.table({"city": ["sf"]}))
    with table.transaction() as transaction:
        transaction.add(emptying)
        transaction.commit()

    assert sorted(spark_for(version).read(path)["id"].to_pylist()) == [1, 4, 6]
