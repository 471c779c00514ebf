"""Settles the spellings that a column alone left open, from the rest of its file, or refuses."""

from collections.abc import Collection

import pyarrow as pa

from hudi_flight_tools.load.columns import Column
from hudi_flight_tools.load.errors import LoadError, shown
from hudi_flight_tools.load.sources import Source
from hudi_flight_tools.load.values.convert import is_number
from hudi_flight_tools.load.values.forks import Doubt, Fork


def settle(columns: Collection[Column], source: Source, delimiter: str) -> None:
    numbers = {c: c.forks[source].decimal for c in columns if is_number(c.type)}
    dates = {c: c.forks[source].date_order for c in columns if pa.types.is_temporal(c.type)}
    marks, orders = _proven(numbers.values()), _proven(dates.values())
    for column, fork in numbers.items():
        if fork.is_open and fork.doubt:
            fork.choose(_decimal_mark(column, fork.doubt, marks, delimiter))
        if fork.ways == [","] and fork.proof and delimiter == "," and not column.stated:
            raise _refusal(
                column,
                fork.proof,
                "a number with a decimal comma, or text",
                f"--decimal , or --column-type {column.name}=string",
            )
    for column, fork in dates.items():
        if fork.is_open and fork.doubt:
            if len(orders) != 1:
                flags = "--date-order dmy or --date-order mdy"
                raise _refusal(column, fork.doubt, "day first or month first", flags)
            fork.choose(*orders)
    for topic, forks in (("decimal", numbers), ("date_order", dates)):
        if ways := {fork.ways[0] for fork in forks.values() if fork.proof or fork.doubt}:
            source.found[topic] = " and ".join(sorted(ways))


def _proven(forks: Collection[Fork]) -> set[str]:
    return {fork.ways[0] for fork in forks if fork.proof}


def _decimal_mark(column: Column, doubt: Doubt, marks: set[str], delimiter: str) -> str:
    """Semicolons go with decimal commas. Without them, a point is taken as programs write it."""
    if marks == {"."} or (not marks and "." in doubt.value and delimiter != ";"):
        return "."
    if marks == {","} and ("," in doubt.value or delimiter == ";"):
        return ","
    raise _refusal(column, doubt, "thousands or a fraction", "--decimal . or --decimal ,")


def _refusal(column: Column, doubt: Doubt, meanings: str, flags: str) -> LoadError:
    return LoadError(
        f'{doubt.place}: in column "{column.name}", {shown(doubt.value)} may be {meanings}; '
        f"pass {flags}"
    )
