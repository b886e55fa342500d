"""Awaiting a future. The worker's thread rings a descriptor that the event loop watches."""

from __future__ import annotations

import asyncio
import contextlib
import weakref
from collections.abc import Generator
from typing import Any, TypeVar

from ._native import Future, _note_turn, _Queue

T = TypeVar("T")

# A loop holds its queue, as a reader, until it is closed.
_queues: weakref.WeakValueDictionary[asyncio.AbstractEventLoop, _Queue] = weakref.WeakValueDictionary()
# Tasks that were cancelled when their operation had already succeeded, until the loop has cancelled them again.
# Each has the count of cancel requests that it had then.
_put_off: dict[asyncio.Task[Any], int] = {}
# Those to which that has happened twice running. The extension starts no operation for them that would take a message.
overdue: set[asyncio.Task[Any]] = set()


def _wake_all(queue: _Queue) -> None:
    for waiter, _ in queue.take():
        if not waiter.done():
            waiter.set_result(None)


def _end_of(future: Future[T]) -> asyncio.Future[None]:
    loop = asyncio.get_running_loop()
    queue = _queues.get(loop)
    if queue is None:
        queue = _queues[loop] = _Queue()
        loop.add_reader(queue.fileno(), _wake_all, queue)
    waiter = loop.create_future()
    future._notify(queue, waiter)
    return waiter


def _is_still_cancelled(task: asyncio.Task[Any] | None) -> bool:
    """False if whoever asked has taken the request back, as `asyncio.timeout` does when its block is left."""
    return task is not None and task.cancelling() >= _put_off.get(task, 0) > 0


def _cancel_again(task: asyncio.Task[Any]) -> None:
    if not task.done() and _is_still_cancelled(task):
        task.uncancel()
        task.cancel()
    _put_off.pop(task, None)
    overdue.discard(task)


def is_overdue() -> bool:
    try:
        task = asyncio.current_task()
    except RuntimeError:  # This thread runs no loop.
        return False
    return task in overdue and _is_still_cancelled(task)


def until_done(future: Future[T]) -> Generator[Any, None, T]:
    has_put_off = bool(_put_off) and _is_still_cancelled(asyncio.current_task())
    try:
        if future.done():
            yield  # Or a loop of operations that finish at once would keep out other tasks, timers and cancellation.
        else:
            yield from _end_of(future)
    except asyncio.CancelledError:
        future.cancel()
        while not future.done():  # Only then are its buffers the caller's again.
            with contextlib.suppress(asyncio.CancelledError):  # The task counts a further request.
                yield from _end_of(future)
        task = asyncio.current_task()
        if future.error() or task is None or (has_put_off and isinstance(future.wait(), int | None)):
            raise
        # It finished first. To raise now could lose a message, so the task is cancelled at its next wait.
        _put_off[task] = task.cancelling()
        if has_put_off:
            overdue.add(task)
        task.get_loop().call_soon(_cancel_again, task)
    _note_turn()
    return future.wait()


def step(future: Future[T], error: BaseException | None) -> object:
    """Runs a future as a task's coroutine.

    `ensure_future` would wrap any other awaitable in a coroutine of its own. If that task were cancelled before its
    first step, nothing would tell the future, and a receive would go on to take a message that nobody gets.
    """
    task: Any = asyncio.current_task()  # It holds the state, since many tasks may run one future.
    if (steps := getattr(task, "_weft_steps", None)) is None:
        steps = task._weft_steps = until_done(future)
        if error is not None:
            next(steps)
    return next(steps) if error is None else steps.throw(error)
