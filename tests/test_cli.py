import csv
import io
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support import COMMAND, NO_NETWORK, scoring_only, spawn

from patchcore_cli import Detector, fit
from patchcore_cli.hardware import gpu_count


def stream(*arguments):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([*COMMAND, "score", "-", *arguments], bufsize=0, **pipes)


def ask(process, path):
    process.stdin.write(os.fsencode(path) + b"\n")
    return json.loads(process.stdout.readline())


def test_exit_codes(cli, model, good, bad):
    Path("empty").mkdir()
    codes = {
        (good,): 0,
        (good, bad): 1,
        (bad, "--exit-zero"): 0,
        ("missing.png", bad): 2,
        ("missing.png", "--exit-zero"): 2,
        ("empty",): 2,
        (good, "--nonesuch"): 2,
        (good, "-m", "missing"): 2,
    }
    assert {arguments: cli("score", *arguments).code for arguments in codes} == codes


def test_a_crash_exits_two(cli, model, good, monkeypatch):
    monkeypatch.setattr(Detector, "inspect", lambda *_: 1 / 0)
    outcome = cli("score", good)
    assert (outcome.code, len(outcome.err.splitlines())) == (2, 1)


def test_the_records(cli, fitted, good, bad, monkeypatch):
    monkeypatch.setenv("PATCHCORE_MODEL", str(fitted))
    ok, error, anomaly = cli("score", good, "missing.png", bad).records
    assert list(ok) == ["path", "verdict", "score", "threshold", "model", "regions", "warnings"]
    assert (ok["verdict"], ok["regions"]) == ("ok", [])
    assert ok["model"] == cli("info", "--format", "json").json["digest"]
    assert (error["verdict"], error["score"], "No such file" in error["error"]) == (
        "error",
        None,
        True,
    )
    assert anomaly["reason"] in cli("info", "--format", "json").json["checks"]
    for style in ("table", "csv", "junit"):
        assert anomaly["reason"] in cli("score", bad, "--format", style).out
    assert list(anomaly["regions"][0]) == ["box", "area", "peak"]


@pytest.mark.parametrize(
    "arguments",
    [
        ["--help"],
        ["fit", "--help"],
        ["info"],
        ["score", "x.png"],
        ["heatmap", "x.png", "--explain"],
    ],
)
def test_scoring_needs_neither_torch_nor_a_network(model, good, arguments):
    shutil.copy(good, "x.png")
    done = spawn(*arguments, prelude=NO_NETWORK + scoring_only())
    assert (done.returncode, done.stderr) == (0, b"")


def test_the_telemetry_of_openvino_is_never_loaded(model, good):
    watch = """
import os, sys
sys.addaudithook(lambda e, a: e == "import" and "telemetry" in a[0] and os._exit(99))
"""
    assert spawn("score", good, prelude=watch).returncode == 0


