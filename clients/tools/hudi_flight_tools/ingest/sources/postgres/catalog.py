"""The source's tables as its catalog describes them, and what a change of one means for its copy.

The log says nothing of `ALTER TABLE`, and some forms of that change rows without logging them. So
an ingest reads the catalog before each commit. It follows a change in place only if the catalog
proves that the stored rows are still right, and otherwise copies the table again.
"""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

import pyarrow as pa

from hudi_flight_engine.spi import Array, name_columns, to_storable_name
from hudi_flight_tools.ingest.decoding.storable import LossPolicy
from hudi_flight_tools.ingest.errors import (
    IngestError,
    ValueMismatchError,
    convert_or_locate,
    quote_value,
)
from hudi_flight_tools.ingest.sources.postgres.source import SourceConnection
from hudi_flight_tools.ingest.sources.postgres.values import (
    ArrayShapeError,
    ColumnType,
    choose_type,
)

_RESERVED_NAME = re.compile(r"_change$|_hoodie_", re.IGNORECASE)

_LIST_TABLES = """
SELECT c.oid::bigint AS oid, nspname || '.' || relname AS name
FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
WHERE relkind IN ('r', 'p') AND NOT relispartition AND relpersistence <> 't'
    AND nspname !~ '^pg_' AND nspname <> 'information_schema'
"""

# One statement, so that all of it comes from one snapshot. It takes no lock on any table.
_DESCRIBE_TABLES = """
WITH RECURSIVE tree AS (
    SELECT oid AS root, oid, '' AS attachment, true AS began_empty
    FROM pg_class WHERE oid = ANY ('{{{oids}}}'::oid[])
    UNION ALL
    -- ATTACH PARTITION updates the rows of the user's columns, but not those of the system's. So
    -- if one command wrote both, it was CREATE TABLE ... PARTITION OF.
    SELECT root, inhrelid, attachment || '/' || i.xmin, EXISTS (
        SELECT FROM pg_attribute s JOIN pg_attribute u USING (attrelid)
        WHERE attrelid = inhrelid AND s.attnum = -1 AND u.attnum > 0 AND NOT u.attisdropped
            AND u.xmin = s.xmin AND u.cmin = s.cmin
    ) AND began_empty
    FROM tree JOIN pg_inherits i ON inhparent = tree.oid
        JOIN pg_class c ON c.oid = inhrelid AND relispartition
), leaves AS (
    SELECT root, c.oid, attachment, began_empty, relfilenode, relreplident, relpersistence,
        relkind, format('%I.%I', nspname, relname) AS name
    FROM tree JOIN pg_class c USING (oid) JOIN pg_namespace n ON n.oid = relnamespace
    WHERE relkind <> 'p'
), identities AS NOT MATERIALIZED (
    SELECT indrelid, ARRAY(
        SELECT attname::text FROM unnest(indkey) WITH ORDINALITY k (attnum, place)
            JOIN pg_attribute a ON attrelid = indrelid AND a.attnum = k.attnum
        WHERE place <= indnkeyatts ORDER BY place
    ) AS names, coalesce((
        -- REINDEX CONCURRENTLY makes a new index, but keeps the constraint.
        SELECT oid FROM pg_constraint
        WHERE conrelid = indrelid AND conindid = indexrelid AND contype IN ('p', 'u')
    ), indexrelid)::bigint AS key_oid
    FROM pg_index JOIN pg_class c ON c.oid = indrelid
    WHERE indisvalid AND indimmediate
        -- A new partition inherits the primary key, but not the replica identity.
        AND CASE WHEN relreplident = 'i' AND relkind <> 'p' THEN indisreplident
            ELSE indisprimary END
)
SELECT c.oid::bigint AS oid, nspname AS schema, relname AS name, relkind = 'p' AS is_partitioned,
    format('%I.%I', nspname, relname) AS sql_name, relnatts AS last_column,
    quote_ident(current_user) AS role, quote_ident(nspname) AS sql_schema,
    quote_ident(pg_get_userbyid(relowner)) AS owner, pg_has_role(relowner, 'USAGE') AS is_owner,
    has_table_privilege(c.oid, 'SELECT') AS may_read, row_security_active(c.oid) AS hides_rows,
    has_schema_privilege(n.oid, 'USAGE') AS may_use_schema,
    (SELECT names FROM identities WHERE indrelid = c.oid) AS key,
    (SELECT key_oid FROM identities WHERE indrelid = c.oid) AS key_oid,
    (SELECT r.oid || '/' || p.xmin FROM pg_publication_rel r JOIN pg_publication p
        ON p.oid = prpubid WHERE prrelid = c.oid AND pubname = '{publication}') AS membership,
    (SELECT json_agg(json_build_object(
        'number', attnum, 'name', attname, 'type', atttypid::bigint, 'modifier', atttypmod,
        'dimensions', attndims, 'version', a.xmin::text, 'is_generated', attgenerated <> ''
    ) ORDER BY attnum) FROM pg_attribute a
        WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped) AS columns,
    (SELECT json_object_agg(attname, array_to_string(attmissingval, ''))
        FROM leaves JOIN pg_attribute ON attrelid = leaves.oid
        WHERE root = c.oid AND atthasmissing) AS missing_values,
    (SELECT json_agg(json_build_object(
        'oid', l.oid::bigint, 'name', l.name, 'file', l.relfilenode::bigint,
        'attachment', attachment, 'identity', l.relreplident,
        'is_logged', l.relpersistence = 'p' AND l.relkind = 'r',
        'key', (SELECT names FROM identities WHERE indrelid = l.oid),
        'names', ARRAY(
            SELECT attname FROM pg_attribute WHERE attrelid = l.oid AND l.oid <> root
                AND attnum > 0 AND NOT attisdropped AND attgenerated = '' ORDER BY attnum
        ),
        -- One that has had another file may have been filled while it was unlogged.
        'began_empty', began_empty AND l.relfilenode = l.oid
    ) ORDER BY l.oid) FROM leaves l WHERE root = c.oid) AS leaves
FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = ANY ('{{{oids}}}'::oid[])
"""

