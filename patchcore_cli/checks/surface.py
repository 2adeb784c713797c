"""Scratches, stains and dents: patches that no mix of good patches, from anywhere, can explain."""

from dataclasses import dataclass, replace
from typing import Self

import msgspec
import numpy as np

from patchcore_cli.checks.backend import TINY, Array
from patchcore_cli.checks.check import Check, Finding, GoodImages, Query, Scale
from patchcore_cli.checks.residuals import MIX, learn_whiteners, unexplained, whitener_for
from patchcore_cli.checks.ridge import boosted, likeness
from patchcore_cli.checks.search import Index

SAMPLE = 64  # Images that the whiteners are learned from.
SEARCH_COLUMNS = 96  # The other columns hardly change which rows are nearest.
BLOCK = 2048  # Patches whose neighbours are held at once.
USUAL_UNIT, PRIOR_PARTS = 0.1, 20  # A share of the median score, and its weight in parts.
SPARE = 18  # Patches besides those that make the score, which a taught defect can lift into it.


@dataclass(frozen=True, eq=False)
class Surface(Check):
    name = "surface"

    top_patches: int
    whiteners: np.ndarray
    learned_from: tuple[int, ...]
    leeway: np.ndarray
    """(bank rows,) about 1; more for a row that itself is badly explained by other images."""
    directions: np.ndarray
    """(m, d) float16, with (m,) `weights`: the `KernelRidge` of the taught defects, if any."""
    weights: np.ndarray

    @classmethod
    def learn(cls, good: GoodImages) -> Self:
        def residuals(query: Query) -> Array:
            return _residuals(query.patches, query.index, query.excluded)[0] * query.seen[:, None]

        whiteners = learn_whiteners(good, SAMPLE, residuals, "Learning the surface")
        return cls(good.config.top_patches, *whiteners, *[np.empty(0)] * 3).updated(good)

    @property
    def candidates(self) -> int:
        return self.top_patches + SPARE

    def untaught(self) -> Self:
        return replace(self, directions=np.empty(0), weights=np.empty(0))

    def updated(self, added: GoodImages) -> Self:
        index, backend = added.index, added.index.backend
        whitener, parts = (
            backend.array(self.whiteners[-1]),
            added.parts[index.bank.sources[:, 0]],
        )
        own = np.zeros(len(parts), np.float32)
        for part in np.unique(parts):
            rows, copies = (
                np.flatnonzero(parts == part),
                np.flatnonzero(added.parts == part),
            )
            left = _residuals(index.rows[rows], index, copies)[0]
            own[rows] = backend.numpy(backend.lengths(backend.product(left, whitener)))
        trust = 1 / (2 + 60 / len(np.unique(added.parts)))
        return replace(self, leeway=1 + trust * (own / (own.mean() + 1e-9) - 1))

    def measure(
        self, patches: Array, index: Index, part: int, excluded: np.ndarray
    ) -> tuple[Array, Array]:
        """How odd each patch is, whatever was taught, and its residual."""
        left, weights, rows = _residuals(patches, index, excluded)
        whitener = whitener_for(part, self.whiteners, self.learned_from)
        sizes = index.backend.lengths(index.backend.product(left, whitener))
        return sizes / (weights * self.leeway[rows]).sum(1), left

    def run(self, query: Query) -> list[Finding]:
        backend = query.backend
        values, left = self.measure(query.patches, query.index, query.part, query.excluded)
        values = values * query.seen
        if len(self.weights):
            plain, places = backend.topk(values, self.candidates)
            alike = likeness(left[places], self.directions, self.weights, backend)
            at_place = places == backend.array(np.arange(len(values))[:, None])
            values = values + (at_place * (boosted(plain, alike) - plain)).sum(1)
        return [Finding.of(self.name, backend.topk(values, self.top_patches)[0].mean(), values)]

    def scale(self, reason: str, scores: np.ndarray) -> Scale:
        """A few scores give an unsure unit, so it is drawn toward that of most products."""
        own, weight = Scale.of(scores, share=1), PRIOR_PARTS / (PRIOR_PARTS + len(scores))
        unit = own.unit ** (1 - weight) * (USUAL_UNIT * own.zero + TINY) ** weight
        return msgspec.structs.replace(own, unit=unit)


def _residuals(patches: Array, index: Index, excluded: np.ndarray) -> list[Array]:
    """(n, d) residuals, with the (n, MIX) weights and numbers of the rows that were mixed."""
    backend, blocks = index.backend, []
    for start in range(0, len(patches), BLOCK):
        block = patches[start : start + BLOCK]
        rows = index.neighbours(block[:, :SEARCH_COLUMNS], excluded, MIX)
        blocks.append((*unexplained(block, backend.take(index.rows, rows), backend), rows))
    return [backend.xp.concatenate(each) for each in zip(*blocks, strict=True)]
