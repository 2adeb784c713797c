"""Commands are really killed, at each of their writes in turn."""

import multiprocessing
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import remember_alignments

from patchcore_cli.cli.main import run
from patchcore_cli.store.features import Features
from patchcore_cli.store.model import Model

# Forking from a server that has the libraries loaded makes a new process cheap.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(
    ["patchcore_cli.training.extract", "patchcore_cli.inference", "pytest", "scipy.spatial"]
)


def child(arguments, folder, env, sign, point):
    os.chdir(folder)
    os.environ.update(env)
    remember_alignments(Path(env["TEST_ALIGNMENTS"]))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if sign == signal.SIGXFSZ:  # Writes past this size fail, as on a full disk.
        resource.setrlimit(resource.RLIMIT_FSIZE, (point, point))
    events = iter(range(10**9))

    def watch(event, details):
        writes = event in ("open", "os.rename") and ".partial" in str(details[0])
        deletes = event == "os.remove" and "safetensors" in str(details[0])
        if (
            sign in (signal.SIGKILL, signal.SIGINT)
            and (writes or deletes)
            and next(events) == point
        ):
            os.kill(os.getpid(), sign)

    sys.addaudithook(watch)
    os._exit(run([str(argument) for argument in arguments]))


def start(*arguments, sign=None, point=0):
    process = processes.Process(
        target=child, args=(arguments, os.getcwd(), dict(os.environ), sign, point)
    )
    process.start()
    return process


def finish(process):
    process.join(120)
    return process.exitcode


def interruptions(sign, *arguments):
    """Yield after stopping the command at its first write, then its second, until it finishes."""
    for point in range(100):
        code = finish(start(*arguments, sign=sign, point=point))
        if code == 0:
            assert point > 0
            return
        assert code == (130 if sign == signal.SIGINT else -sign)
        yield


@pytest.fixture(scope="module")
def quick(tiny_yaml):
    """The same writes, with less work between them."""
    path = tiny_yaml.with_name("quick.yaml")
    path.write_text(tiny_yaml.read_text() + "checks: [distance]\nscreen: false\n")
    return path


@pytest.mark.parametrize("sign", [signal.SIGKILL, signal.SIGINT])
def test_an_interrupted_fit_leaves_a_whole_model(cli, model, parts, quick, sign):
    command = ("fit", "--data", parts / "test/good", "-c", quick, "--force")
    assert cli(*command, "-o", "expected.patchcore").code == 0
    old, new = model.read_bytes(), Path("expected.patchcore").read_bytes()
    for _ in interruptions(sign, *command):
        assert model.read_bytes() in (old, new)
    assert model.read_bytes() == new
    assert sign == signal.SIGKILL or not list(Path().glob(".*partial"))


def test_a_killed_extract_leaves_whole_features(cli, train, tiny_yaml):
    command = ("extract", "--data", train, "-c", tiny_yaml)
    cli(*command)
    (train / "000.png").unlink()
    for _ in interruptions(signal.SIGKILL, *command):
        features = Features.load(Path("features"))
        assert len(list(features.read(features.manifest.shards))) == len(features.manifest.images)
    assert len(Features.load(Path("features")).manifest.images) == 23
    assert len(list(Path("features").iterdir())) == 4


def test_other_writers_leave_the_old_file_when_killed(cli, model, parts, tiny_yaml):
    cli("extract", "--data", parts, "-c", tiny_yaml)
    cli("subsample", "--no-screen")
    cli("report", parts / "test/good")
    for output, command in (
        ("model.patchcore", ("evaluate", "--data", parts, "--set-threshold")),
        ("model.patchcore", ("update", parts / "test/good", "--force")),
        ("bank.safetensors", ("subsample", "--size", 10, "--no-screen")),
        ("report.html", ("report", parts / "test/chip")),
    ):
        old = Path(output).read_bytes()
        for _ in interruptions(signal.SIGKILL, *command):
            assert Path(output).read_bytes() == old
        assert Path(output).read_bytes() != old


