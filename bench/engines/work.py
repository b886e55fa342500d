"""The rows of the benchmark, and the work that a seed makes of each."""

import enum
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

KIB, MIB = 1 << 10, 1 << 20
LONGEST_NOTE = 256
_LAYERS = 32


class Kind(enum.Enum):
    PAGES = enum.auto()
    TENSORS = enum.auto()
    ROUND_TRIPS = enum.auto()
    STREAM = enum.auto()


@dataclass(frozen=True)
class Transfer:
    """Pieces of one size, by their byte offsets in the one side's source and in the other's target."""

    size: int
    sources: Any
    targets: Any
    note: bytes


@dataclass(frozen=True)
class Job:
    row: "Row"
    transfers: list[Transfer]
    notes: list[bytes]

    def local_and_remote(self) -> list[tuple[Transfer, Any, Any]]:
        """Each transfer with the initiator's offsets and the other side's."""
        return [(t, t.targets, t.sources) if self.row.is_read else (t, t.sources, t.targets) for t in self.transfers]

    def figure(self, seconds: float) -> float:
        """In the row's unit."""
        if self.row.is_bulk:
            return sum(each.size * len(each.sources) for each in self.transfers) / seconds / 1e9
        return seconds / len(self.notes) * 1e6


@dataclass(frozen=True)
class Row:
    name: str
    kind: Kind
    count: int
    """Of transfers or notes in a job."""
    sizes: tuple[int, int]
    """The range of a transfer's or a note's bytes."""
    page: int = 0
    is_read: bool = False

    @property
    def is_bulk(self) -> bool:
        return self.sizes[0] >= MIB

    @property
    def unit(self) -> str:
        return "GB/s" if self.is_bulk else "µs"

    def draw(self, random: Any, pool: int, share: float) -> Job:
        """A job with that share of the row's count. No two of its pieces overlap."""
        count = max(round(self.count * share), 1)
        sizes = np.exp(random.uniform(*map(math.log, self.sizes), count)).astype(int).tolist()
        if self.kind in (Kind.ROUND_TRIPS, Kind.STREAM):
            return Job(self, [], [random.bytes(size) for size in sizes])
        notes = [b"request-" + random.bytes(12).hex().encode() for _ in sizes]
        place = self._place_pages if self.kind is Kind.PAGES else _place_tensors
        sides = zip(place(random, pool, sizes), place(random, pool, sizes), notes, strict=True)
        return Job(self, [Transfer(size, here, there, note) for (size, here), (_, there), note in sides], notes)

    def _place_pages(self, random: Any, pool: int, sizes: list[int]) -> list[tuple[int, Any]]:
        """A request has the same random blocks in each layer. A small one is a single layer's."""
        layers = _LAYERS if self.is_bulk else 1
        blocks = pool // self.page // layers
        counts = [max(size // self.page // layers, 1) for size in sizes]
        chosen = np.split(random.choice(blocks, sum(counts), replace=False), np.cumsum(counts)[:-1])
        return [(self.page, np.add.outer(np.arange(layers) * blocks, each).ravel() * self.page) for each in chosen]


def _place_tensors(random: Any, pool: int, sizes: list[int]) -> list[tuple[int, Any]]:
    """Each lies somewhere in a part of the pool of its own, aligned as PyTorch's are."""
    part = pool // len(sizes) // 64
    firsts = random.permutation(len(sizes)) * part
    return [
        (size // 64 * 64, np.array([first + random.integers(part - size // 64 + 1)]) * 64)
        for size, first in zip(sizes, firsts, strict=True)
    ]


ROWS = [
    Row("pages/32k/put", Kind.PAGES, 4, (8 * MIB, 32 * MIB), 32 * KIB),
    Row("pages/32k/read", Kind.PAGES, 4, (8 * MIB, 32 * MIB), 32 * KIB, is_read=True),
    Row("pages/4k/put", Kind.PAGES, 4, (2 * MIB, 8 * MIB), 4 * KIB),
    Row("pages/1152/read", Kind.PAGES, 4, (MIB, 4 * MIB), 1152, is_read=True),
    Row("pages/few/put", Kind.PAGES, 200, (16 * KIB, 128 * KIB), 4 * KIB),
    Row("tensors/large/put", Kind.TENSORS, 6, (4 * MIB, 32 * MIB)),
    Row("tensors/large/read", Kind.TENSORS, 6, (4 * MIB, 32 * MIB), is_read=True),
    Row("tensors/small/put", Kind.TENSORS, 300, (KIB, 64 * KIB)),
    Row("notes/round-trip", Kind.ROUND_TRIPS, 500, (16, LONGEST_NOTE)),
    Row("notes/stream", Kind.STREAM, 2000, (16, LONGEST_NOTE)),
]
