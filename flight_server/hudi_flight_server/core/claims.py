"""Claims: how the servers of a warehouse in an object store keep out of each other's folders.

Whoever creates, moves or deletes a table first claims its folders. All claims lie in one small
file that changes by compare-and-swap, so two that overlap cannot both be made, and operations on
other folders wait for nothing but that swap.

A claim is a lease, and also a redo log: it records its transfer before the first file changes. If
its owner fails or dies, whoever comes next takes the claim over and finishes the transfer.
"""

from __future__ import annotations

import json
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from pathlib import PurePosixPath
from typing import Any

from hudi_flight_engine import Runtime
from hudi_flight_engine.errors import BusyError, ConflictError, CorruptError, StorageError
from hudi_flight_engine.spi import MAX_CLOCK_SKEW, Storage, log_failures, run_periodically
from hudi_flight_server.core.warehouse import Move, Transfer

CLAIMS_FILE = ".claims.json"
LEASE_SECONDS = 30
"""It outlasts a request and its retries, since a store cannot refuse the late delete of a server
that has lost its claim."""

_RENEW_SECONDS = 5
_TIMEOUT_SECONDS = 120
_FIRST_PAUSE_SECONDS = 0.02
_LONGEST_PAUSE_SECONDS = 0.5
_MAX_FAILED_SWAPS = 3
_MAX_SWAPS = 200


@dataclass(frozen=True)
class Claim:
    """One operation's sole right to some folders, and to all that lies above or below them."""

    owner: str
    folders: list[str]
    transfer: Transfer | None = None
    renewed_at: str | None = None
    """In ISO 8601. None once the owner has given up."""
    num_renewals: int = 0

    def overlaps(self, folder: str) -> bool:
        path = PurePosixPath(folder)
        return any(
            path.is_relative_to(own) or own.is_relative_to(path)
            for own in map(PurePosixPath, self.folders)
        )


class Claims:
    """The claims of a warehouse. `finish` completes the transfer of one that was taken over."""

    def __init__(
        self, storage: Storage, runtime: Runtime, finish: Callable[[HeldClaim, Transfer], object]
    ) -> None:
        self._file = _ClaimsFile(storage, runtime)
        self._runtime = runtime
        self._finish = finish

    def current(self) -> list[Claim]:
        return self._file.load()[0]

    @contextmanager
    def holding(self, folders: Sequence[str]) -> Iterator[HeldClaim]:
        """Claim folders for a block, once the claims that are in the way have been settled."""
        while True:
            claim = Claim(self._runtime.new_uuid(), list(folders), None, self._now().isoformat())
            if self._try_to_add(claim):
                break
            self.settle(lambda other: any(map(other.overlaps, folders)))
        with self._keeping(claim) as held:
            yield held

    def settle(self, matters: Callable[[Claim], bool]) -> list[Transfer]:
        """Wait until no claim matters, taking over dead ones. Returns the transfers that it saw."""
        transfers: list[Transfer] = []
        first_seen: dict[tuple[str, int], float] = {}
        pause, waited = _FIRST_PAUSE_SECONDS, 0.0
        while claims := list(filter(matters, self.current())):
            for claim in claims:
                if claim.transfer and claim.transfer not in transfers:
                    transfers.append(claim.transfer)
                # Clocks may differ by minutes, but a live owner keeps renewing.
                since = first_seen.setdefault((claim.owner, claim.num_renewals), waited)
                if waited - since > LEASE_SECONDS or self._is_surely_dead(claim):
                    self._take_over(claim)
            if waited > _TIMEOUT_SECONDS:
                raise ConflictError(
                    "another request is still moving or copying a table there; try again"
                )
            _check_not_stopping(self._runtime)
            self._runtime.sleep(pause)
            waited, pause = waited + pause, min(pause * 1.5, _LONGEST_PAUSE_SECONDS)
        return transfers

    def finish_dead(self) -> None:
        """Take over the claims that are known to be dead without watching them."""
        for claim in filter(self._is_surely_dead, self.current()):
            with log_failures("finishing an interrupted move of a table"):
                self._take_over(claim)

    def _try_to_add(self, claim: Claim) -> bool:
        def add(claims: list[Claim]) -> list[Claim]:
            is_free = not any(one.overlaps(folder) for one in claims for folder in claim.folders)
            return [*claims, claim] if is_free else claims

        return claim in self._file.update(add)

    def _take_over(self, dead: Claim) -> None:
        claim = replace(dead, owner=self._runtime.new_uuid(), renewed_at=self._now().isoformat())
        if claim in self._file.update(lambda now: [claim if one == dead else one for one in now]):
            with self._keeping(claim) as held:
                if claim.transfer:
                    self._finish(held, claim.transfer)

    @contextmanager
    def _keeping(self, claim: Claim) -> Iterator[HeldClaim]:
        """Renew a claim during the block. After a failure, its transfer is left to the next."""
        held = HeldClaim(self._file, self._runtime, claim)
        try:
            with run_periodically(_RENEW_SECONDS, held.renew, "renewing a claim"):
                yield held
        except BaseException:
            with log_failures("giving up a claim"):
                held.give_up()
            raise
        with log_failures("releasing a claim"):  # the work is done, so the next finds none left
            held.release()

    def _is_surely_dead(self, claim: Claim) -> bool:
        if claim.renewed_at is None:
            return True
        return self._now() - datetime.fromisoformat(claim.renewed_at) > 2 * MAX_CLOCK_SKEW

    def _now(self) -> datetime:
        return self._runtime.clock()


