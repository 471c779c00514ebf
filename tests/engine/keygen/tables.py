"""Key generators for made-up tables."""

from hudi_flight_engine.config.table_config import CREATED_HERE, TableConfig
from hudi_flight_engine.keygen.generator import KeyGenerator

OURS = {CREATED_HERE: "true"}
HIVE_STYLE = {"hoodie.datasource.write.hive_style_partitioning": "true"}
URL_ENCODED = {"hoodie.datasource.write.partitionpath.urlencode": "true"}
DEFAULT = "__HIVE_DEFAULT_PARTITION__"


def config(key="", partition_by="", properties=None, *, kind="", version=9):
    layout = {
        "hoodie.table.version": str(version),
        "hoodie.table.recordkey.fields": key,
        "hoodie.table.partition.fields": partition_by,
        "hoodie.table.keygenerator.type": kind,
    }
    return TableConfig(layout | (properties or {}))


def generator(table_config, rows, *, keys=None, paths=None):
    """The table is empty, unless `keys` or `paths` say what it stores for its first rows."""
    stored = None
    if known := keys or paths:
        stored = rows.slice(0, len(known))
        stored = stored.append_column("_hoodie_record_key", [keys or [""] * len(known)])
        stored = stored.append_column("_hoodie_partition_path", [paths or [""] * len(known)])
    return KeyGenerator.for_table(table_config, rows.schema, lambda: stored)


def keys_of(table_config, rows, **stored):
    return generator(table_config, rows, **stored).record_keys(rows).to_pylist()


def paths_of(table_config, rows, **stored):
    paths, codes = generator(table_config, rows, **stored).partition_paths(rows)
    assert len(set(paths)) == len(paths)
    return [paths[code] for code in codes]
