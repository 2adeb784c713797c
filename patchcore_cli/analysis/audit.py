"""Ranking the training images by how odd they are, and naming the copies."""

from dataclasses import dataclass

import numpy as np

from patchcore_cli.calibration.suspects import screen
from patchcore_cli.checks.backend import Array
from patchcore_cli.checks.check import Query, loaded
from patchcore_cli.config import Config
from patchcore_cli.features.extractor import Extractor
from patchcore_cli.images.find import Paths
from patchcore_cli.progress import Progress, silent
from patchcore_cli.training.choose import choose_bank, learn_projection
from patchcore_cli.training.extract import cached_features
from patchcore_cli.training.good_images import StoredImages
from patchcore_cli.training.run import running


@dataclass(frozen=True, eq=False)
class Entry:
    path: str
    score: float | None
    suspect: bool
    duplicate_of: str | None
    map: np.ndarray | None
    """Its patches' scores, if it is odd enough to be pictured."""


@dataclass(frozen=True)
class Audit:
    entries: list[Entry]
    """Suspects first, and the oddest first."""
    limit: float
    """The highest score of an image that stays in."""
    extractor: Extractor


def audit(data: Paths, config: Config, pictured: int, progress: Progress = silent) -> Audit:
    """The suspects are those that `fit` sets aside. They and the `pictured` oddest get maps."""
    with running(config, progress) as run, cached_features(data, run) as features:
        bank = choose_bank(features, learn_projection(features, run.config), run)
        good = StoredImages.of(features, bank, run)
        found = screen(good, features.manifest.vouched)
        scores, suspects = found.scores, {suspect.image for suspect in found.suspects}
        order = sorted(good.numbers, key=lambda i: (i not in suspects, -np.nan_to_num(scores[i])))
        shown = good.only([i for i in order[: max(pictured, len(suspects))] if scores[i] >= 0])
        run_checks = loaded(found.checks, good.index)

        def draw(query: Query) -> list[Array]:
            scales = found.scales[found.members[:, query.part].argmax()]
            maps = {key: finding.map(0) for key, finding in run_checks(query).items()}
            return [scales.score(maps, query.backend.xp)]

        maps = shown.excluding(found.doubted).map_arrays(draw, "Drawing")
    paths = [image.location.path for image in features.manifest.images]
    entries = [
        Entry(
            paths[i],
            float(scores[i]) if np.isfinite(scores[i]) else None,
            i in suspects,
            paths[good.parts[i]] if good.parts[i] != i else None,
            maps[0][shown.numbers.index(i)] if i in shown.numbers else None,
        )
        for i in order
    ]
    usual = np.delete(scores, list(suspects))
    return Audit(entries, float(np.nan_to_num(usual).max(initial=1e-9)), features.extractor)
