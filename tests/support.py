"""Plain oracles and small tools for the tests."""

import json
import os
import pickle
import re
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

import cv2
import numpy as np
import timm
import torch
import xxhash
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from PIL import Image
from safetensors.torch import save_file
from scipy.spatial.distance import cdist

from patchcore_cli.images import duplicates

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
COMMAND = [sys.executable, "-m", "patchcore_cli"]


def write_random_weights(name, path):
    torch.manual_seed(0)
    save_file(timm.create_model(name).state_dict(), path)
    return path


def spawn(*arguments, prelude="", **options):
    """Run the command in a process of its own, after the Python in `prelude`."""
    code = f"{prelude}\nfrom patchcore_cli.__main__ import main\nmain()"
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, timeout=300, **options)


def pixels_of(path):
    return np.array(Image.open(path))


def plain_greedy(points, k, first):
    gaps, order = cdist(points, points[[first]])[:, 0], [first]
    while len(order) < k:
        gaps[order] = -1
        order.append(int(gaps.argmax()))
        gaps = np.minimum(gaps, cdist(points, points[order[-1:]])[:, 0])
    return order


def assert_greedy(points, order, tolerance=1e-5):
    """Each pick is a farthest point from the picks before it, up to ties."""
    assert len(set(order)) == len(order)
    gaps = cdist(points, points[order[:1]])[:, 0]
    for pick in order[1:]:
        assert gaps[pick] >= gaps.max() - tolerance
        gaps = np.minimum(gaps, cdist(points, points[[pick]])[:, 0])


def radius_of(points, rows):
    return cdist(points, points[list(rows)]).min(axis=1).max()


def texture(width, height, seed):
    noise = np.random.default_rng(seed).standard_normal((height, width), np.float32)
    return (150 + 30 * cv2.GaussianBlur(noise, (0, 0), 1.5)).clip(0, 255).astype(np.uint8)


def write_images(folder, images, suffix="png"):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for index, image in enumerate(images):
        Image.fromarray(image).save(Path(folder, f"{index:03}.{suffix}"))
    return Path(folder)


def holds(box, x, y):
    return box[0] <= x < box[2] and box[1] <= y < box[3]


def write_video(path, frames, codec="libx264", pixels="yuv444p", rate=10):
    import av  # A machine that runs only the GPU tests may lack it.

    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate, {"crf": "4"} if codec == "libx264" else {})
        (stream.cctx.height, stream.cctx.width), stream.cctx.pix_fmt = frames[0].shape[:2], pixels
        for frame in frames:
            layout = "rgb24" if frame.dtype == np.uint8 else "rgb48le"
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, layout)))
        container.mux(stream.encode())
    return Path(path)


class Running:
    """A command that runs until it is stopped, with its output in files."""

    def __init__(self, *arguments, prelude="", ready="", **options):
        self._files = [Path(f"{time.monotonic_ns()}.{name}").absolute() for name in ("out", "err")]
        code = f"{prelude}\nfrom patchcore_cli.__main__ import main\nmain()"
        with self._files[0].open("w") as out, self._files[1].open("w") as err:
            command = [sys.executable, "-c", code, *map(str, arguments)]
            self.process = subprocess.Popen(command, stdout=out, stderr=err, **options)
        until(lambda: ready in self.err or self.process.poll() is not None)
        assert ready in self.err, self.err

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    @property
    def err(self):
        return self._files[1].read_text()

    def records(self, at_least=0):
        until(lambda: self._files[0].read_text().count("\n") >= at_least)
        return [json.loads(line) for line in self._files[0].read_text().splitlines()]

    def stop(self):
        self.process.terminate()
        return self.process.wait(60)


def until(condition):
    deadline = time.monotonic() + 60
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


NO_NETWORK = """
import os, sys
def forbid(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        os._exit(99)
sys.addaudithook(forbid)
"""


@cache
def scoring_only():
    """Python that hides every package which docs/scoring-only.txt would not install."""
    names = [
        line.partition(">")[0] for line in (ROOT / "docs/scoring-only.txt").read_text().split()
    ]
    installed = {"patchcore-cli"}
    while names:
        if (name := canonicalize_name(names.pop())) not in installed:
            installed.add(name)
            needs = map(Requirement, metadata.requires(name) or ())
            names += [n.name for n in needs if not n.marker or n.marker.evaluate({"extra": ""})]
    hidden = [
        module
        for module, packages in metadata.packages_distributions().items()
        if installed.isdisjoint(map(canonicalize_name, packages)) and module.isidentifier()
    ]
    assert "torch" in hidden
    return f"import sys\nfor name in {hidden}: sys.modules.setdefault(name, None)\n"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def shell(script):
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(
        ["bash", "-euo", "pipefail", "-c", script], env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def remember_alignments(folder):
    """A hundred fits, in several processes, compare the same few photos."""
    gaps = duplicates._gaps

    def remembered(*pair):
        key = xxhash.xxh3_128(pickle.dumps([(photo.shape, photo.tobytes()) for photo in pair]))
        known = folder / f"{key.hexdigest()}.gaps"
        if not known.is_symlink():  # A link is made whole or not at all, even under a kill.
            with suppress(FileExistsError):
                known.symlink_to(json.dumps(gaps(*pair)))
        return tuple(json.loads(os.readlink(known)))

    duplicates._gaps = remembered
