"""Random writes and services against a model. `SEEDS=200 pytest …` tries more histories."""

import os
from random import Random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hudi import HudiTableBuilder

from hudi_flight_engine import Table
from hudi_flight_engine.errors import HistoryExpiredError
from tests.support.histories import CONDITIONS, RandomWriter, TableShape
from tests.support.tables import SHORT_TIMELINE, all_versions, both_types, counts, records

SEEDS = range(int(os.environ.get("SEEDS", "2")))
STEPS = 16


@pytest.mark.parametrize("seed", SEEDS)
@all_versions
@both_types
def test_a_table_matches_its_model(tmp_path, type, version, seed):
    random, path = Random(f"{type} {version} {seed}"), tmp_path / "t"
    writer = RandomWriter(random, TableShape.random(random, type, version), path)
    print(writer.shape)
    tables = [writer.table, Table.open(path)]
    past = []
    for _ in range(STEPS):
        writer.table = random.choice([*tables, *tables, Table.open(path)])
        if random.random() < 0.12:
            check_compaction(writer.table, writer.model)
        if random.random() < 0.12:
            check_clustering(random, writer.table, writer.model)
        write = writer.choose()
        if past and random.random() < 0.15:
            write = restore_to(writer, *random.choice(past))
        print(write.__name__)
        result, expected = write()
        assert counts(result) == expected
        if any(expected):
            past.append((result, writer.model.copy()))
        assert records(random.choice(tables).scan()) == records(writer.model.rows())
        check_filter(random, writer.table, writer.model)

    for table in (tables[0], Table.open(path)):
        for moment in random.sample(range(len(past)), min(3, len(past))):
            check_past(random, table, past[: moment + 1], writer.model)
    if len(writer.shape.ordering) < 2:  # hudi-rs refuses several ordering columns
        found = read_with_hudi_rs(path, writer.model.columns)
        assert records(found) == records(writer.model.rows())


@pytest.mark.parametrize("seed", SEEDS[::2])
@all_versions
@both_types
def test_services_keep_every_retained_snapshot(tmp_path, type, version, seed):
    random, path = Random(f"services {type} {version} {seed}"), tmp_path / "t"
    shape = TableShape.random(random, type, version)
    shape.properties.update(SHORT_TIMELINE)
    shape.properties["hoodie.archive.beyond.savepoint"] = random.choice(["true", "false"])
    writer = RandomWriter(random, shape, path)
    print(shape)
    tables, past, services = [writer.table, Table.open(path)], [], Services(random)
    for _ in range(STEPS):
        writer.table = random.choice([*tables, *tables, Table.open(path)])
        result, expected = writer.choose()()
        assert counts(result) == expected
        if any(expected):
            past.append((result, writer.model.copy()))
        services.run_some(writer.table, may_save=any(expected))
        reader = random.choice([*tables, Table.open(path)])
        assert records(reader.scan()) == records(writer.model.rows())
    # hudi-rs takes the archived commits after a savepointed one to have failed.
    if len(shape.ordering) < 2 and shape.properties["hoodie.archive.beyond.savepoint"] == "false":
        found = read_with_hudi_rs(path, writer.model.columns)
        assert records(found) == records(writer.model.rows())

    for number, (result, then) in enumerate(past):
        table, time = random.choice([*tables, Table.open(path)]), result.requested_time
        if time in services.saved:
            assert records(table.scan(as_of=time)) == records(then.rows())
        elif time >= services.earliest:
            check_past(random, table, past[: number + 1], writer.model)
        else:
            with pytest.raises(HistoryExpiredError, match=services.earliest):
                table.scan(as_of=time)


@pytest.mark.parametrize("seed", SEEDS[::2])
@pytest.mark.parametrize("version", [6, 9])
@both_types
def test_an_erasure_leaves_the_other_rows_and_no_match(tmp_path, type, version, seed):
    random, path = Random(f"erase {type} {version} {seed}"), tmp_path / "t"
    shape = TableShape.random(random, type, version)
    shape.properties.update(SHORT_TIMELINE)
    writer = RandomWriter(random, shape, path)
    print(shape)
    table, model = writer.table, writer.model
    for condition, matches in random.sample(list(CONDITIONS.items()), 2):
        for _ in range(STEPS // 3):
            result, expected = writer.choose()()
            assert counts(result) == expected
            random.choice([table.compact, table.cluster, table.archive, *[table.describe] * 3])()
        assert counts(table.erase(condition)) == model.erase(matches)
        assert records(Table.open(path).scan()) == records(model.rows())
        for file in path.rglob("*.parquet"):
            if ".hoodie" not in file.parts:
                assert not any(map(matches, pq.ParquetFile(file).read().to_pylist())), file


class Services:
    def __init__(self, random):
        self.random, self.earliest, self.saved = random, "", ()

    def run_some(self, table, may_save):
        random = self.random
        if may_save and random.random() < 0.1:
            self.saved = table.savepoint().savepoints
        elif self.saved and random.random() < 0.15:
            self.saved = table.remove_savepoint(random.choice(self.saved)).savepoints
        if random.random() < 0.25:
            table.compact()
        if random.random() < 0.3:
            self.earliest = table.clean(retain_commits=random.randint(1, 8)).earliest_retained or ""
        if random.random() < 0.6:
            table.archive()


def check_compaction(table, model):
    print("compact")
    before = table.scan().checkpoint
    table.compact()
    assert records(table.scan(query="read_optimized")) == records(model.rows())
    assert records(table.scan(query="incremental", start=before)) == []


def check_clustering(random, table, model):
    print("cluster")
    before = table.scan().checkpoint
    table.cluster(sort_by=random.choice([(), "v", ("ts", "n")]))
    assert records(table.scan()) == records(model.rows())
    assert records(table.scan(query="incremental", start=before)) == []


def restore_to(writer, result, then):
    def restore():
        return writer.table.restore(result.requested_time), writer.model.restore(then)

    return restore


def check_filter(random, table, model, **request):
    condition, matches = random.choice(list(CONDITIONS.items()))
    expected = [{"n": row["n"]} for row in model.rows() if matches(row)]
    assert records(table.scan(filter=condition, columns=["n"], **request)) == records(expected)


def check_past(random, table, past, now):
    """Time travel to the last of these writes, and windows that begin and end with it."""
    result, then = past[-1]
    assert records(table.scan(as_of=result.requested_time)) == records(then.rows())
    check_filter(random, table, then, as_of=result.requested_time)

    since = table.scan(query="incremental", start=result.completion_time)
    assert records(since) == records(now.rows(after=then.writes))
    first, earlier = random.choice(past)
    window = table.scan(
        query="incremental", start=first.completion_time, end=result.completion_time
    )
    assert records(window) == records(then.rows(after=earlier.writes))


def read_with_hudi_rs(path, columns):
    batches = HudiTableBuilder.from_base_uri(str(path)).build().read()
    return [row for batch in batches for row in pa.table(batch).select(columns).to_pylist()]
