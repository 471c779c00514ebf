"""Users and roles."""

import base64
import hashlib
import hmac
import logging
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from fnmatch import fnmatchcase
from typing import Any

from hudi_flight_engine.errors import HudiError, did_you_mean
from hudi_flight_server.settings import SettingError, parse_toml, read_file


class AccessError(HudiError):
    """The call may not be made."""


class UnauthenticatedError(AccessError):
    """The token is missing, wrong or revoked."""

    code = "unauthenticated"


class DeniedError(AccessError):
    """The user lacks the role."""

    code = "denied"


class Role(IntEnum):
    """Each includes those before it."""

    READ = 1
    WRITE = 2
    ADMIN = 3


@dataclass(frozen=True)
class User:
    name: str | None
    access: Mapping[str, Role]
    """By pattern of table names. The highest that matches counts."""

    def has(self, role: Role, table: str) -> bool:
        access = self.access.items()
        return any(granted >= role and fnmatchcase(table, pattern) for pattern, granted in access)


@dataclass(frozen=True)
class Caller:
    """A user for the length of a call, during which the token file may change."""

    name: str | None
    look_up: Callable[[], User | None]

    def has(self, role: Role, table: str) -> bool:
        user = self.look_up()
        if user is None or user.name != self.name:
            raise UnauthenticatedError("the token was revoked")
        return user.has(role, table)

    def require(self, role: Role, table: str, purpose: str = "") -> None:
        """The answer is the same whether or not there is such a table."""
        if not self.has(role, table):
            raise DeniedError(
                f'the user "{self.name}" needs {role.name.lower()} access to "{table}"{purpose}'
            )


_ANYONE = User(None, {"*": Role.ADMIN})
ANONYMOUS = Caller(None, lambda: _ANYONE)
"""Every caller of a server that has no token file."""


@dataclass(frozen=True)
class Credentials:
    token: str = field(repr=False)
    name: str | None = None
    """Only a basic login gives one."""


def parse_authorization(headers: Sequence[str]) -> Credentials:
    """Some clients send the header twice, after a login: the password, then the bearer token."""
    if not headers:
        raise UnauthenticatedError(
            'this server needs a token: send "authorization: Bearer TOKEN", '
            "or log in with a name and the token as password"
        )
    scheme, _, value = headers[-1].partition(" ")
    if scheme.lower() == "bearer":
        return Credentials(value.strip())
    if scheme.lower() == "basic":
        with suppress(ValueError):
            # ADBC leaves the padding out.
            name, token = base64.b64decode(value.strip() + "==").decode().split(":", 1)
            if token.isascii() and token.isprintable():  # it goes back in a header
                return Credentials(token, name)
    raise UnauthenticatedError('the "authorization" header is not a valid Bearer or Basic one')


_KEYS = ("name", "token", "token_sha256", "access")
_ROLES = {role.name.lower(): role for role in Role}
_TOKEN = re.compile(r"[!-~]([ -~]*[!-~])?")
"""What a gRPC header can carry."""
_PATTERN = re.compile(r"[\w.*?-]+")
_LONGEST_NAME = 200


