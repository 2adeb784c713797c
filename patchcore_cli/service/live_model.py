"""A detector that follows its model's file."""

import logging
import threading
from collections.abc import Callable
from pathlib import Path

from patchcore_cli.detector import Detector, Result
from patchcore_cli.errors import PatchcoreError, first_line
from patchcore_cli.files import version_of
from patchcore_cli.service.drift import Drift

log = logging.getLogger(__name__)


class LiveModel:
    def __init__(self, path: Path, open_detector: Callable[[Path], Detector]) -> None:
        self.path, self._open, self._lock = path, open_detector, threading.Lock()
        self._version = version_of(path)
        self.detector = self._ready()
        """A frame that has begun with one keeps it."""
        self.drift = Drift(self.detector)
        self.problem: str | None = None
        """Why the file is not the model in use."""

    @property
    def notices(self) -> list[str]:
        return [notice for notice in (self.problem, self.drift.notice) if notice]

    def refresh(self) -> None:
        """Take up the file if it has changed, and is a whole model."""
        if (version := version_of(self.path)) == self._version:
            return
        self._version = version
        try:
            detector = self._ready()
        except Exception as error:  # Nothing in a new file may stop the line.
            cause = error if isinstance(error, PatchcoreError) else first_line(error)
            self.problem = f"still judging with model {self.detector.model.digest}: {cause}"
            log.warning("%s", self.problem)
        else:
            self.detector, self.drift, self.problem = detector, Drift(detector), None
            log.info("now judging with model %s from %s", detector.model.digest, self.path)

    def note(self, result: Result) -> None:
        with self._lock:
            drift, before = self.drift, self.drift.notice
            drift.add(result)
            if drift.notice and not before:
                log.warning("%s: %s", self.path, drift.notice)
            elif before and not drift.notice:
                log.info("%s: the scores are back to normal", self.path)

    def _ready(self) -> Detector:
        detector = self._open(self.path)
        detector.warm_up()
        return detector
