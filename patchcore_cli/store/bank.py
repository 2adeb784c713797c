"""A bank file: what `subsample` hands to `fit`."""

from dataclasses import dataclass
from pathlib import Path

from patchcore_cli.calibration.suspects import Suspect
from patchcore_cli.checks.bank import Bank
from patchcore_cli.store import container
from patchcore_cli.store.records import WithSettings


@dataclass(frozen=True, eq=False)
class BankFile(WithSettings):
    features: str
    """The digest of the features that it was chosen from."""
    suspects: tuple[Suspect, ...]
    bank: Bank

    @classmethod
    def load(cls, path: Path) -> "BankFile":
        return container.load(path, "bank", cls)[0]
