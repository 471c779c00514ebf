"""Locations and storage options. Nothing here makes a request."""

import pytest

from hudi_flight_engine.errors import InvalidRequestError, UnsupportedError
from hudi_flight_engine.storage.clouds.connection import parse_uri
from hudi_flight_engine.storage.clouds.driver import check_options
from hudi_flight_engine.storage.locations import folder_name


@pytest.mark.parametrize(
    ("uri", "expected"),
    [
        ("s3://b", ("s3", "b", "")),
        ("s3a://b.c/x/y/", ("s3", "b.c", "x/y")),
        ("gs://b/a%20b#c", ("gs", "b", "a%20b#c")),
        ("az://c/x", ("az", "c", "x")),
        ("abfss://c@account.dfs.core.windows.net/x", ("az", "c", "x")),
    ],
)
def test_locations(uri, expected):
    store, folder = parse_uri(uri, {})
    assert (store.cloud, store.bucket, folder) == expected


def test_an_azure_host_names_the_account():
    store, _ = parse_uri("abfs://c@account.dfs.example/x", {})
    assert store.arguments() == {"account_name": "account", "account_host": "account.blob.example"}


@pytest.mark.parametrize("uri", ["s3://", "s3://b//x", "gs://b/../x", "s3://key:hush@b/x"])
def test_a_malformed_location_is_refused_and_not_repeated(uri):
    with pytest.raises(InvalidRequestError, match=r"must look like \w+://BUCKET/FOLDER$"):
        parse_uri(uri, {})


def test_another_scheme_is_refused():
    with pytest.raises(UnsupportedError, match="hdfs:// locations"):
        parse_uri("hdfs://b/x", {})


def test_options_are_typed_nested_and_chosen_by_cloud():
    options = {
        "secret": "12345",
        "anon": "False",
        "token": "shared",
        "s3.token": "own",
        "gs.project": "other",
        "config_kwargs.read_timeout": "30",
        "client_kwargs": '{"verify": false}',
        "client_kwargs.region_name": "north",
    }
    store, _ = parse_uri("s3://b", options)
    assert store.arguments() == {
        "secret": "12345",
        "anon": False,
        "token": "own",
        "config_kwargs": {"read_timeout": 30},
        "client_kwargs": {"verify": False, "region_name": "north"},
    }
    assert "12345" not in repr(store)


@pytest.mark.parametrize(
    "options", [{"token": "{hush"}, {"read_timeout": "hush"}, {"a": "hush", "a.b": "hush"}]
)
def test_a_malformed_option_is_refused_and_not_repeated(options):
    store, _ = parse_uri("s3://b", options)
    with pytest.raises(InvalidRequestError, match="must be a") as caught:
        store.arguments()
    assert "hush" not in str(caught.value)


def test_a_misspelled_option_is_refused():
    class System:
        def __init__(self, endpoint_url=None, **kwargs): ...

    with pytest.raises(InvalidRequestError, match='did you mean "endpoint_url"'):
        check_options({"endpoint": ""}, System)


def test_the_name_of_a_location(tmp_path):
    assert folder_name("s3://b/sales/trips/") == folder_name(tmp_path / "trips" / ".") == "trips"
