"""Every kind of storage keeps the promises of `Storage`."""

import random
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from urllib.parse import unquote

import pytest
from azure.storage.blob import BlobServiceClient

from hudi_flight_engine.errors import CorruptError, StorageError
from hudi_flight_engine.storage.base import ByteRange
from tests.support.proxy import Reply
from tests.support.stores import BUCKET

pytestmark = pytest.mark.stores

ODD_NAMES = ["a=b", "a b", "50%", "a%2Fb", "a+b", "a#b", "a?b", "a*", "g[1]", "g1", "a:b;c", "é日"]
ODD_NAMES += ["a?versionId=1", "a?generation=1", "a&b<c>", "{0}"]


@pytest.fixture
def storage(location):
    return location.storage()


def race(contender):
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(contender, [bytes([n]) for n in range(8)]))


def test_it_is_safe_to_write_and_the_probe_leaves_nothing(storage):
    storage.check_safe_to_write()
    assert storage.names(".hoodie") == []


def test_what_is_missing(storage):
    assert storage.names("no") == []
    assert storage.listing("no/such") == ({}, [])
    assert storage.modified("no") is None
    assert storage.load("no") is None
    storage.delete([])
    storage.delete(["no"])
    storage.delete(["no", "such"])
    storage.delete_folder("no")
    for read in (
        storage.read,
        storage.open,
        lambda path: storage.read_ranges(path, [ByteRange(0, 1)]),
    ):
        with pytest.raises(FileNotFoundError):
            read("no")


def test_a_listing_shows_one_level_and_no_checksums(storage):
    for path in ("a/x", "a/b/y", "a/b/c/z", "a/.x.crc", "ab"):
        storage.create(path, b"123")
    storage.touch("a/empty")
    assert storage.listing("a") == ({"x": 3, "empty": 0}, ["b"])
    assert sorted(storage.names("")) == ["a", "ab"]
    assert storage.read("a/empty") == b""


def test_nothing_is_cached(storage, location):
    storage.create("a/x", b"1")
    assert (storage.names("a"), storage.read("a/x")) == (["x"], b"1")
    other = location.storage()
    other.replace("a/x", b"22")
    other.create("a/y", b"")
    assert (storage.listing("a").files, storage.read("a/x")) == ({"x": 2, "y": 0}, b"22")


def test_names_are_taken_literally(storage):
    for name in ODD_NAMES:
        storage.create(f"{name}/{name}", name.encode())
    assert sorted(storage.names("")) == sorted(ODD_NAMES)
    for name in ODD_NAMES:
        assert storage.names(name) == [name]
        assert storage.read(f"{name}/{name}") == name.encode()
    storage.delete(f"{name}/{name}" for name in ODD_NAMES if name != "g1")
    assert [name for name in ODD_NAMES if storage.names(name)] == ["g1"]


@pytest.mark.parametrize("path", ["../x", "a/../../x", "/x"])
def test_no_path_leaves_the_folder(storage, path):
    with pytest.raises(CorruptError, match="leaves the table's folder"):
        storage.replace(path, b"")


@pytest.mark.parametrize("second", [b"", b"first", b"second"])
def test_create_never_overwrites(storage, second):
    storage.create("x", b"first")
    with pytest.raises(FileExistsError):
        storage.create("x", second)
    assert storage.read("x") == b"first"


def test_copies_never_overwrite(storage):
    storage.create("a/file", b"first")
    storage.create_copies(["a/file", "b/file"], b"second")
    assert (storage.read("a/file"), storage.read("b/file")) == (b"first", b"second")


def test_one_of_many_creates_wins(storage):
    def create(data):
        try:
            storage.create("x", data)
        except FileExistsError:
            return None
        return data

    assert list(filter(None, race(create))) == [storage.read("x")]


def test_swap_needs_the_current_tag(storage):
    first = storage.swap("x", b"1", None)
    assert storage.swap("x", b"2", None) is None
    second = storage.swap("x", b"3", first)
    assert storage.swap("x", b"4", first) is None
    assert storage.load("x") == (b"3", second)


def test_one_of_many_swaps_wins(storage):
    tag = storage.swap("x", b"start", None)
    outcomes = race(lambda data: (data, storage.swap("x", data, tag)))
    assert [one for one in outcomes if one[1]] == [storage.load("x")]


def test_ranges(storage):
    storage.create("x", b"0123456789")
    ranges = [
        ByteRange(7, 9),
        ByteRange(0, 1),
        ByteRange(3, 3),
        ByteRange(8, 20),
        ByteRange(10, 12),
    ]
    assert storage.read_ranges("x", ranges) == [b"78", b"0", b"", b"89", b""]


def test_a_large_file_goes_up_and_comes_back_in_parts(storage):
    data = random.Random(0).randbytes(25 << 20)
    with storage.output("a/large") as file:
        file.write(data)
    assert storage.listing("a").files == {"large": len(data)}
    assert storage.read("a/large") == data
    assert storage.read_ranges("a/large", [ByteRange(5, len(data) - 5)]) == [data[5:-5]]


def test_modified(storage):
    storage.touch("x")
    assert abs(storage.modified("x") - datetime.now(UTC)) < timedelta(hours=0.2)


def test_deleting_a_folder_spares_its_namesakes(storage):
    for path in ("a/x", "a/b/y", "ab/z"):
        storage.touch(path)
    storage.delete_folder("a")
    assert storage.names("") == ["ab"]


def test_the_directories_of_a_hierarchical_namespace_are_not_files(azurite):
    location = azurite.location()
    storage, root = location.storage(), location.uri.rpartition("/")[2]
    storage.touch("a/b/y")
    with BlobServiceClient.from_connection_string(location.options["connection_string"]) as service:
        for folder in ("a", "a/b", "a/empty"):
            blob = service.get_blob_client(BUCKET, f"{root}/{folder}")
            blob.upload_blob(b"", metadata={"hdi_isfolder": "true"})
    assert storage.paths_under("") == ["a/b/y"]
    storage.delete_folder("a")
    assert storage.names("") == []


def delete_folder_with_refused_directories(azurite, status, code):
    """Return the files that are left, and the directories that the store was asked to delete."""

    def refuse(request):
        if request.method != "DELETE":  # files go in batches, which are POSTs
            return proxy.forward(request)
        asked.append(unquote(request.target.partition("?")[0]).rpartition(f"/{root}/")[2])
        return Reply(status, headers=[("x-ms-error-code", code)])

    with azurite.proxied() as (proxy, location):
        storage, root, asked = location.storage(), location.uri.rpartition("/")[2], []
        for path in ("a/x", "a/b/y", "c/z"):
            storage.touch(path)
        proxy.intercept = refuse
        storage.delete_folder("a")
        return storage.paths_under(""), asked


@pytest.mark.parametrize(
    ("status", "code"), [(400, "OperationNotSupportedOnDirectory"), (409, "DirectoryIsNotEmpty")]
)
def test_a_directory_that_azure_keeps_fails_no_delete(azurite, status, code):
    assert delete_folder_with_refused_directories(azurite, status, code) == (["c/z"], ["a"])


def test_any_other_refusal_of_a_directory_is_an_error(azurite):
    with pytest.raises(StorageError, match="InvalidUri"):
        delete_folder_with_refused_directories(azurite, 400, "InvalidUri")


def test_more_files_than_fit_a_page_or_a_batch(storage):
    names = [f"{n:04}" for n in range(1010)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(storage.touch, (f"a/{name}" for name in names)))
    assert sorted(storage.names("a")) == names
    storage.delete(f"a/{name}" for name in names[1:])
    assert storage.names("a") == names[:1]
