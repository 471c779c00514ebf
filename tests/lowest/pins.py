"""Prints the requirements of `make test-lowest`: each library at its lower bound in pyproject.toml.

The pins are exact, so a bound that cannot be installed with the others fails. This runs before
anything is installed, and so uses only the standard library.
"""

import re
import tomllib
from pathlib import Path

PYPROJECT = Path(__file__).parents[2] / "pyproject.toml"
EXTRAS = ("azure", "kafka", "postgres", "sqlalchemy")
"""The others need Java, or are tested in an environment of their own."""
TEST_TOOLS = ("adbc-driver-flightsql", "hudi", "hypothesis", "pandas", "polars", "pytest-xdist")

_BOUNDED = re.compile(r"(?P<name>[\w.\[\]-]+)>=(?P<lowest>[\w.]+)(?:,<[\w.]+)?(?P<marker>;.*)?")


def pin_to_lowest(requirement):
    if not (found := _BOUNDED.fullmatch(requirement)):
        raise ValueError(f"{requirement!r} must begin with NAME>=VERSION")
    return f"{found['name']}=={found['lowest']}{found['marker'] or ''}"


def list_pins():
    project = tomllib.loads(PYPROJECT.read_text())["project"]
    optional = (one for extra in EXTRAS for one in project["optional-dependencies"][extra])
    usual = PYPROJECT.with_name("constraints.txt").read_text().splitlines()
    tools = [line for line in usual if line.partition("==")[0] in (*TEST_TOOLS, "pytest")]
    return [*map(pin_to_lowest, [*project["dependencies"], *optional]), *tools]


if __name__ == "__main__":
    print(*list_pins(), sep="\n")
