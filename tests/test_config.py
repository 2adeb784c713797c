from pathlib import Path

import pytest

from patchcore_cli import Config, Detector, PatchcoreError, fit, hardware, load_config
from patchcore_cli.config_file import PRESETS, preset_path


def load(text, encoding="utf-8"):
    Path("c.yaml").write_bytes(text.encode(encoding))
    return load_config("c.yaml")


@pytest.mark.parametrize("rate", ["0.02", "2e-2", "2%", "2 %", "'2%'", ".02  # note"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_as_people_save_it(rate, encoding):
    config = load(f"---\r\nfalse-alarm-rate: {rate}\r\nflip: yes\r\nsize: 1e3\r\n", encoding)
    assert config == Config(false_alarm_rate=0.02, flip=True, size=1000)


@pytest.mark.parametrize("text", ["", "\ufeff", "# nothing\n", "---\n"])
def test_an_empty_file_is_the_defaults(text):
    assert load(text) == Config()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\n\tsize: 2", "c.yaml:2: use spaces"),
        ("seed: 1\nseed: 2", "c.yaml:2: seed is already set on line 1"),
        ("\nbakbone: x", "c.yaml:2: unknown key bakbone; did you mean backbone"),
        ("seed: 1\nratio: 10", "c.yaml:2: ratio: expected float <= 1"),
        ("threshold: .nan", "c.yaml:1: threshold"),
        ("ratio: 0,1", "c.yaml:1: ratio"),
        ("ratio: 0.1\nsize: 5", "not both"),
        ("preset: quick", "the presets are"),
        ("- a", "key: value"),
        ("seed: {a: 1}", "plain values"),
        ("layers: " + "[" * 50_000, "nesting"),
        ("a: &a [1]\nb: [*a, *a]", "aliases"),
        ("#" * 300_000, "larger than"),
        ("seed: !!python/name:os.system x", "c.yaml:1: seed"),
    ],
    ids=range(14),
)
def test_a_mistake_is_pointed_at(text, message):
    with pytest.raises(PatchcoreError, match=message):
        load(text)


def test_paths_are_relative_to_the_file():
    Path("sub").mkdir()
    Path("sub/c.yaml").write_text("weights: w.pth\ndata: 2024\nkeep: a.png\nroi: auto")
    assert load_config("sub/c.yaml") == Config(
        weights="sub/w.pth", data="sub/2024", keep=("sub/a.png",), roi="auto"
    )


def test_presets_are_whole_recipes_that_files_can_build_on():
    assert {path.stem for path in preset_path("default").parent.iterdir()} == set(PRESETS)
    assert load_config("default") == load_config("default", load_config("paper")) == Config()
    config = load("preset: paper\nsize: 5\nbackbone: resnet18")
    assert (config.crop, config.size, config.ratio, config.layers) == (0.875, 5, None, ())


def test_flags_beat_the_file_and_a_contradiction_is_refused(cli, model, good, tiny_yaml):
    Path("c.yaml").write_text("threshold: 0")
    assert cli("score", good, "-c", "c.yaml").code == 1
    assert cli("score", good, "-c", "c.yaml", "--threshold", 1000).code == 0
    assert cli("score", good, "-c", tiny_yaml).code == 0
    assert cli("score", good, "-c", "paper").refused("backbone", "test_resnet")
    assert cli("score", good, "--threshold", "nan").refused("threshold")
    Path("c.yaml").write_text(f"roi: {good}")
    assert cli("score", good, "-c", "c.yaml").refused("mask")


def test_no_key_is_silently_ignored(cli, model, good, detector, parts, tiny):
    Path("c.yaml").write_text("false_alarm_rate: 30%")
    expected = sorted(detector.model.calibration.counted)[17]  # Rank 18 of 24.
    assert cli("score", good, "-c", "c.yaml").records[0]["threshold"] == pytest.approx(expected)
    assert cli("update", good, "-c", "c.yaml").refused("threshold")
    Path("c.yaml").write_text("roi: auto")
    assert cli("score", good, "-c", "c.yaml").refused("roi")
    with pytest.raises(PatchcoreError, match="views"):
        fit(parts, config=tiny.replace(flip=True))


def test_a_config_made_in_python_is_checked(parts):
    with pytest.raises(PatchcoreError, match="false_alarm_rate"):
        fit(parts, config=Config(false_alarm_rate=5))


@pytest.mark.parametrize(("quota", "threads"), [("250000 100000", 3), ("max 100000", 8)])
def test_a_containers_quota_is_honoured(monkeypatch, tmp_path, quota, threads):
    monkeypatch.setattr(hardware, "CGROUP", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8))
    (tmp_path / "cpu.max").write_text(quota)
    assert (hardware.thread_count(None), hardware.thread_count(5)) == (threads, 5)


def test_a_rate_moves_the_threshold_unless_one_was_chosen(
    cli, model, good, parts, detector, caplog
):
    expected = pytest.approx(sorted(detector.model.calibration.counted)[17])
    assert cli("score", good, "--false-alarm-rate", "30%").records[0]["threshold"] == expected
    assert Detector.load(model, false_alarm_rate=0.3).threshold == expected
    assert Detector(detector.model, Config(false_alarm_rate=0.3)).threshold == expected
    chosen = cli("evaluate", "--data", parts, "--set-threshold", "--format", "json").json
    outcome = cli("score", good, "--false-alarm-rate", "30%")
    assert outcome.records[0]["threshold"] == chosen["threshold"]
    assert "rate is not used" in outcome.err
    caplog.clear()
    assert Detector.load(model, false_alarm_rate=0.3).threshold == chosen["threshold"]
    assert "rate is not used" in caplog.text


def test_a_threshold_from_another_scale_gets_a_notice(cli, model, bad):
    assert "a usual good part scores 1" in cli("score", bad, "--threshold", 4.9).err
    assert cli("score", bad, "--threshold", 1.3).err == ""
