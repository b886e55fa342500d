"""A transport's worker, and how peers get to it.

Unless the user has set a secret or certificates, each transport draws a secret, and hands it out with its address.
"""

import asyncio
import contextlib
import json
import threading
from typing import Any

import weft
from weft._asyncio import _end_of
from weft._secret import context_with_secret

from ._framework import Notification

_FORMAT = "weft-transport/1"


def _parse(url: bytes) -> tuple[str, str, str | None]:
    if not isinstance(url, bytes):
        raise TypeError(f"a peer's URL is the bytes that its bind() gave, and not {type(url).__name__}")
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        kind, peer, address, secret = json.loads(url)
        if kind == _FORMAT and isinstance(peer, str) and isinstance(address, str) and isinstance(secret, str | None):
            return peer, address, secret
    raise ValueError("the URL is not what bind() of a Weft transport gives. Both sides must use this back end.")


class Peers:
    def __init__(self, name: str | None, listen: str, settings: dict[str, Any]) -> None:
        context, self._secret = context_with_secret(settings)
        self.worker = weft.Worker(context, name=name, on_peer_loss="keep_waiting")
        self.endpoints: dict[str, weft.Endpoint] = {}
        self._listen, self._url = listen, b""
        self._urls: dict[str, bytes] = {}
        self._lock = threading.Lock()
        self._next_note = self.worker.next_note()
        self._note_waiter: tuple[weft.Future[weft.Note], asyncio.Future[None]] | None = None

    def bind(self) -> bytes:
        with self._lock:
            if not self._url:
                address = self.worker.listen(self._listen).address
                self._url = json.dumps([_FORMAT, self.worker.name, address, self._secret]).encode()
            return self._url

    def connect(self, url: bytes, timeout: float) -> None:
        peer, address, secret = _parse(url)
        if self._urls.get(peer) == url and self.endpoints[peer].alive:
            return
        # No URL takes the place of the user's own secret or certificates, or its writer would choose the proof.
        endpoint = self.worker.connect(address, secret=secret if self._secret else None).wait(timeout)
        if endpoint.peer_name != peer:
            raise weft.WrongPeer(f'the URL is that of "{peer}", but "{endpoint.peer_name}" listens at {address} now')
        self.endpoints[peer], self._urls[peer] = endpoint, url

    def take_notifications(self) -> tuple[list[Any], weft.Future[weft.Note]]:
        """Those that have come, and a future that finishes when there may be more. Any number may wait for that."""
        with self._lock:
            notes = []
            if self._next_note.done():
                notes = [self._next_note.wait(), *self.worker.notes()]
                self._next_note = self.worker.next_note()
            return [Notification(note.source.peer_name, note.data) for note in notes], self._next_note

    def waiter_for(self, note: weft.Future[weft.Note]) -> asyncio.Future[None]:
        """Waits that time out share one, or they would pile up while no note comes."""
        known = self._note_waiter
        if known is None or known[0] is not note or known[1].get_loop() is not asyncio.get_running_loop():
            known = self._note_waiter = note, _end_of(note)
        return known[1]
