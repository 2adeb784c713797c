"""The studies in docs/accuracy.md on six of the hard sets, from the sets in $PATCHCORE_DATA.

Each argument is a preset's name or one of the studies in STUDIES; by default all are run.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import cv2
import numpy as np
from measure import AVX2
from sklearn.metrics import normalized_mutual_info_score

from patchcore_cli import Config, Detector, fit, load_config, update
from patchcore_cli.analysis import cluster, labels
from patchcore_cli.analysis.benchmark import fit_and_score
from patchcore_cli.analysis.evaluate import Evaluation, Scored, score_samples, summarise
from patchcore_cli.analysis.flagged import describe_images, descriptors
from patchcore_cli.cache import cache_folder
from patchcore_cli.config import ClusterMethod, Sampler
from patchcore_cli.config_file import PRESETS
from patchcore_cli.data import datasets
from patchcore_cli.data.labels import NORMAL
from patchcore_cli.defects import UNKNOWN, Classifier, contrasted
from patchcore_cli.demo import write_demo
from patchcore_cli.features.openvino_runtime import OpenVinoRuntime
from patchcore_cli.images.decode import read_image
from patchcore_cli.progress import silent
from patchcore_cli.store import container
from patchcore_cli.store.model import Model
from patchcore_cli.training.extract import cached_features
from patchcore_cli.training.fit import assemble
from patchcore_cli.training.run import running
from patchcore_cli.training.subsample import make_bank
from patchcore_cli.training.update import updated

HARD = (
    "mvtec/screw",
    "kolektor/commutator",
    "magnetic/tile",
    "loco/juice",
    "elpv/solar",
    "aitex/weave",
)
SETS = (*HARD, "mvtec/bottle")
WORK = cache_folder() / "benchmarks"
DRAWS = 3
SPLITS = {10: 3, 30: 3, 100: 1}  # Draws of each size, for each set.
SPLIT_GOOD, SPLIT_BAD = 80, 40
SHIFT = np.float32([[1, 0, 15], [0, 1, 0]])
FAULTS = {
    "2 pixels of blur": ("blurred", lambda photo: cv2.GaussianBlur(photo, (0, 0), 2)),
    "5 pixels of blur": ("blurred", lambda photo: cv2.GaussianBlur(photo, (0, 0), 5)),
    "15 pixels aside": (
        "shifted",
        lambda p: cv2.warpAffine(p, SHIFT, p.shape[1::-1], borderMode=cv2.BORDER_REPLICATE),
    ),
    "half the light": ("dark", lambda photo: photo // 2),
}


def remember_embeddings() -> None:
    """The studies embed the same images many times over. Nothing here is timed with this on."""
    embed = OpenVinoRuntime.embed

    def remembered(self: OpenVinoRuntime, canvas: np.ndarray) -> np.ndarray:
        path = WORK / container.digest(self._extractor.architecture, {"canvas": canvas})
        if not path.exists():
            container.save(path, "patches", {"patches": embed(self, canvas)})
        return container.load(path, "patches", dict)[0]["patches"]

    OpenVinoRuntime.embed = remembered


def category(name: str, masks: bool = False) -> datasets.Category:
    (found,) = datasets.read_categories(Path(os.environ["PATCHCORE_DATA"], name))
    test = found.test if masks else [replace(sample, mask=None) for sample in found.test]
    return replace(found, test=test)


def run(found: datasets.Category, config: Config) -> tuple[Model, Evaluation]:
    ((_, model, scored),) = fit_and_score([found], config)
    return model, summarise(scored, model.calibration.threshold)


def default_model(name: str) -> Model:
    """As the `default` study left it, or else fitted now."""
    path = WORK / f"default-{Path(name).name}.patchcore"
    if not path.exists():
        run(category(name), Config())[0].save(path)
    return Model.load(path)


def measure(model: Model, samples: list[datasets.Sample]) -> Evaluation:
    return summarise(score_samples(Detector(model), samples), model.calibration.threshold)


def row(*cells: Any) -> None:
    texts = (f"{100 * cell:.1f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("|", " | ".join(texts), "|", flush=True)


def preset(name: str) -> None:
    row(
        name, "image AUROC", "pixel AUROC", "AUPRO", "false alarms", "recall", "set aside", "checks"
    )
    for each in SETS:
        model, e = run(category(each, masks=True), load_config(name))
        model.save(WORK / f"{Path(name).stem}-{Path(each).name}.patchcore")
        alarms, aside = f"{e.false_alarms} of {e.good}", len(model.calibration.suspects)
        row(
            each,
            e.image_auroc,
            e.pixel_auroc,
            e.aupro,
            alarms,
            e.recall,
            aside,
            ", ".join(model.calibration.reasons),
        )


def splits(name: str, size: int, draws: range) -> Iterator[tuple[Model, Scored]]:
    """Fits on `size` of all the set's good images. Tests on others, and on some of its defects."""
    found = category(name)
    good = [*found.train, *(s.path for s in found.test if s.label.is_normal)]
    bad = [sample for sample in found.test if not sample.label.is_normal]
    for draw in draws:
        random = np.random.default_rng([size, draw])
        shuffled = list(random.permutation(good))
        test = [datasets.Sample(path, NORMAL) for path in shuffled[size:][:SPLIT_GOOD]]
        test += list(random.choice(bad, SPLIT_BAD, False))
        ((_, model, scored),) = fit_and_score(
            [replace(found, listed=shuffled[:size], test=test)], Config()
        )
        yield model, scored


