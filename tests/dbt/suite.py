"""The classes of dbt-tests-adapter, dbt's own suite for adapters."""

import inspect
from fnmatch import fnmatchcase
from importlib import import_module
from pathlib import Path

import pytest
from dbt.tests import adapter


def find_classes():
    """Return the suite's classes that have tests, by module and name, without PostgreSQL's own."""
    root, found = Path(adapter.__path__[0]), {}
    for path in sorted(root.glob("*/**/*.py")):
        name = ".".join(path.relative_to(root).with_suffix("").parts)
        module = import_module(f"{adapter.__name__}.{name}")
        for one in vars(module).values():
            is_own = inspect.isclass(one) and one.__module__ == module.__name__
            if is_own and not one.__name__.startswith("Test") and "\ntest" in "\n".join(dir(one)):
                found[f"{name}.{one.__name__}"] = one
    return found


SUITE = find_classes()


def base(pattern):
    (one,) = (one for name, one in SUITE.items() if fnmatchcase(name, pattern))
    return one


class ContractTypes:
    """Our names for the types in a contract's errors, in place of PostgreSQL's."""

    @pytest.fixture
    def string_type(self):
        return "string"

    @pytest.fixture
    def int_type(self):
        return "int"

    @pytest.fixture
    def data_types(self):
        theirs = inspect.unwrap(base("*.BaseConstraintsColumnsEqual").data_types)
        names = ["int", "string", "boolean", "timestamptz", "timestamp_ntz"]
        names += ["array<string>", "array<int>", "decimal(18,3)", "string"]
        cases = zip(theirs(self, "int", "int", "string"), names, strict=True)
        return [(value, declared, name) for (value, declared, _), name in cases]
