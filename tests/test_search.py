import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from scipy.special import softmax
from support import ROOT

from patchcore_cli.checks.backend import Backend
from patchcore_cli.checks.bank import Bank, Projection
from patchcore_cli.checks.check import Query
from patchcore_cli.checks.cpu_backend import CpuBackend
from patchcore_cli.checks.distance import Distance
from patchcore_cli.checks.search import WIDE, Index
from patchcore_cli.checks.torch_backend import CpuTorchBackend, TorchBackend
from patchcore_cli.features.extractor import Embedding

ONE_LINE = SimpleNamespace(with_neighbours=lambda on: np.convolve(on, [1, 1, 1])[1:-1] > 0)


def query_of(patches, rows, backend, ignored=None, excluded=()):
    """Row i is from training image i."""
    width, sources = rows.shape[1], np.arange(len(rows))[:, None]
    identity = Projection(np.zeros(width, np.float32), np.eye(width, dtype=np.float32))
    index = Index(Bank(identity, rows, sources, 0, 0, 0), ONE_LINE, backend)
    ignored = np.zeros(len(patches), bool) if ignored is None else ignored
    return Query(index, Embedding(None, patches, ignored), -1, excluded)


def assert_exact(backend, patches, size, width, count, level, share):
    random = np.random.default_rng(patches)
    queries, rows = (
        (random.normal(size=(n, width)) / np.arange(1, width + 1) ** 0.7).astype(np.float16)
        for n in (patches, size)
    )
    excluded, ignored = random.random(size) < share, random.random(patches) < 0.2
    search = query_of(queries, rows, backend, ignored, np.flatnonzero(excluded)).search
    gaps = np.where(excluded, np.inf, cdist(queries, rows))
    gaps[ignored] = 0
    truth, (farthest, which) = gaps.min(axis=1), map(np.asarray, search.farthest(count))
    np.testing.assert_allclose(farthest, np.sort(truth)[::-1][:count], 1e-3)
    np.testing.assert_allclose(farthest, truth[which], 1e-3)
    distances = np.asarray(search.distances(level))
    given = ONE_LINE.with_neighbours(truth > 1.001 * level) | (distances > 0)
    np.testing.assert_allclose(distances[given], truth[given], 1e-3)
    everyone = np.arange(patches)
    np.testing.assert_allclose(gaps[everyone, np.asarray(search.rows(everyone))], truth, 1e-3)


@given(
    st.sampled_from([Backend(), TorchBackend("cpu")]),
    st.booleans(),
    st.tuples(
        st.integers(1, 80),
        st.integers(1, 3000),
        st.sampled_from([5, WIDE]),
        st.integers(1, 10),
        st.sampled_from([0, 1, np.inf]),
        st.sampled_from([0, 0.5, 1]),
    ),
)
def test_all_that_a_search_gives_out_is_exact(backend, prunes, case):
    backend.prunes = prunes
    assert_exact(backend, *case)


@given(
    st.sampled_from([Backend(), TorchBackend("cpu"), CpuBackend(), CpuTorchBackend()]),
    st.integers(1, 2000),
    st.integers(1, 9),
)
def test_the_neighbours_are_the_nearest_rows(backend, size, count):
    random = np.random.default_rng(size)
    queries, rows = (random.normal(size=(n, 6)).astype(np.float32) for n in (30, size))
    is_barred = np.arange(size) % 3 == 2 if size > 20 else np.zeros(size, bool)
    search = backend.searcher(backend.array(rows))
    found = np.asarray(search(backend.array(queries), np.flatnonzero(is_barred), count))
    gaps = cdist(queries, rows)
    gaps[:, is_barred] = np.inf
    np.testing.assert_allclose(np.take_along_axis(gaps, found, 1), np.sort(gaps)[:, :count], 1e-4)


@given(st.integers(300, 3000), st.sampled_from([1e-3, 1, 1e3]), st.sampled_from([0.02, 1]))
def test_a_rough_search_errs_by_no_more_than_rounding_the_points(size, scale, spread):
    """Even far from the origin, where the norms are thousands of times the distances."""
    random = np.random.default_rng(size)
    queries, rows = (scale * random.normal(1, spread, (n, 24)).astype("f4") for n in (30, size))
    barred, gaps = np.arange(0, size, 3), cdist(queries, rows)
    gaps[:, barred] = np.inf
    found = CpuBackend().searcher(rows, is_rough=True)(queries, barred, 8)
    assert all(len(set(each)) == 8 for each in found)
    rounding = 2**-8 * np.linalg.norm(queries, axis=1).max()
    np.testing.assert_allclose(
        np.take_along_axis(gaps, found, 1), np.sort(gaps)[:, :8], 0.01, rounding
    )


def test_the_search_is_exact_with_faiss_too():
    program = """
import sys, types
sys.modules["support"] = types.SimpleNamespace(ROOT=None)
no_torch = types.SimpleNamespace(TorchBackend=str, CpuTorchBackend=str)
sys.modules["patchcore_cli.checks.torch_backend"] = no_torch
from test_search import WIDE, CpuBackend, assert_exact
for width, share in ((5, 0), (WIDE, 0), (5, 0.5)):
    assert_exact(CpuBackend(), 40, 900, width, 3, 1, share)
assert "faiss" in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT / "tests", check=True)


@pytest.mark.parametrize("scale", [1, 1000])
def test_reweighting_is_equation_seven_and_does_not_overflow(scale):
    random = np.random.default_rng(0)
    rows, patches = ((scale * random.normal(size=(n, 4))).astype(np.float32) for n in (50, 9))
    gaps = cdist(patches, rows)
    worst = gaps.min(1).argmax()
    around = np.argsort(cdist(rows, rows)[gaps[worst].argmin()])[:9]
    expected = (1 - softmax(gaps[worst, around])[0]) * gaps[worst].min()
    score = Distance(1, True).run(query_of(patches, rows, Backend()))[0].score
    assert score == pytest.approx(expected, 1e-4, 1e-4)
