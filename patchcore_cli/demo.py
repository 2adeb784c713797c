"""Drawn parts to try the tool on, good and defective: steel flanges, or assemblies."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from patchcore_cli.assemblies import draw_board, draw_tray
from patchcore_cli.errors import PatchcoreError
from patchcore_cli.files import write_atomically
from patchcore_cli.hardware import thread_count
from patchcore_cli.parallel import ordered_map
from patchcore_cli.render.pictures import quick_png

DEFECTS = ("scratch", "stain", "chip")
ASSEMBLIES = {
    "tray": (draw_tray, ("missing", "extra")),
    "board": (draw_board, ("missing", "swapped", "colour", "scratch", "tarnish")),
}
MOST_THREADS = 4  # Each holds some twenty float copies of an image.
MARKER = ".patchcore-demo"


def write_demo(
    folder: Path,
    train: int = 40,
    test: int = 4,
    size: int = 448,
    seed: int = 0,
    play: float = 1.0,
    part: str = "flange",
) -> int:
    """Write a set in the MVTec layout, with `test` images of each kind. Returns the image count."""
    taken = folder.exists() and (folder.is_file() or any(folder.iterdir()))
    if taken and not (folder / MARKER).exists():
        raise PatchcoreError(f"{folder} exists and is not a patchcore demo; choose another folder")
    write_atomically(folder / MARKER, b"")
    draw: Callable[[np.random.Generator, int, str], tuple[np.ndarray, np.ndarray]]
    draw, defects = ASSEMBLIES.get(part, (partial(draw_part, play=play), DEFECTS))
    plan = [("train", "good", train), *(("test", kind, test) for kind in ("good", *defects))]

    def write(job: tuple[int, int]) -> None:
        (split, kind, _), name = plan[job[0]], f"{job[1]:03}"
        image, mask = draw(np.random.default_rng([seed, *job]), size, kind)
        write_atomically(folder / split / kind / f"{name}.png", quick_png(image), durable=False)
        if kind != "good":
            path = folder / "ground_truth" / kind / f"{name}_mask.png"
            write_atomically(path, quick_png(mask), durable=False)

    jobs = [(step, index) for step, (_, _, count) in enumerate(plan) for index in range(count)]
    return len(list(ordered_map(write, jobs, min(MOST_THREADS, thread_count(None)))))


def draw_part(
    random: np.random.Generator, size: int, kind: str = "good", play: float = 1.0
) -> tuple[np.ndarray, np.ndarray]:
    """A (size, size, 3) photo and the (size, size) mask of its defect, both uint8.

    `play` scales how much the part shifts and turns in its fixture.
    """
    centre = complex(*random.normal(0, 0.012 * play, 2))
    axis = np.linspace(-1, 1, size)
    z = axis + 1j * axis[:, None] - centre  # Each pixel's place on the part.
    radius, turn = np.abs(z), random.normal(0, 0.04 * play)

    def inside(depth: np.ndarray) -> np.ndarray:
        return np.clip(depth * size / 3 + 0.5, 0, 1)

    metal = inside(0.84 - radius) * inside(radius - 0.24)
    for hole in 0.65 * np.exp(1j * (turn + np.arange(6) * np.pi / 3)):
        metal *= inside(np.abs(z - hole) - 0.07)
    grooves = np.interp(radius, np.linspace(0, 1.5, 300), random.uniform(-6, 6, 300))
    sheen = 20 * np.cos(2 * np.angle(z) + random.normal(1, 0.1))
    rim = np.exp(-(((radius - 0.82) / 0.015) ** 2))
    step = np.exp(-(((radius - 0.36) / 0.012) ** 2))
    bevels = 45 * rim - 50 * step
    steel = (165 + sheen + grooves + bevels)[..., None] * [0.97, 1.0, 1.04]

    direction = np.exp(
        1j * (turn + np.pi / 6 + np.pi / 3 * random.integers(6) + random.normal(0, 0.06))
    )
    spot = (z - direction * random.uniform(0.5, 0.62)) * np.exp(1j * random.uniform(0, np.pi))
    ragged = 1 + 0.2 * np.sin(3 * np.angle(spot)) + 0.1 * np.sin(7 * np.angle(spot))
    flaw = np.zeros_like(metal)
    if kind == "scratch":
        off_curve = np.abs(spot.imag - 0.8 * spot.real**2)
        flaw = inside(0.008 - off_curve) * inside(0.16 - np.abs(spot.real))
        steel -= 95 * flaw[..., None]
    elif kind == "stain":
        flaw = inside(0.07 * ragged - np.abs(spot))
        steel += 0.7 * flaw[..., None] * (np.array([135, 80, 35]) - steel)
    elif kind == "chip":
        flaw = inside(random.uniform(0.07, 0.1) * ragged - np.abs(z - 0.84 * direction))
    mask = flaw * metal > 0.4
    cover = (metal * (1 - flaw) if kind == "chip" else metal)[..., None]
    photo = (cover * steel + (1 - cover) * np.array([38, 44, 52])) * random.uniform(0.95, 1.05)
    photo = cv2.GaussianBlur(photo, (0, 0), 0.6) + random.normal(0, 2, photo.shape)
    return photo.clip(0, 255).astype(np.uint8), mask.astype(np.uint8) * np.uint8(255)
