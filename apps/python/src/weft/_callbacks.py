"""Weft's callback thread, which runs handlers and lets go of dropped operations' buffers, and what ends at exit."""

import atexit
import contextlib
import gc
import inspect
import select
import sys
import threading
import warnings
import weakref
from collections.abc import Callable

from . import _native
from .errors import Cancelled, Closed, Error

_PATIENCE_AT_EXIT_S = 1.0
_OLDEST_GENERATION = 2
_serving: dict[threading.Thread, _native._Queue] = {}
_holding_streams: "weakref.WeakSet[_native.Future[object]]" = weakref.WeakSet()
_is_exiting = _are_workers_closed = False


def checked(handler: Callable[..., object]) -> Callable[..., object]:
    if not callable(handler) or inspect.iscoroutinefunction(handler):
        raise TypeError(
            f"a handler is a plain function, and not {handler!r}. For asyncio, let it call loop.call_soon_threadsafe."
        )
    return handler


def _call(handler: Callable[..., object], *arguments: object) -> None:
    try:
        handler(*arguments)
    except SystemExit:  # It must not end the thread that all handlers share.
        pass
    except BaseException:
        sys.excepthook(*sys.exc_info())


def _call_all(queue: _native._Queue) -> None:
    for handler, arguments in queue.take():
        _call(handler, *arguments)


def _serve(queue: _native._Queue) -> None:
    poll = select.poll()
    poll.register(queue, select.POLLIN)
    while not _are_workers_closed:
        poll.poll()
        _call_all(queue)
    _call_all(queue)


def start(queue: _native._Queue) -> None:
    thread = threading.Thread(target=_serve, args=(queue,), name="weft-callbacks", daemon=True)
    with contextlib.suppress(RuntimeError):  # The interpreter is exiting already.
        thread.start()
    _serving[thread] = queue


def to_raise(error: Error) -> BaseException:
    """What to raise for a failure. A daemon thread whose worker is closed at exit ends without a traceback."""
    if _is_exiting and isinstance(error, Closed) and threading.current_thread().daemon:
        return SystemExit()
    return error


def warn_of_released_stream(error: Error) -> None:
    if not (_is_exiting and isinstance(error, Closed)):
        problem = f"A CUDA stream has gone on without its operation, whose future nobody has asked: {error}"
        warnings.warn_explicit(problem, RuntimeWarning, __name__, 0)  # `warn` would show each wording only once.


def ask_at_exit(future: "_native.Future[object]") -> None:
    """For one that holds a stream up. If the program keeps it to the end, its failure could no longer be a warning."""
    _holding_streams.add(future)


def _ask_those_holding_streams() -> None:
    for future in list(_holding_streams):
        if (error := future._unseen_error()) and not isinstance(error, Cancelled):
            _call(warn_of_released_stream, error)


def _after_collection(phase: str, info: dict[str, int]) -> None:
    """Nothing tells when the program lets go of an array whose region is kept for its key, so this looks."""
    if phase == "stop":
        _native._release_unheld(info["generation"] == _OLDEST_GENERATION)


gc.callbacks.append(_after_collection)


@atexit.register
def _stop() -> None:
    """Ends the operations in flight while the interpreter, and so their memory, is still whole."""
    global _is_exiting, _are_workers_closed  # noqa: PLW0603
    _ask_those_holding_streams()
    _is_exiting = True
    with contextlib.suppress(ValueError):
        gc.callbacks.remove(_after_collection)
    _native._close_workers()
    _are_workers_closed = True
    _ask_those_holding_streams()
    for thread, queue in list(_serving.items()):
        if thread.is_alive():  # In a forked child, the parent's is not.
            queue.wake()
            thread.join(_PATIENCE_AT_EXIT_S)
