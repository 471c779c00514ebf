"""The table that a statement changes, and how values become those of its columns."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

import pyarrow as pa
from sqlglot import exp

from hudi_flight_engine import WriteResult
from hudi_flight_engine.errors import InvalidRequestError, SchemaMismatchError, did_you_mean
from hudi_flight_engine.spi import META_COLUMNS, TableSchema, Write, reconcile_write_schema
from hudi_flight_server.core.auth import Role
from hudi_flight_server.sql.dml.trees import allow_only
from hudi_flight_server.sql.execution import Execution
from hudi_flight_server.sql.query import max_duckdb_bytes
from hudi_flight_server.sql.syntax import ASSIGNED_TO, to_sql_type
from hudi_flight_server.sql.tables import StatementTables, TableRead, to_table_name

Path = tuple[str, ...]


@dataclass(frozen=True)
class Offer:
    """Values of some type, for a column or a field in it."""

    path: Path
    type: pa.DataType
    may_widen: bool
    """True for a source's column. The type of a literal or a sum is an accident."""


class TargetTable:
    """As of the snapshot that the execution has pinned."""

    def __init__(self, execution: Execution, name: str) -> None:
        self.execution = execution
        self.name = name
        self._snapshot = execution.tables.snapshot(TableRead(name)).whole.plan.snapshot
        self.config = self._snapshot.config
        self.schema = self._snapshot.schema.arrow
        self.grows = self.config.schema_strategy == "merge"

    def path_of(self, parts: Sequence[str], *, may_be_new: bool) -> Path:
        """In the table's own spelling."""
        if parts[0].lower() in META_COLUMNS:
            raise InvalidRequestError(f'the meta column "{parts[0]}" cannot be set')
        path: Path = ()
        for part in parts:
            parent = type_at_path(self.schema, path)
            names = [field.name for field in parent] if isinstance(parent, pa.StructType) else []
            known = spelling(part, names)
            if known is None and not (names and may_be_new and self.grows):
                advice = did_you_mean(part, names) or "; ALTER TABLE adds columns"
                dotted = ".".join([*path, part])
                raise SchemaMismatchError(f'"{self.name}" has no column "{dotted}"{advice}')
            path = (*path, known or part)
        return path

    def fitted(self, offers: Iterable[Offer]) -> TableSchema:
        """The schema to write them under, by the table's strategy."""
        sent: dict[Path, pa.DataType] = {}
        for offer in offers:
            own = type_at_path(self.schema, offer.path)
            if offer.may_widen:
                sent[offer.path] = offer.type
            elif own is None or pa.types.is_nested(own):
                sent.setdefault(offer.path, offer.type)
        return reconcile_write_schema(self._snapshot, pa.schema(_fields(sent)), None, False).schema


def table_name(execution: Execution, reference: exp.Expr, *clauses: str) -> str:
    if not isinstance(reference, exp.Table):
        raise InvalidRequestError("expected the name of the table to change")
    if reference.args.get("version") or reference.args.get("when"):
        raise InvalidRequestError("the past of a table cannot be changed; leave AS OF out")
    allow_only(reference, "a changed table", "this", "db", "catalog", "alias", *clauses)
    if reference.alias_column_names:
        raise InvalidRequestError("the columns of a changed table cannot have aliases")
    name = execution.tables.find(to_table_name(reference))
    execution.tables.session.require(Role.WRITE, name)  # before its query is run
    return name


def write_derived(
    execution: Execution, name: str, derive: Callable[[TargetTable, ExitStack], Write]
) -> WriteResult:
    """`derive` runs in each attempt. What it puts on the stack lasts until that is over."""

    def attempt(part: str) -> Write:
        resources.close()
        tables = StatementTables(execution.tables.session)
        tables.parts[TableRead(name).key] = part
        write = derive(TargetTable(replace(execution, tables=tables), name), resources)
        execution.cancellation.check()
        return write

    request = execution.request
    needed = max_duckdb_bytes(execution.tables.session.runtime.memory)
    with ExitStack() as resources, execution.tables.changing(name) as table:
        return table.write_derived(
            attempt, needed_bytes=needed, request_id=request.id, fingerprint=request.fingerprint
        )


def assigned(value: exp.Expr, type: pa.DataType | None, schema: pa.Schema, path: Path) -> exp.Expr:
    """The value in the type of a column or field. The query fails if that would change it."""
    to = type_at_path(schema, path)
    if to is None or to in (type, pa.null()):
        return value
    cast = exp.Cast(this=value, to=to_sql_type(to))
    cast.meta[ASSIGNED_TO] = ".".join(path)
    return cast


def spelling(name: str, names: Sequence[str]) -> str | None:
    """Case is ignored unless it tells two names apart."""
    return name if name in names else next((n for n in names if n.lower() == name.lower()), None)


def type_at_path(schema: pa.Schema, path: Path) -> pa.DataType | None:
    found: pa.DataType = pa.struct(list(schema))
    for name in path:
        if not isinstance(found, pa.StructType) or found.get_field_index(name) < 0:
            return None
        found = found.field(name).type
    return found


def _fields(types: dict[Path, pa.DataType]) -> "list[pa.Field[pa.DataType]]":
    fields = []
    for name in dict.fromkeys(path[0] for path in types):
        inner = {path[1:]: type for path, type in types.items() if path[0] == name}
        fields.append(pa.field(name, inner[()] if () in inner else pa.struct(_fields(inner))))
    return fields
