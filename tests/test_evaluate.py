import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage
from sklearn.metrics import average_precision_score, roc_auc_score
from support import pixels_of

from patchcore_cli import PatchcoreError
from patchcore_cli.analysis import metrics
from patchcore_cli.data import datasets

scores = st.lists(st.integers(0, 8), min_size=1, max_size=30).map(np.array)


@given(scores, scores)
def test_image_metrics_match_scikit_learn(good, bad):
    truth, values = [0] * len(good) + [1] * len(bad), np.concatenate([good, bad])
    counts = metrics.Counts.of(good, bad)
    assert counts.area() == pytest.approx(roc_auc_score(truth, values))
    assert counts.average_precision() == pytest.approx(average_precision_score(truth, values))


def plain_aupro(maps, masks):
    regions = []
    for heatmap, mask in zip(maps, masks, strict=True):
        labels, count = ndimage.label(mask, np.ones((3, 3)))
        regions += [heatmap[labels == label] for label in range(1, count + 1)]
    levels = np.quantile(maps[~masks], 1 - np.linspace(0, 0.3, 601)[1::2])
    return np.mean([[(region > level).mean() for region in regions] for level in levels])


def test_pixel_metrics_match_plain_ones():
    random = np.random.default_rng(0)
    masks = ndimage.gaussian_filter(random.normal(size=(5, 60, 80)), (0, 3, 3)) > 0.13
    maps = (random.gamma(3, size=masks.shape) + 2 * masks * random.random((5, 1, 80))).astype(
        np.float32
    )
    counts = sum(metrics.pixel_counts(*pair, scale=4) for pair in zip(maps, masks, strict=True))
    expected = (roc_auc_score(masks.ravel(), maps.ravel()), plain_aupro(maps, masks))
    assert metrics.pixel_metrics(counts) == pytest.approx(expected, abs=1e-3)


def test_the_figures_follow_from_the_scores(cli, model, parts):
    records = cli("score", parts / "test").records
    truth = ["/good/" not in record["path"] for record in records]
    values = np.array([record["score"] for record in records])
    level = float(np.median(values))
    figures = cli(
        "evaluate", "--data", parts, "--format", "json", "--threshold", level, "--plots", "plots"
    ).json
    assert figures["image_auroc"] == pytest.approx(roc_auc_score(truth, values))
    assert figures["recall"] == pytest.approx((values[truth] > level).mean())
    assert figures["worst_misses"][0]["score"] == pytest.approx(values[truth].min())
    assert list(figures["recall_by_type"]) == ["chip", "scratch", "stain"]
    assert min(figures["pixel_auroc"], figures["aupro"]) > 0.8
    assert {pixels_of(path).ndim for path in ("plots/roc.png", "plots/scores.png")} == {3}


def test_gates_plain_folders_and_bad_images(cli, model, parts):
    shutil.copytree(parts / "test/stain", "bad")
    folders = ("evaluate", "--good", parts / "test/good", "--bad", "bad")
    assert cli(*folders, "--format", "json").json["pixel_auroc"] is None
    assert cli(*folders, "--min-auroc", "99%", "--min-recall", 1).code == 0
    assert cli(*folders, "--min-recall", 0.5, "--threshold", 1e6).code == 1
    assert cli(*folders, "--min-auroc", 95).refused("95%")
    nested = cli(*folders[:-1], parts / "test", "--format", "json").json
    assert (nested["good"], nested["defective"]) == (4, 12)
    Path("bad/empty.png").touch()
    outcome = cli(*folders, "--format", "json")
    assert outcome.refused("1 test image")
    assert (outcome.json["defective"], outcome.json["errors"]) == (4, 1)


def test_a_threshold_from_labels_is_stored_and_marked(cli, model, parts):
    evaluate = ("evaluate", "--data", parts, "--format", "json")
    before, chosen, after = (cli(*evaluate, *flag).json for flag in ([], ["--set-threshold"], []))
    assert [figures["in_sample"] for figures in (before, chosen, after)] == [False, True, True]
    assert before["threshold"] != chosen["threshold"] == after["threshold"]
    assert (
        after["recall"] - after["false_alarm_rate"] >= before["recall"] - before["false_alarm_rate"]
    )


def test_a_root_of_categories_in_either_layout(cli, model, parts, tiny_yaml):
    expected = cli("evaluate", "--data", parts, "--format", "json").json
    for name in ("nut", "washer"):
        shutil.copytree(parts, f"root/{name}")
    table = cli("evaluate", "--data", "root", "-c", tiny_yaml).out
    assert [line.split()[0] for line in table.splitlines()] == ["category", "nut", "washer", "mean"]

    lines = ["object,split,label,image,mask"]
    for path in sorted(Path("root/nut").glob("t*/*/*.png")):
        _, _, split, kind, _ = path.parts
        mask = "" if kind == "good" else f"nut/ground_truth/{kind}/{path.stem}_mask.png"
        lines.append(
            f"nut,{split},{'anomaly' if mask else 'normal'},{path.relative_to('root')},{mask}"
        )
    Path("root/split_csv").mkdir()
    Path("root/split_csv/1cls.csv").write_text("\r\n".join(lines))
    visa = cli("evaluate", "--data", "root", "-c", tiny_yaml, "--format", "json").json
    assert list(visa["categories"]) == ["nut"]
    assert visa["aupro"] == pytest.approx(expected["aupro"], 1e-4)