def sizes() -> None:
    row("parts", "set", "false alarms", "recall", "recall at the best threshold", "set aside")
    for size, draws in SPLITS.items():
        figures = []
        for name in HARD:
            runs = []
            for model, scored in splits(name, size, range(draws)):
                (good, bad), level = scored.split(), model.calibration.threshold.value
                best = np.quantile(good, 0.98, method="higher")
                shares = (good > level).mean(), (bad > level).mean(), (bad > best).mean()
                runs.append([*shares, 1 - model.learned.mean()])
            figures.append(np.mean(runs, 0))
            row(size, name, *figures[-1].tolist())
        row(size, "mean", *np.mean(figures, 0).tolist())


def taught() -> None:
    row(
        "taught",
        "set",
        "AUROC",
        "false alarms",
        "recall before",
        "after",
        "untaught kinds",
        "after",
    )
    for name in HARD:
        found, base = category(name), default_model(name)
        before = score_samples(Detector(base), found.test)
        bad = [sample for sample in before.samples if not sample.label.is_normal]
        was_flagged = dict(
            zip(before.samples, before.scores > base.calibration.threshold.value, strict=True)
        )
        for count in (5, 15):
            runs = []
            for draw in range(DRAWS):
                shown = list(np.random.default_rng(draw).choice(bad, count, False))
                model = updated(base, [], shown, None, silent)
                after = score_samples(Detector(model), [s for s in found.test if s not in shown])
                e, kinds = (
                    summarise(after, model.calibration.threshold),
                    {s.label.text for s in shown},
                )
                flags = {
                    sample: (was_flagged[sample], score > e.threshold)
                    for sample, score in zip(after.samples, after.scores, strict=True)
                    if not sample.label.is_normal
                }
                others = [pair for sample, pair in flags.items() if sample.label.text not in kinds]
                recalls = np.mean(list(flags.values()), 0), np.mean(others or [(np.nan,) * 2], 0)
                runs.append([e.image_auroc, e.false_alarm_rate, *np.concatenate(recalls)])
            row(count, name, *np.ma.masked_invalid(runs).mean(0).tolist())


def dirty() -> None:
    row(
        "5% defective",
        "found",
        "good set aside",
        "AUROC clean",
        "dirty",
        "recall clean",
        "dirty",
        "false alarms",
    )
    for name in HARD:
        found = category(name)
        bad = [sample.path for sample in found.test if not sample.label.is_normal]
        mixed = list(np.random.default_rng(0).choice(bad, round(len(found.train) / 19), False))
        rest = [sample for sample in found.test if sample.path not in mixed]
        model, after = run(replace(found, listed=[*found.train, *mixed], test=rest), Config())
        before = measure(default_model(name), rest)
        caught = [suspect.image >= len(found.train) for suspect in model.calibration.suspects]
        counts = (f"{sum(caught)} of {len(mixed)}", len(caught) - sum(caught))
        row(
            name,
            *counts,
            before.image_auroc,
            after.image_auroc,
            before.recall,
            after.recall,
            after.false_alarms,
        )


def halves() -> None:
    row("half and an update", "image AUROC", "false alarms", "recall")
    for found in map(category, HARD):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.patchcore")
            fit(found.train[::2], path)
            e = measure(update(found.train[1::2], path, force=True), found.test)
        row(found.name, e.image_auroc, f"{e.false_alarms} of {e.good}", e.recall)


def background() -> None:
    row("--roi auto", "found a part", "image AUROC", "false alarms", "recall")
    for found in map(category, SETS):
        model, e = run(found, Config(roi="auto"))
        part = model.extractor.background is not None
        row(found.name, part, e.image_auroc, f"{e.false_alarms} of {e.good}", e.recall)


def samplers() -> None:
    """With `fast` and 512 rows, which all of the methods can manage."""
    row("sampler", "set", "seconds", "radius", "inertia", "image AUROC")
    config = load_config("fast").replace(size=512, screen=False, views=1, checks=["distance"])
    for found in map(category, SETS[:3]):
        with running(config) as base, cached_features(found.directory, base) as features:
            for method in get_args(Sampler):
                job, start = (
                    replace(base, config=config.replace(method=method)),
                    time.perf_counter(),
                )
                bank = make_bank(features, job)[0]
                costs = (time.perf_counter() - start, bank.bank.radius, bank.bank.inertia)
                auroc = measure(assemble(features, job, bank), found.test).image_auroc
                row(method, found.name, *(f"{cost:.3g}" for cost in costs), auroc)


