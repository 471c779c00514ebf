"""SQL on a table of a version that is only read."""

import hudi_flight
from tests.support.foreign import unpack


def test_show_create_gives_a_table_that_takes_the_old_rows(tmp_path):
    unpack("late_rows_v5", tmp_path)
    with hudi_flight.connect(tmp_path) as db:
        statement = db.sql("SHOW CREATE TABLE late_rows_v5").to_arrow()[0][0].as_py()
        db.sql(statement.replace("late_rows_v5", "copied", 1))
        db.sql("INSERT INTO copied SELECT * FROM late_rows_v5")
        copied = db.table("copied")
        assert copied.describe().table_version == 6
        assert copied.scan().to_arrow().sort_by("id")["ts"].to_pylist() == [10, 30, 5, 10]
