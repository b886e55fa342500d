"""PyTorch's `Transport`, as puts and reads of one worker."""

from __future__ import annotations

import asyncio
import contextlib
import math
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any

import torch

import weft

from ._framework import Transport
from ._memory import Registration, WeftMemory, WeftMemoryView, WeftMutableMemoryView, WeftRemoteBuffer
from ._peers import Peers
from ._work import Futures, Pending, WeftWork, for_pytorch, until_finished, until_finished_async

_Batch = Iterable[tuple[WeftMemoryView, WeftRemoteBuffer]]
_MAX_NOTIFICATION_SIZE = 65_536
_MOST_KEYS_KEPT = 16_384
# A registration holds until it is ended, also if the program keeps no reference to its transport.
_with_registrations: set[WeftTransport] = set()


def _checked(timeout: float) -> float:
    if not hasattr(timeout, "__float__"):
        raise TypeError(f"the timeout must be a number of seconds, and not {timeout!r}")
    if not 0 <= timeout < math.inf:
        raise ValueError(f"the timeout must be finite and nonnegative, and not {timeout}")
    return timeout


@contextlib.contextmanager
def _pytorchs_errors() -> Iterator[None]:
    try:
        yield
    except weft.Error as error:
        if (translated := for_pytorch(error)) is error:
            raise
        raise translated from error


