"""Many futures at once: waiting for all, and asking without blocking which requests have finished."""

from collections.abc import Hashable, Iterable
from typing import Any, Generic, TypeVar

from ._native import Future
from .errors import Error

T = TypeVar("T")
Key = TypeVar("Key", bound=Hashable)


def wait_all(futures: Iterable[Future[T]], timeout: float | None = None) -> list[T]:
    """Waits for every future, also after one has failed. Then gives their values, or raises the first failure.

    After `timeout` seconds, those that are left are stopped.
    """
    futures = list(futures)
    if timeout is not None:
        for future in futures:
            future.timeout(timeout)
    for future in futures:
        future.done(within=float("inf"))
        future.error()  # The failure that is raised stands for the others, so they count as seen.
    return [future.wait() for future in futures]


class Requests(Generic[Key]):
    """Operations in flight, by the request that they serve. One thread at a time uses it."""

    def __init__(self) -> None:
        self._futures: dict[Key, list[Future[Any]]] = {}

    def __len__(self) -> int:
        return len(self._futures)

    def __contains__(self, request: Key) -> bool:
        return request in self._futures

    def add(self, request: Key, future: Future[Any]) -> None:
        """A request may have many operations, and has finished when all of them have."""
        if not isinstance(future, Future):
            raise TypeError(f"add takes one weft.Future, and not {type(future).__name__}. Call it once for each.")
        self._futures.setdefault(request, []).append(future)

    def cancel(self, request: Key) -> None:
        """Asks its operations to stop. `finished` reports it once nothing can touch its memory."""
        for future in self._futures.get(request, ()):
            future.cancel()

    def finished(self) -> dict[Key, Error | None]:
        """Takes out the requests that have finished, each with its first failure or None. Does not block."""
        ended = [request for request, futures in self._futures.items() if all(map(Future.done, futures))]
        errors = {request: [future.error() for future in self._futures.pop(request)] for request in ended}
        return {request: next(filter(None, each), None) for request, each in errors.items()}
