"""The rows of the tests that are not about types. Each is a function of its id and `ts`."""

import pyarrow as pa

CITIES = ("lima", "oslo", "pune")
TRIPS = pa.schema(
    {
        "id": pa.int64(),
        "ts": pa.int64(),
        "rider": pa.string(),
        "fare": pa.float64(),
        "city": pa.string(),
    }
)


def trips(ids, ts, **fixed):
    rows = (
        {"id": n, "ts": ts, "rider": f"rider {n}@{ts}", "fare": n + ts / 4, "city": CITIES[n % 3]}
        for n in ids
    )
    return [row | fixed for row in rows]


def only(names, rows):
    return [{name: row[name] for name in names} for row in rows]


def create_trips(catalog, **settings):
    """Nine rows in three cities, of which two are then updated and one is deleted."""
    table = catalog.create(TRIPS, partition_by=["city"], **settings)
    table.write("upsert", trips(range(9), 10))
    table.write("upsert", trips([1, 3], 20))
    table.write("delete", trips([4], 20))
    return table