def kinds() -> None:
    methods = get_args(ClusterMethod)
    naming = "named right", "unknown if known", "if new", "confidence", "right if not unknown"
    row("NMI", *methods, *naming)
    for name in (SETS[-1], SETS[0], SETS[2]):
        model = default_model(name)
        truth = {str(s.path): s.label.text for s in category(name).test if not s.label.is_normal}
        defects, _ = describe_images(Detector(model), truth, silent, everything=True)
        points, types = contrasted(descriptors(defects)), sorted(set(truth.values()))
        scores = []
        for method in methods:
            count = None if method in cluster.FIND_THEIR_OWN_K else len(types)
            found = cluster.group(points, Config(cluster_method=method, clusters=count)).labels
            scores.append(f"{normalized_mutual_info_score(list(truth.values()), found):.2f}")
        runs = [
            _naming(model, defects, truth, kind, draw) for kind in types for draw in range(DRAWS)
        ]
        row(name, *scores, *np.mean(runs, 0).tolist())


def _naming(model: Model, defects: list, truth: dict[str, str], new: str, draw: int) -> list:
    """`label` sees 60% of the defects, and none of the `new` kind. It is asked about the rest."""
    known = np.random.default_rng(draw).permutation([d for d in defects if truth[d.path] != new])
    seen, asked = (list(each) for each in np.split(known, [round(0.6 * len(known))]))
    named = labels.propose(seen, model, 3 * (len(set(truth.values())) - 1), Config())
    answers = {defect.path: truth[defect.path] for defect in named}
    classify = Classifier(labels.with_answers(model, seen, answers, Config()).labels).classify
    names, sure = map(np.array, zip(*(classify(d.descriptor) for d in asked), strict=True))
    right, is_named = names == [truth[d.path] for d in asked], names != UNKNOWN
    unknown = [classify(d.descriptor)[0] == UNKNOWN for d in defects if truth[d.path] == new]
    shares = right, ~is_named, unknown, sure[is_named], right[is_named]
    return list(map(np.mean, shares))


def camera() -> None:
    """How many frames get the warning that fits. Each fault is tried on 20 good images."""
    row("warned", "good", "defective", *FAULTS)
    for name in SETS:
        detector, test = Detector(default_model(name)), category(name).test
        warned = [bool(r.warnings) for r in detector.score_many(sample.path for sample in test)]
        is_good = np.array([sample.label.is_normal for sample in test])
        photos = [read_image(sample.path) for sample in test if sample.label.is_normal][:20]
        shares = [
            np.mean([warning in r.warnings for r in detector.score_many(map(spoil, photos))])
            for warning, spoil in FAULTS.values()
        ]
        row(name, np.mean(warned, where=is_good), np.mean(warned, where=~is_good), *shares)


def copied() -> None:
    """How far a model's scores move on a CPU with AVX2 only, and in the code that a GPU runs."""
    row("change in score", "AVX2, mean", "most", "torch, mean", "most", "verdicts changed", "of")
    for name in SETS:
        paths = [str(sample.path) for sample in category(name).test][::4]
        command = [sys.executable, "-m", "patchcore_cli", "score", "-m", default_model(name).file]
        runs = []
        for setting in ({}, AVX2, {"PATCHCORE_RUNTIME": "torch"}):
            done = subprocess.run([*command, *paths], env=os.environ | setting, capture_output=True)
            runs.append(
                [
                    (r["score"], r["verdict"] == "ok")
                    for r in map(json.loads, done.stdout.splitlines())
                ]
            )
        scores, passed = np.array(runs).transpose(2, 0, 1)
        changes = np.abs(scores[1:] / scores[0] - 1)
        figures = np.stack([changes.mean(1), changes.max(1)], 1).ravel()
        row(name, *figures, (passed != passed[0]).any(0).sum(), len(paths))


def drawn() -> None:
    row("drawn", "kind", "flagged")
    for part in ("tray", "board"):
        with tempfile.TemporaryDirectory() as folder:
            write_demo(Path(folder, part), test=50, seed=1, part=part)
            detector = Detector(fit(Path(folder, part), Path(folder, "model")))
            for kind in sorted(Path(folder, part, "test").iterdir()):
                flagged = sum(result.verdict != "ok" for result in detector.score_many([kind]))
                row(part, kind.name, f"{flagged} of 50")


STUDIES = {
    study.__name__: study
    for study in (drawn, camera, copied, sizes, dirty, taught, halves, background, samplers, kinds)
}

if __name__ == "__main__":
    remember_embeddings()
    for argument in sys.argv[1:] or [*PRESETS, *STUDIES]:
        STUDIES[argument]() if argument in STUDIES else preset(argument)
        print()
