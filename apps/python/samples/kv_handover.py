#!/usr/bin/env python3
"""Hand a request's KV cache from a prefill process to a decode process, layer by layer, and verify every byte.

Each layer leaves as soon as it is computed, and raises a counter on arrival. So decode can begin on the first layers
while prefill works on the later ones.
"""

import argparse
import json
import multiprocessing
import sys
import time
from typing import Any

import numpy as np
import weft

LAYERS, HEADS, HEAD_SIZE, PAGE_TOKENS = 32, 8, 128, 16
PAGE_ITEMS = PAGE_TOKENS * HEADS * HEAD_SIZE
PAGE_BYTES = 2 * PAGE_ITEMS  # bf16: 32 KiB.
REQUEST = 1


class Cache:
    """A paged cache, [layer][K or V][block][the page], in bf16. NumPy has no such type, so there it is the bits."""

    def __init__(self, blocks: int, on_gpu: bool) -> None:
        self.blocks = blocks
        self.stream = None
        shape = (LAYERS, 2, blocks, PAGE_ITEMS)
        if on_gpu:
            import torch

            self.tensor = torch.zeros(shape, dtype=torch.bfloat16, device="cuda")
            self.bits = self.tensor.view(torch.int16)
            self.stream = torch.cuda.current_stream()
        else:
            self.tensor = self.bits = np.zeros(shape, np.int16)

    def pages(self, layer: int, blocks: list[int]) -> Any:
        """The numbers of these blocks' K and V pages in one layer."""
        return np.add.outer([2 * layer * self.blocks, (2 * layer + 1) * self.blocks], blocks)

    def computed(self, layer: int, count: int) -> Any:
        """Stands in for the model: a layer's K and V for `count` blocks."""
        bits = np.random.default_rng(layer).integers(1, 1 << 15, (2, count, PAGE_ITEMS), np.int16)
        return bits if self.stream is None else self.bits.new_tensor(bits)


def free_blocks(cache: Cache, count: int, seed: int) -> list[int]:
    """Blocks from all over the cache, as an allocator gives them after a while."""
    return [int(block) for block in np.random.default_rng(seed).permutation(cache.blocks)[:count]]


def prefill(address: str, count: int, on_gpu: bool) -> None:
    cache = Cache(2 * count, on_gpu)
    blocks = free_blocks(cache, count, seed=1)
    context = weft.Context()
    mine = weft.PageTable(context.register(cache.tensor), PAGE_BYTES)
    decoder = weft.Worker(context).connect(address).wait()

    request = json.loads(decoder.receive(REQUEST).wait().data)
    theirs = weft.RemotePageTable(context.import_key(request["cache"]), PAGE_BYTES)
    arrived = context.import_key(request["arrived"])
    for layer in range(LAYERS):
        cache.bits[layer][:, blocks] = cache.computed(layer, count)
        source, target = mine[cache.pages(layer, blocks)], theirs[cache.pages(layer, request["blocks"])]
        decoder.put(source, target, counter=arrived, after=cache.stream)
    decoder.flush().wait()  # Raises if any of the puts has failed.


def decode(count: int, on_gpu: bool) -> None:
    cache = Cache(2 * count, on_gpu)
    blocks = free_blocks(cache, count, seed=2)
    context = weft.Context()
    region, arrived = context.register(cache.tensor), context.allocate(8)
    worker = weft.Worker(context)
    listener = worker.listen()
    other = multiprocessing.get_context("spawn").Process(target=prefill, args=(listener.address, count, on_gpu))
    other.start()
    prefiller = listener.accept().wait(timeout=120)

    start = time.perf_counter()
    request = {"cache": region.key.hex(), "arrived": arrived.key.hex(), "blocks": blocks}
    prefiller.send(REQUEST, json.dumps(request).encode())
    for layer in range(LAYERS):
        worker.wait_counter(arrived, layer + 1, source=prefiller).wait(timeout=60)
        if not (cache.bits[layer][:, blocks] == cache.computed(layer, count)).all():
            sys.exit(f"Layer {layer} is wrong.")
    seconds = time.perf_counter() - start

    other.join()
    pages = LAYERS * 2 * count
    if other.exitcode != 0 or int((cache.bits != 0).sum()) != pages * PAGE_ITEMS:
        sys.exit("The prefill process failed, or wrote to pages that were not the request's.")
    print(f"{LAYERS} layers, {pages} pages of {PAGE_BYTES >> 10} KiB, {'GPU' if on_gpu else 'host'} memory: verified")
    print(f"{seconds * 1e3:.0f} ms, with computing and checking them")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=1024, help="the length of the prompt (default: 1024)")
    parser.add_argument("--gpu", action="store_true", help="keep the caches in CUDA tensors, which needs PyTorch")
    arguments = parser.parse_args()
    if arguments.tokens < 1:
        parser.error("--tokens must be 1 or more")
    decode(-(-arguments.tokens // PAGE_TOKENS), arguments.gpu)