class HeldClaim:
    """A claim of this server. Once another has taken it over, it can no longer be renewed."""

    def __init__(self, file: _ClaimsFile, runtime: Runtime, claim: Claim) -> None:
        self._file = file
        self._runtime = runtime
        self.folders = claim.folders
        self._owner = claim.owner
        self._renewed_at = datetime.fromisoformat(str(claim.renewed_at))

    def record(self, transfer: Transfer | None) -> None:
        """Say what is to be finished if this server dies. Raises if the claim is lost."""
        self._renew_with(lambda claim: replace(claim, transfer=transfer))

    def renew(self) -> None:
        self._renew_with(lambda claim: claim)

    def check(self) -> None:
        """Before a request that changes a folder, make sure that the lease will outlast it."""
        _check_not_stopping(self._runtime)
        if abs(self._runtime.clock() - self._renewed_at).total_seconds() > _RENEW_SECONDS:
            self.renew()

    def release(self) -> None:
        self._file.update(lambda claims: [one for one in claims if one.owner != self._owner])

    def give_up(self) -> None:
        """Let anyone take the claim over at once, or release it if it has nothing to finish."""
        self._file.update(
            lambda claims: [
                replace(one, renewed_at=None) if one.owner == self._owner else one
                for one in claims
                if one.owner != self._owner or one.transfer
            ]
        )

    def _renew_with(self, change: Callable[[Claim], Claim]) -> None:
        now = self._runtime.clock()

        def renewed(claim: Claim) -> Claim:
            if claim.owner != self._owner:
                return claim
            count = claim.num_renewals + 1
            return replace(change(claim), renewed_at=now.isoformat(), num_renewals=count)

        claims = self._file.update(lambda claims: list(map(renewed, claims)))
        if not any(claim.owner == self._owner for claim in claims):
            raise ConflictError("this server stalled, and another took its work over; repeat it")
        self._renewed_at = now


class _ClaimsFile:
    """The stored list of claims. It is never deleted: MinIO lets a swap create a missing file."""

    def __init__(self, storage: Storage, runtime: Runtime) -> None:
        self._storage = storage
        self._runtime = runtime
        self._mutex = threading.RLock()  # so that a server's own requests spoil no swap

    def load(self) -> tuple[list[Claim], str | None]:
        """Return the claims, and the file's tag."""
        if (found := self._storage.load(CLAIMS_FILE)) is None:
            return [], None
        try:
            return [_parse_claim(**one) for one in json.loads(found.data)["claims"]], found.tag
        except (KeyError, TypeError, ValueError) as error:
            raise CorruptError(
                f"the warehouse's {CLAIMS_FILE} is damaged; delete it when no table is being moved"
            ) from error

    def update(self, change: Callable[[list[Claim]], list[Claim]]) -> list[Claim]:
        """Store a change and return its result. After a lost reply, it is applied a second time."""
        self._storage.check_safe_to_write()
        num_failures = 0
        with self._mutex:
            for attempt in range(_MAX_SWAPS):
                old, tag = self.load()
                if (new := change(old)) == old:
                    return new
                content = {"claims": list(map(asdict, new)), "nonce": self._runtime.new_uuid()}
                try:
                    if self._storage.swap(CLAIMS_FILE, json.dumps(content).encode(), tag):
                        return new
                except StorageError:
                    num_failures += 1
                    if num_failures == _MAX_FAILED_SWAPS:
                        raise
                self._runtime.sleep(min(attempt * _FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS))
        raise ConflictError("other servers keep changing the warehouse; try again")


def _parse_claim(transfer: dict[str, Any] | None, **fields: Any) -> Claim:
    if transfer is None:
        return Claim(**fields)
    move = transfer["move"] and Move(**transfer["move"])
    return Claim(**fields, transfer=Transfer(transfer["source"], move))


def _check_not_stopping(runtime: Runtime) -> None:
    if runtime.scheduler.is_closed:
        raise BusyError("the server is shutting down; repeat the request to finish it")
