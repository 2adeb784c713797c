"""`serve` under refused requests, slow clients and internal errors, through real sockets."""

import errno
import io
import json
import os
import select
import socket
import struct
from collections import Counter
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection, parse_headers
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families
from support import CHROMIUM, until
from test_serve import Server, format_head

from patchcore_cli import PatchcoreError
from patchcore_cli.service.failures import MAX_CONSECUTIVE_FAILURES, FailureHistory
from patchcore_cli.service.listeners import open_listeners
from patchcore_cli.service.uploads import MAX_BODY_BYTES, MAX_WAITING

LARGE_BODY = bytes(15 * 2**20)  # Larger than the socket buffers.
CONNECTION_LIMIT = MAX_WAITING + 16

# A body that starts with "raise" or "hang" selects a fault in `Detector.inspect`.
FAULT_INJECTION = f"""
import builtins, pathlib, threading
from patchcore_cli import Detector
from patchcore_cli.render import heatmaps
from patchcore_cli.service import connection, monitor, server, uploads
inspect = Detector.inspect
def inspect_with_faults(detector, body):
    if body.startswith(b"raise "):
        raise getattr(builtins, body[6:].decode())("out of memory")
    if body == b"hang":
        pathlib.Path("hung").touch()
        threading.Event().wait()
    return inspect(detector, body)
Detector.inspect = inspect_with_faults
heatmaps.with_legend = monitor.Monitor.picture = lambda *_: 1 / 0
connection.MAX_CONNECTIONS = {CONNECTION_LIMIT}
"""


@pytest.fixture(scope="module")
def server(fitted, tmp_path_factory):
    os.chdir(tmp_path_factory.mktemp("server"))
    with Server("-m", fitted, prelude=FAULT_INJECTION) as running:
        yield running
        assert "Traceback" not in running.err


def read_responses(connection):
    """Read until EOF, and return the status and the verdict of each response."""
    with connection.makefile("rb") as stream:
        received = io.BytesIO(stream.read())
    responses = []
    while status_line := received.readline():
        headers = parse_headers(received)
        assert headers["content-type"] == "application/json"
        record = json.loads(received.read(int(headers["content-length"])))
        responses.append((int(status_line.split()[1]), record["verdict"]))
    return responses


def post_with_urlopen(url, body, headers=None):
    """Send the whole body before reading, with `Connection: close`. Return status and verdict."""
    try:
        response = build_opener(ProxyHandler({})).open(Request(url, body, headers or {}), None, 60)
    except HTTPError as error:
        response = error
    with response:
        return response.status, json.load(response)["verdict"]


def get_metric(server, name, **labels):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return next(s.value for s in samples if (s.name, s.labels) == (f"patchcore_{name}", labels))


def get_status(server):
    """Return the `status` of /health, after checking that its HTTP status and /metrics agree."""
    response = server.http.get("/health")
    health = response.json()
    actual = response.status_code, health.get("verdict"), get_metric(server, "healthy")
    assert actual == ((503, "error", 0) if health["status"] == "error" else (200, None, 1))
    return health["status"]


def count_error_responses(server):
    counts = server.http.get("/health").json()["error_responses"]
    for status, count in counts.items():
        assert get_metric(server, "error_responses_total", status=status) == count
    return Counter({int(status): count for status, count in counts.items()})


def reset_failure_window(server, good):
    until(lambda: server.score(good).status_code == 200 and get_status(server) == "ok")


def send_until_answered(connections, chunk):
    """Send `chunk` on each connection at every poll, until all have a response."""

    def send_chunk():
        answered = select.select(connections, [], [], 0)[0]
        for connection in set(connections) - set(answered):
            connection.sendall(chunk)
        return len(answered) == len(connections)

    until(send_chunk)


def has_ipv6_loopback():
    with suppress(OSError), socket.create_server(("::1", 0), family=socket.AF_INET6):
        return True
    return False


@pytest.mark.parametrize(
    ("status", "target", "headers"),
    [
        (400, "/score", {"Transfer-Encoding": "gzip"}),
        (403, "/score", {"Origin": "null"}),
        (404, "/models/other/score", {}),
        (404, "/scores", {}),
        (405, "/health", {}),
        (413, "/score", {"Content-Length": MAX_BODY_BYTES + 1}),
        (415, "/score", {"Content-Type": "multipart/form-data"}),
        (422, "/score?colour=red", {}),
        (422, "/score/", {}),
    ],
)
def test_refusal_of_large_body_is_delivered_and_reported(server, good, status, target, headers):
    reset_failure_window(server, good)
    counts_before = count_error_responses(server)
    errors_before = get_metric(server, "frames_total", model="fitted", verdict="error")
    statuses = []
    for _ in range(3):
        assert post_with_urlopen(server.url + target, LARGE_BODY, headers) == (status, "error")
        statuses.append(get_status(server))
    assert statuses == (["ok"] if status == 403 else ["warning"]) * 2 + ["error"]
    assert count_error_responses(server) - counts_before == {status: 3}
    errors = get_metric(server, "frames_total", model="fitted", verdict="error")
    assert errors - errors_before == (0 if status == 403 else 3)
    assert server.http.get("/frames").json()[0]["status"] == (200 if status == 403 else status)
    assert server.score(good).status_code == 200
    assert get_status(server) != "error"


