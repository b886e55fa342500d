"""Finds the regions that raw addresses lie in, and turns a descriptor list into a page table."""

import bisect
import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

import weft

from ._descriptors import Integers, nixl_mem_t, nixlRegDList, nixlXferDList
from ._errors import nixlInvalidParamError, nixlNotFoundError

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


class AddressMap:
    """A snapshot of one agent's regions, local or imported, sorted by address."""

    def __init__(self, regions: Mapping[Extent, Any], owner: str) -> None:
        self.extents = extents = sorted(regions, key=lambda extent: extent.address)
        self.owner = owner
        self.regions = [regions[extent] for extent in extents]
        columns = np.array(extents, np.uint64).view(np.int64).reshape(-1, 4).T
        self._types, self.starts, lengths, self._devices = columns
        self._ends = self.starts + lengths
        has_overlaps = (self.starts[1:] < self._ends[:-1]).any()
        self._numbers = {extent: number for number, extent in enumerate(extents)} if has_overlaps else {}
        self._plain_starts = [] if has_overlaps else [extent.address for extent in extents]

    def slices_of(self, descs: nixlXferDList) -> "Slices | None":
        """The way for a short list. It leaves errors, empty descriptors and overlapping regions to `find`."""
        slices, extents, words = [], [], iter(descs._words)
        for address, length, device in zip(words, words, words, strict=True):
            number = bisect.bisect(self._plain_starts, address) - 1
            if number < 0:
                return None
            memory_type, start, size, region_device = extent = self.extents[number]
            if memory_type != descs._type or device != region_device or not 0 < length <= start + size - address:
                return None
            slices.append(self.regions[number].slice(address - start, length))
            extents.append(extent)
        return Slices(slices, extents, self)

    def find(self, memory_type: nixl_mem_t, addresses: Integers, lengths: Integers, devices: Integers) -> Integers:
        """Gives the number of a region that holds each range whole."""
        found = np.full(len(addresses), -1)
        of_type = self._types == memory_type
        for device in np.unique(self._devices[of_type]):
            candidates = np.flatnonzero(of_type & (self._devices == device))
            ends = self._ends[candidates]
            # Regions may overlap. Of those that start at or before an address, the one that reaches furthest serves.
            is_furthest = ends == np.maximum.accumulate(ends)
            candidates, ends = candidates[is_furthest], ends[is_furthest]
            place = np.searchsorted(self.starts[candidates], addresses, "right") - 1
            is_inside = (devices == device) & (place >= 0) & (lengths >= 0) & (lengths <= ends[place] - addresses)
            found = np.where(is_inside, candidates[place], found)
        if len(found) == 0:
            raise nixlNotFoundError("the descriptor list is empty")
        if found.min() < 0:
            row = int(found.argmin())
            extent = Extent(memory_type, int(addresses[row]), int(lengths[row]), int(devices[row]))
            raise nixlNotFoundError(f"descriptor {row}, {extent}, lies in no region that {self.owner} has registered")
        # A descriptor that is a whole region takes that one, as a larger one around it may be deregistered first.
        for row in np.flatnonzero(np.isin(addresses, self.starts)).tolist() if self._numbers else ():
            extent = Extent(memory_type, int(addresses[row]), int(lengths[row]), int(devices[row]))
            found[row] = self._numbers.get(extent, found[row])
        return found


@dataclasses.dataclass(slots=True)
class Slices:
    """A short descriptor list, for which a page table would cost more than it saves."""

    slices: list[Any]
    extents: list[Extent]
    whole_in: AddressMap

    def extents_of(self, _pages: Integers | None = None) -> list[Extent]:
        return self.extents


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

    @classmethod
    def locate(cls, memory: AddressMap, memory_type: nixl_mem_t, array: Integers) -> Self:
        addresses, lengths, devices, *repeats = array.T
        strides, counts = repeats or (np.zeros_like(lengths), np.ones_like(lengths))
        regions = memory.find(memory_type, addresses, _spans(lengths, strides, counts) if repeats else lengths, devices)
        return cls(regions, addresses - memory.starts[regions], lengths, np.where(counts > 1, strides, 0), counts)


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
        self.regions, self.lengths = rows.regions[order[firsts]], rows.lengths[order[firsts]]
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
        columns = (column[longer].tolist() for column in (self.regions, self.starts, self.lengths, self.strides))
        for region, start, length, stride, count in zip(*columns, self.counts[longer].tolist(), strict=True):
            table.add(regions[region][start:], length, stride=stride, count=count)
        for chosen in np.split(singles, np.flatnonzero(np.diff(self.regions[singles])) + 1) if len(singles) else ():
            table.add(regions[self.regions[chosen[0]]], self.lengths[chosen], offsets=self.starts[chosen])
        return np.concatenate([longer, singles, np.flatnonzero(is_empty)])


