"""All the checks and their judgement as one CUDA graph, with one copy back to the host."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from patchcore_cli.calibration.calibration import Judgement
from patchcore_cli.checks.check import Finding, Query
from patchcore_cli.checks.search import Index
from patchcore_cli.cuda_graphs import Replayed
from patchcore_cli.features.extractor import Embedding


def replayed_judge(
    judge: Callable[[Query], Judgement], index: Index, device: str, threads: int
) -> Callable[[Query], Judgement]:
    """Gives what `judge` gives, in numpy's arrays. Of the findings, only the scores come back."""
    cells, captured = len(index.extractor.cells), dict[str, Finding]()

    def packed(canvas: Tensor, patches: Tensor, ignored: Tensor) -> list[Tensor]:
        judged = judge(Query(index, Embedding(canvas, patches, ignored)))
        captured.update(judged.findings)
        zero = torch.zeros_like(judged.score)
        parts = [judged.score, zero + judged.group, zero + judged.is_too_poor, judged.map(0)]
        parts += [finding.score for finding in judged.findings.values()]
        parts += [] if judged.shortfalls is None else [judged.shortfalls]
        return [torch.cat([part.reshape(-1).float() for part in parts])]

    replayed = Replayed(packed, device, cells, threads)

    def unpacked(query: Query) -> Judgement:
        image = query.embedding
        values = replayed(image.canvas, image.patches, image.ignored)[0].cpu().numpy()
        ends = [3, 3 + cells, 3 + cells + len(captured)]
        (score, group, is_too_poor), patch_map, scores, shortfalls = np.split(values, ends)
        findings = {
            key: replace(finding, score=own)
            for (key, finding), own in zip(captured.items(), scores, strict=True)
        }
        return Judgement(score, lambda _: patch_map, group, findings, shortfalls, is_too_poor)

    return unpacked
