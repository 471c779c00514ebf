"""A table as a new server opens it, with a record of what it reads."""

import pytest

from hudi_flight_engine import Table
from hudi_flight_engine.format.file_names import parse_file_name
from hudi_flight_engine.read import index_access, pruning
from hudi_flight_engine.storage.local import LocalStorage


class WatchedStorage(LocalStorage):
    def __init__(self, folder):
        super().__init__(folder)
        self.paths = []

    def read(self, path):
        self.paths.append(path)
        return super().read(path)

    def read_ranges(self, path, spans):
        self.paths.append(path)
        return super().read_ranges(path, spans)

    def open(self, path):
        self.paths.append(path)
        return super().open(path)


class ColdTable(Table):
    def __init__(self, folder):
        self._watched = WatchedStorage(folder)
        super().__init__(self._watched)

    def groups_read(self):
        """The file ids of the data files that were read since the last time of asking."""
        paths = [path for path in self.paths_read() if not path.startswith(".hoodie/")]
        names = (parse_file_name(path.rpartition("/")[2]) for path in paths)
        return {name.file_id for name in names if name}

    def paths_read(self):
        paths, self._watched.paths = self._watched.paths, []
        return paths


@pytest.fixture
def eager(monkeypatch):
    """Ask the indexes however small the table is."""
    monkeypatch.setattr(index_access, "FEW_FILES", 1)
    monkeypatch.setattr(pruning, "FEW_FILES", 1)
    monkeypatch.setattr(pruning, "_MANY_FILES", 1)
    monkeypatch.setattr(index_access, "_INDEX_QUERY_COST", 0)
    monkeypatch.setattr(pruning, "_KEYS_PER_OPENING", 10**6)
