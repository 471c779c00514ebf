"""A table with a missing, damaged or unknown part is refused, never read in part."""

from random import Random

import pytest

from hudi_flight_engine import Table
from hudi_flight_engine.errors import CorruptError, NotFoundError, UnsupportedError
from hudi_flight_engine.format.log_blocks import BlockType, Header, frame_block, scan_blocks
from tests.support.foreign import unpack
from tests.support.tables import all_versions, create, marked, read, records, rows

EXPECTED = [(1, 2, "new"), (3, 1, "c")]
PROPERTIES = "t/.hoodie/hoodie.properties"


def files(folder, version=9):
    """Write a base file, and a log with a block of rows and a block of deletes."""
    table = create(folder, table_version=version)
    table.append(rows((1, 1, "a"), (2, 1, "b"), (3, 1, "c")))
    time = table.upsert(marked(rows((1, 2, "new"), (2, 2, None)), False, True)).requested_time
    (one,) = table.file_slices()
    (commit,) = folder.glob(f"t/.hoodie/**/{time}*.deltacommit")
    return {
        "base": folder / "t" / one.base_file,
        "log": folder / "t" / one.log_files[0],
        "commit": commit,
    }


def read_afresh(folder):
    return read(Table.open(folder / "t"))


@pytest.mark.parametrize("kind", ["base", "log"])
def test_a_missing_file_is_named(tmp_path, kind):
    file = files(tmp_path)[kind]
    file.unlink()
    with pytest.raises(CorruptError, match=f"^{file.name} is missing"):
        read_afresh(tmp_path)
    with pytest.raises(CorruptError, match=f"^{file.name} is missing"):
        Table.open(tmp_path / "t").upsert(rows((1, 3, "x")))


@pytest.mark.parametrize("kind", ["base", "log", "commit"])
@pytest.mark.parametrize("version", [6, 9])
def test_a_file_that_is_cut_short_is_named(tmp_path, version, kind):
    file = files(tmp_path, version)[kind]
    data = file.read_bytes()
    for length in {0, 4, len(data) // 2, len(data) - 17, max(0, data.rfind(b"#HUDI#"))}:
        file.write_bytes(data[:length])
        with pytest.raises(CorruptError, match=file.name):
            read_afresh(tmp_path)


@pytest.mark.parametrize("version", [6, 9])
def test_damage_to_a_blocks_frame_never_hides_the_block(tmp_path, version):
    log, random = files(tmp_path, version)["log"], Random(version)
    data = log.read_bytes()
    starts = [0, data.rfind(b"#HUDI#")]
    # The magic, size, version, type and instant of each block.
    for position in (start + offset for start in starts for offset in range(51)):
        flipped = data[position] ^ random.choice([1, 1, 2, 4, 5, 0x80])
        log.write_bytes(data[:position] + bytes([flipped]) + data[position + 1 :])
        try:
            found = read_afresh(tmp_path)
        except (CorruptError, UnsupportedError):
            continue
        assert found == EXPECTED, position


@pytest.mark.parametrize("change", ["type", "instant"])
@all_versions
def test_a_block_that_passes_for_a_command_or_a_failed_write_is_damage(tmp_path, version, change):
    log = files(tmp_path, version)["log"]
    data = log.read_bytes()
    kept, last = scan_blocks(data)
    kind, header = last.type, last.header | {Header.INSTANT: "9" * 17}
    if change == "type":
        kind, header = BlockType.COMMAND, last.header
    spoiled = frame_block(kind, header, data[last.start : last.end])
    log.write_bytes(data[: data.index(b"#HUDI#", kept.end)] + spoiled)
    with pytest.raises(CorruptError, match=log.name):
        read_afresh(tmp_path)


def test_flipped_bytes_in_a_base_file_give_an_error_or_the_right_rows(tmp_path):
    base, random = files(tmp_path)["base"], Random(0)
    data = base.read_bytes()
    footer_start = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    for position in random.sample(range(footer_start), 60):
        flipped = data[position] ^ 1 << random.randrange(8)
        base.write_bytes(data[:position] + bytes([flipped]) + data[position + 1 :])
        try:
            found = read_afresh(tmp_path)
        except CorruptError:
            continue
        assert found == EXPECTED, position


@all_versions
def test_files_of_an_unfinished_write_are_ignored(tmp_path, version):
    written = files(tmp_path, version)
    time = written["commit"].name[:17]
    written["commit"].unlink()
    (tmp_path / f"t/stray-0_0-0-0_{time}.parquet").write_bytes(written["base"].read_bytes())
    (tmp_path / f"t/cut-0_0-0-0_{time}.parquet").write_bytes(b"PAR1")
    Table.open(tmp_path / "t").upsert(rows((3, 2, "later")))
    assert read_afresh(tmp_path) == [(1, 1, "a"), (2, 1, "b"), (3, 2, "later")]


@pytest.mark.parametrize("version", [6, 9])
def test_a_damaged_archive_is_named(tmp_path, version):
    path = unpack(f"archived_v{version}", tmp_path).path
    file = min([*path.glob(".hoodie/archived/.commits*1"), *path.glob(".hoodie/**/history/*t")])
    file.write_bytes(file.read_bytes().replace(b"PAR1", b"RAP1").replace(b'"fields"', b'"fjelds"'))
    with pytest.raises(CorruptError, match=file.name):
        Table.open(path).timeline(archived=True)


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("hoodie.table.version=2", "table version 2"),
        ("hoodie.table.version=10", "table version 10"),
        ("hoodie.table.base.file.format=LANCE", "LANCE"),
        ("hoodie.table.format=ICEBERG", "ICEBERG"),
        ("hoodie.bootstrap.base.path=/data", "bootstrapped"),
        ("hoodie.record.merge.mode=CUSTOM\nhoodie.record.merge.strategy.id=mine", "strategy mine"),
        ("hoodie.table.partial.update.mode=GUESS", "GUESS"),
    ],
)
def test_an_unknown_feature_is_refused_by_name(tmp_path, line, named):
    files(tmp_path)
    with (tmp_path / PROPERTIES).open("a") as properties:
        properties.write(f"{line}\n")
    with pytest.raises(UnsupportedError, match=named):
        read_afresh(tmp_path)


