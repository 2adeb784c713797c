"""Visual inspection from photos of good parts. Names load on first use, so importing is free."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from patchcore_cli.config import Config as Config
    from patchcore_cli.config_file import load_config as load_config
    from patchcore_cli.coreset.points import greedy_k_center as greedy_k_center
    from patchcore_cli.detector import Detector as Detector
    from patchcore_cli.detector import Result as Result
    from patchcore_cli.errors import ImageError as ImageError
    from patchcore_cli.errors import PatchcoreError as PatchcoreError
    from patchcore_cli.training.extract import extract as extract
    from patchcore_cli.training.fit import fit as fit
    from patchcore_cli.training.subsample import subsample as subsample
    from patchcore_cli.training.update import update as update

_HOMES = {
    "Config": "config",
    "Detector": "detector",
    "ImageError": "errors",
    "PatchcoreError": "errors",
    "Result": "detector",
    "extract": "training.extract",
    "fit": "training.fit",
    "greedy_k_center": "coreset.points",
    "load_config": "config_file",
    "subsample": "training.subsample",
    "update": "training.update",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
