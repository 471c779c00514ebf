"""The parser for the statements that define tables, and for SHOW CREATE TABLE and CALL.

sqlglot reads those only in part, or changes them as it reads. Its DuckDB parser reads all else.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, ClassVar, TypeVar

from sqlglot import TokenType, exp
from sqlglot.parsers.duckdb import DuckDBParser

from hudi_flight.protocol.requests import AlterTableRequest, ColumnSpec
from hudi_flight_engine.errors import InvalidRequestError, UnsupportedError

Item = TypeVar("Item")

IS_TEMPORARY = "temporary"
"""Marks the tree of a CREATE TEMPORARY TABLE."""

_TEMPORARY = ("TEMP", "TEMPORARY", "LOCAL TEMP", "LOCAL TEMPORARY")
_AFTER_A_TYPE = frozenset(
    {"AFTER", "CHECK", "COLLATE", "COMMENT", "CONSTRAINT", "DEFAULT", "FIRST", "GENERATED"}
    | {"NOT", "NULL", "PRIMARY KEY", "REFERENCES", "UNIQUE", "USING"}
)
_OPENING = (TokenType.L_PAREN, TokenType.LT, TokenType.L_BRACKET)
_CLOSING = (TokenType.R_PAREN, TokenType.GT, TokenType.R_BRACKET)
_ENDS_OF_A_TYPE = (TokenType.COMMA, TokenType.R_PAREN)
_NESTING = {TokenType.L_PAREN: 1, TokenType.CASE: 1, TokenType.R_PAREN: -1, TokenType.END: -1}
_PROPERTIES = ("TBLPROPERTIES", "PROPERTIES", "OPTIONS")
COMMENT = "comment"
"""The property by which Spark's SQL sets the comment of a table."""
_ARROWS = (TokenType.FARROW, TokenType.COLON_EQ, TokenType.EQ)


@dataclass
class CreateClauses:
    """What a CREATE TABLE says about its table."""

    or_replace: bool = False
    if_not_exists: bool = False
    columns: list[ColumnSpec] = field(default_factory=list)
    comment: str | None = None
    settings: list[tuple[str, str]] = field(default_factory=list)
    """The properties as written, and the clauses that a property could stand for."""
    has_primary_key: bool = False
    """Whether the key is SQL's constraint, and not only Hudi's property."""


class Create(exp.Expression):
    """A CREATE TABLE, with its `CreateClauses` in `meta["definition"]`."""

    arg_types: ClassVar = {"this": True, "expression": False}


class Alter(exp.Expression):
    """An ALTER TABLE or a COMMENT ON, with its `AlterTableRequest` in `meta["request"]`.

    The request names no table, and has the table's comment as the property `COMMENT`.
    """

    arg_types: ClassVar = {"this": True}


class Rename(exp.Expression):
    """An ALTER TABLE … RENAME TO."""

    arg_types: ClassVar = {"this": True, "to": True}


class DropPartition(exp.Expression):
    """An ALTER TABLE … DROP PARTITION, with an `exp.Partition` for each that it names."""

    arg_types: ClassVar = {"this": True, "expressions": True, "exists": False}


class Undrop(exp.Expression):
    """An UNDROP TABLE, and the new name that its AS gives."""

    arg_types: ClassVar = {"this": True, "to": False}


class ShowCreate(exp.Expression):
    """A SHOW CREATE TABLE."""

    arg_types: ClassVar = {"this": True}


class CallProcedure(exp.Expression):
    """A CALL of a procedure, with its arguments."""

    arg_types: ClassVar = {"this": True, "expressions": False}


