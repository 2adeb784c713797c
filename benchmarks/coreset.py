"""A 10% coreset of 214,016 x 128, beside the plain torch loop, on real patches from a folder."""

import sys
import tempfile

import torch
from measure import row, seconds

from patchcore_cli import extract, greedy_k_center, load_config
from patchcore_cli.training.choose import learn_projection, sketch_patches
from patchcore_cli.training.run import running

PLAIN_PICKS = 500


def plain(points: torch.Tensor, k: int, first: int) -> list[int]:
    """One matrix-vector product a pick."""
    norms = points.square().sum(1)
    gaps, order = torch.full_like(norms, torch.inf), [first]
    while len(order) < k:
        gaps = torch.minimum(gaps, norms - 2 * (points @ points[order[-1]]) + norms[order[-1]])
        order.append(int(gaps.argmax()))
    return order


def compare(name: str, points: torch.Tensor, plain_picks: int = PLAIN_PICKS) -> None:
    k, picks = len(points) // 10, {}
    ours = seconds(lambda: picks.update(ours=greedy_k_center(points, k).tolist()), 3)
    loop = seconds(lambda: picks.update(plain=plain(points, plain_picks, picks["ours"][0])))
    loop *= k / plain_picks
    # Near-ties may swap, so compare how far each run's picks leave the farthest point.
    radii = [torch.cdist(points, points[p[:plain_picks]]).amin(1).max() for p in picks.values()]
    torch.testing.assert_close(*radii, rtol=2e-3, atol=0)
    same = len(set(picks["ours"][:plain_picks]) & set(picks["plain"]))
    row(
        f"coreset, {name}, s; plain loop",
        ours,
        loop,
        loop / ours,
        f"{same} of {plain_picks} picks the same",
    )


def main() -> None:
    # ResNet-18 on anomalib's grid of 32 x 32 patches.
    config = load_config("fast").replace(layers=(2, 3), image_size=256, whiten=0, dimensions=None)
    with tempfile.TemporaryDirectory() as folder, running(config) as run:
        features = extract(sys.argv[1], folder, config)
        images = range(len(features.manifest.images))
        points = sketch_patches(features, learn_projection(features, config), images, run)[:]
    compare(f"{len(points):,} patches", points)
    compare("Gaussian noise", torch.randn(points.shape, generator=torch.Generator().manual_seed(0)))


if __name__ == "__main__":
    main()
