"""anomalib at its defaults. Run by speed.py, with the Python of anomalib's own environment.

Its coreset loop is timed over PICKS picks and scaled. Its scoring is timed on banks of the right
size drawn at random, since the time of a brute-force search does not depend on the rows.
"""

import json
import os
import statistics
import sys
import time
from itertools import pairwise
from pathlib import Path

os.environ["TRUST_REMOTE_CODE"] = "1"  # Its inferencer unpickles; the file is our own.
PICKS = 200


def fit(bottle: Path, work: Path) -> None:
    start = time.perf_counter()
    import torch
    from anomalib.data import MVTecAD
    from anomalib.engine import Engine
    from anomalib.models import Patchcore
    from anomalib.models.components import KCenterGreedy

    ticks, kept, next_pick = [], {}, KCenterGreedy.get_new_idx

    def timed(self: KCenterGreedy) -> torch.Tensor:
        if not ticks:
            kept["patches"] = len(self.embedding)
            kept["bank"] = self.embedding[
                torch.randperm(len(self.embedding))[: len(self.embedding) // 10]
            ]
        ticks.append(time.perf_counter())
        return next_pick(self)

    KCenterGreedy.get_new_idx = timed
    model = Patchcore(coreset_sampling_ratio=PICKS / 214_016)
    engine = Engine(
        default_root_dir=work / "peer", limit_val_batches=0, logger=False, enable_progress_bar=False
    )
    engine.fit(model, datamodule=MVTecAD(bottle.parent, bottle.name, num_workers=2))
    pick = statistics.median(b - a for a, b in pairwise(ticks))
    whole = time.perf_counter() - start + pick * (kept["patches"] // 10 - len(ticks))
    figures = {"coreset": pick * (kept["patches"] // 10), "fit": whole}

    model.model.memory_bank = kept["bank"]
    model.to_torch(work / "peer")
    model.model.memory_bank = kept["bank"][::10].clone()
    model.to_openvino(work / "peer")
    (work / "peer.json").write_text(json.dumps(figures))


def score(form: str, work: Path, images: list[str]) -> None:
    from anomalib import deploy

    if form == "torch":
        inferencer = deploy.TorchInferencer(work / "peer/weights/torch/model.pt", "cpu")
    else:
        inferencer = deploy.OpenVINOInferencer(work / "peer/weights/openvino/model.xml", "CPU")
    for image in images or (line.strip() for line in sys.stdin):
        inferencer.predict(image)
        print("done", flush=True)


if __name__ == "__main__":
    job, folder, *paths = sys.argv[1:]
    os.chdir(folder)  # OpenVINO leaves a cache of compiled models in the working folder.
    fit(Path(paths[0]), Path(folder)) if job == "fit" else score(job, Path(folder), paths)
