"""One self-contained HTML page about a batch of images."""

import base64
import math
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2
import numpy as np

from patchcore_cli.analysis.evaluate import Evaluation, Scored, summarise
from patchcore_cli.analysis.explain import explain
from patchcore_cli.analysis.overlap import TrainingSet
from patchcore_cli.config import Config
from patchcore_cli.data.discovery import Sample
from patchcore_cli.data.layouts import infer_label
from patchcore_cli.data.tables import checksum_cell
from patchcore_cli.defects import contrasted, describe
from patchcore_cli.detector import Detector, Inspection, Result
from patchcore_cli.features.framing import Size, size_of
from patchcore_cli.files import check_signed, signature, write_signed
from patchcore_cli.images.decode import file_digest, read_bytes
from patchcore_cli.images.video import locate, with_addresses
from patchcore_cli.progress import Progress, silent, track
from patchcore_cli.render import heatmaps, panels, pictures
from patchcore_cli.render.charts import Histogram, Periods
from patchcore_cli.store.model import Model
from patchcore_cli.text import printable

THUMBNAIL, LEAST_SIDE, MOST_SIDE = 256, 384, 1024
PIXELS = 300_000_000  # In all the photos together, which keeps a long report quick to open.
FEWEST_TO_CLUSTER = 6


@dataclass(frozen=True, eq=False)
class _Card:
    views: dict[str, str]
    descriptor: np.ndarray | None
    sample: Sample | None
    """Its label, if its folder gives one."""
    trained_on: bool
    size: Size
    time: float
    digest: str


def write_report(
    detector: Detector,
    images: Iterable[str | Path],
    path: Path,
    config: Config,
    title: str,
    update_command: str,
    progress: Progress = silent,
) -> list[Result]:
    check_signed(path, "report")
    paths, model = with_addresses(images, detector.every), detector.model
    side = int(np.clip(math.sqrt(PIXELS / max(1, len(paths))), LEAST_SIDE, MOST_SIDE))
    inspected = detector.inspect_many(paths, partial(_card, model, TrainingSet(model), side))
    found = list(track(inspected, len(paths), "Scoring", progress))
    judged = [(result, card) for result, card in found if card]
    periods = Periods.of([c.time for _, c in judged], [r.verdict == "ok" for r, _ in judged])
    found.sort(key=lambda pair: _urgency(*pair))
    results = [result for result, _ in found]
    clusters = _clusters([card for _, card in found], config)
    histogram = Histogram.of([r.score for r in results if r.score is not None], detector.threshold)
    cards = [
        _record(result, card, histogram, path.parent) | {"cluster": clusters.get(index)}
        for index, (result, card) in enumerate(found)
    ]
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    page = templates.get_template("report.html").render(
        signature=signature("report"),
        title=printable(title),
        date=f"{datetime.now():%Y-%m-%d %H:%M}",
        model=printable(Path(model.file).name),
        digest=model.digest,
        update_command=update_command,
        kinds=list(map(printable, model.labels.kinds if model.labels else ())),
        threshold=detector.threshold,
        counts={
            verdict: sum(r.verdict == verdict for r in results)
            for verdict in ("anomaly", "ok", "error")
        },
        histogram=histogram,
        periods=periods,
        reasons=Counter(result.reason for result in results if result.reason).most_common(),
        evaluation=_evaluation(found, detector),
        printable=printable,
        clustered=bool(clusters),
        cards=cards,
    )
    write_signed(path, page.encode(), "report")
    return results


def _truth(card: _Card | None) -> str | None:
    if card is None or card.sample is None:
        return None
    return "good" if card.sample.label.is_normal else "defective"


def _urgency(result: Result, card: _Card | None) -> tuple[int, float]:
    """Misses, false alarms, errors, and then the rest by falling score."""
    ranks = {("ok", "defective"): 0, ("anomaly", "good"): 1, ("error", None): 2}
    return ranks.get((result.verdict, _truth(card)), 3), -(result.score or 0)


def _record(
    result: Result, card: _Card | None, histogram: Histogram, folder: Path
) -> dict[str, Any]:
    notes = (
        result.error,
        result.reason,
        result.defect_type,
        *result.warnings,
        result.group and f"group {result.group}",
    )
    return {
        "path": printable(result.path),
        "file": result.path,
        "checksum": card and checksum_cell(card.digest),
        "link": _link(locate(Path(str(result.path)))[0], folder),
        "verdict": result.verdict,
        "truth": _truth(card),
        "score": result.score,
        "bar": None if result.score is None else histogram.bar_of(result.score),
        "note": printable(", ".join(filter(None, notes))),
        "boxes": [region.box for region in result.regions],
        "size": card and card.size,
        "views": card.views if card else {},
    }


def _link(file: Path, folder: Path) -> str | None:
    """From a page in `folder`. It names no folder that the user did not, as pages get sent on."""
    if file.resolve().is_relative_to(folder.resolve()):
        below = file.resolve().relative_to(folder.resolve())
        return "./" + "/".join(quote(os.fsencode(name)) for name in below.parts)
    return file.as_uri().replace("file:///", "file:/") if file.is_absolute() else None


def _card(model: Model, training: TrainingSet, side: int, inspection: Inspection) -> _Card:
    photo = pictures.shrink(pictures.to_rgb(inspection.pixels, model.extractor), side)
    small, path = (
        pictures.shrink(photo, max(THUMBNAIL, side // 2)),
        Path(str(inspection.result.path)),
    )
    small_map = replace(inspection.map, size=size_of(small))
    views = {
        "photo": photo,
        "heatmap": heatmaps.overlay(small, small_map, model.calibration.threshold.value),
    }
    descriptor = None
    if inspection.result.regions:
        worst = explain(inspection, model).regions[0]
        views["explanation"] = panels.contact_sheet(
            panels.side_by_side(inspection, worst, model), 2
        )
        descriptor = describe(inspection.query, inspection.map)
    label = infer_label(path)
    sample = Sample(path, label) if label else None
    return _Card(
        {name: base64.b64encode(pictures.jpeg(view)).decode() for name, view in views.items()},
        descriptor,
        sample,
        sample is not None and training.holds(inspection, sample.label.is_normal),
        inspection.map.size,
        locate(path)[0].stat().st_mtime,
        file_digest(read_bytes(path)),
    )


def _clusters(cards: Sequence[_Card | None], config: Config) -> dict[int, int]:
    flagged = {
        i: card.descriptor for i, card in enumerate(cards) if card and card.descriptor is not None
    }
    if len(flagged) < max(FEWEST_TO_CLUSTER, config.clusters or 0):
        return {}
    from patchcore_cli.analysis.cluster import MOST_IMAGES, group

    if len(flagged) > MOST_IMAGES.get(config.cluster_method, np.inf):
        config = config.replace(cluster_method="minibatch", cluster_radius=None)
    return dict(
        zip(
            flagged,
            group(contrasted(np.array(list(flagged.values()))), config).labels.tolist(),
            strict=True,
        )
    )


def _evaluation(
    found: Sequence[tuple[Result, _Card | None]], detector: Detector
) -> Evaluation | None:
    judged = [(result.score, card.sample) for result, card in found if card and not card.trained_on]
    samples = [sample for _, sample in judged if sample]
    if len(samples) < len(judged) or len({sample.label.is_normal for sample in samples}) < 2:
        return None
    scored = Scored(
        samples,
        np.array([score for score, _ in judged]),
        trained_on=sum(card.trained_on for _, card in found if card),
    )
    return summarise(scored, detector.threshold_record)
