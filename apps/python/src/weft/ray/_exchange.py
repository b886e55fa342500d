"""Offering lists of tensors, and reading those that others offer. Nothing here knows Ray."""

import contextlib
import math
import pickle
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from .._native import Context, Endpoint, Future, RegionList, Worker
from ..errors import Cancelled, InvalidArgument, TimedOut
from ._buffers import LEAST_REUSED, RecentBuffers

Layout = tuple[tuple[int, ...], Any]
"""A shape and a dtype."""

_CPU = torch.device("cpu")


@dataclass
class Offer:
    """All that a receiver needs. It is small and quick to pickle, since equal layouts are one object."""

    origin: bytes = b""
    """The metadata of the sender's worker."""
    key: bytes = b""
    layouts: list[Layout] = field(default_factory=list)
    gpus: dict[int, int] = field(default_factory=dict)
    """For the place of each tensor on a GPU, the GPU's number."""
    with_gradient: list[int] = field(default_factory=list)
    pickled: dict[int, bytes] = field(default_factory=dict)
    """Those that are not plain bytes, such as sparse ones. An empty tensor keeps the place of each."""


class Exchange:
    """Any thread may call."""

    def __init__(self, context: Context, host: str) -> None:
        self.worker = Worker(context)
        self._host = f"[{host}]" if ":" in host else host
        self._lock = threading.Lock()
        self._origin = b""
        self._offered: dict[str, tuple[Offer, RegionList]] = {}
        self._connections: dict[bytes, Future[Endpoint]] = {}
        self._buffers = RecentBuffers()

    def offer(self, name: str, tensors: Sequence[Any]) -> Offer:
        """Lets the tensors be read where they lie, until `withdraw(name)`."""
        if known := self._offered.get(name):
            return known[0]
        offer = Offer(self._listen(), with_gradient=[at for at, tensor in enumerate(tensors) if tensor.requires_grad])
        try:
            regions = self.worker.context.register_all(tensors, "read")
        except (BufferError, InvalidArgument):
            offer.pickled = {at: pickle.dumps(tensor) for at, tensor in enumerate(tensors) if not _is_plain(tensor)}
            tensors = [
                torch.empty(0, device=_CPU) if at in offer.pickled else _contiguous(tensor)
                for at, tensor in enumerate(tensors)
            ]
            regions = _register(self.worker.context, tensors, "read")
        offer.key, offer.layouts, offer.gpus = regions.key, _layouts(tensors), _gpus(tensors)
        for gpu in set(offer.gpus.values()):
            torch.cuda.synchronize(gpu)  # Any stream may be filling them.
        self._offered[name] = offer, regions
        return offer

    def withdraw(self, name: str) -> None:
        if known := self._offered.pop(name, None):
            known[1].release()

    def fetch(self, offer: Offer, targets: Sequence[Any] | None = None) -> "Fetch":
        """Starts to read into `targets`, which have the offer's layouts, or else into new tensors."""
        tensors = list(targets) if targets is not None else self._allocate(offer)
        fetch = Fetch(self.worker.context, self._connect(offer.origin), offer, tensors)
        if targets is None:
            for at in offer.with_gradient:
                tensors[at].requires_grad_()
        for at, pickled in offer.pickled.items():
            tensors[at] = pickle.loads(pickled)
        return fetch

    def _listen(self) -> bytes:
        with self._lock:
            if not self._origin:
                self._origin = self.worker.metadata(self.worker.listen(f"{self._host}:0"))
            return self._origin

    def _connect(self, origin: bytes) -> Future[Endpoint]:
        with self._lock:
            if (connection := self._connections.get(origin)) is None or _has_ended(connection):
                self._connections = {key: each for key, each in self._connections.items() if not _has_ended(each)}
                connection = self.worker.connect(self.worker.context.import_metadata(origin))
                self._connections[origin] = connection
            return connection

    def _allocate(self, offer: Offer) -> list[Any]:
        if offer.gpus and not torch.cuda.is_available():
            raise InvalidArgument("the tensors are on a GPU, and this process has none")
        layouts, gpus, empty = offer.layouts, offer.gpus, torch.empty
        sizes = {layout: math.prod(layout[0]) * layout[1].itemsize for layout in set(layouts)}
        large = {}
        if max(sizes.values(), default=0) >= LEAST_REUSED:
            places = [at for at, layout in enumerate(layouts) if sizes[layout] >= LEAST_REUSED and at not in gpus]
            large = dict(zip(places, self._buffers.storages([sizes[layouts[at]] for at in places]), strict=True))
        return [
            empty(0, dtype=dtype, device=_CPU).set_(large[at], 0, shape)
            if at in large
            else empty(shape, dtype=dtype, device="cuda" if at in gpus else _CPU)
            for at, (shape, dtype) in enumerate(layouts)
        ]


