import os
import re
import runpy
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import yaml
from support import DOCS, ROOT, blocks, pixels_of, shell

import patchcore_cli
from patchcore_cli import Config, Detector, fit, load_config
from patchcore_cli.checks.catalogue import CHECKS
from patchcore_cli.store.model import Model


def test_the_command_reference_is_current():
    page = runpy.run_path(str(DOCS / "generate.py"))["commands_page"]()
    assert (DOCS / "commands.md").read_text() == page, "run make docs"


def test_every_key_and_public_name_is_documented():
    for page, names in (
        ("configuration.md", Config.__struct_fields__),
        ("python.md", patchcore_cli.__all__),
    ):
        text = (DOCS / page).read_text()
        assert [name for name in names if not re.search(rf"`{name}[`(.]", text)] == []
    Path("c.yaml").write_text(blocks("configuration.md", "yaml")[0])
    assert load_config("c.yaml").false_alarm_rate == 0.005


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *DOCS.glob("*.md")):
        links = re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())
        assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_scoring_only_list_is_the_first_part_of_the_dependencies():
    first = (ROOT / "pyproject.toml").read_text().split("    # ")[1]
    assert (DOCS / "scoring-only.txt").read_text().split() == re.findall(r'"(.+)",', first)


@pytest.mark.skipif(not shutil.which("jq"), reason="needs jq")
def test_the_pipeline_recipes(model, parts, tiny_yaml):
    shutil.copytree(parts, "parts")
    steps = yaml.safe_load(blocks("pipelines.md", "yaml")[0])["jobs"]["inspect"]["steps"]
    script = "\n".join([*blocks("pipelines.md", "sh"), steps[3]["run"]])
    shell(script.replace("-c fast", f"-c {tiny_yaml}"))
    assert len(Path("scores.csv").read_text().splitlines()) == 17
    assert Path("rejects.txt").read_text().startswith("parts/test/stain")
    assert all(map(os.path.exists, ("model.onnx", "fast.patchcore", "plots")))
    assert 'tests="4"' in Path("inspection.xml").read_text()


def test_the_check_in_the_architecture_page_serves_everywhere(cli, parts, tiny, good, monkeypatch):
    names = {}
    exec(blocks("architecture.md", "python")[0], names)
    plain = Detector(fit(parts, "plain.patchcore", tiny.replace(checks=["distance"])), tiny)
    CHECKS.append(names["Uniformity"])
    try:
        fit(parts, config=tiny.replace(checks=["distance", "uniformity"]))
        assert cli("update", good).code == 0
        assert cli("info", "--format", "json").json["checks"][-1] == "uniformity"
        model = Model.load(Path("model.patchcore"))
        # Without the camera's limits, which would reject a blank frame first.
        replace(model, calibration=replace(model.calibration, camera=None)).save(Path(model.file))
        assert cli("export").code == 0
        usual = Detector.load("model.patchcore")
        monkeypatch.setenv("PATCHCORE_RUNTIME", "torch")
        as_on_a_gpu = Detector.load("model.patchcore")
    finally:
        CHECKS.pop()
    blank = np.broadcast_to(pixels_of(good)[0, 0], (128, 128, 3)).copy()
    result = usual.score(blank)
    assert (usual.score(good).verdict, result.verdict, bool(result.regions)) == (
        "ok",
        "anomaly",
        True,
    )
    assert (result.reason, plain.score(blank).verdict) == ("uniformity", "ok")
    exported = onnxruntime.InferenceSession("model.onnx").run(["score"], {"pixels": blank[None]})
    assert [exported[0][0], as_on_a_gpu.score(blank).score] == pytest.approx(
        [result.score] * 2, 1e-3
    )
    assert cli("score", good).refused("newer version")
