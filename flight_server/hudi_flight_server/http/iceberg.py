"""The Iceberg REST catalog: the routes of Iceberg's specification, for reading only.

A route decodes its request, calls `core/iceberg.py`, and encodes the result. No route reads a
request's body, and none hands out anything of the server's access to storage.
"""

import base64
import hashlib
import json
from bisect import bisect_right
from collections.abc import Callable
from http import HTTPStatus
from typing import NoReturn
from urllib.parse import unquote

from aiohttp import web

from hudi_flight_engine.errors import InvalidRequestError, NotFoundError, UnsupportedError
from hudi_flight_server.core import iceberg
from hudi_flight_server.core.session import Session
from hudi_flight_server.http.port import ANY_PATH, Failure, Route

_NAMESPACE_SEPARATOR = "\x1f"
_MAX_PAGE_SIZE_DIGITS = 18
_NO_OAUTH = (
    "this server issues no tokens; give the client a token of the server's --token-file as its "
    '"token", in place of a credential, or turn OAuth off if the server has no such file'
)
_TYPES_BY_STATUS = {
    HTTPStatus.UNAUTHORIZED: "NotAuthorizedException",
    HTTPStatus.FORBIDDEN: "ForbiddenException",
    HTTPStatus.NOT_FOUND: "NoSuchTableException",
    HTTPStatus.NOT_ACCEPTABLE: "UnsupportedOperationException",
    HTTPStatus.CONFLICT: "AlreadyExistsException",
    HTTPStatus.INTERNAL_SERVER_ERROR: "InternalServerError",
    HTTPStatus.SERVICE_UNAVAILABLE: "ServiceUnavailableException",
}
"""Any other status is a `BadRequestException`."""

_Answer = Callable[[Session, web.Request], web.Response]


class _ReadOnlyError(UnsupportedError):
    """The request would change something."""


class _NoSuchPathError(NotFoundError):
    """The path is none of the specification's."""


# Reading


def _get_config(session: Session, request: web.Request) -> web.Response:
    """Describe the catalog. There is only one, so any `warehouse` will do.

    The writes are listed too. A client would otherwise refuse them itself, without saying why.
    """
    endpoints = [f"{method} /v1/{{prefix}}{path}" for method, path in (*_READS, *_WRITES)]
    return web.json_response({"defaults": {}, "overrides": {}, "endpoints": endpoints})


def _list_namespaces(session: Session, request: web.Request) -> web.Response:
    parent = _decode_namespace(request.query.get("parent", ""))
    page, token = _select_page(iceberg.list_namespaces(session, parent), request)
    namespaces = [namespace.split(".") for namespace in page]
    return web.json_response({"namespaces": namespaces, "next-page-token": token})


def _load_namespace(session: Session, request: web.Request) -> web.Response:
    iceberg.check_namespace(session, namespace := _namespace_of(request))
    return web.json_response({"namespace": namespace.split("."), "properties": {}})


def _check_namespace(session: Session, request: web.Request) -> web.Response:
    iceberg.check_namespace(session, _namespace_of(request))
    return web.Response(status=HTTPStatus.NO_CONTENT)


def _list_tables(session: Session, request: web.Request) -> web.Response:
    namespace = _namespace_of(request)
    page, token = _select_page(iceberg.list_tables(session, namespace), request)
    identifiers = [{"namespace": namespace.split("."), "name": table} for table in page]
    return web.json_response({"identifiers": identifiers, "next-page-token": token})


def _check_table(session: Session, request: web.Request) -> web.Response:
    iceberg.find_table(session, _namespace_of(request), _table_of(request))
    return web.Response(status=HTTPStatus.NO_CONTENT)


