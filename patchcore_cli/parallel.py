"""Spreading a stream of images over threads."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")


def ordered_map(work: Callable[[T], R], items: Iterable[T], workers: int) -> Iterator[R]:
    """Yield `work(item)` in order, each as soon as it is ready, reading a few items ahead.

    `items` is read on a thread of its own. It may be a pipe whose writer waits for our answer
    before it sends more, which would hang `Executor.map`.
    """
    pool = ThreadPoolExecutor(workers)
    pending: SimpleQueue[Future[R] | BaseException | None] = SimpleQueue()
    room = threading.Semaphore(2 * workers)

    def feed() -> None:
        try:
            for item in items:
                room.acquire()
                pending.put(pool.submit(work, item))
            pending.put(None)
        except BaseException as error:
            pending.put(error)

    threading.Thread(target=feed, daemon=True).start()
    try:
        while (job := pending.get()) is not None:
            if isinstance(job, BaseException):
                raise job
            yield job.result()
            room.release()
    finally:
        pool.shutdown(cancel_futures=True)
        room.release()  # The feeder wakes, finds the pool shut and ends.


class ThreadBudget:
    """A lone piece of work may use all the threads. Several at once get one each."""

    def __init__(self, count: int, pieces: int | None = None) -> None:
        """Where several `pieces` are known to come, not even the first counts as alone."""
        self.count, self._is_batch = count, (pieces or 0) > 1
        self._users: list[None] = []  # A list grows and shrinks safely between threads.

    @contextmanager
    def shared(self) -> Iterator[None]:
        self._users.append(None)
        try:
            yield
        finally:
            self._users.pop()

    @property
    def is_alone(self) -> bool:
        return len(self._users) <= 1 and not self._is_batch

    @property
    def each(self) -> int:
        return self.count if self.is_alone else 1


class lazy(Generic[R]):
    """`functools.cached_property` without its lock, which in Python 3.11 all instances share."""

    def __init__(self, compute: Callable[[Any], R]) -> None:
        self._compute = compute

    def __get__(self, instance: object, _: object = None) -> R:
        value = vars(instance)[self._compute.__name__] = self._compute(instance)
        return value
