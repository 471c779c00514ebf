"""The SQL that SQLAlchemy writes, where the server's differs from the standard's."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from sqlalchemy import Column, Sequence, Table, exc, types
from sqlalchemy.sql import compiler

_KEYWORDS = """
    alter anti asof at by call collation columns concurrently connect_by_root current_catalog
    describe drop exists explain fetch force generated glob if insert install interval lambda
    lateral lock map partition partitioned_by pivot pivot_longer pivot_wider positional qualify
    regexp returning revoke rlike rollback semi show struct summarize tablesample try_cast tuple
    uncache unpack unpivot values variadic window with xor
"""
"""The words that the server's parsers do not take as a name in every place."""


class HudiIdentifierPreparer(compiler.IdentifierPreparer):
    """Quotes names."""

    reserved_words = compiler.RESERVED_WORDS | set(_KEYWORDS.split())


class HudiCompiler(compiler.SQLCompiler):
    """Writes queries, and statements that change rows."""

    def visit_insert(self, insert_stmt: Any, *args: Any, **kw: Any) -> Any:
        """A plain INSERT would replace a row that has the same key, where users expect an error."""
        own = (str(text) for text, name in insert_stmt._prefixes if name in (None, "*", "hudi"))
        if not any(prefix.upper().split()[:1] == ["OR"] for prefix in own):
            insert_stmt = insert_stmt.prefix_with("OR ABORT")
        return super().visit_insert(insert_stmt, *args, **kw)

    def update_from_clause(
        self, update_stmt: Any, from_table: Any, extra_froms: Any, from_hints: Any, **kw: Any
    ) -> str:
        return f"FROM {self._list_tables(extra_froms, kw)}"

    def delete_extra_from_clause(
        self, delete_stmt: Any, from_table: Any, extra_froms: Any, from_hints: Any, **kw: Any
    ) -> str:
        return f"USING {self._list_tables(extra_froms, kw)}"

    def limit_clause(self, select: Any, **kw: Any) -> str:
        return self._limit(select._limit_clause, select._offset_clause, kw)

    def fetch_clause(self, select: Any, *args: Any, **kw: Any) -> Any:
        """LIMIT takes any expression. The server refuses FETCH's options, and says what to use."""
        if any(select._fetch_clause_options.values()):
            return super().fetch_clause(select, *args, **kw)
        return self._limit(select._fetch_clause, select._offset_clause, kw)

    def visit_floordiv_binary(self, binary: Any, operator: Any, **kw: Any) -> Any:
        """`/` gives a double, which would round large integers."""
        if all(one.type._type_affinity is types.Integer for one in (binary.left, binary.right)):
            return f"{self.process(binary.left, **kw)} // {self.process(binary.right, **kw)}"
        return super().visit_floordiv_binary(binary, operator, **kw)

    def visit_bitwise_xor_op_binary(self, binary: Any, operator: Any, **kw: Any) -> str:
        return self._call("xor", binary, kw)  # `^` is a power

    def visit_regexp_match_op_binary(self, binary: Any, operator: Any, **kw: Any) -> str:
        return self._call("regexp_matches", binary, kw)

    def visit_not_regexp_match_op_binary(self, binary: Any, operator: Any, **kw: Any) -> str:
        return f"NOT {self.visit_regexp_match_op_binary(binary, operator, **kw)}"

    def visit_regexp_replace_op_binary(self, binary: Any, operator: Any, **kw: Any) -> str:
        return self._call("regexp_replace", binary, kw)

    def visit_aggregate_strings_func(self, fn: Any, **kw: Any) -> str:
        return f"string_agg{self.function_argspec(fn, **kw)}"

    def _call(self, function: str, binary: Any, kw: dict[str, Any]) -> str:
        """Write an operator as a call, with the flags of a regular expression at the end."""
        arguments = [self.process(binary.left, **kw), self.process(binary.right, **kw)]
        if flags := binary.modifiers.get("flags"):
            arguments.append(self.render_literal_value(flags, types.String()))
        return f"{function}({', '.join(arguments)})"

    def _limit(self, limit: Any, offset: Any, kw: dict[str, Any]) -> str:
        return "".join(
            f"\n {word} {self.process(count, **kw)}"
            for word, count in (("LIMIT", limit), ("OFFSET", offset))
            if count is not None
        )

    def _list_tables(self, tables: Iterable[Any], kw: dict[str, Any]) -> str:
        return ", ".join(self.process(table, **{**kw, "asfrom": True}) for table in tables)


