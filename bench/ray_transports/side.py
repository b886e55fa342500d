"""The actor that sends or receives, and a transport that moves nothing."""

import importlib
import os
from typing import Any

if os.environ.get("BENCH_NIXL"):
    importlib.import_module("nixl_cu12")  # It crashes if it is loaded after conda-forge's PyTorch.

import ray
import torch
from ray.experimental.rdt import tensor_transport_manager as interface
from ray.experimental.rdt import util


class Side:
    """Both sides make the same tensors from a seed, and change every item before each transfer."""

    def __init__(self) -> None:
        self.registered: list[Any] = []

    def prepare(self, sizes: list[int], seed: int) -> None:
        torch.set_num_threads(1)
        self.register_with_nixl(False)
        random = torch.Generator().manual_seed(seed)
        self.tensors = [torch.randint(1 << 30, [size // 4], dtype=torch.int32, generator=random) for size in sizes]
        self.received: list[Any] = []

    def register_with_nixl(self, is_wanted: bool) -> None:
        for tensor in self.registered:
            util.deregister_nixl_memory(tensor)
        self.registered = self.tensors if is_wanted else []
        for tensor in self.registered:
            util.register_nixl_memory(tensor)

    def process(self) -> int:
        return os.getpid()

    def make_nixl_pool(self, size: int) -> None:
        util.register_nixl_memory_pool(size, torch.device("cpu"))

    def change(self) -> None:
        torch._foreach_add_(self.tensors, 1)

    def send(self) -> list[Any]:
        return self.tensors

    def receive(self, tensors: list[Any]) -> None:
        self.received = tensors

    def has_received_all(self) -> bool:
        self.change()
        return len(self.received) == len(self.tensors) and all(map(torch.equal, self.received, self.tensors))


Actor = ray.remote(enable_tensor_transport=True, num_cpus=0)(Side)


class Floor(interface.TensorTransportManager):  # type: ignore[misc]
    """What Ray itself takes for a transfer. It gives out the same tensors of one item each time."""

    def __init__(self) -> None:
        self._tensors: list[Any] = []

    def extract_tensor_transport_metadata(self, obj_id: str, rdt_object: list[Any]) -> Any:
        return interface.TensorTransportMetadata([None] * len(rdt_object), "cpu")

    def recv_multiple_tensors(self, obj_id: str, metadata: Any, *_: object) -> list[Any]:
        count = len(metadata.tensor_meta)
        self._tensors += [torch.empty(1) for _ in range(count - len(self._tensors))]
        return self._tensors[:count]

    @staticmethod
    def _yes(*_: object) -> bool:
        return True

    tensor_transport_backend = is_one_sided = can_abort_transport = actor_has_tensor_transport = _yes
    get_communicator_metadata = send_multiple_tensors = garbage_collect = abort_transport = _yes
