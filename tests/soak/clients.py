"""The soak's clients. Each has a connection of its own, and repeats one kind of work."""

import time
from contextlib import closing, suppress
from itertools import count

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import flight

import hudi_flight
from tests.soak import model
from tests.soak.model import KEYS, check_read, is_delete
from tests.support.server import Wire, command, ticket

READ_ONLY_TABLE = "still"
"""A table that nobody writes, large enough for a read to be cancelled midway."""
READ_ONLY_ROWS = 400_000
_UNCOMMITTED_KEYS = range(10**9, 10**9 + 100)


class Client:
    """A kind of work is a generator that yields after each round. After `busy` it starts anew."""

    def __init__(self, url, random, writers, own=None):
        self.connection = hudi_flight.connect(url, retries=0)
        self.wire = Wire(url)
        self._random, self._writers, self._own = random, writers, own

    def close(self):
        self.connection.close()
        self.wire.client.close()

    def upserts(self):
        for step, keys in self._steps():
            operation = "delete" if is_delete(step) else "upsert"
            self.wire.put(model.rows(keys, step), table=self._own.table, operation=operation)
            self._own.acknowledged = step
            yield

    def streams(self):
        """A new stream every few batches, whose acknowledgements come when they will."""
        own = self._own
        table = self.connection.table(own.table)
        while True:
            with table.stream(f"writer-{own.number}", commit_interval_ms=300) as stream:
                steps = self._steps()
                for _ in range(10):
                    step, keys = next(steps)
                    marks = pa.array([is_delete(step)] * len(keys))
                    rows = model.rows(keys, step).append_column("_hoodie_is_deleted", marks)
                    stream.write(rows, sequence=step)
                    own.acknowledged = -1 if (last := stream.acknowledged) is None else last
                    yield
            own.acknowledged = step

    def sql_writes(self):
        table = self._own.table
        for step, keys in self._steps():
            if is_delete(step):
                sql = f"DELETE FROM {table} WHERE id >= {keys.start} AND id < {keys.stop}"
            else:
                sql = (
                    f"MERGE INTO {table} t USING ({model.rows_in_sql(keys, step)}) s ON t.id = s.id"
                    " WHEN MATCHED THEN UPDATE SET step = s.step, text = s.text"
                    " WHEN NOT MATCHED THEN INSERT *"
                )
            self.connection.sql(sql).read_all()
            self._own.acknowledged = step
            yield

    def reads(self):
        return self._reads(lambda name, sql: self.wire.get(table=name, filter=sql))

    def planned_reads(self):
        return self._reads(
            lambda name, sql: self.connection.table(name).scan(filter=sql).to_arrow()
        )

    def sql_reads(self):
        query = "SELECT id, part, step, text FROM {} WHERE {} ORDER BY text".format
        return self._reads(lambda name, sql: self.connection.sql(query(name, sql)).read_all())

    def cancels(self):
        while True:
            name = self._random.choice(self._writers).table
            self._random.choice([self._drop_read, self._drop_follow, self._drop_query])(name)
            yield
            self._drop_upload(name)
            yield

    def bad_requests(self):
        wire, name = self.wire, self._writers[0].table
        uncommitted = model.rows(_UNCOMMITTED_KEYS, 0)
        requests = [
            ("not_found", lambda: wire.get(table=f"missing_{self._random.getrandbits(32)}")),
            ("invalid_request", lambda: wire.get(table=name, filter="id >")),
            ("invalid_request", lambda: wire.act_raw("describe", "{")),
            (
                "invalid_request",
                lambda: wire.put(uncommitted, table=name, operation="upsert", rows=101),
            ),
            ("invalid_request", lambda: self.connection.sql("SELECT nothing FROM still")),
            (
                "schema_mismatch",
                lambda: wire.put(
                    uncommitted.append_column("x", uncommitted[0]), table=name, operation="upsert"
                ),
            ),
        ]
        while True:
            expected, send = self._random.choice(requests)
            try:
                send()
            except Exception as error:
                if find_error_code(error) != expected:
                    raise
            else:
                raise AssertionError(f"a request that should be {expected} was served")
            yield

    def _steps(self):
        for step in count(self._own.acknowledged + 1):
            self._own.begun = max(step, self._own.begun)
            yield step, self._own.keys(step)

    def _reads(self, read):
        while True:
            one = self._random.choice(self._writers)
            keys = self._random.sample(range(one.number * KEYS, (one.number + 1) * KEYS), 5)
            everyone = [writer for writer in self._writers if writer.table == one.table]
            writers, sql, condition = self._random.choice(
                [
                    (everyone, "true", None),
                    (everyone, "part = 1", pc.field("part") == 1),
                    (everyone, "step % 2 = 0", pc.bit_wise_and(pc.field("step"), 1) == 0),
                    ([one], f"id IN {tuple(keys)}", pc.field("id").isin(keys)),
                ]
            )
            check_read(writers, lambda name=one.table, sql=sql: read(name, sql), condition)
            yield

    def _drop_read(self, _name):
        reader = self.wire.client.do_get(ticket(table=READ_ONLY_TABLE, batch_size=1000))
        reader.read_chunk()
        reader.cancel()

    def _drop_follow(self, name):
        reader = self.wire.client.do_get(ticket(table=name, query="changes", follow=True))
        reader.read_chunk()
        reader.cancel()

    def _drop_query(self, _name):
        with closing(self.connection.sql(f"SELECT id + 1, text FROM {READ_ONLY_TABLE}")) as reader:
            reader.read_next_batch()

    def _drop_upload(self, name):
        """Its deadline passes before its last row."""
        uncommitted = model.rows(_UNCOMMITTED_KEYS, 0)
        descriptor = command(table=name, operation="upsert", rows=len(uncommitted) + 1)
        options = flight.FlightCallOptions(timeout=0.3)
        with suppress(flight.FlightTimedOutError):
            writer, _ = self.wire.client.do_put(descriptor, uncommitted.schema, options)
            with writer:
                writer.write(uncommitted)
                time.sleep(0.5)


def find_error_code(error):
    if isinstance(error, hudi_flight.HudiFlightError):
        return error.code
    return str(error).partition("[")[2].partition("]")[0]
