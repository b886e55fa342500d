"""Turns a descriptor list into a page table."""

from collections.abc import Collection
from typing import Any, NamedTuple, Self

import numpy as np

from weft._native import _AddressMap, _PreparedList

from ._descriptors import Integers, nixl_mem_t, nixlRegDList
from ._errors import nixlNotFoundError

# No address comes near this, and the sum of three numbers below it cannot overflow.
_ADDRESS_LIMIT = 1 << 61
# To add a run from Python costs as much as to list this many pages in one call.
_SHORTEST_RUN = 32


class Extent(NamedTuple):
    """What one descriptor has registered."""

    memory_type: int
    address: int
    length: int
    device: int

    @classmethod
    def all_in(cls, descs: nixlRegDList) -> list[Self]:
        return [cls(int(descs.getType()), *descs[index][:3]) for index in range(descs.descCount())]

    @classmethod
    def span_of(cls, extents: Collection[Self]) -> tuple[int, int]:
        start = min((extent.address for extent in extents), default=0)
        return start, max((extent.address + extent.length for extent in extents), default=0)

    def overlaps(self, start: int, end: int) -> bool:
        return self.address < end and start < self.address + max(self.length, 1)

    def __str__(self) -> str:
        kind = nixl_mem_t(self.memory_type).name
        return f"{self.length} bytes of {kind} at {self.address:#x} on device {self.device}"


def _spans(lengths: Integers, strides: Integers, counts: Integers) -> Integers:
    """The bytes from the start of each strided row to its end."""
    is_sound = (lengths > 0) & (lengths < _ADDRESS_LIMIT) & (strides >= lengths) & (counts > 0)
    is_sound &= counts - 1 <= _ADDRESS_LIMIT // np.maximum(strides, 1)
    if not is_sound.all():
        row = int(is_sound.argmin())
        raise nixlNotFoundError(
            f"strided descriptor {row} has {counts[row]} blocks of {lengths[row]} bytes, {strides[row]} apart"
        )
    return (counts - 1) * strides + lengths


class _Rows(NamedTuple):
    """Each row is `counts` descriptors in one region. The stride of a row with one descriptor is 0."""

    regions: Integers
    offsets: Integers
    lengths: Integers
    strides: Integers
    counts: Integers


def _group(*columns: Integers) -> tuple[Integers, Integers, Integers]:
    """Gives an order that puts equal rows together, where each group starts in it, and the group of each row."""
    order = np.lexsort(columns[::-1])
    is_first = np.zeros(len(order), bool)
    is_first[0] = True
    for column in columns:
        is_first[1:] |= np.diff(column[order]) != 0
    groups = np.empty_like(order)
    groups[order] = np.cumsum(is_first) - 1
    return order, np.flatnonzero(is_first), groups


class _Runs:
    """Runs of equally spaced pages that cover all rows. Rows of one region, length and family share a run."""

    def __init__(self, rows: _Rows, families: Integers) -> None:
        order, firsts, self.of_row = _group(rows.regions, rows.lengths, families)
        self.first_rows = order[firsts]
        self.regions, self.lengths = rows.regions[self.first_rows], rows.lengths[self.first_rows]
        self.starts = np.minimum.reduceat(rows.offsets[order], firsts)
        distances = np.gcd(rows.offsets - self.starts[self.of_row], rows.strides)
        spacing = np.gcd.reduceat(distances[order], firsts)
        self.strides = np.where(spacing > 0, spacing, np.maximum(self.lengths, 1))
        last_starts = np.maximum.reduceat((rows.offsets + (rows.counts - 1) * rows.strides)[order], firsts)
        self.counts = (last_starts - self.starts) // self.strides + 1
        self.descriptors = np.add.reduceat(rows.counts[order], firsts)

    @classmethod
    def covering(cls, rows: _Rows) -> Self:
        """A row gets a run of its own where a shared one would have overlapping pages, or is not worth a call."""
        runs = cls(rows, np.zeros_like(rows.regions))
        is_split = ((runs.strides < runs.lengths) | (runs.descriptors < _SHORTEST_RUN))[runs.of_row]
        return cls(rows, np.where(is_split, np.arange(len(is_split)), -1)) if is_split.any() else runs

    def add_to(self, table: Any, regions: list[Any]) -> Integers:
        """Gives the order of the runs in the table. Those of 0 bytes, which a table cannot hold, count as its last."""
        is_empty = self.lengths == 0
        is_single = (self.counts == 1) & ~is_empty
        longer, singles = np.flatnonzero(~is_single & ~is_empty), np.flatnonzero(is_single)
        # In the list's order, wherever its layers lie in memory, a transfer's indices need no translation.
        longer = longer[np.argsort(self.first_rows[longer])]
        columns = (column[longer].tolist() for column in (self.regions, self.starts, self.lengths, self.strides))
        for region, start, length, stride, count in zip(*columns, self.counts[longer].tolist(), strict=True):
            table.add(regions[region][start:], length, stride=stride, count=count)
        for chosen in np.split(singles, np.flatnonzero(np.diff(self.regions[singles])) + 1) if len(singles) else ():
            table.add(regions[self.regions[chosen[0]]], self.lengths[chosen], offsets=self.starts[chosen])
        return np.concatenate([longer, singles, np.flatnonzero(is_empty)])


def prepare(memory: _AddressMap, memory_type: nixl_mem_t, array: Integers, table: Any) -> _PreparedList:
    """`array` has NIXL's three columns, or its five with a stride and a count. `table` is empty."""
    addresses, lengths, devices, *repeats = array.T
    strides, counts = repeats or (np.zeros_like(lengths), np.ones_like(lengths))
    spans = np.column_stack([addresses, _spans(lengths, strides, counts), devices]) if repeats else array
    found, extents, regions = memory.locate(memory_type, spans)
    numbers = np.frombuffer(found, np.int64)
    offsets = addresses - np.array([extent.address for extent in extents], np.uint64).view(np.int64)[numbers]
    rows = _Rows(numbers, offsets, lengths, np.where(counts > 1, strides, 0), counts)

    runs = _Runs.covering(rows)
    order = runs.add_to(table, regions)
    first_pages = np.empty_like(order)
    first_pages[order] = np.cumsum(runs.counts[order]) - runs.counts[order]
    by_page = np.column_stack([first_pages, runs.regions, runs.lengths, runs.starts, runs.strides])[order]

    spacing = runs.strides[runs.of_row]
    pages = first_pages[runs.of_row] + (offsets - runs.starts[runs.of_row]) // spacing
    indices, steps = np.cumsum(counts) - counts, np.maximum(rows.strides // spacing, 1)
    is_in_order = ((pages == indices) & (steps == 1)).all()
    by_index = [] if is_in_order else np.column_stack([indices, pages, steps])
    return _PreparedList(table, extents, int(counts.sum()), by_page, by_index)