# The types in use, and those that they are made of, at any depth.
_DESCRIBE_TYPES = """
WITH RECURSIVE made_of AS NOT MATERIALIZED (
    SELECT oid, ARRAY[typbasetype, typelem] || ARRAY(
        SELECT atttypid FROM pg_attribute WHERE attrelid = typrelid AND attnum > 0
        UNION ALL SELECT rngsubtype FROM pg_range r WHERE typtype IN ('r', 'm')
            AND t.oid IN (rngtypid, (to_jsonb(r) ->> 'rngmultitypid')::oid)
    ) AS parts
    FROM pg_type t
), used AS (
    SELECT unnest('{{{oids}}}'::oid[]) AS oid
    UNION
    SELECT unnest(parts) FROM used JOIN made_of USING (oid)
)
SELECT t.oid::bigint AS oid, typtypmod AS modifier, typbasetype::bigint AS base,
    CASE WHEN typnamespace = 'pg_catalog'::regnamespace THEN typname ELSE '' END AS name,
    CASE WHEN typoutput = 'array_out'::regproc AND typdelim = ',' THEN typelem::bigint END AS item,
    ARRAY(
        SELECT replace(typoutput::text, 'varcharout', 'textout')
        UNION ALL SELECT current_setting('lc_monetary') WHERE typoutput = 'cash_out'::regproc
        -- A label's version and a dropped field show a change that has been undone since.
        UNION ALL SELECT e.oid || '/' || e.xmin FROM pg_enum e WHERE enumtypid = t.oid
        UNION ALL SELECT t.oid || array_agg(attisdropped ORDER BY attnum)::text FROM pg_attribute
            WHERE attrelid = typrelid AND attnum > 0 HAVING typrelid <> 0
    ) AS spelling, parts::bigint[]
FROM used JOIN pg_type t USING (oid) JOIN made_of USING (oid)
"""


class UnstorableValueError(IngestError):
    """A column's type cannot hold one of its values."""

    def __init__(self, message: str, column: Column, *, is_type_too_narrow: bool) -> None:
        super().__init__(message)
        self.column = column
        self.is_type_too_narrow = is_type_too_narrow
        """The source's type did not say which digits or dimensions its values would have."""


@dataclass(frozen=True)
class Column:
    """A column of a source table, and the one that stands for it in the copy."""

    number: int
    name: str
    target: str
    type: ColumnType
    is_text: bool
    """It is stored as PostgreSQL's text, in place of the type that it would have."""
    version: str
    """Changes whenever the column is altered."""
    missing_value: str | None
    """What the rows that are older than the column have in it."""
    spelling: list[str]
    """What decides the text of its values: functions, labels, fields and a locale, at any depth."""


