"""Registered tensors, ranges of their bytes, and the descriptors by which peers reach them."""

from __future__ import annotations

import builtins
import operator
import struct
from dataclasses import dataclass
from typing import Any, Literal, Self

import weft

_MAGIC = b"weft-buffer/1:"
_NUMBERS = struct.Struct("<QQhHH")  # Offset, length, GPU, and the sizes of the key and of the peer's id.


def _part_of(size: int, offset: int | None, length: int | None, name: str) -> tuple[int, int]:
    offset = 0 if offset is None else operator.index(offset)
    if not 0 <= offset <= size:
        raise ValueError(f"offset {offset} is outside the {name}, which has {size} bytes")
    length = size - offset if length is None else operator.index(length)
    if not 0 <= length <= size - offset:
        raise ValueError(f"a range of {length} bytes at offset {offset} exceeds the {name}, which has {size}")
    return offset, length


def _part_for(size: int, key: slice) -> tuple[int, int]:
    if not isinstance(key, slice):
        raise TypeError(f"expected a slice of bytes, such as [16:32], and not {key!r}")
    chosen = range(size)[key]
    if chosen.step != 1:
        raise ValueError(f"the bytes must follow each other, so the step is 1 and not {chosen.step}")
    return chosen.start, len(chosen)


@dataclass(frozen=True, slots=True)
class WeftRemoteBuffer:
    """Bytes of a peer's tensor. It opens the whole tensor to whoever is connected to that peer."""

    peer_id: str
    key: bytes
    gpu: int
    """The GPU that holds it in the peer's process, or -1."""
    offset: int
    length: int

    def slice(self, offset: int | None = None, length: int | None = None) -> Self:
        offset, length = _part_of(self.length, offset, length, "remote buffer")
        return type(self)(self.peer_id, self.key, self.gpu, self.offset + offset, length)

    def __getitem__(self, key: builtins.slice) -> Self:
        return self.slice(*_part_for(self.length, key))

    def __repr__(self) -> str:
        return f"<WeftRemoteBuffer of {self.peer_id}: {self.length} bytes at offset {self.offset}>"

    def serialize(self) -> bytes:
        peer = self.peer_id.encode()
        return _MAGIC + _NUMBERS.pack(self.offset, self.length, self.gpu, len(self.key), len(peer)) + self.key + peer

    @classmethod
    def deserialize(cls, data: bytes) -> Self:
        if not isinstance(data, bytes):
            raise TypeError(f"a serialized descriptor must be bytes, and not {type(data).__name__}")
        if not data.startswith(_MAGIC):
            raise ValueError("the descriptor belongs to a different backend, or to another version of Weft's")
        try:
            offset, length, gpu, key_size, peer_size = _NUMBERS.unpack_from(data, len(_MAGIC))
            key, peer = struct.unpack(f"{key_size}s{peer_size}s", data[len(_MAGIC) + _NUMBERS.size :])
            return cls(peer.decode(), key, gpu, offset, length)
        except (struct.error, UnicodeError) as error:
            raise ValueError("malformed descriptor: it was cut short, or damaged on the way") from error


class Registration:
    """A tensor's region, which all registrations of those bytes share."""

    def __init__(self, transport: Any, tensor: Any, region: weft.Region) -> None:
        self.transport, self.tensor, self.region = transport, tensor, region
        self.address, self.size, self.gpu = region.address, len(region), tensor.get_device()
        self.descriptor = WeftRemoteBuffer(transport.peer_id, region.key, self.gpu, 0, self.size)

    def check(self) -> None:
        if self.tensor is None:
            raise RuntimeError("the memory has been unregistered")
        if self.tensor.data_ptr() != self.address:
            raise RuntimeError("the registered tensor was resized, or its storage was replaced. Register it again.")

    def release(self) -> None:
        self.tensor = None
        self.region.release()


class WeftMemory:
    """A tensor that a transport has registered."""

    def __init__(self, registration: Registration, is_reused: bool) -> None:
        self._registration, self._is_reused = registration, is_reused

    def reused_registration(self) -> bool:
        """Whether these bytes were registered already. Unregistering either handle then ends both."""
        return self._is_reused

    def to_view(self, offset: int | None = None, length: int | None = None) -> WeftMemoryView:
        whole = self._registration
        return WeftMemoryView(whole, *_part_of(whole.size, offset, length, "registered memory"))

    def to_mutable_view(self, offset: int | None = None, length: int | None = None) -> WeftMutableMemoryView:
        whole = self._registration
        return WeftMutableMemoryView(whole, *_part_of(whole.size, offset, length, "registered memory"))

    def to_remote_buffer(self, *, timeout: float | None = None) -> WeftRemoteBuffer:
        self._registration.transport._begin(timeout)
        self._registration.check()
        return self._registration.descriptor


class WeftMemoryView:
    """Bytes of a registered tensor, as the source of a write."""

    __slots__ = ("_bytes", "_length", "_memory", "_offset")

    def __init__(self, memory: Registration, offset: int, length: int) -> None:
        memory.check()
        self._memory, self._offset, self._length = memory, offset, length
        self._bytes = memory.region.slice(offset, length)

    def size(self) -> int:
        return self._length

    def slice(self, offset: int | None = None, length: int | None = None) -> Self:
        offset, length = _part_of(self._length, offset, length, "view")
        return type(self)(self._memory, self._offset + offset, length)

    def __getitem__(self, key: builtins.slice) -> Self:
        return self.slice(*_part_for(self._length, key))


class WeftMutableMemoryView(WeftMemoryView):
    """The same, which may also be the destination of a read."""

    __slots__ = ()
    writable: Literal[True] = True
