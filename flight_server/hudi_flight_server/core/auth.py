"""Authentication and authorisation: who is making a request, and what they may do.

Users, their tokens and their roles come from the token file, which is read again whenever it
changes. No error message here quotes a value, since a token may have been put in the wrong place.
"""

from __future__ import annotations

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
from typing import Any, Protocol

from hudi_flight_engine.errors import HudiError, did_you_mean
from hudi_flight_server.core.warehouse import is_temporary, is_temporary_of
from hudi_flight_server.settings import SettingError, parse_toml, read_file

_POLL_SECONDS = 0.25
_INVALID_TOKEN = "the token, or the name that came with it, is not valid"
_USER_KEYS = ("name", "token", "token_sha256", "access")
_TOKEN = re.compile(r"[!-~]([ -~]*[!-~])?")
"""What a gRPC header can carry."""
_TABLE_PATTERN = re.compile(r"[\w.*?-]+")
_MAX_NAME_LENGTH = 200

_log = logging.getLogger(__name__)


class AccessError(HudiError):
    """The user may not make the request."""


class UnauthenticatedError(AccessError):
    """The token is missing, wrong or revoked."""

    code = "unauthenticated"


class DeniedError(AccessError):
    """The user lacks the role."""

    code = "denied"


class Role(IntEnum):
    """What a user may do to a table. Each role includes those before it."""

    READ = 1
    WRITE = 2
    ADMIN = 3


class RequireRole(Protocol):
    """Raises unless the user has a role on a name, as `Session.require` does."""

    def __call__(self, role: Role, name: str, purpose: str = "") -> None: ...


@dataclass(frozen=True)
class User:
    """An entry of the token file."""

    name: str
    access: Mapping[str, Role]
    """Roles by pattern of table names. The highest one that matches counts."""

    def has_role(self, role: Role, table: str) -> bool:
        grants = self.access.items()
        return any(granted >= role and fnmatchcase(table, pattern) for pattern, granted in grants)

    @property
    def may_write(self) -> bool:
        """Whether the user may write to any table at all, and so take up storage."""
        return any(granted >= Role.WRITE for granted in self.access.values())


@dataclass(frozen=True)
class Principal:
    """The authenticated user of a request. With no token file, it has every role.

    Its roles are looked up anew for each check, since the file may change during the request. It
    has no role on the temporary tables of others, and every role on its own if it may write at all.
    """

    name: str | None = None
    token_file: TokenFile | None = None
    token_digest: bytes = field(default=b"", repr=False)

    def has_role(self, role: Role, table: str) -> bool:
        if self.token_file is None:
            return True
        user = self.token_file.find_user(self.token_digest)
        if user is None or user.name != self.name:
            raise UnauthenticatedError("the token was revoked")
        if is_temporary(table):
            return is_temporary_of(self.name, table) and (role is Role.READ or user.may_write)
        return user.has_role(role, table)

    def require(self, role: Role, table: str, purpose: str = "") -> None:
        """Raise unless the user has the role. The error does not tell whether the table exists."""
        if self.has_role(role, table):
            return
        if is_temporary_of(self.name, table) and is_temporary(table):
            need = "write access to some table, to make or change a temporary one"
        else:
            need = f'{role.name.lower()} access to "{table}"{purpose}'
        raise DeniedError(f'the user "{self.name}" needs {need}')


ANONYMOUS = Principal()
"""The user of every request to a server that has no token file."""


@dataclass(frozen=True)
class Credentials:
    """What a client presents. Only a basic login gives a name."""

    token: str = field(repr=False)
    name: str | None = None


def parse_authorization(headers: Sequence[str]) -> Credentials:
    """Read the credentials in the values of an `authorization` header.

    The last value counts: after a login, some clients send the password and then the token.
    """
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
            if token.isascii() and token.isprintable():  # a login sends it back in a header
                return Credentials(token, name)
    raise UnauthenticatedError('the "authorization" header is not a valid Bearer or Basic one')


