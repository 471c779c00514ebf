"""Spark reads and goes on writing the tables that a transaction has changed together."""

from tests.engine.transactions.warehouses import Warehouse
from tests.spark.sharing import NO_METADATA, Shared, trips


def test_spark_sees_a_transaction_only_once_it_has_committed(each_spark, tmp_path):
    merged = Shared(each_spark, tmp_path / "merged", NO_METADATA).create()
    replaced = Shared(each_spark, tmp_path / "replaced", NO_METADATA).create(type="cow")
    for shared in (merged, replaced):
        shared.ours.upsert(trips(range(4), 1))

    transaction = Warehouse(tmp_path).begin()
    transaction["merged"].upsert(trips([0, 4], 2))
    transaction["merged"].delete(trips([1], 2))
    transaction["replaced"].overwrite(trips([6], 2))
    merged.spark_write(trips([2], 3))
    merged.check(trips([0, 1, 3], 1), trips([2], 3))

    transaction.commit()
    merged.check(trips([0, 4], 2), trips([2], 3), trips([3], 1))
    replaced.check(trips([6], 2), trips([1, 3], 1))
