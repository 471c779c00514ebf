"""delta-rs, timed in its own process."""

from functools import cache

import pyarrow as pa
from deltalake import DeltaTable, write_deltalake

from benchmarks.speed.workers.calls import serve, time_call

_opened = cache(DeltaTable)


class Delta:
    def load(self, path, source, type):
        rows = pa.ipc.open_file(source).read_all()
        return time_call(lambda: write_deltalake(path, rows, partition_by=["city"]))

    def upsert(self, path, source):
        return time_call(_merge, _opened(path), pa.ipc.open_file(source).read_all())

    def read(self, path, columns, way):
        return time_call(_read, _opened(path), way)

    def export(self, path, columns, way, target):
        rows = _read(_opened(path), way)
        with pa.ipc.new_file(target, rows.schema) as writer:
            writer.write_table(rows)


def _merge(table, rows):
    merger = table.merge(
        rows, "old.id = new.id AND old.city = new.city", source_alias="new", target_alias="old"
    )
    merger.when_matched_update_all("new.ts >= old.ts").when_not_matched_insert_all().execute()


def _read(table, way):
    return table.to_pyarrow_table(engine=way)


if __name__ == "__main__":
    serve(Delta)
