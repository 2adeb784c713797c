"""The weights download, against a mock hub on loopback."""

import hashlib
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
from huggingface_hub import constants
from support import write_random_weights

from patchcore_cli import Config, PatchcoreError
from patchcore_cli.features.network import describe
from patchcore_cli.features.weights import pretrained_network

TRANSPORT_HEADERS = {"host", "accept", "accept-encoding", "connection", "user-agent"}
# The hub's client always adds a random request ID, and a constant that marks a download.
CLIENT_HEADERS = {"x-amzn-trace-id", "x-hf-download-counter"}


class HubHandler(BaseHTTPRequestHandler):
    """Serves one file, which it also offers through Xet, and records every request."""

    def do_HEAD(self):
        self.send_headers()

    def do_GET(self):
        self.wfile.write(self.send_headers())

    do_POST = do_GET

    def send_headers(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        self.server.requests.append((self.command, self.path, headers))
        body = self.server.weights if self.path.endswith("/model.safetensors") else b""
        digest = hashlib.sha256(body).hexdigest()
        self.send_response(200 if body else 404)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", f'"{digest}"')
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("X-Xet-Hash", digest)
        self.send_header("X-Xet-Refresh-Route", f"{self.server.url}/api/xet-read-token")
        self.end_headers()
        return body


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The host program has imported the hub's library already, with telemetry enabled."""
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.requests = []
        server.weights = write_random_weights("test_resnet", tmp_path / "weights").read_bytes()
        settings = {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "AGENT_HARNESSES_PATH": str(tmp_path / "agents.json"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_ETAG_TIMEOUT": 60,
            "HF_HUB_DOWNLOAD_TIMEOUT": 60,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": False,
            "HF_HUB_DISABLE_XET": False,
            "HF_HUB_USER_AGENT_ORIGIN": "host-program",
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value, raising=False)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def get_host_settings():
    return dict(os.environ), dict(vars(constants)), huggingface_hub.logging.get_verbosity()


def test_download_sends_no_telemetry_and_restores_settings(hub):
    architecture = describe(Config(backbone="test_resnet"))
    settings = get_host_settings()
    pretrained_network(architecture, (64, 64), None)
    assert {method for method, _, _ in hub.requests} == {"HEAD", "GET"}
    for _, path, headers in hub.requests:
        assert re.fullmatch(r"/timm/test_resnet[\w.]+/resolve/\w+/model\.safetensors", path)
        assert set(headers) <= TRANSPORT_HEADERS | CLIENT_HEADERS
        products = set(re.findall(r"([\w-]+)/", headers["user-agent"]))
        assert products <= {"unknown", "hf_hub", "python"}
    assert get_host_settings() == settings


def test_failed_download_restores_settings(hub):
    hub.weights = b""
    settings = get_host_settings()
    with pytest.raises(PatchcoreError, match="cannot download"):
        pretrained_network(describe(Config(backbone="test_resnet")), (64, 64), None)
    assert get_host_settings() == settings