class Grammar(DuckDBParser):
    """The parser of all statements. Each method reads one piece of syntax, as in sqlglot."""

    def _parse_statement(self) -> exp.Expr | None:
        if not self._curr:
            return None
        for replacing, temporary in product(("", "OR REPLACE"), ("", *_TEMPORARY)):
            if self._match_text_seq("CREATE", *replacing.split(), *temporary.split(), "TABLE"):
                tree = self._read_create(CreateClauses(or_replace=bool(replacing)))
                tree.meta[IS_TEMPORARY] = bool(temporary)
                return tree
        if self._match_text_seq("ALTER", "TABLE"):
            return self._read_alter()
        if self._match_text_seq("COMMENT", "ON", "TABLE"):
            return self._read_table_comment()
        if self._match_text_seq("COMMENT", "ON", "COLUMN"):
            return self._read_column_comment()
        if self._match_text_seq("UNDROP", "TABLE"):
            table = self._parse_table_parts(schema=True)
            has_new_name = self._match_text_seq("AS")
            return Undrop(
                this=table, to=self._parse_table_parts(schema=True) if has_new_name else None
            )
        if self._match_text_seq("CALL"):
            return self._read_call()
        if self._match_text_seq("SHOW", "CREATE", "TABLE"):
            return ShowCreate(this=self._parse_table_parts(schema=True))
        return super()._parse_statement()

    # CREATE TABLE

    def _read_create(self, definition: CreateClauses) -> Create:
        definition.if_not_exists = self._match_text_seq("IF", "NOT", "EXISTS")
        if definition.if_not_exists and definition.or_replace:
            raise InvalidRequestError("OR REPLACE does not go with IF NOT EXISTS")
        tree = Create(this=self._parse_table_parts(schema=True))
        if self._is_at(TokenType.L_PAREN):
            self._read_list(lambda: self._read_table_element(definition))
        while self._curr and not self._match_text_seq("AS"):
            self._read_table_clause(definition)
        if self._prev.token_type == TokenType.ALIAS:
            query = self._parse_statement()
            if not isinstance(query, exp.Query | exp.Values):
                self.raise_error("expected a query")
            tree.set("expression", query)
        tree.meta["definition"] = definition
        return tree

    def _read_table_element(self, definition: CreateClauses) -> None:
        """Read a column or a PRIMARY KEY."""
        if self._match_text_seq("CONSTRAINT"):
            self._read_name()
        if self._read_primary_key(definition):
            return
        name = self._read_name()
        column = self._read_attributes(ColumnSpec(name=name, type=self._read_type()))
        if self._match(TokenType.PRIMARY_KEY):
            self._match_text_seq("NOT", "ENFORCED")
            definition.settings.append(("key", name))
            definition.has_primary_key = True
        definition.columns.append(self._read_attributes(column))
        if self._curr and self._curr.token_type not in _ENDS_OF_A_TYPE:
            raise UnsupportedError(
                f'{self._curr.text.upper()[:20]} on the column "{name}" is not supported; '
                "use only NOT NULL, DEFAULT, COMMENT and PRIMARY KEY"
            )

    def _read_primary_key(self, definition: CreateClauses) -> bool:
        if not self._match(TokenType.PRIMARY_KEY):
            return False
        definition.settings.append(("key", ",".join(self._read_list(self._read_dotted_name))))
        definition.has_primary_key = True
        self._match_text_seq("NOT", "ENFORCED")
        return True

    def _read_table_clause(self, definition: CreateClauses) -> None:
        if self._match_text_seq("USING"):
            if (format := self._read_dotted_name()).lower() not in ("hudi", "org.apache.hudi"):
                raise UnsupportedError(
                    f"USING {format} is not supported, as all tables are Hudi's; leave it out"
                )
        elif self._match_text_seq("PARTITIONED", "BY") or self._match(TokenType.PARTITION_BY):
            names = self._read_list(lambda: self._read_partition_column(definition))
            definition.settings.append(("partition_by", ",".join(names)))
        elif self._match_texts((*_PROPERTIES, "WITH")):
            for name, value in self._read_list(self._read_property):
                if name == COMMENT:
                    definition.comment = value
                else:
                    definition.settings.append((name, value))
        elif self._match_text_seq("ON", "COMMIT"):
            if not self._match_text_seq("PRESERVE", "ROWS"):
                raise UnsupportedError("a commit cannot empty or drop a table; leave ON COMMIT out")
        elif self._match_text_seq("LOCATION"):
            raise UnsupportedError(
                "LOCATION is not supported, since a table is made in the warehouse under its name; "
                "leave it out, or mount the folder with --table"
            )
        elif self._match_text_seq("COMMENT"):
            definition.comment = self._read_comment()
        elif not self._read_primary_key(definition):
            self.raise_error("expected a clause of CREATE TABLE")

    def _read_partition_column(self, definition: CreateClauses) -> str:
        name = self._read_dotted_name()
        if self._is_at(TokenType.L_PAREN):
            raise UnsupportedError(
                f"partitioning by {name}() is not supported; partition by a column that holds it"
            )
        if type := self._read_type():
            definition.columns.append(self._read_attributes(ColumnSpec(name=name, type=type)))
        return name

    # ALTER TABLE

    def _read_alter(self) -> Alter | Rename | DropPartition:
        table = self._parse_table_parts(schema=True)
        if self._match_text_seq("RENAME", "TO"):
            return Rename(this=table, to=self._parse_table_parts(schema=True))
        if self._match_text_seq("DROP", "PARTITION"):
            return DropPartition(this=table, expressions=self._read_partitions())
        if self._match_text_seq("DROP", "IF", "EXISTS", "PARTITION"):
            return DropPartition(this=table, expressions=self._read_partitions(), exists=True)
        request = AlterTableRequest(table="")
        self._read_alteration(request)
        while self._match(TokenType.COMMA):
            self._read_alteration(request)
        return _alter(table, request)

    def _read_partitions(self) -> list[exp.Partition]:
        partitions: list[exp.Partition] = []
        while not partitions or self._match_text_seq(",", "PARTITION"):
            partitions.append(exp.Partition(expressions=self._read_list(self._parse_disjunction)))
        return partitions

    def _read_alteration(self, request: AlterTableRequest) -> None:
        if self._match_text_seq("COMMENT") or self._match_text_seq("SET", "COMMENT"):
            request.properties[COMMENT] = self._read_comment()
        elif self._match_text_seq("SET"):
            self._match_texts(_PROPERTIES)
            request.properties.update(self._read_list(self._read_property))
        elif self._match_texts(("UNSET", "RESET")):
            self._match_texts(_PROPERTIES)
            self._match_text_seq("IF", "EXISTS")
            request.properties.update(dict.fromkeys(self._read_list(self._read_dotted_name)))
        elif self._match_text_seq("RENAME", "TO"):
            raise UnsupportedError(
                "RENAME TO together with other changes is not supported; give it its own statement"
            )
        elif self._match_texts(("ADD", "DROP", "RENAME", "ALTER")):
            verb = self._prev.text.upper()
            if self._match_text_seq("PARTITION"):
                raise UnsupportedError(
                    f"{verb} PARTITION is not supported here; write rows to add a partition, and "
                    "give DROP PARTITION a statement of its own"
                )
            if self._match_texts(("CONSTRAINT", "PRIMARY KEY")):
                raise UnsupportedError(
                    f"{verb} {self._prev.text.upper()} is not supported; use ALTER COLUMN for "
                    "NOT NULL, and CREATE OR REPLACE TABLE for another key"
                )
            self._match_texts(("COLUMN", "COLUMNS"))
            if self._match_text_seq("IF", "NOT", "EXISTS") or self._match_text_seq("IF", "EXISTS"):
                raise UnsupportedError(
                    f"{verb} COLUMN with IF is not supported; check with DESCRIBE first"
                )
            if self._is_at(TokenType.L_PAREN):
                self._read_list(lambda: self._read_column_change(verb, request))
            else:
                self._read_column_change(verb, request)
        else:
            self.raise_error("expected ADD, DROP, RENAME, ALTER, SET or UNSET")

    def _read_column_change(self, verb: str, request: AlterTableRequest) -> None:
        name = self._read_dotted_name()
        if verb == "DROP":
            request.drop.append(name)
            self._match_texts(("CASCADE", "RESTRICT"))
        elif verb == "RENAME":
            self._expect("TO")
            _put_once(request.rename, name, self._read_dotted_name())
        elif verb == "ADD":
            request.add.append(self._read_attributes(ColumnSpec(name=name, type=self._read_type())))
            self._read_position(name, request)
        else:
            self._read_alter_column(name, request)

    def _read_alter_column(self, name: str, request: AlterTableRequest) -> None:
        if self._match_text_seq("TYPE") or self._match_text_seq("SET", "DATA", "TYPE"):
            _put_once(request.retype, name, self._read_type())
        elif self._match_text_seq("SET", "NOT", "NULL"):
            _put_once(request.not_null, name, True)
        elif self._match_text_seq("DROP", "NOT", "NULL"):
            _put_once(request.not_null, name, False)
        elif self._match_text_seq("SET", "DEFAULT"):
            _put_once(request.defaults, name, self._read_default())
        elif self._match_text_seq("DROP", "DEFAULT"):
            _put_once(request.defaults, name, None)
        elif self._match_text_seq("COMMENT"):
            _put_once(request.comments, name, self._read_comment())
        elif not self._read_position(name, request):
            raise UnsupportedError(
                "this form of ALTER COLUMN is not supported; use TYPE, FIRST, AFTER, COMMENT, or "
                "SET or DROP with NOT NULL or DEFAULT"
            )

    def _read_position(self, name: str, request: AlterTableRequest) -> bool:
        if not self._match_texts(("FIRST", "AFTER")):
            return False
        is_first = self._prev.text.upper() == "FIRST"
        _put_once(request.move, name, None if is_first else self._read_dotted_name())
        return True

    # COMMENT ON

    def _read_table_comment(self) -> Alter:
        table = self._parse_table_parts(schema=True)
        self._expect("IS")
        return _alter(
            table, AlterTableRequest(table="", properties={COMMENT: self._read_comment()})
        )

    def _read_column_comment(self) -> Alter:
        *table, column = self._read_name_parts()
        if not table:
            self.raise_error("expected table.column")
        self._expect("IS")
        parts = [exp.to_identifier(part, quoted=True) for part in table]
        names = parts if len(parts) < 4 else [*parts[:2], exp.Dot.build(parts[2:])]
        reference = exp.Table(**dict(zip(("this", "db", "catalog"), names[::-1], strict=False)))
        return _alter(
            reference, AlterTableRequest(table="", comments={column: self._read_comment()})
        )

    # CALL

    def _read_call(self) -> CallProcedure:
        tree = CallProcedure(this=exp.Var(this=self._read_name().lower()))
        if not self._match_pair(TokenType.L_PAREN, TokenType.R_PAREN):
            tree.set("expressions", self._read_list(self._read_argument))
        return tree

    def _read_argument(self) -> exp.Expr | None:
        name = None
        if self._next and self._next.token_type in _ARROWS:
            name = self._read_name().lower()
            self._advance()
        if (value := self._parse_disjunction()) is None:
            self.raise_error("expected a value")
        return exp.Kwarg(this=exp.Var(this=name), expression=value) if name else value

    # Names, types and properties

    def _expect(self, *words: str) -> None:
        if not self._match_text_seq(*words):
            self.raise_error(f"expected {' '.join(words)}")

    def _read_list(self, read: Callable[[], Item]) -> list[Item]:
        """Read a list in parentheses."""
        self._expect("(")
        items = [read()]
        while self._match(TokenType.COMMA):
            items.append(read())
        self._expect(")")
        return items

    def _is_at(self, kind: TokenType) -> bool:
        return bool(self._curr) and self._curr.token_type == kind

    def _read_name(self) -> str:
        token = self._curr
        is_quoted = self._is_at(TokenType.IDENTIFIER) or self._is_at(TokenType.STRING)
        if not token or not (is_quoted or token.text.isidentifier()):
            self.raise_error("expected a name")
        self._advance()
        return token.text

    def _read_dotted_name(self) -> str:
        return ".".join(self._read_name_parts())

    def _read_name_parts(self) -> list[str]:
        parts = [self._read_name()]
        while self._match(TokenType.DOT):
            parts.append(self._read_name())
        return parts

    def _read_type(self) -> str:
        """Read a type as text for the engine to parse. `STRUCT(a INT)` gets angle brackets."""
        words: list[str] = []
        closers: list[str] = []
        while token := self._curr:
            kind, word = token.token_type, token.text
            if kind == TokenType.IDENTIFIER:
                word = "`" + word.replace("`", "``") + "`"
            elif not closers and (kind in _ENDS_OF_A_TYPE or word.upper() in _AFTER_A_TYPE):
                break
            elif kind == TokenType.L_PAREN and words and words[-1].upper() in ("STRUCT", "MAP"):
                word = "<"
            if kind in _OPENING:
                closers.append({"<": ">", "(": ")", "[": "]"}[word])
            elif kind in _CLOSING and closers:
                word = closers.pop()
            words.append(word)
            self._advance()
        return " ".join(words)

    def _read_attributes(self, column: ColumnSpec) -> ColumnSpec:
        """Read any NOT NULL, DEFAULT and COMMENT after a column's type."""
        while True:
            if self._match_text_seq("NOT", "NULL"):
                column = replace(column, not_null=True)
            elif self._match_text_seq("DEFAULT"):
                column = replace(column, default=self._read_default())
            elif self._match_text_seq("COMMENT"):
                column = replace(column, comment=self._read_comment())
            elif not self._match(TokenType.NULL):
                return column

    def _read_default(self) -> str | None:
        """Read an expression as it was written, for the engine to parse. NULL is no default."""
        first, depth = self._curr, 0
        if not first or first.token_type in _ENDS_OF_A_TYPE:
            self.raise_error("expected a value")
        while token := self._curr:
            is_end = token.token_type in _ENDS_OF_A_TYPE or self._match_texts(_AFTER_A_TYPE, False)
            if is_end and not depth and token is not first:
                break
            depth += _NESTING.get(token.token_type, 0)
            self._advance()
        text = self._find_sql(first, self._prev)
        return None if text.upper() == "NULL" else text

    def _read_comment(self) -> str | None:
        """Read the text of a comment, or NULL for none."""
        self._match(TokenType.EQ)
        if self._match(TokenType.NULL):
            return None
        if not self._match_set((TokenType.STRING, TokenType.HEREDOC_STRING)):
            self.raise_error("expected a string")
        return self._prev.text

    def _read_property(self) -> tuple[str, str]:
        """Read a name and a value. A list of values is joined by commas, as Hudi keeps it."""
        name = self._read_dotted_name()
        self._match(TokenType.EQ)
        value = self._parse_disjunction()
        items = value.expressions if isinstance(value, exp.Array | exp.Tuple) else [value]
        return name, ",".join(_constant_text(name, item) for item in items)


def _alter(table: exp.Expr | None, request: AlterTableRequest) -> Alter:
    tree = Alter(this=table)
    tree.meta["request"] = request
    return tree


def _constant_text(name: str, value: exp.Expr | None) -> str:
    if isinstance(value, exp.Boolean):
        return str(value.this).lower()
    if isinstance(value, exp.Neg) and value.this.is_number:
        return f"-{value.this.name}"
    if isinstance(value, exp.Literal) or (isinstance(value, exp.Column) and not value.table):
        return value.name
    raise InvalidRequestError(f'the property "{name}" needs a string, a number or a boolean')


def _put_once(changes: dict[str, Any], name: str, value: object) -> None:
    if name in changes:
        raise InvalidRequestError(f'the column "{name}" is changed twice')
    changes[name] = value
