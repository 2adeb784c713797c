"""Keeping a mark that a few training images share out of the bank.

Hairline cracks, say, score too low to be suspects. But one in the bank hides all the others. The
oddest images are taught to a classifier as defects, and those that it then finds without having
seen them share a mark. It may be harmless, so the images stay, and count for the threshold.
"""

from dataclasses import dataclass, replace

import numpy as np

from patchcore_cli.calibration.suspects import Screening, standing_among
from patchcore_cli.checks.bank import Bank
from patchcore_cli.checks.check import GoodImages
from patchcore_cli.checks.ridge import EXAMPLES, KernelRidge, boosted

FEWEST = 50  # Parts. Among fewer, a mark that recurs is no rarity.
FIRST = 0.08  # The share of images that are taught at first.
ROUNDS, LIMIT = 3, 4.0
MOST = 384  # Images of each kind that are taught.
ALIKE = 0.2
CLEAR = 3  # Patches like the mark, from which an image is taken to have it.


@dataclass(frozen=True, eq=False)
class Marks:
    images: list[int]
    """Those that plainly have the mark, the clearest first."""
    cells: dict[int, np.ndarray]
    """Where it is, in any image that has even a trace."""

    @classmethod
    def find(cls, good: GoodImages, screening: Screening) -> "Marks":
        ranking, parts = screening.ranking, good.parts
        if ranking is None or len(set(parts)) < FEWEST:
            return cls([], {})

        def standings(values: np.ndarray, trusted: np.ndarray) -> np.ndarray:
            scores = np.sort(values)[:, -good.config.top_patches :].mean(1)
            each = [standing_among(scores, parts, trusted & inside) for inside in screening.members]
            return (np.array(each) * screening.members).sum(0)

        standing, left = standings(ranking.values, np.ones(len(parts), bool)), ranking.residuals
        marked = screening.is_open & (standing > np.quantile(standing, 1 - FIRST))
        for _ in range(ROUNDS):
            if not marked.any():
                return cls([], {})
            calm, odd = (_some(each) for each in (~marked & (standing < 1), marked))
            ridge = KernelRidge(
                left[calm, :EXAMPLES], left[odd, :EXAMPLES], parts[calm], parts[odd]
            )
            # Half of each group is trusted whatever happens, so that it keeps a scale.
            trusted = ~marked | (standing < 0)
            standing = standings(boosted(ranking.values, ridge.held_out(left, parts)), trusted)
            marked = screening.is_open & (standing > LIMIT)
        aside = {suspect.image for suspect in screening.suspects}
        images = [i for i in np.argsort(-standing).tolist() if marked[i] and i not in aside]
        extractor, found = good.index.extractor, {}
        for image in np.flatnonzero(screening.is_open).tolist():
            alike = np.zeros(len(extractor.cells), bool)
            alike[ranking.patches[image]] = ridge.likeness(left[image]) > ALIKE
            if alike.sum() >= CLEAR:  # The patches around it see it too, and would hide it.
                alike = extractor.with_neighbours(alike)
            if alike.any():
                found[image] = extractor.cells[alike]
        images = [image for image in images if image in found]
        return cls(images, found) if len(images) > 1 else cls([], {})

    def removed_from(self, bank: Bank) -> Bank:
        """In a turned view the mark may lie anywhere, so those views go whole."""
        (images, views, cells), kept = bank.sources.T, np.ones(len(bank.rows), bool)
        for image, marked in self.cells.items():
            own = np.flatnonzero(images == image)
            kept[own] = (views[own] == 0) & ~np.isin(cells[own], marked)
        return replace(bank, rows=bank.rows[kept], sources=bank.sources[kept])


def _some(chosen: np.ndarray) -> np.ndarray:
    images = np.flatnonzero(chosen)
    return images[:: len(images) // MOST + 1]
