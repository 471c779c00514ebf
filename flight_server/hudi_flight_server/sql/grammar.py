"""The parser for CREATE TABLE, ALTER TABLE and CALL."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

from sqlglot import TokenType, exp
from sqlglot.parsers.duckdb import DuckDBParser

from hudi_flight.protocol.requests import AlterTableRequest, ColumnSpec
from hudi_flight_engine.errors import InvalidRequestError, UnsupportedError

Item = TypeVar("Item")

_AFTER_A_TYPE = frozenset(
    {"AFTER", "CHECK", "COLLATE", "COMMENT", "CONSTRAINT", "DEFAULT", "FIRST", "GENERATED"}
    | {"NOT", "NULL", "PRIMARY KEY", "REFERENCES", "UNIQUE", "USING"}
)
_OPENING = (TokenType.L_PAREN, TokenType.LT, TokenType.L_BRACKET)
_CLOSING = (TokenType.R_PAREN, TokenType.GT, TokenType.R_BRACKET)
_ENDS_OF_A_TYPE = (TokenType.COMMA, TokenType.R_PAREN)


class Pieces(DuckDBParser):
    def _expect(self, *words: str) -> None:
        if not self._match_text_seq(*words):
            self.raise_error(f"expected {' '.join(words)}")

    def _list_of(self, read: Callable[[], Item]) -> list[Item]:
        """In parentheses."""
        self._expect("(")
        items = [read()]
        while self._match(TokenType.COMMA):
            items.append(read())
        self._expect(")")
        return items

    def _is_at(self, kind: TokenType) -> bool:
        return bool(self._curr) and self._curr.token_type == kind

    def _word(self) -> str:
        token = self._curr
        is_quoted = self._is_at(TokenType.IDENTIFIER) or self._is_at(TokenType.STRING)
        if not token or not (is_quoted or token.text.isidentifier()):
            self.raise_error("expected a name")
        self._advance()
        return token.text

    def _dotted_name(self) -> str:
        parts = [self._word()]
        while self._match(TokenType.DOT):
            parts.append(self._word())
        return ".".join(parts)

    def _type_text(self) -> str:
        """For the engine, which reads types as `create_table` does. `STRUCT(a INT)` gets angles."""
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

    def _skip_comment(self) -> None:
        """It is not stored."""
        if self._match_text_seq("COMMENT") and not self._match(TokenType.STRING):
            self.raise_error("expected a string")

    def _property(self) -> tuple[str, str]:
        """A list of values is joined by commas, as Hudi keeps it."""
        name = self._dotted_name()
        self._match(TokenType.EQ)
        value = self._parse_disjunction()
        items = value.expressions if isinstance(value, exp.Array | exp.Tuple) else [value]
        return name, ",".join(_constant_text(name, item) for item in items)


def _constant_text(name: str, value: exp.Expr | None) -> str:
    if isinstance(value, exp.Boolean):
        return str(value.this).lower()
    if isinstance(value, exp.Neg) and value.this.is_number:
        return f"-{value.this.name}"
    if isinstance(value, exp.Literal) or (isinstance(value, exp.Column) and not value.table):
        return value.name
    raise InvalidRequestError(f'the property "{name}" needs a string, a number or a boolean')


_PROPERTIES = ("TBLPROPERTIES", "PROPERTIES", "OPTIONS")
_ARROWS = (TokenType.FARROW, TokenType.COLON_EQ, TokenType.EQ)


@dataclass
class Definition:
    if_not_exists: bool = False
    columns: list[ColumnSpec] = field(default_factory=list)
    required: set[str] = field(default_factory=set)
    settings: list[tuple[str, str]] = field(default_factory=list)
    """The properties as written, and the clauses that a property could stand for."""
    has_primary_key: bool = False
    """Whether the key is SQL's constraint, and not only Hudi's property."""


class Create(exp.Expression):
    """With a `Definition` in `meta["definition"]`."""

    arg_types: ClassVar = {"this": True, "expression": False}


class Alter(exp.Expression):
    """With an `AlterTable` that names no table in `meta["request"]`."""

    arg_types: ClassVar = {"this": True}


class ShowCreate(exp.Expression):
    arg_types: ClassVar = {"this": True}


class CallProcedure(exp.Expression):
    arg_types: ClassVar = {"this": True, "expressions": False}


class Grammar(Pieces):
    def _parse_statement(self) -> exp.Expr | None:
        if not self._curr:
            return None
        if self._match_text_seq("CREATE", "TABLE"):
            return self._create()
        if self._match_text_seq("ALTER", "TABLE"):
            return self._alter()
        if self._match_text_seq("CALL"):
            return self._call()
        if self._match_text_seq("SHOW", "CREATE", "TABLE"):
            return ShowCreate(this=self._parse_table_parts(schema=True))
        return super()._parse_statement()

    def _create(self) -> Create:
        definition = Definition(self._match_text_seq("IF", "NOT", "EXISTS"))
        tree = Create(this=self._parse_table_parts(schema=True))
        if self._is_at(TokenType.L_PAREN):
            self._list_of(lambda: self._element(definition))
        while self._curr and not self._match_text_seq("AS"):
            self._table_clause(definition)
        if self._prev.token_type == TokenType.ALIAS:
            query = self._parse_statement()
            if not isinstance(query, exp.Query | exp.Values):
                self.raise_error("expected a query")
            tree.set("expression", query)
        tree.meta["definition"] = definition
        return tree

    def _element(self, definition: Definition) -> None:
        if self._match_text_seq("CONSTRAINT"):
            self._word()
        if self._primary_key(definition):
            return
        name = self._word()
        definition.columns.append(ColumnSpec(name=name, type=self._type_text()))
        while self._curr and self._curr.token_type not in (TokenType.COMMA, TokenType.R_PAREN):
            if self._match_text_seq("NOT", "NULL"):
                definition.required.add(name)
            elif self._match(TokenType.PRIMARY_KEY):
                self._match_text_seq("NOT", "ENFORCED")
                definition.settings.append(("key", name))
                definition.has_primary_key = True
            elif self._match_text_seq("COMMENT", advance=False):
                self._skip_comment()
            elif not self._match(TokenType.NULL):
                raise UnsupportedError(f'{self._curr.text.upper()[:20]} on the column "{name}"')

    def _primary_key(self, definition: Definition) -> bool:
        if not self._match(TokenType.PRIMARY_KEY):
            return False
        definition.settings.append(("key", ",".join(self._list_of(self._dotted_name))))
        definition.has_primary_key = True
        self._match_text_seq("NOT", "ENFORCED")
        return True

    def _table_clause(self, definition: Definition) -> None:
        if self._match_text_seq("USING"):
            if (format := self._dotted_name()).lower() not in ("hudi", "org.apache.hudi"):
                raise UnsupportedError(f"USING {format}; every table is a Hudi table")
        elif self._match_text_seq("PARTITIONED", "BY") or self._match(TokenType.PARTITION_BY):
            names = self._list_of(lambda: self._partition_column(definition))
            definition.settings.append(("partition_by", ",".join(names)))
        elif self._match_texts((*_PROPERTIES, "WITH")):
            definition.settings += self._list_of(self._property)
        elif self._match_text_seq("LOCATION"):
            raise UnsupportedError("LOCATION; a table is made in the warehouse, under its name")
        elif self._match_text_seq("COMMENT", advance=False):
            self._skip_comment()
        elif not self._primary_key(definition):
            self.raise_error("expected a clause of CREATE TABLE")

    def _partition_column(self, definition: Definition) -> str:
        name = self._dotted_name()
        if self._is_at(TokenType.L_PAREN):
            raise UnsupportedError(f"partitioning by {name}(); partition by a column")
        if type := self._type_text():
            definition.columns.append(ColumnSpec(name=name, type=type))
        self._skip_comment()
        return name

    def _alter(self) -> Alter:
        tree, request = (
            Alter(this=self._parse_table_parts(schema=True)),
            AlterTableRequest(table=""),
        )
        self._alteration(request)
        while self._match(TokenType.COMMA):
            self._alteration(request)
        tree.meta["request"] = request
        return tree

    def _alteration(self, request: AlterTableRequest) -> None:
        if self._match_text_seq("SET"):
            self._match_texts(_PROPERTIES)
            request.properties.update(self._list_of(self._property))
        elif self._match_texts(("UNSET", "RESET")):
            self._match_texts(_PROPERTIES)
            self._match_text_seq("IF", "EXISTS")
            request.properties.update(dict.fromkeys(self._list_of(self._dotted_name)))
        elif self._match_text_seq("RENAME", "TO"):
            raise UnsupportedError("renaming a table")
        elif self._match_texts(("ADD", "DROP", "RENAME", "ALTER")):
            verb = self._prev.text.upper()
            if self._match_texts(("PARTITION", "CONSTRAINT", "PRIMARY KEY")):
                raise UnsupportedError(f"ALTER TABLE {verb} {self._prev.text.upper()}")
            self._match_texts(("COLUMN", "COLUMNS"))
            if self._match_text_seq("IF", "NOT", "EXISTS") or self._match_text_seq("IF", "EXISTS"):
                raise UnsupportedError(f"{verb} COLUMN with IF")
            if self._is_at(TokenType.L_PAREN):
                self._list_of(lambda: self._column_change(verb, request))
            else:
                self._column_change(verb, request)
        else:
            self.raise_error("expected ADD, DROP, RENAME, ALTER, SET or UNSET")

    def _column_change(self, verb: str, request: AlterTableRequest) -> None:
        name = self._dotted_name()
        if verb == "DROP":
            request.drop.append(name)
        elif verb == "RENAME":
            self._expect("TO")
            _put_once(request.rename, name, self._dotted_name())
        elif verb == "ADD":
            request.add.append(ColumnSpec(name=name, type=self._type_text()))
            self._skip_comment()
            self._position(name, request)
        elif self._match_text_seq("TYPE") or self._match_text_seq("SET", "DATA", "TYPE"):
            _put_once(request.retype, name, self._type_text())
        elif not self._position(name, request):
            raise UnsupportedError("ALTER COLUMN with anything but TYPE, FIRST or AFTER")

    def _position(self, name: str, request: AlterTableRequest) -> bool:
        if not self._match_texts(("FIRST", "AFTER")):
            return False
        is_first = self._prev.text.upper() == "FIRST"
        _put_once(request.move, name, None if is_first else self._dotted_name())
        return True

    def _call(self) -> CallProcedure:
        tree = CallProcedure(this=exp.Var(this=self._word().lower()))
        if not self._match_pair(TokenType.L_PAREN, TokenType.R_PAREN):
            tree.set("expressions", self._list_of(self._argument))
        return tree

    def _argument(self) -> exp.Expr | None:
        name = None
        if self._next and self._next.token_type in _ARROWS:
            name = self._word().lower()
            self._advance()
        if (value := self._parse_disjunction()) is None:
            self.raise_error("expected a value")
        return exp.Kwarg(this=exp.Var(this=name), expression=value) if name else value


def _put_once(changes: dict[str, Any], name: str, value: str | None) -> None:
    if name in changes:
        raise InvalidRequestError(f'the column "{name}" is changed twice')
    changes[name] = value
