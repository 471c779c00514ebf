"""Runs one target under atheris: `python -m tests.fuzz.worker TARGET FOLDER [libFuzzer's flags]`.

It goes on after an uncoded error, and saves one input for each line that raises any.
"""

import sys
import traceback
from pathlib import Path
from random import Random

import atheris

with atheris.instrument_imports(
    include=["hudi_flight", "hudi_flight_engine", "hudi_flight_server", "hudi_flight_tools"],
    enable_loader_override=False,
):
    from tests.fuzz.targets import TARGETS


def main(name, folder, *flags):
    target = TARGETS[name]

    def try_one(data):
        try:
            target.check(data)
        except Exception as error:
            saved = Path(folder, f"{name}-{type(error).__name__}-{_locate_error(error)}")
            if not saved.exists() or len(data) < saved.stat().st_size:
                saved.write_bytes(data)

    def next_input(data, max_bytes, seed):
        if seed % 2:
            return target.input(Random(seed))[:max_bytes]
        return atheris.Mutate(data, max_bytes)

    atheris.Setup([sys.argv[0], *flags], try_one, custom_mutator=next_input)
    atheris.Fuzz()


def _locate_error(error):
    frames = traceback.extract_tb(error.__traceback__)
    last = [frame for frame in frames if "hudi_flight" in frame.filename or frame is frames[2]][-1]
    return f"{Path(last.filename).stem}-{last.lineno}"


if __name__ == "__main__":
    main(*sys.argv[1:])
