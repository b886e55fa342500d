"""One process's cache: PyTorch tensors, their page table, and a check of their contents by PyTorch's own indexing."""

import math

import torch
import weft
from cache_shapes import AXES, Shape, Side


class Cache:
    def __init__(self, context: weft.Context, shape: Shape, side: Side, memory: str) -> None:
        """`memory` is "cuda", "heap", "allocated" or "pinned"."""
        self.shape, self.side = shape, side
        self.device = "cuda" if memory == "cuda" else "cpu"
        sizes = shape.sizes(side)
        extents = (*sizes.values(), shape.head_size // 4)
        if memory == "allocated":
            self.regions = [context.allocate(4 * math.prod(extents)) for _ in range(shape.tensors)]
            self.tensors = [torch.frombuffer(region, dtype=torch.int32).view(extents) for region in self.regions]
        else:
            self.tensors = [
                torch.zeros(extents, dtype=torch.int32, device=self.device, pin_memory=memory == "pinned")
                for _ in range(shape.tensors)
            ]
            self.regions = [context.register(tensor) for tensor in self.tensors]
        self.table = weft.PageTable(self.regions, shape.head_size, dims=sizes)

    def fill(self, is_source: bool) -> None:
        """A source gets words that tell where they lie, and a destination gets zeroes."""
        words = self._words(self.side) if is_source else None
        for number, tensor in enumerate(self.tensors):
            if words is None:
                tensor.zero_()
            else:
                torch.bitwise_xor(words, self._salt(number), out=tensor)
        self._synchronize()

    def has_request(self, blocks: list[int], source: Side, source_blocks: list[int]) -> bool:
        """Whether the request's tokens have come from a source that was filled, and nothing else was written."""
        sent = self._request_in(self._words(source), source, source_blocks)
        is_right = True
        for number, tensor in enumerate(self.tensors):
            is_right &= torch.equal(self._request_in(tensor, self.side, blocks), sent ^ self._salt(number))
            is_right &= int(torch.count_nonzero(tensor)) == sent.numel()
        self._synchronize()
        return is_right

    def _words(self, side: Side) -> torch.Tensor:
        extents = (*self.shape.sizes(side).values(), self.shape.head_size // 4)
        return torch.arange(math.prod(extents), dtype=torch.int32, device=self.device).view(extents)

    @staticmethod
    def _salt(number: int) -> int:
        """Differs for each tensor, and sets the sign bit, so that no word is zero."""
        return -1 - (number * 2654435761) % 2**31

    def _request_in(self, tensor: torch.Tensor, side: Side, blocks: list[int]) -> torch.Tensor:
        """By K or V, token and head."""
        ordered = tensor.permute(*map(side.layout.index, AXES), 4)[:, :, :, side.heads - self.shape.heads :]
        return ordered[:, blocks].flatten(1, 2)

    def _synchronize(self) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()
