import pytest

from hudi_flight_engine.errors import UnsupportedError
from hudi_flight_engine.format.file_names import (
    BaseName,
    LogName,
    parse_file_name,
    parse_listed_name,
)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("f-0_1-22-3_20240101000000000.parquet", BaseName("f-0", "20240101000000000", "1-22-3")),
        ("f-0_0-0-0_20240101000000.orc", BaseName("f-0", "20240101000000", extension="orc")),
        (".f-0_20240101000000000.log.12_1-0-1", LogName("f-0", "20240101000000000", 12, "1-0-1")),
        (".f-0_20240101000000000.log.1", LogName("f-0", "20240101000000000", 1, "")),
        ("f_0-1-0-2_20240101000000000.parquet", BaseName("f", "20240101000000000", "0-1-0-2")),
        (".f_20240101000000000.log.1_0-1-0-2", LogName("f", "20240101000000000", 1, "0-1-0-2")),
    ],
)
def test_names_round_trip(text, name):
    assert parse_file_name(text) == name
    assert str(name) == text


@pytest.mark.parametrize(
    "text",
    [
        ".hoodie_partition_metadata",
        ".f-0_0-0-0_20240101000000000.parquet.crc",
        ".f-0_20240101000000000.log.1_0-0-0.cdc",
        "part-00000.snappy.parquet",
        "_SUCCESS",
        ".hoodie_partition_metadata.parquet",
        ".hoodie_partition_metadata_0",
        "..f-0_20240101000000000.log.1_0-0-0.crc",
        ".f-0_20240101000000000.log.1_0-1-0-0.cdc",
        "f-0_0-0-0_20240101000000000.parquet.bak",
        "sales_2024_01.parquet",
    ],
)
def test_other_files_hold_no_rows(text):
    assert parse_listed_name("p", text) is None


@pytest.mark.parametrize(
    "text",
    [
        "f-0_0-1-0-0-0_20240101000000000.parquet",
        "f-0_20240101000000.parquet",
        "f_0_0-0-0_20240101000000000.orc",
        "f-0_0-0-0_20240101000000000 (1).parquet",
        "f-0_0-0-0_20240101000000000.vortex",
        "f-0_0-0-0_20240101000000000_1.log.parquet",
        "part-0.parquet_20240101000000000_hudiext",
        ".f-0_20240101000000000.log",
        ".f-0_20240101000000000.log.1_0-0",
    ],
)
def test_files_that_may_hold_rows_are_refused(text):
    with pytest.raises(UnsupportedError, match="named like Hudi's"):
        parse_listed_name("p", text)


def test_log_versions_are_ordered_as_numbers():
    assert LogName("f", "1", 9).order < LogName("f", "1", 10).order < LogName("f", "2", 1).order
