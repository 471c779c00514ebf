"""`hudi-flight check`. `test_foreign.py` compares its verdicts with real writes."""

import json

from tests.support.command import run, run_for_json, run_for_output
from tests.support.foreign import unpack


def test_each_table_gets_a_verdict_and_what_to_do(tmp_path):
    unpack("late_rows_v5", tmp_path / "lake" / "old")
    unpack("late_rows_v5", tmp_path / "a")
    unpack("bucketed_v9", tmp_path)
    unpack("bulk_inserted_v9", tmp_path)
    unpack("bulk_inserted_v9", tmp_path / ".trash")
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    output = run_for_output("check", tmp_path)
    assert [line for line in output.splitlines() if line[0] != " "][:-1] == [
        "bulk_inserted_v9 (cow, version 9): can be read and written",
        "a/late_rows_v5 (mor, version 5): can be read but not written",
        "lake/old/late_rows_v5 (mor, version 5): can be read but not written",
        "bucketed_v9 (mor, version 9): can be read and partly written",
        "Of 4 tables, 4 can be read and 1 written.",
    ]
    assert "buckets are not declared" in output
    assert output.count("upgrade it to version 6") == 1
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


def test_the_location_may_be_a_table(tmp_path):
    path = unpack("bulk_inserted_v9", tmp_path).path
    verdict = {"read": "yes", "write": "yes", "obstacles": []}
    assert run_for_json("check", f"file://{path}/") == [
        {"path": ".", "type": "cow", "table_version": 9} | verdict
    ]


def test_a_table_that_cannot_be_read_fails_the_check_and_hides_no_other(tmp_path):
    newer, damaged, _ = (unpack("late_rows_v5", tmp_path / name).path for name in "abc")
    with (newer / ".hoodie/hoodie.properties").open("a") as properties:
        properties.write("hoodie.table.version=10\n")
    log = next(path for path in damaged.glob("*/.*.log.*") if path.suffix != ".crc")
    log.write_bytes(log.read_bytes()[:-9])
    result = run("check --json", tmp_path)
    checks = json.loads(result.stdout)
    assert (result.exit_code, [one["read"] for one in checks]) == (1, ["no", "no", "yes"])
    assert "table version 10" in checks[0]["obstacles"][0]
    assert log.name in checks[1]["obstacles"][0]
    assert "run verify" in checks[1]["obstacles"][0]


def test_a_location_with_no_table(tmp_path):
    for location in (tmp_path, tmp_path / "missing"):
        result = run("check", location)
        assert (result.exit_code, "no Hudi table" in result.stderr) == (4, True)
    assert run("check", "").exit_code == 2
