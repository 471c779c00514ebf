"""A table's key generator."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import pyarrow as pa

from hudi_flight_engine.arrow.arrays import column_at, type_at
from hudi_flight_engine.config.table_config import CREATED_HERE, TableConfig
from hudi_flight_engine.errors import InvalidRequestError, UnsupportedError, did_you_mean
from hudi_flight_engine.keygen.generator_types import GeneratorType, generator_type, time_setting
from hudi_flight_engine.keygen.java_text import Codes, Column, has_stable_text, is_printable
from hudi_flight_engine.keygen.partition_paths import PathFormat, level_tags, possible_path_formats
from hudi_flight_engine.keygen.record_keys import KeyFormat, possible_key_formats
from hudi_flight_engine.schema.columns import PARTITION_PATH, RECORD_KEY

# TODO fold into a docstring (keygen.generator):
# A table's key generator, checked against the rows that the table already holds.
#
# A key or path in the wrong form silently doubles rows, and the form is not always in the
# table's properties. So each possible form is tried on stored rows, and exactly one must fit.


_SAMPLE_ROWS = 1000
_INFINITY_CODE = re.compile(r"92233720368\d{8}")
"""A timestamp that was stored as such a code is read as another value than its key spells."""
_Form = TypeVar("_Form", KeyFormat, PathFormat)


@dataclass(frozen=True)
class KeyGenerator:
    _keys: KeyFormat | None
    _paths: PathFormat | None

    @classmethod
    def for_table(
        cls, config: TableConfig, schema: pa.Schema, stored: Callable[[], pa.Table | None]
    ) -> "KeyGenerator":
        """`stored` gives a few of the table's rows with their meta columns, or None."""
        generator_type(config)
        if not config.has_meta_fields:
            # Such a table is only ever read, and stores no keys or paths to learn from.
            return cls(_learn_keys(config, schema, None), None)
        sample = stored()
        if sample is not None:
            sample = sample.slice(0, _SAMPLE_ROWS)
        return cls(_learn_keys(config, schema, sample), _learn_paths(config, schema, sample))

    def record_keys(self, rows: pa.Table, strict: bool = True) -> Column:
        """Unless `strict`, null and empty values are spelled as Spark does, not refused."""
        if self._keys is None:
            raise InvalidRequestError("the table has no key")
        return self._keys.spell(rows, strict)

    def ambiguous(self, rows: pa.Table) -> "Column | None":
        """A mask of the rows whose key string a different key could also spell, if any."""
        return self._keys.ambiguous(rows) if self._keys else None

    def partition_paths(self, rows: pa.Table) -> tuple[list[str], Codes]:
        """The distinct paths, all safe to use as folders, and each row's index into them."""
        return self._path_form().spell(rows, strict=True)

    def partition_ids(self, rows: pa.Table, columns: Sequence[str]) -> tuple[list[str], Codes]:
        """As `partition_paths`, for some partition columns, but no two values share one."""
        return self._path_form().exact(columns).spell(rows, strict=False)

    def _path_form(self) -> PathFormat:
        if self._paths is None:
            raise UnsupportedError("writing a table with hoodie.populate.meta.fields=false")
        return self._paths


def _learn_keys(
    config: TableConfig, schema: pa.Schema, sample: pa.Table | None
) -> KeyFormat | None:
    if not config.key:
        return None
    kinds = _column_types(schema, config.key, "key", UnsupportedError)
    forms = possible_key_formats(config, schema)
    subject = f"the record keys of {_describe(config, config.key)}"
    if sample is not None and _holds(sample, [RECORD_KEY, *config.key]):
        forms = _fitting(forms, _key_strings, sample, RECORD_KEY, subject)
    elif config.version >= 9:
        # Only an upgrade brings bare keys to this version, and it brings rows with them.
        forms = [form for form in forms if form.named == forms[0].named]
    doubtful = [name for name, kind in kinds.items() if not has_stable_text(kind)]
    return _only(config, forms, sample, doubtful, subject)


def _learn_paths(config: TableConfig, schema: pa.Schema, sample: pa.Table | None) -> PathFormat:
    kinds = _column_types(schema, config.partition_by, "partition", UnsupportedError)
    forms = possible_path_formats(config, schema)
    tags = level_tags(config)
    subject = f"the partition paths of {_describe(config, config.partition_by)}"
    if set(tags) - {"SIMPLE"}:
        subject += " (its hoodie.keygen.timebased settings can be added to the table)"
    if sample is not None and _holds(sample, [PARTITION_PATH, *config.partition_by]):
        try:
            forms = _fitting(forms, _path_strings, sample, PARTITION_PATH, subject)
        except UnsupportedError:
            slashed = possible_path_formats(config, schema, slashed=True)
            forms = _fitting(slashed, _path_strings, sample, PARTITION_PATH, subject)
    doubtful = [
        name
        for (name, kind), tag in zip(kinds.items(), tags, strict=True)
        if tag != "SIMPLE" or not has_stable_text(kind)
    ]
    return _only(config, forms, sample, doubtful, subject)


