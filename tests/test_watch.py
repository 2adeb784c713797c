import os
import shutil
import threading
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support import NO_NETWORK, Running, pixels_of, scoring_only, until, write_video

from patchcore_cli import Detector
from patchcore_cli.service.drift import WINDOW, Drift
from patchcore_cli.service.live_model import LiveModel
from patchcore_cli.service.watcher import Watcher

# As on a network share, where neither events nor leases show what another machine writes.
NO_EVENTS = """
from patchcore_cli.service import inotify, snapshot
inotify.Inotify.add_watch = lambda *_: True
snapshot.has_writer = lambda _: None
"""


@pytest.fixture(autouse=True)
def _inbox():
    os.mkdir("in")


def watching(*options, prelude=""):
    return Running("watch", "in", "--settle", 0.1, *options, prelude=prelude, ready="watching")


def names(records):
    return [os.path.relpath(record["path"], "in") for record in records]


@pytest.mark.parametrize("events", ["", NO_EVENTS], ids=["local", "share"])
def test_one_line_for_each_whole_image_in_order(model, good, bad, events):
    data = bad.read_bytes()
    with watching(prelude=NO_NETWORK + scoring_only() + events) as watch:
        for name in ("z.json", ".hidden.png", "z.png.tmp", "~z.png", "z.part.png"):
            Path("in", name).write_bytes(b"{}" if name == "z.json" else data)
        shutil.copy2(good, "in/c.png")
        for part in (data[:100], data[100:900], data[900:]):
            time.sleep(0.3)
            with open("in/b.png", "ab") as file:
                file.write(part)
        time.sleep(0.02)
        os.rename("in/z.png.tmp", "in/a.png")
        time.sleep(0.02)
        os.mkdir("in/monday")
        shutil.copy(good, "in/monday/0.png")
        watch.records(4)
        shutil.copy(bad, "in/c.png")
        watch.records(5)
        assert watch.stop() == 0
    assert names(watch.records()) == ["c.png", "b.png", "a.png", "monday/0.png", "c.png"]
    assert [r["verdict"] == "ok" for r in watch.records()] == [True, False, False, True, False]


def test_a_restart_misses_nothing_and_repeats_nothing(cli, model, good):
    shutil.copy(good, "in/before.png")
    with watching() as watch:
        watch.records(1)
        assert cli("watch", "in").refused("watched", "already")
        os.rename("in/before.png", "in/renamed.png")
        shutil.copy(good, "in/last.png")
        watch.records(2)
        watch.stop()
    assert names(watch.records()) == ["before.png", "last.png"]
    shutil.copy2(good, "in/meanwhile.png")
    with watching() as watch:
        shutil.copy(good, "in/after.png")
        assert names(watch.records(2)) == ["meanwhile.png", "after.png"]


def test_moving_never_overwrites_and_a_new_model_is_taken_up(cli, model, good, bad):
    Path("in/anomaly").mkdir()
    Path("in/anomaly/x.png").write_text("earlier")
    with watching("--move-to", "in") as watch:
        for count, image in enumerate((bad, bad, good), 1):
            shutil.copy(image, "in/x.png")
            watch.records(count)
        assert cli("update", good).code == 0
        until(lambda: "now judging" in watch.err)
        model.write_bytes(b"damaged")
        until(lambda: "still judging" in watch.err)
        write_video("in/clip.mkv", [pixels_of(good), pixels_of(bad)], "ffv1", "bgr0")
        watch.records(5)
        Path("in/cut.png").write_bytes(good.read_bytes()[:500])
        records = watch.records(6)
    moved = ["anomaly/x-2.png", "anomaly/x-3.png", "ok/x.png", *["anomaly/clip.mkv"] * 2]
    assert [r["moved_to"] for r in records] == [f"in/{name}" for name in (*moved, "error/cut.png")]
    assert Path("in/anomaly/x.png").read_text() == "earlier"
    assert Path("in/anomaly/x-3.png").read_bytes() == bad.read_bytes()
    assert sorted(os.listdir("in")) == ["anomaly", "error", "ok"]
    assert records[0]["model"] == records[2]["model"] != records[3]["model"]


def test_a_line_that_was_not_printed_comes_after_a_restart(model, bad):
    shutil.copy(bad, "in/x.png")
    watcher = Watcher(Path("in"), LiveModel(model, Detector.load), Path("out"), 0.05, 1)
    for _ in range(2):
        records = watcher.generate_records(threading.Event())
        assert next(records)["moved_to"] == "out/anomaly/x.png"
        records.close()


@pytest.mark.parametrize(("is_ours", "name"), [(True, "x.png"), (False, "x-2.png")])
def test_a_move_that_was_cut_short_leaves_no_torn_file(model, bad, monkeypatch, is_ours, name):
    def interrupt_rename(source, target):
        target.write_bytes(source.read_bytes()[:99] if is_ours else b"put there since")
        raise KeyboardInterrupt

    shutil.copy(bad, "in/x.png")
    watcher = Watcher(Path("in"), LiveModel(model, Detector.load), Path("out"), 0.05, 1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", interrupt_rename)
        next(watcher.generate_records(threading.Event()))
    with closing(watcher.generate_records(threading.Event())) as records:
        assert next(records)["moved_to"] == f"out/anomaly/{name}"
    assert Path("out/anomaly", name).read_bytes() == bad.read_bytes()


def test_a_file_that_is_open_for_writing_waits_though_it_decodes(model, good):
    with watching() as watch, open("in/slow.png", "wb", 0) as file:
        file.write(good.read_bytes())
        time.sleep(0.2)
        shutil.copy(good, "in/quick.png")
        assert names(watch.records(1)) == ["quick.png"]
        file.close()
        assert names(watch.records(2)) == ["quick.png", "slow.png"]


def test_mistakes_are_refused(cli, model):
    assert cli("watch", "nowhere").refused("not a folder")
    os.makedirs("sorted/ok")
    assert cli("watch", "sorted/ok", "--move-to", "sorted").refused("--move-to")


def test_a_lasting_rise_is_noticed_and_a_steady_line_or_a_few_rejects_are_not(detector, good):
    drift, result = Drift(detector), detector.score(good)
    usual = np.nan_to_num(detector.model.calibration.counted, nan=1)
    high = replace(result, score=(np.median(usual) + 2 * detector.threshold) / 3)

    def notices(results):
        return [bool(drift.add(each) or drift.notice) for each in results]

    steady = [replace(result, score=s) for s in np.random.default_rng(0).choice(usual, 2000)]
    assert not any(notices([*steady, *[high] * 5, *[replace(high, verdict="anomaly")] * 50]))
    assert notices([high] * WINDOW)[-1]
    assert not notices(steady[:WINDOW])[-1]