class PreparedList:
    """A descriptor list as a page table, and the page that stands for each descriptor."""

    def __init__(self, memory: AddressMap, memory_type: nixl_mem_t, array: Integers, table: Any) -> None:
        """`array` has NIXL's three columns, or its five with a stride and a count. `table` is empty."""
        rows = _Rows.locate(memory, memory_type, array)
        runs = _Runs.covering(rows)
        order = runs.add_to(table, memory.regions)
        self.size = int(rows.counts.sum())
        self.uniform_length = int(runs.lengths[0]) if (runs.lengths == runs.lengths[0]).all() else None
        self.whole_in = memory
        """The latest map that is known to have all of the list's regions."""
        self._table, self._extents = table, memory.extents
        self._has_empty_pages = not runs.lengths.all()
        self._run_first_pages = np.cumsum(runs.counts[order]) - runs.counts[order]
        self._runs = np.stack([runs.regions, runs.lengths, runs.starts, runs.strides])[:, order]

        first_pages = np.empty_like(order)
        first_pages[order] = self._run_first_pages
        strides = runs.strides[runs.of_row]
        self._row_first_pages = first_pages[runs.of_row] + (rows.offsets - runs.starts[runs.of_row]) // strides
        self._row_first_indices = np.cumsum(rows.counts) - rows.counts
        self._row_steps = np.maximum(rows.strides // strides, 1)
        # An engine's list is its cache in order, so that a descriptor's index is its page's number.
        self._is_identity = bool(((self._row_first_pages == self._row_first_indices) & (self._row_steps == 1)).all())
        if self._is_identity:
            del self._row_first_indices, self._row_first_pages, self._row_steps

    def pages_of(self, indices: Integers, side: str) -> Integers:
        place = indices.view(np.uint64).argmax()  # A negative one counts as the largest.
        if not 0 <= indices.item(place) < self.size:
            raise nixlInvalidParamError(f"{side} index {place} is {indices[place]}, in a list of {self.size}")
        if self._is_identity:
            return indices
        if self.size == len(self._row_first_pages):
            return self._row_first_pages[indices]
        rows = np.searchsorted(self._row_first_indices, indices, "right") - 1
        return self._row_first_pages[rows] + (indices - self._row_first_indices[rows]) * self._row_steps[rows]

    def choose(self, pages: Integers) -> weft.Pages | weft.RemotePages:
        chosen: weft.Pages = self._table[pages[pages < len(self._table)] if self._has_empty_pages else pages]
        return chosen

    def _runs_of(self, pages: Integers) -> Integers:
        return np.searchsorted(self._run_first_pages, pages, "right") - 1

    def extents_of(self, pages: Integers | None = None) -> list[Extent]:
        """The registrations that hold those pages, or any."""
        regions = self._runs[0] if pages is None else self._runs[0, self._runs_of(pages)]
        return [self._extents[region] for region in np.unique(regions)]

    def lengths_of(self, pages: Integers) -> Integers:
        return self._runs[1, self._runs_of(pages)]

    def are_adjacent(self, pages: Integers) -> Any:
        """Says of each page but the first whether it starts where the one before it ends, and is as long."""
        runs = self._runs_of(pages)
        regions, lengths, starts, strides = self._runs[:, runs]
        offsets = starts + (pages - self._run_first_pages[runs]) * strides
        return (np.diff(regions) == 0) & (np.diff(lengths) == 0) & (np.diff(offsets) == lengths[1:])
