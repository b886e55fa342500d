"""Move KV caches between two processes, from PyTorch, beside a plain copy. Exits 1 if a goal is missed.

A transfer is timed from the choice of its pages to the end of its future, with new random blocks each time, and in
turns with the yardstick. Each figure is a median. The last transfer of each row goes into zeroed tensors,
and is checked.
"""

import argparse
import multiprocessing
import os
import re
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
import weft
from cache_shapes import HOST_GOAL, SHAPES, Shape, Side
from cache_tensors import Cache
from cache_yardsticks import Yardstick, gather_loop, plain_copy


class Owner:
    """The other process. Its methods are called there, through `ask`."""

    def __init__(self, cpus: list[int]) -> None:
        os.sched_setaffinity(0, cpus)
        torch.set_num_threads(1)
        self.worker = weft.Worker(weft.Context())
        self.listener = self.worker.listen()
        self.cache: Cache | None = None

    def address(self) -> str:
        return self.listener.address

    def describe(self, shape: Shape, memory: str) -> tuple[bytes, list[bytes]]:
        self.cache = None
        self.cache = Cache(self.worker.context, shape, shape.remote, memory)
        return self.cache.table.key, [region.key for region in self.cache.regions]

    def on_cache(self, method: str, *arguments: object) -> object:
        return getattr(self.cache, method)(*arguments)


OWNER: list[Owner] = []


def become_owner(cpus: list[int]) -> None:
    OWNER.append(Owner(cpus))


def call_owner(method: str, *arguments: object) -> Any:
    return getattr(OWNER[0], method)(*arguments)


def chooser(shape: Shape, side: Side, table: Any, runs: Any) -> Callable[[np.ndarray], Callable[[], Any]]:
    """Gives, for a list of blocks, the call that chooses them: by dimension, or by number in `runs` as vLLM does."""
    if runs is None:
        heads = {"head": range(side.heads - shape.heads, side.heads)} if side.heads != shape.heads else {}
        return lambda blocks: lambda: table.select(block=blocks, **heads)
    firsts = np.arange(shape.tensors * shape.kv) * shape.sizes(side)["block"]

    def prepare(blocks: np.ndarray) -> Callable[[], Any]:
        numbers = np.add.outer(firsts, blocks).ravel()
        return lambda: runs[numbers]

    return prepare


