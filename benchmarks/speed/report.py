"""The figures as Markdown tables, and their places in a page."""

import re
from dataclasses import replace
from statistics import median

from benchmarks.speed.rows import OURS, SIDES, ReportRows
from benchmarks.timing import format_table


def make_tables(results, rows):
    """By the name of their marker."""
    chosen = ReportRows(rows)
    return {
        "setup": _setup(results, rows),
        "compared": _comparison_table(results, chosen.compared()),
        "targets": format_table(
            ["Work", OURS, "Against", "Its figure", "Target", "Ratio", "Result"],
            [_target_cells(results, target) for target in chosen.targets()],
        ),
        "also compared": _comparison_table(results, chosen.also_compared()),
        "ours alone": format_table(
            ["Work", OURS],
            [[row.label, _cell(row, row.figure(results))] for row in chosen.ours_alone()],
        ),
        "gil": format_table(
            ["Work", "Of the elapsed time", "Of the server's CPU time"],
            [[row.label, *_gil_cells(results, row)] for row in chosen.gil()],
        ),
    }


def fill_page(page, tables):
    """Replaces what is between `<!-- NAME -->` and `<!-- end -->`."""
    for name, table in tables.items():
        marker = re.search(f"<!-- {name} -->\n(.*?)<!-- end -->", page, re.DOTALL)
        page = f"{page[: marker.start(1)]}\n{table}\n\n{page[marker.end(1) :]}"
    return page


def format_amount(row, value):
    unit, size = _unit(row)
    return f"{_format_number(value / size)} {unit}"


def _unit(row):
    return ("GB", 1e9) if row.measure == "peak bytes" else ("s", 1)


def _setup(results, rows):
    parts = results.parts()

    def distinct(key):
        return "; ".join(sorted({part[key] for part in parts.values() if key in part}))

    lines = [f"- Rows: {rows:,}", f"- Machine: {distinct('machine')}"]
    lines.append(f"- Versions: {distinct('version')}")
    for (section, contender), part in parts.items():
        if "reason" in part:
            lines.append(f"- `{section}` of `{contender}` {part['state']}: {part['reason']}")
    return "\n".join(lines)


def _comparison_table(results, rows):
    lines = [[row.label, *(_cell(row, row.figure(results, s)) for s in SIDES)] for row in rows]
    return format_table(["Work", *SIDES], lines)


def _target_cells(results, target):
    ours, theirs = target.row.figure(results), target.against.figure(results, target.side)
    against = target.against.label if target.side == OURS else target.side
    goal = f"its / ours ≥ {target.least}" if target.least else f"ours / its ≤ {target.most}"
    figures = [_cell(target.row, ours), against, _cell(target.against, theirs)]
    if isinstance(ours, str) or isinstance(theirs, str):
        return [target.row.label, *figures, goal, "", "not judged"]
    share = median(ours) / target.scale / median(theirs)
    ratio = 1 / share if target.least else share
    met = ratio >= target.least if target.least else ratio <= target.most
    return [target.row.label, *figures, goal, _format_number(ratio), "met" if met else "**missed**"]


def _gil_cells(results, row):
    for whole in ("time", "CPU"):
        found = replace(row, measure=f"{row.measure}, of {whole}").figure(results)
        yield found if isinstance(found, str) else f"{median(found):.0%}"


def _cell(row, values):
    if isinstance(values, str):
        return values
    _, size = _unit(row)
    least, most = _format_number(min(values) / size), _format_number(max(values) / size)
    spread = f" ({least} to {most}; {len(values)})"
    return format_amount(row, median(values)) + (spread if len(values) > 1 else "")


def _format_number(value):
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}"
