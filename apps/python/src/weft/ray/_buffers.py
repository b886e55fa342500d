"""Host tensors to receive into. Faulting in fresh pages takes several times as long as filling them, so a large tensor
gets the storage of a recent one that the program has dropped, or else huge pages."""

import ctypes
import mmap
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from .._tensors import has_tensors

LEAST_REUSED = 64 << 10
KEPT_SECONDS = 2.0
_LEAST_HUGE = 4 << 20
_SPARE_BYTES = 256 << 20
_SPARE_COUNT = 64

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class _Buffer:
    """An ordinary storage, with which the program may do anything."""

    def __init__(self, size: int) -> None:
        self.storage = torch.UntypedStorage(size, device="cpu")
        self.address, self.size, self.given_at = self.storage.data_ptr(), size, 0.0
        self._own_references = sys.getrefcount(self.storage)
        if size >= _LEAST_HUGE:
            head = -self.address % mmap.PAGESIZE
            _madvise(self.address + head, (size - head) // mmap.PAGESIZE * mmap.PAGESIZE, mmap.MADV_HUGEPAGE)

    def is_in_use(self) -> bool:
        return has_tensors(self.storage) or sys.getrefcount(self.storage) > self._own_references

    def is_as_made(self) -> bool:
        storage = self.storage
        is_in_place = (storage.data_ptr(), storage.nbytes()) == (self.address, self.size)
        return is_in_place and storage.resizable() and not storage.is_shared() and not vars(storage)


class RecentBuffers:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._recent: list[_Buffer] = []  # The oldest is first.
        self._is_expiring = False

    def storages(self, sizes: Sequence[int]) -> list[Any]:
        with self._lock:
            spare: defaultdict[int, list[_Buffer]] = defaultdict(list)
            in_use = []
            for buffer in self._recent:
                if buffer.is_in_use():
                    in_use.append(buffer)
                elif buffer.is_as_made():
                    spare[buffer.size].append(buffer)
            given = [spare[size].pop() if spare[size] else _Buffer(size) for size in sizes]
            now, room = time.monotonic(), max(_SPARE_BYTES, sum(sizes))
            kept = in_use + [
                buffer for alike in spare.values() for buffer in alike if (room := room - buffer.size) >= 0
            ]
            kept.sort(key=lambda buffer: buffer.given_at)
            for buffer in given:
                buffer.given_at = now
            self._recent = kept[-max(_SPARE_COUNT, 2 * len(given)) :] + given
            if not self._is_expiring:
                threading.Thread(target=self._expire, name="weft-buffers", daemon=True).start()
                self._is_expiring = True
            return [buffer.storage for buffer in given]

    def _expire(self) -> None:
        while True:
            time.sleep(0.5)
            with self._lock:
                oldest = time.monotonic() - KEPT_SECONDS
                self._recent = [buffer for buffer in self._recent if buffer.given_at > oldest]
                if not self._recent:
                    self._is_expiring = False
                    return
