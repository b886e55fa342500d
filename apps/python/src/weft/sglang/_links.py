"""Connects a prefill rank to a decode rank, and again after a failure, without holding up the requests of others.

NIXL connects at the first transfer, and Weft at once. So SGLang is prepared neither for the wait nor for an error,
which would end the one thread that takes its requests.
"""

import logging
import threading
import time
from collections.abc import Callable

# The longest that an attempt holds up a caller that has others to serve. A connection takes milliseconds.
_PATIENCE_S = 1.0

_log = logging.getLogger(__package__)


class Link:
    def __init__(self, peer: str, connect: Callable[[], None], is_connected: Callable[[], bool]) -> None:
        self._peer, self._connect, self._is_connected = peer, connect, is_connected
        self._failure: str | None = None
        self._lock = threading.Lock()
        self._start_attempt()
        self._attempt.join(_PATIENCE_S)

    def _start_attempt(self) -> None:
        self._started_at = time.monotonic()
        self._attempt = threading.Thread(target=self._try, name="weft-sglang-link", daemon=True)
        self._attempt.start()

    def _try(self) -> None:
        try:
            self._connect()
        except Exception as error:
            failure = f"Weft cannot serve {self._peer}: {error.__cause__ or error}"
            if failure != self._failure:
                _log.error("%s", failure)
            self._failure = failure
        else:
            self._failure = None

    def failure(self) -> str | None:
        """Why the peer cannot be served, after an attempt to mend that. A repeated attempt may go on unawaited."""
        with self._lock:
            if not self._attempt.is_alive():
                if self._failure is None and self._is_connected():
                    return None
                self._start_attempt()
            patience_s = max(self._started_at + _PATIENCE_S - time.monotonic(), 0)
            self._attempt.join(patience_s if self._failure else None)
            return self._failure
