"""What an engineer got from a fit or an update, in plain words."""

from typing import Any

import numpy as np

from patchcore_cli.calibration.groups import FEWEST
from patchcore_cli.checks.layout import Layout
from patchcore_cli.store.model import Model
from patchcore_cli.text import counted, near

ENOUGH = 30  # Parts.
LOOSE = 1.27  # A threshold this far above a usual part's own oddness misses most faint defects.
STEADY = 0.7  # Unless the parts are so alike that this oddness is tiny. See `Layout.fixed`.


def sentences(model: Model) -> list[str]:
    calibration, aside = model.calibration, len(model.calibration.suspects)
    parts = len(set(calibration.parts[model.learned]))
    said = [
        f"It knows {counted(parts, 'good part')}, from {counted(model.learned.sum(), 'image')}."
    ]
    if groups := groups_of(model):
        said.append(
            f"They form {len(groups)} groups, each with its own scale. Check that all are good:"
        )
        said += [
            f"  {g['name']}: {g['parts']:,} parts, such as {near(g['example'])}" for g in groups
        ]
    if aside:
        said.append(
            f"It set aside {counted(aside, 'image')} as defective; patchcore audit shows why. If "
            f"those are good, they add about {aside / len(model.images):.1%} to the false alarms "
            "until you vouch for them: fit with --keep PATH, or run patchcore update --force PATH."
        )
    said += _of_defects(model)
    if model.labels:
        said.append(f"It names these kinds of defect: {', '.join(model.labels.kinds)}.")
    return [*said, _of_the_threshold(model), *_of_weakness(model, parts)]


def groups_of(model: Model) -> list[dict[str, Any]]:
    found = zip(model.group_names, model.calibration.members & model.learned, strict=False)
    return [
        {
            "name": name,
            "parts": len(set(model.calibration.parts[inside])),
            "example": model.path_of(int(inside.argmax())),
        }
        for name, inside in found
    ]


def _of_defects(model: Model) -> list[str]:
    if not model.rejects:
        return []
    scores = [(each.score_before, each.score_left_out, each.score) for each in model.rejects]
    before, left_out, now = (np.array(scores) > 1).sum(0)
    return [
        f"It knows {counted(len(scores), 'defective image')}, and flags {now:,}. Untaught, it "
        f"flagged {before:,}. Leaving each out in turn, it flags {left_out:,}, which is a guide "
        "to how it will do on new ones."
    ]


def _of_the_threshold(model: Model) -> str:
    calibration = model.calibration
    level = calibration.threshold.value
    if calibration.threshold.source != "good images":
        above, count = (calibration.counted > level).sum(), np.isfinite(calibration.counted).sum()
        return (
            f"The threshold is {level:.4g}, from the {calibration.threshold.source}. Scored as if "
            f"new, {above:,} of its {count:,} good images are flagged."
        )
    is_unsure = calibration.lowest_rate > calibration.rate
    return (
        f"The threshold is {level:.4g}. Expect it to flag about {100 * calibration.rate:g}% of "
        f"good parts{'; with so few to go by, that is a rough figure' * is_unsure}."
    )


def _of_weakness(model: Model, parts: int) -> list[str]:
    calibration, smallest = model.calibration, min([parts, *(g["parts"] for g in groups_of(model))])
    more = f"Add photos of other good parts, {ENOUGH} or more and best 100"
    if smallest < ENOUGH:
        catch = "only gross defects" if smallest < FEWEST else "plain defects, and miss faint ones"
        few = counted(smallest, "part") + " in a group" * (smallest < parts)
        return [f"With {few}, it will catch {catch}. {more}."]
    layout, level = model.checks.get(Layout.name), calibration.threshold.value
    is_steady = isinstance(layout, Layout) and layout.fixed > STEADY
    if not is_steady and max(scales.looseness(level) for scales in calibration.scales) > LOOSE:
        teach = "" if model.rejects else " Teaching it a few rejects with update --bad helps most."
        return [
            "The good parts differ much from each other, so it may miss faint defects. "
            f"Steadier light, a fixture, more photos or --roi will help.{teach}"
        ]
    return []