class HudiDDLCompiler(compiler.DDLCompiler):
    """Writes definitions. It refuses a constraint that would not be enforced."""

    def visit_create_table(self, create: Any, **kw: Any) -> Any:
        # Now, since a second `create_all` would find the table, and pass over what comes after it.
        for index in create.element.indexes:
            self._check_index(index)
        for constraint in create.element.foreign_key_constraints:
            self.process(constraint)
        return super().visit_create_table(create, **kw)

    def get_column_specification(self, column: Column[Any], **kw: Any) -> str:
        has_sequence = isinstance(column.default, Sequence) and not column.default.optional
        if column.identity is not None or has_sequence:
            raise exc.CompileError(
                "the server generates no numbers; give the values, or a default such as uuid.uuid4"
            )
        comment = f" COMMENT {self._string(column.comment)}" if column.comment else ""
        return super().get_column_specification(column, **kw) + comment

    def post_create_table(self, table: Table) -> str:
        options = table.dialect_options["hudi"]
        properties = dict(options["properties"] or {})
        if options["type"]:
            properties["type"] = options["type"]
        if options["ordering"]:
            properties["ordering"] = ",".join(_to_names(options["ordering"]))
        clauses = ""
        if options["partition_by"]:
            names = map(self.preparer.quote, _to_names(options["partition_by"]))
            clauses += f"\nPARTITIONED BY ({', '.join(names)})"
        if table.comment:
            clauses += f"\nCOMMENT {self._string(table.comment)}"
        if properties:
            pairs = (f"{self._string(k)} = {self._string(v)}" for k, v in properties.items())
            clauses += f"\nTBLPROPERTIES ({', '.join(pairs)})"
        return clauses

    def visit_drop_column_comment(self, drop: Any, **kw: Any) -> str:
        """SQLAlchemy would leave the schema out."""
        column = self.preparer.format_column(drop.element, use_table=True, use_schema=True)
        return f"COMMENT ON COLUMN {column} IS NULL"

    # What the server lacks. An index changes no result, so it is left out.

    def visit_create_index(self, create: Any, *args: Any, **kw: Any) -> str:
        self._check_index(create.element)
        return ""

    def visit_drop_index(self, drop: Any, **kw: Any) -> str:
        return ""

    def visit_foreign_key_constraint(self, constraint: Any, **kw: Any) -> Any:
        self._check_ignored("a foreign key")

    def visit_unique_constraint(self, constraint: Any, **kw: Any) -> Any:
        self._check_ignored("a unique constraint")

    def visit_check_constraint(self, constraint: Any, **kw: Any) -> Any:
        self._check_ignored("a check constraint")

    def visit_column_check_constraint(self, constraint: Any, **kw: Any) -> str:
        self._check_ignored("a check constraint")
        return ""

    def visit_add_constraint(self, create: Any, **kw: Any) -> Any:
        return super().visit_add_constraint(create, **kw) if self.process(create.element) else ""

    def _check_index(self, index: Any) -> None:
        if index.unique:
            self._check_ignored("a unique index")

    def _check_ignored(self, constraint: str) -> None:
        dialect: Any = self.dialect
        if not dialect.ignore_constraints:
            raise exc.CompileError(
                f"the server cannot enforce {constraint}; leave it out, or pass "
                "ignore_constraints=True to create_engine to make the table without it"
            )

    def _string(self, value: object) -> str:
        text = str(value).lower() if isinstance(value, bool) else str(value)
        return self.sql_compiler.render_literal_value(text, types.String())


def _to_names(columns: str | Iterable[str]) -> list[str]:
    return [columns] if isinstance(columns, str) else list(columns)
