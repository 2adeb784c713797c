"""Update a model from a reviewer's labels: normal images, anomalies and their defect types."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from patchcore_cli.analysis.flagged import describe_images
from patchcore_cli.analysis.labels import with_answers, without_examples
from patchcore_cli.config import Config
from patchcore_cli.data.discovery import Sample
from patchcore_cli.detector import Detector, Result
from patchcore_cli.errors import ImageError, PatchcoreError, UpdateLimitError
from patchcore_cli.images.decode import file_digest, read_bytes
from patchcore_cli.images.video import with_addresses
from patchcore_cli.progress import Progress
from patchcore_cli.store.model import Model
from patchcore_cli.store.revisions import revise_model
from patchcore_cli.text import counted
from patchcore_cli.training.teach import can_teach
from patchcore_cli.training.update import updated

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReviewOutcome:
    model: Model
    results: list[Result]
    """Of the images that were scored to learn the defect types."""
    skipped: list[Path]
    """Images labelled as normal that exceed the update limit, and were not added."""


def apply_labels(
    model_path: Path,
    samples: Sequence[Sample],
    unlabelled: Iterable[str],
    config: Config,
    progress: Progress,
    include_normal: bool = False,
    force: bool = False,
) -> ReviewOutcome:
    """Learn the labelled `samples` as one update of the model at `model_path`.

    Defect types propagate to those `unlabelled` images that are flagged, or with `include_normal`
    to all. Each label stands alone, so an image that needs `force` does not block the others.
    """
    samples = [
        replace(sample, path=path)
        for sample in samples
        for path in with_addresses([sample.path], config.every)
    ]
    normal = [sample.path for sample in samples if sample.label.is_normal]
    anomalies = [sample for sample in samples if not sample.label.is_normal]
    defect_types = {str(s.path): s.label.defect_type for s in anomalies if s.label.defect_type}
    results: list[Result] = []
    skipped: list[Path] = []

    def change_model(model: Model) -> Model:
        if not force:
            _check_new_defect_types(model, anomalies, config)
        if not can_teach(model) and len(defect_types) == len(anomalies) > 0:
            log.warning(
                "this model learns the names only; fit it again for it to learn the defects"
            )
            anomalies.clear()
        while True:
            accepted = [path for path in normal if path not in skipped]
            try:
                model = updated(model, accepted, anomalies, config, progress, force)
                break
            except UpdateLimitError as error:
                skipped.extend(error.paths)
                if len(skipped) == len(samples):
                    raise
        model = without_examples(model, set(_compute_digests(accepted)))
        if not defect_types:
            return model
        images = dict.fromkeys([*unlabelled, *defect_types])
        detector = Detector(model, config, len(images))
        defects, results[:] = describe_images(
            detector, images, progress, include_normal, also=defect_types
        )
        if failed := [result for result in results if result.error and result.path in defect_types]:
            raise PatchcoreError(
                f"{counted(len(failed), 'labelled image')} cannot be used, so nothing was stored"
            )
        return with_answers(model, defects, defect_types, config)

    return ReviewOutcome(revise_model(model_path, change_model), results, skipped)


def _compute_digests(paths: Iterable[Path]) -> Iterator[str]:
    for path in paths:
        with suppress(ImageError):  # `skip_bad` has reported it.
            yield file_digest(read_bytes(path))


def _check_new_defect_types(model: Model, anomalies: Sequence[Sample], config: Config) -> None:
    """Refuse a label that states no verdict, is new, and has only images that score as normal.

    It may mean normal in another language, and learning it as a defect would reject good parts.
    """
    known_types = {name.casefold() for name in model.labels.kinds} if model.labels else set()
    paths_by_type: dict[str, list[Path]] = {}
    texts = {}
    for sample in anomalies:
        key = sample.label.text.casefold()
        if sample.label.is_inferred and key not in known_types:
            paths_by_type.setdefault(key, []).append(sample.path)
            texts[key] = sample.label.text
    if not paths_by_type:
        return
    detector = Detector(model, config, len(anomalies))
    suspicious = [
        f'"{texts[key]}"'
        for key, paths in paths_by_type.items()
        if all(result.verdict == "ok" for result in detector.score_many(paths))
    ]
    if suspicious:
        raise PatchcoreError(
            f"every image labelled {' or '.join(suspicious)} scores as normal, so nothing was "
            "stored. If the label means good, write good. If it is a defect type, give the columns "
            "path, verdict and defect_type, or use the directory defective/<type>"
        )
