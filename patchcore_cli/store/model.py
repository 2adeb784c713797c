"""The model and its file: all that scoring needs, on any device."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from patchcore_cli.calibration.calibration import Calibration, Threshold
from patchcore_cli.checks.bank import Bank
from patchcore_cli.checks.catalogue import CHECKS
from patchcore_cli.checks.check import Check
from patchcore_cli.defects import Labels
from patchcore_cli.errors import PatchcoreError
from patchcore_cli.features.extractor import Extractor
from patchcore_cli.store import container
from patchcore_cli.store.features import with_relative_paths
from patchcore_cli.store.locations import Location
from patchcore_cli.store.records import LONG, NOT_STORED, TrainingImage, WithSettings
from patchcore_cli.store.taught import Reject, Taught


class Update(msgspec.Struct, frozen=True, omit_defaults=True):
    images: int
    rows_added: int
    threshold_before: float
    defects: int = 0
    renamed: bool = False
    """It changed the names of the kinds of defect."""
    is_empty: bool = False
    """It changed nothing, and `Model.previous` belongs to an earlier update."""


@dataclass(frozen=True, eq=False)
class Model(WithSettings):
    folder: Location
    images: tuple[TrainingImage, ...] = field(metadata=LONG)
    extractor: Extractor
    bank: Bank
    checks: dict[str, Check]
    calibration: Calibration
    group_names: tuple[str, ...] = ()
    """None, if the parts are of one group."""
    updates: tuple[Update, ...] = ()
    taught: Taught | None = None
    labels: Labels | None = None
    previous: "Model | None" = None
    """The model before its last update."""
    digest: str = field(default="", metadata=NOT_STORED)
    file: str = field(default="", metadata=NOT_STORED)

    @classmethod
    def load(cls, path: Path) -> "Model":
        if not path.exists():
            raise PatchcoreError(f"no model at {path}; run patchcore fit, or name one with --model")
        model, checksum = container.load(path, "model", cls, _with_checks)
        return replace(model, digest=checksum[:12], file=str(path.absolute()))

    def save(self, path: Path) -> None:
        previous = self.previous and with_relative_paths(self.previous)
        container.save(path, "model", replace(with_relative_paths(self), previous=previous))

    def check_current(self, path: Path) -> None:
        """Other users and machines do not share our lock."""
        if Model.load(path).digest != self.digest:
            raise PatchcoreError(f"another command changed {path} meanwhile; run this one again")

    @property
    def rejects(self) -> tuple[Reject, ...]:
        return self.taught.rejects if self.taught else ()

    @property
    def anomaly_digests(self) -> set[str]:
        """The file digests of the labelled anomalies."""
        return {anomaly.digest for anomaly in self.rejects}

    @property
    def can_undo(self) -> bool:
        return self.previous is not None or any(update.is_empty for update in self.updates[-1:])

    @property
    def learned(self) -> np.ndarray:
        """(images,) bool: those that were not set aside."""
        return ~np.isin(range(len(self.images)), [s.image for s in self.calibration.suspects])

    def with_threshold(self, threshold: Threshold) -> "Model":
        return replace(self, calibration=replace(self.calibration, threshold=threshold))

    def path_of(self, image: int) -> str:
        return self.images[image].location.find(Path(self.file).parent)


def _with_checks(record: dict[str, Any]) -> dict[str, Any]:
    """Each check is of the class that has its name."""
    stored = record["checks"]
    checks = {k.name: msgspec.convert(stored[k.name], k) for k in CHECKS if k.name in stored}
    previous = record.get("previous")
    return record | {"checks": checks, "previous": previous and _with_checks(previous)}
