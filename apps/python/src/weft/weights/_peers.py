"""A reader's view of the holders that it reads from, and its waits for them.

Small operations go in the background too. Urgent ones would make both workers move all data in small steps.
"""

import json
import math
import time
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, TypeVar

from .._native import Context, Endpoint, Future, RemoteSlice, Worker
from ..errors import Closed, Error, StaleKey, TimedOut
from ._board import HEARTBEAT, RECORDS_SIZE, SCRAP, SLOTS, Record, pause, pin_of, records_in
from ._layout import Layout

T = TypeVar("T")

_BEAT_SECONDS = 0.25
# An answer may take this long even at the deadline, so that a time-out does not blame a peer that was only just asked.
_GRACE_SECONDS = 0.5


class Failure(Exception):
    """A holder cannot serve. Without an error, it no longer has the version."""

    def __init__(self, peer: "Peer", error: Error | None = None) -> None:
        # A holder releases a store only after it has hidden the version in it.
        self.peer, self.error = peer, None if isinstance(error, StaleKey) else error


class Card:
    """What a holder says of one of its stores."""

    def __init__(self, context: Context, text: bytes) -> None:
        head, _, self._layout_text = text.partition(b"\n")
        digest, self.is_on_gpu, keys = json.loads(head)
        self.digest = bytes.fromhex(digest)
        self.regions = [context.import_key(key) for key in keys]

    @cached_property
    def layout(self) -> Layout:
        return Layout.from_text(self._layout_text)


class Peer:
    endpoint: Endpoint

    def __init__(self, worker: Worker, address: str, board_key: bytes | str, rank: int | None = None) -> None:
        self.address, self.is_relay = address, rank is None
        self.title = f"the relay at {address}" if rank is None else f"publisher rank {rank} at {address}"
        self.board = worker.context.import_key(board_key)
        self._worker = worker
        self.was_connected = False
        self._seen = bytearray(RECORDS_SIZE)
        self._look = worker.context.register(self._seen), self.board[:RECORDS_SIZE]
        self._parsed: tuple[bytes, list[Record]] = b"", []
        self._cards: dict[bytes, Card] = {}

    @cached_property
    def is_on_this_host(self) -> bool:
        return any(path.lane == "shm" for path in self.endpoint.metrics().paths)

    @staticmethod
    def connect_all(peers: Iterable["Peer"], wait: "Wait") -> None:
        dialled = [(peer, peer._worker.connect(peer.address)) for peer in peers if not peer._is_open()]
        for peer, future in dialled:
            peer.endpoint, peer.was_connected = wait.answer(peer, future, "to connect"), True

    def _is_open(self) -> bool:
        return self.was_connected and self.endpoint.alive

    def read(self, remote: RemoteSlice, wait: "Wait") -> bytes:
        data = bytearray(len(remote))
        wait.answer(self, self.endpoint.read(data, remote, priority="background"), "for what it holds", len(data))
        return bytes(data)

    def begin_look(self) -> Future[None]:
        return self.endpoint.read(*self._look, priority="background")

    def end_look(self, look: Future[None], wait: "Wait", bytes_ahead: int = 0) -> list[Record]:
        wait.answer(self, look, "for its version", bytes_ahead)
        if self._seen == self._parsed[0]:
            return self._parsed[1]
        end = wait.limit_for(self)
        while (records := records_in(seen := bytes(self._seen))) is None:
            if wait.now() > end:
                raise Failure(self, TimedOut("it has stopped while it was changing its version"))
            wait.pause(wait.now())
            wait.answer(self, self.begin_look(), "for its version", bytes_ahead)
        self._parsed = seen, records
        return records

    def card(self, key: bytes, wait: "Wait") -> Card:
        if key not in self._cards:
            context = self._worker.context
            if len(self._cards) >= (1 if self.is_relay else SLOTS):
                del self._cards[next(iter(self._cards))]
            self._cards[key] = Card(context, self.read(context.import_key(key), wait))
        return self._cards[key]


class Source:
    """One generation of a holder's slot."""

    card: Card

    def __init__(self, peer: Peer, slot: int, record: Record) -> None:
        self.peer, self.slot, self.record = peer, slot, record

    def renew(self, records: Sequence[Record]) -> None:
        """Raises unless all that has been read from here until now was of the version."""
        if records[self.slot].generation != self.record.generation:
            raise Failure(self.peer)
        self.record = records[self.slot]

    def look(self, wait: "Wait") -> None:
        self.renew(self.peer.end_look(self.peer.begin_look(), wait))

    def add_to_pin(self, amount: int) -> Future[None]:
        """As a put's signal, since an atomic is always urgent."""
        board = self.peer.board
        pin = board.slice(pin_of(self.slot, self.record.generation), 8)
        return self.peer.endpoint.put(
            bytes(8), board.slice(SCRAP, 8), counter=pin, amount=amount % (1 << 64), visible=True, priority="background"
        )


class Wait:
    """One call's deadline, and the pins that it keeps alive while it waits."""

    _SLOWEST_RELAY = 10e6  # Bytes a second.

    def __init__(self, worker: Worker, timeout: float, patience: float, is_closed: Callable[[], bool]) -> None:
        self.timeout, self.patience = timeout, patience
        self._worker, self._is_closed = worker, is_closed
        self._beaten = time.monotonic()
        self.deadline = self._beaten + timeout
        self._pinned: set[Source] = set()

    def pin(self, sources: Sequence[Source]) -> None:
        self._pinned.update(sources)
        for source, added in [(source, source.add_to_pin(HEARTBEAT + 1)) for source in sources]:
            self.answer(source.peer, added, "to keep its version")

    def unpin(self, peer: Peer | None = None) -> None:
        """It waits for no answer. A pin that stays behind goes quiet."""
        for source in [source for source in self._pinned if peer in (None, source.peer)]:
            self._pinned.remove(source)
            if not source.add_to_pin(-1).done():
                self._worker.progress()

    def now(self) -> float:
        if (now := time.monotonic()) - self._beaten > _BEAT_SECONDS:
            if self._is_closed():
                raise Closed("this Reader has been closed")
            self._beaten = now
            for source in self._pinned:
                source.add_to_pin(HEARTBEAT)
        return now

    def pause(self, since: float) -> None:
        pause(self.now() - since)
        self._worker.progress()  # A read of mapped memory needs no turn of the worker, and so would notice no death.

    def limit_for(self, peer: Peer, size: int = 0) -> float:
        """When to give up on an answer that is asked for now."""
        now = self.now()
        end = max(self.deadline, now + _GRACE_SECONDS)
        return min(end, now + self.patience + size / self._SLOWEST_RELAY) if peer.is_relay else end

    def answer(self, peer: Peer, future: Future[T], what: str, size: int = 0) -> T:
        try:
            if not future.done():
                start, end = time.monotonic(), self.limit_for(peer, size)
                while not future.done(within=_BEAT_SECONDS / 2):
                    if (now := self.now()) > end:
                        raise TimedOut(f"it was asked {what}, and has not answered for {now - start:.1f} s")
            return future.wait()
        except BaseException as error:
            stop([future])
            if isinstance(error, Error) and not self._is_closed():
                raise Failure(peer, error) from None
            raise


def stop(futures: Sequence[Future[Any]]) -> None:
    """On return, none of them can touch its memory."""
    for future in futures:
        future.cancel()
    for future in futures:
        future.done(within=math.inf)
        future.error()