@pytest.mark.parametrize("room", [2_000, 200_000])
def test_a_full_disk(model, parts, tiny_yaml, room):
    old = model.read_bytes()
    for command in (("fit", "--data", parts, "-c", tiny_yaml), ("update", parts / "test/good")):
        assert finish(start(*command, sign=signal.SIGXFSZ, point=room)) == 2
    assert (model.read_bytes(), os.listdir()) == (old, [model.name])


def test_disk_space_is_checked_first(cli, parts, tiny_yaml, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    assert cli("extract", "--data", parts, "-c", tiny_yaml).refused("not enough disk space")
    assert not list(Path("features").glob("shard*"))


def test_resuming_redoes_only_what_changed(cli, train, tiny_yaml, good):
    def shards(*options):
        assert cli("extract", "--data", train, "-c", tiny_yaml, *options).code == 0
        return {(path.name, path.stat().st_mtime_ns) for path in Path("features").glob("shard*")}

    first = shards()
    assert shards() == first
    shutil.copy(good, train / "020.png")
    second = shards()
    assert len(second & first) == 1
    assert not shards("--layers", "2") & second


def test_two_writers_lose_nothing(model, parts, quick):
    updates = [start("update", path, "--force") for path in sorted(parts.glob("test/good/*"))[:3]]
    assert [finish(process) for process in updates] == [0, 0, 0]
    assert len(Model.load(model).images) == 27
    fits = [
        start("fit", "--data", parts, "-c", quick, "--size", size, "--force") for size in (50, 60)
    ]
    assert [finish(process) for process in fits] == [0, 0]
    assert len(Model.load(model).bank.rows) in (50, 60)


LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--max-restarts=1"]
TORCHRUN += ["--rdzv-backend=c10d", "--local-addr=127.0.0.1"]
KILL_ONCE = """
import os, signal, sys
from patchcore_cli.__main__ import main

def watch(event, details):
    if event == "os.rename" and "shard-" in str(details[1]):
        with open("written", "a") as log:
            print(details[1], file=log)

sys.addaudithook(watch)
if os.environ["RANK"] == "1" and not os.path.exists("killed"):
    open("killed", "w").close()
    from patchcore_cli.coreset import greedy
    greedy.select = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
main()
"""


def test_three_ranks_survive_a_kill_and_pick_the_same_bank(cli, train, bad, tiny_yaml):
    """Two shards among three ranks, so one rank has no points at all."""
    shutil.copy(bad, train / "dirty.png")
    Path("rank.py").write_text(KILL_ONCE)
    launch = [*TORCHRUN, "--rdzv-endpoint=127.0.0.1:0", "--nproc-per-node=3", "rank.py"]
    command = ["fit", "--data", train, "-c", tiny_yaml]
    subprocess.run([*launch, *command], env=os.environ | LOOPBACK, check=True, timeout=240)
    assert len(Path("written").read_text().splitlines()) == 2
    cli(*command, "-o", "alone.patchcore")
    together, alone = (Model.load(Path(name)) for name in ("model.patchcore", "alone.patchcore"))
    rows = [set(map(tuple, model.bank.sources.tolist())) for model in (together, alone)]
    assert len(rows[0] & rows[1]) > 0.98 * len(rows[1])
    assert together.calibration.threshold.value == pytest.approx(
        alone.calibration.threshold.value, 1e-2
    )
    assert [suspect.image for suspect in together.calibration.suspects] == [24]


def test_two_machines_meet_again_after_a_crash_on_one(parts, quick):
    """Two agents, each of which counts its own restarts."""
    Path("rank.py").write_text(KILL_ONCE)
    with socket.create_server(("127.0.0.1", 0)) as free:
        endpoint = f"--rdzv-endpoint=127.0.0.1:{free.getsockname()[1]}"
    command = [*TORCHRUN, endpoint, "--nnodes=2", "rank.py", "fit", "--data", parts, "-c", quick]
    agents = [subprocess.Popen(command, env=os.environ | LOOPBACK) for _ in range(2)]
    try:
        assert [agent.wait(240) for agent in agents] == [0, 0]
    finally:
        for agent in agents:
            agent.terminate()
    assert len(Model.load(Path("model.patchcore")).images) == 24
