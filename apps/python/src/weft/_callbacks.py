"""Weft's callback thread, which runs handlers and lets go of dropped operations' buffers, and what ends at exit."""

import atexit
import contextlib
import inspect
import select
import sys
import threading
from collections.abc import Callable

from . import _native

_PATIENCE_AT_EXIT_S = 1.0


def checked(handler: Callable[..., object]) -> Callable[..., object]:
    if not callable(handler) or inspect.iscoroutinefunction(handler):
        raise TypeError(
            f"a handler is a plain function, and not {handler!r}. For asyncio, let it call loop.call_soon_threadsafe."
        )
    return handler


def _call_all(queue: _native._Queue) -> None:
    for handler, arguments in queue.take():
        try:
            handler(*arguments)
        except BaseException:  # Not even SystemExit may end the thread that all handlers share.
            sys.excepthook(*sys.exc_info())


def start(queue: _native._Queue) -> None:
    is_exiting = False

    def serve() -> None:
        poll = select.poll()
        poll.register(queue, select.POLLIN)
        while not is_exiting:
            poll.poll()
            _call_all(queue)
        _call_all(queue)

    def stop() -> None:
        """Ends the operations in flight while the interpreter, and so their memory, is still whole."""
        nonlocal is_exiting
        _native._close_workers()
        is_exiting = True
        if thread.is_alive():  # In a forked child, the parent's is not.
            queue.wake()
            thread.join(_PATIENCE_AT_EXIT_S)

    thread = threading.Thread(target=serve, name="weft-callbacks", daemon=True)
    with contextlib.suppress(RuntimeError):  # The interpreter is exiting already.
        thread.start()
    atexit.register(stop)
