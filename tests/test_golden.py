"""Models that a release fitted with pretrained weights keep their scores, check by check."""

import json
import runpy

import pytest
from support import ROOT

from patchcore_cli import inference

GOLDEN_DIRECTORY = ROOT / "tests/golden"
CASES = sorted(path.parent for path in GOLDEN_DIRECTORY.glob("*/*/expected.json"))
golden = runpy.run_path(str(GOLDEN_DIRECTORY / "make_golden.py"))

# In normalized units: 1 is the distance from the median to the 90th percentile of normal images.
TOLERANCE = 0.01
SCORE_SCALE = 0.1  # One normalized unit of the fused score.


@pytest.fixture(autouse=True)
def _disable_bfloat16(monkeypatch):
    """The scores were recorded in float32."""
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "ALL")
    inference.has_bfloat16.cache_clear()
    yield
    inference.has_bfloat16.cache_clear()


def load_expected(case):
    return json.loads((case / "expected.json").read_text())


@pytest.mark.usefixtures("pretrained")
@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.parent.name}-{case.name}")
def test_released_model_keeps_its_scores(case):
    expected = load_expected(case)
    golden["restore_model"](case / "model.safetensors", "model.patchcore")
    actual = golden["measure_scores"]("model.patchcore", sorted(case.glob("*.png")))
    for record in expected["images"].values():
        for key in ("score", "map"):
            record[key] = pytest.approx(record[key], abs=TOLERANCE * SCORE_SCALE)
        record["checks"] = {
            key: pytest.approx(score, abs=TOLERANCE * expected["check_scales"].get(key, 1))
            for key, score in record["checks"].items()
        }
    assert actual == expected["images"]


def test_cases_cover_every_check_groups_and_defect_types():
    records = [record for case in CASES for record in load_expected(case)["images"].values()]
    checks = {key.split(".")[0] for record in records for key in record["checks"]}
    assert checks == {"surface", "layout", "colour", "count", "spot"}
    assert {record["group"] for record in records} == {None, "board", "flange"}
    assert {record["defect_type"] for record in records} == {None, "scratch", "unknown"}
