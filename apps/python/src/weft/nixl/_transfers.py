"""The handles of prepared lists and of transfers, and a transfer's way from posting to release."""

import dataclasses
import math
import struct
import time
from typing import Any

import numpy as np

import weft

from . import _notifications
from ._backend import Backend, RemoteAgent
from ._descriptors import Integers
from ._errors import nixlInvalidParamError, nixlNotPostedError, nixlRepostActiveError
from ._memory import PreparedList, Slices

# NIXL finishes small transfers inside `transfer`, so programs release them at once and expect them to arrive.
_GRACE_BEFORE_CANCEL_S = 0.01


@dataclasses.dataclass(frozen=True)
class nixlXferTelemetry:
    """Times are in microseconds, and `startTime` is on the monotonic clock."""

    startTime: int = 0
    postDuration: int = 0
    xferDuration: int = 0
    totalBytes: int = 0
    descCount: int = 0


class nixl_prepped_dlist_handle:
    def __init__(self, prepared: PreparedList, remote: RemoteAgent | None) -> None:
        self._prepared: PreparedList | None = prepared
        self._remote = remote

    def __repr__(self) -> str:
        return f"nixl_prepped_dlist_handle({id(self):#x}, released={self._prepared is None})"

    def release(self) -> None:
        self._prepared = self._remote = None


def index_array(indices: Any) -> Integers:
    """Gives a copy, since the caller may reuse its array."""
    if not isinstance(indices, np.ndarray):
        try:
            return np.frombuffer(struct.pack(f"{len(indices)}q", *indices), np.int64)
        except (TypeError, struct.error) as error:
            raise RuntimeError(f"indices must be a sequence of integers: {error}") from None
    if indices.ndim != 1:
        raise ValueError("indices numpy array must be 1D")
    return indices.astype(np.int64)


@dataclasses.dataclass(slots=True)
class Selection:
    """The descriptors that one side of a transfer takes from its list."""

    prepared: PreparedList
    indices: Integers
    pages: Integers

    def lengths(self) -> Integers:
        return self.prepared.lengths_of(self.pages)

    def continues_previous(self) -> Any:
        return (np.diff(self.indices) == 1) & self.prepared.are_adjacent(self.pages)


def check_lengths(local: Integers, remote: Integers) -> None:
    if len(local) != len(remote):
        raise nixlInvalidParamError(f"there are {len(local)} local descriptors, and {len(remote)} remote ones")
    if (differs := local != remote).any():
        place = int(differs.argmax())
        raise nixlInvalidParamError(f"descriptor {place} has {local[place]} bytes here, and {remote[place]} there")


@dataclasses.dataclass(slots=True)
class Transfer:
    """One operation of Weft's, which may be posted again once it has ended."""

    backend: Backend
    remote: RemoteAgent
    is_read: bool
    sides: tuple[Any, ...]
    """The arguments for the put or the read."""
    local: PreparedList | Slices
    local_pages: Integers | None
    count: int
    notification: bytes
    merged: tuple[Selection, Selection] | None = None
    """Unless the descriptors are to be counted as they were given."""
    _future: weft.Future[None] | None = None
    _large_notification: weft.Future[None] | None = None
    _started_ns: int = 0
    _posted_ns: int = 0

    def post(self, notification: bytes) -> str:
        self._started_ns = time.monotonic_ns()
        self.remote.check_valid()
        if self._future is not None and not self._future.done():
            raise nixlRepostActiveError("the transfer is still in progress")
        self.notification = notification or self.notification
        self._future = self._large_notification = None
        try:
            self._future = self.backend.post(self._start, self.local, self.local_pages)
        except weft.Error as error:
            raise self._failure(error) from error
        self._posted_ns = time.monotonic_ns()
        return self.state()

    def _start(self) -> weft.Future[None]:
        endpoint, note = self.remote.endpoint, None
        if self.notification:
            note, self._large_notification = _notifications.pack(endpoint, self.remote.token, self.notification)
        if self.is_read:
            return endpoint.read(*self.sides, note=note)
        return endpoint.put(*self.sides, note=note, visible=True)

    def state(self) -> str:
        if self._future is None:
            raise nixlNotPostedError("the transfer has not been posted")
        future = self._future
        if not future.done():
            return "PROC"
        # A large notification needs this process until its receiver has fetched it.
        if self._large_notification is not None and not future.error():
            future = self._large_notification
            if not future.done():
                return "PROC"
        if error := future.error():
            raise self._failure(error) from error
        return "DONE"

    def wait(self, seconds_since_post: float) -> None:
        for future in filter(None, (self._future, self._large_notification)):
            remaining = seconds_since_post - (time.monotonic_ns() - self._started_ns) / 1e9
            if remaining <= 0 or not future.done(within=remaining) or future.error():
                return

    def _failure(self, error: weft.Error) -> Exception:
        self._withdraw_notification()
        return self.backend.failure(self.remote, error)

    def _withdraw_notification(self) -> None:
        if self._large_notification is not None:
            self._large_notification.cancel()

    def telemetry(self) -> nixlXferTelemetry:
        if self.state() != "DONE" or self._future is None:
            return nixlXferTelemetry()
        count = self.count
        if self.merged:  # NIXL counts descriptors that follow each other on both sides as one.
            count -= int(np.count_nonzero(self.merged[0].continues_previous() & self.merged[1].continues_previous()))
        timing, post_us = self._future.timing(), (self._posted_ns - self._started_ns) // 1000
        transfer_us = max(round(timing.seconds * 1e6), post_us)
        return nixlXferTelemetry(self._started_ns // 1000, post_us, transfer_us, timing.bytes, count)

    def stop(self) -> None:
        """Returns only when the local memory is free, since an engine then gives the blocks to another request."""
        if self._future is None:
            return
        if not self._future.done(within=_GRACE_BEFORE_CANCEL_S):
            self._future.cancel()
            self._future.done(within=math.inf)
        if self._future.error():
            self._withdraw_notification()


class nixl_xfer_handle:
    """Dropping one without a release lets its transfer go on."""

    def __init__(self, agent: object, backend_name: str, transfer: Transfer) -> None:
        self._agent = agent  # The worker is closed when its agent goes.
        self._backend_name = backend_name
        self._transfer: Transfer | None = transfer

    def __repr__(self) -> str:
        return f"nixl_xfer_handle({id(self):#x}, released={self._transfer is None})"

    def _live(self) -> Transfer:
        if self._transfer is None:
            raise nixlInvalidParamError("the transfer's handle has been released")
        return self._transfer

    def release(self) -> None:
        if self._transfer is not None:
            self._transfer.stop()
            self._transfer = self._agent = None
