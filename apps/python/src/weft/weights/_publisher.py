"""The trainer's side: a few slots, each with one version, which readers fetch by themselves."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from operator import index
from typing import Any

from .._secret import context_with_secret
from ..errors import InvalidArgument
from ._board import NO_VERSION, RANK_SIZE, RANKS, SLOTS
from ._copies import Copies, wait_for_stream
from ._node import SILENCE, Handle, Node, context_for, device_named, listen_beside
from ._state import Description, Model, State
from ._store import GPU_STEP, InPlace, Packed, Packing, Store, step_size
from ._torch import torch

_SPARED_SECONDS = 1.0  # Four heartbeats. A dead reader's pin leaves the others no spare slot for this long.
_JOIN_SECONDS = 60.0
_CONVERTED = torch.float16, torch.bfloat16, torch.float32, torch.float64


@dataclass
class _Slot:
    store: Store
    fingerprint: object
    copies: Copies | None


class Publisher(Node):
    """Holds versions of a model for readers, until it is closed or dropped. Give them its `handle`.

    A sharded trainer has one on each rank. Either all pass the same `group`, or rank 0 passes `ranks`, and the others
    pass its `handle` and their `rank`.

    `dtype` converts floating-point tensors, or those that a mapping names. The latest `keep` versions stay available.
    Each is a copy, on `device`. With `snapshot=False` readers take the tensors themselves, so call `withdraw` before
    those change. `settings` are those of `weft.Context`.
    """

    def __init__(
        self,
        handle: Handle | None = None,
        *,
        rank: int = 0,
        ranks: int = 1,
        group: Any = None,
        dtype: Any = None,
        keep: int = 1,
        snapshot: bool = True,
        device: Any = None,
        listen: str | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        if not 1 <= index(keep) <= (SLOTS - 1 if snapshot else 1):
            raise InvalidArgument(f"keep is 1 to {SLOTS - 1}, or 1 without snapshots, and not {keep}")
        dtypes = dtype.values() if isinstance(dtype, Mapping) else [] if dtype is None else [dtype]
        if not all(isinstance(each, torch.dtype) and each.is_floating_point for each in dtypes):
            raise InvalidArgument(
                f"dtype is a floating-point torch.dtype, or maps names to those, and {dtype!r} is not"
            )
        self._dtype, self._keep, self._is_snapshot, self._device = dtype, keep, snapshot, device_named(device)
        self._slots: dict[int, _Slot] = {}
        self.version: int | None = None
        """The last one that this rank has published."""
        if group is not None:
            if handle is not None or (rank, ranks) != (0, 1):
                raise InvalidArgument("a group tells the ranks, so it goes without handle, rank and ranks")
            rank, ranks = group.rank(), group.size()
            if rank != 0:
                handle = _broadcast(None, group)
        if handle is None:
            if rank != 0 or index(ranks) < 1:
                raise InvalidArgument("rank 0 gives ranks, which is at least 1, and each other rank gives its handle")
            context, secret = context_with_secret(settings or {})
            super().__init__(context, listen or "0.0.0.0:0", ranks)
            handle = Handle(self.address, ranks, self._board.key.hex(), secret)
            if group is not None:
                _broadcast(handle, group)
        else:
            super().__init__(context_for(handle, settings or {}), listen or listen_beside(handle))
            self._join(handle, rank)
        self.handle = handle
        """The same on all ranks."""

    def _join(self, handle: Handle, rank: int) -> None:
        if not 0 < index(rank) < handle.ranks:
            raise InvalidArgument(f"a rank that joins is above 0, and below rank 0's ranks={handle.ranks}: not {rank}")
        first = self._server.connect(handle.address).wait(_JOIN_SECONDS)
        place = self._context.import_key(handle.key).slice(RANKS + rank * RANK_SIZE, RANK_SIZE)
        if first.swap(place[:8], 1).wait(_JOIN_SECONDS):
            raise InvalidArgument(f"rank {rank} has joined already. A trainer that restarts makes all its ranks anew.")
        first.put(self._entry().pack(), place[8:], visible=True).wait(_JOIN_SECONDS)

    def publish(self, model: Model, version: int | None = None) -> int:
        """Offers a module's or a `state_dict`'s present values, and waits for no reader and no other rank.

        `version` is by default one above the last, from 1 on. On return the tensors may change.
        """
        self._begin_call()
        try:
            return self._publish(model, version)
        finally:
            self._end_call()

    def _publish(self, model: Model, version: int | None) -> int:
        least = 0 if self.version is None else self.version + 1
        version = (least or 1) if version is None else index(version)
        if not least <= version < 1 << 63:
            raise InvalidArgument(f"versions rise, so this one is at least {least}, below 2**63, and not {version}")
        state, number = State(model), self._choose_slot()
        slot = self._slots.get(number)
        if slot is None or slot.fingerprint != state.fingerprint:
            del slot  # Its memory may be needed.
            slot = self._prepare(number, state)
        steps = len(slot.store.layout.step_sizes)
        try:
            self._board.begin(number, version, steps, slot.store.card_key)
            if slot.copies is not None:
                slot.copies.run(state.tensors, to_store=True, on_step=partial(self._board.advance, number))
            else:
                wait_for_stream(slot.store.device)
                self._board.advance(number, steps)
        except BaseException:
            self._board.hide(number)
            raise
        finally:
            self.version = version  # Even after a failure: a reader may hold some of these bytes under that number.
        return version

    def withdraw(self, timeout: float = 30.0) -> None:
        """Takes all versions back, once the pulls under way have finished or `timeout` seconds have passed."""
        self._begin_call()
        try:
            self._board.withdraw(SILENCE, timeout)
        finally:
            self._end_call()

    def _choose_slot(self) -> int:
        """One that nobody reads, or a spare one. Failing that, the oldest pull goes on, so that every pull ends."""
        records = self._board.records
        by_age = sorted(range(len(records)), key=lambda number: records[number].version)
        if not self._is_snapshot or not records:
            return 0
        kept = [number for number in by_age if records[number].version != NO_VERSION][::-1][: self._keep - 1]
        unkept = [number for number in by_age if number not in kept]
        free = [number for number in unkept if not self._board.is_being_read(number, _SPARED_SECONDS)]
        return free[0] if free else len(records) if len(records) <= self._keep else unkept[-1]

    def _converted(self, description: Description) -> Description:
        dtypes = self._dtype
        if not isinstance(dtypes, Mapping):
            dtypes = {name: dtypes for name, kind in description.kinds.items() if dtypes and kind.dtype in _CONVERTED}
        kinds = {name: kind._replace(dtype=dtypes.get(name, kind.dtype)) for name, kind in description.kinds.items()}
        return description._replace(kinds=kinds)

    def _prepare(self, number: int, state: State) -> _Slot:
        description, context = self._converted(state.describe()), self._context
        device = self._device or description.devices[0]
        step = GPU_STEP if device.type == description.devices[0].type == "cuda" else step_size(description)
        if not self._is_snapshot:
            if obstacle := InPlace.obstacle(description, state.tensors):
                raise InvalidArgument(f"this takes a snapshot, since {obstacle}")
            self._drop(number)
            slot = _Slot(InPlace(context, description, state.tensors, step), state.fingerprint, None)
        else:
            packing = Packing(description, step, lambda slab: (slab.memory, slab.box, description.kinds[slab.name]))
            store = self._slots[number].store if number in self._slots else None
            if not isinstance(store, Packed) or store.layout.digest != packing.layout.digest:
                del store
                self._drop(number)
                store = Packed(context, packing.layout, device, may_spill=self._device is None)
            slot = _Slot(store, state.fingerprint, Copies(store, packing.placed, state.tensors, self._loopback))
        self._slots[number] = slot
        return slot

    def _drop(self, number: int) -> None:
        self._board.hide(number)
        if number in self._slots:
            self._slots.pop(number).store.release()

    def _release(self) -> None:
        super()._release()
        for number in list(self._slots):
            self._drop(number)


def _broadcast(handle: Handle | None, group: Any) -> Handle | None:
    handles = [handle]
    torch.distributed.broadcast_object_list(handles, torch.distributed.get_global_rank(group, 0), group)
    return handles[0]
