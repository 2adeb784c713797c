"""Turning a few named defects into a classifier: what to ask, and what to make of the answers."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from patchcore_cli.analysis.cluster import Grouping, group
from patchcore_cli.analysis.flagged import Defect, descriptors
from patchcore_cli.config import Config
from patchcore_cli.defects import Classifier, Example, Labels, contrasted
from patchcore_cli.errors import PatchcoreError
from patchcore_cli.store.model import Model

MOST_SPREAD = 1000  # Examples that were not named by the user; it bounds the cost of scoring.


def propose(defects: Sequence[Defect], model: Model, count: int, config: Config) -> list[Defect]:
    """Representatives of the clusters that have no name yet, then the least sure of the rest."""
    labels = model.labels
    named = {example.digest for example in labels.examples if example.given} if labels else set()
    defects = _distinct(defects)
    known = [index for index, defect in enumerate(defects) if defect.digest in named]
    # Once there are names, half of the questions go to the doubtful cases.
    grouping = _split(defects, len(known) + (count // 2 if labels else count), config)
    order = [
        i for i in grouping.representatives if grouping.labels[i] not in grouping.labels[known]
    ]
    if labels:
        classifier = Classifier(labels)
        order += np.argsort(
            [classifier.classify(d.descriptor)[1] for d in defects], kind="stable"
        ).tolist()
    return [defects[index] for index in dict.fromkeys(order) if index not in known][:count]


def with_answers(
    model: Model, defects: Sequence[Defect], answers: Mapping[str, str], config: Config
) -> Model:
    """Add `answers` to the model's names, and spread them over `defects`, which include them."""
    stored = (
        zip(model.labels.examples, model.labels.descriptors, strict=True) if model.labels else ()
    )
    examples = {example.digest: (example, vector) for example, vector in stored}
    spellings = {example.name.casefold(): example.name for example, _ in examples.values()}
    fresh: dict[str, str] = {}
    for defect in defects:
        if answer := answers.get(defect.path):
            name = spellings.setdefault(answer.casefold(), answer)
            if fresh.setdefault(defect.digest, name) != name:
                raise PatchcoreError(
                    f"copies of {defect.path} are named both {fresh[defect.digest]} and {name}"
                )
            examples[defect.digest] = (Example(defect.digest, name, True), defect.descriptor)
    given = {digest: example.name for digest, (example, _) in examples.items() if example.given}
    defects = _distinct(defects)
    for defect, spread in zip(defects, _spread(defects, given, config), strict=True):
        if defect.digest not in given:
            examples.pop(defect.digest, None)
            if spread:
                examples[defect.digest] = (Example(defect.digest, spread, False), defect.descriptor)
    newest_first = list(examples.values())[::-1]
    kept = sorted(newest_first, key=lambda pair: not pair[0].given)[: len(given) + MOST_SPREAD]
    if model.labels and set(model.labels.examples) == {example for example, _ in kept}:
        return model
    vectors = np.stack([vector for _, vector in kept])
    labels = Labels(tuple(example for example, _ in kept), vectors)
    return replace(model, labels=labels)


def without_examples(model: Model, digests: Collection[str]) -> Model:
    """Those images have turned out to be good."""
    labels = model.labels
    if labels is None or all(kept := [each.digest not in digests for each in labels.examples]):
        return model
    examples = tuple(compress(labels.examples, kept))
    return replace(model, labels=Labels(examples, labels.descriptors[kept]) if examples else None)


def _spread(
    defects: Sequence[Defect], given: Mapping[str, str], config: Config
) -> list[str | None]:
    """Each defect takes the name of the nearest named one in its cluster, unless it is a misfit."""
    named = np.array([index for index, defect in enumerate(defects) if defect.digest in given])
    grouping, points = _split(defects, len(named), config), contrasted(descriptors(defects))
    likeness = np.where(
        grouping.labels[:, None] == grouping.labels[named], points @ points[named].T, -np.inf
    )
    return [
        given[defects[named[row.argmax()]].digest]
        if np.isfinite(row.max()) and not misfit
        else None
        for row, misfit in zip(likeness, grouping.misfits, strict=True)
    ]


def _split(defects: Sequence[Defect], count: int, config: Config) -> Grouping:
    """One cluster for each name asked or given: small clusters are purer than the best few."""
    points = contrasted(descriptors(defects))
    count = min(count, len(np.unique(points, axis=0)))
    return group(points, Config(clusters=max(1, count), seed=config.seed))


def _distinct(defects: Sequence[Defect]) -> list[Defect]:
    return list({defect.digest: defect for defect in defects}.values())
