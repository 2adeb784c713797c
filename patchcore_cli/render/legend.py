"""The strip on a heatmap that gives its verdict, its score and what its colours mean."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from patchcore_cli.detector import Result

DARK, LIGHT = (30, 30, 30), (255, 255, 255)


def legend(
    result: Result, colours: np.ndarray, ends: np.ndarray, width: int, side: int
) -> np.ndarray:
    """(h, w, 3), at most `width` wide. `colours` run from one end of the scale to the other."""
    size = max(9, round(side / 40))
    font, gap, bar = ImageFont.load_default(size), size // 2, 6 * size
    verdict = f"{result.verdict}: {result.reason}" if result.reason else result.verdict
    before = f"{verdict}   score {result.score:.3g}   threshold {result.threshold:.3g}"
    before += f"      {ends[0]:.3g}"
    after = f"{ends[1]:.3g}"
    start = round(font.getlength(before)) + 2 * gap
    strip = Image.new("RGB", (start + bar + round(font.getlength(after)) + 2 * gap, 2 * size), DARK)
    strip.paste(Image.fromarray(colours[None]).resize((bar, size)), (start, gap))
    for x, text in ((gap, before), (start + bar + gap, after)):
        ImageDraw.Draw(strip).text((x, size), text, LIGHT, font, anchor="lm")
    strip.thumbnail((width, 2 * size))
    return np.asarray(strip)