def test_full_queue_is_unhealthy_and_refuses_large_body(server, good):
    reset_failure_window(server, good)
    with ExitStack() as stack:
        for _ in range(MAX_WAITING):
            stack.enter_context(server.begin(10))
        server.wait_for_queue(MAX_WAITING)
        assert get_status(server) == "error"
        assert post_with_urlopen(server.url + "/score", LARGE_BODY) == (503, "error")
    server.wait_for_queue(0)
    assert server.score(good).status_code == 200
    assert get_status(server) == "ok"


def test_requests_that_are_not_frames_are_counted_but_healthy(server, good):
    reset_failure_window(server, good)
    counts_before = count_error_responses(server)
    for _ in range(5):
        for route in ("/favicon.ico", "/score", "/frames/0"):
            assert server.http.get(route).json()["verdict"] == "error"
        with server.open_connection(b"\x16\x03\x01") as connection:
            assert read_responses(connection) == [(400, "error")]
    assert count_error_responses(server) - counts_before == {400: 5, 404: 5, 405: 5, 500: 5}
    assert get_status(server) == "ok"
    assert server.http.get("/frames").json()[0]["verdict"] == "ok"


def test_internal_error_is_json_and_counted_once(server, good):
    ok_count = get_metric(server, "frames_total", model="fitted", verdict="ok")
    responses = {
        name: server.score(f"raise {name}".encode(), id="7")
        for name in ("RuntimeError", "MemoryError", "StopIteration", "BaseException")
    }
    responses["ZeroDivisionError"] = server.score(good, id="7", overlay=True)
    for name, response in responses.items():
        record = response.json()
        assert (response.status_code, record["verdict"], record["id"]) == (500, "error", "7")
        assert name in record["error"]
        assert name in server.err
    assert get_status(server) == "error"
    assert get_metric(server, "frames_total", model="fitted", verdict="ok") == ok_count


@pytest.mark.parametrize("request_count", [1, 3])
def test_half_closed_client_gets_every_response(server, bad, request_count):
    request = format_head(bad.stat().st_size) + bad.read_bytes()
    with server.open_connection(request * request_count) as connection:
        connection.shutdown(socket.SHUT_WR)
        assert read_responses(connection) == [(200, "anomaly")] * request_count


@given(data=st.data())
def test_truncated_request_gets_one_400(server, data):
    request = format_head(40) + bytes(40)
    length = data.draw(st.integers(1, len(request) - 1))
    counts_before = Counter(server.http.get("/health").json()["error_responses"])
    with server.open_connection(request[:length]) as connection:
        connection.shutdown(socket.SHUT_WR)
        assert read_responses(connection) == [(400, "error")]
    assert Counter(server.http.get("/health").json()["error_responses"]) - counts_before == {
        "400": 1
    }


