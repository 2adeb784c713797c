"""Reading the formats of earlier releases. docs/formats.md describes them."""

import math
from typing import Any

import numpy as np

from patchcore_cli.images.channels import has_color
from patchcore_cli.store.records import Tensors

Record = dict[str, Any]

MACHINE_KEYS = ("data", "model", "weights", "keep", "skip_bad", "device", "threads")


def from_format_1(kind: str, record: Any, tensors: Tensors) -> Record:
    """The record in the current format, with its tensors in place."""
    match kind:
        case "extractor":
            return _extractor(record, tensors)
        case "features":
            kept = {key: record[key] for key in ("extractor", "shards", "digest")}
            views = [record["views"]] * len(record["images"])
            return kept | _origin(record) | {"views": views, "has_pixels": False}
        case "bank":
            return {
                "settings": _settings(record["config"]),
                "features": record["features"],
                "suspects": record["suspects"],
                "bank": _bank(record, tensors),
            }
        case "model":
            extractor, previous = _extractor(record["extractor"], tensors), None
            if record["undo"]:
                model, bank = record["undo"]
                previous = _model(model, bank, extractor, {**tensors, **_below("undo", tensors)})
            current = _model(record["model"], record["bank"], extractor, tensors)
            # Defect types were no part of an update, so an undo keeps the current ones.
            return current | {"previous": previous and previous | {"labels": current["labels"]}}
    images, views, *shape = tensors["patches"].shape
    return {
        "views": [views] * images,
        "patches": tensors["patches"].reshape(-1, *shape),
        "ignored": tensors["ignored"].repeat(views, 0),
        "canvases": None,
    }


def upgrade_format_2(kind: str, record: Record, tensors: Tensors, prefix: str = "") -> None:
    """Add the fields of format 3 to the JSON `record`, in place."""
    if kind == "extractor":
        record |= {"bayer": None, "requires_color": False}
    elif kind == "model":
        # The colour check stores (images, 3, height, width) thumbnails of the training images.
        thumbnails = tensors.get(f"{prefix}checks/colour/grids")
        requires_color = thumbnails is not None and all(
            has_color(thumbnail.transpose(1, 2, 0)) for thumbnail in thumbnails
        )
        record["extractor"] |= {"bayer": None, "requires_color": requires_color}
        if record["previous"]:
            upgrade_format_2(kind, record["previous"], tensors, "previous/")


def _below(prefix: str, tensors: Tensors) -> dict[str, np.ndarray]:
    return {k.partition("/")[2]: t for k, t in tensors.items() if k.startswith(f"{prefix}/")}


def _settings(config: Record) -> Record:
    kept = {key: value for key, value in config.items() if key not in MACHINE_KEYS}
    return kept | {"checks": ["distance"], "precision": "float32"}


def _origin(record: Record) -> Record:
    return {
        "settings": _settings(record["config"]),
        "folder": {"path": record["folder"]},
        "images": [
            image | {"location": {"path": image["path"]}, "part": image["group"]}
            for image in record["images"]
        ],
    }


def _extractor(record: Record, tensors: Tensors) -> Record:
    """Format 1 kept neither the smallest training image's size nor the images' sample types."""
    framing, levels = record["framing"], record["levels"]
    side = math.sqrt(min(math.prod(framing["usual"]), math.prod(framing["canvas"])))
    is_plain = (levels["black"], levels["white"]) == (0, 1)
    types = ["uint8" if is_plain else "uint16" if 0 < levels["white"] < 1 else "float32"]
    return {
        "architecture": record["architecture"] | {"precision": "float32"},
        "framing": framing | {"least_side": side / 3},
        "pixel_range": levels | {"types": types},
        "weights": _below("weights", tensors),
        "graph": _graph(tensors["graph"]),
        "roi": tensors.get("roi"),
        "background": record["background"],
    }


def _graph(stored: np.ndarray) -> np.ndarray:
    """Format 1 gave each weight as data in a file of its name, where format 2 has an input."""
    import onnx

    model = onnx.load_from_string(stored.tobytes())
    for hole in [tensor for tensor in model.graph.initializer if tensor.external_data]:
        model.graph.input.append(
            onnx.helper.make_tensor_value_info(hole.name, hole.data_type, hole.dims)
        )
        model.graph.initializer.remove(hole)
    return np.frombuffer(model.SerializeToString(deterministic=True), np.uint8)


def _bank(record: Record, tensors: Tensors) -> Record:
    return {
        "projection": {"mean": tensors["mean"], "axes": tensors["projection"]},
        **{name: tensors[name] for name in ("rows", "sources")},
        **{name: record[name] for name in ("patches", "radius", "inertia")},
    }


def _model(model: Record, bank: Record, extractor: Record, tensors: Tensors) -> Record:
    config, scores, labels = model["config"], tensors["calibration"], model["labels"]
    updates, middle = model["updates"], float(np.median(np.nan_to_num(scores)))
    return _origin(model) | {
        "extractor": extractor,
        "bank": _bank(bank, _below("bank", tensors)),
        "checks": {"distance": {key: config[key] for key in ("top_patches", "reweight")}},
        "calibration": {
            "held_out": {
                "scores": {"distance.distance": scores},
                "summaries": tensors["summaries"],
                "sample": np.zeros(0, np.int32),
                "oddest": np.zeros((0, 0, tensors["bank/rows"].shape[1]), np.float16),
            },
            "parts": np.array([image["group"] for image in model["images"]], np.int32),
            "suspects": bank["suspects"],
            "groups": {"examples": tensors["summaries"][:0], "labels": np.zeros(0, np.int64)},
            "scales": [
                {
                    "findings": {
                        "distance.distance": {
                            "zero": middle,
                            "unit": 1,
                            "share": 1,
                        }
                    }
                }
            ],
            "counted": scores,
            "rate": config["false_alarm_rate"],
            "threshold": model["threshold"],
            "fitted_images": len(scores) - sum(update["images"] for update in updates),
            "fitted_level": updates[0]["threshold_before"]
            if updates
            else model["threshold"]["value"],
        },
        "updates": updates,
        "labels": labels and {"examples": labels["examples"], "descriptors": tensors["examples"]},
    }
