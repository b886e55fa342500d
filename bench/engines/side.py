"""One of the two processes, which run the same program: its memory, and its line to the other."""

import os
import select
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import numpy as np
import torch

from .work import Job, Transfer

T = TypeVar("T")


def cpus_of(is_initiator: bool) -> list[int]:
    """Each side gets half of the CPUs, for all its threads."""
    cpus = sorted(os.sched_getaffinity(0))
    half = max(len(cpus) // 2, 1)
    return cpus[:half] if is_initiator else cpus[-half:]


class Side:
    def __init__(self, is_initiator: bool, other: Connection, pool: int) -> None:
        self.is_initiator, self._other = is_initiator, other
        # Both sides have the same source, in which no word is zero and no two are alike.
        self.source: Any = torch.arange(1, pool // 8 + 1).mul_(0x1E3779B97F4A7C15).view(torch.uint8)
        self.target: Any = torch.zeros(pool, dtype=torch.uint8)

    def swap(self, mine: T, meanwhile: Callable[[], object] | None = None) -> T:
        """Gives the other side's value, and so is a barrier too."""
        self._other.send(mine)
        if meanwhile:
            poll = select.poll()
            poll.register(self._other, select.POLLIN)
            while not poll.poll(0):
                meanwhile()
        theirs: T = self._other.recv()
        return theirs

    def start_together(self) -> float:
        """Gives the time, at which neither side is asleep."""
        self.swap(None, lambda: None)
        return time.perf_counter()

    def sends(self, job: Job) -> bool:
        return self.is_initiator != job.row.is_read

    def pieces(self, job: Job, transfer: Transfer) -> tuple[Any, Any]:
        """The tensor that the transfer uses on this side, and the offsets in it."""
        return (self.source, transfer.sources) if self.sends(job) else (self.target, transfer.targets)

    def take_payload(self, transfers: list[Transfer]) -> bool:
        """Says whether each piece has the right bytes, and zeroes it for the next job."""
        is_right = True
        for transfer in transfers:
            source, target = (
                np.lib.stride_tricks.sliding_window_view(
                    pool.numpy().view(np.int64), transfer.size // 8, writeable=True
                )
                for pool in (self.source, self.target)
            )
            step = max((256 << 10) // transfer.size, 1)
            for first in range(0, len(transfer.sources), step):
                chosen = first if step == 1 else slice(first, first + step)
                sources, targets = transfer.sources[chosen] // 8, transfer.targets[chosen] // 8
                is_right &= np.array_equal(source[sources], target[targets])
                target[targets] = 0
        return is_right
