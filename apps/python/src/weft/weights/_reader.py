"""The inference side: matches a model to what is published, fetches one version, and writes it into the model."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from operator import index
from typing import Any, TypeAlias, TypeVar

from .._native import Worker
from ..errors import Closed, ConnectionRefused, Error, InvalidArgument, PeerLost, TimedOut
from ._board import NO_VERSION, Entry
from ._catalog import Catalog
from ._copies import Copies, wait_for_stream
from ._directory import Directory
from ._errors import PartlyWritten, VersionGone
from ._fetch import Fetch, Route
from ._node import SILENCE, Handle, Node, context_for, device_named, listen_beside, this_host
from ._peers import Failure, Wait
from ._plan import Plans
from ._state import Description, Model, State
from ._store import GPU_STEP, InPlace, Packed, Packing, Store, step_size
from ._torch import torch

T = TypeVar("T")
Progress: TypeAlias = Callable[[int, int], object]


@dataclass
class _Target:
    """What has been worked out for one model and one layout of the publisher."""

    fingerprint: object
    digests: list[bytes]
    store: Store
    plans: Plans
    copies: Copies | None
    """None if the store is the model."""
    state: State | None
    """Only then, and unless it has turned out to have changed."""


class _Reshaped(Exception):
    """A tensor has kept its address, but not its shape, strides or dtype."""


class Reader(Node):
    """Pulls a publisher's versions into one model, and passes them on to other readers until it is closed or dropped.

    A `staged` pull gathers the version in a copy on `device`, and only then writes to the model, so that a failure
    leaves the model as it was. That is the default, except between GPUs of one host without a `group`.

    The ranks of a `group` call `pull` together, and all get the same version or all an error. With `strict=False`,
    names that only one side has are passed over. `cast` converts between floating-point dtypes. A relay that is silent
    or slow for `patience` seconds is passed by. `settings` are those of `weft.Context`.
    """

    def __init__(
        self,
        handle: Handle,
        *,
        group: Any = None,
        strict: bool = True,
        cast: bool = False,
        staged: bool | None = None,
        device: Any = None,
        patience: float = 2.0,
        listen: str | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        if not patience > 0:
            raise InvalidArgument(f"patience is a number of seconds above 0, and not {patience}")
        self._group, self._is_strict, self._may_cast, self._patience = group, strict, cast, patience
        self._staged, self._device = staged, device_named(device)
        self._target: _Target | None = None
        self._is_torn = False
        self.version: int | None = None
        """The one in the model. None before the first pull, and after `PartlyWritten`."""
        super().__init__(context_for(handle, settings or {}), listen or listen_beside(handle))
        self.worker = Worker(self._context, inline=True, on_peer_loss="keep_waiting")
        """Its metrics count what this reader has read from whom. It is inline, so a pull wakes no thread."""
        self._directory = Directory(self.worker, handle)

    def latest(self, timeout: float = 30.0) -> int | None:
        """The newest version that all ranks have published, if there is one. It waits only for their answers."""
        return self._call(timeout, self._directory.latest)

    def pull(
        self,
        model: Model,
        version: int | None = None,
        *,
        after: int | None = None,
        timeout: float | None = 300.0,
        progress: Progress | None = None,
    ) -> int:
        """Writes one whole version into a module or a `state_dict`, in place, and gives its number.

        That is `version`, or the newest above `after`, or else the newest. It waits until there is one.
        `progress(done, total)` is called with counts of bytes.
        """

        def pull(wait: Wait) -> int:
            state, fetched = self._fetch_together(model, version, after, wait, progress, must_stage=False)
            assert self._target is not None
            if (copies := self._target.copies) is not None:
                self.version, self._is_torn = None, True
                copies.run(state.tensors, to_store=False)
            self.version, self._is_torn = fetched, False
            return fetched

        try:
            return self._call(timeout, pull)
        except Exception as error:
            if self._is_torn:
                raise PartlyWritten(f"the model is partly written, so pull again before it runs: {error}") from error
            raise

    def fetch(
        self,
        model: Model,
        version: int | None = None,
        *,
        after: int | None = None,
        timeout: float | None = 300.0,
        progress: Progress | None = None,
    ) -> int:
        """Only stages a version, while the model may run. A `pull` of that version then needs no other process."""
        return self._call(timeout, lambda wait: self._fetch_together(model, version, after, wait, progress, True)[1])

    def _call(self, timeout: float | None, work: Callable[[Wait], T]) -> T:
        if timeout is not None and not timeout >= 0:
            raise InvalidArgument(f"a timeout is a number of seconds or None, and not {timeout}")
        self._begin_call()
        try:
            self.worker.progress()  # A connection that has ended since the last call is dialled again.
            seconds = math.inf if timeout is None else timeout
            return work(Wait(self.worker, seconds, self._patience, lambda: self._is_closed))
        except Failure as failure:
            raise self._error_for(failure) from None
        finally:
            self._end_call()

    @staticmethod
    def _error_for(failure: Failure) -> Error:
        if failure.error is None:
            return VersionGone(f"{failure.peer.title} has replaced or withdrawn the version")
        text = f"{failure.peer.title}: {failure.error}"
        # Whether the end was seen on the connection or on dialling again is a matter of timing.
        if failure.peer.was_connected and isinstance(failure.error, Closed | ConnectionRefused):
            return PeerLost(text)
        return type(failure.error)(text)

    def _fetch_together(
        self,
        model: Model,
        version: int | None,
        after: int | None,
        wait: Wait,
        progress: Progress | None,
        must_stage: bool,
    ) -> tuple[State, int]:
        if version is not None and (after is not None or index(version) < 0):
            raise InvalidArgument(
                "ask for a version, which is not negative, or for one after another, and not for both"
            )
        least = index(version) if version is not None else max(self.version or 0, 0 if after is None else after + 1)
        while True:
            try:
                state = State(model)
                fetched = self._fetch_any(state, least, version is not None, wait, progress, must_stage)
            except Exception as error:
                cause = self._error_for(error) if isinstance(error, Failure) else error
                self._gather((type(cause) if isinstance(cause, Error) else Error, str(cause)))
                raise
            if self._group is None:
                return state, fetched
            outcomes = self._gather((fetched, wait.now() > wait.deadline))
            for rank, (kind, cause) in enumerate(outcomes):
                if isinstance(kind, type):
                    raise kind(f"rank {rank} of the readers' group has failed: {cause}")
            versions = [each for each, _ in outcomes]
            if min(versions) == max(versions):
                return state, fetched
            if version is not None or any(is_late for _, is_late in outcomes):
                error_type = TimedOut if version is None else InvalidArgument
                raise error_type(f"the ranks of the readers' group did not come to one version. They have {versions}.")
            least = max(versions)

    def _gather(self, outcome: tuple[Any, Any]) -> list[tuple[Any, Any]]:
        if self._group is None:
            return [outcome]
        outcomes = [outcome] * self._group.size()
        torch.distributed.all_gather_object(outcomes, outcome, self._group)
        return outcomes

    def _fetch_any(
        self, state: State, least: int, is_exact: bool, wait: Wait, progress: Progress | None, must_stage: bool
    ) -> int:
        is_staged = is_exact and self._staged_version() == least
        if is_staged and self._target is not None and self._target.fingerprint == state.fingerprint:
            return self._finish(self._target, least, progress)
        while True:
            try:
                ranks = self._directory.find(least, is_exact, wait)
                version = ranks[0].record.version
                target = self._target_for(state, ranks, must_stage)
                if self._staged_version() == version:
                    return self._finish(target, version, progress)
                self._fill(target, state, ranks, wait, progress)
                return self._finish(target, version, None if target.store.layout.size else progress)
            except _Reshaped:
                continue
            except Failure as failure:
                if failure.error is not None or is_exact:
                    raise
                if wait.now() > wait.deadline:
                    cause = "replaced each version while it was being pulled. Give the Publisher a larger keep"
                    raise TimedOut(f"for {wait.timeout:g} s, {failure.peer.title} has {cause}.") from None
            finally:
                wait.unpin()

    def _staged_version(self) -> int:
        return self._board.records[0].version if self._board.records else NO_VERSION

    @staticmethod
    def _finish(target: _Target, version: int, progress: Progress | None) -> int:
        if target.copies is not None:
            target.copies.check_ties()
        if progress is not None:
            progress(target.store.layout.size, target.store.layout.size)
        return version

    def _fill(self, target: _Target, state: State, ranks: Route, wait: Wait, progress: Progress | None) -> None:
        store, version, is_in_place = target.store, ranks[0].record.version, target.copies is None
        sizes = store.layout.step_sizes

        def on_step(steps: int) -> None:
            self._board.advance(0, steps)
            if progress is not None:
                progress(sum(sizes[:steps]), store.layout.size)

        def arrive() -> list[Entry]:
            generation = self._board.begin(0, version, len(sizes), store.card_key)
            own = self._entry(ticket, version, generation, store.layout.digest)
            return self._directory.arrive(own, ranks[0].record.first_arrival, wait)

        def meanwhile() -> None:
            """On a GPU this takes as long as a small model's copy."""
            if arrives_later:
                arrive()
            torch.autograd.graph.increment_version(state.tensors)
            if state.take_fingerprint() != target.fingerprint:
                target.state = None
                raise _Reshaped

        fetch = Fetch(store, target.plans, self._directory, ranks, wait, on_step)
        if is_in_place:
            _wait_until_whole(ranks, wait)
            wait_for_stream(store.device)
        try:
            ticket = self._directory.take_ticket(wait)
            # The first has no relays to learn of, and between pulls a reader without a copy offers nothing.
            arrives_later = is_in_place and bool(sizes) and ticket == ranks[0].record.first_arrival
            relays = [] if arrives_later else arrive()
            if relays and is_in_place and self._staged is None:
                relays = [entry for entry in relays if entry.host == this_host()]
            fetch.run(relays, meanwhile if is_in_place else None)
        except BaseException:
            self._board.hide(0)
            raise
        finally:
            if is_in_place and fetch.has_written:
                self.version, self._is_torn = None, True
        if is_in_place:  # Once the call has returned, the program may change the model.
            wait.unpin()
            self._board.withdraw(SILENCE, min(self._patience, wait.deadline - time.monotonic()))

    def _target_for(self, state: State, ranks: Route, must_stage: bool) -> _Target:
        old, digests = self._target, [source.card.digest for source in ranks]
        if old is not None and old.digests == digests and (old.copies is not None or not must_stage):
            if old.state is not None and state.has_memory_of(old.state):
                return old
            if old.fingerprint == state.fingerprint:
                old.state = state if old.copies is None else None
                return old
        model = state.describe()
        state.check_writable(model)
        catalog = Catalog([source.card.layout for source in ranks])
        wanted = catalog.match(model, strict=self._is_strict, cast=self._may_cast)
        context, copies = self._context, None
        if not must_stage and self._goes_in_place(wanted, state, ranks):
            del old
            self._drop_target()
            step = GPU_STEP if self._is_between_gpus(wanted, ranks) else step_size(wanted)
            store: Store = InPlace(context, wanted, state.tensors, step)
            plans = Plans(store.layout)
        else:
            packing = Packing(wanted, step_size(wanted), lambda slab: (slab.name, slab.box))
            if old is not None and isinstance(old.store, Packed) and old.store.layout.digest == packing.layout.digest:
                store, plans = old.store, old.plans
            else:
                del old
                self._drop_target()
                store = Packed(context, packing.layout, self._device or wanted.devices[0], self._device is None)
                plans = Plans(store.layout)
            copies = Copies(store, packing.placed, state.tensors, self._loopback)
        plans.get([source.card for source in ranks], 0)  # Raises if the ranks lack anything.
        self._target = _Target(state.fingerprint, digests, store, plans, copies, state if copies is None else None)
        return self._target

    @staticmethod
    def _is_between_gpus(wanted: Description, ranks: Route) -> bool:
        return wanted.devices[0].type == "cuda" and all(it.card.is_on_gpu and it.peer.is_on_this_host for it in ranks)

    def _goes_in_place(self, wanted: Description, state: State, ranks: Route) -> bool:
        is_plain = self._group is None and self._device is None
        if self._staged or (self._staged is None and not (is_plain and self._is_between_gpus(wanted, ranks))):
            return False
        obstacle = InPlace.obstacle(wanted, state.tensors)
        firsts: dict[object, tuple[str, object]] = {}
        for slab in wanted.slabs:
            if (first := firsts.setdefault(slab.memory, (slab.name, slab.box))) != (slab.name, slab.box):
                obstacle = f'"{first[0]}" and "{slab.name}" are tied here and not at the publisher'
        if obstacle and self._staged is not None:
            raise InvalidArgument(f"this pull has to be staged, since {obstacle}")
        return obstacle is None

    def _release(self) -> None:
        super()._release()
        self.worker.close()
        self._drop_target()

    def _drop_target(self) -> None:
        self._board.hide(0)
        if self._target is not None:
            self._target.store.release()
            self._target = None


def _wait_until_whole(ranks: Route, wait: Wait) -> None:
    """A publish that is under way may yet fail."""
    start = time.monotonic()
    for source in ranks:
        while source.record.steps_done < source.record.steps:
            if wait.now() > wait.deadline:
                raise Failure(source.peer, TimedOut(f"it has not finished publishing version {source.record.version}"))
            wait.pause(start)
            source.look(wait)
