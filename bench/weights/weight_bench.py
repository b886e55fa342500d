"""Sync a real model's tensors between processes: beside Gloo's broadcast, or on a GPU beside a plain copy.

The contestants take turns. A run lasts from the first process's start to the last one's end, and then every byte is
checked. Each figure is a median. Exits 1 if a goal is missed.
"""

import argparse
import functools
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from weft import weights
from weight_shapes import MODELS, Payload

HOST_GOAL = 2.0
GPU_GOAL = 0.85
# The settings of the publisher and of the readers. Gloo encrypts nothing.
LINKS: dict[str, tuple[dict[str, str], dict[str, str]]] = {
    "host": ({}, {}),
    "tcp": ({"transports": "tcp", "network": "trusted"},) * 2,
    "tcp-to-host": ({"transports": "tcp", "network": "trusted"}, {"network": "trusted"}),
    "encrypted": ({"transports": "tcp"},) * 2,
}


class Contestant(NamedTuple):
    timed: Callable[[], object] | None
    """None for a process that only waits."""
    before: Callable[[], object] = lambda: None
    after: Callable[[], object] = lambda: None
    moves_the_model: bool = True


class Rank:
    """Rank 0 trains, and the others read."""

    def __init__(self, model: str, device: str, group: Any, rounds: int) -> None:
        self.state, self.payload, self.device = MODELS[model].state(device), Payload(device), device
        self.group, self.rounds, self.is_trainer = group, rounds, group.rank() == 0
        self.size = sum(tensor.nbytes for tensor in self.state.values())
        self.nodes: list[Any] = []
        self.seed = 0

    def weft(self, link: str, *, with_publish: bool, copies: bool = True, staged: bool | None = None) -> Contestant:
        handles: list[Any] = [None]
        if self.is_trainer:
            publisher = weights.Publisher(snapshot=copies, listen="127.0.0.1:0", settings=LINKS[link][0])
            handles = [publisher.handle]
        dist.broadcast_object_list(handles, 0, self.group)
        if self.is_trainer:
            self.nodes.append(publisher)
            publish = functools.partial(publisher.publish, self.state)
            if with_publish:
                return Contestant(publish, after=publisher.withdraw)
            return Contestant(None, before=publish)
        reader = weights.Reader(handles[0], staged=staged if copies else False, settings=LINKS[link][1])
        self.nodes.append(reader)
        return Contestant(lambda: reader.pull(self.state, after=reader.version))

    def gloo_each(self) -> Contestant:
        def broadcast() -> None:
            for work in [dist.broadcast(tensor, 0, self.group, async_op=True) for tensor in self.state.values()]:
                work.wait()

        return Contestant(broadcast)

    def gloo_flat(self) -> Contestant:
        tensors = [tensor.view(-1) for tensor in self.state.values()]
        flat = torch.cat(tensors)
        views = flat.split([len(tensor) for tensor in tensors])

        def broadcast() -> None:
            if self.is_trainer:
                torch._foreach_copy_(views, tensors)
            dist.broadcast(flat, 0, self.group)
            if not self.is_trainer:
                torch._foreach_copy_(tensors, views)

        return Contestant(broadcast)

    def run(self, contestant: Contestant) -> float:
        self.seed += 1
        if self.is_trainer:
            self.payload.fill(self.state, self.seed)
        contestant.before()
        if self.device == "cuda":
            torch.cuda.synchronize()
        dist.barrier(self.group)
        span = None
        if contestant.timed is not None:
            start = time.monotonic()
            contestant.timed()
            span = start, time.monotonic()
        spans: list[Any] = [None] * self.group.size()
        dist.all_gather_object(spans, span, self.group)
        contestant.after()
        if contestant.moves_the_model and not self.is_trainer:
            self.payload.check(self.state, self.seed)
        starts, ends = zip(*filter(None, spans), strict=True)
        return float(max(ends) - min(starts))

    def race(self, contestants: list[Contestant]) -> list[float]:
        rounds = [[self.run(contestant) for contestant in contestants] for _ in range(self.rounds + 1)][1:]
        while self.nodes:
            self.nodes.pop().close()
        return [statistics.median(times) for times in zip(*rounds, strict=True)]

    def plain_copy(self) -> Contestant:
        """Within the reader, of one block."""
        if self.is_trainer:
            return Contestant(None, moves_the_model=False)
        source, target = torch.empty(2, self.size, dtype=torch.uint8, device="cuda")
        return Contestant(lambda: (target.copy_(source), torch.cuda.synchronize()), moves_the_model=False)


