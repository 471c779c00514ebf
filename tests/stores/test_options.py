"""Storage options that change the requests reach the store."""

from dataclasses import replace

import fsspec.config
import pytest

pytestmark = pytest.mark.stores


def write_and_read(location, **options):
    storage = replace(location, options=location.options | options).storage()
    storage.replace("file", b"content")
    assert storage.read("file") == b"content"


def test_s3_gets_extra_arguments_with_the_requests_that_take_them(proxied_s3):
    proxy, location = proxied_s3
    write_and_read(
        location, requester_pays="true", s3_additional_kwargs='{"CacheControl": "private"}'
    )
    put, get = (request.headers for request in proxy.requests)
    assert (put["cache-control"], get.get("cache-control")) == ("private", None)
    assert put["x-amz-request-payer"] == get["x-amz-request-payer"] == "requester"


@pytest.mark.parametrize(("requester_pays", "project"), [("true", "test"), ("other", "other")])
def test_gcs_gets_the_paying_project_and_the_sessions_arguments(fake_gcs, requester_pays, project):
    with fake_gcs.proxied() as (proxy, location):
        session = '{"headers": {"x-team": "lake"}}'
        write_and_read(location, requester_pays=requester_pays, session_kwargs=session)
    assert len(proxy.requests) == 2
    for request in proxy.requests:
        assert f"userProject={project}" in request.target
        assert request.headers["x-team"] == "lake"


def test_s3_takes_options_from_the_fsspec_configuration(proxied_s3, monkeypatch):
    proxy, location = proxied_s3
    options = {"requester_pays": True, "s3_additional_kwargs": {"CacheControl": "private"}}
    monkeypatch.setitem(fsspec.config.conf, "s3", options)
    write_and_read(location)
    put = proxy.requests[0].headers
    assert put.get("cache-control") == "private"
    assert put.get("x-amz-request-payer") == "requester"


def test_gcs_takes_options_from_the_fsspec_configuration(fake_gcs, monkeypatch):
    options = {"requester_pays": "other", "session_kwargs": {"headers": {"x-team": "lake"}}}
    monkeypatch.setitem(fsspec.config.conf, "gcs", options)
    with fake_gcs.proxied() as (proxy, location):
        write_and_read(location)
    assert "userProject=other" in proxy.requests[0].target
    assert proxy.requests[0].headers["x-team"] == "lake"
