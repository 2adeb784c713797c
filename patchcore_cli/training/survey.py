"""A first look at every training image, so that bad ones are named before the long work."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from patchcore_cli.errors import ImageError, PatchcoreError
from patchcore_cli.features.extractor import blank_outside
from patchcore_cli.features.framing import Size, size_of
from patchcore_cli.images.decode import file_digest, read_bytes, read_image
from patchcore_cli.images.duplicates import same_parts, thumbnail
from patchcore_cli.images.pixel_range import FULL_SCALE, PixelRange, measure_range
from patchcore_cli.images.video import locate, with_addresses
from patchcore_cli.parallel import ordered_map
from patchcore_cli.progress import track
from patchcore_cli.store.locations import Location
from patchcore_cli.training.run import Run

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Photo:
    path: Path
    digest: str
    size: Size
    dtype: str
    extremes: tuple[float, float]
    """As shares of the sample type's full scale."""
    thumbnail: np.ndarray

    @property
    def location(self) -> Location:
        return Location(os.path.abspath(self.path))

    def read(self) -> np.ndarray:
        data = read_bytes(self.path)
        if file_digest(data) != self.digest:
            raise ImageError("changed while it was being used; run the command again")
        return read_image(data)


def survey(paths: Sequence[Path], roi: np.ndarray | None, run: Run) -> list[Photo]:
    config, paths = run.config, with_addresses(paths, run.config.every)

    def look(path: Path) -> Photo | str:
        try:
            data = read_bytes(path)
            pixels = blank_outside(roi, read_image(data))
        except ImageError as error:
            return f"{path}: {error}"
        dtype = pixels.dtype.name
        extremes = measure_range(pixels)
        if dtype != "uint8":  # Masked and dead pixels would take the thumbnail's contrast.
            low, high = (FULL_SCALE[dtype] * extreme for extreme in extremes)
            pixels = pixels.astype(np.float32).clip(low, high)
        return Photo(path, file_digest(data), size_of(pixels), dtype, extremes, thumbnail(pixels))

    mine = run.group.part_of(paths)
    looks = ordered_map(look, mine, run.threads)
    found = run.group.all_gather(list(track(looks, len(mine), "Checking images", run.progress)))
    photos = [photo for photo in found if isinstance(photo, Photo)]
    problems = [problem for problem in found if isinstance(problem, str)]
    if odd := _of_another_range(photos):
        problems += [f"{photo.path}: has another range of values than the rest" for photo in odd]
        photos = [photo for photo in photos if photo not in odd]
    for problem in problems:
        log.warning("%s%s", "skipped " if config.skip_bad else "", problem)
    if not photos or (problems and not config.skip_bad):
        remedy = "mend or remove them" + (", or pass --skip-bad" if photos else "")
        raise PatchcoreError(f"{len(problems)} of {len(paths)} images cannot be used; {remedy}")
    return photos


def range_of(photos: Sequence[Photo]) -> PixelRange:
    return PixelRange.of([photo.extremes for photo in photos], (photo.dtype for photo in photos))


def parts_of(photos: Sequence[Photo], threads: int) -> list[int]:
    places = [locate(photo.path) for photo in photos]
    videos: dict[Path, list[int]] = {}
    for number, (file, frame) in enumerate(places):
        if frame is not None:
            videos.setdefault(file, []).append(number)
    thumbnails, digests = [each.thumbnail for each in photos], [each.digest for each in photos]
    return same_parts(thumbnails, digests, threads, videos.values())


def _of_another_range(photos: Sequence[Photo]) -> list[Photo]:
    """Such as 12-bit data among 16-bit, whose peak is a sixteenth of the others'."""
    if all(photo.dtype == "uint8" for photo in photos):
        return []
    peaks = {photo: max(map(abs, photo.extremes)) for photo in photos}
    usual = sorted(photos, key=peaks.__getitem__)[len(photos) // 2]
    deep = [photo for photo in photos if not photo.dtype == usual.dtype == "uint8"]
    return [photo for photo in deep if not peaks[usual] / 10 <= peaks[photo] <= peaks[usual] * 10]
