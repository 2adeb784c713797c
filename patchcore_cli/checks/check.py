"""What a check is, and what it is given. docs/architecture.md shows how to add one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any, ClassVar, Protocol, Self

import msgspec
import numpy as np

from patchcore_cli.checks.backend import Array
from patchcore_cli.checks.search import Index, PrunedSearch, Search
from patchcore_cli.config import Config
from patchcore_cli.features.extractor import Embedding
from patchcore_cli.parallel import ThreadBudget, lazy

SUMMARY_WIDTH = 64
LEAST_UNIT = 0.03  # Of the median score.
HANDICAP = 2.0  # What a check gives up when it speaks alone, as each adds false alarms of its own.


class Query:
    """An image as the checks see it, on the index's backend."""

    def __init__(
        self, index: Index, embedding: Embedding, part: int = -1, excluded: Sequence[int] = ()
    ) -> None:
        self.index, self.backend, self.embedding = index, index.backend, embedding
        self.part, self.excluded = part, np.array(excluded, int)
        """For a training image: its part, and the images it must not be compared with."""

    @lazy
    def seen(self) -> Array:
        """(cells,): 0 for the background under `--roi auto`, and otherwise 1."""
        xp = self.backend.xp
        return xp.asarray(self.backend.array(~self.embedding.ignored), dtype=xp.float32)

    @lazy
    def patches(self) -> Array:
        """(cells, d), in the bank's space."""
        if self.embedding.is_projected:
            return self.backend.array(self.embedding.patches)
        return self.index.projection.apply(self.embedding.patches, self.backend)

    @property
    def canvas(self) -> Array:
        """As it was given: (H, W, 3)."""
        return self.embedding.canvas

    @lazy
    def pixels(self) -> Array:
        """The canvas as (3, H, W) floats from 0 to 255."""
        canvas, xp = self.backend.array(self.canvas), self.backend.xp
        return xp.asarray(
            xp.stack([canvas[..., channel] for channel in range(3)]), dtype=xp.float32
        )

    @lazy
    def search(self) -> Search:
        kind = PrunedSearch if self.backend.prunes else Search
        return kind(self.index, self.patches, self.seen == 0, self.excluded)

    def allows(self, images: Array) -> np.ndarray:
        """Which of those training images it may be compared with."""
        return ~np.isin(self.backend.numpy(images), self.excluded)

    def without(self, gaps: Array, images: Array) -> Array:
        """Its `gaps` from those training images, infinite for the excluded ones."""
        if not len(self.excluded):
            return gaps
        return self.backend.xp.where(self.backend.array(self.allows(images)), gaps, np.inf)

    def summary(self) -> Array:
        """The image as a whole: its mean patch, on the leading columns."""
        return self.patches[:, :SUMMARY_WIDTH].mean(0)


@dataclass(frozen=True, eq=False)
class Finding:
    reason: str
    score: Array
    map: Callable[[float], Array]
    """(cells,) on the same scale. One may be 0 if neither it nor a neighbour is above the level."""
    is_vague: bool = False
    """Most kinds of defect set it off, so it is given as the reason only if nothing else is."""

    @classmethod
    def of(cls, reason: str, score: Array, values: Array) -> "Finding":
        return cls(reason, score, lambda _: values)


class Scale(msgspec.Struct, frozen=True):
    """Puts one kind of finding where a usual good image has 0, and one in ten has over 1."""

    zero: float
    unit: float
    share: float = 0.0
    """Its weight in the mean of the findings that judge together."""
    handicap: float = 0.0

    @classmethod
    def of(cls, scores: np.ndarray, share: float = 0.0) -> "Scale":
        """A handful of scores can agree by chance, so the unit has a floor."""
        middle, high = np.quantile(scores, [0.5, 0.9]).tolist()
        least = abs(middle) * (LEAST_UNIT + 0.5 / len(scores)) + 1e-9
        return cls(middle, max(high - middle, least), float(share), HANDICAP)

    def apply(self, values: Array) -> Array:
        return (values - self.zero) / self.unit


class GoodImages(Protocol):
    """The training images, wherever they lie and however many processes share them."""

    @property
    def config(self) -> Config: ...

    @property
    def index(self) -> Index: ...

    @property
    def parts(self) -> np.ndarray:
        """For each image, the number of the first that shows the same part."""

    @property
    def numbers(self) -> list[int]:
        """The images that `map` goes through."""

    @property
    def own_parts(self) -> tuple[int, ...]:
        """The parts that they show."""

    @property
    def has_pixels(self) -> bool:
        """Features of format 1 have none."""

    def sample(self, count: int) -> Self:
        """At most that many, evenly spread, with no two copies."""

    def relit(self) -> Self:
        """Those that have a view in other light, with that view in their place. May be none."""

    def map_arrays(self, work: Callable[[Query], Sequence[Array]], stage: str) -> list[np.ndarray]:
        """Like `map`, for `work` that makes several arrays."""

    def map(self, work: Callable[[Query], Any], stage: str) -> np.ndarray:
        """What `work` makes of each image, stacked. A query excludes the image and its copies."""

    def only(self, images: Collection[int]) -> Self: ...

    def excluding(self, images: Collection[int]) -> Self:
        """The same images, whose queries exclude these as well."""


class Check(ABC):
    """A dataclass of all that it has learned, which is stored. Its arrays go to the backend."""

    name: ClassVar[str]

    @classmethod
    @abstractmethod
    def learn(cls, good: GoodImages) -> Self | None:
        """None if the check does not apply to such images."""

    @abstractmethod
    def run(self, query: Query) -> list[Finding]:
        """Uses `query.backend` alone, and no branch on an array's values, so that it exports."""

    def scale(self, reason: str, scores: np.ndarray) -> Scale | None:
        """From the good images' held-out `scores`. None if they show that it does not apply."""
        return Scale.of(scores)

    def updated(self, added: GoodImages) -> Self:
        """The `added` images should pass from now on. Their index has the new bank."""
        return self

    def without(self, images: Collection[int]) -> Self:
        """Those training images have turned out to be defective."""
        return self


def loaded(
    checks: Mapping[str, Check], index: Index, threads: ThreadBudget | None = None
) -> Callable[[Query], dict[str, Finding]]:
    """The function that runs all the `checks` on the index's backend. Keys are `check.reason`.

    Where `threads` has some to spare, the first check, which is the slowest, runs beside the rest.
    """
    backend, helper = index.backend, ThreadPoolExecutor(1)
    ready = [backend.load(check) for check in checks.values()]

    def run_one(check: Check, query: Query) -> dict[str, Finding]:
        return {f"{check.name}.{finding.reason}": finding for finding in check.run(query)}

    def run_beside(check: Check, query: Query) -> dict[str, Finding]:
        with backend.threads(1):
            return run_one(check, query)

    def run(query: Query) -> dict[str, Finding]:
        spare = threads.each - 1 if threads and backend.prunes else 0
        if not (spare and ready[1:]):
            return reduce(or_, (run_one(check, query) for check in ready))
        _ = query.patches
        jobs = [helper.submit(run_beside, check, query) for check in ready[1:]]
        with backend.threads(spare):
            found = [run_one(ready[0], query)]
        # What the helper has not begun is done here, from the last.
        for check, job in zip(ready[:0:-1], jobs[::-1], strict=True):
            found.insert(1, run_beside(check, query) if job.cancel() else job.result())
        return reduce(or_, found)

    return run
