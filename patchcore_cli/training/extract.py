"""Step one: from a folder of good images to a folder of features."""

import logging
import math
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np

from patchcore_cli.cache import cache_folder, locked, path_key
from patchcore_cli.config import Config
from patchcore_cli.data.training_set import (
    discover_training_images,
    get_common_directory,
    resolve_training_sources,
)
from patchcore_cli.errors import PatchcoreError
from patchcore_cli.features.background import Background
from patchcore_cli.features.extractor import Extractor, blank_outside
from patchcore_cli.features.framing import Framing
from patchcore_cli.features.graph import graph_of
from patchcore_cli.features.network import describe
from patchcore_cli.features.weights import pretrained_network
from patchcore_cli.images.augment import Augmentation
from patchcore_cli.images.channels import is_mosaic
from patchcore_cli.images.decode import read_mask
from patchcore_cli.images.find import Paths, expand
from patchcore_cli.images.pixel_range import FULL_SCALE, MIN_LEVEL_COUNT, PixelRange
from patchcore_cli.images.video import locate
from patchcore_cli.progress import Progress, silent
from patchcore_cli.store import container
from patchcore_cli.store.features import Features, Manifest, check_features_output, extractor_path
from patchcore_cli.store.locations import Location
from patchcore_cli.store.records import TrainingImage, split
from patchcore_cli.training.embed import plan_shards, write_shards
from patchcore_cli.training.run import Run, running
from patchcore_cli.training.survey import Photo, parts_of, range_of, survey

log = logging.getLogger(__name__)

SAMPLES = 16  # Images that the background and the augmentation are judged from.
FORMAT_SAMPLE_SIZE = 5


def extract(
    data: Paths,
    output: str | os.PathLike[str] = "features",
    config: Config | None = None,
    progress: Progress = silent,
) -> Features:
    """Write the patches of the good images in `data` to `output`, keeping shards already there."""
    check_features_output(Path(output))
    with running(config or Config(), progress) as run, _extracted(data, Path(output), run) as done:
        return done


@contextmanager
def cached_features(
    data: Paths, run: Run, vetted: bool = False, apart: Sequence[Path] = ()
) -> Iterator[Features]:
    """Features in the cache folder. They stay if the work fails, for the next try to resume.

    `vetted` data is a list of files that are good whatever their names. The files in `apart`
    are not training images, wherever they lie.
    """
    sources = resolve_training_sources(data)
    folder = cache_folder() / "features" / path_key(get_common_directory(sources))
    with _extracted(sources, folder, run, vetted, apart) as features:
        yield features
        run.group.broadcast(lambda: shutil.rmtree(folder))


@contextmanager
def _extracted(
    data: Paths, output: Path, run: Run, vetted: bool = False, apart: Sequence[Path] = ()
) -> Iterator[Features]:
    """No other command writes to `output` meanwhile."""
    config, sources = run.config, resolve_training_sources(data)
    mask = None if config.roi in (None, "auto") else Path(str(config.roi))
    roi = read_mask(mask) if mask else None
    with nullcontext() if run.group.rank else locked(output):
        others = [file for file in (mask, *apart) if file]
        paths = sources if vetted else discover_training_images(sources, config.keep, others)
        photos = survey(paths, roi, run)
        folder = Location(str(get_common_directory(sources).resolve()))
        features, augmentation = run.group.broadcast(
            lambda: _plan(folder, photos, roi, output, run)
        )
        write_shards(features, dict(enumerate(photos)), augmentation, run)
        run.group.broadcast(features.commit)
        yield features


