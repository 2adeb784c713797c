"""Estimate the decision threshold from leave-one-out scores of normal images."""

import numpy as np

from patchcore_cli.errors import PatchcoreError

FEW = 7  # With this many parts or fewer, the margin for an unsure scale doubles the reach.
TAIL = 4  # With this many scores past it, their own quantile is all that counts.
GRID_STEPS = 100  # Rates at which the estimate is evaluated, for each expected exceedance.


def distinct_scores(scores: np.ndarray, parts: np.ndarray) -> np.ndarray:
    """One score for each distinct part, sorted. NaN marks an image that has none."""
    best = np.full(parts.max(initial=0) + 1, np.nan)
    np.fmax.at(best, parts, scores)
    return np.sort(best[np.isfinite(best)])


def one_each(parts: np.ndarray, among: np.ndarray | None = None) -> list[int]:
    """The first image of each part, `among` those for which that is true."""
    images = np.arange(len(parts)) if among is None else np.flatnonzero(among)
    return sorted(images[np.unique(parts[images], return_index=True)[1]].tolist())


def supported_rate(count: int) -> float:
    """The lowest false alarm rate that `count` distinct good images can vouch for."""
    return 1 / (count + 1)


def estimate_threshold(scores: np.ndarray, rate: float, min_scale: float) -> float:
    """The score that a fraction `rate` of new normal images exceeds. Non-increasing in `rate`.

    `scores` are sorted leave-one-out scores. With `TAIL` or more expected exceedances the result is
    the conformal quantile. With fewer, that quantile has a high variance, so it is blended with an
    extrapolation from the median and the 90th percentile, whose difference is at least `min_scale`.
    """
    count = len(scores)
    if count < 2:
        raise PatchcoreError(
            "one part cannot show how good parts vary; add other parts, or give --threshold"
        )
    exceedances = rate * count
    if exceedances >= TAIL:
        return float(_get_conformal_quantiles(scores, np.array(rate)))
    # The blend alone can rise with the rate, because the weight of the quantile does. The minimum
    # over all lower rates cannot.
    grid = np.arange(1, int(exceedances * GRID_STEPS + 1e-9) + 1) / GRID_STEPS
    rates = grid / count if len(grid) else np.array([rate])
    extrapolated = _extrapolate_quantiles(scores, rates, min_scale)
    weights = rates * count / TAIL
    blended = np.where(
        rates < supported_rate(count) - 1e-12,
        np.maximum(extrapolated, scores[-2]),
        weights * _get_conformal_quantiles(scores, rates) + (1 - weights) * extrapolated,
    )
    return float(max(blended.min(), _get_conformal_quantiles(scores, np.array(TAIL / count))))


def _get_conformal_quantiles(scores: np.ndarray, rates: np.ndarray) -> np.ndarray:
    ranks = np.ceil((len(scores) + 1) * (1 - rates) - 1e-9).astype(int)
    return scores[ranks.clip(1, len(scores)) - 1]


def _extrapolate_quantiles(scores: np.ndarray, rates: np.ndarray, min_scale: float) -> np.ndarray:
    """The tail has the shape measured on real sets, with a margin for a small sample."""
    median, upper_decile = np.quantile(scores, [0.5, 0.9]).tolist()
    log_ratios = np.log(0.1 / rates)
    deviations = 1 + 0.4 * log_ratios + 0.1 * log_ratios * np.abs(log_ratios)
    margin = 1 + min(1, FEW / len(scores))
    return median + deviations * margin * max(upper_decile - median, min_scale)


def from_labelled_scores(good: np.ndarray, bad: np.ndarray) -> float:
    """The level with the most recall less false alarm rate, midway between two scores."""
    values = np.unique(np.concatenate([good, bad]))
    levels = np.append((values[:-1] + values[1:]) / 2, values[-1])
    good_passed, bad_passed = (
        np.searchsorted(np.sort(s), levels, "right") / len(s) for s in (good, bad)
    )
    return float(levels[np.argmax(good_passed - bad_passed)])
