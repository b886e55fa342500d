"""Which indices of a DTensor lie on this rank."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from ..errors import InvalidArgument

Runs: TypeAlias = list[range]


class _Split(NamedTuple):
    rank: int
    ranks: int
    factor: int
    """Above 1 for a strided shard, which splits each of that many chunks."""


def _chunk(runs: Runs, rank: int, ranks: int) -> Runs:
    """As `torch.chunk` does to the indices in `runs`."""
    share = -(-sum(map(len, runs)) // ranks)
    start, taken = rank * share, []
    for run in runs:
        taken.append(run[max(start, 0) : max(start + share, 0)])
        start -= len(run)
    return [run for run in taken if run]


def _apply(length: int, splits: Sequence[_Split]) -> Runs:
    runs = [range(length)] if length else []
    for rank, ranks, factor in splits:
        runs = [run for number in range(factor) for run in _chunk(_chunk(runs, number, factor), rank, ranks)]
    return runs


def _readings(length: int, splits: list[_Split]) -> list[Runs]:
    """FSDP2 labels a split that came after the others as a strided one before them. If it is uneven, the two differ."""
    readings = [_apply(length, splits)]
    for at, split in enumerate(splits):
        if split.factor > 1 and split.factor == math.prod(later.ranks for later in splits[at + 1 :]):
            last = _apply(length, [*splits[:at], *splits[at + 1 :], split._replace(factor=1)])
            return readings if last in readings else [*readings, last]
    return readings


def runs_here(name: str, mesh: Any, placements: Any, shape: Sequence[int], local: Sequence[int]) -> list[Runs] | None:
    """For each dimension, the indices in the local tensor, in its order. None if this rank is not in the mesh."""
    for placement in placements:
        if not placement.is_replicate() and not type(placement).__name__.endswith("Shard"):
            raise InvalidArgument(
                f'"{name}" has the placement {placement}, so no rank holds its values. '
                "Redistribute it to Shard or Replicate."
            )
    if (coordinate := mesh.get_coordinate()) is None:
        return None
    splits: list[list[_Split]] = [[] for _ in shape]
    for axis, placement in enumerate(placements):
        if not placement.is_replicate():
            factor = getattr(placement, "split_factor", 1)
            splits[placement.dim].append(_Split(coordinate[axis], mesh.size(axis), factor))
    runs = []
    for dim, length in enumerate(shape):
        fitting = [each for each in _readings(length, splits[dim]) if sum(map(len, each)) == local[dim]]
        if len(fitting) != 1:
            raise InvalidArgument(
                f'"{name}" has the shape {tuple(shape)} and the placements {placements}, which do not tell where a '
                f"local tensor of the shape {tuple(local)} lies. Describe its to_local() with a Part."
            )
        runs.append(fitting[0])
    return runs
