import gc
import json
import os
import re
import shutil
import signal
from dataclasses import dataclass

import pytest
import torch
from hypothesis import settings
from support import remember_alignments, write_random_weights

from patchcore_cli import Config, Detector, PatchcoreError, fit, load_config
from patchcore_cli.cli.main import run
from patchcore_cli.demo import write_demo
from patchcore_cli.features.network import describe
from patchcore_cli.features.weights import pretrained_network

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.pop("PATCHCORE_MODEL", None)
# A shell's background job ignores Ctrl-C, and so would the commands that the tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
gc.set_threshold(50_000)  # As the command does.


def pytest_collection_modifyitems(items):
    """The longest file goes first, so that the workers end together."""
    items.sort(key=lambda item: item.path.name != "test_real.py")
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """CI has all that the tests need, so there only the lack of a GPU or of data may skip one."""
    report = yield
    excused = re.search("GPU|PATCHCORE_DATA", str(report.longrepr))
    if report.skipped and os.environ.get("CI", "").lower() == "true" and not excused:
        report.outcome, report.longrepr = "failed", f"CI may not skip: {report.longrepr[2]}"
    return report


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """A folder for all the workers of this run."""
    folder = tmp_path_factory.getbasetemp()
    return folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder


@pytest.fixture(scope="session", autouse=True)
def home(tmp_path_factory, shared):
    folder = tmp_path_factory.mktemp("home")
    os.environ["PATCHCORE_CACHE"] = str(folder / "cache")
    (shared / "graphs").mkdir(exist_ok=True)  # One export of each network serves all the workers.
    (folder / "cache").mkdir()
    (folder / "cache/graphs").symlink_to(shared / "graphs")
    return folder


@pytest.fixture(scope="session", autouse=True)
def _align_each_pair_of_photos_once(shared):
    os.environ["TEST_ALIGNMENTS"] = str(shared)  # For the commands that `test_faults` starts.
    remember_alignments(shared)


@pytest.fixture(autouse=True)
def _work_in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def parts(home):
    """Held still, since a random network cannot tell a shift from a defect."""
    write_demo(home / "parts", train=24, test=4, size=128, play=0)
    return home / "parts"


@pytest.fixture(scope="session")
def tiny_yaml(home):
    """A small network with seeded random weights, which needs no download."""
    write_random_weights("test_resnet", home / "tiny.safetensors")
    path = home / "tiny.yaml"
    path.write_text(
        "backbone: test_resnet\nweights: tiny.safetensors\nlayers: [1]\nimage_size: 96\n"
        "whiten: 1\nviews: 1\nmax_size: 1500\ntop_patches: 3\nthreads: 2\ndevice: cpu\n"
    )
    return path


@pytest.fixture(scope="session")
def tiny(tiny_yaml):
    return load_config(tiny_yaml)


@pytest.fixture(scope="session")
def fitted(home, parts, tiny):
    fit(parts, home / "fitted.patchcore", tiny)
    return home / "fitted.patchcore"


@pytest.fixture(scope="session")
def plain(tiny):
    """PatchCore's own score, which has a simple oracle."""
    return tiny.replace(checks=["distance"])


@pytest.fixture(scope="session")
def detector(fitted):
    return Detector.load(fitted, device="cpu")


@pytest.fixture
def model(fitted, tmp_path):
    """A copy to change, under the default name."""
    return shutil.copy(fitted, tmp_path / "model.patchcore")


@pytest.fixture
def train(parts, tmp_path):
    """A copy of the good images to change."""
    return shutil.copytree(parts / "train/good", tmp_path / "train")


@pytest.fixture(scope="session")
def good(parts):
    return parts / "test/good/000.png"


@pytest.fixture(scope="session")
def bad(parts):
    return parts / "test/stain/000.png"


@pytest.fixture(scope="session")
def pretrained():
    """The weights of the `default` preset are at hand."""
    try:
        pretrained_network(describe(Config()), (28, 28), None)
    except PatchcoreError as error:
        if "cannot download" in str(error):
            pytest.skip(str(error))
        raise


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def records(self):
        return [json.loads(line) for line in self.out.splitlines()]

    @property
    def json(self):
        return json.loads(self.out)

    def refused(self, *words):
        """It ended in exit code 2 and a last line of error that has all the `words`."""
        last = self.err.splitlines()[-1]
        assert (self.code, last[:6]) == (2, "error:"), self.err
        assert "PATCHCORE_DEBUG" not in last
        assert all(word in last for word in words), last
        return True


@pytest.fixture
def cli(capfd):
    def call(*arguments):
        capfd.readouterr()
        code = run([str(argument) for argument in arguments])
        return Outcome(code, *capfd.readouterr())

    return call
