import shutil
from pathlib import Path

import numpy as np
import pytest
from support import write_images

from patchcore_cli import Detector, PatchcoreError, fit, update
from patchcore_cli.calibration.calibration import Threshold
from patchcore_cli.demo import draw_part
from patchcore_cli.store.model import Model


def new_parts(seeds):
    return [draw_part(np.random.default_rng([7, seed]), 128, play=0)[0] for seed in seeds]


def test_a_far_image_needs_force_then_passes_and_can_be_undone(cli, model, bad, parts):
    before = model.read_bytes()
    assert cli("update", bad).refused("--force")
    assert model.read_bytes() == before
    assert cli("update", bad, "--force").code == 0
    assert cli("score", bad).code == 0
    assert cli("score", parts / "test/chip/000.png").code == 1
    facts = cli("info", "--format", "json").json
    assert (facts["added"], facts["can_undo"]) == ([str(bad)], True)
    assert cli("update", "--undo").code == 0
    assert model.read_bytes() == before
    assert cli("update", "--undo").refused("no update")


def test_it_needs_no_training_images_and_keeps_the_users_threshold(cli, train, tiny, bad):
    fit(train, config=tiny.replace(threshold=0.9))
    shutil.rmtree(train)
    added = write_images("more", new_parts(range(3)))
    assert update([added], force=True).calibration.threshold.value == 0.9
    assert cli("score", added).code == 0
    assert cli("heatmap", bad, "--explain").code == 0


def test_many_updates_keep_the_bank_bounded(train, tiny, bad):
    first = fit(train, config=tiny.replace(max_size=200))
    for step in range(6):
        added = write_images(f"more{step}", new_parts(range(10 * step, 10 * step + 10)))
        model = update([added], force=True)
        assert {result.verdict for result in Detector(model, tiny).score_many([added])} == {"ok"}
    assert 200 < len(model.bank.rows) <= 300
    assert model.calibration.threshold.value <= first.calibration.threshold.value
    assert Detector(model, tiny).score(bad).verdict == "anomaly"


def test_adding_a_suspect_vouches_for_it(train, tiny, bad):
    shutil.copy(bad, train / "rare.png")
    assert fit(train, config=tiny).calibration.suspects
    model = update([train / "rare.png"], force=True)
    assert not model.calibration.suspects
    assert Detector(model, tiny).score(bad).verdict == "ok"


def test_a_change_by_someone_outside_our_lock_is_not_lost(model, good):
    def meddle(stage, done, total):
        Model.load(model).with_threshold(Threshold(7, "user")).save(model)

    with pytest.raises(PatchcoreError, match="meanwhile"):
        update([good], progress=meddle)
    assert Model.load(model).calibration.threshold.value == 7


def test_the_guard_cannot_be_crept_past(cli, model):
    def step(strength):
        image = new_parts([0])[0].astype(int)
        image[58:68, 88:98] += (0, 0, strength)
        return write_images(f"step{strength}", [image.clip(0, 255).astype(np.uint8)])

    steps = list(map(step, range(4, 100, 4)))
    far = next(r for r in cli("score", *steps).records if r["score"] > 1.4 * r["threshold"])
    for folder in steps:
        if (outcome := cli("update", folder)).code:
            break
    assert outcome.refused("looks defective")
    assert 0 < steps.index(folder) <= steps.index(Path(far["path"]).parent)
