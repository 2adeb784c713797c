"""Drawn assemblies: a tray of loose hardware, and a circuit board in a fixture."""

import cv2
import numpy as np

STEEL, BRASS = (178, 184, 194), (205, 165, 75)
RED, BLUE, YELLOW = (205, 55, 45), (55, 100, 210), (230, 190, 50)
Colour = tuple[int, int, int]
Piece = tuple[str, Colour, complex, float]  # Shape, colour, place and angle.
KIT = 2 * [("nut", STEEL), ("washer", BRASS), ("bolt", STEEL)]
BOARD = [
    *[("washer", BRASS, complex(x, y)) for x in (-0.64, 0.64) for y in (-0.64, 0.64)],
    *[("cap", c, x - 0.25j) for c, x in ((RED, -0.45), (BLUE, 0), (YELLOW, 0.45))],
    *[("chip", (48, 48, 54), -0.45 + 0.22j), ("nut", STEEL, 0.22j), ("plug", RED, 0.45 + 0.22j)],
]


def draw_tray(
    random: np.random.Generator, size: int, kind: str = "good"
) -> tuple[np.ndarray, np.ndarray]:
    """Two nuts, two washers and two bolts lying anywhere; or one `missing`, or one `extra`."""
    places: list[complex] = []
    while len(places) < 7:  # Six pieces cannot cover the tray, so this ends.
        place = complex(*random.uniform(-0.7, 0.7, 2))
        if all(abs(place - other) > 0.36 for other in places):
            places.append(place)
    kit = [KIT[i] for i in (*random.permutation(6), random.integers(6))]
    pieces = [(*p, at, random.uniform(0, 7)) for p, at in zip(kit, places, strict=True)]
    count = {"good": 6, "missing": 5, "extra": 7}[kind]
    wrong = pieces[min(count, 6) : max(count, 6)]
    return _photograph(random, size, (52, 72, 104), pieces[:count], wrong)


def draw_board(
    random: np.random.Generator, size: int, kind: str = "good"
) -> tuple[np.ndarray, np.ndarray]:
    """Ten pieces at fixed places, but for the `kind` of defect. `colour` swaps two caps."""
    pieces = [(s, c, at + complex(*random.normal(0, 0.004, 2)), 0.0) for s, c, at in BOARD]
    a, b = (4 if kind == "colour" else 7) + random.permutation(3)[:2]
    wrong = []
    if kind == "missing":
        wrong = [pieces.pop(random.integers(len(pieces)))]
    elif kind == "tarnish":
        at = random.integers(4)
        pieces[at] = ("washer", (225, 150, 125), *pieces[at][2:])
        wrong = [pieces[at]]
    elif kind == "scratch":
        wrong = [
            ("scratch", (150, 175, 150), complex(random.uniform(-0.3, 0.3), 0.6), random.normal())
        ]
        pieces += wrong
    elif kind != "good":
        pieces[a], pieces[b] = (*pieces[b][:2], *pieces[a][2:]), (*pieces[a][:2], *pieces[b][2:])
        wrong = [pieces[a], pieces[b]]
    return _photograph(random, size, (28, 98, 66), pieces, wrong)


def _outline(shape: str, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How deep each place lies inside the piece, and how bright the piece is there."""
    x, y, r = np.abs(z.real), np.abs(z.imag), np.abs(z)
    if shape == "nut":
        return np.minimum(0.12 - np.maximum(y, 0.866 * x + y / 2), r - 0.06), 1.1 - 1.5 * r
    if shape == "washer":
        return 0.04 - np.abs(r - 0.09), 1 + 0.12 * np.cos(2 * np.angle(z))
    if shape == "bolt":
        head = np.minimum(0.04 - np.abs(z.real + 0.12), 0.085 - y)
        thread = 0.2 * np.sin(200 * z.real) * (head < 0)
        return np.maximum(head, np.minimum(0.16 - x, 0.042 - y)), 1 - 2.5 * y + thread
    if shape == "scratch":
        return np.minimum(0.15 - x, 0.006 - np.abs(z.imag - x**2)), 1 + 0.2 * np.sin(90 * x)
    if shape == "cap":
        return 0.13 - r, 1 - 0.3 * np.exp(-(((r - 0.08) / 0.01) ** 2))
    if shape == "chip":
        legs = np.minimum(np.minimum(0.14 - y, 0.15 - x), 0.01 * np.cos(105 * x))
        return np.maximum(np.minimum(0.16 - x, 0.1 - y), legs), np.where(y > 0.1, 4, 1)
    return np.minimum(0.16 - x, 0.09 - y), 1 - 0.7 * ((y < 0.04) & (np.cos(60 * x) > 0.2))


def _photograph(
    random: np.random.Generator, size: int, ground: Colour, pieces: list[Piece], wrong: list[Piece]
) -> tuple[np.ndarray, np.ndarray]:
    """The `pieces` on a plate of colour `ground`, and the mask of the `wrong` ones."""
    axis = np.linspace(-1, 1, size, dtype=np.float32)
    z = axis + 1j * axis[:, None] - complex(*random.normal(0, 0.008, 2))
    z *= complex(1, random.normal(0, 0.01))  # The plate shifts and turns a little.
    photo, mask = np.full((size, size, 3), 34.0), np.zeros((size, size), np.uint8)

    def lay(where: np.ndarray, depth: np.ndarray, colour: np.ndarray) -> None:
        shadow = 1 - 0.45 * np.exp(np.minimum(depth, 0) / 0.015)[:, None]
        cover = np.clip(depth * size / 3 + 0.5, 0, 1)[:, None]
        bevel = 1 + 0.25 * np.exp(-np.abs(depth) / 0.01)[:, None]
        photo[where] = cover * colour * bevel + (1 - cover) * shadow * photo[where]

    plate = 0.92 - (z.real**12 + z.imag**12) ** (1 / 12)
    lay(plate > -1, plate.ravel(), np.array(ground))
    for shape, colour, place, angle in pieces:
        near = np.abs(z - place) < 0.26
        depth, shade = _outline(shape, (z[near] - place) * np.exp(-1j * angle))
        lay(near, depth, shade[:, None] * colour)
    for shape, _, place, angle in wrong:
        mask[_outline(shape, (z - place) * np.exp(-1j * angle))[0] > 0] = 255
    photo = cv2.GaussianBlur(photo * random.uniform(0.95, 1.05), (0, 0), 0.6)
    return (photo + random.normal(0, 2, photo.shape)).clip(0, 255).astype(np.uint8), mask
