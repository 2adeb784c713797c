"""patchcore beside anomalib on bottle, in one run. Nothing else should be running."""

import argparse
import json
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from measure import AVX2, PATCHCORE, WORK, bottle_as_png, cold, print_cpu, process, row, seconds

from patchcore_cli import Detector
from patchcore_cli.checks.cpu_backend import CpuBackend
from patchcore_cli.checks.search import Index, PrunedSearch, Search
from patchcore_cli.hardware import thread_count

HERE = Path(__file__).parent
PRESETS = ("default", "paper", "fast")
TURN = 12  # Images.


def model(preset: str) -> Path:
    return WORK / f"{preset}.patchcore"


@contextmanager
def answering(*command: object) -> Iterator[Callable[[Path], object]]:
    """A process that answers each path on its stdin with a line."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(list(map(str, command)), **pipes) as child:
        yield lambda image: (child.stdin.write(bytes(image) + b"\n"), child.stdout.readline())


def in_turns(
    ways: dict[str, Callable[[Path], object]], images: list[Path]
) -> dict[str, list[float]]:
    """Milliseconds an image. They take turns, so that a slow spell of the machine hits all."""
    times = {name: [] for name in ways}
    for start in range(0, len(images), TURN):
        for name, way in ways.items():
            way(images[start - 1])
            times[name] += [1000 * seconds(partial(way, image)) for image in images[start:][:TURN]]
    return times


def one_at_a_time(script: tuple[object, ...], images: list[Path], held: bool = False) -> None:
    """If `held`, the processes' OpenVINO may use AVX2 only."""
    start = ["env", *(f"{name}={value}" for name, value in AVX2.items() if held)]
    with ExitStack() as stack:
        export = answering(*start, *script, "openvino", WORK)
        ways = {"anomalib, OpenVINO": stack.enter_context(export)}
        for preset in ("default", "fast") if held else PRESETS:
            score = answering(*start, PATCHCORE, "score", "-", "-m", model(preset))
            ways[f"{preset}, stdin"] = stack.enter_context(score)
            if not held:
                ways[f"{preset}, Python"] = Detector.load(model(preset)).score
        times = in_turns(ways, images)
    peer = float(np.median(times["anomalib, OpenVINO"]))
    row("one at a time" + ", on AVX2" * held, "median, ms", "99th percentile", "times faster")
    for name, each in times.items():
        row(name, *np.percentile(each, [50, 99]), peer / np.median(each))


def per_image(*command: object, images: list[Path], start_up: float, listed: bool = False) -> float:
    """From a whole run, less the time of a run on one image."""
    if listed:
        whole, _ = process(*command, "-", stdin=b"\n".join(map(bytes, images)))
    else:
        whole, _ = process(*command, *images)
    return (whole - start_up) / (len(images) - 1)


def search(preset: str, images: list[Path]) -> None:
    """The bank is filled up to 20,000 rows with patches of training images."""
    detector = Detector.load(model(preset))
    bank, top = detector.model.bank, detector.model.config.top_patches
    good = sorted((WORK / "bottle/train/good").iterdir())[:7]
    rows = np.vstack([*(detector.inspect(path).query.patches for path in good), bank.rows])
    bank = replace(bank, rows=rows[-20_000:].astype(np.float16))
    index, times = Index(bank, detector.model.extractor, CpuBackend()), []
    for path in images[::6]:
        query, farthest = detector.inspect(path).query, []
        for kind in (PrunedSearch, Search):
            start = time.perf_counter()
            with index.backend.threads(thread_count(None)):
                farthest.append(
                    kind(index, query.patches, query.seen == 0, np.array([])).farthest(top)[0]
                )
            times.append(time.perf_counter() - start)
        np.testing.assert_allclose(*farthest, rtol=1e-4)
    ours, brute = 1000 * np.reshape(times, (-1, 2)).mean(axis=0)
    row(f"search of 20,000 rows {preset}, ms; brute force", ours, brute, brute / ours)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", required=True, help="the Python of anomalib's environment")
    bottle = bottle_as_png()
    images = sorted(bottle.glob("test/*/*.png"))
    (WORK / "two").mkdir(exist_ok=True)
    for image in images[:2]:
        shutil.copy(image, WORK / "two")
    print_cpu()
    script = (parser.parse_args().peer, HERE / "peer.py")
    peer_memory = process(*script, "fit", WORK, bottle)[1]
    peer = json.loads((WORK / "peer.json").read_text())
    peer_start = cold(*script, "torch", WORK, images[0], repeats=3)
    row("", "patchcore", "anomalib", "times faster")
    for preset in PRESETS:
        fit = (PATCHCORE, "fit", "-c", preset, "-o", model(preset), "--force", "--data")
        process(*fit, WORK / "two", "--size", 100)  # Fills the caches of weights and graphs.
        taken, memory = process(*fit, bottle)
        row(f"fit {preset}, s", taken, peer["fit"], peer["fit"] / taken)
        row(f"fit {preset}, GB", memory, peer_memory, "")
        score = (PATCHCORE, "score", "-m", model(preset))
        start_up = cold(*score, images[0])
        row(f"new process {preset}, s", start_up, peer_start, peer_start / start_up)
        batch = partial(per_image, images=images, start_up=start_up)
        row(f"in a batch, {preset}, ms", 1000 * batch(*score))
        row(f"listed on stdin, {preset}, ms", 1000 * batch(*score, listed=True))
        drawing = (PATCHCORE, "heatmap", *score[2:], "-o", WORK / "maps")
        row(f"heatmap, {preset}, ms", 1000 * batch(*drawing))
        detector = Detector.load(model(preset))
        list(detector.score_many(images[:4]))
        taken = seconds(lambda d=detector: list(d.score_many(images)))
        row(f"score_many, {preset}, ms", 1000 * taken / len(images))
    with answering(*script, "torch", WORK) as ask:
        row("anomalib in torch, ms", np.median(in_turns({"": ask}, images[::12])[""]))
    one_at_a_time(script, images)
    one_at_a_time(script, images[::2], held=True)
    for preset in PRESETS[:2]:
        search(preset, images)
    copy = shutil.copy(model("default"), WORK / "updated.patchcore")
    row(
        "update with 20 images, s",
        process(PATCHCORE, "update", bottle / "test/good", "-m", copy)[0],
    )
    row(
        "--help, s; import torch, timm",
        cold(PATCHCORE, "--help"),
        cold(sys.executable, "-c", "import torch, timm", repeats=3),
    )
    row("anomalib's coreset, s", peer["coreset"])
    subprocess.run([sys.executable, HERE / "coreset.py", bottle], check=True)
    subprocess.run([sys.executable, HERE / "floors.py"], check=True)


if __name__ == "__main__":
    main()
