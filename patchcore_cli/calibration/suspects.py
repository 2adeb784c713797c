"""Finding the defective images among the good ones.

Like defects hide each other from a search. So the checks first learn from the calmest images alone,
and an image is a suspect if it then scores far past the others of its group.
"""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial

import msgspec
import numpy as np

from patchcore_cli.calibration.groups import FEWEST, Groups
from patchcore_cli.calibration.held_out import HeldOut
from patchcore_cli.calibration.ranking import Ranking
from patchcore_cli.calibration.scales import Scales
from patchcore_cli.calibration.threshold import distinct_scores, one_each
from patchcore_cli.checks.catalogue import learn_checks
from patchcore_cli.checks.check import HANDICAP, Check, GoodImages, Query, Scale

DOUBTED = 0.2  # The share of images that the checks do not learn from at first, at the least.
MOST_DOUBTED = 0.5
CALM = 3.0  # An image that stands no higher than this helps to set the scale.


class Suspect(msgspec.Struct, frozen=True):
    """A training image that was set aside because it looks defective."""

    image: int
    oddness: float
    """1 is the limit for staying in."""


@dataclass(frozen=True, eq=False)
class Screening:
    ranking: Ranking | None
    is_open: np.ndarray
    """(images,) bool: those that the user has not vouched for."""
    checks: Mapping[str, Check]
    doubted: list[int]
    """The images that the `checks` have not learned from, and no image was compared with."""
    held_out: HeldOut
    members: np.ndarray
    """(groups, images) bool."""
    scales: list[Scales]
    standings: np.ndarray
    """(images,): see `Scales.standing`."""
    suspects: tuple[Suspect, ...]
    """The oddest first."""

    @property
    def scores(self) -> np.ndarray:
        each = np.array([scales.score(self.held_out.scores) for scales in self.scales])
        return each[self.members.argmax(0), np.arange(len(self.standings))]


def limit_for(parts: int) -> float:
    """The standing past which an image is a suspect. Few parts give an unsure scale."""
    return CALM + 30 / parts if parts >= FEWEST else math.inf


def screen(good: GoodImages, vouched: Collection[int]) -> Screening:
    parts = good.parts
    summaries = good.map(Query.summary, "Looking for groups")
    groups = Groups.find(summaries, one_each(parts), good.index.bank)
    members = groups.of_each(summaries) == np.arange(groups.count)[:, None]
    is_open = ~np.isin(parts, parts[list(vouched)])
    ranking, doubted, rough = None, np.zeros(len(parts), bool), np.zeros(len(parts))
    if len(set(parts)) >= FEWEST:
        ranking = Ranking.of(good, summaries, members)
        for inside in members:
            odd, standing = _doubted(ranking, parts, inside)
            doubted[inside], rough[inside] = (odd & is_open)[inside], standing[inside]
    left_out = np.flatnonzero(doubted).tolist()
    checks = learn_checks(good.only(np.flatnonzero(~doubted).tolist()).excluding(left_out))
    held_out = HeldOut.measure(good.excluding(left_out), checks)

    def scales_of(trusted: np.ndarray) -> Scales:
        # A check that has seen only the calm images is strict, so none speaks freely.
        handicaps = dict.fromkeys(held_out.scores, HANDICAP)
        return Scales.of(checks, held_out.scores, parts, trusted).handicapped(handicaps)

    def standings_by(trusted: np.ndarray) -> np.ndarray:
        return scales_of(trusted).standing(held_out.scores)

    scales, standings, suspects = [], np.zeros(len(parts)), []
    for inside in members:
        limit = limit_for(len(set(parts[inside])))
        open_to_trust = inside & ~(doubted & (rough > limit))
        trusted = _grown(inside & ~doubted, open_to_trust, standings_by)
        scales.append(scales_of(trusted))
        standings[inside] = standings_by(trusted)[inside]
        # The rough scores have the steadier scale in a small set, but need the checks' support.
        oddness = np.fmax(standings, np.fmin(rough, 2 * standings)) / limit
        odd = np.flatnonzero(inside & is_open & (oddness > 1))
        suspects += [Suspect(image, float(oddness[image])) for image in odd.tolist()]
    ranked = tuple(sorted(suspects, key=lambda suspect: -suspect.oddness))
    return Screening(
        ranking, is_open, checks, left_out, held_out, members, scales, standings, ranked
    )


def standing_among(scores: np.ndarray, parts: np.ndarray, trusted: np.ndarray) -> np.ndarray:
    return Scale.of(distinct_scores(np.where(trusted, scores, np.nan), parts)).apply(scores)


def _doubted(
    ranking: Ranking, parts: np.ndarray, inside: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Which images of one group are doubted, and the lesser of their two rough standings.

    Those are the oddest beside images like them, and any that stand out by either score.
    """

    def above(scores: np.ndarray, share: float) -> np.ndarray:
        return scores > np.quantile(distinct_scores(scores[inside], parts[inside]), 1 - share)

    def standing(scores: np.ndarray) -> np.ndarray:
        among = partial(standing_among, scores, parts)
        return among(_grown(inside & ~above(scores, MOST_DOUBTED), inside, among))

    near, far = standing(ranking.near), standing(ranking.far)
    doubted = above(near, DOUBTED) | (np.maximum(near, far) > CALM)
    return doubted & above(np.maximum(near, far), MOST_DOUBTED), np.minimum(near, far)


def _grown(
    trusted: np.ndarray, among: np.ndarray, standings: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """A forward search: defects cannot widen a scale that grows outward from the calm images."""
    while (more := among & ~trusted & (standings(trusted) <= CALM)).any():
        trusted = trusted | more
    return trusted
