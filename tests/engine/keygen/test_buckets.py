import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_engine.keygen.buckets import Buckets, bucket_file_id, bucket_of_file
from tests.engine.keygen.tables import config

COUNT = 9973


def settings_of(count, hashed=""):
    return {"hoodie.bucket.index.num.buckets": str(count), "hoodie.bucket.index.hash.field": hashed}


def buckets_of(keys, key, hashed=""):
    buckets = Buckets.for_table(config(key, "", settings_of(COUNT, hashed)))
    return buckets.assign(pa.chunked_array([keys[:1], keys[1:]], pa.string())).tolist()


def java_bucket(*values):
    listed = 1
    for value in values:
        hashed = 0
        for unit in memoryview(value.encode("utf-16")).cast("H")[1:]:
            hashed = hashed * 31 + unit
        listed = listed * 31 + hashed
    return (listed & 0x7FFFFFFF) % COUNT


@settings(deadline=None, derandomize=True)
@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters=":"))))
def test_the_hash_is_javas(keys):
    assert buckets_of(keys, "id") == [java_bucket(key) for key in keys]


def test_many_rows():
    keys = [f"a:{n},b:{-n}" for n in range(20_000)]
    assert buckets_of(keys, "a,b") == [java_bucket(str(n), str(-n)) for n in range(20_000)]


@pytest.mark.parametrize(
    ("record_key", "key", "hashed", "values"),
    [
        ("id:1", "id", "", ["id:1"]),
        ("a:1,b:2,c:3", "a,b,c", "c,a", ["1", "3"]),
        ("a:12:30,b:x,y", "a,b", "", ["12:30", "x,y"]),
        ("a:__null__,b:__empty__,c:__", "a,b,c", "", ["", "", "__"]),
        ("a:x,y:z,b:2", "a,b", "", ["x", "2"]),
        ("x:1,y:2", "id", "", ["x:1,y:2"]),
    ],
)
def test_values_are_cut_out_of_the_key_as_hudi_does(record_key, key, hashed, values):
    assert buckets_of([record_key], key, hashed) == [java_bucket(*values)]


def test_a_table_has_no_buckets_unless_told():
    assert Buckets.for_table(config("id")) is None


@pytest.mark.parametrize(("key", "count", "hashed"), [("id", 0, ""), ("id", 4, "x"), ("", 4, "")])
def test_bad_settings_are_refused(key, count, hashed):
    with pytest.raises(InvalidRequestError, match="bucket"):
        Buckets.for_table(config(key, "", settings_of(count, hashed)))


def test_file_ids_carry_the_bucket():
    random_id = "12345678-8447-4a6b-9c1d-0123456789ab-0"
    assert bucket_file_id(42, random_id) == "00000042-8447-4a6b-9c1d-0123456789ab-0"
    assert bucket_of_file(bucket_file_id(42, random_id)) == 42
    assert bucket_of_file(random_id) is None
