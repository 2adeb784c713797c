"""Finding photos of the same part: copies, frames of a burst, and turned or flipped versions.

A spectrum that none of those changes proposes a few pairs for each photo. A pair shows one part if,
once one photo is laid over the other, no place differs by more than noise.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import pairwise

import cv2
import numpy as np

from patchcore_cli.parallel import ordered_map

SIDE = 128
ANGLES, RINGS, HARMONICS = 360, 48, 12
AXES = 12  # Of the spectra. A k-d tree is quick only with few.
CANDIDATES = 3
RANDOM_PAIRS = 256
SOME_DETAIL = 0.15  # Phase correlation below which two photos are not worth aligning.
ONE_OF_TWO = 0.42  # Fewer pairs lie within three bursts, and more within two steady products.
AS_TAKEN = 0.05  # A head start for no turn, as a round part fits about as well at any angle.
LEAST_OVERLAP, STEPS = 0.25, 3
MOST_GAPS = (0.04, 0.0025, 0.2)  # See `_gaps`.
NOISE_LEFT = 0.42  # Of noise, after the second blur.
STEADY = 2  # Copies differ this many times less than the set's photos usually do.

_OFFSETS = np.hypot(*(np.indices((SIDE, SIDE), np.float32) - (SIDE - 1) / 2)) / (SIDE / 2)
_WINDOW = np.sin(np.clip(2 * (1 - _OFFSETS), 0, 1) * np.pi / 2) ** 2


def thumbnail(pixels: np.ndarray) -> np.ndarray:
    """Grey uint8 with its full range, whose longer side is SIDE."""
    grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY) if pixels.ndim == 3 else pixels
    size = [max(16, round(side * SIDE / max(grey.shape))) for side in grey.shape[::-1]]
    small = cv2.resize(grey, size, interpolation=cv2.INTER_AREA).astype(np.float32)
    return cv2.normalize(small, None, 0, 255, cv2.NORM_MINMAX, cv2.CV_8U)


def same_parts(
    thumbnails: Sequence[np.ndarray],
    digests: Sequence[str],
    threads: int,
    videos: Iterable[Sequence[int]] = (),
) -> list[int]:
    """For each photo, the number of the first that shows the same part.

    Each of the `videos` has the numbers of the photos that are its frames, in order.
    """
    from scipy.cluster.hierarchy import DisjointSet

    parts, firsts = DisjointSet(range(len(digests))), dict[str, int]()
    for number, digest in enumerate(digests):
        parts.merge(number, firsts.setdefault(digest, number))
    photos = np.array(list(firsts.values()))

    def gaps(pairs: Sequence[Sequence[int]]) -> np.ndarray:
        found = ordered_map(lambda p: _gaps(thumbnails[p[0]], thumbnails[p[1]]), pairs, threads)
        return np.array(list(found))

    @cache
    def usual_gap() -> float:
        """The photos of a very steady rig all differ by little more than noise."""
        random = np.random.default_rng(0)
        drawn = {tuple(sorted(random.choice(photos, 2, False))) for _ in range(RANDOM_PAIRS)}
        return float(np.quantile(gaps(sorted(drawn))[:, 2], ONE_OF_TWO))

    for frames in videos:
        for one, other in _neighbours([thumbnails[number] for number in frames]):
            parts.merge(frames[one], frames[other])
    if len(photos) > 2:
        keys = _main_axes(np.stack(list(ordered_map(_invariant, thumbnails, threads))))
        tried, proposed = set[tuple[int, int]](), set(pairwise(photos.tolist()))
        # A long burst falls into pieces at first, whose nearest photos all lie within them.
        while pairs := sorted(proposed - tried):
            tried.update(pairs)
            for pair, gap in zip(pairs, gaps(pairs), strict=True):
                if (gap < MOST_GAPS).all() and STEADY * gap[2] < usual_gap():
                    parts.merge(*pair)
            for end in (min, max):
                proposed |= _nearest_pairs(keys, np.array(sorted(map(end, parts.subsets()))))
    first = {number: min(part) for part in parts.subsets() for number in part}
    return [int(first[number]) for number in range(len(digests))]


def _neighbours(frames: Sequence[np.ndarray]) -> Iterator[tuple[int, int]]:
    """A part lasts until the picture jumps, or has moved on as far as any two frames lie apart."""

    def gap(one: int, other: int) -> float:
        same_shape = frames[one].shape == frames[other].shape
        return float(cv2.absdiff(frames[one], frames[other]).mean()) if same_shape else 255.0

    pairs = np.random.default_rng(0).integers(len(frames), size=(RANDOM_PAIRS, 2))
    usual, first = float(np.median([gap(*pair) for pair in pairs])), 0
    for last, frame in pairwise(range(len(frames))):
        step = gap(last, frame)
        is_smooth = (
            STEADY * step < usual or (np.less(_gaps(frames[last], frames[frame]), MOST_GAPS)).all()
        )
        if is_smooth and gap(first, frame) <= max(usual, STEADY * step):
            yield last, frame
        else:
            first = frame


def _nearest_pairs(keys: np.ndarray, photos: np.ndarray) -> set[tuple[int, int]]:
    from scipy.spatial import KDTree

    ranks = range(1, min(CANDIDATES + 1, len(photos)) + 1)
    nearest = photos[KDTree(keys[photos]).query(keys[photos], ranks, eps=1)[1]]
    pairs = ((a, b) for a, row in zip(photos.tolist(), nearest.tolist(), strict=True) for b in row)
    return {(min(pair), max(pair)) for pair in pairs if pair[0] != pair[1]}


def _main_axes(points: np.ndarray) -> np.ndarray:
    centred = points - points.mean(0)
    return centred @ np.linalg.eigh(centred.T @ centred)[1][:, -AXES:]


def _invariant(photo: np.ndarray) -> np.ndarray:
    """The same for a photo that was moved, turned or flipped."""
    harmonics = np.abs(np.fft.rfft(_polar_spectrum(_detail(photo)), axis=0))[:HARMONICS]
    return harmonics[:, : RINGS // 2].ravel()


def _detail(photo: np.ndarray) -> np.ndarray:
    """(SIDE, SIDE): the photo in the middle, without its shading, and fading out to a circle."""
    values = photo.astype(np.float32)
    fine = values - cv2.GaussianBlur(values, (0, 0), 2)
    padding = [((SIDE - side) // 2, (SIDE - side + 1) // 2) for side in photo.shape]
    faded = np.pad(fine, padding) * _WINDOW
    return faded / (faded.std() + 1e-6)


def _polar_spectrum(detail: np.ndarray) -> np.ndarray:
    """(ANGLES / 2, RINGS). The other half of the circle is the same."""
    power = np.log1p(np.fft.fftshift(cv2.magnitude(*cv2.split(_dft(detail)))) / SIDE)
    middle = (SIDE / 2, SIDE / 2)
    return cv2.warpPolar(power, (RINGS, ANGLES), middle, RINGS, cv2.INTER_LINEAR)[: ANGLES // 2]


def _dft(values: np.ndarray) -> np.ndarray:
    return cv2.dft(values, flags=cv2.DFT_COMPLEX_OUTPUT)


def _gaps(one: np.ndarray, other: np.ndarray) -> tuple[float, float, float]:
    """How they differ once aligned, as shares of their contrast.

    That is at one place, and in their shading, both beyond what noise would; and overall.
    """
    response, warp = max(_alignments(one, other), key=lambda found: found[0])
    if not response > SOME_DETAIL:
        return 1.0, 1.0, 1.0

    def laid_over(values: np.ndarray) -> np.ndarray:
        flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(values, warp, one.shape[::-1], flags=flags)

    mine, theirs = (cv2.GaussianBlur(x.astype(np.float32), (0, 0), 1.2) for x in (one, other))
    both = (_without_fill(one) * laid_over(_without_fill(other)) > 0.99).view(np.uint8)
    shared = cv2.erode(both, np.ones((9, 9)), borderValue=0) > 0
    if shared.mean() < LEAST_OVERLAP:
        return 1.0, 1.0, 1.0
    places, wanted = np.vstack([*np.nonzero(shared)[::-1], np.ones(shared.sum())]), mine[shared]
    for _ in range(STEPS):  # Lucas and Kanade's, with a gain and an offset for the exposure.
        laid = laid_over(theirs)
        down, across = (slope[shared] for slope in np.gradient(laid))
        terms = np.vstack([across * places, down * places, laid[shared], places[2]])
        fit = np.linalg.lstsq(terms @ terms.T, terms @ wanted, rcond=1e-13)[0]
        warp = warp + warp[:, :2] @ fit[:6].reshape(2, 3) / max(fit[6], 0.1)
    left = np.zeros(one.shape, np.float32)
    left[shared] = (wanted - fit @ terms) / (wanted.std() + 1e-6)
    fine, coarse = (
        np.sqrt(cv2.blur(np.square(each), (8, 8)).clip(0))[shared]
        for each in (left, cv2.GaussianBlur(left, (0, 0), 3))
    )
    broad, blurred = (float(np.quantile(each, 0.9)) for each in (fine, coarse))
    return float(fine.max() - 2.5 * np.median(fine)), blurred - NOISE_LEFT * broad, broad


def _without_fill(photo: np.ndarray) -> np.ndarray:
    """1, but 0 in the black corners that turning a photo leaves."""
    inside = cv2.resize(_OFFSETS, photo.shape[::-1]) < 0.9
    return ((photo > 0) | inside).astype(np.float32)


def _alignments(one: np.ndarray, other: np.ndarray) -> list[tuple[float, np.ndarray]]:
    """Likely maps from the pixels of `one` to those of `other`, each with how well it fits."""
    mine, theirs = _detail(one), _detail(other)
    left, right = (np.fft.rfft(_polar_spectrum(x), axis=0) for x in (mine, theirs))
    turns = [(1, 0.0)]
    for mirror, product in ((1, left.conj() * right), (-1, left * right)):
        match = (product / (np.sqrt(np.abs(product)) + 1e-9)).sum(1)
        match[::2] *= 0.2  # The grid of pixels shows in these, at no angle.
        angle = int(np.fft.irfft(match, 4 * ANGLES).argmax()) * np.pi / (4 * ANGLES)
        turns += [(mirror, angle), (mirror, angle + np.pi)]
    middle, found = np.full(2, (SIDE - 1) / 2), list[tuple[float, np.ndarray]]()
    corners = [np.array([(SIDE - side) // 2 for side in x.shape[::-1]]) for x in (one, other)]
    for mirror, angle in turns:
        cos, sin = np.cos(angle), np.sin(angle)
        linear = np.array([[cos, -mirror * sin], [sin, mirror * cos]])
        warp = np.column_stack([linear, middle - linear @ middle])
        back = cv2.warpAffine(
            theirs, warp, mine.shape, flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        )
        shift, response = cv2.phaseCorrelate(mine, back)
        warp[:, 2] += linear @ (shift + corners[0]) - corners[1]
        found.append((response + (0 if found else AS_TAKEN), warp))
    return found
