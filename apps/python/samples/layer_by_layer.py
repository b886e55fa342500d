#!/usr/bin/env python3
"""Save and load a KV cache on a GPU layer by layer, while the model runs, and time how well the two overlap.

Another process holds a store in host memory. The model's thread only posts: each put waits for the stream, and the
stream waits for each layer that is read, or that the store puts. Needs PyTorch and a GPU.
"""

import argparse
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import weft

KEYS, PUSH = 1, 2


def store(address: str, layers: int, size: int) -> None:
    """On request it puts each layer into the model's cache, and counts it there."""
    worker = weft.Worker()
    saved, model = worker.context.allocate(layers * size), worker.connect(address).wait()
    model.send(KEYS, saved.key)
    cache, arrived = (worker.context.import_key(model.receive(KEYS).wait().data) for _ in range(2))
    while model.receive(PUSH).wait().data:
        for at in range(0, layers * size, size):
            model.put(saved.slice(at, size), cache.slice(at, size), counter=arrived)


class Model:
    def __init__(self, layers: int, size: int) -> None:
        import torch

        self.torch, self.stream, self.layers = torch, torch.cuda.current_stream(), range(layers)
        self.cache = torch.zeros(layers, size // 4, dtype=torch.int32, device="cuda")
        self.seen = torch.zeros(layers, 2, dtype=torch.int32, device="cuda")
        self.weights = torch.randn(3, 6144, 6144, dtype=torch.bfloat16, device="cuda")
        self.pushed = self.version = 0

        self.worker = weft.Worker()
        listener, context = self.worker.listen(), self.worker.context
        self.process = multiprocessing.get_context("spawn").Process(
            target=store, args=(listener.address, layers, size), daemon=True
        )
        self.process.start()
        self.store = listener.accept().wait(timeout=120)
        region, self.arrived = context.register(self.cache), context.allocate(8)
        self.store.send(KEYS, region.key)
        self.store.send(KEYS, self.arrived.key)
        saved = context.import_key(self.store.receive(KEYS).wait().data)
        self.pairs = [(region.slice(at, size), saved.slice(at, size)) for at in range(0, layers * size, size)]

    def compute(self, layer: int) -> None:
        """Stands in for a layer, and notes the least and the greatest value that its cache holds at that moment."""
        self.torch.aminmax(self.cache[layer], out=(self.seen[layer, 0], self.seen[layer, 1]))
        self.torch.mm(self.weights[0], self.weights[1], out=self.weights[2])

    # Each of these posts a whole pass, and gives its futures.

    def only_compute(self) -> list[Any]:
        for layer in self.layers:
            self.compute(layer)
        return []

    def only_read(self) -> list[Any]:
        return [self.store.read(*pair) for pair in self.pairs]

    def read_then_compute(self) -> list[Any]:
        weft.wait_all(self.only_read())
        return self.only_compute()

    def save(self) -> list[Any]:
        self.version += 1
        puts = []
        for layer in self.layers:
            self.cache[layer].fill_(self.version)
            puts.append(self.store.put(*self.pairs[layer], after=self.stream, visible=True))
            self.compute(layer)
        return puts

    def load(self) -> list[Any]:
        return self.compute_as_they_come(self.only_read())

    def be_pushed(self) -> list[Any]:
        self.store.send(PUSH, b"all layers")
        before, self.pushed = self.pushed, self.pushed + len(self.layers)
        return self.compute_as_they_come(
            [self.worker.wait_counter(self.arrived, before + layer + 1, source=self.store) for layer in self.layers]
        )

    def compute_as_they_come(self, futures: list[Any]) -> list[Any]:
        for layer in self.layers:
            futures[layer].hold_up(self.stream)
            self.compute(layer)
        return futures

    def time(self, name: str, post: Callable[[], list[Any]]) -> None:
        posting, whole = [], []
        for _ in range(6):
            self.cache.zero_()
            self.stream.synchronize()
            start = time.perf_counter()
            futures = post()
            posting.append(time.perf_counter() - start)
            self.stream.synchronize()
            weft.wait_all(futures)  # A stream goes on after a failure too, so this is not to be left out.
            whole.append(time.perf_counter() - start)
            if post not in (self.only_compute, self.only_read) and not (self.seen == self.version).all():
                sys.exit(f"{name}: a layer has run on the wrong bytes.")
        print(f"| {name} | {statistics.median(whole[1:]) * 1e3:.1f} | {statistics.median(posting[1:]) * 1e3:.1f} |")

    def time_one_wait(self) -> None:
        """From the end of an operation to that of a stream that has waited for it."""
        word, times = self.worker.context.allocate(8), []
        itself = self.worker.connect(self.worker.listen().address).wait()
        counter = self.worker.context.import_key(word.key)
        for count in range(1, 201):
            start = time.perf_counter()
            self.worker.wait_counter(word, count).hold_up(self.stream)
            held = time.perf_counter()
            itself.fetch_add(counter, 1)
            self.stream.synchronize()
            times.append((held - start, time.perf_counter() - held))
        posting, going_on = (statistics.median(column) * 1e6 for column in zip(*times, strict=True))
        print(f"\nPosting a wait takes {posting:.0f} µs. The stream is through {going_on:.0f} µs after a fetch_add.")


def main(layers: int, size: int) -> None:
    model = Model(layers, size)
    print(f"| {layers} layers of {size >> 20} MiB, {model.torch.cuda.get_device_name()} | ms | of those, posting |")
    print("|---|---|---|")
    model.time("computing alone", model.only_compute)
    model.time("computing, and putting each layer", model.save)
    model.time("reading alone", model.only_read)
    model.time("reading, then computing", model.read_then_compute)
    model.time("computing each layer once it is read", model.load)
    model.time("computing each layer once the peer has put it", model.be_pushed)
    model.time_one_wait()
    model.store.send(PUSH, b"").wait()
    model.process.join()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--mib", type=int, default=32, help="of each layer's cache (default: 32)")
    arguments = parser.parse_args()
    if min(arguments.layers, arguments.mib) < 1:
        parser.error("--layers and --mib must be 1 or more")
    main(arguments.layers, arguments.mib << 20)
