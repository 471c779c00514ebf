"""pandas' `to_sql`, `read_sql` and `read_sql_table`."""

from datetime import date, time

import pandas as pd
import pytest
import sqlalchemy as sa
from pandas.testing import assert_frame_equal

pytestmark = pytest.mark.sqlalchemy


def frame(*ids):
    return pd.DataFrame({"id": ids, "fare": [id / 3 for id in ids]})


def read(engine):
    return pd.read_sql("SELECT * FROM t ORDER BY id", engine)


def test_a_frame_comes_back_with_its_index_and_types(engine):
    times = pd.to_datetime(["2026-03-15 14:25:30.000001", None]).as_unit("us")
    sent = pd.DataFrame(
        {
            "big": [2**62 + 1, -1],
            "ratio": [0.1 + 0.2, None],
            "text": ["it's 100%", None],
            "flag": [True, False],
            "naive": times,
            "aware": times.tz_localize("UTC"),
        },
        index=pd.Index([1, 2], name="id"),
    )
    assert sent.to_sql("t", engine) == 2
    assert_frame_equal(pd.read_sql_table("t", engine, index_col="id").sort_index(), sent)
    assert_frame_equal(pd.read_sql("t", engine, index_col="id").sort_index(), sent)
    assert_frame_equal(read(engine).set_index("id"), sent)


@pytest.mark.filterwarnings("ignore:.*Sample Number:UserWarning")
def test_odd_columns(engine):
    sent = {"Sample Number": 1, "day": date(2026, 3, 15), "at": time(9, 5), "nothing": None}
    pd.DataFrame([sent]).to_sql("t", engine, index=False)
    assert pd.read_sql("SELECT * FROM t", engine).to_dict("records") == [
        {"sample_number": 1, "day": date(2026, 3, 15), "at": "09:05:00.000000", "nothing": None}
    ]


@pytest.mark.parametrize(
    ("mode", "options", "expected"),
    [
        ("append", {}, [1, 2, 3, 4, 5]),
        ("append", {"method": "multi", "chunksize": 2}, [1, 2, 3, 4, 5]),
        ("replace", {}, [3, 4, 5]),
        ("delete_rows", {}, [3, 4, 5]),
    ],
)
def test_each_mode(engine, mode, options, expected):
    frame(1, 2).to_sql("t", engine, index=False)
    with pytest.raises(ValueError, match="already exists"):
        frame(9).to_sql("t", engine, index=False, if_exists="fail")
    assert frame(3, 4, 5).to_sql("t", engine, index=False, if_exists=mode, **options) == 3
    assert_frame_equal(read(engine), frame(*expected), check_exact=True)


def test_a_failed_load_changes_nothing(engine):
    with engine.begin() as connection:
        connection.exec_driver_sql("CREATE TABLE t (id BIGINT PRIMARY KEY, fare DOUBLE)")
    frame(1).to_sql("t", engine, index=False, if_exists="append")
    with pytest.raises(sa.exc.IntegrityError, match='duplicate key "2"'):
        frame(2, 3, 2).to_sql("t", engine, index=False, if_exists="delete_rows", chunksize=2)
    assert_frame_equal(read(engine), frame(1))


def test_a_large_result_streams_in_chunks(engine):
    query = sa.text("SELECT range AS id FROM range(:rows)")
    with engine.connect().execution_options(stream_results=True) as connection:
        chunks = pd.read_sql(query, connection, params={"rows": 70_000}, chunksize=30_000)
        assert [len(one) for one in chunks] == [30_000, 30_000, 10_000]
        with connection.execute(query, {"rows": 10**12}) as endless:
            assert endless.fetchone() == (0,)
