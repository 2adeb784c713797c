"""Each stage of `default` on bottle beside its floor. Run by speed.py, which fits the model.

A floor is the stage's arithmetic over the matrix rate, or its bytes over the rate of a copy.
"""

import time
from functools import partial

import numpy as np
from measure import WORK, row, seconds

from patchcore_cli.checks.check import Query, loaded
from patchcore_cli.checks.cpu_backend import CpuBackend
from patchcore_cli.checks.search import Index
from patchcore_cli.checks.surface import SEARCH_COLUMNS
from patchcore_cli.features.runtime import embedder
from patchcore_cli.hardware import thread_count
from patchcore_cli.images.decode import read_image
from patchcore_cli.parallel import ThreadBudget
from patchcore_cli.store.model import Model


def one_image(model: Model) -> dict[str, float]:
    """Seconds for each stage of a lone image, on all cores."""
    threads = thread_count(None)
    extractor, index = model.extractor, Index(model.bank, model.extractor, CpuBackend())
    run_checks = loaded(model.checks, index, ThreadBudget(threads))
    stages = {
        "decode": partial(read_image, is_alone=True),
        "resize": extractor.prepare,
        "network": partial(
            extractor.embedding, embed=embedder(extractor, "cpu", ThreadBudget(threads))
        ),
        "projection": lambda embedding: (query := Query(index, embedding), query.patches),
        "checks": lambda pair: run_checks(pair[0]),
    }
    times = {name: [] for name in stages}
    for value in sorted(WORK.glob("bottle/test/*/*"))[::3]:
        for name, stage in stages.items():
            start = time.perf_counter()
            with index.backend.threads(threads):
                value = stage(value)
            times[name].append(time.perf_counter() - start)
    return {name: float(np.median(each)) for name, each in times.items()}


def main() -> None:
    model = Model.load(WORK / "default.patchcore")
    times = one_image(model)  # Before torch loads, as in `score`.
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    from patchcore_cli.features.torch_runtime import network_of

    square, block = torch.randn(2048, 2048), torch.ones(2, 2**26)
    rate = 2 * 2048**3 / seconds(lambda: square @ square, 5)
    bandwidth = block[0].nbytes / seconds(lambda: block[0].copy_(block[1]), 5)
    row("matrix product, GFLOP/s; copy, GB/s", rate / 1e9, bandwidth / 1e9)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        network_of(model.extractor)(torch.zeros(1, *model.extractor.framing.tile[::-1], 3))
    cells = len(model.extractor.cells)
    pixels, network = 3 * np.prod(model.extractor.framing.usual), counter.get_total_flops()
    projection, search = (
        2 * cells * each.size
        for each in (model.bank.projection.axes, model.bank.rows[:, :SEARCH_COLUMNS])
    )
    floors = {
        "decode": pixels / bandwidth,
        "resize": pixels / bandwidth,
        "network": network / rate,
        "projection": projection / rate,
        "checks": search / rate,
    }
    row("stage", "floor, ms", "measured", "ratio")
    for name, floor in floors.items():
        row(name, 1000 * floor, 1000 * times[name], times[name] / floor)


if __name__ == "__main__":
    main()