def _load_table(session: Session, request: web.Request) -> web.Response:
    snapshots = request.query.get("snapshots", "all").lower()
    if snapshots not in ("all", "refs"):
        raise InvalidRequestError(f'"snapshots" is all or refs, and not {snapshots!r}')
    metadata = iceberg.load_table(session, _namespace_of(request), _table_of(request))

    version = json.dumps([metadata.tag, metadata.location, snapshots])
    tag = hashlib.sha256(version.encode()).hexdigest()[:32]
    if any(known.value in (tag, "*") for known in request.if_none_match or ()):
        response = web.Response(status=HTTPStatus.NOT_MODIFIED)
    else:
        location = json.dumps(metadata.location)
        text = metadata.text if snapshots == "all" else _keep_referenced_snapshots(metadata.text)
        response = web.json_response(
            text=f'{{"metadata-location": {location}, "metadata": {text}, "config": {{}}}}'
        )
    response.etag = tag
    return response


def _keep_referenced_snapshots(text: str) -> str:
    """Leave out of a table's metadata the snapshots that no branch or tag names."""
    metadata = json.loads(text)
    referenced = {ref["snapshot-id"] for ref in metadata.get("refs", {}).values()}
    referenced.add(metadata.get("current-snapshot-id"))
    kept = [one for one in metadata.get("snapshots", ()) if one["snapshot-id"] in referenced]
    return json.dumps(metadata | {"snapshots": kept})


def _ignore_metrics(session: Session, request: web.Request) -> web.Response:
    return web.Response(status=HTTPStatus.NO_CONTENT)


# Names and pages


def _namespace_of(request: web.Request) -> str:
    return _decode_namespace(request.match_info["namespace"])


def _table_of(request: web.Request) -> str:
    return unquote(request.match_info["table"])  # it too may be escaped twice


def _decode_namespace(text: str) -> str:
    """Join a namespace's levels with dots, as our names have them.

    Some clients send dots themselves, and some escape the text twice. No level can hold a dot or
    a percent sign, so neither is ambiguous.
    """
    return unquote(text).replace(_NAMESPACE_SEPARATOR, ".")


def _select_page(names: list[str], request: web.Request) -> tuple[list[str], str | None]:
    """Return the page of sorted names that a request asks for, and the token of the next.

    A token is the last name of its page. So any server can go on from it, and no name is repeated
    or skipped when others come or go meanwhile.
    """
    size = _parse_page_size(request.query.get("pageSize"))
    if (token := request.query.get("pageToken")) is None:  # the client cannot ask for more
        return names, None
    rest = names[bisect_right(names, _decode_page_token(token)) :]
    if size is None or len(rest) <= size:
        return rest, None
    return rest[:size], base64.b16encode(rest[size - 1].encode()).decode()


def _parse_page_size(text: str | None) -> int | None:
    if text is None:
        return None
    if not (text.isdecimal() and len(text) <= _MAX_PAGE_SIZE_DIGITS and int(text) > 0):
        raise InvalidRequestError(f'"pageSize" is a whole number of at least 1, and not {text!r}')
    return int(text)


def _decode_page_token(token: str) -> str:
    try:
        return base64.b16decode(token).decode()
    except ValueError:
        raise InvalidRequestError(
            '"pageToken" is empty at first, and then the "next-page-token" of the last answer'
        ) from None


# Refusals


def _refuse_write(session: Session, request: web.Request) -> NoReturn:
    raise _ReadOnlyError(
        "this Iceberg catalog is read-only, since its tables are Hudi tables; write to them and "
        "change them through hudi-flight, by Arrow Flight or Flight SQL"
    )


def _refuse_credentials(session: Session, request: web.Request) -> NoReturn:
    raise UnsupportedError(
        "this catalog does not hand out credentials or sign requests; give the client its own "
        "access to the storage"
    )


def _refuse_planning(session: Session, request: web.Request) -> NoReturn:
    raise UnsupportedError("this catalog does not plan scans; load the table, and plan from that")


def _refuse_views(session: Session, request: web.Request) -> NoReturn:
    raise UnsupportedError("this catalog does not serve views; read them with Flight SQL")


def _refuse_oauth(session: Session, request: web.Request) -> NoReturn:
    raise InvalidRequestError(_NO_OAUTH)


