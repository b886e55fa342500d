"""Filling a store with one version, step by step, from the best relays and else from the publisher."""

import math
from collections import deque
from collections.abc import Callable
from typing import TypeAlias

from .._native import Future
from ..errors import TimedOut, Unreachable
from ._board import Entry
from ._directory import Directory
from ._peers import Failure, Peer, Source, Wait, stop
from ._plan import Leg, Plans
from ._store import Store

Route: TypeAlias = list[Source]
"""Relays, and then the publisher's ranks unless a relay has everything."""

_STEPS_IN_FLIGHT = 2
_TRIAL_STEPS = 2
_CLEARLY_FASTER = 3
# Each silent relay costs a wait. After so many, this side's network is the likelier cause.
_MOST_SILENT_RELAYS = 3


def _relays_in(route: Route) -> set[str]:
    return {source.peer.address for source in route if source.peer.is_relay}


class Fetch:
    def __init__(
        self, store: Store, plans: Plans, directory: Directory, ranks: Route, wait: Wait, on_step: Callable[[int], None]
    ) -> None:
        self._store, self._plans, self._directory, self._ranks = store, plans, directory, ranks
        self._wait, self._on_step = wait, on_step
        self._sizes = store.layout.step_sizes
        self._steps_done = 0
        self._relays: list[Entry] = []
        self._sources: dict[int, Source] = {}
        self._shunned: set[str] = set()
        self._tried: set[str] = set()
        self._meanwhile: Callable[[], None] | None = None
        self.has_written = False

    def run(self, relays: list[Entry], meanwhile: Callable[[], None] | None) -> None:
        """Follows one route, and from time to time tries whether the next one upstream is much faster.

        The readers behind a slow relay try others that are as slow, so only the first of them moves.
        `meanwhile` is called once the first steps are under way.
        """
        self._relays, self._meanwhile = relays, meanwhile
        patience, windows, silent, best = self._wait.patience, 0, 0, math.inf
        while self._steps_done < len(self._sizes):
            try:
                route = self._route(self._shunned) if self._relays else self._ranks
                pace = self._follow(route, len(self._sizes), patience)
                if self._steps_done == len(self._sizes):
                    return
                windows, best = windows + 1, min(best, pace)
                is_due = windows.bit_count() == 1 or pace >= _CLEARLY_FASTER * best
                if is_due and pace * sum(self._sizes[self._steps_done :]) > patience and _relays_in(route):
                    self._try_another(route, pace)
            except Failure as failure:
                if not failure.peer.is_relay:
                    raise
                self._shun(failure.peer)
                if isinstance(failure.error, TimedOut | Unreachable):
                    self._directory.avoid(failure.peer)
                    if (silent := silent + 1) == _MOST_SILENT_RELAYS:
                        self._relays = []

    def _shun(self, peer: Peer) -> None:
        self._shunned.add(peer.address)
        self._wait.unpin(peer)

    def _try_another(self, route: Route, pace: float) -> None:
        other = self._route(self._shunned | self._tried | _relays_in(route))
        last = min(self._steps_done + _TRIAL_STEPS, len(self._sizes))
        seconds = min(self._wait.patience, pace * sum(self._sizes[self._steps_done : last]))
        if self._follow(other, last, seconds) * _CLEARLY_FASTER < pace:
            for source in route:
                if source.peer.is_relay:
                    self._shun(source.peer)
            self._shunned |= self._tried
        else:
            self._tried = self._tried | _relays_in(other) if _relays_in(other) else set()

    def _route(self, shunned: set[str]) -> Route:
        families: dict[bytes, Entry] = {}
        for entry in self._relays:
            if entry.address.decode() not in shunned:
                if entry.digest == self._store.layout.digest:
                    return [self._source(entry)]
                families.setdefault(entry.digest, entry)
        route = []
        for digest, entry in sorted(families.items()):
            if digest not in self._plans.is_useful:
                self._plans.judge(self._source(entry).card)
            if self._plans.is_useful[digest]:
                route.append(self._source(entry))
        return route + self._ranks

    def _source(self, entry: Entry) -> Source:
        if entry.ticket not in self._sources:
            peer = self._directory.relay(entry)
            Peer.connect_all([peer], self._wait)
            (record,) = peer.end_look(peer.begin_look(), self._wait)
            if record.generation != entry.generation:
                raise Failure(peer)
            source = Source(peer, 0, record)
            self._wait.pin([source])
            source.card = peer.card(record.card_key, self._wait)
            self._sources[entry.ticket] = source
        return self._sources[entry.ticket]

    def _follow(self, route: Route, last: int, seconds: float) -> float:
        """Reads the steps before `last`, but begins none after `seconds`. Gives the seconds for each byte."""
        wait, first = self._wait, self._steps_done
        plan = self._plans.get([source.card for source in route], len(_relays_in(route)))
        start = idle_since = wait.now()
        posted: deque[list[tuple[Leg, Future[None]]]] = deque()
        looks: list[Future[None]] = []

        def lagging(step: int) -> list[Source]:
            return [route[leg.holder] for leg in plan[step] if route[leg.holder].record.steps_done < leg.steps_needed]

        def post() -> None:
            while len(posted) < _STEPS_IN_FLIGHT and (step := begun()) < last and not lagging(step):
                if step > first and wait.now() > start + seconds:
                    return
                posted.append([])
                for leg in plan[step]:
                    source = route[leg.holder]
                    pairs = leg.pairs(self._store, source.card)
                    self.has_written = True
                    posted[-1].append((leg, source.peer.endpoint.read(pairs)))

        def begun() -> int:
            return self._steps_done + len(posted) + bool(looks)

        try:
            while self._steps_done < last:
                post()
                if posted:
                    if (meanwhile := self._meanwhile) is not None:
                        self._meanwhile = None
                        meanwhile()
                    for leg, read in posted[0]:
                        wait.answer(route[leg.holder].peer, read, "for data", leg.size)
                    sources = [route[leg.holder] for leg, _ in posted.popleft()]
                    looks = [source.peer.begin_look() for source in sources]
                    post()
                    ahead = sum(leg.size for legs in posted for leg, _ in legs)
                    for source, look in zip(sources, looks, strict=True):
                        source.renew(source.peer.end_look(look, wait, ahead))
                    looks = []
                    self._steps_done += 1
                    self._on_step(self._steps_done)
                    idle_since = wait.now()
                elif wait.now() > start + seconds:
                    break
                else:
                    for source in lagging(self._steps_done):
                        source.look(wait)
                    if lagging(self._steps_done):
                        wait.pause(idle_since)
                if self._steps_done < len(plan) and wait.now() > wait.deadline:
                    raise self._late(route, [] if posted else lagging(self._steps_done))
        finally:
            stop([*looks, *[read for legs in posted for _, read in legs]])
        size = sum(self._sizes[first : self._steps_done])
        return (wait.now() - start) / size if size else math.inf

    def _late(self, route: Route, lagging: list[Source]) -> TimedOut:
        done = f"{sum(self._sizes[: self._steps_done]):,} of {self._store.layout.size:,} bytes"
        cause = f"{lagging[0].peer.title} did not have the next ones yet" if lagging else None
        cause = cause or f"they came too slowly from {', '.join(source.peer.title for source in route[:3])}"
        return TimedOut(
            f"after {self._wait.timeout:g} s, {done} of version {route[0].record.version} were here: {cause}"
        )
