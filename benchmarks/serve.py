"""`patchcore serve` beside `Detector`. Run after speed.py, which fits the models."""

import re
import subprocess
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
from measure import PATCHCORE, WORK, print_cpu, process, row, seconds
from speed import in_turns, model

from patchcore_cli import Detector

CLIENTS, REQUESTS = 32, 20_000

Post = Callable[[bytes], None]


@contextmanager
def serving(path: Path) -> Iterator[tuple[Post, Callable[[], float]]]:
    """What posts an image, and what gives the server's resident megabytes."""
    command = [PATCHCORE, "serve", "-m", path, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        address, client = server.stderr.readline().split("//")[1].strip(), threading.local()

        def ask(method: str, route: str, body: bytes | None = None) -> str:
            client.connection = getattr(client, "connection", None) or HTTPConnection(address)
            client.connection.request(method, route, body)
            answer = client.connection.getresponse()
            assert answer.status == 200
            return answer.read().decode()

        def megabytes() -> float:
            pages = Path(f"/proc/{server.pid}/status").read_text()
            return int(re.search(r"VmRSS:\s*(\d+)", pages)[1]) / 1000

        try:
            yield lambda body: ask("POST", "/score", body), megabytes
        finally:
            server.terminate()


def at_once(post: Post, bodies: list[bytes]) -> None:
    with ThreadPoolExecutor(CLIENTS) as clients:
        list(clients.map(post, bodies))


def rates(preset: str, bodies: list[bytes]) -> None:
    detector = Detector.load(model(preset))
    with serving(model(preset)) as (post, _):
        times = in_turns({"served": post, "called": detector.score}, bodies * 2)
        more = np.median(np.subtract(times["served"], times["called"]))
        row(f"{preset}: called, and served beyond that, ms", np.median(times["called"]), more)
        ways = lambda: at_once(post, bodies), lambda: list(detector.score_many(bodies))
        served, batch = np.median([[seconds(way) for way in ways] for _ in range(3)], 0)
        row(
            f"{preset}: {CLIENTS} clients, and a batch, images/s",
            len(bodies) / served,
            len(bodies) / batch,
        )


def memory() -> None:
    """A small model, so that what is measured is the server."""
    parts, small = WORK / "serve-parts", WORK / "serve.patchcore"
    process(PATCHCORE, "demo", "-o", parts, "--pixels", 192, "--train", 33)
    options = ("-c", "fast", "--image-size", 64, "--force")
    process(PATCHCORE, "fit", "--data", parts, "-o", small, *options)
    bodies = [path.read_bytes() for path in parts.glob("test/*/*")]
    with serving(small) as (post, megabytes):
        for quarter in range(1, 5):
            at_once(post, [bodies[n % len(bodies)] for n in range(REQUESTS // 4)])
            row(f"after {quarter * REQUESTS // 4:,} requests, MB", megabytes())


if __name__ == "__main__":
    print_cpu()
    for preset in ("default", "fast"):
        rates(preset, [path.read_bytes() for path in sorted(WORK.glob("bottle/test/*/*.png"))])
    memory()
