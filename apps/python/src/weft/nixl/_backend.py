"""The Weft worker behind an agent: its listener, its regions, and the remote agents that it knows."""

import collections
import contextlib
import json
import math
import os
import secrets
import threading
import time
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import weft
from weft._native import _Mover, _Peer

from ._descriptors import as_text, nixl_mem_t
from ._errors import (
    NixlError,
    nixlBackendError,
    nixlInvalidParamError,
    nixlMismatchError,
    nixlNotAllowedError,
    nixlNotFoundError,
    nixlRemoteDisconnectError,
    reported_as,
)
from ._memory import Extent
from ._notifications import Inbox

MEMORY_TYPES = (nixl_mem_t.DRAM_SEG, nixl_mem_t.VRAM_SEG)
ADMISSION_TIMEOUT_S = 10.0
_CLOSE_TIMEOUT_S = 2.0
_PARAMETER_PREFIX = "weft_"
# Tokens are tags too. This bit keeps them apart from those of large notifications.
_TOKEN_BIT = 1 << 63
_ALL_ADDRESSES = (0, 1 << 64)


class _Census(NamedTuple):
    """The registrations in a range of addresses when metadata was made. An agent numbers its own from 1."""

    start: int
    end: int
    last_serial: int
    live_serials: list[int]


class RemoteAgent(_Peer):
    """An agent whose metadata has been loaded, from then until it is removed or lost."""

    def __init__(self, name: str, token: int, endpoint: weft.Endpoint) -> None:
        super().__init__(name, token, endpoint)
        self._serials: dict[Extent, int] = {}
        self._complete_up_to = 0

    def add_region(self, extent: Extent, serial: int, region: weft.RemoteRegion) -> None:
        """Metadata may be loaded in any order, so a registration that is known to be outdated is left out."""
        if serial > self._serials.get(extent, self._complete_up_to):
            self.memory.add(extent, region)
            self._serials[extent] = serial

    def remove_region(self, extent: Extent) -> None:
        self.memory.remove(extent)
        del self._serials[extent]

    def remove_deregistered(self, census: _Census) -> None:
        """An allocator reuses addresses, and the dead key of an old region must not hide that of a new one."""
        live = set(census.live_serials)
        for extent, serial in list(self._serials.items()):
            if serial <= census.last_serial and serial not in live and extent.overlaps(census.start, census.end):
                self.remove_region(extent)
        if (census.start, census.end) == _ALL_ADDRESSES:
            self._complete_up_to = max(self._complete_up_to, census.last_serial)


class _Registration(NamedTuple):
    memory: weft.Slice
    key_owner: weft.Region | weft.Grant
    serial: int


def _is_on_host(memory: Any) -> bool:
    try:
        memoryview(memory).release()
    except (BufferError, weft.Error):
        return False
    return True


