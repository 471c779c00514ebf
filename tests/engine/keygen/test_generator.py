"""Which key and partition columns a new table may have."""

import pyarrow as pa
import pytest

from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_engine.keygen.generator import check_key_columns
from hudi_flight_engine.keygen.generator_types import generator_properties
from tests.engine.keygen.tables import config

SCHEMA = pa.schema(
    {
        "id": pa.int64(),
        "city": pa.string(),
        "at": pa.timestamp("us", "UTC"),
        "fare": pa.float64(),
        "blob": pa.binary(),
        "tags": pa.list_(pa.string()),
        "car": pa.struct({"make": pa.string()}),
    }
)
DAYS = {"hoodie.keygen.timebased.output.dateformat": "yyyy/MM/dd"}


@pytest.mark.parametrize(
    "table",
    [
        config(),
        config("id,at,car.make", "city,car.make"),
        config("id", "at", DAYS, kind="TIMESTAMP"),
        config("id", "city:SIMPLE,at:TIMESTAMP", DAYS, kind="CUSTOM"),
    ],
)
def test_accepted_key_and_partition_columns(table):
    assert check_key_columns(table, SCHEMA) is None


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (config("id", "City"), 'did you mean "city"'),
        (config("car.model"), "not in the schema"),
        (config("id,id"), "twice"),
        (config("fare"), "cannot be part of the key"),
        (config("blob"), "cannot be part of the key"),
        (config("tags"), "no fixed text"),
        (config("id", "at"), "cannot be a partition column"),
        (config("id", "at", kind="TIMESTAMP"), "output.dateformat"),
        (config("city", "id", DAYS, kind="TIMESTAMP"), "timestamp.type"),
        (config("id,at", "city", kind="SIMPLE"), "one key column"),
        (config("id", "city", kind="NON_PARTITION"), "no partition columns"),
    ],
)
def test_refused_key_and_partition_columns(table, message):
    with pytest.raises(InvalidRequestError, match=message):
        check_key_columns(table, SCHEMA)


@pytest.mark.parametrize(
    ("key", "partition_by", "kind", "java_class"),
    [
        (["a", "b"], [], "NON_PARTITION", "Nonpartitioned"),
        ([], ["p"], "SIMPLE", "Simple"),
        (["a"], ["p"], "SIMPLE", "Simple"),
        (["a", "b"], ["p"], "COMPLEX", "Complex"),
        (["a"], ["p", "q"], "COMPLEX", "Complex"),
    ],
)
def test_the_generator_is_the_one_spark_would_choose(key, partition_by, kind, java_class):
    assert generator_properties(key, partition_by, 9) == {"hoodie.table.keygenerator.type": kind}
    assert generator_properties(key, partition_by, 6) == {
        "hoodie.table.keygenerator.class": f"org.apache.hudi.keygen.{java_class}KeyGenerator"
    }
