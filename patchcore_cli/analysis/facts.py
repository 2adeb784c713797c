"""What a model, a bank or a features folder says of itself."""

from pathlib import Path
from typing import Any

import msgspec

from patchcore_cli.analysis.summary import groups_of
from patchcore_cli.checks.bank import Bank
from patchcore_cli.config import Config
from patchcore_cli.features.extractor import Extractor
from patchcore_cli.store import container
from patchcore_cli.store.bank import BankFile
from patchcore_cli.store.features import Features, read_label
from patchcore_cli.store.model import Model


def facts_of(path: Path) -> dict[str, Any]:
    label = read_label(path) if path.is_dir() else container.label_of(path)
    if path.is_dir():
        features = Features.load(path)
        facts, config = _of_features(features), features.manifest.config
    elif label.get("kind") == "bank":
        file = BankFile.load(path)
        facts, config = {"features": file.features, **_of_bank(file.bank, file.config)}, file.config
    else:
        model = Model.load(path)
        facts, config = _of_model(model), model.config
    head = {"kind": label["kind"], "format": label["version"]}
    return head | facts | {"config": msgspec.to_builtins(config)}


def _of_features(features: Features) -> dict[str, Any]:
    manifest = features.manifest
    return {
        "digest": manifest.digest,
        "folder": manifest.folder.find(features.path.parent),
        "images": len(manifest.images),
        "views": max(1, round(sum(manifest.views) / len(manifest.views))),
        "patches": int(features.patches.sum()),
        "shards": len(manifest.shards),
        **_of_extractor(features.extractor),
    }


def _of_model(model: Model) -> dict[str, Any]:
    calibration, count = model.calibration, len(model.images)
    return {
        "digest": model.digest,
        "checks": calibration.reasons,
        "threshold": calibration.threshold.value,
        "threshold_from": calibration.threshold.source,
        "false_alarm_rate": calibration.rate,
        "lowest_supported_rate": calibration.lowest_rate,
        "folder": model.folder.find(Path(model.file).parent),
        "images": count,
        "distinct_images": calibration.distinct,
        "groups": groups_of(model),
        "set_aside": [model.path_of(suspect.image) for suspect in calibration.suspects],
        "updates": msgspec.to_builtins(list(model.updates)),
        "added": list(map(model.path_of, range(calibration.fitted_images, count))),
        "taught": [reject.name for reject in model.rejects],
        "can_undo": model.can_undo,
        "defect_types": model.labels.kinds if model.labels else [],
        "requires_color": model.extractor.requires_color,
        **_of_extractor(model.extractor),
        **_of_bank(model.bank, model.config),
    }


def _of_extractor(extractor: Extractor) -> dict[str, Any]:
    return {
        "backbone": extractor.architecture.backbone,
        "layers": extractor.architecture.layers,
        "canvas": extractor.framing.canvas,
        "tile": extractor.framing.tile,
        "black_and_white": (extractor.pixel_range.black, extractor.pixel_range.white),
        "roi": "mask" if extractor.roi is not None else "auto" if extractor.background else None,
    }


def _of_bank(bank: Bank, config: Config) -> dict[str, Any]:
    return {
        "method": config.method,
        "seed": config.seed,
        "bank_rows": len(bank.rows),
        "bank_columns": bank.rows.shape[1],
        "chosen_from": bank.patches,
        "radius": bank.radius,
        "inertia": bank.inertia,
    }
