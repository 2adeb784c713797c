"""`precision: float32` in the code that a GPU runs, under any settings of the host program."""

from contextlib import suppress
from operator import attrgetter

import pytest
import torch

from patchcore_cli import Detector, fit
from patchcore_cli.checks.torch_backend import TorchBackend
from patchcore_cli.features.network import PatchNetwork
from patchcore_cli.features.torch_runtime import TorchRuntime
from patchcore_cli.torch_precision import enforce_float32

OPERATORS = ("cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv")
LEGACY_GETTERS = (
    torch.get_float32_matmul_precision,
    lambda: torch.backends.cuda.matmul.allow_tf32,
    lambda: torch.backends.cudnn.allow_tf32,
)
FLOAT32_FLAGS = ("ieee",) * len(OPERATORS) + ("highest", False, False)
HOST_SETTINGS = {
    "default": lambda: None,
    "high": lambda: torch.set_float32_matmul_precision("high"),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "legacy": lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
    "operator": lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    "convolution": lambda: setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee"),
    "global": lambda: setattr(torch.backends, "fp32_precision", "tf32"),
}


def get_flags():
    """A legacy getter raises if the host program has mixed torch's two interfaces."""
    flags = [attrgetter(name)(torch.backends).fp32_precision for name in OPERATORS]
    for get_flag in LEGACY_GETTERS:
        flags.append(None)
        with suppress(RuntimeError):
            flags[-1] = get_flag()
    return tuple(flags)


@pytest.fixture(autouse=True)
def _restore_flags():
    yield
    torch.backends.fp32_precision = "none"
    torch.set_float32_matmul_precision("highest")
    for name in OPERATORS:
        attrgetter(name)(torch.backends).fp32_precision = "none"
    torch.backends.cudnn.allow_tf32 = True


@pytest.mark.parametrize("setting", HOST_SETTINGS)
def test_flags_are_restored_by_last_of_overlapping_users(setting):
    HOST_SETTINGS[setting]()
    expected = get_flags()
    with pytest.raises(KeyError), enforce_float32():
        with enforce_float32():
            assert get_flags() == FLOAT32_FLAGS
        torch.backends.cudnn.allow_tf32 = False  # As `torch.export` does during a fit.
        assert get_flags() == FLOAT32_FLAGS
        raise KeyError
    assert get_flags() == expected


def test_fit_and_scoring_use_float32_under_host_autocast(train, tiny, bad, monkeypatch):
    observed = {}

    def record_flags(owner, name):
        method = getattr(owner, name)

        def call_method(*arguments):
            observed.setdefault(name, set()).add((get_flags(), torch.is_autocast_enabled("cpu")))
            return method(*arguments)

        monkeypatch.setattr(owner, name, call_method)

    monkeypatch.setenv("PATCHCORE_RUNTIME", "torch")
    record_flags(PatchNetwork, "_to_grid")
    record_flags(TorchBackend, "product")
    torch.set_float32_matmul_precision("medium")
    host_flags = get_flags()
    with torch.autocast("cpu", torch.bfloat16):
        model = fit(train, config=tiny.replace(checks=["surface"]))
        observed_in_fit = observed.copy()
        observed.clear()
        assert Detector(model, tiny).score(bad).verdict == "anomaly"
        assert (get_flags(), torch.is_autocast_enabled("cpu")) == (host_flags, True)
    expected = {(FLOAT32_FLAGS, False)}
    assert observed == {"_to_grid": expected, "product": expected}
    assert observed_in_fit["product"] == expected


def test_float32_model_never_selects_half_precision(detector, monkeypatch):
    monkeypatch.setattr(PatchNetwork, "to", lambda network, _: network)
    monkeypatch.setattr(TorchRuntime, "_half_holds", lambda *_: True)
    assert detector.model.extractor.architecture.precision == "float32"
    assert not TorchRuntime(detector.model.extractor, "cuda:0").half
