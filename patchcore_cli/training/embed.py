"""From training images to shards of their patches, on all cores or on a GPU."""

import logging
from collections.abc import Mapping, Sequence
from itertools import islice

import numpy as np

from patchcore_cli.cache import check_space
from patchcore_cli.errors import ImageError, PatchcoreError
from patchcore_cli.features.extractor import Embedding, Extractor
from patchcore_cli.features.runtime import embedder
from patchcore_cli.images.augment import Augmentation
from patchcore_cli.parallel import ThreadBudget, ordered_map
from patchcore_cli.progress import track
from patchcore_cli.store import container
from patchcore_cli.store.features import Features, Shard, ShardFile, shard_path
from patchcore_cli.training.run import Run
from patchcore_cli.training.survey import Photo

log = logging.getLogger(__name__)

SHARD_IMAGES = 16
SHARD_BYTES = 2**25


def plan_shards(
    photos: Mapping[int, Photo], extractor: Extractor, augmentation: Augmentation | None, key: str
) -> tuple[Shard, ...]:
    """A shard's key covers its images, their views and the extractor's `key`, so it can be kept."""
    views = augmentation.views if augmentation else 1
    image_bytes = views * len(extractor.cells) * extractor.width * 2
    each, numbers = int(np.clip(SHARD_BYTES // image_bytes, 1, SHARD_IMAGES)), tuple(photos)
    recipes = {
        number: [photo.digest, augmentation and augmentation.recipe(photo.digest)]
        for number, photo in photos.items()
    }
    return tuple(
        Shard(container.digest([key, [recipes[image] for image in images]]), images)
        for images in (numbers[at : at + each] for at in range(0, len(numbers), each))
    )


def write_shards(
    features: Features, photos: Mapping[int, Photo], augmentation: Augmentation | None, run: Run
) -> None:
    """Those of this rank that are not there yet."""
    extractor, mine = features.extractor, run.group.part_of(features.manifest.shards)
    missing = [shard for shard in mine if not features.has(shard)]
    todo = [photos[image] for shard in missing for image in shard.images]
    patches = sum(int(features.patches[list(shard.images)].sum()) for shard in missing)
    needed = patches * (2 * extractor.width + 3 * extractor.framing.cell**2)
    run.group.all_reduce(needed, lambda needs: check_space(features.path, sum(needs)))
    if len(missing) < len(mine):
        log.info("keeping %d finished shards", len(mine) - len(missing))
    threads = ThreadBudget(run.threads, len(todo))
    embed = embedder(extractor, run.backend.device, threads)

    def halved(canvas: np.ndarray) -> np.ndarray:
        patches = run.backend.numpy(embed(canvas))
        if not np.abs(patches).max() <= np.finfo(np.float16).max:
            raise ImageError("the network gave NaN or enormous features; check --weights")
        return patches.astype(np.float16)

    def views_of(photo: Photo) -> Sequence[Embedding]:
        try:
            pixels = photo.read()
            changes = [None, *(augmentation.changes(photo.digest) if augmentation else ())]
            return [extractor.embedding(extractor.prepare(pixels, c), halved) for c in changes]
        except ImageError as error:
            raise PatchcoreError(f"{photo.path}: {error}") from error

    embedded = ordered_map(views_of, todo, run.threads)
    embedded = track(embedded, len(todo), "Extracting features", run.progress)
    for shard in missing:
        file = ShardFile.of(list(islice(embedded, len(shard.images))))
        container.save(shard_path(features.path, shard.key), "shard", file, durable=False)
    next(embedded, None)  # Runs the stream to its end, which frees its threads.
