"""Plain records of what has arrived, and of what a context or a worker has to tell."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._native import Endpoint


@dataclass(slots=True)
class Message:
    source: Endpoint
    tag: int
    size: int


@dataclass(slots=True)
class OwnedMessage(Message):
    """A message that was received without a buffer."""

    data: bytes = field(repr=False)


@dataclass(slots=True)
class ActiveMessage:
    source: Endpoint
    header: bytes
    payload: bytes = field(repr=False)


@dataclass(slots=True)
class Note:
    """From the `note` of a peer's put or read."""

    source: Endpoint
    data: bytes

    @property
    def id(self) -> int:
        """The note, if it was a number."""
        return int.from_bytes(self.data[:8], sys.byteorder)

    @property
    def text(self) -> str:
        """The note, if it was a string."""
        return self.data.decode()


@dataclass(slots=True)
class Timing:
    """What a put or a read moved, and the time from its call to its completion, any wait for a stream included."""

    bytes: int
    seconds: float


@dataclass(frozen=True)
class Setting:
    value: str
    source: str
    """`default`, `code`, `environment`, or `FILE:LINE`."""
    range: str
    help: str


@dataclass(frozen=True)
class Transport:
    usable: bool
    details: list[str]
    """What it can do here, or why it is not usable."""


@dataclass(frozen=True)
class Latency:
    """How long operations took. Small ones are sampled."""

    buckets: list[int]
    """The first is up to 32 ns, each next one up to twice as much, and the last has no bound."""
    count: int
    timed: int
    sum_seconds: float
    p50_seconds: float
    p99_seconds: float


@dataclass(frozen=True)
class ProtocolMetrics:
    protocol: str
    route: str
    lane: str
    operations: int
    bytes: int
    errors: int
    latency: Latency


@dataclass(frozen=True)
class OperationMetrics(ProtocolMetrics):
    kind: str


@dataclass(frozen=True)
class PathMetrics:
    lane: str
    rail: str
    name: str
    up: bool
    chunks: int
    bytes: int


@dataclass(frozen=True)
class RdmaMetrics:
    work_requests: int
    inline_requests: int
    doorbells: int
    completions: int
    registrations: int
    bytes_copied: int


@dataclass(frozen=True)
class Metrics:
    """A snapshot of an endpoint or a worker, with the fields of the C++ `Metrics`."""

    protocols: list[ProtocolMetrics]
    operations: list[OperationMetrics]
    paths: list[PathMetrics]
    failures: dict[str, int]
    """By the name of the exception."""
    messages_received: int
    bytes_received: int
    unexpected_messages: int
    unexpected_bytes: int
    list_segments: int
    errors: int
    fallbacks: int
    paths_lost: int
    rdma: RdmaMetrics
    strays_dropped: int
    connections_refused: int
    peer: str
    endpoint_id: int
    endpoints: list[Metrics]
    endpoints_opened: int
    endpoints_lost: int
    rails: list[PathMetrics]