class TokenFile:
    """Authenticates the users of the token file, which a thread watches for changes.

    `on_change` is called on that thread, after the users have been replaced.
    """

    def __init__(self, path: str, on_change: Callable[[], None]) -> None:
        self._path = path
        self._on_change = on_change
        content = read_file(path, "--token-file")
        self._users = parse_users(content, path)
        self._closed = threading.Event()
        self._thread = threading.Thread(
            target=self._watch, args=[content], name="hudi-tokens", daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def authenticate(self, credentials: Credentials) -> Principal:
        digest, found = _hash_token(credentials.token), None
        # Every digest is compared in full, so the time taken says nothing about any of them.
        for known_digest, user in self._users.items():
            if hmac.compare_digest(known_digest, digest):
                found = user
        if found is None or credentials.name not in (None, found.name):
            raise UnauthenticatedError(_INVALID_TOKEN)
        return Principal(found.name, self, digest)

    def find_user(self, token_digest: bytes) -> User | None:
        return self._users.get(token_digest)

    def _watch(self, content: bytes) -> None:
        """Load a change once it is seen twice, so that a half-written file revokes nobody."""
        loaded: bytes | str = content
        previous = loaded
        while not self._closed.wait(_POLL_SECONDS):
            try:
                current = self._read()
                if current == previous and current != loaded:
                    self._reload(current)
                    loaded = current
                previous = current
            except Exception:  # if this thread ended, no token could ever be revoked again
                _log.exception("reading the token file again failed")

    def _read(self) -> bytes | str:
        """Return the file's content as bytes, or why it cannot be read as text."""
        try:
            return read_file(self._path, "--token-file")
        except SettingError as error:
            return str(error)

    def _reload(self, content: bytes | str) -> None:
        try:
            if isinstance(content, str):
                raise SettingError(content)
            self._users = parse_users(content, self._path)
        except SettingError as error:
            _log.error("the users stay as they were: %s", error)
            return
        _log.info("the token file was read again, and has %d tokens", len(self._users))
        self._on_change()


def parse_users(content: bytes, path: str) -> dict[bytes, User]:
    """Parse a token file into users, by the digests of their tokens.

    One name may have several entries, as it does while its token is being replaced.
    """
    document = parse_toml(content, path)
    entries = document.pop("user", [])
    if document or not isinstance(entries, list) or not all(isinstance(e, dict) for e in entries):
        raise SettingError(f"{path}: expected only [[user]] entries")
    users: dict[bytes, User] = {}
    for number, entry in enumerate(entries, 1):
        try:
            _check_keys(entry)
            if (digest := _parse_token(entry)) in users:
                raise SettingError("an earlier user has the same token")
            users[digest] = User(_parse_name(entry.get("name")), _parse_access(entry.get("access")))
        except SettingError as error:
            raise SettingError(f"{path}, user {number}: {error}") from None
    return users


def _check_keys(entry: Mapping[str, Any]) -> None:
    for key in sorted(entry.keys() - _USER_KEYS):
        # Only a near miss is quoted, since any other key may be a token.
        advice = did_you_mean(key, _USER_KEYS)
        raise SettingError(
            f'unknown key "{key}"{advice}' if advice else f"the keys are {', '.join(_USER_KEYS)}"
        )


def _parse_name(name: object) -> str:
    is_text = isinstance(name, str) and name.isprintable() and 0 < len(name) <= _MAX_NAME_LENGTH
    # A login ends its name at the first colon, and a group commit joins names with commas.
    if is_text and not re.search("[:,]", str(name)):
        return str(name)
    raise SettingError(f'"name" is 1 to {_MAX_NAME_LENGTH} printable characters, with no : or ,')


def _parse_token(entry: Mapping[str, Any]) -> bytes:
    """Return the digest of an entry's token, whether it is given plain or hashed."""
    token, hashed = entry.get("token"), entry.get("token_sha256")
    if (token is None) == (hashed is None):
        raise SettingError('give exactly one of "token" and "token_sha256"')
    if token is not None:
        if not (isinstance(token, str) and _TOKEN.fullmatch(token)):
            raise SettingError('"token" is printable ASCII, with no space at either end')
        return _hash_token(token)
    if not (isinstance(hashed, str) and re.fullmatch(r"[0-9a-fA-F]{64}", hashed)):
        raise SettingError('"token_sha256" is 64 hexadecimal digits')
    digest = bytes.fromhex(hashed)
    if digest == _hash_token(""):  # what hashing a shell variable that was not set gives
        raise SettingError('"token_sha256" is the hash of an empty token')
    return digest


def _parse_access(access: object) -> dict[str, Role]:
    roles = {role.name.lower(): role for role in Role}
    if not isinstance(access, dict) or not all(
        _TABLE_PATTERN.fullmatch(pattern) and isinstance(role, str) and role in roles
        for pattern, role in access.items()
    ):
        raise SettingError(
            '"access" gives "read", "write" or "admin" for quoted patterns of table names, '
            'as in { "*" = "read", "sales.*" = "write" }'
        )
    return {pattern: roles[role] for pattern, role in access.items()}


def _hash_token(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()
