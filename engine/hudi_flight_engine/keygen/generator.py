"""A table's key generator, checked against the rows that the table already holds.

A key or path in the wrong form silently doubles rows, and the form is not always in the
table's properties. So each possible form is tried on stored rows, and exactly one must fit.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import pyarrow as pa

from hudi_flight_engine.arrow.arrays import column_at, type_at
from hudi_flight_engine.config.table import CREATED_HERE, TableConfig
from hudi_flight_engine.errors import InvalidRequestError, UnsupportedError
from hudi_flight_engine.keygen.columns import Codes, Column
from hudi_flight_engine.keygen.kinds import kind_of
from hudi_flight_engine.keygen.layout import column_types
from hudi_flight_engine.keygen.paths import PathForm, level_tags, path_forms
from hudi_flight_engine.keygen.record_keys import KeyForm, key_forms
from hudi_flight_engine.keygen.text import prints_one_way
from hudi_flight_engine.schema.meta import PARTITION_PATH, RECORD_KEY

_SAMPLE_ROWS = 1000
_INFINITY_CODE = re.compile(r"92233720368\d{8}")
"""A timestamp that was stored as such a code is read as another value than its key spells."""
_Form = TypeVar("_Form", KeyForm, PathForm)


@dataclass(frozen=True)
class KeyGenerator:
    _keys: KeyForm | None
    _paths: PathForm | None

    @classmethod
    def for_table(
        cls, config: TableConfig, schema: pa.Schema, stored: Callable[[], pa.Table | None]
    ) -> "KeyGenerator":
        """`stored` gives a few of the table's rows with their meta columns, or None."""
        kind_of(config)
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

    def _path_form(self) -> PathForm:
        if self._paths is None:
            raise UnsupportedError("writing a table with hoodie.populate.meta.fields=false")
        return self._paths


def _learn_keys(config: TableConfig, schema: pa.Schema, sample: pa.Table | None) -> KeyForm | None:
    if not config.key:
        return None
    kinds = column_types(schema, config.key, "key", UnsupportedError)
    forms = key_forms(config, schema)
    subject = f"the record keys of {_describe(config, config.key)}"
    if sample is not None and _holds(sample, [RECORD_KEY, *config.key]):
        forms = _fitting(forms, _key_strings, sample, RECORD_KEY, subject)
    elif config.version >= 9:
        # Only an upgrade brings bare keys to this version, and it brings rows with them.
        forms = [form for form in forms if form.named == forms[0].named]
    doubtful = [name for name, kind in kinds.items() if not prints_one_way(kind)]
    return _only(config, forms, sample, doubtful, subject)


def _learn_paths(config: TableConfig, schema: pa.Schema, sample: pa.Table | None) -> PathForm:
    kinds = column_types(schema, config.partition_by, "partition", UnsupportedError)
    forms = path_forms(config, schema)
    tags = level_tags(config)
    subject = f"the partition paths of {_describe(config, config.partition_by)}"
    if set(tags) - {"SIMPLE"}:
        subject += " (its hoodie.keygen.timebased settings can be added to the table)"
    if sample is not None and _holds(sample, [PARTITION_PATH, *config.partition_by]):
        try:
            forms = _fitting(forms, _path_strings, sample, PARTITION_PATH, subject)
        except UnsupportedError:
            slashed = path_forms(config, schema, slashed=True)
            forms = _fitting(slashed, _path_strings, sample, PARTITION_PATH, subject)
    doubtful = [
        name
        for (name, kind), tag in zip(kinds.items(), tags, strict=True)
        if tag != "SIMPLE" or not prints_one_way(kind)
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


def _key_strings(form: KeyForm, rows: pa.Table) -> list[str]:
    return [str(key) for key in form.spell(rows, strict=False).to_pylist()]


def _path_strings(form: PathForm, rows: pa.Table) -> list[str]:
    paths, codes = form.spell(rows, strict=False)
    return [paths[code] for code in codes]


def _holds(sample: pa.Table, names: list[str]) -> bool:
    return len(sample) > 0 and all(type_at(sample.schema, name) is not None for name in names)


def _holds_values(sample: pa.Table, names: list[str]) -> bool:
    return _holds(sample, names) and all(
        column_at(sample, name).null_count < len(sample) for name in names
    )


def _describe(config: TableConfig, names: Sequence[str]) -> str:
    return f"the {kind_of(config).name} key generator on ({', '.join(names)})"
