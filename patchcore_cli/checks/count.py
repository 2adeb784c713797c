"""A piece too many or too few among pieces that lie anywhere, from soft counts of kinds of patch.

The kinds come from k-means. One such sorting is a lottery, so several are averaged.
"""

import warnings
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from patchcore_cli.checks.backend import TINY, Array, Backend
from patchcore_cli.checks.check import Check, Finding, GoodImages, Query, Scale
from patchcore_cli.checks.references import dropped

SORTINGS = (4, 6, 8, 10, 12, 14, 16)  # The kinds in each; all are padded to the most.
COLUMNS = 64
FEWEST, SAMPLE, SAMPLE_PATCHES = 16, 128, 250_000
DRAWN = 3000  # Patches for k-means.
SOFTNESS, RIDGE = 0.7, 0.01
STEADY = 0.1  # The variance of a count that stays put, where that of what moves about is 1.


@dataclass(frozen=True, eq=False)
class Count(Check):
    """Arrays have S sortings of K kinds."""

    name = "count"

    weights: np.ndarray
    """(S * K, COLUMNS)."""
    bias: np.ndarray
    axes: np.ndarray
    """(S, K, K): mixes of kinds, scaled so that what moves about in an image has an energy of 1."""
    usual: np.ndarray
    """(cells, S, K): what usually lies at each place."""
    images: np.ndarray
    counts: np.ndarray
    """(images, S, K)."""
    light: np.ndarray
    """(S, K, K): how a change of light moves the counts."""
    precision: np.ndarray
    """(S, K, K): the inverse of all the counts' covariance."""

    @classmethod
    def learn(cls, good: GoodImages) -> Self | None:
        sample = good.sample(
            min(SAMPLE, max(FEWEST, SAMPLE_PATCHES // len(good.index.extractor.cells)))
        )
        if len(sample.numbers) < FEWEST:
            return None
        patches, seen = sample.map_arrays(lambda q: (q.patches[:, :COLUMNS], q.seen), "Counting")
        # Whitening would drown the pieces in the fine grain of their surfaces.
        whitening = np.linalg.norm(good.index.bank.projection.axes[:COLUMNS], axis=1)
        sizes = [kinds for kinds in SORTINGS if kinds <= len(patches) / 2]
        weights, bias = _kinds(patches / whitening, seen, sizes, good.config.seed)
        weights, width = weights / whitening, sizes[-1]
        raw = _shares(patches.reshape(-1, len(whitening)), weights, bias, Backend())
        raw = raw.reshape(*seen.shape, len(sizes), width) * seen[..., None, None]
        axes = np.stack([_axes(raw[:, :, at], kinds) for at, kinds in enumerate(sizes)])
        counts = np.einsum("isk,skj->isj", raw.sum(1), axes)
        least = [
            np.linalg.eigvalsh(np.cov(counts[:, at, : k - 1].T))[0] for at, k in enumerate(sizes)
        ]
        if np.median(least) > STEADY:
            return None
        backend, relit, light = good.index.backend, good.relit().sample(SAMPLE), 0 * axes
        if relit.numbers:
            ready = backend.array(weights), backend.array(bias), backend
            after, before = (
                each.map(lambda query: _shares(query.patches, *ready).sum(0), "Counting")
                for each in (relit, good.only(relit.numbers))
            )
            moves = np.einsum("isk,skj->isj", after - before, axes)
            light = np.einsum("isk,isj->skj", moves, moves) / (2 * len(moves))
        usual = np.einsum("csk,skj->csj", np.median(raw, 0), axes).astype(np.float16)
        images = np.array(sample.numbers, np.int32)
        return cls(weights, bias, axes, usual, images, counts, light, _precision(counts, light))

    def updated(self, added: GoodImages) -> Self:
        ready = added.index.backend.load(self)
        counts = added.map(lambda query: ready._mixes(query).sum(0), "Counting")
        images = np.append(self.images, added.numbers).astype(np.int32)
        return replace(self, images=images, counts=np.concatenate([self.counts, counts]))

    def without(self, images: Collection[int]) -> Self:
        kept, counts = dropped((self.images, self.counts), images)
        return replace(self, images=kept, counts=counts, precision=_precision(counts, self.light))

    def run(self, query: Query) -> list[Finding]:
        backend, xp, counts, precision = (
            query.backend,
            query.backend.xp,
            self.counts,
            self.precision,
        )
        if len(query.excluded):
            counts = counts[backend.array(query.allows(self.images))]
            precision = backend.array(_precision(*map(backend.numpy, (counts, self.light))))
        mixes = self._mixes(query)
        # Steady counts weigh the most.
        surplus = xp.einsum("isk,skj->isj", mixes.sum(0) - counts, precision)
        overall, each = (xp.sqrt((x * x).sum(-1)).mean(-1) for x in (surplus.mean(0), surplus))
        score = xp.minimum(overall, 3 * each.min())  # An image that is stored passes.
        values = xp.abs(xp.einsum("csk,sk->c", mixes - self.usual, surplus.mean(0))) * query.seen
        return [Finding.of(self.name, score, values * score / (values.max() + TINY))]

    def scale(self, reason: str, scores: np.ndarray) -> Scale:
        middle = float(np.median(scores)) + 1e-9
        return Scale(2 * middle, middle / 4)

    def _mixes(self, query: Query) -> Array:
        shares = _shares(query.patches, self.weights, self.bias, query.backend)
        return (
            query.backend.xp.einsum("csk,skj->csj", shares, self.axes) * query.seen[:, None, None]
        )


def _shares(patches: Array, weights: Array, bias: Array, backend: Backend) -> Array:
    """(patches, S, K): how much of each kind a patch is. `bias` is (S, K)."""
    xp: Any = backend.xp
    logits = backend.product(patches[:, :COLUMNS], weights).reshape(-1, *bias.shape) + bias
    powers = xp.exp(logits - xp.amax(logits, 2)[..., None])
    return powers / powers.sum(2)[..., None]


def _kinds(
    patches: np.ndarray, seen: np.ndarray, sizes: list[int], seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """From the patches that differ from what is usually at their place: pieces, not the tray."""
    from scipy.cluster.vq import kmeans2

    odds = (np.square(patches - np.median(patches, 0)).sum(-1, float) * seen).ravel() + 1e-12
    random = np.random.default_rng(seed)
    # Each patch has its own draw, so that rounding in one does not change which others are taken.
    times = (DRAWN * odds / odds.sum() + random.random(len(odds))).astype(int)
    drawn = patches.reshape(len(odds), -1).repeat(times, 0)
    weights = np.zeros((len(sizes), sizes[-1], drawn.shape[1]), np.float32)
    bias = np.full(weights.shape[:2], -1e9, np.float32)
    for at, kinds in enumerate(sizes):
        with warnings.catch_warnings(action="ignore"):  # Fewer distinct patches than kinds.
            centres, labels = kmeans2(drawn, kinds, 20, minit="++", seed=random)
        heat = SOFTNESS * np.square(drawn - centres[labels]).sum(1).mean() + 1e-9
        weights[at, :kinds], bias[at, :kinds] = 2 * centres / heat, -(centres**2).sum(1) / heat
    return weights.reshape(-1, drawn.shape[1]), bias


def _axes(shares: np.ndarray, kinds: int) -> np.ndarray:
    """From (images, cells, K) shares. These sum to 1, so one axis says nothing."""
    moving = (shares - shares.mean(0))[..., :kinds].reshape(-1, kinds).astype(float)
    energies, axes = np.linalg.eigh(moving.T @ moving / len(shares) * shares.shape[1] / 576)
    scaled = axes[:, 1:] / np.sqrt(energies[1:].clip(0) + 1e-4 * energies[-1] + 1e-9)
    spare = shares.shape[2] - kinds
    return np.pad(scaled, ((0, spare), (0, spare + 1))).astype(np.float32)


def _precision(counts: np.ndarray, light: np.ndarray) -> np.ndarray:
    centred = (counts - counts.mean(0)).astype(float)
    covariance = np.einsum("isk,isj->skj", centred, centred) / (len(counts) - 1)
    return np.linalg.inv(covariance + light + RIDGE * np.eye(counts.shape[2])).astype(np.float32)
