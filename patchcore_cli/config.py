"""Every setting, with its type, range and default. docs/configuration.md explains them."""

import os
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from patchcore_cli.errors import PatchcoreError

MAX_BANK_ROWS = 1_000_000

Count = Annotated[int, Meta(ge=1)]
Share = Annotated[float, Meta(ge=0, le=1)]
Positive = Annotated[float, Meta(gt=0, le=1e30)]
BankRows = Annotated[int, Meta(ge=1, le=MAX_BANK_ROWS)]
Device = Literal["auto", "cpu", "cuda"]
Precision = Literal["float32", "bfloat16"]
BayerPattern = Literal["rggb", "bggr", "grbg", "gbrg"]
Sampler = Literal["greedy", "random", "kmeans++", "kmeans", "minibatch"]
ClusterMethod = Literal[
    "kmeans", "minibatch", "agglomerative", "dbscan", "birch", "meanshift", "affinity", "spectral"
]

FEATURE_KEYS = (
    *("backbone", "layers", "normalize", "context", "image_size", "crop", "resample"),
    *("max_shrink", "min_defect", "views", "rotate", "flip", "exposure", "precision", "bayer"),
)
"""The settings that shape features; a later step may not contradict them."""
BANK_KEYS = (
    *("method", "ratio", "size", "max_size", "restarts", "elkan", "whiten"),
    *("dimensions", "screen", "seed"),
)
SCORE_KEYS = ("top_patches", "reweight")
RUN_KEYS = ("data", "model", "weights", "roi", "keep", "skip_bad", "every", "device", "threads")
"""The settings that describe one run on one machine, which are not stored."""


class Config(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The defaults are the `default` preset. `load_config` reads other presets and YAML files."""

    backbone: str = "vit_small_patch14_reg4_dinov2.lvd142m"
    layers: tuple[int | str, ...] = ()
    normalize: bool = True
    context: Share | Literal["auto", "paper"] = "auto"
    precision: Precision = "bfloat16"
    bayer: BayerPattern | Literal["mono"] | None = None
    image_size: Annotated[int, Meta(ge=32, le=2048)] = 336
    crop: Annotated[float, Meta(ge=0.1, le=1)] | None = None
    resample: Literal["halving", "bicubic", "bilinear"] = "halving"
    max_shrink: Annotated[float, Meta(ge=1)] | None = 4.0
    min_defect: Positive | None = None
    views: Annotated[int, Meta(ge=1, le=64)] | Literal["auto"] = "auto"
    rotate: Annotated[float, Meta(ge=0, le=180)] | Literal["auto"] = "auto"
    flip: bool = False
    exposure: Annotated[float, Meta(ge=0, le=0.9)] = 0.2

    method: Sampler = "greedy"
    ratio: Annotated[float, Meta(gt=0, le=1)] | None = None
    size: BankRows | None = None
    max_size: BankRows = 16384
    restarts: Annotated[int, Meta(ge=1, le=100)] = 1
    elkan: bool = False
    whiten: Share = 0.5
    dimensions: Count | None = 384
    screen: bool = True
    seed: Annotated[int, Meta(ge=0, lt=2**32)] = 0

    checks: tuple[str, ...] | Literal["auto"] = "auto"
    top_patches: Count = 6
    reweight: bool = False
    false_alarm_rate: Annotated[float, Meta(gt=0, le=0.5)] | None = None
    threshold: Annotated[float, Meta(ge=0, le=1e30)] | None = None

    cluster_method: ClusterMethod = "agglomerative"
    clusters: Count | None = None
    cluster_radius: Positive | None = None

    data: str | tuple[str, ...] | None = None
    model: str | None = None
    weights: str | None = None
    roi: str | None = None
    keep: tuple[str, ...] = ()
    skip_bad: bool = False
    every: Count = 1
    device: Device = "auto"
    threads: Annotated[int, Meta(ge=1, le=1024)] | None = None

    def replace(self, **changes: Any) -> "Config":
        """A checked copy with `changes` on top. Text such as "1e-2" becomes a number."""
        if changes.get("ratio") is not None and changes.get("size") is not None:
            raise PatchcoreError("give the bank's ratio or its size, not both")
        values = msgspec.structs.asdict(self)
        if "ratio" in changes or "size" in changes:
            values |= {"ratio": None, "size": None}
        if changes.get("backbone", self.backbone) != self.backbone:
            # These described the other network.
            values |= {"layers": (), "weights": None, "precision": "float32"}
        try:
            plain = msgspec.to_builtins(values | changes, enc_hook=os.fspath)
            return msgspec.convert(plain, Config, strict=False)
        except (msgspec.ValidationError, TypeError) as error:
            problem, _, where = str(error).replace("`", "").partition(" - at $.")
            raise PatchcoreError(
                f"{where or 'settings'}: {problem[0].lower()}{problem[1:]}"
            ) from None

    def pick(self, keys: tuple[str, ...]) -> dict[str, Any]:
        return {key: getattr(self, key) for key in keys}

    def recipe(self) -> dict[str, Any]:
        """What a file records: all but the paths and hardware of this run."""
        kept = self.pick(tuple(key for key in self.__struct_fields__ if key not in RUN_KEYS))
        return kept | {"roi": self.roi if self.roi == "auto" else None}

    def check_agrees(self, stored: "Config", keys: tuple[str, ...], what: str) -> None:
        for key in keys:
            if getattr(self, key) != getattr(stored, key):
                raise PatchcoreError(
                    f"{key} is {getattr(self, key)} in the settings but {getattr(stored, key)} in "
                    f"{what}; drop that setting, or start again from the images"
                )
