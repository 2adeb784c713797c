"""The ways to choose a bank, and how well each covers the points."""

import warnings
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from patchcore_cli.config import MAX_BANK_ROWS, Config
from patchcore_cli.coreset import greedy
from patchcore_cli.coreset.distances import nearest
from patchcore_cli.coreset.matrix import Matrix, blocks_of
from patchcore_cli.coreset.process_group import ONE_PROCESS, ProcessGroup
from patchcore_cli.errors import PatchcoreError
from patchcore_cli.progress import Progress, silent

# Points times centres times restarts that take some minutes on two cores.
MOST_WORK = {"kmeans++": 1e9, "kmeans": 1e9, "minibatch": 1e10}
MOST_ELKAN_BOUNDS = 2.5e8  # It keeps a float for every pair of point and centre.
INERTIA_PROBES = 8192
BLOCK_ROWS = 2**17


@dataclass(frozen=True)
class Sample:
    rows: np.ndarray
    radius: float
    """The largest distance from a point to its nearest chosen one."""
    inertia: float
    """The sum of the squares of those distances."""


def bank_size(config: Config, points: int) -> int:
    size = (
        max(1, int(points * config.ratio + 1e-9))
        if config.ratio
        else config.size or config.max_size
    )
    if min(size, points) > MAX_BANK_ROWS:
        raise PatchcoreError(f"a bank may have {MAX_BANK_ROWS:,} rows, not {size:,}; lower --ratio")
    return min(size, points)


def check_feasible(config: Config, points: int, k: int, group: ProcessGroup = ONE_PROCESS) -> None:
    method = config.method
    if (config.elkan and method != "kmeans") or (
        config.restarts > 1 and method not in ("kmeans", "minibatch")
    ):
        raise PatchcoreError("restarts are for --method kmeans or minibatch, and elkan for kmeans")
    if method in MOST_WORK and group.size > 1:
        raise PatchcoreError(f"{method} runs in one process only; use --method greedy")
    work = points * k * config.restarts
    if work > MOST_WORK.get(method, np.inf) or (config.elkan and points * k > MOST_ELKAN_BOUNDS):
        other = "minibatch or greedy" if work <= MOST_WORK["minibatch"] else "greedy"
        raise PatchcoreError(
            f"{method} would not finish choosing {k:,} of {points:,} points; "
            f"use --method {other}, or a smaller --size"
        )


def sample(
    points: Matrix,
    k: int,
    config: Config,
    group: ProcessGroup = ONE_PROCESS,
    progress: Progress = silent,
) -> Sample:
    """Choose `k` distinct rows of the group's points. `points` is this rank's share."""
    counts = group.all_gather([len(points)])
    check_feasible(config, sum(counts), k, group)
    radius = None
    if config.method == "greedy":
        selection = greedy.select(points, k, config.seed, group=group, progress=progress)
        rows, radius = selection.rows, selection.radius
    elif config.method == "random":
        rows = np.random.default_rng(config.seed).choice(sum(counts), k, replace=False)
    else:
        rows = _k_means(points[:], k, config)
    local = rows - sum(counts[: group.rank])
    mine = points[local[(local >= 0) & (local < len(points))]].cpu()
    centres = torch.cat(group.all_gather([mine])).to(points.device)
    # Greedy knows its radius, and exact inertia would cost it more than the choosing did.
    probes = points if radius is None else spread(points, INERTIA_PROBES // group.size)
    largest = total = 0.0
    for block in blocks_of(probes, BLOCK_ROWS):
        squares = nearest(block, centres)[0].double()
        largest = max(largest, float(squares.max()))
        total += float(squares.sum()) * len(points) / len(probes)
    radius = group.all_reduce(largest, max) ** 0.5 if radius is None else radius
    return Sample(rows, radius, group.all_reduce(total, sum))


def spread(points: Matrix, count: int) -> Tensor:
    """At most `count` of the points, at random and in their order."""
    rows = np.random.default_rng(0).choice(len(points), min(count, len(points)), replace=False)
    return points[np.sort(rows)]


def _k_means(points: Tensor, k: int, config: Config) -> np.ndarray:
    from sklearn.cluster import KMeans, MiniBatchKMeans, kmeans_plusplus

    data, seed = points.cpu().numpy(), config.seed
    with warnings.catch_warnings(action="ignore"):  # Fewer distinct points than centres.
        if config.method == "kmeans++":
            centroids = kmeans_plusplus(data, k, random_state=seed, n_local_trials=1)[0]
        elif config.method == "kmeans":
            algorithm = "elkan" if config.elkan else "lloyd"
            model = KMeans(
                k, n_init=config.restarts, max_iter=50, algorithm=algorithm, random_state=seed
            )
            centroids = model.fit(data).cluster_centers_
        else:
            model = MiniBatchKMeans(
                k,
                init="random" if k > 1000 else "k-means++",
                n_init=config.restarts,
                batch_size=max(1024, k),
                max_iter=10,
                compute_labels=False,
                random_state=seed,
            )
            centroids = model.fit(data).cluster_centers_
    # Rows must be real patches. Where centroids share their nearest, greedy makes up the number.
    rows = nearest(torch.from_numpy(centroids).to(points), points)[1].unique().cpu().numpy()
    if len(rows) < k:
        others = np.setdiff1d(np.arange(len(points)), rows)
        extra = greedy.select(points[others], k - len(rows), given=points[rows]).rows
        rows = np.concatenate([rows, others[extra]])
    return rows
