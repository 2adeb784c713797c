from types import SimpleNamespace

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from patchcore_cli import Config, extract, fit
from patchcore_cli.calibration.calibration import Calibration
from patchcore_cli.calibration.held_out import HeldOut
from patchcore_cli.calibration.scales import Scales
from patchcore_cli.calibration.suspects import Suspect
from patchcore_cli.calibration.threshold import estimate_threshold, from_labelled_scores
from patchcore_cli.checks.backend import Backend
from patchcore_cli.checks.check import Check, Finding, Scale
from patchcore_cli.checks.distance import Distance

BANK = SimpleNamespace(rows=np.eye(2))


class Unshared:
    scale = Check.scale


def test_held_out_scores_match_a_plain_oracle(train, plain):
    (train / "copy.png").write_bytes((train / "003.png").read_bytes())
    features = extract(train, config=plain)
    model = fit(features=features)
    bank, parts, expected = model.bank, model.calibration.parts, []
    for views in features.read(features.manifest.shards):
        patches = (views.original.patches - bank.projection.mean) @ bank.projection.axes.T
        others = bank.rows[parts[bank.sources[:, 0]] != parts[views.image]]
        expected.append(np.sort(cdist(patches, others).min(1))[-3:].mean())
    assert parts[-1] == 3
    np.testing.assert_allclose(
        model.calibration.held_out.scores["distance.distance"], expected, 1e-4
    )


def test_a_saved_model_can_be_calibrated_again(detector, parts, tiny):
    old = detector.model.calibration
    for config in (tiny, tiny.replace(false_alarm_rate=0.2)):
        again = Calibration.of(
            detector.model.checks,
            old.held_out,
            old.parts,
            old.suspects,
            detector.model.bank,
            config,
        )
        assert again.threshold == fit(parts, config=config).calibration.threshold
    assert again.threshold.value < old.threshold.value


@pytest.mark.parametrize(
    ("count", "rate", "most"),
    [(99, 0.01, 0.013), (300, 0.05, 0.055), (20, 0.01, 0.013), (4, 0.01, 0.013), (30, 0.02, 0.02)],
)
def test_the_threshold_keeps_its_false_alarm_rate(count, rate, most):
    draws = np.sort(np.random.default_rng(0).gumbel(4, 0.15, (2000, count)))
    levels = np.array([estimate_threshold(s, rate, 0.12) for s in draws])
    assert rate / 30 < np.mean(1 - np.exp(-np.exp(-(levels - 4) / 0.15))) < most


def test_one_odd_photo_among_thirty_hardly_moves_the_threshold():
    scores = np.sort(np.random.default_rng(0).gumbel(1, 0.05, 30))
    levels = [estimate_threshold(np.append(scores[:-1], top), 0.02, 0.1) for top in (scores[-1], 9)]
    assert levels[0] == levels[1]


def test_a_labelled_threshold_lies_in_the_gap():
    assert from_labelled_scores(np.array([1.0, 2, 3]), np.array([5.0, 9])) == 4


def test_one_finding_alone_is_enough_and_a_blind_one_changes_nothing():
    random, parts = np.random.default_rng(0), np.arange(200)
    scores = {f"{name}.{name}": random.gumbel(4, 0.15, 200) for name in ("distance", "other")}
    scores["blind.blind"] = np.ones(200)
    checks = {"distance": Distance(1, False), "other": Unshared(), "blind": Unshared()}
    held_out = HeldOut(scores, np.zeros((200, 2)), parts[:0], np.zeros((0, 0, 2)))
    calibration = Calibration.of(checks, held_out, parts, (), BANK, Config())
    level, query = calibration.threshold.value, SimpleNamespace(backend=Backend())
    assert calibration.rate == 0.02
    assert (calibration.counted > level).sum() <= 4
    for odd in scores:
        values = {key: np.median(each) * (3 if key == odd else 1) for key, each in scores.items()}
        findings = {
            k: Finding.of(k.split(".")[1], v, np.array([0, v / 2])) for k, v in values.items()
        }
        judged = calibration.judge(query, findings, level)
        assert judged.map(0).max() == pytest.approx(judged.score, 1e-4)
        assert judged.score > level
        assert calibration.scales[0].reason(findings, 0) == odd.split(".")[1]


def test_only_named_or_vouched_outliers_are_left_out_of_the_threshold():
    scores = np.append(np.linspace(4, 5, 200), [9, 9, 9])
    parts, checks = np.arange(len(scores)), {"distance": Distance(1, False)}
    held_out = HeldOut({"distance.distance": scores}, 0 * scores[:, None], parts[:0], parts[:0])
    made = Calibration.of(checks, held_out, parts, (Suspect(200, 1),), BANK, Config(), [0, 201])
    assert np.flatnonzero(np.isnan(made.counted)).tolist() == [200, 201]


def test_a_loose_threshold_is_judged_by_the_surface_in_any_order_of_the_checks():
    scales = Scales({"layout.layout": Scale(1, 1, 1), "surface.surface": Scale(2, 0.2, 1)})
    assert scales.looseness(1.3) == pytest.approx(1.3)
