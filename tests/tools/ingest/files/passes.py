from contextlib import suppress
from itertools import count

from hudi_flight_tools.ingest.sources.files.input_reader import WrongGuessError


def read_all(reader):
    """The rows of the first pass whose guess holds, and how many passes were opened."""
    passes = count(1)
    while True:
        with suppress(WrongGuessError), reader.open_pass() as batches:
            number = next(passes)
            return batches.read_all(), number
