"""Load a model and judge images with it: decode, embed, check, judge."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, TypeVar, cast

import numpy as np

from patchcore_cli import defects
from patchcore_cli.calibration.calibration import Judgement
from patchcore_cli.checks.backend import Backend, backend_for
from patchcore_cli.checks.check import Query, loaded
from patchcore_cli.checks.maps import PatchMap, Region
from patchcore_cli.checks.search import Index
from patchcore_cli.config import Config, Device
from patchcore_cli.errors import ImageError
from patchcore_cli.features.framing import size_of
from patchcore_cli.features.runtime import embedder
from patchcore_cli.forking import fork_guard
from patchcore_cli.hardware import check_cuda_process, choose_device, thread_count, uses_gpu_code
from patchcore_cli.images.decode import Source, read_image
from patchcore_cli.images.find import expand
from patchcore_cli.images.video import Frame, with_frames
from patchcore_cli.parallel import ThreadBudget, ordered_map
from patchcore_cli.store.model import Model

R = TypeVar("R")
LoadedChecks = tuple[Index, Callable[[Query], Judgement]]

GPU_WORTHWHILE = 100  # Images that repay the import of torch.
MAX_CHANNEL_COUNT = 4


@dataclass(frozen=True)
class Result:
    path: str | None
    verdict: Literal["ok", "anomaly", "error"]
    score: float | None
    threshold: float
    model: str
    regions: tuple[Region, ...] = ()
    error: str | None = None
    defect_type: str | None = None
    confidence: float | None = None
    reason: str | None = None
    group: str | None = None
    warnings: tuple[str, ...] = ()
    frame: int | None = None
    time: float | None = None


@dataclass(frozen=True, eq=False)
class Inspection:
    """A result with all that led to it, which takes megabytes."""

    result: Result
    pixels: np.ndarray
    """The upright image as it was decoded."""
    query: Query
    map: PatchMap


class Detector:
    """Safe to share between threads and, on a CPU, with forked processes."""

    def __init__(
        self, model: Model, config: Config | None = None, images: int | None = None
    ) -> None:
        """Of `config`, only the threshold, false alarm rate, `every`, device and threads count.

        `images` is how many are to come, if that is known.
        """
        config, count = config or Config(), math.inf if images is None else images
        self.model, self.every = model, config.every
        self._arguments = (model, config, images)
        self.threshold_record = model.calibration.threshold_for(config)
        self._threads = ThreadBudget(thread_count(config.threads), images)
        self._classifier = model.labels and defects.Classifier(model.labels)
        few = config.device == "auto" and count < GPU_WORTHWHILE
        with fork_guard.defer_fork():
            self._device = choose_device("cpu" if few else config.device)
            self._embed = embedder(model.extractor, self._device, self._threads)
            self._checks = self._start_loader()
        self._process_id = os.getpid()

    def __reduce__(self) -> tuple[type["Detector"], tuple[Model, Config, int | None]]:
        """A process pool pickles the detector of a bound method, such as `detector.score`."""
        return type(self), self._arguments

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        threshold: float | None = None,
        false_alarm_rate: float | None = None,
        device: Device = "auto",
        threads: int | None = None,
        every: int = 1,
    ) -> "Detector":
        config = Config().replace(
            threshold=threshold,
            false_alarm_rate=false_alarm_rate,
            device=device,
            threads=threads,
            every=every,
        )
        return cls(Model.load(Path(path)), config)

    @property
    def threshold(self) -> float:
        return self.threshold_record.value

    def score(self, image: Source) -> Result:
        """Judge a path, a PIL image or an array. Raises `ImageError` if that cannot be done."""
        return self.inspect(image).result

    def score_many(self, images: Source | Iterable[Source]) -> Iterator[Result]:
        """Score images, directories and videos on all cores, in order.

        `images` is one source or an iterable of sources. An array of shape (N, H, W, C), or
        (N, H, W) with W > 4, is a batch of N images. An unusable image gives the verdict `error`.
        """
        return (result for result, _ in self.inspect_many(images, lambda _: None))

    def inspect(self, image: Source) -> Inspection:
        extractor = self.model.extractor
        with fork_guard.defer_fork(), self._threads.shared():
            pixels = read_image(image, self._threads.is_alone)
            extractor.framing.check_size(size_of(pixels))
            inspection = self._inspect_canvas(extractor.prepare(pixels), pixels)
        return replace(inspection, result=_with_origin(inspection.result, image))

    def warm_up(self) -> None:
        """Do now what would make the first image slow, or would fail on every image."""
        canvas = np.zeros((*self.model.extractor.framing.canvas[::-1], 3), np.uint8)
        with fork_guard.defer_fork(), self._threads.shared():
            self._inspect_canvas(canvas, canvas)

    def failed(self, image: Source | None, error: ImageError) -> Result:
        result = Result(None, "error", None, self.threshold, self.model.digest, error=str(error))
        return _with_origin(result, image)

    def inspect_many(
        self, images: Source | Iterable[Source], use: Callable[[Inspection], R]
    ) -> Iterator[tuple[Result, R | None]]:
        """Like `score_many`, with what `use` makes of each inspection on its worker's thread."""

        def work(image: Source) -> tuple[Result, R | None]:
            try:
                inspection = self.inspect(image)
            except ImageError as error:
                return self.failed(image, error), None
            with self._threads.shared(), inspection.query.backend.threads(self._threads.each):
                return inspection.result, use(inspection)

        sources = with_frames(expand(_iterate_sources(images)), self.every)
        return ordered_map(work, sources, self._threads.count)

    def _inspect_canvas(self, canvas: np.ndarray, pixels: np.ndarray) -> Inspection:
        if self._process_id != os.getpid():
            self._restart_after_fork()
        embedding = self.model.extractor.embedding(canvas, self._embed)
        index, judge = self._checks.result()
        with index.backend.threads(self._threads.each):
            query = Query(index, embedding)
            return self._inspection(pixels, query, judge(query))

    def _inspection(self, pixels: np.ndarray, query: Query, judged: Judgement) -> Inspection:
        calibration = self.model.calibration
        score, group = float(judged.score), int(query.backend.numpy(judged.group).item())
        if not math.isfinite(score):
            raise ImageError("the network gave no finite score for it; check the model's weights")
        flagged = score > self.threshold
        patch_map = PatchMap(
            self.model.extractor,
            size_of(pixels),
            lambda level: query.backend.numpy(judged.map(level)),
            self.threshold if flagged else math.inf,
            ~query.embedding.ignored,
        )
        regions = tuple(region for region, _ in patch_map.regions())
        verdict: Literal["ok", "anomaly"] = "anomaly" if flagged else "ok"
        result = Result(None, verdict, score, self.threshold, self.model.digest, regions)
        if calibration.camera:
            shortfalls = query.backend.numpy(judged.shortfalls)
            result = replace(result, warnings=calibration.camera.warnings(query, group, shortfalls))
        if judged.is_too_poor:
            result = replace(result, reason="camera")
        elif flagged:
            result = replace(
                result, reason=calibration.scales[group].reason(judged.findings, self.threshold)
            )
        if self.model.group_names:
            result = replace(result, group=self.model.group_names[group])
        if flagged and self._classifier and not judged.is_too_poor:
            kind, confidence = self._classifier.classify(defects.describe(query, patch_map))
            result = replace(result, defect_type=kind, confidence=confidence)
        return Inspection(result, pixels, query, patch_map)

    def _restart_after_fork(self) -> None:
        if self._device != "cpu":
            check_cuda_process()
        self._checks = self._start_loader()  # The inherited checks have lost their worker thread.
        self._process_id = os.getpid()

    def _start_loader(self) -> Future[LoadedChecks]:
        """Load the checks while the first image is embedded. A fork waits until they are loaded."""
        backend = backend_for(self._device)
        loader = ThreadPoolExecutor(1)
        with ExitStack() as stack:
            stack.enter_context(fork_guard.defer_fork(is_nested=True))
            checks = loader.submit(self._load_checks, backend, uses_gpu_code(self._device))
            section = stack.pop_all()
        checks.add_done_callback(lambda _: section.close())
        loader.shutdown(wait=False)
        return checks

    def _load_checks(self, backend: Backend, as_graph: bool) -> LoadedChecks:
        calibration, level = self.model.calibration, self.threshold
        with backend.threads(self._threads.each):
            index = Index(self.model.bank, self.model.extractor, backend)
            run_checks = loaded(self.model.checks, index, self._threads)

        def judge(query: Query) -> Judgement:
            return calibration.judge(query, run_checks(query), level)

        if as_graph:
            from patchcore_cli.calibration.gpu_judge import replayed_judge

            return index, replayed_judge(judge, index, backend.device, self._threads.count)
        return index, judge


def _iterate_sources(images: Source | Iterable[Source]) -> Iterator[Source]:
    """Paths, bytes and image arrays are iterable, but each is one source."""
    if isinstance(images, np.ndarray):
        return iter(images if _is_batch(images) else [images])
    if isinstance(images, str | os.PathLike | bytes | bytearray) or not isinstance(
        images, Iterable
    ):
        return iter([cast(Source, images)])
    return iter(images)


def _is_batch(array: np.ndarray) -> bool:
    """Whether `array` is (N, H, W, C) or (N, H, W) pixels, or (N,) paths or other objects."""
    if array.ndim == 1:
        return not np.issubdtype(array.dtype, np.number)
    return array.ndim == 4 or (array.ndim == 3 and array.shape[2] > MAX_CHANNEL_COUNT)


def _with_origin(result: Result, image: Source | None) -> Result:
    if isinstance(image, Frame):
        return replace(result, path=image.path, frame=image.number, time=image.time)
    return (
        replace(result, path=os.fspath(image)) if isinstance(image, str | os.PathLike) else result
    )