@dataclass(frozen=True)
class Partition:
    """A table that holds rows, and under whose OID they are logged. A plain table is its own."""

    oid: int
    file: int
    attachment: str
    """Changes when the partition is detached and attached again."""
    began_empty: bool
    names: list[str] | None = None
    """Its columns, if it has them in another order than its table."""


@dataclass(frozen=True)
class SourceTable:
    """The definition of a source table. The mirror stores the one that its copy has."""

    oid: int
    name: str
    sql_name: str
    target: str
    is_partitioned: bool
    columns: tuple[Column, ...]
    key: tuple[str, ...]
    last_column: int
    """The highest number that a column has had. PostgreSQL never uses one again."""
    generated: tuple[str, ...]
    """The generated columns, which the log lacks and so the copy does too."""
    partitions: tuple[Partition, ...]
    membership: str | None
    """Changes if the table leaves the publication even for a moment, or that is altered."""
    key_oid: int | None = None
    """That of the constraint or the index that keeps the key unique."""

    @classmethod
    def from_json(cls, text: str) -> SourceTable:
        fields = json.loads(text)
        columns = (Column(**one | {"type": ColumnType(**one["type"])}) for one in fields["columns"])
        fields["columns"] = tuple(columns)
        fields["partitions"] = tuple(Partition(**one) for one in fields["partitions"])
        return cls(**fields | {name: tuple(fields[name]) for name in ("key", "generated")})

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @property
    def schema(self) -> pa.Schema:
        return pa.schema([(one.target, one.type.arrow) for one in self.columns])

    @property
    def labelled_schema(self) -> pa.Schema:
        """The schema for a new table, which then also knows its columns by their source names."""
        labels = _choose_labels([(one.number, one.name) for one in self.columns])
        return pa.schema(zip(labels, self.schema.types, strict=True))

    @property
    def target_key(self) -> tuple[str, ...]:
        targets = {one.name: one.target for one in self.columns}
        return tuple(targets[name] for name in self.key)

    def names_in(self, oid: int) -> list[str]:
        """Return the names of the columns, in the order in which a partition's rows have them."""
        return self._own_orders.get(oid) or [one.name for one in self.columns]

    @cached_property
    def _own_orders(self) -> dict[int, list[str] | None]:
        return {one.oid: one.names for one in self.partitions}

    def with_text(self, names: Collection[str]) -> SourceTable:
        """Return the definition in which these columns are stored as text."""
        columns = (
            replace(one, type=ColumnType(), is_text=True) if one.name in names else one
            for one in self.columns
        )
        return replace(self, columns=tuple(columns))

    def with_empty_partitions(self, oids: Collection[int]) -> SourceTable:
        """Return the definition in which these partitions are known to have brought no rows."""
        parts = (replace(p, began_empty=True) if p.oid in oids else p for p in self.partitions)
        return replace(self, partitions=tuple(parts))

    def parse(self, column: Column, text: Array, policy: LossPolicy) -> Array:
        """Convert the text of a column, or raise `UnstorableValueError`."""
        name = f"{self.name}.{column.name}"
        policy = policy.for_column(name, is_key=column.name in self.key)
        try:
            return convert_or_locate(lambda some: column.type.parse(some, policy), text)
        except ValueMismatchError as mismatch:
            value, reason = text.slice(mismatch.row, 1), mismatch.reason
        try:
            column.type.parse(value, policy)
        except ValueError as error:
            is_too_narrow = column.type.exceeds_decimal or isinstance(error, ArrayShapeError)
            reason = str(error)
        else:
            is_too_narrow = False
        raise UnstorableValueError(
            f"cannot store {quote_value(value[0])} in {name}: {reason}. "
            f"To keep the column's values exactly, as text, pass --as-text '{name}'",
            column,
            is_type_too_narrow=is_too_narrow,
        )


