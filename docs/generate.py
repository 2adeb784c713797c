"""Writes commands.md, and with the argument `pictures` the images too. Run by `make docs`."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import get_type_hints
from urllib.request import urlopen

import cv2
import numpy as np
import typer.main
from PIL import Image

from patchcore_cli import Detector, fit
from patchcore_cli.cli.main import app, run
from patchcore_cli.demo import DEFECTS, write_demo
from patchcore_cli.render.heatmaps import with_legend

DOCS = Path(__file__).parent
HEAD = """# Commands

Generated from `--help` by `make docs`.

Data goes to stdout; messages and progress go to stderr. `patchcore --version` prints the version,
and `patchcore --install-completion` sets up shell completion.

| Exit code | Meaning |
|---|---|
| 0 | All is well, or `serve` or `watch` was stopped with SIGTERM. |
| 1 | `score` found an anomaly, or `evaluate` missed a `--min-...`. |
| 2 | An error, even if an anomaly was found too. |
| 130 | Ctrl-C. |
| 141 | The reader closed the pipe. |
"""


def commands_page() -> str:
    """Options that many commands share are described once, at the end."""
    commands = typer.main.get_command(app).commands
    described = {
        name: [_describe(p, get_type_hints(command.callback)[p.name]) for p in command.params]
        for name, command in commands.items()
    }
    everything = [option for options in described.values() for option in options]
    shared = sorted({option for option in everything if everything.count(option) > 2})
    parts = [HEAD]
    for name, command in commands.items():
        summary, _, example = command.help.partition("Example: ")
        own = [option for option in described[name] if option not in shared]
        also = ", ".join(option[0].split(",")[0] for option in described[name] if option in shared)
        parts += [f"## {name}\n\n{summary.strip()}\n\n    {example.strip()}\n"]
        parts += [_table(own)] * bool(own) + [f"Shared options: {also}.\n"]
    return "\n".join([*parts, "## Shared options\n", _table(shared)])


def _describe(parameter: typer.core.TyperOption, hint: object) -> tuple[str, str]:
    names = [*parameter.opts, *parameter.secondary_opts]
    if parameter.param_type_name == "argument":
        names = [parameter.metavar or parameter.name.upper()]
    notes = [parameter.help]
    if not parameter.metavar and "Literal" in str(hint):
        choices = re.findall(r"'(.+?)'", str(hint))
        notes.append(f"One of {', '.join(choices)}.")
    if parameter.default not in (None, False):
        notes.append(f"Default: `{parameter.default}`.")
    return ", ".join(f"`{name}`" for name in names).replace("|", "\\|"), " ".join(notes)


def _table(options: list[tuple[str, str]]) -> str:
    return "| Option | Meaning |\n|---|---|\n" + "".join(
        f"| {name} | {text} |\n" for name, text in options
    )


def draw_pictures(work: Path) -> None:
    write_demo(work / "parts")
    detector = Detector(fit(work / "parts", work / "flange"))
    seen = [detector.inspect(work / f"parts/test/{kind}/001.png") for kind in ("good", *DEFECTS)]
    strip = np.hstack([with_legend(each, detector.model) for each in seen])
    Image.fromarray(strip).reduce(2).save(DOCS / "images/demo.png")
    draw_live_page(work)

    random = np.random.default_rng(1)
    clouds = np.vstack([random.normal(0, 0.6, (400, 2)), random.normal(6, 0.3, (20, 2))])
    np.save(work / "clouds.npy", clouds)
    plot = ("--plot", DOCS / "images/samplers.png", "-o", work / "picked.npy")
    run(list(map(str, ("subsample", work / "clouds.npy", "--size", 20, "--seed", 1, *plot))))


def draw_live_page(work: Path) -> None:
    """Needs Chromium."""
    names = ["good/000", "chip/000", "good/001", "good/002", "good/003", "good/000", "stain/001"]
    frames = [cv2.imread(str(work / f"parts/test/{name}.png")) for name in names]
    frames[5] = cv2.GaussianBlur(frames[5], (0, 0), 4)
    command = [sys.executable, "-m", "patchcore_cli", "serve", "-m", work / "flange", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        url = server.stderr.readline().split()[-1]
        for number, frame in enumerate(frames, 1):
            urlopen(f"{url}/score?id=part-{number}", cv2.imencode(".png", frame)[1].tobytes())
        options = "--headless --no-sandbox --virtual-time-budget=2000 --window-size=1150,720"
        picture = DOCS / "images/live.png"
        subprocess.run(["chromium", *options.split(), f"--screenshot={picture}", url], check=True)
        server.terminate()


if __name__ == "__main__":
    (DOCS / "commands.md").write_text(commands_page())
    if sys.argv[1:] == ["pictures"]:
        with tempfile.TemporaryDirectory() as folder:
            draw_pictures(Path(folder))
