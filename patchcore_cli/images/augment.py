"""More views of the training images: in other light, and for a small set turned as well."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import cv2
import msgspec
import numpy as np
import torch
from torchvision.transforms.v2 import functional as transforms

from patchcore_cli.config import Config
from patchcore_cli.errors import PatchcoreError

ENOUGH_VIEWS = 64  # With `views: auto`, a small set is filled up to about this many.
MOST_VIEWS = 16
SLIGHT_TURN = 3.0  # Degrees.
RELIT_IMAGES = 16  # A set that needs no more views still gets this many in other light.
SLOPE, CAST, NOISE = 0.1, 0.06, 1.0  # Across the image; for each channel; in 8-bit levels.


class Augmentation(msgspec.Struct, frozen=True):
    views: int
    rotate: float
    flip: bool
    exposure: float
    seed: int
    varied: frozenset[str]
    """The digests of the images that get the `views`: one of each part."""
    relit: tuple[str, ...] = ()
    """Those that get one more."""

    @classmethod
    def plan(
        cls, config: Config, digests: Sequence[str], tiles: int, samples: Sequence[np.ndarray]
    ) -> "Augmentation":
        """`digests` are those of the distinct images, and `samples` are some of their canvases."""
        views = config.views
        asked = (
            config.flip
            or config.rotate not in ("auto", 0)
            or config.exposure not in (0, Config().exposure)
        )
        if views == "auto":
            views = min(MOST_VIEWS, max(4 if asked else 1, ENOUGH_VIEWS // (len(digests) * tiles)))
        elif views == 1 and asked:
            raise PatchcoreError(
                "rotate, flip and exposure need more than one view; set views: auto"
            )
        rotate = config.rotate
        if rotate == "auto":
            rotate = 180.0 if views > 1 and _lie_at_any_angle(samples) else SLIGHT_TURN
        is_plain = config.views == "auto" and views == 1 and config.exposure > 0
        relit = tuple(sorted(digests)[: RELIT_IMAGES * is_plain])
        changes = rotate * (views > 1), config.flip, config.exposure
        return cls(views, *changes, config.seed, frozenset(digests), relit)

    def views_of(self, digest: str) -> int:
        return self.views + (digest in self.relit) if digest in self.varied else 1

    def changes(self, digest: str) -> list[Callable[[np.ndarray], np.ndarray]]:
        """What makes each further view of uint8 pixels; set by the seed and the file's `digest`."""
        return [partial(self._view, number, digest) for number in range(1, self.views_of(digest))]

    def recipe(self, digest: str) -> object:
        """All else that the views of that image depend on."""
        return msgspec.structs.replace(self, varied=frozenset()) if self.changes(digest) else None

    def _view(self, number: int, digest: str, pixels: np.ndarray) -> np.ndarray:
        random = np.random.default_rng([self.seed, int(digest, 16), number])
        image = torch.from_numpy(np.atleast_3d(pixels).astype(np.float32)).permute(2, 0, 1)
        if self.flip and number % 2:
            image = transforms.horizontal_flip(image)
        if self.flip and number // 2 % 2:
            image = transforms.vertical_flip(image)
        if self.rotate:
            # One angle from each equal part of the range, so that a few views span all of it.
            share = (number - random.random()) / (self.views - 1)
            image = _rotate(image, self.rotate * (2 * share - 1))
        if self.exposure:
            # The relit images span the range between them. Small changes are the commonest.
            place = self.relit.index(digest) + 0.5 if digest in self.relit else None
            change = random.uniform(-1, 1) if place is None else 2 * place / len(self.relit) - 1
            image = _relit(image, random) * (1 + self.exposure * change * abs(change) ** 0.5)
        result = image.clamp(0, 255).round().permute(1, 2, 0).to(torch.uint8).numpy()
        return np.ascontiguousarray(result.reshape(pixels.shape))


def _relit(image: torch.Tensor, random: np.random.Generator) -> torch.Tensor:
    """Light that falls off to one side and has a slight colour, and a little noise."""
    channels, height, width = image.shape
    slope, angle = random.uniform(0, SLOPE), random.uniform(0, 2 * math.pi)
    across, down = (torch.linspace(-slope / 2, slope / 2, side) for side in (width, height))
    light = 1 + math.cos(angle) * across + math.sin(angle) * down[:, None]
    is_colour = bool((image != image[:1]).any())
    cast = 1 + is_colour * random.uniform(-CAST, CAST, (channels, 1, 1)).astype(np.float32)
    noise = random.uniform(0, NOISE) * random.standard_normal((height, width), np.float32)
    return image * light * torch.from_numpy(cast) + torch.from_numpy(noise)


def _rotate(image: torch.Tensor, degrees: float) -> torch.Tensor:
    """Mirror the image outwards first: black corners would teach the model that black is good."""
    height, width = image.shape[1:]
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    x, y = (
        max(0, math.ceil((a * cos + b * sin - a) / 2)) + 1
        for a, b in ((width, height), (height, width))
    )
    padded = torch.from_numpy(np.pad(image.numpy(), ((0, 0), (y, y), (x, x)), "symmetric"))
    turned: torch.Tensor = transforms.rotate(padded, degrees, transforms.InterpolationMode.BILINEAR)
    return turned[:, y:-y, x:-x]


def _lie_at_any_angle(canvases: Sequence[np.ndarray]) -> bool:
    """Whether the images match much better once turned. If not, a turned part is a fault."""
    if len(canvases) < 2 or not 0.7 < canvases[0].shape[0] / canvases[0].shape[1] < 1.4:
        return False
    rings = []
    for canvas in canvases:
        small = cv2.resize(canvas, (48, 48), interpolation=cv2.INTER_AREA).mean(axis=2)
        small = cv2.GaussianBlur(small, (0, 0), 1.5)
        polar = cv2.warpPolar(small, (20, 72), (23.5, 23.5), 23, cv2.INTER_LINEAR)  # (72, 20)
        polar = (polar - polar.mean()) * np.sqrt(np.arange(20))
        rings.append(polar / (np.linalg.norm(polar) + 1e-9))
    spectra = np.fft.rfft(rings, axis=1)
    likeness = np.fft.irfft(np.einsum("iar,jar->ija", spectra, spectra.conj()), axis=2)
    pairs = likeness[np.triu_indices(len(rings), 1)]  # Correlation at each angle.
    best, upright = pairs.max(axis=1), pairs[:, 0]
    return bool(np.median(best) > 0.7 and np.median(best - upright) > 0.25)