@dataclass(frozen=True)
class Catalog:
    """The tables that were asked for, by name, and what keeps any of them from being mirrored."""

    tables: dict[str, SourceTable]
    problems: dict[str, list[str]]
    unsafe: set[int]
    """The tables whose updates and deletes PostgreSQL would refuse if they were published."""


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether a name fits a pattern, in which `*` is any text. The default schema is `public`."""
    whole = (one if "." in one or one == "*" else f"public.{one}" for one in patterns)
    return any(fnmatchcase(name, one.replace("[", "[[]")) for one in whole)


def read_catalog(
    connection: SourceConnection, patterns: Iterable[str], publication: str
) -> Catalog:
    """Describe the tables that match the patterns."""
    listed = connection.execute(_LIST_TABLES).fetchall()
    oids = [row.oid for row in listed if matches(row.name, patterns)]
    return describe_tables(connection, oids, publication)


def describe_tables(connection: SourceConnection, oids: Iterable[int], publication: str) -> Catalog:
    """Describe those of these tables that exist."""

    def query(text: str, numbers: Iterable[int]) -> list[Any]:
        listed = ",".join(map(str, sorted(numbers)))
        return connection.execute(text.format(oids=listed, publication=publication)).fetchall()

    rows = sorted(query(_DESCRIBE_TABLES, oids), key=lambda row: (row.schema, row.name))
    used = {column["type"] for row in rows for column in row.columns or ()}
    types = {row.oid: row for row in query(_DESCRIBE_TYPES, used)}
    catalog = Catalog({}, {}, set())
    tables = [_to_table(row, types) for row in rows]
    targets = Counter(table.target for table in tables)
    for row, table in zip(rows, tables, strict=True):
        if problems := _find_identity_problems(row):
            catalog.unsafe.add(table.oid)
        if (other := catalog.tables.setdefault(table.name, table)) is not table:
            problems.append(
                f"{other.sql_name} and {table.sql_name} are both {table.name} to --tables; "
                "rename one, or leave both out"
            )
        if problems := problems + _find_other_problems(row, table, targets[table.target]):
            catalog.problems.setdefault(table.name, []).extend(problems)
    return catalog


# What a change means for the copy


def why_copy_again(old: SourceTable, new: SourceTable) -> str | None:
    """Say why the log alone cannot bring a copy from one definition to the other, if it cannot."""
    before = {one.number: one for one in old.columns}
    kept = [(before[one.number], one) for one in new.columns if one.number in before]
    added = [one for one in new.columns if one.number not in before]
    old_files, new_files = ({one.oid: one.file for one in t.partitions} for t in (old, new))
    old_parts, new_parts = ({one.oid: one.attachment for one in t.partitions} for t in (old, new))
    is_altered = bool(added) or any(was.version != now.version for was, now in kept)
    reasons = {
        "it was created anew": old.oid != new.oid,
        "it was out of the publication": old.membership != new.membership,
        "its key has changed": old.key != new.key,
        "it may have had no key for a while": old.key_oid != new.key_oid,
        "a column was renamed": any((a.name, a.target) != (b.name, b.target) for a, b in kept),
        # The log has only names, so each must have meant one column all along.
        "columns were both dropped and added": (
            [one.number for one in added] != list(range(old.last_column + 1, new.last_column + 1))
            or any(a.name == b.name or a.target == b.target for a in old.columns for b in added)
        ),
        "the type of a column has changed": any(
            (was.type.name, was.type.is_array) != (now.type.name, now.type.is_array)
            or not set(was.spelling) <= set(now.spelling)
            for was, now in kept
        ),
        "a partition was dropped or detached": not old_parts.items() <= new_parts.items(),
        "a partition was attached": any(
            one.oid not in old_parts and not one.began_empty for one in new.partitions
        ),
        # A partition can be unlogged for a while, of which a new file is the only trace. A
        # TRUNCATE in the log would not explain that file, since such a load often follows one.
        "a partition was truncated, rewritten or unlogged": (
            new.is_partitioned and not old_files.items() <= new_files.items()
        ),
        # TRUNCATE and VACUUM FULL make new files too, but alter no column.
        "ALTER TABLE may have rewritten its rows": is_altered and old_files != new_files,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def is_equivalent(old: SourceTable, new: SourceTable) -> bool:
    """Whether a copy needs no change at all to go from one definition to the other."""
    return old == new or (old.schema == new.schema and why_copy_again(old, new) is None)


# From the catalog's rows


def _to_table(row: Any, types: Mapping[int, Any]) -> SourceTable:
    key = tuple(row.key or ())
    logged = [one for one in row.columns or () if not one["is_generated"]]
    labels = _choose_labels([(one["number"], one["name"]) for one in logged])
    targets = name_columns(pa.schema([(label, pa.string()) for label in labels])).names
    columns = []
    for one, target in zip(logged, targets, strict=True):
        kind, spelling = _resolve_type(one, types)
        columns.append(
            Column(
                number=one["number"],
                name=one["name"],
                target=target,
                type=kind.for_key() if one["name"] in key else kind,
                is_text=False,
                version=one["version"],
                missing_value=(row.missing_values or {}).get(one["name"]),
                spelling=spelling,
            )
        )
    names = [one.name for one in columns]
    partitions = (
        Partition(
            oid=one["oid"],
            file=one["file"],
            attachment=one["attachment"],
            began_empty=one["began_empty"],
            names=None if one["names"] in ([], names) else one["names"],
        )
        for one in row.leaves or ()
    )
    return SourceTable(
        oid=row.oid,
        name=f"{row.schema}.{row.name}",
        sql_name=row.sql_name,
        target=f"{_to_table_name(row.schema)}.{_to_table_name(row.name)}",
        is_partitioned=row.is_partitioned,
        columns=tuple(columns),
        key=key,
        last_column=row.last_column,
        generated=tuple(one["name"] for one in row.columns or () if one["is_generated"]),
        partitions=tuple(partitions),
        membership=row.membership,
        key_oid=row.key_oid,
    )


def _resolve_type(column: Any, types: Mapping[int, Any]) -> tuple[ColumnType, list[str]]:
    """Look through domains and arrays to a column's own type. Also return its spelling."""
    kind, modifier, depth = types.get(column["type"]), column["modifier"], 0
    while kind and (kind.base or kind.item):
        depth += not kind.base
        modifier = max(modifier, kind.modifier)
        kind = types.get(kind.base or kind.item)
    spelling = sorted(_collect_spelling(kind, types)) if kind else []
    if not kind or depth > 1 or column["dimensions"] > 1:
        return ColumnType(), spelling
    return choose_type(kind.name, modifier, is_array=depth == 1), spelling


