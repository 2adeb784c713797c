"""AUROC, average precision and AUPRO, all from counts at each score."""

from dataclasses import dataclass

import cv2
import numpy as np

BINS = 2**16
PRO_LIMIT = 0.3


@dataclass(frozen=True)
class Counts:
    """How many good and how many bad cases there are at each of a rising series of scores."""

    good: np.ndarray
    bad: np.ndarray

    @classmethod
    def of(cls, good: np.ndarray, bad: np.ndarray) -> "Counts":
        values, ranks = np.unique(np.concatenate([good, bad]), return_inverse=True)
        return cls(
            *(np.bincount(part, minlength=len(values)) for part in np.split(ranks, [len(good)]))
        )

    def curve(self) -> tuple[np.ndarray, np.ndarray]:
        """False and true positive rates, as the threshold falls."""
        false, true = (np.append(0, np.cumsum(n[::-1])) / n.sum() for n in (self.good, self.bad))
        return false, true

    def area(self, limit: float = 1.0) -> float:
        """The mean height of the curve up to the false positive rate `limit`."""
        false, true = self.curve()
        end = int(np.searchsorted(false, limit))
        last = np.interp(limit, false[end - 1 : end + 1], true[end - 1 : end + 1])
        return float(
            np.trapezoid(np.append(true[:end], last), np.append(false[:end], limit)) / limit
        )

    def average_precision(self) -> float:
        bad, flagged = self.bad[::-1], np.cumsum((self.good + self.bad)[::-1])
        return float(np.sum(bad * np.cumsum(bad) / np.maximum(flagged, 1)) / bad.sum())


def pixel_counts(heatmap: np.ndarray, mask: np.ndarray, scale: float) -> np.ndarray:
    """(3, BINS) histograms to sum over images: good pixels, bad pixels, and shares of regions.

    Scores are binned by s / (s + scale), which keeps their order and has room for any of them.
    """
    bins = (heatmap / (heatmap + scale) * (BINS - 1)).astype(np.uint16)
    _, labels, stats, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8), connectivity=8)
    bad = np.bincount(bins[mask], minlength=BINS)
    shares = np.bincount(bins[mask], 1 / stats[labels[mask], cv2.CC_STAT_AREA], BINS)
    return np.stack([np.bincount(bins.ravel(), minlength=BINS) - bad, bad, shares])


def pixel_metrics(counts: np.ndarray) -> tuple[float, float]:
    """Pixel AUROC and AUPRO."""
    good, bad, shares = counts
    return Counts(good, bad).area(), Counts(good, shares).area(PRO_LIMIT)
