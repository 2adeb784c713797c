"""The samplers side by side, on a sample of the points small enough for all of them."""

from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import numpy as np
import torch

from patchcore_cli.config import Config, Sampler
from patchcore_cli.coreset.process_group import ONE_PROCESS
from patchcore_cli.coreset.samplers import Sample, sample, spread
from patchcore_cli.store.features import Features
from patchcore_cli.training.choose import learn_projection, sketch_patches
from patchcore_cli.training.run import running
from patchcore_cli.training.subsample import load_matrix

MOST_POINTS = 5000


@dataclass(frozen=True)
class Comparison:
    plane: np.ndarray
    """(n, 2): the points on their two main axes."""
    samples: dict[str, Sample]


def compare_samplers(source: Features | Path, k: int, config: Config) -> Comparison:
    with running(config.replace(device="cpu"), group=ONE_PROCESS) as run:
        if isinstance(source, Features):
            images = range(len(source.manifest.images))
            everything = sketch_patches(source, learn_projection(source, config), images, run)
        else:
            everything = load_matrix(source, run)
    points = spread(everything, MOST_POINTS)
    k = max(min(k, 20), k * len(points) // len(everything))
    plane = points
    if points.shape[1] > 2:
        plane = points @ torch.linalg.eigh(points.T.cov()).eigenvectors[:, [-1, -2]]
    samples = {m: sample(points, k, Config(method=m, seed=config.seed)) for m in get_args(Sampler)}
    return Comparison(np.pad(plane.numpy(), ((0, 0), (0, 2 - plane.shape[1]))), samples)
