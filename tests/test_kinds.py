import csv
import io
import shutil
from pathlib import Path
from typing import get_args

import numpy as np
import pytest

from patchcore_cli import Config, PatchcoreError
from patchcore_cli.analysis.cluster import FIND_THEIR_OWN_K, group
from patchcore_cli.config import ClusterMethod
from patchcore_cli.data.label_sources import read_labels
from patchcore_cli.data.tables import csv_line, read_table


@pytest.mark.parametrize("method", get_args(ClusterMethod))
@pytest.mark.parametrize("scale", [0.1, 100])
def test_every_method_finds_plain_groups_untuned(method, scale):
    random, truth = np.random.default_rng(0), np.repeat([0, 1, 2], [30, 20, 15])
    points = scale * (random.normal(size=(3, 20))[truth] + random.normal(0, 0.15, (65, 20)))
    grouping = group(points, Config(cluster_method=method))
    right = grouping.labels == truth
    assert right.mean() > 0.9
    assert (grouping.affinities.argmax(axis=1) == truth)[right].all()
    assert truth[grouping.representatives[:3]].tolist() == [0, 1, 2]


@pytest.mark.parametrize("method", get_args(ClusterMethod))
@pytest.mark.parametrize("count", [1, 2, 3, 5])
def test_every_method_copes_with_a_handful(method, count):
    points = np.random.default_rng(0).normal(size=(count, 6))
    assert len(group(points, Config(cluster_method=method)).labels) == count


def test_refusals():
    for method in FIND_THEIR_OWN_K:
        with pytest.raises(PatchcoreError, match="drop --clusters"):
            group(np.eye(9), Config(cluster_method=method, clusters=3))
    with pytest.raises(PatchcoreError, match="minibatch"):
        group(np.zeros((4000, 2)), Config(cluster_method="affinity"))
    with pytest.raises(PatchcoreError, match="3 distinct"):
        group(np.eye(3), Config(clusters=4))


def test_the_cluster_command(cli, model, parts):
    records = cli("cluster", parts / "test", "--all", "--clusters", 4).records
    assert (len(records), sum(record["representative"] for record in records)) == (16, 4)
    assert [sum(record["affinity"]) for record in records] == pytest.approx([1] * 16, abs=1e-3)
    records = cli(
        "cluster", parts / "test/stain", parts / "test/chip", parts / "test/good", "--clusters", 2
    ).records
    kinds = [Path(record["path"]).parent.name for record in records]
    assert "good" not in kinds
    assert {path.stem for path in Path("clusters").iterdir()} == {
        "cluster-0",
        "cluster-1",
        "silhouette",
        "sweep",
        "tree",
    }


def test_names_are_proposed_learned_and_survive_an_update(cli, model, parts, good):
    defects = (parts / "test/stain", parts / "test/chip")
    paths = [
        row["path"] for row in csv.DictReader(io.StringIO(cli("label", *defects, "--count", 2).out))
    ]
    Path("names.csv").write_text(
        "path,label\n" + "".join(f"{p},{Path(p).parent.name}\n" for p in paths)
    )
    assert cli("label", *defects, "--answers", "names.csv").code == 0
    assert not set(paths) & set(cli("label", *defects).out.replace('"', ",").split(","))
    assert cli("update", good).code == 0
    *flagged, passed = cli("score", *defects, good).records
    right = [record["defect_type"] == Path(record["path"]).parent.name for record in flagged]
    assert sum(right) >= 7
    assert "defect_type" not in passed


def test_names_from_folders_and_from_missing_files(cli, model, parts, bad):
    Path("sorted/녹").mkdir(parents=True)
    shutil.copy(bad, "sorted/녹")
    assert cli("label", parts / "test/stain", "--answers", "sorted").code == 0
    assert cli("score", bad).records[0]["defect_type"] == "녹"
    before = model.read_bytes()
    Path("names.csv").write_text("path,label\ngone.png,dent")
    assert cli("label", bad, "--answers", "names.csv").refused("1 of 1 images cannot be used")
    assert model.read_bytes() == before


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffPath;Label;\r\na.png;dent ;\r\n;;\r\nb.png;;\r\n",
        "My defects\n\nlabel\tpath\ndent\ta.png\n",
        'sep=,\n"path", "label"\n"a.png", "dent"\nb.png\nc.png,unknown',
    ],
)
def test_answers_as_spreadsheets_save_them(text):
    Path("names.csv").write_bytes(text.encode())
    assert [(str(s.path), s.label.defect_type) for s in read_labels(Path("names.csv"))] == [
        ("a.png", "dent")
    ]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"path,label\na.png,r\xf6st", "UTF-8"),
        (b"a.png,dent", "header"),
        (b"path,label\na.png,\x1b[32mgood", "unclear"),
        (b"path,label\na.png,yes", "unclear"),
        (b"path,label\na.png,dent\na.png,chip", "both"),
        (b'path,label\na.png,"dent\nb.png,chip', "cannot read"),
        (b"path,label\na.png,dent, deep", "more cells"),
    ],
)
def test_unclear_answers_are_refused(data, message):
    Path("names.csv").write_bytes(data)
    with pytest.raises(PatchcoreError, match=message):
        read_labels(Path("names.csv"))


def test_guarded_cells_read_back():
    cells = ["=a.png", "'=b.png", "'c.png", "-d.png"]
    Path("t.csv").write_text("\n".join(csv_line([cell]) for cell in ["path", *cells]))
    assert [row["path"] for row in read_table(Path("t.csv"), ["path"]).values()] == cells
