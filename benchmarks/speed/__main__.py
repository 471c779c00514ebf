"""Runs hudi-flight and its peers on the same rows, checks the rows, and reports the figures.

Figures are kept for each section and contender. What is not run again keeps its last ones.
"""

import argparse
import sys
import tempfile
import time
import traceback
from pathlib import Path
from statistics import median

from benchmarks.speed.chart import draw_chart
from benchmarks.speed.contenders import CONTENDERS
from benchmarks.speed.contenders.base import ROOT, SkippedError
from benchmarks.speed.inputs import FULL_ROWS, DataSet, data_set_specs
from benchmarks.speed.report import fill_page, make_tables
from benchmarks.speed.results import Results
from benchmarks.speed.trial import Trial
from benchmarks.speed.workload import SECTIONS
from tests.support.isolation import isolate_from_clouds

_MIN_ROWS = 20_000  # the changes need this many keys
_SECTIONS = {section.__name__: section for section in SECTIONS}


def main():
    isolate_from_clouds()
    options = _parse_arguments()
    folder = options.folder.resolve() / str(options.rows)
    if options.prepare:
        for name, spec in data_set_specs(options.rows).items():
            DataSet(folder / "inputs" / name, spec)
        return
    results = Results(folder / "results")
    chosen = [
        (name, contender, number > 0)
        for name, section in _SECTIONS.items()
        for number in range(options.rounds)
        for contender in SECTIONS[section]
        if name in options.sections and contender in options.contenders and not options.report
    ]
    passed = [_run(*part, folder, results, options) for part in chosen]
    _report(results, options.rows, folder)
    sys.exit(0 if all(passed) else 1)


def _parse_arguments():
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    add = parser.add_argument
    add("--sections", nargs="+", choices=_SECTIONS, default=_SECTIONS)
    add("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    add("--rows", type=int, default=FULL_ROWS, help="scales it all; only the default writes docs/")
    add("--runs", type=int, default=sys.maxsize, help="the most runs of any one measure")
    add("--rounds", type=int, default=1, help="the sides take so many turns, and runs are pooled")
    add("--folder", type=Path, default=ROOT / ".cache/bench", help="for inputs, tables and figures")
    add("--prepare", action="store_true", help="only make the inputs")
    add("--report", action="store_true", help="only report the kept figures")
    options = parser.parse_args()
    if options.rows < _MIN_ROWS or min(options.runs, options.rounds) < 1:
        parser.error(f"--rows must be at least {_MIN_ROWS}, --runs and --rounds at least 1")
    return options


def _run(section, name, is_repeat, folder, results, options):
    """False if it failed. The other parts still run, since each takes long."""
    print(f"{section}, {name}:", end=" ", flush=True)
    start = time.perf_counter()
    try:
        with (
            tempfile.TemporaryDirectory(dir=folder) as scratch,
            CONTENDERS[name](Path(scratch)) as contender,
        ):
            contender.start()
            trial = Trial(contender, folder, options.rows, options.runs)
            _SECTIONS[section](trial)
    except SkippedError as error:
        print(f"skipped: {error}")
        results.skip(section, name, str(error))
    except Exception as error:
        traceback.print_exc()
        results.fail(section, name, str(error).partition("\n")[0])
        return False
    else:
        medians = ", ".join(f"{key} {median(found):.3g}" for key, found in trial.values.items())
        print(f"right rows, in {time.perf_counter() - start:.0f} s; {medians}")
        save = results.add if is_repeat else results.save
        save(section, name, trial.values, contender.version)
    return True


def _report(results, rows, folder):
    tables = make_tables(results, rows)
    print("", *tables.values(), sep="\n\n")
    target = ROOT / "docs" if rows == FULL_ROWS else folder
    page = (ROOT / "docs/performance.md").read_text()
    (target / "performance.md").write_text(fill_page(page, tables))
    draw_chart(results, rows, target / "performance.svg")
    print(f"\nWrote performance.md and performance.svg in {target}")


if __name__ == "__main__":
    main()
