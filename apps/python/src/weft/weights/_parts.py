"""How a user says which part of a whole tensor a plain one is."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import index

from ..errors import InvalidArgument
from ._torch import Tensor, torch


@dataclass(frozen=True, eq=False)
class Part:
    """`tensor` is the part of a whole of this `shape` that starts at `offset`."""

    tensor: Tensor
    shape: Sequence[int]
    offset: Sequence[int]

    def __post_init__(self) -> None:
        if not isinstance(self.tensor, torch.Tensor) or hasattr(self.tensor, "to_local"):
            raise TypeError(f"a Part holds a plain tensor, and not a {type(self.tensor).__name__}")
        size, shape, offset = tuple(self.tensor.shape), tuple(map(index, self.shape)), tuple(map(index, self.offset))
        if not len(size) == len(shape) == len(offset) or not all(
            0 <= at <= whole - length for at, length, whole in zip(offset, size, shape, strict=True)
        ):
            raise InvalidArgument(f"a tensor of the shape {size} at {offset} does not lie in one of the shape {shape}")
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "offset", offset)


def _part_along(tensor: Tensor, dim: int, whole: int, start: int) -> Part:
    shape, offset = list(tensor.shape), [0] * tensor.ndim
    shape[dim], offset[dim] = whole, start
    return Part(tensor, shape, offset)


def _check_rank(rank: int, ranks: int) -> None:
    if not 0 <= index(rank) < index(ranks):
        raise InvalidArgument(f"there is no rank {rank} among {ranks}")


def _sections(tensor: Tensor, dim: int, sizes: Sequence[int], rank: int, ranks: int) -> Sequence[Tensor]:
    _check_rank(rank, ranks)
    if any(size % ranks for size in sizes) or sum(sizes) != tensor.size(dim) * ranks:
        raise InvalidArgument(
            f"sections of {list(sizes)}, each split evenly among {ranks}, do not make the {tensor.size(dim)} entries "
            f"that the tensor has along dimension {dim}. Give the sizes before the split."
        )
    return list(tensor.detach().split([size // ranks for size in sizes], dim))


def split(tensor: Tensor, dim: int, rank: int, ranks: int, *, size: int | Sequence[int] | None = None) -> list[Part]:
    """`tensor` is share `rank` of a whole that was split along `dim` among `ranks`.

    By default the shares are equal. If `size` is the whole's length there, they are those of `torch.chunk`, and what
    `tensor` has beyond its share is padding. If it lists the whole's sections, such as Q, K and V, each was split.
    """
    if isinstance(size, Sequence):
        return [
            _part_along(view, dim, sum(size), sum(size[:number]) + rank * view.size(dim))
            for number, view in enumerate(_sections(tensor, dim, size, rank, ranks))
        ]
    _check_rank(rank, ranks)
    whole = tensor.size(dim) * ranks if size is None else size
    share = -(-whole // ranks)
    start = min(rank * share, whole)
    length = min(share, whole - start)
    if not length <= tensor.size(dim) <= share:
        raise InvalidArgument(
            f"share {rank} of {whole} entries among {ranks} has {length}, or {share} with padding, and the tensor has "
            f"{tensor.size(dim)} along dimension {dim}. Describe any other split with a Part."
        )
    return [_part_along(tensor if length == tensor.size(dim) else tensor.narrow(dim, 0, length), dim, whole, start)]


def fused(tensor: Tensor, sizes: Mapping[str, int], dim: int = 0, rank: int = 0, ranks: int = 1) -> dict[str, Part]:
    """`tensor` joins share `rank` of several wholes along `dim`. `sizes` has their names and their lengths there."""
    views = _sections(tensor, dim, list(sizes.values()), rank, ranks)
    return {
        name: _part_along(view, dim, size, rank * view.size(dim))
        for (name, size), view in zip(sizes.items(), views, strict=True)
    }