def digest_of(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()


def parse_users(content: bytes, path: str) -> dict[bytes, User]:
    """By the digests of their tokens. One name may have several, as while a token is replaced."""
    document = parse_toml(content, path)
    entries = document.pop("user", [])
    if document or not isinstance(entries, list) or not all(isinstance(e, dict) for e in entries):
        raise SettingError(f"{path}: expected only [[user]] entries")
    users: dict[bytes, User] = {}
    for number, entry in enumerate(entries, 1):
        try:
            _check_keys(entry)
            if (digest := _digest(entry)) in users:
                raise SettingError("an earlier user has the same token")
            users[digest] = User(_name(entry.get("name")), _access(entry.get("access")))
        except SettingError as error:
            raise SettingError(f"{path}, user {number}: {error}") from None
    return users


def _check_keys(entry: Mapping[str, Any]) -> None:
    for key in sorted(entry.keys() - _KEYS):
        advice = did_you_mean(key, _KEYS)
        raise SettingError(
            f'unknown key "{key}"{advice}' if advice else f"the keys are {', '.join(_KEYS)}"
        )


def _name(name: object) -> str:
    """A login ends its name at the first colon, and a shared commit joins names by commas."""
    is_text = isinstance(name, str) and name.isprintable() and 0 < len(name) <= _LONGEST_NAME
    if is_text and not re.search("[:,]", str(name)):
        return str(name)
    raise SettingError(f'"name" is 1 to {_LONGEST_NAME} printable characters, with no : or ,')


def _digest(entry: Mapping[str, Any]) -> bytes:
    token, hashed = entry.get("token"), entry.get("token_sha256")
    if (token is None) == (hashed is None):
        raise SettingError('give exactly one of "token" and "token_sha256"')
    if token is not None:
        if not (isinstance(token, str) and _TOKEN.fullmatch(token)):
            raise SettingError('"token" is printable ASCII, with no space at either end')
        return digest_of(token)
    if not (isinstance(hashed, str) and re.fullmatch(r"[0-9a-fA-F]{64}", hashed)):
        raise SettingError('"token_sha256" is 64 hexadecimal digits')
    if (digest := bytes.fromhex(hashed)) == digest_of(""):  # as from a variable that was not set
        raise SettingError('"token_sha256" is the hash of an empty token')
    return digest


def _access(access: object) -> dict[str, Role]:
    if not isinstance(access, dict) or not all(
        _PATTERN.fullmatch(pattern) and isinstance(role, str) and role in _ROLES
        for pattern, role in access.items()
    ):
        raise SettingError(
            '"access" gives "read", "write" or "admin" for quoted patterns of table names, '
            'as in { "*" = "read", "sales.*" = "write" }'
        )
    return {pattern: _ROLES[role] for pattern, role in access.items()}


POLL_SECONDS = 0.25
_log = logging.getLogger(__name__)

Identify = Callable[[Credentials], Caller]
_NOT_VALID = "the token, or the name that came with it, is not valid"


def owner_only(token: str) -> Identify:
    """For a server inside a program: one token, with every right and no name."""

    def identify(credentials: Credentials) -> Caller:
        if not hmac.compare_digest(digest_of(token), digest_of(credentials.token)):
            raise UnauthenticatedError(_NOT_VALID)
        return ANONYMOUS

    return identify


class TokenFile:
    def __init__(self, path: str, on_change: Callable[[], None]) -> None:
        self._path = path
        self._on_change = on_change
        content = read_file(path, "--token-file")
        self._by_digest = parse_users(content, path)
        self._closed = threading.Event()
        self._thread = threading.Thread(
            target=self._watch, args=[content], name="hudi-tokens", daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def identify(self, credentials: Credentials) -> Caller:
        """Every digest is compared in full, so the time taken says nothing about any of them."""
        digest, found = digest_of(credentials.token), None
        for known, user in self._by_digest.items():
            if hmac.compare_digest(known, digest):
                found = user
        if found is None or credentials.name not in (None, found.name):
            raise UnauthenticatedError(_NOT_VALID)
        return Caller(found.name, lambda: self._by_digest.get(digest))

    def _watch(self, content: bytes) -> None:
        """A change counts once it is seen twice, so that a half-written file revokes nobody."""
        handled: bytes | str = content
        previous = handled
        while not self._closed.wait(POLL_SECONDS):
            try:
                seen = self._read()
                if seen == previous != handled:
                    self._load(seen)
                    handled = seen
                previous = seen
            except Exception:  # or no token could ever be revoked again
                _log.exception("reading the token file again failed")

    def _read(self) -> bytes | str:
        """The content, or why there is none."""
        try:
            return read_file(self._path, "--token-file")
        except SettingError as error:
            return str(error)

    def _load(self, seen: bytes | str) -> None:
        try:
            if isinstance(seen, str):
                raise SettingError(seen)
            self._by_digest = parse_users(seen, self._path)
        except SettingError as error:
            _log.error("the users stay as they were: %s", error)
            return
        _log.info("the token file was read again, and has %d tokens", len(self._by_digest))
        self._on_change()