def test_one_kind_alone_gives_its_own_figure(cli, model, parts):
    test = parts / "test"
    caught = cli(
        "evaluate", "--bad", test / "stain", test / "chip/000.png", "--format", "json"
    ).json
    assert [caught[key] for key in ("defective", "recall", "image_auroc")] == [5, 1, None]
    passed = cli("evaluate", "--good", test / "good/00[01].png", "--format", "json").json
    assert [passed[key] for key in ("good", "false_alarm_rate", "recall")] == [2, 0, None]
    assert cli("evaluate", "--bad", test / "stain", "--min-recall", 1).code == 0
    for option in (["--min-auroc", 0.9], ["--set-threshold"], ["--plots", "plots"]):
        assert cli("evaluate", "--bad", test / "stain", *option).refused("good and defective")


def test_training_images_and_their_copies_are_left_out(cli, model, parts, train):
    for path in sorted(train.iterdir())[:4]:
        Image.open(path).save(path.with_suffix(".bmp"))
    before, bad = model.read_bytes(), ("--bad", parts / "test/stain")
    assert cli("evaluate", "--good", train, *bad, "--set-threshold").refused("fitted on all")
    assert model.read_bytes() == before
    new, mixed = (
        cli("evaluate", "--good", *good, *bad, "--set-threshold", "--format", "json").json
        for good in ([parts / "test/good"], [parts / "test/good", train])
    )
    level = {"threshold": pytest.approx(new["threshold"], 1e-5)}
    rows = [row | level for row in new["thresholds"]]
    pixel_metrics = {key: pytest.approx(new[key], 1e-5) for key in ("pixel_auroc", "aupro")}
    assert mixed == new | level | pixel_metrics | {"trained_on": 28, "thresholds": rows}
    shutil.copytree(parts / "test", "test")
    shutil.copy(train / "000.bmp", "test/good")
    assert cli("report", "test").code == 0
    assert "as learned</dt><dd>1<" in Path("report.html").read_text()


def test_several_categories_are_fitted_anew_and_it_says_so(cli, model, parts, tiny_yaml):
    for name in ("a/nut", "b/nut"):
        shutil.copytree(parts, name)
    outcome = cli("evaluate", "--data", "a", "b/nut", "-c", tiny_yaml, "--format", "json")
    assert list(outcome.json["categories"]) == ["a/nut", "b/nut"]
    assert "no stored model is used" in outcome.err
    assert (
        cli("evaluate", "--data", "a/nut", "b/nut", "-m", model, "--format", "json").json["good"]
        == 8
    )


def split_table(*rows):
    rows = ["object,split,label,image", "PART,train,normal,a.png", "PART,test,scratch,b.png", *rows]
    Path("split.csv").write_text("\n".join(rows))
    return datasets.read_categories(Path("split.csv"))


def test_a_split_table_is_read_as_meant():
    (part,) = split_table(
        "part,Test set,pass,c.png",
        "\uff30art,TRAINING,OK,d.png",
        "part,test,Scratch,e.png",
        "part,test,not ok,f.png",
        "part,test,NG,g.png",
        "part,test,scratch,b.png",
    )
    assert [path.name for path in part.train] == ["a.png", "d.png"]
    assert [(sample.label.is_normal, sample.label.defect_type) for sample in part.test] == [
        (False, "scratch"),
        (True, None),
        (False, "scratch"),
        (False, None),
        (False, None),
    ]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("PART,test,,c.png", "the label is blank"),
        (",test,good,c.png", "the object is blank"),
        ("PART,holdout,good,c.png", "the split is holdout"),
        ("PART,test,0,c.png", "the label 0 is unclear"),
        ("PART,test,norml,c.png", "the label norml is unclear"),
        ("PART,test,good,b.png", "row 3 says otherwise"),
    ],
)
def test_an_unclear_row_is_named(row, cause):
    with pytest.raises(PatchcoreError, match=f"row 4: {cause}"):
        split_table(row)


def test_each_threshold_in_the_table_does_what_it_says(cli, model, parts):
    test = ("evaluate", "--data", parts)
    rows = cli(*test, "--threshold", 0.9, "--format", "json").json["thresholds"]
    assert (len(rows) > 1, rows[0]["missed"], rows[-1]["false_alarms"]) == (True, 0, 0)
    for row in rows:
        again = cli(*test, "--threshold", row["threshold"], "--format", "json").json
        assert (12 - again["caught"], again["false_alarms"]) == (row["missed"], row["false_alarms"])
    assert "defects missed  false alarms" in cli(*test).out