def report(*cells: object) -> None:
    if dist.get_rank() == 0:
        print("|", " | ".join(map(str, cells)), "|", flush=True)


def head(*titles: str) -> None:
    report(*titles)
    report(*["---"] * len(titles))


def on_host(options: argparse.Namespace) -> bool:
    head("model", "link", "readers", "Gloo, by tensor", "flattened", "publish and pull", "pull", "without copies")
    meets_goal = True
    for readers in options.readers:
        group = dist.new_group(list(range(readers + 1)))
        for model in options.models if dist.get_rank() <= readers else ():
            rank = Rank(model, "cpu", group, options.rounds)
            for link in options.links:
                each, flat, *own = rank.race(
                    [
                        rank.gloo_each(),
                        rank.gloo_flat(),
                        rank.weft(link, with_publish=True),
                        rank.weft(link, with_publish=False),
                        rank.weft(link, with_publish=True, copies=False),
                    ]
                )
                meets_goal &= min(each, flat) / own[0] >= HOST_GOAL
                cells = (f"{seconds * 1e3:.0f} ms ({min(each, flat) / seconds:.2f})" for seconds in own)
                report(model, link, readers, f"{each * 1e3:.0f} ms", f"{flat * 1e3:.0f} ms", *cells)
        dist.barrier()
    return meets_goal


def on_gpu(options: argparse.Namespace) -> bool:
    if dist.get_rank() == 0:
        print(torch.cuda.get_device_name(), end="\n\n")
    head("model", "GB", "plain copy", "pull", "staged pull", "publish and pull", "without copies")
    meets_goal = True
    for model in options.models:
        rank = Rank(model, "cuda", dist.group.WORLD, options.rounds)
        ways: list[dict[str, Any]] = [
            {"with_publish": False},
            {"with_publish": False, "staged": True},
            {"with_publish": True},
            {"with_publish": True, "copies": False},
        ]
        own = rank.race([rank.plain_copy()])
        for way in ways:  # One at a time, since each has its own copies of the model.
            torch.cuda.empty_cache()
            dist.barrier()
            own += rank.race([rank.weft("host", **way)])
        plain = own.pop(0)
        meets_goal &= plain / own[0] >= GPU_GOAL
        cells = (f"{seconds * 1e3:.2f} ms ({plain / seconds:.0%})" for seconds in own)
        report(model, f"{rank.size / 1e9:.2f}", f"{plain * 1e3:.2f} ms", *cells)
        del rank
        torch.cuda.empty_cache()
        dist.barrier()
    return meets_goal


def run_rank(rank: int, ranks: int, folder: str, options: argparse.Namespace) -> None:
    torch.set_num_threads(options.threads)
    dist.init_process_group("gloo", init_method=f"file://{folder}/meeting", rank=rank, world_size=ranks)
    if (on_gpu if options.gpu else on_host)(options) and rank == 0:
        Path(folder, "met").touch()
    dist.destroy_process_group()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gpu", action="store_true", help="between two processes on a GPU")
    parser.add_argument("--models", nargs="+", choices=MODELS, help="default: the smallest, or on a GPU all")
    parser.add_argument("--links", nargs="+", choices=LINKS, default=list(LINKS))
    parser.add_argument("--readers", nargs="+", type=int, default=[1, 4])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--threads", type=int, default=1, help="PyTorch's, in each process. torchrun and Ray set 1")
    options = parser.parse_args()
    options.models = options.models or list(MODELS)[: None if options.gpu else 1]
    if min(options.rounds, options.threads, *options.readers) < 1:
        parser.error("--readers, --rounds and --threads are 1 or more")
    if options.gpu and not torch.cuda.is_available():
        parser.error("--gpu needs a GPU, and a PyTorch that was built for CUDA")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    ranks, method = (2, "spawn") if options.gpu else (max(options.readers) + 1, "fork")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(run_rank, (ranks, folder, options), ranks, start_method=method)
        return 0 if Path(folder, "met").exists() else 1


if __name__ == "__main__":
    sys.exit(main())
