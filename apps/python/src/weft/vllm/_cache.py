"""Moves a CPU engine's new KV cache into memory that a peer on this host can map.

A peer copies heap memory through the kernel, page by page, and mapped memory with a plain `memcpy`.
"""

import logging
from collections.abc import Callable, Iterable
from typing import Any

import torch

import weft
from weft.nixl._errors import nixlBackendError

_log = logging.getLogger(__package__)


def _bytes_of(storage: Any) -> Any:
    return torch.empty(0, dtype=torch.uint8).set_(storage)


def move_to_shared_memory(caches: Iterable[Any], allocate: Callable[[int], weft.Region]) -> None:
    """Every view of the tensors follows, since their storages change in place. A cache that holds data stays."""
    storages = {cache.untyped_storage().data_ptr(): cache.untyped_storage() for cache in caches if cache.is_cpu}
    for storage in storages.values():
        size = storage.nbytes()
        if size == 0 or not storage.resizable() or not hasattr(storage, "_swap_data_ptr_"):
            continue
        if _bytes_of(storage).count_nonzero():
            continue
        storage.resize_(0)  # A cache takes most of the machine's memory, so there is no room for two.
        try:
            shared = torch.frombuffer(allocate(size), dtype=torch.uint8)
        except nixlBackendError as error:
            _log.warning("The KV cache stays on the heap, where peers on this host reach it more slowly: %s", error)
            storage.resize_(size).fill_(0)
        else:
            storage._swap_data_ptr_(shared.untyped_storage())
