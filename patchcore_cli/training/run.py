"""What every step of a fit needs to know about where it runs."""

import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from patchcore_cli.checks.torch_backend import CpuTorchBackend, TorchBackend
from patchcore_cli.config import Config
from patchcore_cli.coreset.process_group import ProcessGroup
from patchcore_cli.hardware import choose_device, thread_count, uses_gpu_code
from patchcore_cli.progress import Progress, silent
from patchcore_cli.store.features import Features, Views


@dataclass(frozen=True)
class Run:
    config: Config
    backend: TorchBackend
    threads: int
    group: ProcessGroup
    progress: Progress

    def read(
        self, features: Features, images: Collection[int]
    ) -> tuple[list[int], Iterator[Views]]:
        """Which of the `images` are this rank's, and their features."""
        wanted = set(images)
        shards = [s for s in self.group.part_of(features.manifest.shards) if wanted & {*s.images}]
        mine = [image for shard in shards for image in shard.images if image in wanted]
        return mine, (views for views in features.read(shards) if views.image in wanted)


@contextmanager
def running(
    config: Config, progress: Progress = silent, group: ProcessGroup | None = None
) -> Iterator[Run]:
    """Only rank 0 speaks. torch's threads and random numbers are left as they were."""
    config = config.replace()  # A Config made in Python has not been checked yet.
    group, threads = group or ProcessGroup.current(), thread_count(config.threads)
    device = choose_device(config.device)
    backend = TorchBackend(device) if uses_gpu_code(device) else CpuTorchBackend()
    if group.rank:
        logging.getLogger("patchcore_cli").setLevel(logging.ERROR)
    with backend.threads(threads), torch.random.fork_rng(devices=[]):
        yield Run(config, backend, threads, group, silent if group.rank else progress)