class WeftTransport(Transport):  # type: ignore[misc]
    """Any thread may call. It connects to any number of peers, and a descriptor says whose memory it is.

    `timeout` is the default for all waits. `listen` is the `host:port` that `bind` opens, and `name` the `peer_id`,
    which is unique by default. Other options are Weft's settings, as in `transports="tcp"`.
    """

    def __init__(
        self,
        device: Any = None,
        *,
        timeout: float = 30.0,
        listen: str = "0.0.0.0:0",
        name: str | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(device)
        if self.device is not None and self.device.type not in ("cpu", "cuda"):
            raise ValueError(f"Weft's transport needs a CPU or CUDA device, and not {self.device}")
        self._default_timeout = _checked(timeout)
        self._peers = Peers(name, listen, settings)
        self._pending = Pending()
        self._lock = threading.Lock()  # For changes to the memories.
        self._memories: dict[tuple[int, int, int], Registration] = {}
        self._imported: dict[bytes, weft.RemoteRegion] = {}
        self._own_contexts: dict[int, weft.OwnContext] = {}
        self._is_open = True

    @staticmethod
    def supported() -> bool:
        return True

    @property
    def peer_id(self) -> str:
        return self._peers.worker.name

    @property
    def worker(self) -> weft.Worker:
        """For its metrics."""
        return self._peers.worker

    def _begin(self, timeout: float | None) -> float:
        if not self._is_open:
            raise RuntimeError("the transport is closed")
        return self._default_timeout if timeout is None else _checked(timeout)

    # Connections

    def bind(self, *, timeout: float | None = None) -> bytes:
        """The bytes let their holder connect, so give them only to peers."""
        self._begin(timeout)
        with _pytorchs_errors():
            return self._peers.bind()

    def connect(self, peer_url: bytes, *, timeout: float | None = None) -> int:
        """Does nothing for a peer that is connected, and connects anew to one that was lost."""
        with _pytorchs_errors():
            self._peers.connect(peer_url, self._begin(timeout))
        return 0

    def connected(self) -> bool:
        return self._is_open and any(endpoint.alive for endpoint in list(self._peers.endpoints.values()))

    def close(self, *, timeout: float | None = None) -> None:
        seconds = self._begin_close(timeout)
        until_finished(self._pending.all(), seconds)
        self._end_close()

    async def close_async(self, *, timeout: float | None = None) -> None:
        if self._own_contexts:  # This waits for the GPU.
            await asyncio.to_thread(self._close_cuda_streams)
        seconds = self._begin_close(timeout)
        await until_finished_async(self._pending.all(), seconds)
        await asyncio.to_thread(self._end_close)

    def _begin_close(self, timeout: float | None) -> float:
        seconds = self._default_timeout if timeout is None else _checked(timeout)
        if self._own_contexts:
            self._close_cuda_streams()
        self._is_open = False
        return seconds

    def _end_close(self) -> None:
        failure = self._pending.take_failure(self._pending.all())
        with self._lock:
            self._peers.worker.close()
            for memory in self._memories.values():
                memory.release()
            self._memories, self._imported, self._own_contexts = {}, {}, {}
            _with_registrations.discard(self)
        if failure:
            raise failure

    # Memory

    def register_memory(self, tensor: Any, *, timeout: float | None = None) -> WeftMemory:
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"the memory must be a torch.Tensor, and not {type(tensor).__name__}")
        if tensor.layout != torch.strided or not tensor.is_contiguous():
            raise ValueError("the transport needs a contiguous tensor. Register its contiguous(), or its base.")
        if tensor.is_conj() or tensor.is_neg():
            raise ValueError("the bytes of a lazy view are not its values. Register its resolve_conj().resolve_neg().")
        if tensor.numel() == 0:
            raise ValueError("cannot register an empty tensor")
        self._check_device(tensor.device)
        if tensor.device.type not in ("cpu", "cuda"):
            raise ValueError(f"the transport needs a CPU or CUDA tensor, and this one is on {tensor.device}")
        place = tensor.data_ptr(), tensor.nbytes, tensor.get_device()
        with self._lock, _pytorchs_errors():
            self._begin(timeout)
            if (known := self._memories.get(place)) is not None:
                known.tensor = tensor  # The earlier one with these bytes may have been given others since.
                return WeftMemory(known, is_reused=True)
            made = self._memories[place] = Registration(self, tensor, self.worker.context.register(tensor))
            _with_registrations.add(self)
            return WeftMemory(made, is_reused=False)

    def unregister_memory(self, memory: WeftMemory, *, timeout: float | None = None) -> None:
        """Once it has returned, no peer reaches the tensor."""
        with self._lock:
            self._begin(timeout)
            if not isinstance(memory, WeftMemory) or memory._registration.transport is not self:
                raise TypeError("the memory was not registered by this transport")
            ending = memory._registration
            if ending.tensor is None:
                return
            if self._own_contexts and any(view._memory is ending for view in self._cuda_stream_views()):
                raise RuntimeError("the memory is retained by CUDA stream transfers or graphs")
            if self._pending.uses(ending):
                raise RuntimeError("the memory has pending transfers. Wait for them before you unregister it.")
            del self._memories[ending.address, ending.size, ending.gpu]
            ending.release()
            if not self._memories:
                _with_registrations.discard(self)

    # Transfers

    def _resolve(
        self, local: WeftMemoryView, remote: WeftRemoteBuffer, is_read: bool
    ) -> tuple[weft.Endpoint, weft.RemoteSlice]:
        if not isinstance(local, WeftMemoryView) or local._memory.transport is not self:
            raise TypeError("local_buffer is not a view of memory that was registered by this transport")
        if is_read and not isinstance(local, WeftMutableMemoryView):
            raise TypeError("a read needs the local_buffer that to_mutable_view() gives")
        if not isinstance(remote, WeftRemoteBuffer):
            raise TypeError(f"remote_buffer must be a WeftRemoteBuffer, and not {type(remote).__name__}")
        if (endpoint := self._peers.endpoints.get(remote.peer_id)) is None:
            raise ValueError(f'the remote buffer does not belong to a connected peer, but to "{remote.peer_id}"')
        if local._length > remote.length:
            raise ValueError(f"the local view of {local._length} bytes does not fit in {remote!r}")
        local._memory.check()
        if (region := self._imported.get(remote.key)) is None:
            if len(self._imported) >= _MOST_KEYS_KEPT:
                self._imported.clear()
            region = self._imported[remote.key] = self._peers.worker.context.import_key(remote.key)
        return endpoint, region.slice(remote.offset, local._length)

    def _check_transfer(self, local_buffer: WeftMemoryView, remote_buffer: WeftRemoteBuffer, *, mutable: bool) -> None:
        self._resolve(local_buffer, remote_buffer, mutable)

    def _post(self, is_read: bool, local: WeftMemoryView, remote: WeftRemoteBuffer, note: bytes | None) -> Futures:
        try:
            endpoint, theirs = self._resolve(local, remote, is_read)
            if note is not None:
                self._check_notification(note)
            if local._length == 0:
                if note is not None:
                    raise ValueError("a zero-byte transfer cannot carry a notification. Use send_notification.")
                return ()
            if is_read:
                future = endpoint.read(local._bytes, theirs, note=note)
            else:
                future = endpoint.put(local._bytes, theirs, note=note, visible=True)
        except weft.Error:
            with _pytorchs_errors():
                raise
        return (self._pending.add(future, (local._memory,)),)

    def _post_batch(self, is_read: bool, transfers: _Batch) -> Futures:
        """One operation for each peer and pair of devices."""
        groups: dict[tuple[weft.Endpoint, int, int], tuple[list[Any], list[Registration]]] = {}
        with _pytorchs_errors():
            for local, remote in transfers:
                endpoint, theirs = self._resolve(local, remote, is_read)
                if local._length != 0:
                    pairs, memories = groups.setdefault((endpoint, local._memory.gpu, remote.gpu), ([], []))
                    pairs.append((local._bytes, theirs))
                    memories.append(local._memory)
            return [
                self._pending.add(endpoint.read(pairs) if is_read else endpoint.put(pairs, visible=True), memories)
                for (endpoint, _, _), (pairs, memories) in groups.items()
            ]

    def _finish(self, seconds: float, futures: Futures, async_op: bool) -> Any:
        if async_op:
            return WeftWork(futures, self._pending, seconds)
        until_finished(futures, seconds)
        if failure := self._pending.take_failure(futures):
            raise failure
        return 0

    async def _finish_async(self, seconds: float, futures: Futures) -> None:
        await until_finished_async(futures, seconds)
        self._finish(0, futures, async_op=False)

    def write(
        self,
        local_buffer: WeftMemoryView,
        remote_buffer: WeftRemoteBuffer,
        *,
        async_op: bool = False,
        timeout: float | None = None,
        notification: bytes | None = None,
    ) -> Any:
        """It has completed when the bytes are in the peer's tensor."""
        seconds = self._begin(timeout)
        return self._finish(seconds, self._post(False, local_buffer, remote_buffer, notification), async_op)

    def read(
        self,
        local_buffer: WeftMutableMemoryView,
        remote_buffer: WeftRemoteBuffer,
        *,
        async_op: bool = False,
        timeout: float | None = None,
        notification: bytes | None = None,
    ) -> Any:
        seconds = self._begin(timeout)
        return self._finish(seconds, self._post(True, local_buffer, remote_buffer, notification), async_op)

    async def write_async(
        self,
        local_buffer: WeftMemoryView,
        remote_buffer: WeftRemoteBuffer,
        *,
        timeout: float | None = None,
        notification: bytes | None = None,
    ) -> None:
        await self._finish_async(self._begin(timeout), self._post(False, local_buffer, remote_buffer, notification))

    async def read_async(
        self,
        local_buffer: WeftMutableMemoryView,
        remote_buffer: WeftRemoteBuffer,
        *,
        timeout: float | None = None,
        notification: bytes | None = None,
    ) -> None:
        await self._finish_async(self._begin(timeout), self._post(True, local_buffer, remote_buffer, notification))

    def write_batch(self, transfers: _Batch, *, async_op: bool = False, timeout: float | None = None) -> Any:
        """Writes pairs of a view and a descriptor, after checking them all."""
        return self._finish(self._begin(timeout), self._post_batch(False, transfers), async_op)

    def read_batch(self, transfers: _Batch, *, async_op: bool = False, timeout: float | None = None) -> Any:
        return self._finish(self._begin(timeout), self._post_batch(True, transfers), async_op)

    async def write_batch_async(self, transfers: _Batch, *, timeout: float | None = None) -> None:
        await self._finish_async(self._begin(timeout), self._post_batch(False, transfers))

    async def read_batch_async(self, transfers: _Batch, *, timeout: float | None = None) -> None:
        await self._finish_async(self._begin(timeout), self._post_batch(True, transfers))

    def _cuda_stream(self, stream: Any) -> Any:
        """PyTorch has the stream wait for each transfer, also in graphs, so Weft's copies must not queue behind it."""
        self._begin(None)
        if stream.device.index not in self._own_contexts:
            self._own_contexts[stream.device.index] = weft.OwnContext(stream.device.index)
        return super()._cuda_stream(stream)

    # Notifications

    def max_notification_size(self) -> int:
        return _MAX_NOTIFICATION_SIZE

    def _check_notification(self, payload: bytes) -> None:
        if not isinstance(payload, bytes):
            raise TypeError(f"a notification's payload must be bytes, and not {type(payload).__name__}")
        if not 0 < len(payload) <= _MAX_NOTIFICATION_SIZE:
            raise ValueError(f"a notification's payload must be 1 to {_MAX_NOTIFICATION_SIZE} bytes")

    def send_notification(self, peer: str, payload: bytes, *, timeout: float | None = None) -> WeftWork:
        """None is dropped. While the peer leaves too many untaken, further ones stay pending."""
        seconds = self._begin(timeout)
        self._check_notification(payload)
        if (endpoint := self._peers.endpoints.get(peer)) is None:
            raise ValueError(f"the peer {peer!r} is not connected")
        with _pytorchs_errors():
            return WeftWork([self._pending.add(endpoint.notify(payload), ())], self._pending, seconds)

    def _take_notifications(self) -> tuple[list[Any], weft.Future[weft.Note]]:
        with _pytorchs_errors():
            self._begin(None)
            return self._peers.take_notifications()

    def wait_notifications(self, *, timeout: float | None = None) -> list[Any]:
        deadline = time.monotonic() + self._begin(timeout)
        while True:
            received, next_note = self._take_notifications()
            if received or not next_note.done(deadline - time.monotonic()):
                return received

    async def wait_notifications_async(self, *, timeout: float | None = None) -> list[Any]:
        deadline = time.monotonic() + self._begin(timeout)
        while True:
            received, next_note = self._take_notifications()
            if received or (left := deadline - time.monotonic()) <= 0:
                return received
            await asyncio.wait([self._peers.waiter_for(next_note)], timeout=left)
