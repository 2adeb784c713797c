"""Forked process pools. Each scenario runs in a new interpreter, since faiss excludes torch."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from patchcore_cli import Detector, fit

PROGRAM = """
import json, multiprocessing, sys, threading, time
from patchcore_cli import Detector, detector as detector_module

model, *paths = sys.argv[1:]
scores = {}

def score_path(path):
    return detector.score(path).score

def score_batch(path):
    return next(detector.score_many(path)).score

def load_and_score(path):
    return Detector.load(model, device="cpu", threads=2).score(path).score

def map_in_pool(function):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.map_async(function, paths).get(timeout=120)

def score_until_stopped():
    while not stopped.is_set():
        scores["parent thread"] = [result.score for result in detector.score_many(paths)]

def load_slowly(*arguments, load=detector_module.loaded):
    time.sleep(0.3)
    return load(*arguments)

detector_module.loaded, original = load_slowly, detector_module.loaded
detector = Detector.load(model, device="cpu", threads=2)
scores["during load"] = map_in_pool(score_path)
detector_module.loaded = original

scores["parent"] = list(map(score_path, paths))
scores["after scoring"] = map_in_pool(score_path)
scores["pickled"] = [result.score for result in map_in_pool(detector.score)]

stopped = threading.Event()
thread = threading.Thread(target=score_until_stopped, daemon=True)
thread.start()
while "parent thread" not in scores:
    time.sleep(0.01)
scores["while scoring"] = map_in_pool(score_batch)
stopped.set()
thread.join()

import numpy, openvino, openvino.opset13 as ops
parameter = ops.parameter([1], openvino.Type.f32)
host_core = openvino.Core()
host_model = host_core.compile_model(openvino.Model([ops.relu(parameter)], [parameter]), "CPU")
scores["beside the host's OpenVINO"] = list(map(score_path, paths))
scores["loaded in the child"] = map_in_pool(load_and_score)
assert host_model(numpy.float32([2]))[0] == 2
print(json.dumps(scores))
"""


@pytest.mark.parametrize("search_library", ["openvino", "faiss"])
def test_forked_pool_scores_match_parent(search_library, fitted, parts, plain, good, bad):
    if search_library == "faiss":
        fitted = Path("distance.patchcore")
        fit(parts, fitted, plain)
    command = [sys.executable, "-c", PROGRAM, fitted, good, bad]
    scores = json.loads(subprocess.check_output(command, timeout=280))
    expected = [result.score for result in Detector.load(fitted).score_many([good, bad])]
    assert len(scores) == 8
    for scenario, actual in scores.items():
        assert actual == pytest.approx(expected, rel=1e-3), scenario
