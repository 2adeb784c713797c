"""Stored features as the checks learn from them: on all threads, and on all ranks."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from patchcore_cli.checks.backend import Array
from patchcore_cli.checks.bank import Bank
from patchcore_cli.checks.check import Query
from patchcore_cli.checks.references import evenly
from patchcore_cli.checks.search import Index
from patchcore_cli.config import Config
from patchcore_cli.parallel import ordered_map
from patchcore_cli.progress import track
from patchcore_cli.store.features import Features
from patchcore_cli.training.projected import ProjectedFeatures
from patchcore_cli.training.run import Run


@dataclass(frozen=True, eq=False)
class StoredImages:
    """See `checks.check.GoodImages`."""

    features: Features
    projected: ProjectedFeatures
    run: Run
    config: Config
    index: Index
    parts: np.ndarray
    numbers: list[int]
    excluded: tuple[int, ...] = ()
    is_relit: bool = False

    @classmethod
    def of(cls, features: Features, bank: Bank, run: Run) -> Self:
        index = Index(bank, features.extractor, run.backend)
        parts = np.array([image.part for image in features.manifest.images], np.int32)
        numbers = [image for shard in features.manifest.shards for image in shard.images]
        projected = ProjectedFeatures(features, bank.projection, run)
        return cls(features, projected, run, run.config, index, parts, numbers)

    def with_bank(self, bank: Bank) -> Self:
        """Another bank in the same space."""
        return replace(self, index=Index(bank, self.features.extractor, self.run.backend))

    def only(self, images: Collection[int]) -> Self:
        return replace(self, numbers=sorted(set(self.numbers).intersection(images)))

    def excluding(self, images: Collection[int]) -> Self:
        return replace(self, excluded=(*self.excluded, *images))

    @property
    def own_parts(self) -> tuple[int, ...]:
        return tuple(self.parts[self.numbers].tolist())

    @property
    def has_pixels(self) -> bool:
        return self.features.manifest.has_pixels

    def sample(self, count: int) -> Self:
        distinct = np.array(self.numbers, int)[np.unique(self.own_parts, return_index=True)[1]]
        return self.only(evenly(distinct, count).tolist())

    def relit(self) -> Self:
        varied = np.flatnonzero(self.features.patches > len(self.index.extractor.cells))
        return replace(self.only(varied.tolist()), is_relit=True)

    def map(self, work: Callable[[Query], Any], stage: str) -> np.ndarray:
        return self.map_arrays(lambda query: [work(query)], stage)[0]

    def map_arrays(self, work: Callable[[Query], Sequence[Array]], stage: str) -> list[np.ndarray]:
        run, mine = self.run, [image for image in self.numbers if image in self.projected]

        def held_out(image: int) -> list[np.ndarray]:
            part = int(self.parts[image])
            excluded = [*self.excluded, *np.flatnonzero(self.parts == part).tolist()]
            query = Query(self.index, self.projected.view(image, self.is_relit), part, excluded)
            with run.backend.threads(1):
                return [run.backend.numpy(array) for array in work(query)]

        total = len(mine)
        results = track(ordered_map(held_out, mine, run.threads), total, stage, run.progress)
        # Made once, since thousands of small arrays between large blocks would fragment the heap.
        stacks: list[np.ndarray] = []
        for place, arrays in enumerate(results):
            stacks = stacks or [np.empty((total, *each.shape), each.dtype) for each in arrays]
            for stack, array in zip(stacks, arrays, strict=True):
                stack[place] = array
        ranks = run.group.all_gather([stacks] if stacks else [])
        return [np.concatenate(each) for each in zip(*ranks, strict=True)]
