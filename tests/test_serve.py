import base64
import io
import json
import os
import re
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
from PIL import Image
from support import CHROMIUM, NO_NETWORK, Running, blocks, pixels_of, scoring_only, shell, until

from patchcore_cli.service.drift import WINDOW
from patchcore_cli.service.uploads import MAX_BODY_BYTES, MAX_WAITING


def format_head(length, target="/score", headers=""):
    request_line = f"POST {target} HTTP/1.1\r\n"
    return f"{request_line}Host: localhost\r\n{headers}Content-Length: {length}\r\n\r\n".encode()


class Server(Running):
    def __init__(self, *options, prelude="", **more):
        prelude = NO_NETWORK + scoring_only() + prelude
        super().__init__("serve", "--port", 0, *options, prelude=prelude, ready="listening", **more)
        self.url = re.search(r"http://\S+", self.err)[0]
        self.http = httpx.Client(base_url=self.url, trust_env=False, timeout=60)

    def score(self, image, route="/score", headers=None, **options):
        body = image.read_bytes() if isinstance(image, Path) else image
        return self.http.post(route, content=body, params=options, headers=headers)

    def open_connection(self, data):
        connection = socket.create_connection(("127.0.0.1", self.http.base_url.port), 60)
        connection.sendall(data)
        return connection

    def begin(self, length):
        """A request whose body has not been sent."""
        return self.open_connection(format_head(length))

    def render_page(self, route):
        options = ["--headless", "--no-sandbox", "--no-proxy-server", "--virtual-time-budget=2000"]
        command = [CHROMIUM, *options, "--user-data-dir=profile", "--dump-dom", self.url + route]
        dom = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
        return re.sub(r"<script.*?</script>", "", dom, flags=re.DOTALL)

    def wait_for_queue(self, length):
        until(lambda: f"patchcore_waiting {length}.0" in self.http.get("/metrics").text)


@pytest.fixture(scope="module")
def server(fitted, tmp_path_factory):
    os.chdir(tmp_path_factory.mktemp("server"))
    with Server("-m", fitted) as running:
        yield running


def test_a_file_or_raw_pixels_get_the_fields_of_a_line(server, cli, fitted, bad):
    expected, pixels = cli("score", bad, "-m", fitted).records[0] | {"path": None}, pixels_of(bad)
    answers = [
        server.score(bad),
        server.score(bad, "/models/fitted/score"),
        server.score(pixels.tobytes(), shape="128,128,3"),
        server.score(pixels[..., ::-1].tobytes(), shape="128x128x3", order="bgr"),
        server.score((pixels.astype("<u2") * 257).tobytes(), shape="128,128,3", dtype="uint16"),
    ]
    assert [answer.json() for answer in answers] == [expected] * 5
    drawn = server.score(bad, id="part 7", overlay=1).json()
    assert Image.open(io.BytesIO(base64.b64decode(drawn.pop("overlay")))).size == (128, 128)
    assert drawn == expected | {"id": "part 7"}


