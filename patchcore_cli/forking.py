"""Keep inference usable in a child of `os.fork`, which inherits locks but no other thread."""

# Before-fork hooks run in reverse order of registration. The hooks of these two modules take locks
# that running inference needs, so they must be registered before the hook of this module.
import concurrent.futures.thread  # noqa: F401
import logging  # noqa: F401
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class ForkGuard:
    """A readers-writer lock: guarded sections are the readers, and `os.fork` is the writer."""

    def __init__(self) -> None:
        self._cleanups: list[Callable[[], None]] = []
        self._reset_state()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=self._prepare_fork,
                after_in_parent=self._finish_fork,
                after_in_child=self._reset_state,
            )

    def add_cleanup(self, cleanup: Callable[[], None]) -> None:
        """Call `cleanup` in the parent before each fork, while no section is running."""
        self._cleanups.append(cleanup)

    @contextmanager
    def defer_fork(self, is_nested: bool = False) -> Iterator[None]:
        """Make a fork in another thread wait until this section ends.

        A section starts after any pending fork, which prevents starvation of the fork. Pass
        `is_nested` if a running section may be waiting for this one, to prevent a deadlock.
        """
        with self._condition:
            self._condition.wait_for(lambda: is_nested or not self._pending_fork_count)
            self._section_count += 1
        try:
            yield
        finally:
            with self._condition:
                self._section_count -= 1
                self._condition.notify_all()

    def _prepare_fork(self) -> None:
        self._condition.acquire()
        self._pending_fork_count += 1
        self._condition.wait_for(lambda: not self._section_count)
        for cleanup in self._cleanups:
            cleanup()

    def _finish_fork(self) -> None:
        self._pending_fork_count -= 1
        self._condition.notify_all()
        self._condition.release()

    def _reset_state(self) -> None:
        self._condition = threading.Condition()
        self._section_count = 0
        self._pending_fork_count = 0


class ProcessOwner:
    """Records which process first used a library whose state does not survive a fork."""

    def __init__(self) -> None:
        self._process_id: int | None = None

    def claim(self) -> None:
        self._process_id = self._process_id or os.getpid()

    @property
    def is_inherited(self) -> bool:
        return self._process_id not in (None, os.getpid())


fork_guard = ForkGuard()
openmp_owner = ProcessOwner()


def limit_openmp_threads(thread_count: int) -> int:
    """Return 1 if a parent process started OpenMP's thread pool, which deadlocks after a fork."""
    if thread_count > 1:
        openmp_owner.claim()
    return 1 if openmp_owner.is_inherited else thread_count


def _limit_torch_threads() -> None:
    if openmp_owner.is_inherited and (torch := sys.modules.get("torch")):
        torch.set_num_threads(1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_limit_torch_threads)