def _refuse_path(session: Session, request: web.Request) -> NoReturn:
    raise _NoSuchPathError(
        f"the Iceberg catalog has no {request.method} {request.path}; "
        "its URI ends with /iceberg, and it takes no prefix"
    )


def _encode_failure(failure: Failure) -> web.Response:
    """Put an error in the body that the specification gives it."""
    # Every write has 403 among its answers, and a client then knows that nothing was committed.
    status = HTTPStatus.FORBIDDEN if isinstance(failure.error, _ReadOnlyError) else failure.status
    type = _TYPES_BY_STATUS.get(status, "BadRequestException")
    if isinstance(failure.error, iceberg.NoSuchNamespaceError):
        type = "NoSuchNamespaceException"
    elif isinstance(failure.error, _NoSuchPathError):
        type = "NotFoundException"
    error = {"message": failure.message, "type": type, "code": status.value}
    return web.json_response({"error": error}, status=status)


def _encode_oauth_failure(failure: Failure) -> web.Response:
    """Refuse in OAuth's own form. A client that asks for a token has none, so all get the same."""
    body = {"error": "unsupported_grant_type", "error_description": _NO_OAUTH}
    return web.json_response(body, status=HTTPStatus.BAD_REQUEST)


# The routes

_NAMESPACE = "/namespaces/{namespace}"
_TABLE = f"{_NAMESPACE}/tables/{{table}}"
_VIEW = f"{_NAMESPACE}/views/{{view}}"
_READS: dict[tuple[str, str], tuple[str, _Answer]] = {
    ("GET", "/namespaces"): ("iceberg_list", _list_namespaces),
    ("GET", _NAMESPACE): ("iceberg_list", _load_namespace),
    ("HEAD", _NAMESPACE): ("iceberg_list", _check_namespace),
    ("GET", f"{_NAMESPACE}/tables"): ("iceberg_list", _list_tables),
    ("GET", _TABLE): ("iceberg_load", _load_table),
    ("HEAD", _TABLE): ("iceberg_list", _check_table),
}
_WRITES = (
    ("POST", "/namespaces"),
    ("DELETE", _NAMESPACE),
    ("POST", f"{_NAMESPACE}/properties"),
    ("POST", f"{_NAMESPACE}/tables"),
    ("POST", f"{_NAMESPACE}/register"),
    ("POST", _TABLE),
    ("DELETE", _TABLE),
    ("POST", "/tables/rename"),
    ("POST", "/transactions/commit"),
)
_UNLISTED: dict[tuple[str, str], _Answer] = {
    ("GET", "/config"): _get_config,
    ("POST", f"{_TABLE}/metrics"): _ignore_metrics,
    ("GET", f"{_TABLE}/credentials"): _refuse_credentials,
    ("POST", f"{_TABLE}/sign"): _refuse_credentials,
    ("*", f"{_TABLE}/plan{ANY_PATH}"): _refuse_planning,
    ("POST", f"{_TABLE}/tasks"): _refuse_planning,
    ("*", f"{_NAMESPACE}/views"): _refuse_views,
    ("*", _VIEW): _refuse_views,
    ("POST", f"{_NAMESPACE}/register-view"): _refuse_views,
    ("POST", "/views/rename"): _refuse_views,
}
"""What the configuration does not name among the `endpoints`."""


def _route(method: str, path: str, kind: str, answer: _Answer) -> Route:
    return Route(method, f"/v1{path}", kind, answer, _encode_failure)


ROUTES = (
    *(_route(*endpoint, kind, answer) for endpoint, (kind, answer) in _READS.items()),
    *(_route(*endpoint, "iceberg_other", _refuse_write) for endpoint in _WRITES),
    *(_route(*endpoint, "iceberg_other", answer) for endpoint, answer in _UNLISTED.items()),
    Route("POST", "/v1/oauth/tokens", "iceberg_other", _refuse_oauth, _encode_oauth_failure),
    Route("*", f"/{ANY_PATH}", "iceberg_other", _refuse_path, _encode_failure),
)
