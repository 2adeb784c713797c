"""What the server has judged so far, for the operator's page and for Prometheus."""

import itertools
import secrets
import threading
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import numpy as np
import prometheus_client as prometheus

from patchcore_cli.detector import Inspection
from patchcore_cli.render import pictures
from patchcore_cli.render.records import Record
from patchcore_cli.service.failures import UNAUTHORIZED_STATUSES, FailureHistory
from patchcore_cli.service.live_model import LiveModel
from patchcore_cli.service.uploads import Uploads

SHOWN, RECENT = 12, 100  # Frames.
THUMBNAIL = 480
SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
SCORES = (0.7, 0.8, 0.85, 0.9, 0.95, 1, 1.1, 1.25, 1.5, 2)
ERROR_STATUSES = (400, 401, 403, 404, 405, 408, 413, 415, 422, 500, 503)


@dataclass(frozen=True, eq=False)
class _Shown:
    facts: dict[str, Any]
    canvas: np.ndarray | None
    """It is made into a picture only if somebody looks."""


class Monitor:
    def __init__(self, models: Mapping[str, LiveModel], uploads: Uploads) -> None:
        self._models, self._lock = models, threading.Lock()
        self._started, self._numbers = secrets.token_hex(4), itertools.count()
        self._shown: deque[_Shown] = deque(maxlen=SHOWN)
        self._counts = {name: Counter[str]() for name in models}
        self._recent = {name: deque[Record](maxlen=RECENT) for name in models}
        self._uploads = uploads
        self._error_responses = Counter[int]()
        # The key None is for frames whose URL selects no model.
        self._failures = {name: FailureHistory() for name in (None, *models)}
        self._registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self._registry)

        def metric(kind: Any, name: str, text: str, *labels: str, **more: Any) -> Any:
            return kind(f"patchcore_{name}", text, labels, registry=self._registry, **more)

        counter, gauge, histogram = prometheus.Counter, prometheus.Gauge, prometheus.Histogram
        self._frames = metric(counter, "frames", "Frames judged.", "model", "verdict")
        self._warnings = metric(counter, "warnings", "Camera warnings.", "model", "warning")
        self._seconds = metric(histogram, "seconds", "Time to judge.", "model", buckets=SECONDS)
        self._scores = metric(
            histogram, "score_ratio", "Score / threshold.", "model", buckets=SCORES
        )
        metric(gauge, "waiting", "Frames with no answer yet.").set_function(lambda: uploads.waiting)
        metric(gauge, "healthy", "0 while the status of /health is error.").set_function(
            lambda: self.get_health()["status"] != "error"
        )
        self._error_counter = metric(counter, "error_responses", "Error responses.", "status")
        for status in ERROR_STATUSES:  # Prometheus misses the first increment of a new series.
            self._error_counter.labels(status)
        drifting = metric(gauge, "drifting", "1 while passing parts score high.", "model")
        stale = metric(gauge, "stale", "1 while the model's file cannot be used.", "model")
        for name, live in models.items():
            drifting.labels(name).set_function(lambda live=live: bool(live.drift.notice))
            stale.labels(name).set_function(lambda live=live: bool(live.problem))
            for verdict in ("ok", "anomaly", "error"):
                self._frames.labels(name, verdict)

    def add_frame(
        self,
        name: str | None,
        record: Record,
        status: int,
        inspection: Inspection | None = None,
        seconds: float | None = None,
    ) -> None:
        """Record the response to a frame. `name` is the model in its URL, which may not exist."""
        if name not in self._models:
            name = next(iter(self._models)) if len(self._models) == 1 else None
        if status != 200:
            self.count_error_response(status)
        with self._lock:
            self._failures[name].add_outcome(status, record.get("error"))
            if status == 200:
                self._failures[None].add_outcome(status, None)
        if status in UNAUTHORIZED_STATUSES:  # Such a client must not alter the yield or the frames.
            return
        metadata = {"warnings": (), **record, "name": name, "at": f"{datetime.now():%H:%M:%S}"}
        metadata["status"] = status
        if inspection:
            self._scores.labels(name).observe(record["score"] / max(record["threshold"], 1e-9))
            metadata["view"] = inspection.map.extractor.framing.view(inspection.map.size)
        if seconds is not None:
            self._seconds.labels(name).observe(seconds)
        for warning in metadata["warnings"]:
            self._warnings.labels(name, warning).inc()
        with self._lock:
            metadata["key"] = f"{self._started}-{next(self._numbers)}"
            self._shown.appendleft(
                _Shown(metadata, inspection.query.canvas if inspection else None)
            )
            if name is not None:
                self._frames.labels(name, record["verdict"]).inc()
                self._counts[name][record["verdict"]] += 1
                self._recent[name].append(metadata)

    def count_error_response(self, status: int) -> None:
        self._error_counter.labels(status).inc()
        with self._lock:
            self._error_responses[status] += 1

    def metrics(self) -> bytes:
        return prometheus.generate_latest(self._registry)

    def get_health(self) -> dict[str, Any]:
        """Return the body of /health. Call it from the event loop, which owns the upload queue."""
        errors = [error] if (error := self._uploads.get_error()) else []
        notices = []
        with self._lock:
            models = {name: self._health_of(name) for name in self._models}
            error_responses = dict(sorted(self._error_responses.items()))
            for name, history in self._failures.items():
                prefix = "" if name is None else f"{name}: "
                if error := history.get_error():
                    errors.append(prefix + error)
                if warning := history.get_warning():
                    notices.append(prefix + warning)
        summary = {"status": "ok"}
        if errors:
            summary = {"status": "error", "verdict": "error", "error": "\n".join(errors)}
        elif notices or any(model["notices"] or model["warnings"] for model in models.values()):
            summary = {"status": "warning"}
        return {**summary, "notices": notices, "error_responses": error_responses, "models": models}

    def frames(self) -> list[dict[str, Any]]:
        """The last few, newest first."""
        with self._lock:
            return [shown.facts for shown in self._shown]

    def picture(self, key: str) -> bytes | None:
        with self._lock:
            canvas = next((s.canvas for s in self._shown if s.facts["key"] == key), None)
        return None if canvas is None else pictures.jpeg(pictures.shrink(canvas, THUMBNAIL))

    def _health_of(self, name: str) -> dict[str, Any]:
        live, counts, recent = self._models[name], self._counts[name], self._recent[name]
        last = list(recent)[-SHOWN:]
        return {
            "model": live.detector.model.digest,
            "threshold": live.detector.threshold,
            "counts": {verdict: counts[verdict] for verdict in ("ok", "anomaly", "error")},
            "yield": counts["ok"] / counts.total() if counts else None,
            "recent_yield": float(np.mean([r["verdict"] == "ok" for r in recent]))
            if recent
            else None,
            "warnings": sorted({warning for record in last for warning in record["warnings"]}),
            "notices": live.notices,
        }
