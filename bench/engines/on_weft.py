"""Weft's own interface: blocking calls, with a threaded or an inline worker, and asyncio."""

import asyncio
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import weft

from .engine import Engine, Run
from .side import Side
from .work import Job, Kind

TRANSPORTS = {"local": "shm", "tcp": "tcp"}


class Blocking(Engine):
    def __init__(self, side: Side, link: str, is_inline: bool = False) -> None:
        super().__init__(side)
        context = weft.Context(transports=TRANSPORTS[link], network="trusted")
        self.worker = weft.Worker(context, inline=is_inline)
        self.progress = self.worker.progress if is_inline else None
        self.regions = context.register(side.source), context.register(side.target)
        listener = self.worker.listen()
        address, *keys = side.swap([listener.address, *(region.key.hex() for region in self.regions)])
        self.remotes = [context.import_key(key) for key in keys]
        self.peer = (self.worker.connect(address) if side.is_initiator else listener.accept()).wait()

    def close(self) -> None:
        (self.peer.close() if self.side.is_initiator else self.peer.closed()).done(within=5)
        self.worker.close()
        for region in self.regions:
            region.release()

    def posts(self, job: Job) -> Iterator[weft.Future[None]]:
        """Each step starts a transfer."""
        is_read, page = job.row.is_read, job.row.page
        mine, theirs = self.regions[is_read], self.remotes[not is_read]
        move: Any = self.peer.read if is_read else partial(self.peer.put, visible=True)
        sides = job.local_and_remote()
        if job.row.kind is Kind.TENSORS:
            tensors = [(int(here[0]), int(there[0]), t.size, t.note) for t, here, there in sides]
            return (move(mine.slice(a, size), theirs.slice(b, size), note=note) for a, b, size, note in tensors)
        table, remote_table = weft.PageTable(mine, page), weft.RemotePageTable(theirs, page)
        requests = [(here // page, there // page, t.note) for t, here, there in sides]
        return (move(table[here], remote_table[there], note=note) for here, there, note in requests)

    def transfers(self, job: Job) -> Run:
        if not self.side.is_initiator:
            return partial(self.receive, len(job.notes))
        posts = self.posts(job)

        def run() -> None:
            for future in posts:
                future.wait()

        return run

    def notify(self, note: bytes) -> None:
        self.peer.notify(note)

    def receive(self, count: int) -> list[bytes]:
        next_note = self.worker.next_note
        return [next_note().wait().data for _ in range(count)]

    def receive_flood(self, count: int) -> list[bytes]:
        received: list[bytes] = []
        while len(received) < count:
            received += [note.data for note in self.worker.notes()] or self.receive(1)
        return received


class Awaiting(Blocking):
    """Its runs are coroutines. As in a service, the loop is running before the clock starts."""

    def __init__(self, side: Side, link: str) -> None:
        super().__init__(side, link)
        self.loop = asyncio.new_event_loop()

    def close(self) -> None:
        super().close()
        self.loop.close()

    def timed(self, run: Run) -> tuple[Any, float]:
        async def on_loop() -> tuple[Any, float]:
            start = self.side.start_together()
            return await run(), time.perf_counter() - start

        return self.loop.run_until_complete(on_loop())

    def prepare(self, job: Job) -> Run:
        if not job.transfers:
            return partial(self._round_trips if job.row.kind is Kind.ROUND_TRIPS else self._stream, job.notes)
        if self.side.is_initiator:
            return partial(self._move, self.posts(job))
        return partial(self._hear, len(job.notes))

    async def _move(self, posts: Iterator[weft.Future[None]]) -> None:
        for future in posts:
            await future

    async def _hear(self, count: int) -> list[bytes]:
        next_note = self.worker.next_note
        return [(await next_note()).data for _ in range(count)]

    async def _stream(self, notes: list[bytes]) -> list[bytes] | None:
        if self.side.is_initiator:
            for note in notes:
                self.notify(note)
            await self.worker.next_note()
            return None
        received: list[bytes] = []
        while len(received) < len(notes):
            received += [note.data for note in self.worker.notes() or [await self.worker.next_note()]]
        self.notify(b"all here")
        return received

    async def _round_trips(self, notes: list[bytes]) -> list[bytes]:
        received = []
        notify, next_note, is_initiator = self.peer.notify, self.worker.next_note, self.side.is_initiator
        for note in notes:
            if is_initiator:
                notify(note)
            received.append((await next_note()).data)
            if not is_initiator:
                notify(received[-1])
        return received
