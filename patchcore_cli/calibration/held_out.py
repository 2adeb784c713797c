"""Scoring each training image as if it were new."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np

from patchcore_cli.checks.check import Check, GoodImages, Query, loaded
from patchcore_cli.checks.search import Index
from patchcore_cli.checks.surface import Surface

SURFACE = "surface.surface"


@dataclass(frozen=True, eq=False)
class HeldOut:
    scores: dict[str, np.ndarray]
    """(images,) float32 for each kind of finding. NaN if there was nothing to compare with."""
    summaries: np.ndarray
    """(images, 64 or fewer) float16: see `Query.summary`."""
    sample: np.ndarray
    """(m,) int32: the images whose oddest patches are kept, to be scored again after a change."""
    oddest: np.ndarray
    """(m, n, d) float16. Without the surface check, n is 0."""

    @classmethod
    def measure(cls, good: GoodImages, checks: Mapping[str, Check]) -> "HeldOut":
        run, surface, backend = (
            loaded(checks, good.index),
            checks.get("surface"),
            good.index.backend,
        )
        count = surface.candidates if isinstance(surface, Surface) else 0

        def work(query: Query) -> list[np.ndarray]:
            findings = run(query)
            found = {key: float(finding.score) for key, finding in findings.items()}
            scores = np.array(tuple(found.values()), [(key, np.float32) for key in found])
            oddest = query.patches[:0]
            if count:
                values, places = backend.topk(findings[SURFACE].map(0), count)
                # Where fewer patches than that are inspected, the mildest stands for the rest.
                last = max(0, int((values > 0).sum()) - 1)
                oddest = query.patches[places[backend.array(np.arange(len(places)).clip(0, last))]]
            return [scores, query.summary().half(), oddest.half()]

        table, summaries, oddest = good.map_arrays(work, "Scoring good images")
        columns = {key: table[key] for key in table.dtype.names or ()}
        scores = {key: np.where(np.isfinite(each), each, np.nan) for key, each in columns.items()}
        return cls(scores, summaries, np.array(good.numbers, np.int32), oddest)

    def followed_by(self, more: "HeldOut") -> "HeldOut":
        return HeldOut(
            {name: np.append(own, more.scores[name]) for name, own in self.scores.items()},
            np.vstack([self.summaries, more.summaries]),
            np.append(self.sample, more.sample),
            np.concatenate([self.oddest, more.oddest]),
        )

    def sampling(self, images: Collection[int]) -> "HeldOut":
        kept = np.isin(self.sample, list(images))
        return replace(self, sample=self.sample[kept], oddest=self.oddest[kept])

    def measure_oddest(
        self, surface: Surface, index: Index, parts: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The sample's (m, n) values in falling order, and their residuals, against this bank."""
        backend, ready = index.backend, index.backend.load(surface)
        values = np.empty(self.oddest.shape[:2], np.float32)
        residuals = np.empty(self.oddest.shape, np.float32)
        for at, part in enumerate(parts[self.sample].tolist()):
            others = np.flatnonzero(parts == part)
            found = ready.measure(backend.array(self.oddest[at]), index, part, others)
            own, left = map(backend.numpy, found)
            order = np.argsort(-own, kind="stable")
            values[at], residuals[at] = own[order], left[order]
        return values, residuals
