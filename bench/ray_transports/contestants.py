"""Each transport with each of its settings, and one timed turn."""

import contextlib
import importlib
import os
import signal
import statistics
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import ray
import torch
from ray.experimental.collective import create_collective_group
from ray.experimental.rdt.util import register_tensor_transport

from .side import Actor, Floor

PLACES = {"local": "node0", "across": "node1"}
PEERS = ("object store", "Gloo", "NIXL")

# The C library then never gives memory back, so that a receiver's new tensors have no page faults.
_NO_FAULTS = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 40),
    "MALLOC_ARENA_MAX": "1",
    "THP_MEM_ALLOC_ENABLE": "1",
}
_NIXL = {"BENCH_NIXL": "1", "NIXL_LOG_LEVEL": "ERROR"}
_WARM_UPS = 2
_LONG_WARM_UP = 10


@dataclass(eq=False)
class Crew:
    """A sender on node 0, and a receiver on each node."""

    environment: dict[str, str] = field(default_factory=dict)
    has_gloo: bool = False
    nixl_pool: int = 0
    actors: dict[str, Any] = field(default_factory=dict)
    processes: dict[str, int] = field(default_factory=dict)

    def start(self) -> None:
        options = {"runtime_env": {"env_vars": self.environment}} if self.environment else {}
        nodes = {"sender": "node0", **PLACES}
        self.actors = {role: Actor.options(resources={node: 1}, **options).remote() for role, node in nodes.items()}
        self.processes = {role: ray.get(actor.process.remote()) for role, actor in self.actors.items()}
        if self.has_gloo:
            create_collective_group(list(self.actors.values()), backend="torch_gloo")
        if self.nixl_pool:
            ray.get(self.actors["sender"].make_nixl_pool.remote(self.nixl_pool))

    @contextlib.contextmanager
    def awake(self, place: str) -> Iterator[tuple[Any, Any]]:
        """Between their turns the actors are stopped, since NIXL's spin even while they are idle."""
        if not self.actors:
            self.start()
        for role, process in self.processes.items():
            os.kill(process, signal.SIGCONT if role in ("sender", place) else signal.SIGSTOP)
        try:
            yield self.actors["sender"], self.actors[place]
        finally:
            for process in self.processes.values():
                os.kill(process, signal.SIGSTOP)


@dataclass(eq=False)
class Contestant:
    name: str
    settings: str
    transport: str | None
    crew: Crew
    is_registered: bool = False

    def prepare(self, place: str, sizes: list[int], seed: int) -> None:
        with self.crew.awake(place) as actors:
            ray.get([actor.prepare.remote(sizes, seed) for actor in actors])
        if self.settings and sizes:  # It takes that long until the heap, or the object store, has no fresh pages left.
            self.take_turn(place, _LONG_WARM_UP)

    def take_turn(self, place: str, transfers: int) -> float:
        """The median of the seconds from the sender's call to the receiver's answer."""
        with self.crew.awake(place) as (sender, receiver):
            ray.get(sender.register_with_nixl.remote(self.is_registered))
            return self._time(sender, receiver, transfers)

    def _time(self, sender: Any, receiver: Any, transfers: int) -> float:
        send = sender.send.options(tensor_transport=self.transport) if self.transport else sender.send
        seconds, sent = [], None
        for _ in range(_WARM_UPS + transfers):
            ray.get(sender.change.remote())
            start = time.perf_counter()
            sent = send.remote()  # This drops the one before, so its release is timed too.
            ray.get(receiver.receive.remote(sent))
            seconds.append(time.perf_counter() - start)
            if not ray.get(receiver.has_received_all.remote()) and self.transport != "floor":
                sys.exit(f"ray: {self.name} delivered a wrong payload")
        return statistics.median(seconds[_WARM_UPS:])


def all_contestants(most_bytes: int) -> list[Contestant]:
    importlib.import_module("weft.ray")
    register_tensor_transport("floor", ["cpu"], Floor, torch.Tensor)
    # Once an actor has used a transport, its tensors reach the object store in a slower way. So that has its own.
    plain, tuned = Crew(has_gloo=True), Crew(_NO_FAULTS, has_gloo=True)
    tuned_nixl = Crew(
        _NIXL | _NO_FAULTS | {"UCX_TCP_TX_SEG_SIZE": "1M", "UCX_TCP_RX_SEG_SIZE": "1M"}, nixl_pool=3 * most_bytes
    )
    return [
        Contestant("Weft", "", "weft", plain),
        Contestant("object store", "", None, Crew()),
        Contestant("object store", "zero copy", None, Crew(_NO_FAULTS | {"RAY_ENABLE_ZERO_COPY_TORCH_TENSORS": "1"})),
        Contestant("Gloo", "", "gloo", plain),
        Contestant("Gloo", "no faults", "gloo", tuned),
        Contestant("NIXL", "", "nixl", Crew(_NIXL)),
        Contestant("NIXL", "registered", "nixl", tuned_nixl, is_registered=True),
        Contestant("NIXL", "pool", "nixl", tuned_nixl),
        Contestant("floor", "", "floor", plain),
    ]