@pytest.mark.parametrize("lost", ["hoodie.table.type", "hoodie.record.merge.mode"])
def test_properties_that_lack_an_essential_line_are_corrupt(tmp_path, lost):
    create(tmp_path)
    lines = (tmp_path / PROPERTIES).read_text().splitlines(keepends=True)
    (tmp_path / PROPERTIES).write_text("".join(line for line in lines if lost not in line))
    with pytest.raises(CorruptError, match=lost):
        read_afresh(tmp_path)


def test_a_table_from_before_there_were_versions_is_unsupported(tmp_path):
    (tmp_path / PROPERTIES).parent.mkdir(parents=True)
    (tmp_path / PROPERTIES).write_text("hoodie.table.name=t\nhoodie.table.type=COPY_ON_WRITE\n")
    with pytest.raises(UnsupportedError, match=r"table version 0 .*names none"):
        read_afresh(tmp_path)


@pytest.mark.parametrize("pattern", ["files/*", "[cpr]*/*", ".hoodie/**/[0-9]*", ".hoodie/*.prop*"])
@pytest.mark.parametrize("content", [b"#HUDI#junk", b"hoodie.table.version=10", None])
def test_reads_do_without_a_metadata_table_that_is_unreadable(tmp_path, pattern, content):
    spark = unpack("record_index_v9", tmp_path)
    for file in spark.path.glob(f".hoodie/metadata/{pattern}"):
        if content is None:
            file.unlink()
        else:
            file.write_bytes(content)
    table, columns = Table.open(spark.path), spark.snapshot.column_names
    assert records(table.scan(columns=columns, filter="ts > 0")) == records(spark.snapshot)
    assert table.get(3)["ts"].to_pylist() == [20]
    assert table.measure().num_rows == spark.snapshot.num_rows


def test_a_misspelt_ordering_column_is_not_ignored(tmp_path):
    files(tmp_path)
    with (tmp_path / PROPERTIES).open("a") as properties:
        properties.write("hoodie.table.ordering.fields=TS\n")
    with pytest.raises(CorruptError, match='orders rows by "TS"'):
        read_afresh(tmp_path)
    with pytest.raises(CorruptError, match='orders rows by "TS"'):
        Table.open(tmp_path / "t").upsert(rows((1, 0, "late")))


def test_sparks_default_ordering_column_need_not_exist(tmp_path):
    table = create(tmp_path, rows().drop_columns("ts").schema, ordering=(), table_version=8)
    with (tmp_path / PROPERTIES).open("a") as properties:
        properties.write("hoodie.table.precombine.field=ts\n")
        properties.write("hoodie.record.merge.mode=EVENT_TIME_ORDERING\n")
    for value in "ba":
        table.upsert(rows((1, 0, value)).drop_columns("ts"))
    assert read_afresh(tmp_path) == [(1, "a")]


def test_properties_are_read_from_their_backup_while_spark_rewrites_them(tmp_path):
    files(tmp_path)
    backup = (tmp_path / PROPERTIES).rename(tmp_path / f"{PROPERTIES}.backup")
    assert read_afresh(tmp_path) == EXPECTED
    backup.unlink()
    with pytest.raises(NotFoundError):
        read_afresh(tmp_path)
