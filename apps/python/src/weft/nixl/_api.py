"""NIXL's agent and its configuration. This file checks the arguments as NIXL does, and the others do the work."""

import atexit
import enum
import logging
import os
import pickle
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import weft
from weft._native import _list_of_triples

from . import _descriptors
from ._backend import MEMORY_TYPES, Backend, RemoteAgent
from ._bindings import DEFAULT_COMM_PORT, NIXL_READ, NIXL_WRITE
from ._descriptors import (
    as_bytes,
    as_text,
    make_list,
    nixlRegDList,
    nixlRemoteDList,
    nixlXferDList,
    require,
)
from ._errors import (
    NixlError,
    nixlBackendError,
    nixlInvalidParamError,
    nixlNoTelemetryError,
    nixlNotFoundError,
    nixlNotSupportedError,
    reported_as,
)
from ._exchange import MetadataExchange, Request
from ._memory import Extent, prepare
from ._transfers import nixl_prepped_dlist_handle, nixl_xfer_handle, nixlXferTelemetry

__all__ = [
    "DEFAULT_COMM_PORT",
    "nixl_agent",
    "nixl_agent_config",
    "nixl_backend_handle",
    "nixl_prepped_dlist_handle",
    "nixl_thread_sync_t",
    "nixl_xfer_handle",
]

# Programs ask for NIXL's network plugins by name. Each name stands for the agent's one Weft worker.
_PLUGINS = ("LIBFABRIC", "UCX")
_TRUE_WORDS = ("y", "yes", "on", "1", "true", "enable")

_log = logging.getLogger(__package__)

nixl_backend_handle = int


class nixl_thread_sync_t(enum.Enum):
    """Any thread may call an agent, whichever is chosen."""

    NIXL_THREAD_SYNC_NONE = 0
    NIXL_THREAD_SYNC_STRICT = 1
    NIXL_THREAD_SYNC_RW = 2
    NIXL_THREAD_SYNC_DEFAULT = 0


class nixl_agent_config:
    """A Weft worker always has one thread, so `enable_prog_thread`, `num_threads` and `sync_mode` change nothing."""

    def __init__(
        self,
        enable_prog_thread: bool = True,
        enable_listen_thread: bool = False,
        listen_port: int = DEFAULT_COMM_PORT,
        capture_telemetry: bool = False,
        num_threads: int = 0,
        backends: Sequence[str] = ("UCX",),
        sync_mode: nixl_thread_sync_t | None = None,
    ) -> None:
        if not isinstance(sync_mode, nixl_thread_sync_t | None):
            raise TypeError(f"sync_mode must be a nixl_thread_sync_t (got {type(sync_mode).__name__!r})")
        self.backends = list(backends)
        self.enable_pthread = enable_prog_thread
        self.enable_listen = enable_listen_thread
        self.port = listen_port
        self.capture_telemetry = capture_telemetry
        self.num_threads = num_threads
        self.sync_mode = sync_mode


_open_agents: "weakref.WeakSet[nixl_agent]" = weakref.WeakSet()


@atexit.register
def _close_agents() -> None:
    """Runs before Weft's own exit handler, which would fail the notifications that have yet to leave."""
    for agent in list(_open_agents):
        agent._close()