class Backend(_Mover):
    """Its base makes transfers and sends notifications, and calls `remote` and `failure` for what is unusual."""

    def __init__(self, name: str, parameters: Mapping[str, str]) -> None:
        """Of `parameters`, `weft_listen` is the listener's address, and any other `weft_NAME` is a setting."""
        super().__init__()
        settings = {
            key.removeprefix(_PARAMETER_PREFIX): value
            for key, value in parameters.items()
            if key.startswith(_PARAMETER_PREFIX)
        }
        address = settings.pop("listen", "0.0.0.0:0")
        with reported_as(nixlBackendError):
            self.worker = weft.Worker(weft.Context(**settings), name=name, on_peer_loss="keep_waiting")
            self._listener = self.worker.listen(address)
        self.name, self.host = name, address.rpartition(":")[0]
        self.takes_host_memory_as_vram = False
        self._process = os.getpid()
        self._token = secrets.randbits(63) | _TOKEN_BIT
        self.inbox = Inbox(self.worker, self._token)
        self._lock = threading.RLock()
        self._allocations: list[weft.Region] = []
        self._regions: dict[Extent, _Registration] = {}
        self._registrations: collections.Counter[Extent] = collections.Counter()
        self._owners: dict[Extent, object] = {}
        self._last_serial = 0
        self._held: set[weft.Endpoint] = set()
        self.serve(self._listener, needs_token=True)

    def serve(self, listener: weft.Listener, needs_token: bool) -> None:
        """Holds each connection to `listener` until it ends. One that must show the token and does not is closed."""

        def on_accept(accepted: weft.Future[weft.Endpoint]) -> None:
            if accepted.error():
                return
            with contextlib.suppress(weft.Closed):  # The agent may have gone since the peer came.
                self.serve(listener, needs_token)
                endpoint = accepted.wait()
                self._hold_until_closed(endpoint)
                if needs_token:
                    greeting = endpoint.receive(self._token).timeout(ADMISSION_TIMEOUT_S)
                    greeting.add_done_callback(lambda _: greeting.error() and endpoint.close())

        listener.accept().add_done_callback(on_accept)

    def _hold_until_closed(self, endpoint: weft.Endpoint) -> None:
        self._held.add(endpoint)
        endpoint.closed().add_done_callback(lambda _: self._held.discard(endpoint))

    def close(self) -> None:
        """Gives notifications that are on their way a moment to leave."""
        if os.getpid() != self._process:
            return
        self.inbox.close()
        deadline = time.monotonic() + _CLOSE_TIMEOUT_S
        with contextlib.suppress(weft.Error):
            endpoints = [remote.endpoint for remote in list(self._remotes.values())] + list(self._held)
            for closing in [endpoint.close() for endpoint in endpoints]:
                closing.done(within=max(deadline - time.monotonic(), 0))
        self.worker.close()
        for registration in self._regions.values():  # Before the memory behind them may be freed.
            if isinstance(registration.key_owner, weft.Region):
                registration.key_owner.release()
        self._owners.clear()

    def allocate(self, size: int) -> weft.Region:
        with reported_as(nixlBackendError):
            region = self.worker.context.allocate(size)
        self._allocations.append(region)
        return region

    def register(self, extents: list[Extent], owners: Iterable[object] = ()) -> None:
        """`owners`, one for each extent, stay alive until it is deregistered."""
        with self._lock, reported_as(nixlBackendError):
            new = {extent: self._expose(extent) for extent in extents if extent not in self._regions}
            self._regions.update(new)
            self._registrations.update(extents)
            self._owners.update(zip(extents, owners, strict=False))
            for extent, registration in new.items():
                self.memory.add(extent, registration.memory)
            if itself := self._remotes.get(self.name):
                for extent, (_, key_owner, serial) in new.items():
                    itself.add_region(extent, serial, self.worker.context.import_key(key_owner.key))

    def _expose(self, extent: Extent) -> _Registration:
        self._last_serial += 1
        for allocation in self._allocations:
            # Peers on this host can map it only through the key of the allocation, or of a grant in it.
            offset = extent.address - allocation.address
            if 0 <= offset <= len(allocation) - extent.length:
                exposed = _Registration(
                    allocation.slice(offset, extent.length), allocation.grant(offset, extent.length), self._last_serial
                )
                break
        else:
            region = self.worker.context.register((extent.address, extent.length))
            exposed = _Registration(region, region, self._last_serial)
        must_be_on_gpu = extent.memory_type == nixl_mem_t.VRAM_SEG and not self.takes_host_memory_as_vram
        if must_be_on_gpu and _is_on_host(exposed.memory):
            raise nixlBackendError(f"{extent} are host memory")
        return exposed

    def deregister(self, extents: list[Extent]) -> None:
        """Returns when nothing touches the memory any more. Its own transfers get a moment, and are then stopped."""
        counts = collections.Counter(extents)
        with self._lock:
            self._check_registered(counts)
            ending = {extent for extent, times in counts.items() if self._registrations[extent] == times}
        deadline = time.monotonic() + _CLOSE_TIMEOUT_S
        for future in self._transfers_in(ending):
            future.done(within=max(deadline - time.monotonic(), 0))

        with self._lock, reported_as(nixlBackendError):
            self._check_registered(counts)
            self._registrations.subtract(counts)
            ending = {extent for extent in counts if self._registrations[extent] == 0}
            owners = [self._owners.pop(extent, None) for extent in ending]
            revocations = [self._withdraw(extent) for extent in ending]
        stopping = self._transfers_in(ending)
        for future in stopping:
            future.cancel()
        for future in [*stopping, *filter(None, revocations)]:
            future.done(within=math.inf)
        owners.clear()

    def _withdraw(self, extent: Extent) -> weft.Future[None] | None:
        del self._registrations[extent]
        self.memory.remove(extent)
        key_owner = self._regions.pop(extent).key_owner
        if itself := self._remotes.get(self.name):
            itself.remove_region(extent)
        if isinstance(key_owner, weft.Grant):
            return key_owner.revoke()
        key_owner.release()
        return None

    def _check_registered(self, extents: Mapping[Extent, int]) -> None:
        for extent, times in extents.items():
            if self._registrations[extent] < times:
                raise nixlNotFoundError(f"{extent} are not registered")

    def has_memory(self) -> bool:
        return bool(self._regions)

    def metadata(self, extents: Iterable[Extent] | None = None, introduces: bool = True) -> bytes:
        """Covers `extents`, or all regions. Unless it `introduces` this agent, only one that knows it can load it."""
        with self._lock, reported_as(nixlBackendError):
            chosen = dict.fromkeys(self._regions if extents is None else extents, 1)
            self._check_registered(chosen)
            regions = {json.dumps([each, self._regions[each].serial]): self._regions[each].key_owner for each in chosen}
            census = self._census(*(_ALL_ADDRESSES if extents is None else Extent.span_of(chosen)))
            data = json.dumps({"nixl_token": self._token, "introduces": introduces, "census": census}).encode()
            return self.worker.metadata(self._listener, regions=regions, data=data)

    def _census(self, start: int, end: int) -> _Census:
        live = [registration.serial for extent, registration in self._regions.items() if extent.overlaps(start, end)]
        return _Census(start, end, self._last_serial, live)

    def add_remote(self, blob: bytes, may_be_own: bool = False) -> RemoteAgent:
        try:
            metadata = self.worker.context.import_metadata(blob)
            data = json.loads(metadata.data)
            token, introduces, census = int(data["nixl_token"]), data["introduces"], _Census(*data["census"])
            named = zip(map(json.loads, metadata.regions), metadata.regions.values(), strict=True)
            regions = [(Extent(*extent), int(serial), region) for (extent, serial), region in named]
        except (weft.Error, ValueError, TypeError, KeyError) as error:
            raise nixlMismatchError(f"this is not the metadata of an agent of weft.nixl: {error}") from error
        name = metadata.name
        if name == self.name and not may_be_own:
            raise nixlInvalidParamError(f"the metadata has this agent's own name, {name!r}")

        known = self._remotes.get(name)
        if known and not known.endpoint.alive:
            self.remove_remote(known)
        if name not in self._remotes and not introduces:
            raise nixlNotFoundError(f"partial metadata of {name!r} came before any with its connection info")
        # Other threads go on transferring while this one connects.
        remote = self.known(name) or RemoteAgent(name, token, self._connect(metadata, token))
        with self._lock:
            remote = self._remotes.setdefault(name, remote)
            if remote.token != token:
                raise nixlNotAllowedError(f"another agent called {name!r} is known. Remove that one first.")
            for extent, serial, region in regions:
                remote.add_region(extent, serial, region)
            remote.remove_deregistered(census)
        return remote

    def _connect(self, metadata: weft.Metadata, token: int) -> weft.Endpoint:
        with reported_as(nixlBackendError):
            endpoint = self.worker.connect(metadata).wait()
            endpoint.send(token, b"")
            return endpoint

    def known(self, name: str) -> RemoteAgent | None:
        return self._remotes.get(name)

    def remote(self, given: str | bytes) -> RemoteAgent:
        """An agent's own name leads back to itself."""
        name = as_text(given)
        if remote := self.known(name):
            return remote
        if name != self.name:
            raise nixlNotFoundError(f"no metadata of the agent {name!r} has been added")
        with self._lock:
            return self.add_remote(self.metadata(), may_be_own=True)

    def remove_remote(self, remote: RemoteAgent) -> None:
        with self._lock:
            remote.invalidate()
            if self._remotes.get(remote.name) is remote:
                del self._remotes[remote.name]
        self._hold_until_closed(remote.endpoint)
        remote.endpoint.close()

    def failure(self, remote: RemoteAgent, error: weft.Error) -> NixlError:
        """What to raise for a failed operation. As NIXL does, it forgets an agent that turns out to be lost."""
        if isinstance(error, weft.PeerLost) or not remote.endpoint.alive:
            self.remove_remote(remote)
            return nixlRemoteDisconnectError(error)
        return nixlBackendError(error)