def _fitting(
    forms: list[_Form],
    spell: Callable[[_Form, pa.Table], list[str]],
    sample: pa.Table,
    meta_column: str,
    subject: str,
) -> list[_Form]:
    stored = sample.column(meta_column).to_pylist()

    def fits(form: _Form) -> bool:
        try:
            pairs = zip(spell(form, sample), stored, strict=True)
            return all(
                ours == theirs or _INFINITY_CODE.search(str(theirs)) for ours, theirs in pairs
            )
        except InvalidRequestError:
            return False

    if fitting := [form for form in forms if fits(form)]:
        return fitting
    raise UnsupportedError(f"{subject}: no one form gives those stored, such as {stored[0]!r}")


def _only(
    config: TableConfig,
    forms: list[_Form],
    sample: pa.Table | None,
    doubtful: list[str],
    subject: str,
) -> _Form:
    """The one form left, provided that stored values vouch for each doubtful column."""
    vouched = not doubtful or (sample is not None and _holds_values(sample, doubtful))
    if forms and ((len(forms) == 1 and vouched) or config.flag(CREATED_HERE)):
        return forms[0]
    raise UnsupportedError(f"{subject}: writers differ, and no stored row shows which form is used")


def _key_strings(form: KeyFormat, rows: pa.Table) -> list[str]:
    return [str(key) for key in form.spell(rows, strict=False).to_pylist()]


def _path_strings(form: PathFormat, rows: pa.Table) -> list[str]:
    paths, codes = form.spell(rows, strict=False)
    return [paths[code] for code in codes]


def _holds(sample: pa.Table, names: list[str]) -> bool:
    return len(sample) > 0 and all(type_at(sample.schema, name) is not None for name in names)


def _holds_values(sample: pa.Table, names: list[str]) -> bool:
    return _holds(sample, names) and all(
        column_at(sample, name).null_count < len(sample) for name in names
    )


def _describe(config: TableConfig, names: Sequence[str]) -> str:
    return f"the {generator_type(config).name} key generator on ({', '.join(names)})"


def check_key_columns(config: TableConfig, schema: pa.Schema) -> None:
    """Refuse a new table whose keys or paths Spark might spell differently."""
    for name, kind in _column_types(schema, config.key, "key", InvalidRequestError).items():
        if not (has_stable_text(kind) or pa.types.is_timestamp(kind)):
            raise InvalidRequestError(f'the {kind} column "{name}" cannot be part of the key')
    kinds = _column_types(schema, config.partition_by, "partition", InvalidRequestError)
    for (name, kind), tag in zip(kinds.items(), level_tags(config), strict=True):
        if tag != "TIMESTAMP" and not has_stable_text(kind):
            raise InvalidRequestError(
                f'the {kind} column "{name}" cannot be a partition column; '
                "use a string, integer, boolean, date or decimal"
            )
        if tag == "TIMESTAMP" and not time_setting(config, "output.dateformat"):
            raise InvalidRequestError(
                f'partitioning by the time in "{name}" needs '
                "hoodie.keygen.timebased.output.dateformat"
            )
    _check_generator(config, schema)


def _check_generator(config: TableConfig, schema: pa.Schema) -> None:
    kind = generator_type(config)
    if kind is GeneratorType.NON_PARTITION and config.partition_by:
        raise InvalidRequestError("the NON_PARTITION key generator takes no partition columns")
    if kind in (GeneratorType.SIMPLE, GeneratorType.TIMESTAMP) and (
        len(config.key) > 1 or len(config.partition_by) != 1
    ):
        raise InvalidRequestError(
            f"the {kind.name} key generator takes one key column and one partition column"
        )
    if len(possible_path_formats(config, schema)) != 1:
        raise InvalidRequestError(
            "the key generator's settings do not say how to read the partition columns; see "
            "hoodie.keygen.timebased.timestamp.type and hoodie.keygen.timebased.input.dateformat"
        )


def _column_types(
    schema: pa.Schema, names: Sequence[str], role: str, error: type[Exception]
) -> dict[str, pa.DataType]:
    kinds: dict[str, pa.DataType] = {}
    for name in names:
        kind = type_at(schema, name)
        if kind is None:
            hint = did_you_mean(name, schema.names)
            raise error(f'the {role} column "{name}" is not in the schema{hint}')
        if not is_printable(kind):
            raise error(f'the {role} column "{name}" is a {kind}, which Hudi gives no fixed text')
        if name in kinds:
            raise error(f'the {role} column "{name}" is named twice')
        kinds[name] = kind
    return kinds