def _plan(
    folder: Location, photos: list[Photo], roi: np.ndarray | None, output: Path, run: Run
) -> tuple[Features, Augmentation]:
    config = run.config
    vouched = _vouched(config.keep, photos)
    extractor = _build_extractor(photos, roi, config)
    parts = parts_of(photos, run.threads)
    distinct = [photos[part] for part in sorted(set(parts))]
    canvases = [
        extractor.prepare(photo.read()) for photo in distinct[:: math.ceil(len(distinct) / SAMPLES)]
    ]
    if config.roi == "auto":
        extractor = replace(extractor, background=Background.learn(canvases, config.seed))
        if extractor.background is None:
            log.warning(
                "--roi auto found no part on a background, so whole images are inspected; "
                "give --roi a mask to inspect less"
            )
    augmentation = Augmentation.plan(
        config, [p.digest for p in distinct], extractor.framing.tiles, canvases
    )
    key = container.digest(*split(extractor))
    container.save(extractor_path(output, key), "extractor", extractor)
    views = tuple(augmentation.views_of(photo.digest) for photo in photos)
    shards = plan_shards(dict(enumerate(photos)), extractor, augmentation, key)
    images = tuple(
        TrainingImage(photo.location, photo.digest, part, photo.path.resolve() in vouched)
        for photo, part in zip(photos, parts, strict=True)
    )
    digest = container.digest([shards, [(image.part, image.vouched) for image in images]])
    manifest = Manifest(config.recipe(), folder, images, key, views, True, shards, digest)
    return Features(output, manifest, extractor), augmentation


def _build_extractor(photos: Sequence[Photo], roi: np.ndarray | None, config: Config) -> Extractor:
    architecture = describe(config)
    framing = Framing.plan(
        [photo.size for photo in photos], config, architecture.cell, architecture.step
    )
    low, high = framing.aspects
    if roi is not None and not low <= roi.shape[1] / roi.shape[0] <= high:
        raise PatchcoreError(
            f"the mask {config.roi} has another shape than the images; draw it over one"
        )
    pixel_range = range_of(photos)
    _check_pixel_format(photos, pixel_range, roi, config)
    network = pretrained_network(architecture, framing.tile, config.weights)
    graph = graph_of(network, framing.tile)
    bayer = None if config.bayer == "mono" else config.bayer
    extractor = Extractor(
        architecture, framing, pixel_range, network.weights(), graph, roi, bayer=bayer
    )
    if not len(extractor.cells):
        raise PatchcoreError(
            f"the mask {config.roi} leaves nothing to inspect; paint the part white"
        )
    return extractor


def _check_pixel_format(
    images: Sequence[Photo], pixel_range: PixelRange, roi: np.ndarray | None, config: Config
) -> None:
    """Refuse training images whose color or contrast the network would not receive."""
    sample = images[:: math.ceil(len(images) / FORMAT_SAMPLE_SIZE)]
    low_contrast = []
    for image in sample:
        pixels = image.read()
        if config.bayer is None and is_mosaic(pixels):
            raise PatchcoreError(
                f"{image.path} is a raw color mosaic, and read as grayscale it would hide color "
                "defects; pass the sensor's pattern, such as --bayer rggb, or --bayer mono if the "
                "sensor has no color filter"
            )
        if pixels.dtype != np.uint8 and pixel_range.is_contrast_lost(blank_outside(roi, pixels)):
            low_contrast.append(image)
    if len(low_contrast) > len(sample) / 2:
        full_scale = FULL_SCALE[low_contrast[0].dtype]
        raise PatchcoreError(
            f"{low_contrast[0].path} would keep fewer than {MIN_LEVEL_COUNT} gray levels, because "
            f"the training images span {pixel_range.black * full_scale:g} to "
            f"{pixel_range.white * full_scale:g}; exclude areas with other values with --roi, or "
            "save all images with the same bit depth and offset"
        )


def _vouched(keep: Sequence[str], photos: Sequence[Photo]) -> set[Path]:
    """A video stands for all its frames."""
    vouched = {Path(path).resolve() for path in expand(keep)}
    names = [{photo.path.resolve(), locate(photo.path)[0].resolve()} for photo in photos]
    if strangers := vouched.difference(*names):
        raise PatchcoreError(f"--keep {min(strangers)} is not among the training images")
    return {photo.path.resolve() for photo, own in zip(photos, names, strict=True) if own & vouched}
