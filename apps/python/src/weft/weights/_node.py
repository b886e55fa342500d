"""What publishers and readers share: a worker that listens, a board, and an end that lets others finish."""

import atexit
import hashlib
import os
import threading
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Self

from .._native import Context, Worker
from ..errors import Closed, InvalidArgument
from ._board import Board, Entry
from ._loopback import Loopback
from ._torch import torch

SILENCE = 2.0
"""A reader whose pin has stood still for this many seconds is not waited for."""
_LONGEST_CLOSE = 30.0


@dataclass(frozen=True)
class Handle:
    """All that a reader needs. Pickle it, or send its fields. Whoever has it can read the weights."""

    address: str
    ranks: int
    key: str = field(repr=False)
    secret: str | None = field(repr=False)
    """None if the publisher's settings have a secret or a certificate, which the readers' then need too."""


def context_for(handle: Handle, settings: Mapping[str, Any]) -> Context:
    if not isinstance(handle, Handle):
        raise TypeError(f"this takes a Publisher's handle, and not a {type(handle).__name__}")
    return Context(**{**settings, **({} if handle.secret is None else {"secret": handle.secret})})


def listen_beside(handle: Handle) -> str:
    """A publisher that keeps to its host has peers that do."""
    if handle.address.startswith("["):
        return "[::1]:0" if handle.address.startswith("[::1]") else "[::]:0"
    return "127.0.0.1:0" if handle.address.startswith("127.") else "0.0.0.0:0"


def device_named(device: Any) -> Any:
    if device is not None and (device := torch.device(device)).type not in ("cpu", "cuda"):
        raise InvalidArgument(f"a copy of the weights lies on the CPU or a GPU, and not on {device}")
    return device


@cache
def this_host() -> bytes:
    """Only a hint of which relay is near."""
    try:
        name = Path("/proc/sys/kernel/random/boot_id").read_text() + str(Path("/proc/self/ns/net").readlink())
    except OSError:
        name = os.uname().nodename
    return hashlib.blake2b(name.encode(), digest_size=16).digest()


class Node:
    def __init__(self, context: Context, listen: str, ranks: int = 0) -> None:
        self._context = context
        self._server = Worker(context, on_peer_loss="keep_waiting")
        self._listener = self._server.listen(listen)
        self.address = self._listener.address
        self._board = Board(context, ranks)
        self._loopback = Loopback(context)
        self._lock = threading.Lock()
        self._is_closed = False
        self._process = os.getpid()
        _open_nodes.add(self)

    def _entry(self, ticket: int = 0, version: int = 0, generation: int = 0, digest: bytes = b"") -> Entry:
        return Entry(ticket, version, generation, digest, this_host(), self._board.key, self.address.encode())

    def _begin_call(self) -> None:
        """Not a context manager, which would add a tenth to a small pull."""
        if not self._lock.acquire(blocking=False):
            raise InvalidArgument(f"another call is using this {type(self).__name__}")
        if self._is_closed:
            self._end_call()
            raise Closed(f"this {type(self).__name__} has been closed")

    def _end_call(self) -> None:
        try:
            if self._is_closed:
                self._release()
        finally:
            self._lock.release()

    def _release(self) -> None:
        """Gives back what a call in another thread may have been using."""
        self._loopback.close()

    def close(self) -> None:
        """Lets those who are reading from here finish, for up to 30 s. A call in another thread fails with `Closed`."""
        if self._is_closed or self._process != os.getpid():
            return
        self._is_closed = True
        is_idle = self._lock.acquire(blocking=False)
        try:
            if is_idle:
                self._board.withdraw(SILENCE, _LONGEST_CLOSE)
        finally:
            self._server.close()
            if is_idle:
                self._release()
                self._lock.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *args: object) -> None:
        self.close()


_open_nodes: weakref.WeakSet[Node] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    for node in list(_open_nodes):
        node.close()
