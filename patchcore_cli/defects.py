"""Describing a defect as a vector, and naming it after the defects that the user has named."""

from dataclasses import dataclass

import msgspec
import numpy as np

from patchcore_cli.checks.check import Query
from patchcore_cli.checks.maps import PatchMap
from patchcore_cli.checks.search import PrunedSearch, Search

UNKNOWN = "unknown"
DEPTH = 0.8  # Of the region's largest kNN distance: the minimum for a patch of the defect.
SOFTNESS = 0.05
SHAPE_WEIGHTS = np.array([0.125, 0.125, 0.75])
SHARPNESS = 4.0  # From cosines, as shares of a usual example's, to the logarithm of odds.
NEAREST = 3  # Examples of a kind that a defect must resemble, not to be unknown.
LOST = 0.09  # The share of known defects that may be called unknown.
TRIALS = 64  # Examples that are held out to find that level.
FEWEST, UNTRIED = 4, 0.5  # With fewer examples, this cosine is the level.


class Example(msgspec.Struct, frozen=True):
    digest: str
    name: str
    given: bool
    """The user named it; otherwise it took the name from its cluster."""


@dataclass(frozen=True, eq=False)
class Labels:
    examples: tuple[Example, ...]
    descriptors: np.ndarray
    """(examples, E) float32."""

    @property
    def kinds(self) -> list[str]:
        return sorted({example.name for example in self.examples})


def describe(query: Query, patch_map: PatchMap) -> np.ndarray:
    """Compute the descriptor of the first reported region, or of the image if it has no region.

    It joins the mean feature, its offset from the nearest bank rows, and the size and distance.
    Models store descriptors, so neither this layout nor the weighting may change.
    """
    numpy = query.backend.numpy
    candidates = _select_candidates(query, patch_map)
    search_type = PrunedSearch if query.backend.prunes else Search
    search = search_type(
        query.index, query.patches, query.backend.array(~candidates), query.excluded
    )
    peak = max(float(search.farthest(1)[0][0]), 1e-9)
    distances = numpy(search.distances(DEPTH * peak))
    inside = np.flatnonzero(candidates & (np.maximum(distances, 1e-9) >= DEPTH * peak))
    weights = np.exp((distances[inside, None] / peak - 1) / SOFTNESS)
    weights /= weights.sum()
    look = (weights * numpy(query.patches[inside])).sum(axis=0)
    change = look - (weights * numpy(query.index.rows[search.rows(inside)])).sum(axis=0)
    shape = np.log([1 / np.square(weights).sum(), len(inside), peak]) * SHAPE_WEIGHTS
    return np.concatenate([_unit(look), _unit(change), shape]).astype(np.float32)


def _select_candidates(query: Query, patch_map: PatchMap) -> np.ndarray:
    """(cells,) bool. Background counts only if the region has no foreground: a missing piece."""
    foreground = ~query.embedding.ignored
    region = patch_map.get_worst_region_patches()
    if region is None:
        region = np.ones_like(foreground)
    return region & foreground if (region & foreground).any() else region


def contrasted(descriptors: np.ndarray) -> np.ndarray:
    """Directions from the mean defect, which takes out what all the kinds share."""
    return _unit(descriptors - descriptors.mean(axis=0))


class Classifier:
    """Names the kind whose examples a defect resembles most on average."""

    def __init__(self, labels: Labels) -> None:
        self._kinds = labels.kinds
        examples = labels.descriptors[:, : -len(SHAPE_WEIGHTS)]
        kinds = np.searchsorted(self._kinds, [each.name for each in labels.examples])
        self._known = _Kinds(examples, kinds)
        self._usual, self._least = UNTRIED, UNTRIED
        if len(examples) >= FEWEST:
            held_out = (
                _Kinds(np.delete(examples, at, 0), np.delete(kinds, at)).likeness(examples[at])
                for at in range(0, len(examples), len(examples) // TRIALS + 1)
            )
            means, nearest = np.array([each.max(1) for each in held_out]).T
            self._usual = max(0.1, float(np.median(means)))
            self._least = float(np.quantile(nearest, LOST))

    def classify(self, descriptor: np.ndarray) -> tuple[str, float]:
        """The kind, and the chance that it is right, which is 0 for `UNKNOWN`."""
        means, nearest = self._known.likeness(descriptor[: -len(SHAPE_WEIGHTS)])
        if nearest.max() < self._least:
            return UNKNOWN, 0.0
        odds = np.exp(SHARPNESS * np.append(means, 0) / self._usual)  # The last is any other kind.
        return self._kinds[int(means.argmax())], round(float(odds[:-1].max() / odds.sum()), 3)


class _Kinds:
    def __init__(self, examples: np.ndarray, kinds: np.ndarray) -> None:
        # The mean of few kinds says more about those than about defects in general.
        self._centre = examples.mean(0) * (1 - 1 / len(set(kinds)))
        self._directions = _unit(examples - self._centre)
        self._members = [kinds == kind for kind in np.unique(kinds)]

    def likeness(self, descriptor: np.ndarray) -> np.ndarray:
        """(2, kinds): the mean cosine with each kind's examples, and with its nearest few."""
        cosines = self._directions @ _unit(descriptor - self._centre)
        each = [np.sort(cosines[members]) for members in self._members]
        return np.array([(own.mean(), own[-NEAREST:].mean()) for own in each]).T


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-9)
