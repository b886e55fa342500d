"""What the machine can do with as many bytes and no engine: plain copies, and a bare socket."""

import ctypes
import select
import socket
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from .engine import Engine, Run
from .side import Side
from .work import Job, Transfer

_STEP = 512 << 10
"""What a socket call moves at most, so that the receiver finds the kernel's copy in the cache."""


class Copies(Engine):
    """Each side's core copies half of the bytes with `memcpy`, within its own process."""

    def __init__(self, side: Side, library: Path) -> None:
        super().__init__(side)
        self.gather = ctypes.CDLL(str(library)).weft_gather
        self.gather.argtypes = [ctypes.c_void_p] * 4 + [ctypes.c_size_t] * 2

    def close(self) -> None:
        pass

    def landed_here(self, job: Job) -> list[Transfer]:
        half = int(self.side.is_initiator)
        if job.row.page:
            return [
                Transfer(t.size, t.sources[half::2].copy(), t.targets[half::2].copy(), t.note) for t in job.transfers
            ]
        return [
            Transfer(t.size // 2, t.sources + half * t.size // 2, t.targets + half * t.size // 2, t.note)
            for t in job.transfers
        ]

    def transfers(self, job: Job) -> Run:
        halves, source, target = self.landed_here(job), self.side.source.data_ptr(), self.side.target.data_ptr()

        def run() -> None:
            for half in halves:
                self.gather(
                    target, half.targets.ctypes.data, source, half.sources.ctypes.data, len(half.sources), half.size
                )
            self.side.swap(None, lambda: None)

        return run


class BareSocket(Engine):
    """One connection that is never slept on, and gets each transfer's bytes in one piece."""

    def __init__(self, side: Side) -> None:
        super().__init__(side)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            address = side.swap(listener.getsockname())
            self.socket = socket.create_connection(address) if side.is_initiator else listener.accept()[0]
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket.setblocking(False)
        self.readable, self.writable = select.poll(), select.poll()
        self.readable.register(self.socket, select.POLLIN)
        self.writable.register(self.socket, select.POLLOUT)

    def close(self) -> None:
        self.socket.close()

    def notify(self, note: bytes) -> None:
        self.socket.send(note)

    def receive(self, count: int) -> list[bytes]:
        while not self.readable.poll(0):
            pass
        return [self.socket.recv(4096)]

    def _in_a_row(self, job: Job) -> list[Transfer]:
        ends = np.cumsum([0, *(t.size * len(t.sources) for t in job.transfers)])
        ends += job.transfers[0].targets[0] % (len(self.side.target) - ends[-1] + 8)
        return [Transfer(int(end - start), np.array([start]), np.array([start]), b"") for start, end in pairwise(ends)]

    def landed_here(self, job: Job) -> list[Transfer]:
        return self._in_a_row(job) if super().landed_here(job) else []

    def transfers(self, job: Job) -> Run:
        sends, is_read = self.side.sends(job), job.row.is_read
        pool = memoryview((self.side.source if sends else self.side.target).numpy())
        views = [pool[t.sources[0] :][: t.size] for t in self._in_a_row(job)]
        is_ready = (self.writable if sends else self.readable).poll
        move: Any = self.socket.send if sends else self.socket.recv_into

        def run() -> None:
            for view in views:
                if is_read:
                    self.signal(is_awaited=sends)
                moved = 0
                while moved < len(view):
                    if is_ready(0):
                        moved += move(view[moved : moved + _STEP])
                if not is_read:
                    self.signal(is_awaited=sends)

        return run
