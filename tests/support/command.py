"""The command line, run in this process."""

import json
import shlex

from typer.testing import CliRunner

from hudi_flight_tools.cli import app


def run(line, *more, input=None, env=None):
    """The line is split as a shell would, and `more` is passed as it is."""
    arguments = [*shlex.split(line), *map(str, more)]
    return CliRunner().invoke(app, arguments, input, env, False, prog_name="hudi-flight")


def run_for_output(line, *more):
    result = run(line, *more)
    assert result.exit_code == 0, result.output
    return result.stdout


def run_for_json(line, *more):
    return json.loads(run_for_output(line, *more, "--json"))
