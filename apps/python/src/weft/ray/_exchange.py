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

from .._native import Context, Endpoint, Future, Pages, RegionList, RemotePages, Worker
from ..errors import Cancelled, Error, InvalidArgument, TimedOut
from ._buffers import LEAST_REUSED, RecentBuffers

Layout = tuple[tuple[int, ...], Any]
"""A shape and a dtype."""
Origin = tuple[str, str]
"""A sender's address, and its worker's name, which tells it from an earlier one there."""

_CPU = torch.device("cpu")


@dataclass
class Offer:
    """All that a receiver needs."""

    origin: Origin
    key: bytes = b""
    layouts: list[Layout] = field(default_factory=list)
    """Each distinct one once."""
    kinds: list[int] = field(default_factory=list)
    """For each tensor, the place of its layout."""
    gpus: dict[int, int] = field(default_factory=dict)
    """For the place of each tensor on a GPU, the GPU's number."""
    with_gradient: list[int] = field(default_factory=list)
    pickled: dict[int, bytes] = field(default_factory=dict)
    """Those that are not plain bytes, such as sparse ones. An empty tensor keeps the place of each."""
    secret: str | None = field(default=None, repr=False)
    """The sender's, unless the receiver is to have that already."""


class Exchange:
    """Any thread may call."""

    def __init__(self, context: Context, host: str, secret: str | None = None) -> None:
        """`secret` is the context's, if offers are to carry it."""
        self.worker = Worker(context)
        self._secret = secret
        self._host = f"[{host}]" if ":" in host else host
        self._lock = threading.Lock()
        self._origin: Origin | None = None
        self._offered: dict[str, tuple[Offer, RegionList]] = {}
        self._connections: dict[Origin, Future[Endpoint]] = {}
        self._buffers = RecentBuffers()

    def offer(self, name: str, tensors: Sequence[Any]) -> Offer:
        """Lets the tensors be read where they lie, until `withdraw(name)`."""
        if known := self._offered.get(name):
            return known[0]
        offer = Offer(self._listen(), secret=self._secret)
        offer.with_gradient = [at for at, tensor in enumerate(tensors) if tensor.requires_grad]
        try:
            regions = self.worker.context.register_all(tensors, "read")
        except (BufferError, InvalidArgument):
            offer.pickled = {at: pickle.dumps(tensor) for at, tensor in enumerate(tensors) if not _is_plain(tensor)}
            tensors = [
                torch.empty(0, device=_CPU) if at in offer.pickled else _contiguous(tensor)
                for at, tensor in enumerate(tensors)
            ]
            regions = _register(self.worker.context, tensors, "read")
        places: dict[Layout, int] = {}
        offer.kinds = [places.setdefault((tensor.shape, tensor.dtype), len(places)) for tensor in tensors]
        offer.layouts = [(tuple(shape), dtype) for shape, dtype in places]
        offer.key, offer.gpus = regions.key, _gpus(tensors)
        for gpu in set(offer.gpus.values()):
            torch.cuda.synchronize(gpu)  # Any stream may be filling them.
        self._offered[name] = offer, regions
        return offer

    def withdraw(self, name: str) -> None:
        if known := self._offered.pop(name, None):
            known[1].release()

    def fetch(self, offer: Offer, targets: Sequence[Any] | None = None) -> "Fetch":
        """Starts to read into `targets`, which have the offer's layouts, or else into new tensors."""
        context, connection = self.worker.context, self._connect(offer.origin, offer.secret)
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in offer.layouts]
        tensors = list(targets) if targets is not None else self._allocate(offer, sizes)
        if targets is not None or offer.gpus:
            regions, gpus = _register(context, tensors, "none"), _gpus(tensors)
        else:  # Only the fetch can reach these, and it keeps them, so their storages need no guard.
            extents = zip(map(torch.Tensor.data_ptr, tensors), map(sizes.__getitem__, offer.kinds), strict=True)
            regions, gpus = context.register_all(extents, "none"), {}
        for at in offer.with_gradient if targets is None else ():
            tensors[at].requires_grad_()
        for at, pickled in offer.pickled.items():
            tensors[at] = pickle.loads(pickled)

        theirs = context.import_all(offer.key)
        if not gpus and not offer.gpus:
            return Fetch(connection, tensors, regions, [(regions.pages(), theirs.pages())])
        rows = defaultdict(list)  # A read takes host memory or one GPU's on each side.
        for at, kind in enumerate(offer.kinds):
            rows[gpus.get(at), offer.gpus.get(at)].append((at, 0, sizes[kind]))
        return Fetch(
            connection, tensors, regions, [(regions.pages(each), theirs.pages(each)) for each in rows.values()]
        )

    def _listen(self) -> Origin:
        with self._lock:
            if not self._origin:
                self._origin = self.worker.listen(f"{self._host}:0").address, self.worker.name
            return self._origin

    def _connect(self, origin: Origin, secret: str | None) -> Future[Endpoint]:
        with self._lock:
            if (connection := self._connections.get(origin)) is None or _has_ended(connection):
                self._connections = {key: each for key, each in self._connections.items() if not _has_ended(each)}
                connection = self._connections[origin] = self.worker.connect(origin[0], secret=secret)
            return connection

    def _allocate(self, offer: Offer, sizes: list[int]) -> list[Any]:
        if offer.gpus and not torch.cuda.is_available():
            raise InvalidArgument("the tensors are on a GPU, and this process has none")
        gpus, large = offer.gpus, {}
        if max(sizes) >= LEAST_REUSED:
            wanted = {at: sizes[kind] for at, kind in enumerate(offer.kinds) if sizes[kind] >= LEAST_REUSED}
            places = [at for at in wanted if at not in gpus]
            large = dict(zip(places, self._buffers.storages([wanted[at] for at in places]), strict=True))
        models: dict[int, Any] = {}
        tensors, empty_like = [], torch.empty_like
        for at, kind in enumerate(offer.kinds):
            if kind in models and at not in gpus:
                tensors.append(empty_like(models[kind]))  # This takes half as long as `empty`.
                continue
            shape, dtype = offer.layouts[kind]
            if at in large:
                tensors.append(torch.empty(0, dtype=dtype, device=_CPU).set_(large[at], 0, shape))
            elif at in gpus:
                tensors.append(torch.empty(shape, dtype=dtype, device="cuda"))
            else:
                tensors.append(models.setdefault(kind, torch.empty(shape, dtype=dtype, device=_CPU)))
        return tensors


class Fetch:
    """One read of an offer. Once `wait` has ended, or it is dropped, nothing more lands in its tensors."""

    def __init__(
        self,
        connection: Future[Endpoint],
        tensors: list[Any],
        regions: RegionList,
        pairs: list[tuple[Pages, RemotePages]],
    ) -> None:
        self._connection, self._tensors, self._regions, self._unposted = connection, tensors, regions, pairs
        self._reads: list[Future[None]] = []
        self._is_cancelled = False
        if connection.done() and not connection.error():
            self._post()

    def __del__(self) -> None:
        self._close()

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
            self._close()
        return self._tensors

    def cancel(self) -> None:
        self._is_cancelled = True
        for read in self._reads:
            read.cancel()

    def _close(self) -> None:
        for read in self._reads:
            if not read.done():
                with contextlib.suppress(Error):
                    read.wait(0)  # It stops the read, and returns when that has let go of the tensors.
        self._reads, self._unposted = [], []
        self._regions.release()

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


def _gpus(tensors: Sequence[Any]) -> dict[int, int]:
    if not torch.cuda.is_initialized():
        return {}
    return {at: tensor.get_device() for at, tensor in enumerate(tensors) if tensor.is_cuda}
