"""Ranks that note when a transfer starts and ends. Neither side polls meanwhile, as if it waited for a GPU."""

import queue
import time
from typing import Any

import roles
from sglang.srt.disaggregation.base.conn import KVPoll


class PrefillRank(roles.PrefillRank):  # type: ignore[misc]
    def send_whole(self, request: Any) -> float:
        """Gives the time at which it did."""
        pages, _, _ = self._places(request)
        started_at = time.monotonic()
        self._requests[request.room].send(pages)
        return started_at


class DecodeRank(roles.DecodeRank):  # type: ignore[misc]
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._ends: queue.SimpleQueue[float] = queue.SimpleQueue()
        update_status = self._manager.update_status

        def note_the_end(room: int, status: int) -> None:
            update_status(room, status)
            if status in (KVPoll.Success, KVPoll.Failed):
                self._ends.put(time.monotonic())

        self._manager.update_status = note_the_end

    def next_end(self) -> float:
        return self._ends.get(timeout=roles.PATIENCE_S)
