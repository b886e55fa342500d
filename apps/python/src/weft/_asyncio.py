"""Awaiting a future. The worker's thread rings a descriptor that the event loop watches, so nothing polls."""

from __future__ import annotations

import asyncio
import contextlib
import weakref
from collections.abc import Generator
from typing import Any, TypeVar

from ._native import Future, _Queue

T = TypeVar("T")

# A loop holds its queue, as a reader, until it is closed.
_queues: weakref.WeakValueDictionary[asyncio.AbstractEventLoop, _Queue] = weakref.WeakValueDictionary()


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


def _cancel_again(task: asyncio.Task[Any], requests: int) -> None:
    """Unless whoever asked has taken the request back meanwhile, as `asyncio.timeout` does when its block is left."""
    if not task.done() and task.cancelling() >= requests > 0:
        task.uncancel()
        task.cancel()


def until_done(future: Future[T]) -> Generator[Any, None, T]:
    if not future.done():
        try:
            yield from _end_of(future)
        except asyncio.CancelledError:
            future.cancel()
            while not future.done():  # Only then are its buffers the caller's again.
                with contextlib.suppress(asyncio.CancelledError):  # The task counts a further request.
                    yield from _end_of(future)
            task = asyncio.current_task()
            if future.error() or task is None:
                raise
            # It finished first. To raise now would lose a message, so the task is cancelled at its next wait.
            task.get_loop().call_soon(_cancel_again, task, task.cancelling())
    return future.wait()
