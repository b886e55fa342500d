"""Copying between a packed store and a model's tensors, in few calls to PyTorch or to Weft."""

import os
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cached_property
from typing import Any

from ._errors import Mismatch
from ._layout import Piece
from ._loopback import Loopback, Pairs
from ._state import PLAIN
from ._store import Packed, Placed
from ._torch import Tensor, torch

# PyTorch's fused copy on a GPU knows only some dtypes. It takes halves through float32, which changes a NaN's bits.
_HALVES = {torch.float16, torch.bfloat16}
_FUSED_DTYPES = {*_HALVES, torch.float32, torch.float64, torch.int8, torch.uint8, torch.int16, torch.int32}
_MOST_THREADS = 4
_LEAST_RUN = 64 << 10  # Each takes a region.


def wait_for_stream(device: Any) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def _part_of(tensor: Tensor, placed: Placed) -> Tensor:
    return tensor if (cut := placed.cut_of(tensor)) is None else tensor[cut]


class _Runs:
    """Pieces whose bytes are the same on both sides, on the host. They go by address, so no tensor is kept alive."""

    def __init__(self, store: Packed, placed: Sequence[Placed], tensors: Sequence[Tensor], loopback: Loopback) -> None:
        self._store, self._context = store, loopback.context
        parts = ((_part_of(tensors[each.slab.number], each), each.piece.offset) for each in placed)
        self._regions = [(self._context.register((it.data_ptr(), it.nbytes), "read"), at) for it, at in parts]

    @staticmethod
    def suit(store: Packed, placed: Placed, tensor: Tensor) -> bool:
        is_same = tensor.is_cpu and store.device.type == "cpu" and tensor.dtype == store.dtype_of(placed.piece)
        is_plain = is_same and type(tensor) in PLAIN and not tensor.is_complex() and not tensor.is_neg()
        return bool(is_plain and (part := _part_of(tensor, placed)).nbytes >= _LEAST_RUN and part.is_contiguous())

    @cached_property
    def to_store(self) -> Pairs:
        packed, remote = self._store.regions[0], self._context.import_key
        return [(packed.slice(at, len(region)), remote(region.key)) for region, at in self._regions]

    @cached_property
    def from_store(self) -> Pairs:
        packed = self._context.import_key(self._store.regions[0].key)
        return [(region, packed.slice(at, len(region))) for region, at in self._regions]


class _Batch:
    """Pieces of one step that agree in devices and dtypes, and in whether they suit `_Runs`."""

    def __init__(self, store: Packed, placed: Sequence[Placed], tensors: Sequence[Tensor]) -> None:
        self._store, self._placed = store, placed
        self._runs: _Runs | None = None
        self._has_runs = _Runs.suit(store, placed[0], tensors[placed[0].slab.number])
        self._views = [store.view(piece) for piece, _ in placed]
        self._parts = [(each.slab.number, each.cut_of(tensors[each.slab.number])) for each in placed]
        tensor, view = tensors[placed[0].slab.number], self._views[0]
        self._is_fused = not (tensor.is_cuda and view.is_cuda) or {tensor.dtype, view.dtype} <= _FUSED_DTYPES
        self._as_bits = tensor.is_cuda and view.is_cuda and tensor.dtype == view.dtype and view.dtype in _HALVES
        if self._as_bits:
            self._views = [each.view(torch.int16) for each in self._views]

    def run(self, tensors: Sequence[Tensor], to_store: bool, loopback: Loopback | None) -> None:
        def pairs() -> Pairs:
            assert loopback is not None
            runs = self._runs = self._runs or _Runs(self._store, self._placed, tensors, loopback)
            return runs.to_store if to_store else runs.from_store

        if self._has_runs and loopback is not None and loopback.is_usable and loopback.read(pairs):
            return
        own = [tensors[number] if cut is None else tensors[number][cut] for number, cut in self._parts]
        if self._as_bits:
            own = [tensor.view(torch.int16) for tensor in own]
        targets, sources = (self._views, own) if to_store else (own, self._views)
        if self._is_fused:
            torch._foreach_copy_(targets, sources)
        else:
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source)


class Copies:
    """It serves any state with the fingerprint of the one that it was made for, and keeps none of its tensors."""

    def __init__(self, store: Packed, placed: Iterable[Placed], tensors: Sequence[Tensor], loopback: Loopback) -> None:
        self._store, self._loopback, self._has_run = store, loopback, False
        self._twins: list[tuple[Piece, Piece]] = []
        firsts: dict[Hashable, Piece] = {}
        steps: list[dict[Hashable, list[Placed]]] = [{} for _ in store.layout.step_sizes]
        for each in {(each.slab.memory, each.corner, each.piece.offset): each for each in placed}.values():
            if (first := firsts.setdefault((each.slab.memory, each.corner), each.piece)) is not each.piece:
                self._twins.append((first, each.piece))
            tensor = tensors[each.slab.number]
            kind = tensor.device, tensor.dtype, store.dtype_of(each.piece), _Runs.suit(store, each, tensor)
            steps[each.piece.step].setdefault(kind, []).append(each)
        self._steps = [[_Batch(store, alike, tensors) for alike in step.values()] for step in steps]
        self._gpus = {device for device in (store.device, *(it.device for it in tensors)) if device.type == "cuda"}
        # torchrun and Ray leave PyTorch one thread, and one core has a small share of the memory's bandwidth.
        self._pool = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_THREADS), "weft-weights")

    def check_ties(self) -> None:
        """Where two published tensors go to one place, they have to be equal."""
        for first, second in self._twins:
            if not torch.equal(*(self._store.view(piece).reshape(-1).view(torch.uint8) for piece in (first, second))):
                raise Mismatch(
                    f'"{first.name}" and "{second.name}" are tied in the model, and were published with different '
                    "values, so nothing was written."
                )

    def run(self, tensors: Sequence[Tensor], *, to_store: bool, on_step: Callable[[int], None] | None = None) -> None:
        """It follows the work in the GPUs' current streams, and has ended on return. `on_step` gets the steps done."""
        is_shared = not self._gpus and len(self._steps) > 1 and torch.get_num_threads() == 1
        # Registering pays only for tensors that come again.
        loopback, self._has_run = self._loopback if is_shared and self._has_run else None, True
        if loopback is not None and not to_store:
            torch.autograd.graph.increment_version(tensors)

        def copy(step: list[_Batch]) -> None:
            with torch.inference_mode():
                for batch in step:
                    batch.run(tensors, to_store, loopback)

        futures = [self._pool.submit(copy, step) for step in self._steps] if is_shared else []
        try:
            for done, step in enumerate(self._steps, start=1):
                futures[done - 1].result() if futures else copy(step)
                if on_step is not None or done == len(self._steps):
                    for device in self._gpus:
                        wait_for_stream(device)
                if on_step is not None:
                    on_step(done)
        finally:
            wait(futures)
