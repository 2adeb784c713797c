import itertools
import os

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.spatial.distance import cdist
from support import assert_greedy, plain_greedy, radius_of

from patchcore_cli import Config, PatchcoreError, greedy_k_center
from patchcore_cli.coreset import bounds, greedy, matrix, samplers
from patchcore_cli.coreset.points import sketch_matrix

METHODS = ["greedy", "random", "kmeans++", "kmeans", "minibatch"]


def lattice(most):
    """Few distinct coordinates, so that ties and duplicates abound."""
    shapes = st.tuples(st.integers(1, most), st.integers(1, 4))
    return arrays(float, shapes, elements=st.integers(-3, 3), fill=st.nothing())


def two_clouds(seed):
    random = np.random.default_rng(seed)
    return np.vstack([random.normal(0, 0.6, (400, 2)), random.normal(6, 0.3, (20, 2))])


@pytest.mark.parametrize("k", [1, 2, 700, 6000])
def test_the_picks_are_the_plain_loops(k):
    points = np.random.default_rng(0).normal(size=(6000, 8))
    order = greedy_k_center(points, k, seed=3).tolist()
    assert order == plain_greedy(points, k, order[0])


def test_float32_far_from_the_origin_and_spilled_to_disk(monkeypatch):
    monkeypatch.setattr(matrix, "IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(matrix, "WINDOW_BYTES", 10**6)
    monkeypatch.setattr(bounds, "BATCH", 3000)
    points = (np.random.default_rng(0).normal(size=(20_000, 64)) + 1000).astype(np.float32)
    assert_greedy(points, greedy_k_center(torch.from_numpy(points), 300).tolist(), 1e-3)


@given(lattice(60), st.data())
def test_ties_and_duplicates_in_small_rounds(points, data):
    k = data.draw(st.integers(1, len(points)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(greedy, "CANDIDATES", data.draw(st.integers(1, 5)))
        patch.setattr(bounds, "FIRST_REACH", 4 * greedy.CANDIDATES)
        patch.setenv("PATCHCORE_RUNTIME", data.draw(st.sampled_from(["", "torch"])))
        chosen = greedy.select(torch.from_numpy(points), k, seed=k)
    assert len(chosen.rows) == k
    assert_greedy(points, chosen.rows.tolist())
    assert chosen.radius == pytest.approx(radius_of(points, chosen.rows), abs=1e-6)


@given(lattice(9), st.integers(1, 4))
def test_within_twice_the_optimum(points, k):
    k = min(k, len(points))
    best = min(radius_of(points, rows) for rows in itertools.combinations(range(len(points)), k))
    assert radius_of(points, greedy_k_center(points, k)) <= 2 * best + 1e-9


def test_identical_points_are_each_chosen_once():
    assert sorted(greedy_k_center(np.ones((5000, 3)), 5000)) == list(range(5000))


def test_resuming_continues_the_same_order_and_stops_at_the_radius():
    points = torch.from_numpy(np.random.default_rng(1).normal(size=(3000, 4)))
    whole = greedy.select(points, 200)
    until = greedy.select(points, 150).radius + 1e-9
    resumed = greedy.select(points, 3000, given=points[whole.rows[:50]], until=until)
    assert resumed.rows.tolist() == whole.rows[50:150].tolist()


@pytest.mark.parametrize(
    ("points", "k"),
    [(np.ones((3, 2)), 0), (np.ones((3, 2)), 4), (np.ones(3), 1), (np.full((3, 2), np.nan), 1)],
)
def test_bad_points_are_refused(points, k):
    with pytest.raises(PatchcoreError):
        greedy_k_center(points, k)


def test_greedy_always_covers_the_small_cloud_and_random_often_does_not():
    def covers(method, seed):
        points = torch.from_numpy(two_clouds(seed))
        return samplers.sample(points, 20, Config(method=method, seed=seed)).rows.max() >= 400

    assert all(covers("greedy", seed) for seed in range(40))
    assert sum(not covers("random", seed) for seed in range(40)) >= 8


@pytest.mark.parametrize(
    "options",
    [*(["--method", m] for m in METHODS), ["--method", "kmeans", "--elkan", "--restarts", 2]],
)
def test_every_sampler_picks_real_rows_and_reports_their_coverage(cli, options):
    np.save("points.npy", points := two_clouds(0))
    outcome = cli("subsample", "points.npy", "--size", 20, "-o", "picked.npy", *options)
    rows = np.load("picked.npy")
    gaps = cdist(points, points[rows]).min(axis=1)
    assert len(set(rows)) == 20
    assert f"radius {gaps.max():.4g}, inertia {np.square(gaps).sum():.4g}" in outcome.err


@pytest.mark.parametrize("method", METHODS)
def test_samplers_make_up_the_number_from_duplicates(method):
    points = torch.eye(3).repeat(10, 1)
    assert len(set(samplers.sample(points, 8, Config(method=method)).rows)) == 8


def test_a_sampler_that_would_not_finish_names_one_that_would():
    with pytest.raises(PatchcoreError, match="--method greedy"):
        samplers.check_feasible(Config(method="kmeans"), 2_000_000, 20_000)


def test_wide_rows_are_projected_and_the_plot_is_drawn(cli):
    points = np.random.default_rng(0).normal(size=(200, 300))
    points[7] += 5
    np.save("points.npy", points)
    assert cli("subsample", "points.npy", "--ratio", "10%", "--plot", "plot.png").code == 0
    assert (len(np.load("picked.npy")), 7 in np.load("picked.npy")[:2]) == (20, True)
    assert os.path.getsize("plot.png") > 10_000
    np.save("ids.npy", [9, 5, 77])
    assert cli("subsample", "points.npy", "--size", 5).code == 0
    for theirs in ("points.npy", "ids.npy"):
        assert cli("subsample", "points.npy", "--size", 5, "-o", theirs).refused("exists")
    assert cli("subsample", "points.npy", "--size", 201).refused("201 of 200")


def test_the_sketch_of_a_patch_does_not_depend_on_how_the_axes_lie():
    random = torch.Generator().manual_seed(0)
    axes, turn = (torch.linalg.qr(torch.randn(n, 200, generator=random)).Q.T for n in (300, 200))
    patches = torch.randn(20, 300, generator=random)
    one, other = (patches @ a.T @ sketch_matrix(200, 0, a) for a in (axes, turn @ axes))
    torch.testing.assert_close(torch.pdist(one), torch.pdist(other), rtol=1e-3, atol=0)
