"""Rectangular parts of a tensor, in its own indices."""

import math
from collections.abc import Iterator
from operator import add
from typing import NamedTuple


class Box(NamedTuple):
    start: tuple[int, ...]
    size: tuple[int, ...]

    @property
    def volume(self) -> int:
        return math.prod(self.size)

    @property
    def end(self) -> tuple[int, ...]:
        return tuple(map(add, self.start, self.size))

    def along(self, dim: int, start: int, end: int) -> "Box":
        return Box(
            (*self.start[:dim], start, *self.start[dim + 1 :]), (*self.size[:dim], end - start, *self.size[dim + 1 :])
        )

    def overlap(self, other: "Box") -> "Box | None":
        if self == other:
            return self
        start = tuple(max(pair) for pair in zip(self.start, other.start, strict=True))
        size = tuple(min(ends) - at for at, *ends in zip(start, self.end, other.end, strict=True))
        return Box(start, size) if all(length > 0 for length in size) else None

    def without(self, inner: "Box") -> Iterator["Box"]:
        rest = self
        for dim, (start, end) in enumerate(zip(inner.start, inner.end, strict=True)):
            if rest.start[dim] < start:
                yield rest.along(dim, rest.start[dim], start)
            if end < rest.end[dim]:
                yield rest.along(dim, end, rest.end[dim])
            rest = rest.along(dim, start, end)

    def cut(self, most_items: int) -> list["Box"]:
        """Into even runs of whole rows, of about that many items or else of one row."""
        if self.volume <= most_items:
            return [self]
        dim = next(dim for dim, length in enumerate(self.size) if length > 1)
        rows = -(-self.size[dim] // -(-self.volume // most_items))
        end = self.end[dim]
        return [self.along(dim, at, min(at + rows, end)) for at in range(self.start[dim], end, rows)]

    def __str__(self) -> str:
        return "[" + ", ".join(f"{start}:{end}" for start, end in zip(self.start, self.end, strict=True)) + "]"
