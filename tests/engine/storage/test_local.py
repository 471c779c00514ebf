"""What is particular to a local disk."""

import errno
import os
import threading

import pytest

from hudi_flight_engine.errors import CorruptError, StorageError
from hudi_flight_engine.storage.local import LocalStorage


@pytest.fixture
def storage(tmp_path):
    return LocalStorage(tmp_path)


def test_create_never_replaces_and_leaves_nothing_staged(storage):
    storage.create("a/b/file", b"first")
    with pytest.raises(FileExistsError):
        storage.create("a/b/file", b"second")
    assert storage.read("a/b/file") == b"first"
    assert storage.names("a/b") == ["file"]


def test_copies_are_made_only_where_there_is_no_file(tmp_path, storage):
    storage.create("a/file", b"first")
    paths = ["a/file", "b/file", "c/d/file", "file"]
    storage.create_copies(paths, b"second")
    storage.replace("b/file", b"third")
    assert [storage.read(path) for path in paths] == [b"first", b"third", b"second", b"second"]
    assert not list(tmp_path.rglob(".*"))


def test_copies_may_lie_on_several_file_systems(storage, monkeypatch):
    link = os.link

    def link_within_folder(source, target):
        if os.path.dirname(source) != os.path.dirname(target):
            raise OSError(errno.EXDEV, "another file system")
        link(source, target)

    monkeypatch.setattr(os, "link", link_within_folder)
    storage.create_copies(["a/file", "b/file"], b"data")
    assert storage.read("a/file") == storage.read("b/file") == b"data"


def test_a_sync_that_fails_while_a_file_is_written_fails_the_write(storage, monkeypatch):
    failed = threading.Event()
    real_sync = os.fsync

    def fail_once(descriptor):  # as the system does
        if failed.is_set():
            return real_sync(descriptor)
        failed.set()
        raise OSError(errno.EIO, "lost")

    monkeypatch.setattr(os, "fsync", fail_once)
    with (
        pytest.raises(StorageError, match=r"cannot write base\.parquet: Input/output error"),
        storage.output("base.parquet"),
    ):
        failed.wait(60)


def test_hadoops_checksums_are_hidden_and_go_with_their_files(tmp_path, storage):
    for name in ("replaced", ".replaced.crc", "deleted", ".deleted.crc", "kept", ".kept.crc"):
        (tmp_path / name).write_bytes(b"old")
    storage.replace("replaced", b"newer")
    storage.delete(["deleted", "never there"])
    assert storage.listing("").files == {"replaced": 5, "kept": 3}
    assert [path.name for path in tmp_path.glob(".*")] == [".kept.crc"]


@pytest.mark.parametrize("folder", ["missing", "file"])
def test_what_is_no_folder_holds_nothing(storage, folder):
    storage.create("file", b"")
    assert storage.names(folder) == []
    assert storage.listing(folder) == ({}, [])
    assert storage.modified(f"{folder}/inner") is None
    with pytest.raises(FileNotFoundError):
        storage.read(f"{folder}/inner")


@pytest.mark.parametrize("path", ["../beside", "a/../../beside", "{root}/beside", "a\0b"])
def test_no_path_leaves_the_table(tmp_path, path):
    storage = LocalStorage(tmp_path / "table")
    with pytest.raises(CorruptError, match="leaves the table"):
        storage.create(path.format(root=tmp_path), b"")
    assert list(tmp_path.iterdir()) == []


def test_a_failure_names_only_the_relative_path(tmp_path, storage):
    (tmp_path / "folder").mkdir()
    with pytest.raises(StorageError, match=r"^cannot read folder: Is a directory$"):
        storage.read("folder")