class nixl_agent:
    """Moves memory between agents, with the interface of NIXL 1.5's class of this name."""

    def __init__(self, agent_name: str, nixl_conf: nixl_agent_config | None = None, instantiate_all: bool = False):
        self._backend: Backend | None = None
        self._exchange: MetadataExchange | None = None
        if not as_text(agent_name):
            raise ValueError("Agent needs a non-empty name")
        self._config = nixl_conf or nixl_agent_config(backends=_PLUGINS if instantiate_all else ["UCX"])
        asked = os.environ.get("NIXL_TELEMETRY_ENABLE")
        self._has_telemetry = asked.lower() in _TRUE_WORDS if asked else self._config.capture_telemetry
        self.name = agent_name
        self.notifs: dict[str, list[bytes]] = {}
        self.plugin_list = list(_PLUGINS)
        self.backends: dict[str, nixl_backend_handle] = {}
        self.backend_mems: dict[str, list[str]] = {}
        self.backend_options: dict[str, dict[str, str]] = {}
        self.nixl_mems = dict(_descriptors.MEMORY_TYPES)
        self.nixl_ops = {"WRITE": NIXL_WRITE, "READ": NIXL_READ}
        threads = self._config.num_threads
        for backend in self._config.backends:
            if backend in _PLUGINS:
                self.create_backend(backend, {"num_threads": str(threads)} if threads > 0 else {})
            else:
                _log.warning("Skipping the backend %r. Weft stands in for %s alone.", backend, " and ".join(_PLUGINS))

    def _close(self) -> None:
        exchange, backend, self._exchange, self._backend = self._exchange, self._backend, None, None
        if exchange:
            exchange.close()
        if backend:
            backend.close()

    def __del__(self) -> None:
        if hasattr(self, "_backend"):
            self._close()

    def _engine(self, backends: Sequence[str], error_without: type[NixlError]) -> Backend:
        for name in backends:
            if name not in self.backends:
                raise KeyError(name)
        if self._backend is None:
            raise error_without('the agent has no backend. Call create_backend("UCX") first.')
        return self._backend

    # What NIXL lacks

    @property
    def weft_worker(self) -> weft.Worker:
        """The worker that moves this agent's data, for its `metrics()`."""
        return self._engine((), nixlNotFoundError).worker

    def weft_allocate(self, size: int) -> weft.Region:
        """Zeroed memory that peers on this host map, once it is registered as any other. The agent keeps it alive."""
        return self._engine((), nixlNotFoundError).allocate(size)

    def weft_wait(self, handle: nixl_xfer_handle, seconds: float) -> None:
        """Blocks without the GIL until the transfer has ended, or `seconds` have passed since it was posted."""
        handle._wait(seconds)

    def weft_is_connected(self, agent: str | bytes) -> bool:
        """False once that agent is lost, whereas `check_remote_metadata` learns of a loss only from a transfer."""
        remote = self._known(agent)
        return remote is not None and remote.endpoint.alive

    # Plugins and backends

    def get_plugin_list(self) -> list[str]:
        return self.plugin_list

    def get_plugin_mem_types(self, backend: str) -> list[str]:
        return [memory_type.name for memory_type in MEMORY_TYPES] if backend in _PLUGINS else []

    def get_plugin_params(self, backend: str) -> dict[str, str]:
        """UCX's parameters are accepted, and change nothing."""
        return {"ucx_error_handling_mode": "peer", "num_workers": "1", "ucx_devices": ""} if backend == "UCX" else {}

    def get_backend_mem_types(self, backend: str) -> list[str]:
        return self.backend_mems.get(backend, [])

    def get_backend_params(self, backend: str) -> dict[str, str]:
        return self.backend_options.get(backend, {})

    def create_backend(self, backend: str, initParams: Mapping[str, str] = {}) -> None:
        """The first call starts the worker. `weft_listen` gives its address, and any other `weft_NAME` a setting."""
        parameters = {as_text(name): as_text(value) for name, value in initParams.items()}
        if backend in self.backends:
            raise nixlInvalidParamError(f"the backend {backend!r} has been created already")
        if backend not in _PLUGINS:
            raise nixlNotFoundError(f"there is no backend {backend!r}. Weft stands in for {' and '.join(_PLUGINS)}.")
        if self._backend is None:
            self._backend = Backend(as_text(self.name), parameters)
            self._exchange = MetadataExchange(self._backend)
            _open_agents.add(self)
            if self._config.enable_listen:
                self._exchange.listen(self._config.port)
        self.backends[backend] = len(self.backends) + 1
        self.backend_mems[backend] = self.get_plugin_mem_types(backend)
        self.backend_options[backend] = parameters

    # Descriptors

    def get_xfer_descs(self, descs: Any, mem_type: str | None = None) -> Any:
        """Makes a list of tensors, or of (address, length, device) as tuples or array rows. Gives None if it cannot."""
        return _list_of_triples(descs, self.nixl_mems.get(mem_type or "")) or make_list(nixlXferDList, descs, mem_type)

    def get_reg_descs(self, descs: Any, mem_type: str | None = None) -> Any:
        """The same for registration, where a tuple has a string as its fourth field."""
        return make_list(nixlRegDList, descs, mem_type)

    def get_remote_descs(self, descs: Any, mem_type: str | None = None) -> Any:
        return make_list(nixlRemoteDList, descs, mem_type)

    def get_serialized_descs(self, descs: Any) -> bytes:
        return pickle.dumps(descs)

    def deserialize_descs(self, serialized_descs: bytes) -> Any:
        """Unlike NIXL's, this builds nothing but descriptor lists and plain data, whatever a peer has sent."""
        return _descriptors.deserialize(serialized_descs)

    # Memory

    def register_memory(self, reg_list: Any, mem_type: str | None = None, backends: Sequence[str] = ()) -> nixlRegDList:
        """Until it is deregistered, the agent keeps tensors' memory alive, and the caller what it names by address."""
        descs = require(nixlRegDList, self.get_reg_descs(reg_list, mem_type))
        engine = self._engine(backends, nixlNotFoundError)
        if descs.getType() not in MEMORY_TYPES:
            raise nixlNotFoundError(f"Weft moves DRAM and VRAM, and has no backend for {descs.getType().name}")
        if descs.isEmpty():
            raise nixlBackendError("there is nothing to register")
        engine.register(Extent.all_in(descs), _descriptors.storages_of(reg_list))
        return descs

    def deregister_memory(self, dereg_list: nixlRegDList, backends: Sequence[str] = ()) -> None:
        """Returns when no transfer touches the memory any more. This agent's own get two seconds to finish."""
        self._engine(backends, nixlNotFoundError).deregister(Extent.all_in(require(nixlRegDList, dereg_list)))

    def query_memory(self, reg_list: Any, backend: str, mem_type: str | None = None) -> list[dict[str, str] | None]:
        if backend not in self.backends:
            raise ValueError(f"Backend '{backend}' not found. Available backends: {list(self.backends)}")
        raise nixlNotSupportedError("only backends for storage answer queries")

    def prep_mem_view(self, dlist: Any, *, backends: Sequence[str] | None = None) -> int:
        raise nixlBackendError("NIXL's kernels cannot post to Weft. Weft has a device API of its own, in C++.")

    def release_mem_view(self, mvh: int) -> None:
        _log.warning("There is no memory view %r to release.", mvh)

    # Metadata

    def get_agent_metadata(self) -> bytes:
        """Whoever holds it can read and write all memory that is registered now."""
        return self._engine((), nixlInvalidParamError).metadata()

    def get_partial_agent_metadata(
        self, descs: nixlRegDList, inc_conn_info: bool = False, backends: Sequence[str] = ()
    ) -> bytes:
        extents = Extent.all_in(require(nixlRegDList, descs))
        return self._engine(backends, nixlNotFoundError).metadata(extents, introduces=inc_conn_info or not extents)

    def add_remote_agent(self, metadata: bytes) -> bytes:
        """Connects, unless the agent is known. Gives its name, as bytes."""
        return self._engine((), nixlBackendError).add_remote(as_bytes(metadata)).name.encode()

    def _known(self, agent: str | bytes) -> RemoteAgent | None:
        name = as_text(agent)
        return self._backend.known(name) if self._backend and name != self._backend.name else None

    def remove_remote_agent(self, agent: str | bytes) -> None:
        if (remote := self._known(agent)) and self._backend:
            self._backend.remove_remote(remote)

    def make_connection(self, remote_agent: str | bytes, backends: Sequence[str] = ()) -> None:
        """`add_remote_agent` has made it already."""
        self._engine(backends, nixlNotFoundError)
        if not self._known(remote_agent):
            raise nixlNotFoundError(f"no metadata of the agent {remote_agent!r} has been added")

    def check_remote_metadata(self, agent: str | bytes, descs: nixlXferDList | None = None) -> bool:
        engine, remote = self._backend, self._known(agent)
        if engine and remote:
            memory = remote.memory
        elif engine and as_text(agent) == engine.name and engine.has_memory():
            memory = engine.memory
        else:
            return False
        try:
            if descs is not None and not require(nixlXferDList, descs).isEmpty():
                memory.locate(descs.getType(), descs._words)
        except nixlNotFoundError:
            return False
        return True

    def _request(self, host: str, port: int, request: Request, payload: bytes = b"") -> None:
        if not host:
            raise nixlInvalidParamError("Weft has no central metadata server. Give the peer's ip_addr.")
        if self._exchange is None:
            raise nixlInvalidParamError("the agent has no backend")
        self._exchange.request(as_text(host), port, request, payload)

    def send_local_metadata(self, ip_addr: str = "", port: int = DEFAULT_COMM_PORT) -> None:
        """This and the next three return at once, and log a failure. The peer needs `enable_listen_thread`."""
        self._request(ip_addr, port, Request.LOAD, self.get_agent_metadata())

    def send_partial_agent_metadata(
        self,
        descs: nixlRegDList,
        inc_conn_info: bool = False,
        backends: Sequence[str] = (),
        ip_addr: str = "",
        port: int = DEFAULT_COMM_PORT,
        label: str = "",
    ) -> None:
        self._request(ip_addr, port, Request.LOAD, self.get_partial_agent_metadata(descs, inc_conn_info, backends))

    def fetch_remote_metadata(
        self, remote_agent: str, ip_addr: str = "", port: int = DEFAULT_COMM_PORT, label: str = ""
    ) -> None:
        self._request(ip_addr, port, Request.FETCH)

    def invalidate_local_metadata(self, ip_addr: str = "", port: int = DEFAULT_COMM_PORT) -> None:
        self._request(ip_addr, port, Request.INVALIDATE)

    # Transfers

    def prep_xfer_dlist(
        self, agent_name: str | bytes, xfer_list: Any, mem_type: str | None = None, backends: Sequence[str] = ()
    ) -> nixl_prepped_dlist_handle:
        """Makes a page table of the list. An array may have rows of (address, length, device, stride, count)."""
        engine = self._engine(backends, nixlNotFoundError)
        if isinstance(xfer_list, np.ndarray) and xfer_list.shape[1:] == (5,):
            if mem_type is None:
                raise ValueError("Please specify a mem type for strided descriptors")
            memory_type, rows = self.nixl_mems[mem_type], _descriptors.checked_rows(xfer_list, 5)
        else:
            descs = require(nixlXferDList, self.get_xfer_descs(xfer_list, mem_type))
            memory_type, rows = descs.getType(), descs._rows().copy()
        remote = None if agent_name in ("NIXL_INIT_AGENT", "") else engine.remote(agent_name)
        table = weft.RemotePageTable([], 1) if remote else weft.PageTable([], 1)
        with reported_as(nixlBackendError):
            return nixl_prepped_dlist_handle(prepare((remote or engine).memory, memory_type, rows, table), remote)

    def make_prepped_xfer(
        self,
        operation: str,
        local_xfer_side: nixl_prepped_dlist_handle,
        local_indices: Any,
        remote_xfer_side: nixl_prepped_dlist_handle,
        remote_indices: Any,
        notif_msg: bytes | str = b"",
        backends: Sequence[str] = (),
        skip_desc_merge: bool = False,
    ) -> nixl_xfer_handle:
        is_read = self.nixl_ops[operation] is NIXL_READ  # An unknown operation is the first of NIXL's errors.
        return self._engine(backends, nixlInvalidParamError).transfer_of_indices(
            self,
            next(iter(backends)) if backends else None,
            is_read,
            local_xfer_side,
            local_indices,
            remote_xfer_side,
            remote_indices,
            notif_msg,
            not skip_desc_merge,
        )

    def initialize_xfer(
        self,
        operation: str,
        local_descs: nixlXferDList,
        remote_descs: nixlXferDList,
        remote_agent: str | bytes,
        notif_msg: bytes | str = b"",
        backends: Sequence[str] = (),
    ) -> nixl_xfer_handle:
        is_read = self.nixl_ops[operation] is NIXL_READ
        return self._engine(backends, nixlNotFoundError).transfer_of_lists(
            self,
            next(iter(backends)) if backends else None,
            is_read,
            local_descs,
            remote_descs,
            remote_agent,
            notif_msg,
        )

    def transfer(self, handle: nixl_xfer_handle, notif_msg: bytes | str = b"") -> str:
        """Posts it, and gives its state as `check_xfer_state` does. A `notif_msg` replaces the handle's."""
        return handle._post(notif_msg)

    def check_xfer_state(self, handle: nixl_xfer_handle) -> str:
        """Gives "PROC" or "DONE", or raises the failure. A write is done when its data has landed."""
        return handle._state()

    def get_xfer_telemetry(self, handle: nixl_xfer_handle) -> nixlXferTelemetry:
        if not self._has_telemetry:
            raise nixlNoTelemetryError("the agent was made without capture_telemetry, or NIXL_TELEMETRY_ENABLE is off")
        return nixlXferTelemetry(*handle._telemetry())

    def estimate_xfer_cost(self, req_handle: nixl_xfer_handle) -> tuple[int, int, str]:
        """Gives what NIXL does when its backend has no estimate."""
        req_handle._check_peer()
        return 0, 0, "UNKNOWN"

    def query_xfer_backend(self, handle: nixl_xfer_handle) -> str:
        return handle._backend_name or next(iter(self.backends))

    def release_xfer_handle(self, handle: nixl_xfer_handle) -> None:
        """Stops a transfer that is in progress, and returns when its local memory is free."""
        handle.release()

    def release_dlist_handle(self, handle: nixl_prepped_dlist_handle) -> None:
        handle.release()

    # Notifications

    def send_notif(self, remote_agent_name: str | bytes, notif_msg: bytes | str, backend: str | None = None) -> None:
        engine = self._backend
        if engine is None or backend is not None:  # This and the next spare the usual case a call.
            engine = self._engine(() if backend is None else [backend], nixlBackendError)
        engine.notify(remote_agent_name, notif_msg)

    def get_new_notifs(self, backends: Sequence[str] = ()) -> dict[str, list[bytes]]:
        engine = self._backend
        if engine is None or backends:
            engine = self._engine(backends, nixlBackendError)
        return engine.inbox.take()

    def update_notifs(self, backends: Sequence[str] = ()) -> dict[str, list[bytes]]:
        """Adds the new notifications to `notifs`, and gives all that it holds."""
        new, old = self.get_new_notifs(backends), self.notifs
        self.notifs = {agent: old.get(agent, []) + new.get(agent, []) for agent in old | new}
        return self.notifs

    def check_remote_xfer_done(
        self, remote_agent_name: str, lookup_tag: bytes, backends: Sequence[str] = (), tag_is_prefix: bool = True
    ) -> bool:
        """Takes the agent's first notification that starts with the tag, or else holds it, if there is one."""
        notifications = self.update_notifs(backends).get(as_text(remote_agent_name), [])
        for notification in notifications:
            if notification.startswith(lookup_tag) if tag_is_prefix else lookup_tag in notification:
                notifications.remove(notification)
                return True
        return False
