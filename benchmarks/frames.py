"""Other frames than bottle's, beside anomalib's export. Run after speed.py, which exports it.

anomalib shrinks any frame to 256 pixels a side, where `default` covers a large one with tiles.
"""

import argparse
from pathlib import Path

import cv2
import numpy as np
from measure import PATCHCORE, WORK, bottle_as_png, print_cpu, process, row
from speed import HERE, answering, in_turns

from patchcore_cli import Detector
from patchcore_cli.hardware import thread_count
from patchcore_cli.images.decode import read_image

FRAMES = {
    "small.png": (320, 240),
    "16-bit.tif": (1280, 1024),
    "5-megapixel.bmp": (2448, 2048),
    "20-megapixel.jpg": (5472, 3648),
}
TRAIN, TEST = 9, 5


def written(name: str, size: tuple[int, int]) -> list[Path]:
    """Bottles at that size, with a camera's noise."""
    folder, random = WORK / "frames" / name, np.random.default_rng(0)
    paths = [
        folder / ("train" if n < TRAIN else "test") / f"{n}-{name}" for n in range(TRAIN + TEST)
    ]
    for source, path in zip(sorted(bottle_as_png().glob("train/good/*")), paths, strict=False):
        photo = cv2.resize(cv2.imread(str(source)), size)
        photo = cv2.add(photo, random.integers(0, 4, photo.shape, np.uint8))
        path.parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(path), photo[..., 1].astype(np.uint16) * 16 if "16" in name else photo)
    return paths


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", required=True, help="the Python of anomalib's environment")
    print_cpu()
    with answering(parser.parse_args().peer, HERE / "peer.py", "openvino", WORK) as peer:
        for name, size in FRAMES.items():
            paths, model = written(name, size), WORK / "frames/model.patchcore"
            process(PATCHCORE, "fit", "--data", paths[0].parent, "-o", model, "--force")
            detector, arrays = Detector.load(model), {path: read_image(path) for path in paths}
            ways = {"anomalib": peer, "array": lambda p, d=detector, a=arrays: d.score(a[p])}
            for threads in sorted({1, 2, thread_count(None)}):
                ways[f"file, {threads} threads"] = Detector.load(model, threads=threads).score
            times = in_turns(ways, paths[TRAIN:])
            medians = (f"{way} {np.median(each):.0f} ms" for way, each in times.items())
            row(name, f"{detector.model.extractor.framing.tiles} tiles", *medians)


if __name__ == "__main__":
    main()
