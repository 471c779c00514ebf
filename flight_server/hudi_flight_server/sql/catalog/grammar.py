"""The parser for the statements about views and schemas, and for SHOW TABLES, VIEWS and SCHEMAS."""

from typing import ClassVar

from sqlglot import TokenType, exp

from hudi_flight_engine.errors import InvalidRequestError, UnsupportedError
from hudi_flight_server.sql.grammar import Grammar, Rename


class CreateView(exp.Expression):
    """A CREATE VIEW. Its `sql` is the query's text, and its `columns` are names with comments."""

    arg_types: ClassVar = {
        "this": True,
        "if_exists": True,
        "sql": True,
        "columns": False,
        "comment": False,
    }


class RenameView(Rename):
    """An ALTER VIEW … RENAME TO."""

    arg_types: ClassVar = {"this": True, "to": True, "exists": False}


class DropView(exp.Expression):
    """A DROP VIEW. `dependents` says what becomes of the views that read it."""

    arg_types: ClassVar = {"this": True, "exists": False, "dependents": True}


class CommentOnView(exp.Expression):
    """A COMMENT ON VIEW."""

    arg_types: ClassVar = {"this": True, "comment": False}


class ShowCreateView(exp.Expression):
    """A SHOW CREATE VIEW."""

    arg_types: ClassVar = {"this": True}


class CreateSchema(exp.Expression):
    """A CREATE SCHEMA."""

    arg_types: ClassVar = {"schema": True, "exists": False}


class DropSchema(exp.Expression):
    """A DROP SCHEMA."""

    arg_types: ClassVar = {"schema": True, "exists": False, "cascade": False}


class Show(exp.Expression):
    """A SHOW whose `kind` is TABLES, VIEWS or SCHEMAS."""

    arg_types: ClassVar = {"kind": True, "schema": False}


class CatalogGrammar(Grammar):
    """Reads the statements above, and passes on all others."""

    def _parse_statement(self) -> exp.Expr | None:
        if not self._curr:
            return None
        if self._match_text_seq("CREATE", "VIEW"):
            return self._read_create_view(replaces=False)
        if self._match_text_seq("CREATE", "OR", "REPLACE", "VIEW"):
            return self._read_create_view(replaces=True)
        if self._match_text_seq("ALTER", "VIEW"):
            return self._read_rename_view()
        if self._match_text_seq("DROP", "VIEW"):
            exists, view = self._match_text_seq("IF", "EXISTS"), self._read_view_name()
            return DropView(this=view, exists=exists, dependents=self._read_drop_rule() or "keep")
        if self._match_text_seq("COMMENT", "ON", "VIEW"):
            view = self._read_view_name()
            self._expect("IS")
            return CommentOnView(this=view, comment=self._read_comment())
        if self._match_text_seq("SHOW", "CREATE", "VIEW"):
            return ShowCreateView(this=self._read_view_name())
        if self._match_text_seq("CREATE", "SCHEMA"):
            exists = self._match_text_seq("IF", "NOT", "EXISTS")
            return CreateSchema(schema=self._read_dotted_name(), exists=exists)
        if self._match_text_seq("DROP", "SCHEMA"):
            exists, schema = self._match_text_seq("IF", "EXISTS"), self._read_dotted_name()
            cascade = self._read_drop_rule() == "cascade"
            return DropSchema(schema=schema, exists=exists, cascade=cascade)
        self._refuse_other_views()
        return self._read_show_names() or super()._parse_statement()

    def _read_create_view(self, *, replaces: bool) -> CreateView:
        skips = self._match_text_seq("IF", "NOT", "EXISTS")
        if replaces and skips:
            raise InvalidRequestError("write either OR REPLACE or IF NOT EXISTS")
        if_exists = "replace" if replaces else "skip" if skips else "fail"
        tree = CreateView(this=self._read_view_name(), if_exists=if_exists)
        if self._is_at(TokenType.L_PAREN):
            columns = self._read_list(lambda: (self._read_name(), self._read_view_comment()))
            tree.set("columns", tuple(columns))
        tree.set("comment", self._read_view_comment())
        self._expect("AS")
        first, query = self._curr, self._parse_statement()
        if not isinstance(query, exp.Query | exp.Values | exp.Pivot):
            self.raise_error("expected a query")
        elif query.find(exp.Placeholder):
            raise InvalidRequestError("a view takes no parameters; write the values in its query")
        tree.set("sql", self._find_sql(first, self._prev))
        return tree

    def _read_rename_view(self) -> RenameView:
        exists, view = self._match_text_seq("IF", "EXISTS"), self._read_view_name()
        if not self._match_text_seq("RENAME", "TO"):
            raise UnsupportedError(
                "ALTER VIEW can only rename a view; write RENAME TO, or use CREATE OR REPLACE VIEW"
            )
        return RenameView(this=view, to=self._read_view_name(), exists=exists)

    def _read_show_names(self) -> Show | None:
        for words in ("TABLES", "ALL TABLES", "VIEWS", "SCHEMAS"):
            if self._match_text_seq("SHOW", *words.split()):
                tree = Show(kind=words.split()[-1])
                if words != "SCHEMAS" and self._match_texts(("FROM", "IN")):
                    tree.set("schema", self._read_dotted_name())
                return tree
        return None

    def _refuse_other_views(self) -> None:
        for start in ("CREATE", "CREATE OR REPLACE"):
            if self._match_text_seq(*start.split(), "MATERIALIZED", "VIEW"):
                raise UnsupportedError(
                    "there are no materialized views; store the rows with CREATE TABLE … AS"
                )
            for word in ("TEMP", "TEMPORARY"):
                if self._match_text_seq(*start.split(), word, "VIEW"):
                    raise UnsupportedError(
                        "there are no temporary views; use WITH, a temporary table or CREATE VIEW"
                    )

    def _read_view_name(self) -> exp.Expr | None:
        return self._parse_table_parts(schema=True)

    def _read_drop_rule(self) -> str | None:
        return self._prev.text.lower() if self._match_texts(("CASCADE", "RESTRICT")) else None

    def _read_view_comment(self) -> str | None:
        return self._read_comment() if self._match_text_seq("COMMENT") else None
