"""Changes over random histories and windows. `SEEDS=200 STEPS=20 pytest …` tries more."""

import os
from random import Random

import pytest

from hudi_flight_engine import Runtime, Table
from hudi_flight_engine.errors import HistoryExpiredError
from tests.support.changes import check_window, versions
from tests.support.histories import CONDITIONS, RandomWriter, TableShape
from tests.support.tables import SHORT_TIMELINE, all_versions, both_types, records

SEEDS = range(int(os.environ.get("SEEDS", "1")))
STEPS = int(os.environ.get("STEPS", "8"))


@pytest.fixture(scope="module")
def cramped():
    """So little memory that a comparison goes by way of the disk."""
    with Runtime(memory_limit=32 << 10) as runtime:
        yield runtime


def rows_until(scans, checkpoint):
    """A write may have to finish a compaction first, and so be two commits."""
    rows = []
    while True:
        scan = next(scans)
        rows += records(scan)
        if scan.checkpoint == checkpoint:
            return rows


@pytest.mark.parametrize("seed", SEEDS)
@all_versions
@both_types
def test_changes_lead_from_start_to_end(tmp_path, cramped, type, version, seed):
    random, path = Random(f"changes {type} {version} {seed}"), tmp_path / "t"
    shape = TableShape.random(random, type, version)
    shape.properties.update(SHORT_TIMELINE)
    writer = RandomWriter(random, shape, path)
    print(shape)
    table, condition = writer.table, random.choice(list(CONDITIONS))
    readers = [table, table, Table.open(path, runtime=cramped)]
    past, earliest = [], ""

    def remember():
        scan = table.scan(meta_fields=True)
        matching = versions(table.scan(meta_fields=True, filter=condition))
        rows = {None: versions(scan), condition: matching}
        past.append((scan.checkpoint, rows, writer.model.copy()))

    def check(first, last):
        (start, before, _), (end, _, _) = past[first], past[last]
        filter = random.choice([None, None, condition])
        check_window(random.choice(readers), start, end, before[filter], filter=filter)

    remember()
    followed = table.follow(query="incremental", start=past[0][0], meta_fields=True).scans()
    for step in range(STEPS):
        chance = random.random()
        if chance < 0.2:
            random.choice([table.compact, table.cluster])()
        elif chance < 0.3:
            time, _, then = random.choice(past)
            table.restore(time)
            writer.model.restore(then)
        else:
            writer.choose()()
        assert records(table.scan()) == records(writer.model.rows())
        remember()
        check(step, step + 1)
        if (start := past[-2][0]) != past[-1][0]:
            added = table.scan(query="incremental", start=start, meta_fields=True)
            assert records(rows_until(followed, added.checkpoint)) == records(added)
        check(random.randint(0, step), step + 1)
    followed.close()

    if random.random() < 0.7:
        earliest = table.clean(retain_commits=random.randint(2, STEPS)).earliest_retained or ""
    table.archive()
    for _ in range(3):
        first, last = sorted(random.sample(range(len(past)), 2))
        if past[first][0] >= earliest:
            check(first, last)
        else:
            with pytest.raises(HistoryExpiredError, match=earliest):
                table.scan(query="changes", start=past[first][0])
