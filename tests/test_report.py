import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest


def test_the_page_stands_alone_and_has_metrics_when_there_are_labels(cli, model, parts, good):
    assert cli("report", parts / "test").code == 0
    page = Path("report.html").read_text()
    cards = json.loads(re.search(r'id="cards">(.*?)</script>', page)[1])
    ranks = [((c["verdict"] == "ok") == (c["truth"] == "good"), -c["score"]) for c in cards]
    assert ranks == sorted(ranks)
    assert (len(cards), "Image AUROC" in page, "://" in page) == (16, True, False)
    assert cli("report", good, "gone.png").refused("1 of 2")
    assert "Image AUROC" not in Path("report.html").read_text()


def test_the_page_names_no_folder_that_the_user_did_not(cli, model, good, tmp_path):
    shutil.copy(good, "a #1.png")
    for page, link in (("report.html", "./a%20%231.png"), ("out/report.html", None)):
        assert cli("report", "a #1.png", good, "-o", page).code == 0
        text = Path(page).read_text()
        cards = json.loads(re.search(r'id="cards">(.*?)</script>', text)[1])
        assert {card["link"] for card in cards} == {link, f"file:{good}"}
        assert tmp_path.name not in text


@pytest.mark.parametrize(
    ("source", "model_path"),
    [
        ("default", "model.patchcore"),
        ("option", "models/it's  <b>$x & `y`;*.patchcore"),
        ("option", "-~a.patchcore"),
        ("option", os.fsdecode(b"line\n\xff.patchcore")),
        ("environment", "models/line 2.patchcore"),
        ("config", "models/line 2.patchcore"),
        ("config", "~/models/line 2.patchcore"),
    ],
)
def test_suggested_command_names_model_as_given(
    cli, fitted, good, tmp_path, monkeypatch, source, model_path
):
    monkeypatch.setenv("HOME", str(tmp_path))
    expected_path = os.path.expanduser(model_path)
    Path("models").mkdir()
    shutil.copy(fitted, expected_path)
    if source == "environment":
        monkeypatch.setenv("PATCHCORE_MODEL", model_path)
    Path("line.yaml").write_text(f"model: {json.dumps(model_path)}")
    options = {"option": ["-m", model_path], "config": ["-c", "line.yaml"]}.get(source, [])
    assert cli("report", good, *options).code == 0
    page = Path("report.html").read_text()
    assert tmp_path.name not in page
    command = html.unescape(re.search(r'id="command">(.*?)</code>', page)[1])
    output = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {command}"])
    arguments = os.fsdecode(output).split("\0")[:-1]
    assert arguments == ["patchcore", "update", "-m", expected_path, "--labels", "labels.csv"]
