"""Ten and a hundred times the data. Arguments name the studies to run; by default all are."""

import shutil
import sys
from dataclasses import replace

import numpy as np
from measure import PATCHCORE, WORK, bottle_as_png, print_cpu, process, row
from PIL import Image

from patchcore_cli.store import container
from patchcore_cli.store import features as store
from patchcore_cli.store.locations import Location
from patchcore_cli.store.records import TrainingImage

MEMORY_CAP = 2 * 10**9


def ten_times() -> None:
    """Turned copies of bottle, as BMP on both sides of the comparison."""
    for times in (1, 10):
        folder = WORK / f"times{times}"
        folder.mkdir(parents=True, exist_ok=True)
        for path in bottle_as_png().glob("train/good/*"):
            with Image.open(path) as image:
                for turn in range(times):
                    image.rotate(7 * turn, fillcolor="white").save(
                        folder / f"{path.stem}-{turn}.bmp"
                    )
        model = WORK / "scale.patchcore"
        taken = process(PATCHCORE, "fit", "--data", folder, "-o", model, "--force")
        row(
            f"fit, {209 * times} images: s, GB, model MB",
            *taken,
            model.stat().st_size / 1e6,
        )
        shutil.rmtree(folder)


def hundred_times() -> None:
    """Synthetic shards of 20,900 images x 576 patches x 128 values, 3.1 GB, under a 2 GB cap."""
    folder, parts = WORK / "shards", WORK / "scale-parts"
    process(PATCHCORE, "demo", "-o", parts, "--pixels", 192, "--train", 33)
    options = ("--backbone", "resnet18.tv_in1k", "--layers", 2, "--image-size", 192)
    process(PATCHCORE, "extract", "--data", parts, "-o", folder, *options)
    seed, random = store.Features.load(folder), np.random.default_rng(0)
    real = np.array([[v.original.patches] for v in seed.read(seed.manifest.shards)], np.float32)
    shards = []
    for start in range(0, 20_900, 100):
        patches = real[random.integers(len(real), size=100)]
        patches += 0.05 * random.random(patches.shape, np.float32)
        shards.append(store.Shard(f"{start:016x}", tuple(range(start, start + 100))))
        ignored = np.zeros((100, 576), bool)
        file = store.ShardFile((1,) * 100, patches[:, 0].astype(np.float16), ignored, None)
        container.save(store.shard_path(folder, shards[-1].key), "shard", file)
    images = tuple(TrainingImage(Location(str(folder / str(i))), str(i), i) for i in range(20_900))
    manifest = replace(
        seed.manifest, images=images, views=(1,) * 20_900, has_pixels=False, shards=tuple(shards)
    )
    replace(seed, manifest=manifest).commit()
    command = (PATCHCORE, "subsample", folder, "-o", WORK / "scale.safetensors", "--no-screen")
    row(
        "subsample, 12 million patches: s, GB",
        *process("prlimit", f"--data={MEMORY_CAP}", *command),
    )
    shutil.rmtree(folder)


def long_stream() -> None:
    parts, model = WORK / "scale-parts", WORK / "scale.patchcore"
    process(PATCHCORE, "demo", "-o", parts, "--pixels", 192, "--train", 33)
    process(
        PATCHCORE, "fit", "--data", parts, "-c", "fast", "--image-size", 64, "-o", model, "--force"
    )
    paths = [bytes(path) for path in parts.glob("test/*/*")]
    for count in (1000, 10_000):
        listed = b"\n".join(paths[i % len(paths)] for i in range(count))
        row(
            f"a stream of {count:,}: s, GB",
            *process(PATCHCORE, "score", "-", "-m", model, stdin=listed),
        )


if __name__ == "__main__":
    print_cpu()
    for study in (ten_times, long_stream, hundred_times):
        if study.__name__ in (sys.argv[1:] or [study.__name__]):
            study()
