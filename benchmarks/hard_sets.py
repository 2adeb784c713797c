"""Accuracy on the ten hard sets in $PATCHCORE_DATA, as one Markdown table.

    hard_sets.py [PRESET_OR_YAML]   fits and tests every set
    hard_sets.py --ablate           removes one part of the score fusion at a time from `default`

Embeddings are cached by their input pixels, so only the first run pays for the network.
"""

import argparse
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import accuracy
import msgspec
import numpy as np
from scipy.stats import binomtest
from sklearn.metrics import roc_auc_score

from patchcore_cli import Detector, load_config
from patchcore_cli.calibration.calibration import Calibration
from patchcore_cli.calibration.scales import Scales
from patchcore_cli.checks.check import Scale, loaded
from patchcore_cli.training.extract import cached_features
from patchcore_cli.training.fit import assemble
from patchcore_cli.training.run import running

HARD_SETS = (*accuracy.HARD, "mpdd/bracket", "kolektor/surface", "deeppcb/pcb", "perceptilabs/pill")
STATED_RATE = 0.02
SIGNIFICANCE = 0.05
COMPARISON_RATE = 0.025  # The pooled false alarm rate at which recalls are compared.


@dataclass(frozen=True)
class SetScores:
    calibration: Calibration
    normal: np.ndarray
    anomalous: np.ndarray

    def compute_auroc(self) -> float:
        labels = [0] * len(self.normal) + [1] * len(self.anomalous)
        return float(roc_auc_score(labels, np.concatenate([self.normal, self.anomalous])))

    def compute_best_recall(self) -> float:
        """At the lowest threshold that flags at most `STATED_RATE` of the normal test images."""
        threshold = np.sort(self.normal)[-1 - int(STATED_RATE * len(self.normal))]
        return float((self.anomalous > threshold).mean())


def compute_pooled_rates(sets: Sequence[SetScores], rate: float) -> tuple[float, float]:
    """The pooled false alarm rate and the mean recall, with `--false-alarm-rate` set to `rate`."""
    pairs = [(scores, scores.calibration.compute_threshold(rate).value) for scores in sets]
    false_alarms = np.concatenate([scores.normal > threshold for scores, threshold in pairs])
    recalls = [(scores.anomalous > threshold).mean() for scores, threshold in pairs]
    return float(false_alarms.mean()), float(np.mean(recalls))


def compute_comparable_recall(sets: Sequence[SetScores]) -> float:
    """The mean recall at the highest common setting whose pooled rate is `COMPARISON_RATE`."""
    for rate in np.geomspace(0.1, 1e-6, 200):
        false_alarm_rate, recall = compute_pooled_rates(sets, float(rate))
        if false_alarm_rate <= COMPARISON_RATE:
            return recall
    return float("nan")


def print_header(*names: str) -> None:
    accuracy.row(*names)
    accuracy.row(*["---"] * len(names))


def print_accuracy_table(preset: str) -> None:
    print_header(
        "Set", "AUROC", "Recall", "False alarms", "Best recall at 2%", "Excluded", "Groups"
    )
    sets = []
    for name in HARD_SETS:
        category = accuracy.category(name)
        with running(load_config(preset)) as run, cached_features(category.train, run) as features:
            model = assemble(features, run)
        model.save(accuracy.WORK / f"{Path(preset).stem}-{Path(name).name}.patchcore")
        # Every test image counts, also one that `evaluate` would leave out as a near duplicate.
        results = Detector(model).score_many([sample.path for sample in category.test])
        values = np.array([result.score for result in results], float)
        is_normal = np.array([sample.label.is_normal for sample in category.test])
        scores = SetScores(model.calibration, values[is_normal], values[~is_normal])
        sets.append(scores)
        threshold = model.calibration.threshold.value
        false_alarm_count = int((scores.normal > threshold).sum())
        test = binomtest(false_alarm_count, len(scores.normal), STATED_RATE, "greater")
        marker = " (!)" if test.pvalue < SIGNIFICANCE else ""
        accuracy.row(
            Path(name).name,
            scores.compute_auroc(),
            float((scores.anomalous > threshold).mean()),
            f"{false_alarm_count} of {len(scores.normal)}{marker}",
            scores.compute_best_recall(),
            f"{len(model.calibration.suspects)} of {len(model.images)}",
            len(model.calibration.scales),
        )
    false_alarm_rate, recall = compute_pooled_rates(sets, sets[0].calibration.rate)
    accuracy.row(
        "All",
        float(np.mean([scores.compute_auroc() for scores in sets])),
        recall,
        false_alarm_rate,
        float(np.mean([scores.compute_best_recall() for scores in sets])),
        f"{sum(len(scores.calibration.suspects) for scores in sets)} of "
        f"{sum(len(scores.calibration.parts) for scores in sets)}",
        "",
    )
    print(f"\n(!) Significantly above {STATED_RATE:.0%}.")
    recall = compute_comparable_recall(sets)
    print(f"Mean recall at {COMPARISON_RATE:.1%} pooled false alarms: {recall:.1%}")