class Bench:
    def __init__(self, options: argparse.Namespace, ask: Callable[..., Any]) -> None:
        self.options, self.ask = options, ask
        self.worker = weft.Worker(weft.Context(), inline=options.inline)
        self.peer = self.worker.connect(ask("address")).wait()
        self.random = np.random.default_rng(options.seed)

    def rows(self, shape: Shape, memory: str) -> bool:
        """Prints a row for puts and for reads, and says whether both meet their goal."""
        context = self.worker.context
        key, region_keys = self.ask(
            "describe", shape, memory if shape.remote.memory == "device" else shape.remote.memory
        )
        cache = Cache(context, shape, shape.local, memory)
        runs: tuple[Any, Any] = None, None
        if self.options.by_number:
            page = shape.local.block_tokens * shape.heads * shape.head_size
            runs = weft.PageTable(cache.regions, page), weft.RemotePageTable(map(context.import_key, region_keys), page)
        mine = chooser(shape, shape.local, cache.table, runs[0])
        theirs = chooser(shape, shape.remote, context.import_table(key), runs[1])
        twin = None if memory == "cuda" else Cache(context, shape, shape.remote, memory)
        goal = shape.gpu_goal if twin is None else HOST_GOAL
        meets_goal = True
        for verb in ("put", "read"):
            is_put = verb == "put"
            yardstick = (
                plain_copy(shape, is_put) if twin is None else gather_loop(self.options.gather, cache, twin, is_put)
            )
            seconds, plain_seconds = self.measure(cache, mine, theirs, is_put, yardstick)
            share = plain_seconds / seconds
            is_missed = goal is not None and share < goal
            meets_goal &= not is_missed
            speeds = (f"{shape.bytes / each / 1e9:.{0 if twin is None else 1}f}" for each in (seconds, plain_seconds))
            verdict = "" if goal is None else f"{goal:.0%}" + (" MISSED" if is_missed else "")
            cells = (
                shape.name,
                memory,
                verb,
                f"{shape.bytes / 2**20:.0f}",
                f"{seconds * 1e6:.0f}",
                *speeds,
                f"{share:.0%}",
            )
            print("|", " | ".join((*cells, verdict)), "|", flush=True)
        return meets_goal

    def measure(self, cache: Cache, mine: Any, theirs: Any, is_put: bool, yardstick: Yardstick) -> tuple[float, float]:
        shape = cache.shape

        def draw() -> list[np.ndarray]:
            sides = shape.local, shape.remote
            return [self.random.permutation(shape.sizes(side)["block"])[: shape.blocks(side)] for side in sides]

        def transfer(local_blocks: np.ndarray, remote_blocks: np.ndarray) -> float:
            local, remote = mine(local_blocks), theirs(remote_blocks)
            start = time.perf_counter()
            (self.peer.put(local(), remote(), visible=True) if is_put else self.peer.read(local(), remote())).wait()
            return time.perf_counter() - start

        times = [(transfer(*draw()), yardstick(*draw())) for _ in range(self.options.runs + 2)][2:]
        cache.fill(is_put)
        self.ask("on_cache", "fill", not is_put)
        local, remote = draw()
        transfer(local, remote)
        if is_put:
            is_right = self.ask("on_cache", "has_request", remote.tolist(), shape.local, local.tolist())
        else:
            is_right = cache.has_request(local.tolist(), shape.remote, remote.tolist())
        if not is_right:
            sys.exit(f"{shape.name}: wrong bytes arrived")
        return statistics.median(each for each, _ in times), statistics.median(each for _, each in times)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="?", default="", help="only the caches that match this pattern")
    parser.add_argument(
        "--memory", choices=["cuda", "heap", "allocated"], action="append", help="default: the GPU's, if any"
    )
    parser.add_argument("--runs", type=int, help="default: 41 on a GPU, and 7 on the host")
    parser.add_argument("--seed", type=int, help="of the blocks; default: a new one")
    parser.add_argument("--shrink", type=int, default=1, metavar="N", help="move an Nth of the tokens")
    parser.add_argument("--by-number", action="store_true", help="number each page, where both sides are alike")
    parser.add_argument("--inline", action="store_true", help="use a worker without a thread")
    parser.add_argument("--gather", type=Path, default=Path(__file__).parents[2] / "build/lib/libweft_gather.so")
    options = parser.parse_args()
    options.memory = options.memory or (["cuda"] if torch.cuda.is_available() else ["heap", "allocated"])
    options.runs = options.runs or (41 if "cuda" in options.memory else 7)
    if options.runs < 1 or options.shrink < 1:
        parser.error("--runs and --shrink are 1 or more")
    if "cuda" in options.memory and not torch.cuda.is_available():
        parser.error("--memory cuda needs a GPU, and a PyTorch that was built for CUDA")
    return options


def main() -> int:
    options = parse_options()
    rows = [
        (shape.shrunk(options.shrink), memory)
        for shape in SHAPES
        for memory in options.memory
        if re.search(options.rows, shape.name)
        and (memory == "cuda" or shape.remote.memory == "device")
        and (not options.by_number or (shape.local == shape.remote and shape.local.layout.startswith("KB")))
    ]
    if not rows:
        sys.exit("no cache matches. They are:\n" + "\n".join(shape.name for shape in SHAPES))
    cpus = sorted(os.sched_getaffinity(0))
    half = max(len(cpus) // 2, 1)
    torch.set_num_threads(1)
    if "cuda" in options.memory:
        print(torch.cuda.get_device_name(), end="\n\n")
    print("| cache | memory | verb | MiB | µs | GB/s | yardstick, GB/s | share | goal |\n" + "|---" * 9 + "|")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), become_owner, (cpus[-half:],)) as owner:
        os.sched_setaffinity(0, cpus[:half])
        bench = Bench(options, lambda *call: owner.submit(call_owner, *call).result())
        outcomes = [bench.rows(*row) for row in rows]
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
