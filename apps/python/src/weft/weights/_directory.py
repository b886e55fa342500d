"""What a reader learns from the publisher: its ranks, the version that they all have, and who else is pulling that."""

import time
from collections.abc import Callable

from .._native import Worker
from ..errors import TimedOut
from . import _board
from ._board import ENTRY_SIZE, NO_VERSION, RANK_SIZE, RING_ENTRIES, Entry, Record, entry_at
from ._errors import VersionGone
from ._node import Handle
from ._peers import Peer, Source, Wait, stop

_MOST_RELAYS = 64
_AVOIDED_SECONDS = 60.0


def _versions_in(records: list[Record]) -> list[int]:
    return sorted(record.version for record in records if record.version != NO_VERSION)


def _ranks_text(ranks: list[int]) -> str:
    listed = ", ".join(map(str, ranks[:8])) + (f" and {len(ranks) - 8} more" if len(ranks) > 8 else "")
    return f"ranks {listed} have" if len(ranks) > 1 else f"rank {listed} has"


class Directory:
    def __init__(self, worker: Worker, handle: Handle) -> None:
        self._worker, self._handle = worker, handle
        self._first = Peer(worker, handle.address, handle.key, 0)
        self._arrivals = self._first.board.slice(_board.ARRIVALS, 8)
        self._ring = self._first.board.slice(_board.RING, RING_ENTRIES * ENTRY_SIZE)
        self._arrival = NO_VERSION, 0
        """The version and the ticket of this reader's last pull."""
        self._earlier: dict[bytes, Entry] = {}
        self._ranks = {0: self._first}
        self._seen: dict[int, list[Record]] = {}
        self._relays: dict[bytes, Peer] = {}
        self._avoided: dict[bytes, float] = {}

    def _look(self, wait: Wait) -> dict[int, list[Record]]:
        """The records of the ranks that have joined."""
        first, ranks = self._first, self._handle.ranks
        if len(self._ranks) < ranks:
            Peer.connect_all([first], wait)
            table = first.read(first.board.slice(_board.RANKS, ranks * RANK_SIZE), wait)
            for rank in range(ranks):
                if rank not in self._ranks and (entry := entry_at(table, (rank + 1) * RANK_SIZE - ENTRY_SIZE)):
                    self._ranks[rank] = Peer(self._worker, entry.address.decode(), entry.board_key, rank)
        Peer.connect_all(self._ranks.values(), wait)
        looks = {rank: peer.begin_look() for rank, peer in self._ranks.items()}
        try:
            self._seen = {rank: self._ranks[rank].end_look(look, wait) for rank, look in looks.items()}
        except BaseException:
            stop(list(looks.values()))
            raise
        return self._seen

    def _common(self, wait: Wait, is_wanted: Callable[[Record], bool]) -> int | None:
        seen = self._look(wait)
        if len(seen) < self._handle.ranks:
            return None
        held = [{record.version for record in records if is_wanted(record)} for records in seen.values()]
        return max(set.intersection(*held), default=None)

    def latest(self, wait: Wait) -> int | None:
        return self._common(wait, lambda record: record.version != NO_VERSION and record.steps_done == record.steps)

    def find(self, least: int, is_exact: bool, wait: Wait) -> list[Source]:
        """Waits for the newest version that all ranks have begun to publish, and pins it on each."""
        start = wait.now()
        while (
            version := self._common(wait, lambda it: it.version == least if is_exact else it.version >= least)
        ) is None:
            for versions in map(_versions_in, self._seen.values()) if is_exact else ():
                if versions and least < versions[-1] and least not in versions:
                    raise VersionGone(f"version {least} is no longer published, or never was: {self._state()}.")
            if wait.now() > wait.deadline:
                wanted = f"version {least}" if is_exact else f"version from {least} on" if least else "version"
                raise TimedOut(f"no {wanted} was published on all ranks within {wait.timeout:g} s: {self._state()}.")
            wait.pause(start)
        sources = []
        for rank in range(self._handle.ranks):
            slot = [record.version for record in self._seen[rank]].index(version)
            sources.append(Source(self._ranks[rank], slot, self._seen[rank][slot]))
        wait.pin(sources)
        for source in sources:
            source.card = source.peer.card(source.record.card_key, wait)
        return sources

    def _state(self) -> str:
        ranks: dict[str, list[int]] = {}
        for rank in range(self._handle.ranks):
            versions = " and ".join(map(str, _versions_in(self._seen.get(rank, []))))
            state = "not joined" if rank not in self._seen else f"version {versions}" if versions else "no version"
            ranks.setdefault(state, []).append(rank)
        return ", while ".join(f"{_ranks_text(numbers)} {state}" for state, numbers in ranks.items())

    def take_ticket(self, wait: Wait) -> int:
        return wait.answer(self._first, self._first.endpoint.fetch_add(self._arrivals, 1), "for relays")

    def arrive(self, own: Entry, first_arrival: int, wait: Wait) -> list[Entry]:
        """Offers this reader to later ones, and gives the earlier ones, best first. So no two wait for each other."""
        first, ticket = self._first, own.ticket
        place = self._ring.slice(ticket % RING_ENTRIES * ENTRY_SIZE, ENTRY_SIZE)
        first.endpoint.put(own.pack(), place, priority="background")
        unseen = range(max(first_arrival, ticket - RING_ENTRIES // 2), ticket)
        if own.version == self._arrival[0]:
            unseen = range(max(unseen.start, self._arrival[1] + 1), ticket)
        else:
            self._earlier = {}
        if unseen:
            self._read_ring(unseen, own, wait)
        self._arrival = own.version, ticket
        if not self._earlier:
            return []
        self._avoided = {address: end for address, end in self._avoided.items() if end > time.monotonic()}
        entries = sorted(entry for address, entry in self._earlier.items() if address not in self._avoided)
        # Each host makes a chain, and the chain between hosts runs through the first reader of each.
        heads = {(entry.host, entry.digest): entry.ticket for entry in reversed(entries)}

        def distance(entry: Entry) -> tuple[int, int]:
            is_head = heads[entry.host, entry.digest] == entry.ticket
            return 0 if entry.host == own.host else 1 if is_head else 2, -entry.ticket

        return sorted(entries, key=distance)

    def _read_ring(self, tickets: range, own: Entry, wait: Wait) -> None:
        begin, end = (number % RING_ENTRIES * ENTRY_SIZE for number in (tickets.start, tickets.stop))
        parts = [self._ring[begin:end]] if begin < end else [self._ring[begin:], self._ring[:end]]
        start = wait.now()
        while True:
            data = b"".join(self._first.read(part, wait) for part in parts if len(part))
            found = (entry_at(data, at * ENTRY_SIZE) for at in range(len(tickets)))
            written = [entry for entry, number in zip(found, tickets, strict=True) if entry and entry.ticket == number]
            self._earlier |= {
                it.address: it for it in written if it.version == own.version and it.address != own.address
            }
            # One that has only its ticket so far may be the one to read from.
            is_enough = len(written) == len(tickets) or any(it.digest == own.digest for it in self._earlier.values())
            if is_enough or wait.now() > min(start + wait.patience, wait.deadline):
                return
            wait.pause(start)

    def relay(self, entry: Entry) -> Peer:
        peer = self._relays.pop(entry.board_key, None) or Peer(self._worker, entry.address.decode(), entry.board_key)
        if len(self._relays) >= _MOST_RELAYS:
            del self._relays[next(iter(self._relays))]
        self._relays[entry.board_key] = peer
        return peer

    def avoid(self, peer: Peer) -> None:
        """For a relay that would cost the next pull time again."""
        self._avoided[peer.address.encode()] = time.monotonic() + _AVOIDED_SECONDS
