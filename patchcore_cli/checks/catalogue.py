"""Every check, and which of them a fit tries."""

from patchcore_cli.checks.check import Check, GoodImages
from patchcore_cli.checks.colour import Colour
from patchcore_cli.checks.count import Count
from patchcore_cli.checks.distance import Distance
from patchcore_cli.checks.layout import Layout
from patchcore_cli.checks.spot import Spot
from patchcore_cli.checks.surface import Surface
from patchcore_cli.config import Config
from patchcore_cli.errors import PatchcoreError

CHECKS: list[type[Check]] = [Surface, Distance, Layout, Colour, Count, Spot]

FEWEST_PARTS = 3  # With fewer, nothing shows how good parts differ from each other.


def wanted_checks(config: Config) -> list[type[Check]]:
    """`distance` is the paper's form of `surface`, and the only one that can be reweighted."""
    if config.checks == "auto":
        return [kind for kind in CHECKS if kind is not (Surface if config.reweight else Distance)]
    names = [kind.name for kind in CHECKS]
    if not set(config.checks) <= set(names) or not {"surface", "distance"} & set(config.checks):
        raise PatchcoreError(f"checks: give surface or distance, and any of {', '.join(names[2:])}")
    if config.reweight and Distance.name not in config.checks:
        raise PatchcoreError("reweight is for the check distance; add that to checks")
    return [kind for kind in CHECKS if kind.name in config.checks]


def learn_checks(good: GoodImages) -> dict[str, Check]:
    enough = len(good.sample(FEWEST_PARTS).numbers) == FEWEST_PARTS
    kinds = wanted_checks(good.config) if enough else [Distance]
    return {kind.name: check for kind in kinds if (check := kind.learn(good))}