def test_connection_reset_during_upload_is_counted(server):
    counts_before = count_error_responses(server)
    with server.begin(10) as connection:
        server.wait_for_queue(1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    server.wait_for_queue(0)
    assert count_error_responses(server) - counts_before == {400: 1}


def test_refusal_closes_connection_only_if_body_may_be_omitted(server, good):
    refused_head = format_head(len(LARGE_BODY), "/scores")
    valid_head = format_head(good.stat().st_size, headers="Connection: close\r\n")
    with server.open_connection(refused_head + LARGE_BODY + valid_head) as connection:
        connection.sendall(good.read_bytes())
        assert read_responses(connection) == [(404, "error"), (200, "ok")]
    with server.open_connection(
        format_head(9, "/scores", "Expect: 100-Continue\r\n")
    ) as connection:
        assert b"connection: close" in connection.recv(4096).lower()


def test_connection_limit_evicts_least_recently_used(server, good):
    with ExitStack() as stack:
        connections = [
            stack.enter_context(server.open_connection(b"")) for _ in range(CONNECTION_LIMIT)
        ]
        assert post_with_urlopen(server.url + "/score", good.read_bytes()) == (200, "ok")
        assert connections[0].recv(1) == b""
        assert select.select(connections[1:], [], [], 0)[0] == []


@pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium")
def test_live_page_shows_outage(server, good):
    reset_failure_window(server, good)
    for _ in range(3):
        server.score(good, "/models/other/score", id="<i>part")
    page = server.render_page("/")
    assert '<p class="outage">fitted: the last 3 frames failed: HTTP 404, no such model' in page
    assert '<body class="stale">' in page
    assert page.split("<figure")[1].startswith(' class="error"')
    assert "&lt;i&gt;part, HTTP 404" in page
    assert f"{count_error_responses(server)[404]} with HTTP 404" in page


def test_slow_requests_time_out_and_idle_connections_do_not(model, good):
    prelude = """
import functools, uvicorn
from patchcore_cli.service import connection
connection.READ_TIMEOUT = 1
connection.REQUEST_TIMEOUT = 3
uvicorn.Config = functools.partial(uvicorn.Config, timeout_keep_alive=0.1)
"""
    with Server(prelude=prelude) as server, ExitStack() as stack:
        idle = stack.enter_context(closing(HTTPConnection("127.0.0.1", server.http.base_url.port)))
        idle.request("GET", "/health")
        idle.getresponse().read()
        unused = stack.enter_context(server.open_connection(b""))
        prefixes = [b"POST /score HTTP/1.1\r\nHost: ", format_head(10**6)] * MAX_WAITING
        slow = [stack.enter_context(server.open_connection(prefix)) for prefix in prefixes]
        send_until_answered(slow, b"x")
        # This one exceeds the minimum rate, so only the total deadline ends it.
        slow.append(stack.enter_context(server.begin(MAX_BODY_BYTES)))
        send_until_answered(slow[-1:], bytes(20_000))
        assert [read_responses(connection) for connection in slow] == [[(408, "error")]] * len(slow)
        assert count_error_responses(server) == {408: len(slow)}
        assert get_status(server) == "error"
        request = format_head(good.stat().st_size, headers="Connection: close\r\n")
        for connection in (idle.sock, unused):
            connection.sendall(request + good.read_bytes())
            assert read_responses(connection) == [(200, "ok")]
        assert get_status(server) == "ok"


def test_sigterm_ends_despite_slow_clients_and_hung_worker(model):
    timeouts = """
connection.READ_TIMEOUT = connection.REQUEST_TIMEOUT = 600
connection.SHUTDOWN_READ_TIMEOUT = 0.2
server.SHUTDOWN_TIMEOUT = 2
uploads.MAX_WAIT_SECONDS = 0.2
"""
    with Server(prelude=FAULT_INJECTION + timeouts) as server, ExitStack() as stack:
        prefixes = [b"POST /sc", format_head(10), format_head(4) + b"hang"]
        connections = [stack.enter_context(server.open_connection(data)) for data in prefixes]
        download = (
            b"GET /static-offline-docs/swagger-ui-bundle.js HTTP/1.1\r\nHost: localhost\r\n\r\n"
        )
        non_reader = stack.enter_context(server.open_connection(download * 20))
        assert non_reader.recv(12) == b"HTTP/1.1 200"
        until(Path("hung").exists)
        until(lambda: "stalled" in server.http.get("/health").json().get("error", ""))
        assert server.stop() == 0
        assert [read_responses(connection) for connection in connections] == [[(503, "error")]] * 3
        assert "Traceback" not in server.err


def test_health_with_token_and_several_models(model, fitted, good):
    with Server("-m", model, "-m", fitted, "--token", "s3cret") as server:
        server.http.headers["Authorization"] = "Bearer s3cret"
        statuses = []
        for _ in range(3):
            url = server.url + "/models/model/score"
            assert post_with_urlopen(url, LARGE_BODY) == (401, "error")
            statuses.append(get_status(server))
        for route in ("/models/fitted/score", "/models/model/score", *["/score"] * 3):
            server.score(good, route)
            statuses.append(get_status(server))
        assert statuses == ["ok", "ok", "error", "error", "ok", "warning", "warning", "error"]
        server.score(good, "/models/fitted/score")
        assert get_status(server) == "ok"
        assert count_error_responses(server) == {400: 3, 401: 3}


@given(st.lists(st.sampled_from([200, 200, 401, 403, 408, 422, 500, 503]), max_size=60))
def test_outage_depends_only_on_last_frames(statuses):
    history = FailureHistory()
    for status in statuses:
        history.add_outcome(status, "cause")
    last_statuses = [200, *statuses][-MAX_CONSECUTIVE_FAILURES:]
    assert (history.get_error() is None) == (200 in last_statuses)


@pytest.mark.parametrize(("status", "expected"), [(422, "3 of the last 6 frames"), (401, "")])
def test_intermittent_failures_warn_unless_authentication_challenges(status, expected):
    history = FailureHistory()
    for outcome in [status, 200] * 3:
        history.add_outcome(outcome, "cause")
    assert (history.get_warning() or "").partition(" failed")[0] == expected


def test_server_listens_on_each_loopback_address(server, good):
    hosts = ["127.0.0.1", "[::1]"] if has_ipv6_loopback() else ["127.0.0.1"]
    for host in hosts:
        url = f"http://{host}:{server.http.base_url.port}"
        assert f"listening on {url}\n" in server.err
        assert post_with_urlopen(f"{url}/score", good.read_bytes()) == (200, "ok")


def test_listener_needs_no_ipv6_but_refuses_port_in_use_there(monkeypatch):
    create_server = socket.create_server

    def create_ipv4_server(address, family):
        if family == socket.AF_INET6:
            code = error_codes.pop()
            raise OSError(code, os.strerror(code))
        return create_server(address)

    monkeypatch.setattr(socket, "create_server", create_ipv4_server)
    error_codes = [errno.EADDRINUSE, errno.EADDRNOTAVAIL, errno.EADDRINUSE]
    (listener,) = open_listeners("localhost", 0)
    with listener:
        host, port = listener.getsockname()
    assert host == "127.0.0.1"
    with pytest.raises(PatchcoreError, match=f"::1 port {port}"):
        open_listeners("127.0.0.1", port)
