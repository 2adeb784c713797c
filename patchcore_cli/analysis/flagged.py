"""Scoring a batch of images and describing their defects, for `cluster` and `label`."""

import logging
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from patchcore_cli.defects import describe
from patchcore_cli.detector import Detector, Inspection, Result
from patchcore_cli.images.decode import file_digest, read_bytes
from patchcore_cli.images.video import with_addresses
from patchcore_cli.progress import Progress, track

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Defect:
    path: str
    digest: str
    descriptor: np.ndarray
    picture: bytes


def describe_images(
    detector: Detector,
    images: Iterable[str | Path],
    progress: Progress,
    everything: bool = False,
    also: Collection[str] = (),
    draw: Callable[[Inspection], bytes] = lambda _: b"",
) -> tuple[list[Defect], list[Result]]:
    """The defects of the flagged images, or of `everything`; and the results of all.

    The images in `also` are described even if they pass.
    """

    def use(inspection: Inspection) -> Defect | None:
        path = str(inspection.result.path)
        if not (inspection.result.regions or everything or path in also):
            return None
        descriptor = describe(inspection.query, inspection.map)
        return Defect(path, file_digest(read_bytes(Path(path))), descriptor, draw(inspection))

    paths = with_addresses(images, detector.every)
    found = list(track(detector.inspect_many(paths, use), len(paths), "Scoring", progress))
    for result, _ in found:
        if result.error:
            log.error("%s: %s", result.path, result.error)
    return [defect for _, defect in found if defect], [result for result, _ in found]


def descriptors(defects: Iterable[Defect]) -> np.ndarray:
    return np.array([defect.descriptor for defect in defects])
