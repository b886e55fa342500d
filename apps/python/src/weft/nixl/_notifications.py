"""Carries NIXL's notifications, which have any size, in Weft's notes.

A note starts with the token of the agent that it goes to, so only those who have been given that agent's metadata can
notify it. Then comes 0 and the notification, or the tag of a message that holds one too large for a note.
"""

import collections
import contextlib
import itertools
import logging
import struct
import threading
from typing import Any

import weft

_HEADER = struct.Struct("<QQ")
_MAX_NOTE_BYTES = 64 << 10
_COLLECT_EVERY_S = 0.1
_STOP_TIMEOUT_S = 1.0

_log = logging.getLogger(__package__)
_tags = itertools.count(1)


def pack(endpoint: weft.Endpoint, token: int, notification: bytes) -> tuple[bytes, weft.Future[None] | None]:
    """Gives the note, and the send of a large notification, which is to be cancelled if the note does not leave."""
    if _HEADER.size + len(notification) <= _MAX_NOTE_BYTES:
        return _HEADER.pack(token, 0) + notification, None
    tag = next(_tags)
    return _HEADER.pack(token, tag), endpoint.send(tag, notification)


class Inbox:
    """Hands over each peer's notifications in the order of their notes."""

    def __init__(self, worker: weft.Worker, token: int) -> None:
        self._worker, self._token = worker, token
        self._plain_header = _HEADER.pack(token, 0)
        self._lock = threading.Lock()
        self._waiting: dict[weft.Endpoint, collections.deque[Any]] = collections.defaultdict(collections.deque)
        self._arrived: dict[str, list[bytes]] = {}
        self._is_closed = threading.Event()
        self._thread = threading.Thread(target=self._collect_until_closed, name="weft-nixl-inbox", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._is_closed.set()
        if threading.current_thread() is not self._thread:  # The garbage collector may close an agent in any thread.
            self._thread.join(_STOP_TIMEOUT_S)

    def take(self) -> dict[str, list[bytes]]:
        with self._lock:
            self._collect()
            arrived, self._arrived = self._arrived, {}
            return arrived

    def _collect_until_closed(self) -> None:
        """Some programs, such as Ray, never ask. Weft would hold their peers' transfers back once the notes pile up."""
        with contextlib.suppress(weft.Closed):
            while not self._is_closed.wait(_COLLECT_EVERY_S):
                try:
                    with self._lock:
                        self._collect()
                except weft.OutOfResources as error:
                    _log.error("Notifications may have been lost: %s", error)

    def _collect(self) -> None:
        for note in self._worker.notes():
            if not self._waiting and note.data.startswith(self._plain_header):
                self._arrived.setdefault(note.source.peer_name, []).append(note.data[_HEADER.size :])
            else:
                self._accept(note)
        for source in list(self._waiting) if self._waiting else ():
            if notifications := self._take_complete(source):
                self._arrived.setdefault(source.peer_name, []).extend(notifications)

    def _accept(self, note: weft.Note) -> None:
        token, tag = _HEADER.unpack_from(note.data) if len(note.data) >= _HEADER.size else (None, 0)
        if token == self._token:
            self._waiting[note.source].append(note.source.receive(tag) if tag else note.data[_HEADER.size :])
        else:
            note.source.close()

    def _take_complete(self, source: weft.Endpoint) -> list[bytes]:
        queue, complete = self._waiting[source], []
        while queue and (isinstance(queue[0], bytes) or queue[0].done()):
            first = queue.popleft()
            if isinstance(first, bytes):
                complete.append(first)
            elif error := first.error():
                _log.error("A large notification from %r did not arrive: %s", source.peer_name, error)
            else:
                complete.append(first.wait().data)
        if not queue:
            del self._waiting[source]
        return complete
