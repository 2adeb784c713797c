"""Every command and the Python API with `fast`, each in a new process, on demo parts.

The large set is ten times bottle's size.
"""

import os
import shlex
import shutil
import sys

from measure import PATCHCORE, WORK, process, row

SETS = ((10, 1), (2090, 208))  # Training images, and test images of each of four kinds.
COMMANDS = (
    "extract --data parts -c fast",
    "subsample",
    "fit --features features --bank bank.safetensors",
    "fit --data parts -c fast",
    "audit --data parts -c fast",
    "info",
    "score parts/test",
    "heatmap parts/test",
    "evaluate --data parts",
    "report parts/test",
    "cluster parts/test",
    "label parts/test",
    "export",
    "update parts/test/good --force",
)
PROGRAMS = (
    "p.fit('parts', 'api.patchcore', p.load_config('fast'))",
    "list(p.Detector.load('api.patchcore').score_many(['parts/test']))",
)


def time_all(train: int, test: int) -> None:
    os.chdir(WORK)
    shutil.rmtree("commands", ignore_errors=True)
    os.mkdir("commands")
    os.chdir("commands")
    row(f"{train} training and {4 * test} test images", "s", "GB")
    for command in (f"demo -o parts --train {train} --test {test}", *COMMANDS):
        row(command, *process(PATCHCORE, *shlex.split(command)))
    for program in PROGRAMS:
        row(program, *process(sys.executable, "-c", f"import patchcore_cli as p; {program}"))


if __name__ == "__main__":
    for counts in (SETS[0], *SETS):  # The first run leaves the graph in its cache.
        time_all(*counts)