def test_scoring_needs_no_cache_and_passes_over_a_damaged_one(model, good):
    def score(cache):
        return spawn("score", good, env=os.environ | {"PATCHCORE_CACHE": str(cache)}).stdout

    first = score("cache")
    compiled = max(Path("cache/compiled").iterdir(), key=lambda path: path.stat().st_size)
    data = compiled.read_bytes()
    compiled.write_bytes(data[: len(data) // 2] + bytes(500) + data[len(data) // 2 + 500 :])
    assert first == score("cache") == score(good / "not a folder") != b""


def test_fitting_opens_no_connection_once_the_weights_are_here(parts, tiny_yaml):
    assert spawn("fit", "--data", parts, "-c", tiny_yaml, prelude=NO_NETWORK).returncode == 0


def test_no_network_for_the_weights(parts, tmp_path):
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    done = spawn("fit", "--data", parts, "--backbone", "test_resnet", env=env)
    assert done.returncode == 2
    assert b"--weights" in done.stderr.splitlines()[-1]


@pytest.mark.skipif(gpu_count() > 0, reason="there is a GPU")
def test_cuda_without_a_gpu(cli, model, good, parts):
    assert cli("score", good, "--device", "cuda").refused("--device cpu")
    assert cli("fit", "--data", parts, "--device", "cuda").refused("--device cpu")


def test_path_lists(model, good, bad):
    shutil.copy(bad, "new\nline.png")
    Path("list.txt").write_text(f"\ufeff{good}\r\n\r\n  \n{bad}")
    with open("list.txt") as file:
        listed = spawn("score", "-", stdin=file)
    nul = spawn("score", "-0", "-", input=f"{good}\0new\nline.png\0".encode())
    for done in (listed, nul):
        assert [json.loads(line)["verdict"] for line in done.stdout.splitlines()] == [
            "ok",
            "anomaly",
        ]
    assert spawn("score", "-", input=b"").returncode == 2
    assert b"-0" in spawn("score", "-", input=b"a.png\0b.png\0").stderr


def test_an_image_on_stdin_is_one_error(model, good):
    done = spawn("score", "-", input=good.read_bytes())
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, b"", 1)
    assert b"takes paths" in done.stderr


def test_a_stream_answers_a_blank_line_and_outlives_a_copy_over_its_model(model, good, tiny, parts):
    fit(parts, "other.patchcore", tiny.replace(size=50))
    with stream() as process:
        first = ask(process, good)
        assert ask(process, "")["error"] == "a blank line names no image"
        for contents in (Path("other.patchcore").read_bytes(), b""):
            model.write_bytes(contents)
            assert ask(process, good) == first


def test_a_stream_answers_at_once_outlives_a_refit_and_stops_on_ctrl_c(
    cli, model, good, parts, tiny_yaml
):
    with stream() as process:
        first = ask(process, good)
        assert cli("fit", "--data", parts, "-c", tiny_yaml, "--size", 50).code == 0
        assert ask(process, good) == first
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
        assert b"Traceback" not in process.stderr.read()


def test_a_closed_pipe_gives_141(model, bad):
    with stream() as process:
        ask(process, bad)
        process.stdout.close()
        process.stdin.write(os.fsencode(bad) + b"\n")
        assert (process.wait(30), process.stderr.read()) == (141, b"")


def test_a_full_disk_on_stdout_is_an_error(model, good):
    with open("/dev/full", "w") as full:
        assert subprocess.run([*COMMAND, "score", good], stdout=full).returncode == 2


def test_csv_cells_cannot_be_formulas(cli, model, good):
    names = ["=1+1.png", "@SUM(1).png", "+x.png", 'a,"b";=c.png']
    for name in names:
        shutil.copy(good, name)
    rows = list(csv.DictReader(io.StringIO(cli("score", *names, "--format", "csv").out)))
    assert [row["path"] for row in rows] == [*(f"'{name}" for name in names[:3]), names[3]]
    assert float(rows[0]["score"]) < float(rows[0]["threshold"])


def test_junit(cli, model, good, bad):
    shutil.copy(bad, "<a>&\x01불.png")
    root = ElementTree.fromstring(
        cli("score", good, "<a>&\x01불.png", "gone", "--format", "junit").out
    )
    assert [root[0].get(key) for key in ("tests", "failures", "errors")] == ["3", "1", "1"]
    assert [[child.tag for child in case] for case in root[0]] == [[], ["failure"], ["error"]]
    assert root[0][1].get("name") == "<a>&\\x01불.png"


def test_the_version(cli):
    assert cli("--version").out.startswith("patchcore 0.")


def test_an_option_given_twice_is_an_error(cli, model, good):
    assert cli("score", good, "-m", model, "--model", model).refused("--model", "more than once")
    assert cli("score", good, "--threshold=1", "--threshold", 2).refused("more than once")


def test_a_closed_stdout_is_an_error(model, good):
    done = subprocess.run(["sh", "-c", '"$@" >&-', "-", *COMMAND, "score", good], stderr=-1)
    assert (done.returncode, done.stderr[:23]) == (2, b"error: stdout is closed")


@pytest.mark.parametrize("module", ["typer", "numpy", "cv2", "openvino"])
def test_ctrl_c_during_any_import(model, good, module):
    prelude = f"""
import os, signal, sys
def interrupt(event, details):
    if event == "import" and details[0] == "{module}":
        os.kill(os.getpid(), signal.SIGINT)
sys.addaudithook(interrupt)
"""
    done = spawn("score", good, prelude=prelude)
    assert (done.returncode, b"Traceback" in done.stderr) == (130, False)


def test_a_named_pipe_is_refused_wherever_a_file_is_read(cli, model, good):
    os.mkfifo("pipe.npy")
    for arguments in (
        ("score", good, "-m"),
        ("score", good, "-c"),
        ("info",),
        ("subsample", "--size", 1),
        ("label", good, "--answers"),
    ):
        assert cli(*arguments, "pipe.npy").refused("not a regular file")


def test_csv_on_a_terminal_stays_text(cli, model, good, monkeypatch):
    shutil.copy(good, "\x1b[2J.png")
    assert "\x1b[2J.png" in cli("score", "\x1b[2J.png", "--format", "csv").out
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    shown = cli("score", "\x1b[2J.png", "--format", "csv").out
    assert ("\x1b" in shown, "\\x1b[2J.png" in shown) == (False, True)


def test_clustering_never_loads_faiss_beside_scikit_learn(model, parts):
    no_faiss = "import sys; sys.modules['faiss'] = None"
    for command in ("cluster", "label", "report"):
        assert spawn(command, parts / "test", prelude=no_faiss).returncode == 0
