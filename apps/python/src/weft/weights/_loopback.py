"""Copies within the process, as reads from itself. Weft writes past the caches, and so takes a quarter less time."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import TypeAlias

from .._native import Context, Endpoint, RemoteSlice, Slice, Worker
from ..errors import Error

Pairs: TypeAlias = Sequence[tuple[Slice, RemoteSlice]]


class _Link:
    def __init__(self, context: Context) -> None:
        self.worker = Worker(context, inline=True)
        with self.worker.listen() as listener:
            self.endpoint: Endpoint = self.worker.connect(listener.address).wait()
            self._other_end = listener.accept().wait()
        if "shm peer copies" not in self.endpoint.explain():
            raise Error("without that route, as on Arm and under gVisor, PyTorch is faster")


class Loopback:
    """Each thread that reads takes a link that is idle, and does the work itself."""

    def __init__(self, context: Context) -> None:
        self.context = context
        lanes = context.settings()["WEFT_TRANSPORTS"].value
        self.is_usable = lanes == "all" or "shm" in lanes
        self._idle: deque[_Link] = deque()

    def read(self, make_pairs: Callable[[], Pairs]) -> bool:
        """If either fails, the caller has to copy in another way."""
        try:
            link = self._take()
            link.endpoint.read(make_pairs()).wait()
        except Error:
            self.is_usable = False
            return False
        self._idle.append(link)
        return True

    def _take(self) -> _Link:
        try:
            return self._idle.pop()
        except IndexError:
            return _Link(self.context)

    def close(self) -> None:
        while self._idle:
            self._idle.pop().worker.close()
