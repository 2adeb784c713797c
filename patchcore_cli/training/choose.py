"""Choosing a bank from features that need not fit in memory."""

import math
from collections.abc import Collection
from dataclasses import replace

import numpy as np
import torch

from patchcore_cli.checks.bank import Bank, Projection
from patchcore_cli.config import Config
from patchcore_cli.coreset import samplers
from patchcore_cli.coreset.matrix import Matrix, from_blocks
from patchcore_cli.coreset.points import sketch_matrix
from patchcore_cli.progress import track
from patchcore_cli.store.features import Features
from patchcore_cli.training.run import Run

SAMPLE_PATCHES = 30_000
SAMPLE_SHARDS = 32
VARIANCE_FLOOR = 0.01  # Of the mean variance, so that whitening does not blow up mere rounding.


def learn_projection(features: Features, config: Config) -> Projection:
    """Onto the main axes, with their variances partly evened out."""
    shards = features.manifest.shards[:: math.ceil(len(features.manifest.shards) / SAMPLE_SHARDS)]
    share = SAMPLE_PATCHES / sum(features.patches[list(shard.images)].sum() for shard in shards)
    random = np.random.default_rng(config.seed)
    parts = [views.flat[random.random(len(views.flat)) < share] for views in features.read(shards)]
    sample = torch.from_numpy(np.concatenate(parts)).float()
    mean = sample.mean(0)
    sample -= mean
    variances, axes = torch.linalg.eigh((sample.T @ sample).double() / len(sample))
    variances, axes = variances.flip(0).clamp_min(0), axes.flip(1)
    scales = (variances + VARIANCE_FLOOR * variances.mean() + 1e-12) ** (-config.whiten / 2)
    axes = (axes * scales).T[: config.dimensions]
    return Projection(mean.numpy(), axes.float().contiguous().numpy())


def sketch_patches(
    features: Features, projection: Projection, images: Collection[int], run: Run
) -> Matrix:
    """This rank's patches of those `images` in at most 128 columns, in which the bank is chosen."""
    axes = torch.tensor(projection.axes)
    if (sketch := sketch_matrix(len(axes), run.config.seed, axes)) is not None:
        projection = replace(projection, axes=(sketch.T @ axes).numpy())
    project, (numbers, mine) = run.backend.load(projection).apply, run.read(features, images)
    tracked = track(mine, len(numbers), "Reading features", run.progress)
    blocks = (project(views.flat, run.backend) for views in tracked)
    shape = (int(features.patches[numbers].sum()), len(projection.axes))
    return from_blocks(blocks, shape, torch.float32, run.backend.device)


def choose_bank(
    features: Features, projection: Projection, run: Run, left_out: Collection[int] = ()
) -> Bank:
    images = [i for i in range(len(features.manifest.images)) if i not in left_out]
    starts, cells = np.append(0, features.patches[images].cumsum()), features.extractor.cells
    size = samplers.bank_size(run.config, int(starts[-1]))
    points = sketch_patches(features, projection, images, run)
    chosen = samplers.sample(points, size, run.config, run.group, run.progress)
    del points
    place = starts.searchsorted(chosen.rows, "right") - 1
    image, patch = np.array(images)[place], chosen.rows - starts[place]
    project, found = run.backend.load(projection).apply, []
    for views in run.read(features, images)[1]:
        places = np.flatnonzero(image == views.image)
        found.append((places, project(views.flat[patch[places]], run.backend).half().cpu().numpy()))
    rows = np.empty((size, len(projection.axes)), np.float16)
    for places, vectors in run.group.all_gather(found):
        rows[places] = vectors
    sources = np.stack([image, patch // len(cells), cells[patch % len(cells)]], 1).astype(np.int32)
    return Bank(projection, rows, sources, int(starts[-1]), chosen.radius, chosen.inertia)
