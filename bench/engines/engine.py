"""What the benchmark asks of each way to move data."""

import abc
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from .side import Side
from .work import Job, Kind, Transfer

Run = Callable[[], Any]
"""One side's part of a job. It gives the notes that it received, or None if the engine carries none."""


def humble_thread() -> ThreadPoolExecutor:
    """It gives way to any other at once. A peer's thread that spins would else keep a shared core for milliseconds."""
    return ThreadPoolExecutor(1, initializer=os.sched_setscheduler, initargs=(0, os.SCHED_IDLE, os.sched_param(0)))


class Engine(abc.ABC):
    """Both sides make one at the same time. A transfer starts when the one before it has landed."""

    progress: Callable[[], object] | None = None
    """What a side must keep calling while it waits for the other."""

    def __init__(self, side: Side) -> None:
        self.side = side

    def prepare(self, job: Job) -> Run:
        """Is not timed, and so only puts the job's offsets into the form in which a program would hold them."""
        if job.transfers:
            return self.transfers(job)
        return partial(self.round_trips if job.row.kind is Kind.ROUND_TRIPS else self.stream, job.notes)

    def timed(self, run: Run) -> tuple[Any, float]:
        """Starts together with the other side. Gives what `run` does, and its seconds."""
        start = self.side.start_together()
        return run(), time.perf_counter() - start

    def landed_here(self, job: Job) -> list[Transfer]:
        return [] if self.side.sends(job) else job.transfers

    @abc.abstractmethod
    def transfers(self, job: Job) -> Run: ...

    @abc.abstractmethod
    def close(self) -> None: ...

    def notify(self, note: bytes) -> None:
        raise NotImplementedError

    def receive(self, count: int) -> list[bytes]:
        """Waits for that many notes."""
        raise NotImplementedError

    def receive_flood(self, count: int) -> list[bytes]:
        return self.receive(count)

    def signal(self, is_awaited: bool) -> None:
        """For an engine with two-sided calls alone: the request that starts a read, or the answer that ends a put."""
        if is_awaited:
            self.receive(1)
        else:
            self.notify(b"!")

    def round_trips(self, notes: list[bytes]) -> list[bytes]:
        received: list[bytes] = []
        notify, receive, is_initiator = self.notify, self.receive, self.side.is_initiator
        for note in notes:
            if is_initiator:
                notify(note)
            received += receive(1)
            if not is_initiator:
                notify(received[-1])
        return received

    def stream(self, notes: list[bytes]) -> list[bytes] | None:
        if not self.side.is_initiator:
            received = self.receive_flood(len(notes))
            self.notify(b"all here")
            return received
        for note in notes:
            self.notify(note)
        self.receive(1)
        return None