class Fetch:
    """One read of an offer. After `wait` or `close`, nothing more lands in its tensors."""

    def __init__(self, context: Context, connection: Future[Endpoint], offer: Offer, tensors: list[Any]) -> None:
        self._tensors, self._connection, self._is_cancelled = tensors, connection, False
        self._reads: list[Future[None]] = []
        theirs = context.import_all(offer.key)
        self._mine = mine = _register(context, tensors, "none")
        if (gpus := _gpus(tensors)) or offer.gpus:
            # A read takes host memory or one GPU's on each side.
            rows = defaultdict(list)
            for at in range(len(tensors)):
                rows[gpus.get(at), offer.gpus.get(at)].append((at, 0, len(theirs[at])))
            self._unposted = [(mine.pages(alike), theirs.pages(alike)) for alike in rows.values()]
        else:
            self._unposted = [(mine.pages(), theirs.pages())]
        if connection.done() and not connection.error():
            self._post()

    def wait(self, seconds: float) -> list[Any]:
        deadline = time.monotonic() + seconds
        try:
            if self._unposted:
                if not self._connection.done(within=seconds):
                    raise TimedOut(f"the sender has not answered within {seconds:.3g} s")
                self._post()
            if self._is_cancelled:
                raise Cancelled("the transfer was called off")
            for read in self._reads:
                read.wait(max(deadline - time.monotonic(), 0))
        finally:
            self.close()
        return self._tensors

    def cancel(self) -> None:
        self._is_cancelled = True
        for read in self._reads:
            read.cancel()

    def close(self) -> None:
        reads, self._reads, self._unposted = self._reads, [], []
        for read in reads:
            if not read.done():
                with contextlib.suppress(Exception):
                    read.wait(0)
        self._mine.release()

    def _post(self) -> None:
        peer = self._connection.wait()
        while self._unposted:
            self._reads.append(peer.read(*self._unposted.pop()))


def _has_ended(connection: Future[Endpoint]) -> bool:
    return connection.done() and (connection.error() is not None or not connection.wait().alive)


def _is_plain(tensor: Any) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_quantized
    return is_dense and bool(tensor.is_cpu or tensor.is_cuda)


def _contiguous(tensor: Any) -> Any:
    return tensor.detach().resolve_conj().resolve_neg().contiguous()


def _register(context: Context, tensors: Sequence[Any], access: Any) -> RegionList:
    try:
        return context.register_all(tensors, access)
    except BufferError:  # DLPack has no name for some dtypes.
        as_bytes = [tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8) for tensor in tensors]
        return context.register_all(as_bytes, access)


def _layouts(tensors: Sequence[Any]) -> list[Layout]:
    each = [(tensor.shape, tensor.dtype) for tensor in tensors]
    distinct = {layout: (tuple(layout[0]), layout[1]) for layout in set(each)}
    return list(map(distinct.__getitem__, each))


def _gpus(tensors: Sequence[Any]) -> dict[int, int]:
    if not torch.cuda.is_initialized():
        return {}
    return {at: tensor.get_device() for at, tensor in enumerate(tensors) if tensor.is_cuda}
