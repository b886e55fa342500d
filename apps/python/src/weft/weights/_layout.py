"""Which boxes a process holds, where they lie in its regions, and in which step it gets each."""

import hashlib
import json
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from ._boxes import Box
from ._state import Kind
from ._torch import torch


class Piece(NamedTuple):
    name: str
    box: Box
    step: int
    region: int
    offset: int
    strides: tuple[int, ...]
    """In bytes, like the offset."""

    def offset_of(self, inner: Box) -> int:
        places = zip(inner.start, self.box.start, self.strides, strict=True)
        return self.offset + sum((at - start) * stride for at, start, stride in places)


class Layout:
    """Holders whose digests are equal have the same boxes in the same places."""

    def __init__(self, kinds: dict[str, Kind], pieces: Iterable[Piece]) -> None:
        self.kinds = kinds
        self.pieces = list(pieces)
        self.by_name: dict[str, list[Piece]] = {name: [] for name in kinds}
        for piece in self.pieces:
            self.by_name[piece.name].append(piece)
        self.step_sizes = [0] * (1 + max((piece.step for piece in self.pieces), default=-1))
        for piece in self.pieces:
            self.step_sizes[piece.step] += self.size_of(piece.name, piece.box)
        self.size = sum(self.step_sizes)

    def size_of(self, name: str, box: Box) -> int:
        return box.volume * int(self.kinds[name].dtype.itemsize)

    @cached_property
    def text(self) -> bytes:
        kinds = {name: (str(dtype).removeprefix("torch."), shape) for name, (dtype, shape) in self.kinds.items()}
        return json.dumps([kinds, self.pieces], sort_keys=True, separators=(",", ":")).encode()

    @cached_property
    def digest(self) -> bytes:
        return hashlib.blake2b(self.text, digest_size=16).digest()

    @staticmethod
    def from_text(text: bytes) -> "Layout":
        kinds, pieces = json.loads(text)
        return Layout(
            {name: Kind(getattr(torch, dtype), tuple(shape)) for name, (dtype, shape) in kinds.items()},
            (
                Piece(name, Box(tuple(start), tuple(size)), step, region, offset, tuple(strides))
                for name, (start, size), step, region, offset, strides in pieces
            ),
        )
