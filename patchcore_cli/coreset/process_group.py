"""The processes that share a job. A lone process is a group of one, and runs the same code."""

import atexit
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar, cast

import numpy as np
import torch.distributed as dist
from torch import Tensor

from patchcore_cli.errors import PatchcoreError

T = TypeVar("T")
R = TypeVar("R")
S = TypeVar("S", bound=Sequence[Any] | np.ndarray | Tensor)

PATIENCE = timedelta(days=1)  # Ranks wait for each other through a whole extraction.


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    size: int = 1

    @classmethod
    def current(cls) -> "ProcessGroup":
        """The group that `torchrun` started, or else a group of one."""
        if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "TORCHELASTIC_RUN_ID" not in os.environ:
            return cls()
        if not dist.is_initialized():
            store, rank, size = next(dist.rendezvous("env://", timeout=PATIENCE))
            attempt = dist.PrefixStore(_name_attempt(store, rank, size), store)
            # Exchanges are small, so gloo serves GPUs as well.
            dist.init_process_group(
                "gloo", store=attempt, rank=rank, world_size=size, timeout=PATIENCE
            )
            atexit.register(dist.destroy_process_group)
        return cls(dist.get_rank(), dist.get_world_size())

    def part_of(self, items: S) -> S:
        """This rank's run of `items`; the runs in rank order make the whole."""
        start, end = (len(items) * rank // self.size for rank in (self.rank, self.rank + 1))
        return cast(S, items[start:end])

    def all_reduce(self, mine: T, reduce: Callable[[list[T]], R]) -> R:
        """Rank 0 reduces all the ranks' values, and every rank gets the result or the error."""
        if self.size == 1:
            return reduce([mine])
        gathered: list[Any] = [None] * self.size
        dist.gather_object(mine, None if self.rank else gathered)
        answer: list[Any] = [None]
        if self.rank == 0:
            try:
                answer[0] = reduce(gathered)
            except PatchcoreError as error:
                answer[0] = error
        dist.broadcast_object_list(answer)
        if isinstance(answer[0], PatchcoreError):
            raise answer[0]
        result: R = answer[0]
        return result

    def broadcast(self, work: Callable[[], R]) -> R:
        """Wait for all ranks, then give them what `work` returns on rank 0."""
        return self.all_reduce(None, lambda _: work())

    def all_gather(self, mine: Sequence[T]) -> list[T]:
        """All ranks' items, in rank order."""
        return self.all_reduce(mine, lambda parts: [item for part in parts for item in part])


ONE_PROCESS = ProcessGroup()


def _name_attempt(store: dist.Store, rank: int, size: int) -> str:
    """A name that this attempt's ranks share, and no earlier attempt had.

    The store outlives a restart, and still holds the dead ranks' addresses. Each machine counts
    restarts by itself, so rank 0 hands out its own ticket number to every holder of a ticket.
    """
    ticket = store.add("tickets", 1)
    if rank:
        name = store.get(f"attempt for {ticket}").decode()
        store.add(f"joined {name}", 1)
        return name
    while store.add(f"joined {ticket}", 0) < size - 1:
        for holder in range(store.add("tickets", 0)):
            store.set(f"attempt for {holder + 1}", str(ticket))
        time.sleep(0.05)
    return str(ticket)
