"""The users of the token file, as it is now."""

import hmac
import logging
import threading
from collections.abc import Callable

from hudi_flight_server.access.credentials import Credentials
from hudi_flight_server.access.errors import UnauthenticatedError
from hudi_flight_server.access.rights import ANONYMOUS, Caller
from hudi_flight_server.access.token_file import digest_of, parse_users
from hudi_flight_server.config import SettingError
from hudi_flight_server.config.sources import read_file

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


class Users:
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
