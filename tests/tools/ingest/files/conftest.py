import pytest

from hudi_flight_tools.ingest.options import FileOptions
from hudi_flight_tools.ingest.sources.files.input_files import open_input_files
from hudi_flight_tools.ingest.sources.files.input_reader import InputReader, TableRules
from tests.tools.ingest.files.passes import read_all


class Reader:
    """Reads files as a load does, with no server."""

    def __init__(self):
        self.notes = ""
        self.passes = 0

    def __call__(self, *contents, table=None, key=(), merges=False, name="in.csv", **settings):
        paths = [name, *(f"{number}{name}" for number in range(2, len(contents) + 1))]
        for path, content in zip(paths, contents, strict=True):
            with open(path, "wb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
        rules = TableRules(table or {}, key, merges_schema=merges)
        with open_input_files(paths) as files:
            reader = InputReader(files, FileOptions(**settings), rules)
            rows, self.passes = read_all(reader)
            self.notes = "\n".join(reader.notes)
        return rows


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Reader()
