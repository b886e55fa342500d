"""What a transfer is measured against: a plain copy on a GPU, and a gather loop of memcpy on the host."""

import ctypes
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from cache_shapes import Shape, Side
from cache_tensors import Cache

Yardstick = Callable[[np.ndarray, np.ndarray], float]
"""Takes the local and the remote blocks, and gives seconds."""


def plain_copy(shape: Shape, is_put: bool) -> Yardstick:
    """One copy of as many contiguous bytes, from the call until the GPU has finished."""
    is_on_host = shape.remote.memory != "device"
    near = torch.ones(shape.bytes, dtype=torch.uint8, device="cuda")
    far = torch.ones(shape.bytes, dtype=torch.uint8, device="cpu" if is_on_host else "cuda", pin_memory=is_on_host)
    target, source = (far, near) if is_put else (near, far)
    torch.cuda.synchronize()

    def measure(_local_blocks: np.ndarray, _remote_blocks: np.ndarray) -> float:
        start = time.perf_counter()
        target.copy_(source, non_blocking=True)
        torch.cuda.synchronize()
        return time.perf_counter() - start

    return measure


def piece_size(shape: Shape) -> int:
    """The most bytes that lie in a row on both sides."""
    sides = shape.local, shape.remote
    tokens = min(side.block_tokens for side in sides)
    has_all_heads = shape.local.heads == shape.remote.heads
    has_equal_blocks = shape.local.block_tokens == shape.remote.block_tokens
    if all(side.layout.endswith("TH") for side in sides):
        items = shape.heads * (tokens if has_all_heads else 1)
    elif all(side.layout.endswith("HT") for side in sides):
        items = tokens * (shape.heads if has_equal_blocks else 1)
    else:
        items = 1
    return items * shape.head_size


def head_offsets(shape: Shape, side: Side, blocks: np.ndarray) -> np.ndarray:
    """Of each head of each token within a tensor, in the order in which the local side holds a block's."""
    sizes = shape.sizes(side)
    places = np.arange(np.prod(list(sizes.values())), dtype=np.int64).reshape(tuple(sizes.values())) * shape.head_size
    chosen = places.transpose(*map(side.layout.index, "KBTH"))[:, blocks][..., side.heads - shape.heads :]
    by_block = chosen.reshape(shape.kv, -1, min(shape.local.block_tokens, shape.remote.block_tokens), shape.heads)
    return by_block.transpose(*map("KBTH".index, shape.local.layout)).ravel()


def gather_loop(library: Path, near: Cache, far: Cache, is_put: bool) -> Yardstick:
    """`far` is a cache in this process, of the remote side's shape. Working out the addresses is not timed."""
    gather = ctypes.CDLL(str(library)).weft_gather
    gather.argtypes = [ctypes.c_void_p] * 4 + [ctypes.c_size_t] * 2
    shape = near.shape
    size = piece_size(shape)

    def measure(local_blocks: np.ndarray, remote_blocks: np.ndarray) -> float:
        sides = []
        for cache, blocks in ((near, local_blocks), (far, remote_blocks)):
            offsets = head_offsets(shape, cache.side, blocks)[:: size // shape.head_size]
            starts = np.array([tensor.data_ptr() for tensor in cache.tensors]) - cache.tensors[0].data_ptr()
            sides.append((cache.tensors[0].data_ptr(), np.add.outer(starts, offsets).ravel()))
        (source, source_offsets), (target, target_offsets) = sides if is_put else reversed(sides)
        start = time.perf_counter()
        gather(target, target_offsets.ctypes.data, source, source_offsets.ctypes.data, len(source_offsets), size)
        return time.perf_counter() - start

    return measure
