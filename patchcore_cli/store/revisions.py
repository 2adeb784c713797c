"""Store a change to a model file as an update, and undo the last update."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from patchcore_cli.cache import locked
from patchcore_cli.errors import PatchcoreError
from patchcore_cli.store.model import Model, Update

log = logging.getLogger(__name__)


def revise_model(path: Path, change: Callable[[Model], Model]) -> Model:
    """Store `change(model)` at `path` as one update.

    A `change` that returns its argument is recorded as an empty update. Undoing it then reverts
    nothing, as the user expects, and the update before it can still be undone.
    """
    with locked(path):
        old = Model.load(path)
        new = change(old)
        is_empty = new is old
        record = Update(
            images=len(new.images) - len(old.images),
            rows_added=len(new.bank.rows) - len(old.bank.rows),
            threshold_before=old.calibration.threshold.value,
            defects=len(new.anomaly_digests - old.anomaly_digests),
            renamed=new.labels is not old.labels,
            is_empty=is_empty,
        )
        previous = old.previous if is_empty else replace(old, previous=None)
        old.check_current(path)
        replace(new, updates=(*old.updates, record), previous=previous).save(path)
        return Model.load(path)


def undo_revision(path: Path) -> Model:
    """Restore the model at `path` to its whole state before the last update."""
    with locked(path):
        model = Model.load(path)
        if not model.can_undo:
            raise PatchcoreError(f"{path} has no update to undo; only the last one is kept")
        if model.previous is None or model.updates[-1].is_empty:
            log.info("the last update had changed nothing, so the model is unchanged")
            replace(model, updates=model.updates[:-1]).save(path)
        else:
            model.previous.save(path)
        return Model.load(path)