def test_bad_requests_get_their_cause(server, good):
    answers = {
        "empty": server.score(b""),
        "not an image": server.score(str(good).encode()),
        "cannot be decoded": server.score(good.read_bytes()[:900]),
        "takes 49,152 bytes": server.score(b"12", shape="128,128,3"),
        "too small": server.score(bytes(16), shape="4,4"),
        "shape too": server.score(good, order="bgr"),
        "path: Extra": server.score(good, path=str(good)),
        "fitted": server.score(good, "/models/other/score"),
        "--data-binary": server.http.post("/score", files={"image": good.read_bytes()}),
        "Not Allowed": server.http.put("/models/fitted/score"),
    }
    for cause, answer in answers.items():
        assert (answer.status_code // 100, answer.json()["verdict"]) == (4, "error")
        assert cause in answer.json()["error"]


def test_an_oversized_body_and_a_full_queue_are_refused_at_once(server, good):
    with server.begin(MAX_BODY_BYTES + 1) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"
    with ExitStack() as stack:
        for _ in range(MAX_WAITING):
            stack.enter_context(server.begin(10))
        server.wait_for_queue(MAX_WAITING)
        assert server.score(good).status_code == 503
    server.wait_for_queue(0)
    assert server.score(good).status_code == 200
    assert "Traceback" not in server.err


def test_other_sites_cannot_use_it_through_a_browser(server, good):
    foreign = [{"Origin": "https://example.com"}, {"Origin": "null"}, {"Host": "example.com"}]
    for headers in (*foreign, {"Sec-Fetch-Site": "cross-site"}):
        assert server.score(good, headers=headers).status_code == 403
        assert server.http.get("/frames", headers=headers).status_code == 403
    assert server.score(good, headers={"Origin": server.url}).status_code == 200
    assert "frame-ancestors 'none'" in server.http.get("/").headers["content-security-policy"]


def test_the_clients_in_the_manual(server, parts):
    shutil.copytree(parts, "parts")
    curl, python = (
        blocks("line.md", language)[0].replace("http://localhost:8000", server.url)
        for language in ("sh", "python")
    )
    assert json.loads(shell(f"export no_proxy=*; {curl}"))["id"] == "part-17"
    names = {}
    exec(python, names)
    assert names["result"]["verdict"] == "ok"


def test_a_token_and_several_models(cli, model, good):
    assert cli("serve", "--host", "0.0.0.0").refused("PATCHCORE_TOKEN")
    assert cli("serve", "-m", model, "-m", "old/model.patchcore").refused("rename")
    shutil.copy(model, "cap.patchcore")
    env = os.environ | {"PATCHCORE_TOKEN": "s3cret"}
    with Server("-m", model, "-m", "cap.patchcore", env=env) as server:
        assert cli("serve", "--port", server.http.base_url.port).refused("--port")
        for route in ("/", "/health", "/metrics", "/frames", "/docs"):
            assert server.http.get(route, headers={"Authorization": "Bearer no"}).status_code == 401
        assert server.http.get("/", auth=("anyone", "s3cret")).status_code == 200
        server.http.headers["Authorization"] = "Bearer s3cret"
        assert "model or cap" in server.score(good).json()["error"]
        assert server.score(good, "/models/cap/score").json()["verdict"] == "ok"
        assert 'frames_total{model="cap",verdict="ok"} 1.0' in server.http.get("/metrics").text


def test_a_changed_model_loses_no_request_and_sigterm_finishes_the_last(cli, model, good):
    with Server() as server, ThreadPoolExecutor(2) as clients:
        old = server.score(good).json()["model"]
        runs = [
            clients.submit(
                until, lambda: server.score(good).raise_for_status().json()["model"] != old
            )
            for _ in range(2)
        ]
        assert cli("update", good).code == 0
        assert all(run.result() for run in runs)
        new = cli("info", "--format", "json").json["digest"]
        model.write_bytes(b"damaged")
        until(lambda: "damaged" in server.http.get("/health").text)
        assert (server.score(good).json()["model"], "still judging" in server.err) == (new, True)
        with server.begin(good.stat().st_size) as connection:
            server.wait_for_queue(1)
            server.process.terminate()
            connection.sendall(good.read_bytes())
            assert connection.recv(12) == b"HTTP/1.1 200"
        assert server.process.wait(60) == 0


@pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium")
def test_the_pages_in_a_browser(model, detector, good, bad):
    high = max(detector.score_many([good.parent]), key=lambda result: result.score)
    with Server("--threshold", high.score + 1e-3) as server:
        for _ in range(WINDOW):
            server.score(Path(high.path))
        reason = server.score(bad, id="<img src=x>").json()["reason"]
        server.score((pixels_of(good) // 8).tobytes(), shape="128,128,3")
        live, docs = server.render_page("/"), server.render_page("/docs")
        picture = server.http.get(re.search(r'href="(frames/.+?)"', live)[1])
    assert (live.count("<figure"), live.count("<rect") >= 2, "<img" in live) == (12, True, False)
    for words in (reason, "&lt;img src=x&gt;", "frames are dark", "drifted up", "95.2%"):
        assert words in live
    assert (picture.headers["content-type"], "drifted up" in server.err) == ("image/jpeg", True)
    assert 'data-path="/score"' in docs
