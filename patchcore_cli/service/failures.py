"""Decide from the outcomes of recent frames whether the server is failing."""

import itertools
from collections import deque

MAX_CONSECUTIVE_FAILURES = 3
WINDOW_SIZE = 20  # Frames.
MAX_FAILURE_RUNS = 3  # Separate runs of failures within the window.
UNAUTHORIZED_STATUSES = (401, 403)


class FailureHistory:
    def __init__(self) -> None:
        self._consecutive_count = 0
        self._has_failed: deque[bool] = deque(maxlen=WINDOW_SIZE)
        self._last_cause = ""

    def add_outcome(self, status: int, cause: str | None) -> None:
        """Record the HTTP `status` of a frame, and the `cause` if that is not 200."""
        has_failed = status != 200
        self._consecutive_count = self._consecutive_count + 1 if has_failed else 0
        if has_failed:
            self._last_cause = f"HTTP {status}, {cause}"
        # With Basic authentication, a working client may get a 401 before every frame.
        if status not in UNAUTHORIZED_STATUSES:
            self._has_failed.append(has_failed)

    def get_error(self) -> str | None:
        """Describe an outage, which ends with the next frame that is scored."""
        if self._consecutive_count < MAX_CONSECUTIVE_FAILURES:
            return None
        return f"the last {self._consecutive_count:,} frames failed: {self._last_cause}"

    def get_warning(self) -> str | None:
        """Describe failures that are not an outage."""
        if self.get_error() or not self._has_failed:
            return None
        run_count = sum(has_failed for has_failed, _ in itertools.groupby(self._has_failed))
        if run_count < MAX_FAILURE_RUNS and not self._has_failed[-1]:
            return None
        return (
            f"{sum(self._has_failed)} of the last {len(self._has_failed)} frames failed: "
            f"{self._last_cause}"
        )
