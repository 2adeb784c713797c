"""Filters on (..., H, W) planes, for numpy and torch alike."""

from collections.abc import Callable
from functools import reduce
from typing import Any

from patchcore_cli.checks.backend import Array

Operation = Callable[[Array, Array], Array]


def pooled(planes: Array, side: int, operation: Operation) -> Array:
    """Each square of that `side` reduced to one value."""
    rows = reduce(operation, [planes[..., start::side, :] for start in range(side)])
    return reduce(operation, [rows[..., start::side] for start in range(side)])


def padded(planes: Array, by: int, xp: Any) -> Array:
    """The edge repeats."""
    rows = xp.concatenate([planes[..., :1, :]] * by + [planes] + [planes[..., -1:, :]] * by, -2)
    return xp.concatenate([rows[..., :1]] * by + [rows] + [rows[..., -1:]] * by, -1)


def filtered(planes: Array, radius: int, operation: Operation, xp: Any) -> Array:
    """Each value reduced with those within `radius` of it."""
    (height, width), wide, steps = planes.shape[-2:], padded(planes, radius, xp), 2 * radius + 1
    rows = reduce(operation, [wide[..., y : y + height, :] for y in range(steps)])
    return reduce(operation, [rows[..., x : x + width] for x in range(steps)])


def opponents(planes: Array, weights: tuple[float, float, float], xp: Any) -> Array:
    """(..., 3, H, W) RGB to brightness, red against green, and yellow against blue."""
    red, green, blue = (planes[..., channel, :, :] for channel in range(3))
    axes = (red + green + blue, red - green, red + green - 2 * blue)
    return xp.stack([weight * axis for weight, axis in zip(weights, axes, strict=True)], -3)
