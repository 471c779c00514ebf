"""Applying changes to rows, strictly: each must fit the rows that it meets."""

from collections import Counter

KEY, PARTITION, FILE = "_hoodie_record_key", "_hoodie_partition_path", "_hoodie_file_name"


def versions(source):
    """Rows with their meta columns, less the file name, which services change."""
    rows = source.to_arrow().drop_columns(FILE)
    rows.validate(full=True)
    return rows.to_pylist()


def apply_changes(before, changes, global_keys=False):
    def key(row):
        return row[KEY] if global_keys else (row[PARTITION], row[KEY])

    kinds = [row["_change"] for row in changes]
    assert kinds == sorted(kinds, key=lambda kind: kind != "delete"), "deletes come first"
    deletes, updates, inserts = (
        [_without_change_column(row) for row in changes if row["_change"] == kind]
        for kind in ("delete", "update", "insert")
    )
    assert len(deletes) + len(updates) + len(inserts) == len(changes)

    deleted, updated = set(map(key, deletes)), set(map(key, updates))
    assert same_rows(deletes, [row for row in before if key(row) in deleted])
    held, sent = Counter(map(key, before)), Counter(map(key, changes))
    assert all(held[one] == sent[one] == 1 for one in updated)
    assert not {*map(repr, updates)} & {*map(repr, before)}, "an update changes something"
    for one in deleted:
        assert sent[one] != 2 or held[one] == 2, "one row for another is an update"
    unchanged = [row for row in before if key(row) not in deleted and key(row) not in updated]
    return [*unchanged, *updates, *inserts]


def check_window(table, start, end, before, **request):
    """`before` are the rows at `start`. Returns the changes."""
    request["meta_fields"] = True
    changes = versions(table.scan(query="changes", start=start, end=end, **request))
    after = versions(table.scan(query="incremental", end=end, **request))
    assert same_rows(apply_changes(before, changes, table.describe().global_keys), after)
    return changes


def same_rows(some, others):
    """As text, in which NaN equals NaN."""
    return sorted(map(repr, some)) == sorted(map(repr, others))


def _without_change_column(row):
    return {name: value for name, value in row.items() if name != "_change"}
