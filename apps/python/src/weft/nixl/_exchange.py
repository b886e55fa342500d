"""Sends, fetches and withdraws metadata by a peer's address and port, in the background."""

import concurrent.futures
import contextlib
import enum
import logging
from collections.abc import Callable

import weft

from ._backend import Backend
from ._errors import NixlError, nixlBackendError, reported_as

_REPLY_TAG = 0
_TIMEOUT_S = 30.0

_log = logging.getLogger(__package__)


class Request(enum.IntEnum):
    """The ids of the active messages."""

    LOAD = 1
    FETCH = 2
    INVALIDATE = 3


class MetadataExchange:
    """One thread does all that may wait for a peer, in the order of the calls and of the requests' arrival."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._thread = concurrent.futures.ThreadPoolExecutor(1, thread_name_prefix="weft-nixl-metadata")

    def listen(self, port: int) -> None:
        backend = self._backend
        with reported_as(nixlBackendError):
            listener = backend.worker.listen(f"{backend.host}:{port}")
        backend.worker.on_active_message(Request.LOAD, lambda request: self._later(backend.add_remote, request.payload))
        backend.worker.on_active_message(Request.INVALIDATE, lambda request: self._later(self._forget, request.source))
        # The answer does not wait for the thread, which may itself be fetching from the agent that asks.
        backend.worker.on_active_message(
            Request.FETCH, lambda request: request.source.send(_REPLY_TAG, backend.metadata())
        )
        backend.serve(listener, needs_token=False)

    def request(self, host: str, port: int, request: Request, payload: bytes = b"") -> None:
        self._later(self._ask, f"[{host}]:{port}" if ":" in host else f"{host}:{port}", request, payload)

    def close(self) -> None:
        self._thread.shutdown(wait=False)

    def _later(self, job: Callable[..., object], *arguments: object) -> None:
        def logged() -> None:
            try:
                job(*arguments)
            except (weft.Error, NixlError) as error:
                _log.error("An exchange of metadata failed: %s", error)

        with contextlib.suppress(RuntimeError):  # The agent has been closed, or the interpreter is exiting.
            self._thread.submit(logged)

    def _ask(self, address: str, request: Request, payload: bytes) -> None:
        endpoint = self._backend.worker.connect(address).wait()
        endpoint.send_active(request, b"", payload).wait(_TIMEOUT_S)
        if request is Request.FETCH:
            self._backend.add_remote(endpoint.receive(_REPLY_TAG).wait(_TIMEOUT_S).data)
        endpoint.close().done(within=_TIMEOUT_S)

    def _forget(self, source: weft.Endpoint) -> None:
        if remote := self._backend.known(source.peer_name):
            self._backend.remove_remote(remote)
