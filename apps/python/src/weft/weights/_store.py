"""The memory in which a process holds a version: a packed copy, or the model's own tensors."""

import itertools
import json
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from .._native import Context, Region
from ._layout import Layout, Piece
from ._state import Description, Slab
from ._torch import Tensor, torch

_ALIGNMENT = 256
_LEAST_STEP = 16 << 20  # Within a host, smaller transfers are copied through the caches, a third more slowly.
_MOST_STEP = 128 << 20
_STEPS = 32
# Within a host a GPU moves this in a millisecond, and a step costs several launches.
GPU_STEP = 4 << 30


def step_size(description: Description) -> int:
    """Each relay lags by a step or two, and each step costs some Python."""
    sizes = {slab.memory: slab.box.volume * description.kinds[slab.name].dtype.itemsize for slab in description.slabs}
    return int(min(max(sum(sizes.values()) // _STEPS, _LEAST_STEP), _MOST_STEP))


class Placed(NamedTuple):
    piece: Piece
    slab: Slab

    @property
    def corner(self) -> tuple[int, ...]:
        """Of the piece, in the slab's tensor."""
        places = zip(self.slab.corner, self.piece.box.start, self.slab.box.start, strict=True)
        return tuple(corner + at - start for corner, at, start in places)

    def cut_of(self, tensor: Tensor) -> tuple[slice, ...] | None:
        """The piece as an index into that tensor. None for all of it."""
        size = self.piece.box.size
        return (
            None if size == tensor.shape else tuple(slice(at, at + n) for at, n in zip(self.corner, size, strict=True))
        )


def _cut_into_steps(description: Description, step: int, same: Callable[[Slab], Hashable]) -> Iterator[Placed]:
    """Packs the slabs into one region. Those that are the `same` share their bytes."""
    known: dict[Hashable, list[Piece]] = {}
    number = in_step = end = 0
    for slab in description.slabs:
        if (key := same(slab)) not in known:
            known[key] = []
            item_size = description.kinds[slab.name].dtype.itemsize
            strides = tuple(itertools.accumulate(slab.box.size[::-1], int.__mul__, initial=item_size))[-2::-1]
            whole = Piece(slab.name, slab.box, 0, 0, end, strides)
            for box in slab.box.cut(max(step // 2 // item_size, 1)):
                if in_step >= step:
                    number, in_step = number + 1, 0
                in_step += box.volume * item_size
                known[key].append(Piece(slab.name, box, number, 0, whole.offset_of(box), strides))
            end += -(-slab.box.volume * item_size // _ALIGNMENT) * _ALIGNMENT
        for piece in known[key]:
            yield Placed(piece._replace(name=slab.name), slab)


class Packing:
    """Where a state's tensors go in a packed copy."""

    def __init__(self, description: Description, step: int, same: Callable[[Slab], Hashable]) -> None:
        self.placed = list(_cut_into_steps(description, step, same))
        self.layout = Layout(description.kinds, dict.fromkeys(piece for piece, _ in self.placed))


class Store:
    """Regions that peers may read, and the card that tells them what lies where."""

    def __init__(self, context: Context, layout: Layout, regions: list[Region], device: Any) -> None:
        self.layout, self.regions, self.device = layout, regions, device
        head = [layout.digest.hex(), device.type == "cuda", [region.key.hex() for region in regions]]
        self._card = context.register(json.dumps(head).encode() + b"\n" + layout.text)
        self.card_key = self._card.key

    def release(self) -> None:
        for region in (self._card, *self.regions):
            region.release()


class InPlace(Store):
    """The tensors themselves. They lie on one device, in the dtypes of the description."""

    def __init__(self, context: Context, description: Description, tensors: Sequence[Tensor], step: int) -> None:
        numbers: dict[int, int] = {}
        regions: list[Region] = []
        pieces: list[Piece] = []
        for placed in _cut_into_steps(description, step, lambda slab: (slab.memory, slab.box)):
            tensor = tensors[placed.slab.number]
            storage = tensor.untyped_storage()
            if (number := numbers.setdefault(storage.data_ptr(), len(regions))) == len(regions):
                regions.append(context.register(storage, "read"))
            strides = tuple(stride * tensor.itemsize for stride in tensor.stride())
            offset = tensor.storage_offset() * tensor.itemsize + sum(map(int.__mul__, placed.corner, strides))
            pieces.append(placed.piece._replace(region=number, offset=offset, strides=strides))
        super().__init__(context, Layout(description.kinds, dict.fromkeys(pieces)), regions, description.devices[0])

    @staticmethod
    def obstacle(description: Description, tensors: Sequence[Tensor]) -> str | None:
        """Why these tensors cannot serve, if so."""
        if len(description.devices) > 1:
            return f"the tensors lie on several devices ({', '.join(map(str, description.devices))})"
        for slab in description.slabs:
            tensor = tensors[slab.number]
            if tensor.dtype != (dtype := description.kinds[slab.name].dtype):
                return f'"{slab.name}" has to be converted between {tensor.dtype} and {dtype}'
            axes = sorted(axis for axis in zip(tensor.stride(), tensor.shape, strict=True) if axis[1] > 1)
            is_nested = all(outer >= inner * size for (inner, size), (outer, _) in itertools.pairwise([(1, 1), *axes]))
            if tensor.is_conj() or tensor.is_neg() or not is_nested or len(axes) > 7:
                return f'"{slab.name}" is a view whose items overlap, or are not its bytes, or have more than 7 axes'
        return None


class Packed(Store):
    """A copy in memory of its own. By default that is on the tensors' device, or on the host if the GPU is full."""

    def __init__(self, context: Context, layout: Layout, device: Any, may_spill: bool) -> None:
        size = max((piece.offset + layout.size_of(piece.name, piece.box) for piece in layout.pieces), default=1)
        self._bytes: Tensor = None
        if device.type == "cuda":
            try:
                self._bytes = torch.empty(size, dtype=torch.uint8, device=device)
                region = context.register(self._bytes, "read")
            except torch.OutOfMemoryError:
                if not may_spill:
                    raise
        if self._bytes is None:
            region = context.allocate(size, "read")
            self._bytes = torch.frombuffer(region, dtype=torch.uint8)
        super().__init__(context, layout, [region], self._bytes.device)

    def dtype_of(self, piece: Piece) -> Any:
        return self.layout.kinds[piece.name].dtype

    def view(self, piece: Piece) -> Tensor:
        size = self.layout.size_of(piece.name, piece.box)
        return self._bytes[piece.offset :][:size].view(self.dtype_of(piece)).view(piece.box.size)
