"""Waiting as PyTorch does: a time-out or a cancelled task ends the wait, and the operation goes on."""

import asyncio
import threading
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

import weft
from weft._asyncio import _end_of

from ._memory import Registration

Futures = Sequence[weft.Future[None]]
_OF_THE_CONNECTION = (weft.PeerLost, weft.Unreachable, weft.ConnectionRefused, weft.Closed)
_STILL_PENDING = "the wait timed out, and the operation is still pending"
# A small transfer ends sooner than an event loop would wake up.
_BRIEF_WAIT_S = 50e-6


def for_pytorch(error: weft.Error) -> Exception:
    """PyTorch's callers catch `RuntimeError` for a failure that is not their own mistake. The cause is Weft's error."""
    if isinstance(error, ValueError | TimeoutError):
        return error
    kind = dist.DistNetworkError if isinstance(error, _OF_THE_CONNECTION) else dist.DistBackendError
    translated: Exception = kind(str(error))
    translated.__cause__ = error
    return translated


class Pending:
    """A transport's operations whose outcome nobody has seen, with the memory that each uses. Any thread may call."""

    def __init__(self) -> None:
        self._uses: dict[weft.Future[None], Sequence[Registration]] = {}
        self._sift_at = 64

    def add(self, future: weft.Future[None], memories: Sequence[Registration]) -> weft.Future[None]:
        self._uses[future] = memories
        if len(self._uses) >= self._sift_at:
            self._sift()
        return future

    def _sift(self) -> None:
        """Keeps what is unfinished, and one failure for `close` to raise."""
        finished = [future for future in self.all() if future.done()]
        failed = next((future for future in finished if future.error()), None)
        for future in finished:
            if future is not failed:
                self._uses.pop(future, None)
        self._sift_at = 2 * len(self._uses) + 64

    def all(self) -> Futures:
        return list(self._uses.copy())

    def uses(self, memory: Registration) -> bool:
        return any(memory in used and not future.done() for future, used in self._uses.copy().items())

    def take_failure(self, finished: Futures) -> Exception | None:
        first = None
        for future in finished:
            self._uses.pop(future, None)
            first = first or future.error()
        return first and for_pytorch(first)


def until_finished(futures: Futures, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for future in futures:
        if not future.done(seconds):
            raise TimeoutError(_STILL_PENDING)
        seconds = deadline - time.monotonic()


async def until_finished_async(futures: Futures, seconds: float) -> None:
    if futures and futures[-1].done(min(seconds, _BRIEF_WAIT_S)) and all(future.done() for future in futures):
        await asyncio.sleep(0)  # Or a loop of short transfers would keep other tasks out.
        return
    ends = [_end_of(future) for future in futures if not future.done()]
    if ends and (await asyncio.wait(ends, timeout=seconds))[1]:
        raise TimeoutError(_STILL_PENDING)


class WeftWork(dist.Work):  # type: ignore[misc]
    """Its future completes on Weft's callback thread, so it needs neither polling nor an event loop."""

    _lock = threading.Lock()
    _future: Any = None
    _is_announced = False

    def __init__(self, futures: Futures, pending: Pending, timeout: float) -> None:
        super().__init__()
        self._futures, self._pending, self._timeout = futures, pending, timeout

    def is_completed(self) -> bool:
        return all(future.done() for future in self._futures)

    def is_success(self) -> bool:
        return self.is_completed() and self.exception() is None

    def exception(self) -> Exception | None:
        return self._pending.take_failure(self._futures) if self.is_completed() else None

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Without a time-out, or with one of zero, it takes that of the call that started it."""
        seconds = timeout.total_seconds() if timeout is not None else 0
        if seconds < 0:
            raise ValueError(f"the timeout must be finite and nonnegative, and not {seconds}")
        until_finished(self._futures, seconds or self._timeout)
        if failure := self._pending.take_failure(self._futures):
            raise failure
        return True

    def synchronize(self) -> None:
        self.wait()

    def result(self) -> list[Any]:
        self.wait()
        return []

    def get_future(self) -> Any:
        with self._lock:
            is_new = self._future is None
            if is_new:
                self._future = torch.futures.Future()
        for future in self._futures if is_new else ():
            if not future.done():
                future.add_done_callback(lambda _: self._announce())
        self._announce()
        return self._future

    def _announce(self) -> None:
        with self._lock:
            if self._is_announced or not self.is_completed():
                return
            self._is_announced = True
        if failure := self.exception():
            self._future.set_exception(failure)
        else:
            self._future.set_result([])
