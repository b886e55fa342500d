"""Collects the notifications that reach an agent, also while its program does not ask for them."""

import contextlib
import logging
import threading

import weft
from weft._native import _Inbox

_COLLECT_EVERY_S = 0.1
_STOP_TIMEOUT_S = 1.0

_log = logging.getLogger(__package__)


def content_of(fetch: weft.Future[weft.OwnedMessage], source: weft.Endpoint) -> bytes | None:
    """For the extension, once the fetch of a notification that is too large for a note has ended."""
    if error := fetch.error():
        _log.error("A large notification from %r did not arrive: %s", source.peer_name, error)
        return None
    return fetch.wait().data


class Inbox(_Inbox):
    def __init__(self, worker: weft.Worker, token: int) -> None:
        super().__init__(worker, token)
        self._is_closed = threading.Event()
        self._thread = threading.Thread(target=self._collect_until_closed, name="weft-nixl-inbox", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._is_closed.set()
        if threading.current_thread() is not self._thread:  # The garbage collector may close an agent in any thread.
            self._thread.join(_STOP_TIMEOUT_S)

    def _collect_until_closed(self) -> None:
        """Some programs, such as Ray, never ask. Weft would hold their peers' transfers back once the notes pile up."""
        with contextlib.suppress(weft.Closed):
            while not self._is_closed.wait(_COLLECT_EVERY_S):
                try:
                    self.collect()
                except weft.OutOfResources as error:
                    _log.error("Notifications may have been lost: %s", error)