def _collect_spelling(kind: Any, types: Mapping[int, Any]) -> set[str]:
    parts = (types[oid] for oid in set(kind.parts) if oid in types)
    return set(kind.spelling).union(*(_collect_spelling(part, types) for part in parts))


def _choose_labels(columns: list[tuple[int, str]]) -> list[str]:
    """Change the names that Hudi keeps for itself, and those that differ only by case."""
    labels: dict[str, str] = {}
    for number, name in columns:
        label = f"source{name}" if _RESERVED_NAME.match(name) else name
        while label.lower() in labels:
            label = f"{label}_{number}"
        labels[label.lower()] = label
    return list(labels.values())


def _to_table_name(name: str) -> str:
    return name if re.fullmatch(r"\w[\w-]*", name) else to_storable_name(name) or "_"


def _find_identity_problems(row: Any) -> list[str]:
    """PostgreSQL refuses to update a published table unless it can log which row is meant."""
    if row.is_partitioned and not row.key:  # its next partition would have no identity
        return [
            f"{row.sql_name} is partitioned and has no primary key; "
            f"run ALTER TABLE {row.sql_name} ADD PRIMARY KEY (...);"
        ]
    problems = []
    for leaf in row.leaves or ():
        has_key = leaf["identity"] != "n" and leaf["key"] and set(leaf["key"]) == set(row.key or ())
        if leaf["identity"] != "f" and not has_key:
            problems.append(
                f"{leaf['name']} has no replica identity, so publishing it would make its updates "
                f"fail; give it a primary key, or run ALTER TABLE {leaf['name']} "
                "REPLICA IDENTITY FULL;"
            )
    return problems


def _find_other_problems(row: Any, table: SourceTable, num_namesakes: int) -> list[str]:
    name, role, leave_out = row.sql_name, row.role, "leave it out of --tables"
    checks = {
        f"the user does not own {name}; run GRANT {row.owner} TO {role};": row.is_owner,
        f"the user may not read {name}; run GRANT SELECT ON {name} TO {role};": row.may_read,
        f"the user may not use the schema of {name}; "
        f"run GRANT USAGE ON SCHEMA {row.sql_schema} TO {role};": row.may_use_schema,
        f"a policy hides rows of {name}; run ALTER ROLE {role} BYPASSRLS;": not row.hides_rows,
        f'{name} and another table would both be "{table.target}"; {leave_out}': num_namesakes == 1,
        f"{name} has no columns; {leave_out}": bool(table.columns),
        f"the key of {name} has a generated column, which the log lacks; {leave_out}": (
            set(table.key).isdisjoint(table.generated)
        ),
    }
    for leaf in row.leaves or ():
        remedy = f"run ALTER TABLE {leaf['name']} SET LOGGED; or {leave_out}"
        checks[f"the changes of {leaf['name']} are not logged; {remedy}"] = leaf["is_logged"]
    return [problem for problem, holds in checks.items() if not holds]