@cache
def measure_checks(name: str) -> tuple[Calibration, dict[str, np.ndarray], np.ndarray, np.ndarray]:
    """The calibration; and each test image's raw check scores, global descriptor and label."""
    model = accuracy.default_model(name)
    samples = accuracy.category(name).test
    load_checks = cache(partial(loaded, model.checks))

    def measure_image(inspection):
        findings = load_checks(inspection.query.index)(inspection.query)
        scores = {key: float(finding.score) for key, finding in findings.items()}
        return scores, inspection.query.backend.numpy(inspection.query.summary())

    measured = Detector(model).inspect_many([sample.path for sample in samples], measure_image)
    scores, descriptors = zip(*(values for _, values in measured), strict=True)
    columns = {key: np.array([image_scores[key] for image_scores in scores]) for key in scores[0]}
    is_normal = np.array([sample.label.is_normal for sample in samples])
    return model.calibration, columns, np.array(descriptors), is_normal


Ablation = Callable[[Mapping[str, Scale]], dict[str, Scale]]


def remove_findings(*prefixes: str) -> Ablation:
    return lambda scales: {k: scale for k, scale in scales.items() if not k.startswith(prefixes)}


def replace_fields(prefix: str = "", **fields: float) -> Ablation:
    return lambda scales: {
        key: msgspec.structs.replace(scale, **fields) if key.startswith(prefix) else scale
        for key, scale in scales.items()
    }


ABLATIONS: dict[str, Ablation] = {
    "Nothing": dict,
    "Without `layout`": remove_findings("layout.layout"),
    "Without `missing`": remove_findings("layout.missing"),
    "Without `colour` and `misplaced colour`": remove_findings("colour"),
    "Without `count`": remove_findings("count"),
    "`surface` alone": remove_findings("layout", "colour", "count"),
    "`layout` left out of the mean": replace_fields("layout", share=0.0),
    "No margin for `surface`": replace_fields("surface", handicap=0.0),
    "No margin for any check": replace_fields(handicap=0.0),
}


def score_ablation(name: str, ablation: Ablation) -> SetScores:
    """Keeps the fitted bank and outliers, and leaves out the rejection of poor frames."""
    calibration, columns, descriptors, is_normal = measure_checks(name)
    scales = tuple(Scales(ablation(group.findings), group.stretch) for group in calibration.scales)
    calibration = replace(calibration, scales=scales).rescored({})
    scores = calibration.scores_of(columns, descriptors)
    return SetScores(calibration, scores[is_normal], scores[~is_normal])


def print_ablation_table() -> None:
    print_header(
        "Change", "AUROC", "Recall", "False alarms", "Recall at 2.5%", "Largest AUROC changes"
    )
    baseline = np.array([score_ablation(name, dict).compute_auroc() for name in HARD_SETS])
    for description, ablation in ABLATIONS.items():
        sets = [score_ablation(name, ablation) for name in HARD_SETS]
        aurocs = np.array([scores.compute_auroc() for scores in sets])
        changes = 100 * (aurocs - baseline)
        extremes = [
            index for index in (changes.argmin(), changes.argmax()) if abs(changes[index]) >= 0.1
        ]
        false_alarm_rate, recall = compute_pooled_rates(sets, STATED_RATE)
        accuracy.row(
            description,
            float(aurocs.mean()),
            recall,
            false_alarm_rate,
            compute_comparable_recall(sets),
            ", ".join(f"{Path(HARD_SETS[i]).name} {changes[i]:+.1f}" for i in extremes),
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset", nargs="?", default="default")
    parser.add_argument("--ablate", action="store_true")
    arguments = parser.parse_args()
    accuracy.remember_embeddings()
    if arguments.ablate:
        print_ablation_table()
    else:
        print_accuracy_table(arguments.preset)
