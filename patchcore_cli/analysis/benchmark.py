"""Fitting and evaluating every category of a data set."""

from collections.abc import Iterable, Iterator

from patchcore_cli.analysis.evaluate import Scored, score_samples
from patchcore_cli.config import Config
from patchcore_cli.data.datasets import Category, hold_out_normal_images
from patchcore_cli.detector import Detector
from patchcore_cli.progress import Progress, silent
from patchcore_cli.store.model import Model
from patchcore_cli.training.extract import cached_features
from patchcore_cli.training.fit import assemble
from patchcore_cli.training.run import running


def fit_and_score(
    categories: Iterable[Category], config: Config, progress: Progress = silent
) -> Iterator[tuple[Category, Model, Scored]]:
    """The models are not written anywhere."""
    for category in map(hold_out_normal_images, categories):
        with (
            running(config, progress) as run,
            cached_features(category.train, run, True) as features,
        ):
            model = assemble(features, run, is_labelled=category.listed is not None)
        yield category, model, score_samples(Detector(model, config), category.test, progress)
