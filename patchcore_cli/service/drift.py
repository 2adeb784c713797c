"""Noticing that passing parts score higher than they did, before they begin to fail."""

from collections import deque

import numpy as np

from patchcore_cli.detector import Detector, Result

WINDOW = 40  # Passing parts.
RISEN, SETTLED = 0.4, 0.25  # Of the way from a usual training image's score to the threshold.


class Drift:
    def __init__(self, detector: Detector) -> None:
        calibration = detector.model.calibration
        known = calibration.counted[np.isfinite(calibration.counted)]
        self._usual = float(np.median(known)) if len(known) else np.inf
        self._threshold = detector.threshold
        self._scores: deque[float] = deque(maxlen=WINDOW)
        self.notice: str | None = None
        """For as long as the rise lasts."""

    def add(self, result: Result) -> None:
        if result.verdict != "ok" or result.score is None or self._usual >= self._threshold:
            return
        self._scores.append(result.score)
        now = float(np.median(self._scores))
        rise = (now - self._usual) / (self._threshold - self._usual)
        if len(self._scores) < WINDOW or rise < (SETTLED if self.notice else RISEN):
            self.notice = None
        else:
            self.notice = (
                f"scores have drifted up: passing parts now score about {now:.3g}, where good ones "
                f"had {self._usual:.3g} and the threshold is {self._threshold:.3g}; check the "
                "lens, the light and the parts"
            )
