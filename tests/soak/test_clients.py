"""The soak's clients, one at a time, so that a change that breaks them shows early."""

from contextlib import closing
from functools import partial
from itertools import islice
from random import Random

from tests.soak import model
from tests.soak.clients import READ_ONLY_TABLE, Client
from tests.support.server import serving

ROUNDS = 12


def test_each_kind_of_client_agrees_with_the_model(tmp_path):
    writers = [model.Writer("t", number) for number in range(3)]
    kinds = [
        "upserts",
        "streams",
        "sql_writes",
        "reads",
        "planned_reads",
        "sql_reads",
        "cancels",
        "bad_requests",
    ]
    with serving(tmp_path) as wire:
        create = partial(wire.put, operation="append")
        create(model.rows(range(10), 0), table=READ_ONLY_TABLE, create={})
        layout = {"key": ["id"], "partition_by": ["part"], "ordering": ["step"]}
        create(model.rows([], 0), table="t", create=layout)
        for number, kind in enumerate(kinds):
            own = writers[number] if number < len(writers) else None
            client = Client(wire.url, Random(number), writers, own)
            with closing(client), closing(getattr(client, kind)()) as rounds:
                list(islice(rounds, 6 if kind == "cancels" else ROUNDS))
        assert [writer.begun for writer in writers] == [ROUNDS - 1] * 3
        model.check_read(writers, partial(wire.get, table="t"))
