"""Charts, as PNG files."""

import io
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from patchcore_cli.analysis.evaluate import Scored
from patchcore_cli.analysis.metrics import Counts
from patchcore_cli.files import signature, write_signed

if TYPE_CHECKING:
    from patchcore_cli.analysis.cluster import Grouping
    from patchcore_cli.analysis.coverage import Comparison

GOOD, BAD, GREY = "#2b7bba", "#d93025", "#b8bcc2"


def plot_evaluation(scored: Scored, threshold: float, folder: Path) -> None:
    good, bad = scored.both_kinds("a plot")
    counts = Counts.of(good, bad)
    figure, axes = _chart("False alarm rate", "Recall", f"AUROC {counts.area():.1%}")
    axes.plot(*counts.curve(), color=GOOD)
    axes.plot(
        (good > threshold).mean(),
        (bad > threshold).mean(),
        "o",
        color=BAD,
        label="at the threshold",
    )
    axes.legend(loc="lower right")
    _save(figure, folder / "roc.png")

    figure, axes = _chart("Score", "Images", "Scores")
    edges = np.histogram_bin_edges(scored.scores, 30).tolist()
    axes.hist(good, edges, color=GOOD, alpha=0.7, label="good")
    axes.hist(bad, edges, color=BAD, alpha=0.7, label="defective")
    axes.axvline(threshold, color="black", linestyle="--", label="threshold")
    axes.legend()
    _save(figure, folder / "scores.png")


def plot_samplers(comparison: "Comparison", path: Path) -> None:
    figure = Figure(figsize=(2.7 * len(comparison.samples), 3.1), layout="constrained")
    for axes, (method, sample) in zip(
        figure.subplots(1, len(comparison.samples)), comparison.samples.items(), strict=True
    ):
        axes.scatter(*comparison.plane.T, s=5, color=GREY, linewidths=0)
        axes.scatter(
            *comparison.plane[sample.rows].T,
            s=np.clip(500 / len(sample.rows), 4, 25),
            color=BAD,
            linewidths=0,
        )
        axes.set_title(
            f"{method}\nradius {sample.radius:.3g}, inertia {sample.inertia:,.0f}", fontsize=10
        )
        axes.set(xticks=[], yticks=[])
    _save(figure, path)


def plot_grouping(points: np.ndarray, grouping: "Grouping", with_tree: bool, folder: Path) -> None:
    from scipy.cluster import hierarchy
    from sklearn.metrics import silhouette_samples

    inside, count = grouping.labels >= 0, grouping.affinities.shape[1]
    if 1 < count < inside.sum():
        labels = grouping.labels[inside]
        values = silhouette_samples(points[inside], labels)
        figure, axes = _chart("Silhouette", "Cluster", f"Mean silhouette {values.mean():.2f}")
        start, middles = 0, []
        for label in range(count):
            bars = np.sort(values[labels == label])
            axes.barh(start + np.arange(len(bars)), bars, height=1)
            middles.append(start + len(bars) / 2)
            start += len(bars) + 2
        axes.set_yticks(middles, [str(label) for label in range(count)])
        _save(figure, folder / "silhouette.png")
    if grouping.trials:
        counts = [trial.clusters for trial in grouping.trials]
        figure, axes = _chart("Clusters", "Inertia", "Choosing the number of clusters")
        axes.plot(counts, [trial.inertia for trial in grouping.trials], "o-", color=GOOD)
        axes.axvline(count, color="black", linestyle="--")
        axes.yaxis.label.set_color(GOOD)
        right = axes.twinx()
        right.plot(counts, [trial.silhouette for trial in grouping.trials], "s-", color=BAD)
        right.set_ylabel("Silhouette", color=BAD)
        _save(figure, folder / "sweep.png")
    if with_tree and 1 < count < len(points):
        figure, axes = _chart("Images, or their number in brackets", "Ward distance", "The tree")
        links = hierarchy.ward(points)
        hierarchy.dendrogram(
            links, 40, "lastp", color_threshold=links[1 - count, 2], leaf_font_size=6, ax=axes
        )
        _save(figure, folder / "tree.png")


def _chart(across: str, up: str, title: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(6, 4.2), layout="constrained")
    return figure, figure.add_subplot(xlabel=across, ylabel=up, title=title)


def _save(figure: Figure, path: Path) -> None:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110, metadata={"Software": signature("picture")})
    write_signed(path, buffer.getvalue(), "picture")
