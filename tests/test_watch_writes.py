"""Each completed write under `watch` gets one line, on the real file system with real inotify."""

import ctypes
import errno
import io
import logging
import os
import random
import shutil
import signal
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import Running, pixels_of, until, write_video

from patchcore_cli.files import version_of
from patchcore_cli.service.live_model import LiveModel
from patchcore_cli.service.watcher import Watcher
from patchcore_cli.service.writes import WriteQueue

SETTLE = 0.05
NO_INOTIFY_INSTANCES = """
import ctypes, errno
from watchdog.observers import inotify_c
def fail_inotify_init():
    ctypes.set_errno(errno.EMFILE)
    return -1
inotify_c.inotify_init = fail_inotify_init
"""
# Writes fail as on a full disk, for as long as the file `full` exists.
FULL_DESTINATION = """
import errno, os, sys
def fail_write(event, arguments):
    if event == "open" and str(arguments[0]).startswith("out/") and os.path.exists("full"):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
sys.addaudithook(fail_write)
"""


@pytest.fixture(autouse=True)
def _create_input_directory():
    os.mkdir("in")


@pytest.fixture
def draw_image(good, bad):
    """Return a function that encodes a BMP with the given verdict and distinct content."""
    pixels = {"ok": pixels_of(good), "anomaly": pixels_of(bad)}
    rng = np.random.default_rng(0)

    def draw(verdict):
        image = pixels[verdict].copy()
        image[[0, -1]] ^= rng.integers(0, 2, image[:2].shape, np.uint8)
        buffer = io.BytesIO()
        Image.fromarray(image).save(buffer, "BMP")
        return buffer.getvalue()

    return draw


@pytest.fixture
def run_watcher(model, detector, caplog):
    """Return a context manager that runs a watcher in a thread and yields its list of records."""
    caplog.set_level(logging.INFO, "patchcore_cli")

    @contextmanager
    def run(output_directory=None, settle=SETTLE):
        live = LiveModel(model, lambda _: detector)
        watcher = Watcher(Path("in"), live, output_directory and Path(output_directory), settle, 1)
        records = []
        stop = threading.Event()
        start_count = caplog.text.count("watching")
        with ThreadPoolExecutor(1) as executor:
            future = executor.submit(records.extend, watcher.generate_records(stop))
            try:
                until(lambda: caplog.text.count("watching") > start_count or future.done())
                yield records
            finally:
                stop.set()
                future.result()

    return run


@pytest.fixture
def disable_leases(monkeypatch):
    """As for the files of another user."""
    return lambda: monkeypatch.setattr("patchcore_cli.service.snapshot.has_writer", lambda _: None)


@pytest.fixture
def disable_events(monkeypatch):
    def fail_add_watch(*_):
        ctypes.set_errno(errno.ENOSPC)
        return -1

    target = "watchdog.observers.inotify_c.inotify_add_watch"
    return lambda: monkeypatch.setattr(target, fail_add_watch)


def wait_for_records(records, count):
    until(lambda: len(records) >= count)


def wait_for_marker(records, data, directory="in"):
    """Write a new file and wait for its line, which follows those of all earlier writes."""
    path = f"{directory}/marker-{time.monotonic_ns()}.bmp"
    Path(path).write_bytes(data)
    records.remove(until(lambda: next((r for r in records if r["path"] == path), None)))


def get_verdicts(records):
    return [(os.path.relpath(record["path"], "in"), record["verdict"]) for record in records]


def open_without_truncating(path):
    return os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT), "wb", 0)


def apply_write(operation, path, data, pause):
    if operation == "create":
        path.write_bytes(data)
    elif operation == "overwrite":
        with open_without_truncating(path) as file:
            file.write(data)
    elif operation in ("rename", "rename_from_outside"):
        temporary = Path(f"{path}.tmp" if operation == "rename" else "outside.bmp")
        temporary.write_bytes(data)
        temporary.replace(path)
    else:
        with path.open("wb", 0) as file:
            file.write(data[:1000].ljust(len(data), b"\0"))
            os.fchmod(file.fileno(), 0o640)
            time.sleep(pause)
            file.seek(0)
            file.write(data)


@pytest.mark.parametrize("output_directory", [None, "out"])
@pytest.mark.parametrize("seed", range(int(os.environ.get("PATCHCORE_WATCH_SEEDS", 2))))
def test_each_completed_write_gets_exactly_one_line(
    run_watcher, draw_image, detector, disable_leases, seed, output_directory
):
    if seed % 2:
        disable_leases()
    rng = random.Random(seed)
    write_operations = ["create", "overwrite", "rename", "rename_from_outside", "preallocate"]
    operations = [*write_operations * 3, "chmod", "chmod", "delete", "delete", "recreate"]
    writes = defaultdict(list)  # For each path: the content, and whether it may have been lost.
    write_count = 0
    with run_watcher(output_directory) as records:
        os.mkdir("in/sub")
        wait_for_marker(records, draw_image("ok"), "in/sub")
        for operation in rng.choices(operations, k=40):
            path = Path("in", rng.choice(["a.bmp", "b.bmp", "sub/a.bmp"]))
            if operation in write_operations:
                data = draw_image(rng.choice(["ok", "anomaly"]))
                apply_write(operation, path, data, rng.choice([0, 2 * SETTLE]))
                write_count += 1
                is_awaited = rng.random() < 0.15
                writes[str(path)].append((data, not is_awaited))
                if is_awaited:
                    wait_for_records(records, write_count)
            elif operation == "recreate":
                directory = path.parent
                shutil.rmtree(directory, ignore_errors=True)
                os.makedirs("in/sub")
                # Writes are counted once the new directory has its watch.
                wait_for_marker(records, draw_image("ok"), "in/sub")
            else:
                with suppress(FileNotFoundError):
                    path.chmod(
                        rng.choice([0o600, 0o644])
                    ) if operation == "chmod" else path.unlink()
            time.sleep(rng.choice([0, 0, 0.003, 0.02, SETTLE]))
        wait_for_records(records, write_count)
        wait_for_marker(records, draw_image("ok"))
        if output_directory:
            until(lambda: not list(Path("in").rglob("*.bmp")))
    assert len(records) == write_count
    for path, expected in writes.items():
        actual = [record for record in records if record["path"] == path]
        for record, (data, may_be_lost) in zip(actual, expected, strict=True):
            if record["verdict"] == "error":
                assert "overwritten or removed" in record["error"]
                assert "moved_to" not in record
                # A write can also begin just as the watcher deletes the file that it has moved.
                assert may_be_lost or output_directory
                continue
            result = detector.score(data)
            assert record["verdict"] == result.verdict
            assert record["score"] == pytest.approx(result.score, rel=1e-4)
            if output_directory:
                assert Path(record["moved_to"]).is_relative_to(f"out/{result.verdict}")
                assert Path(record["moved_to"]).read_bytes() == data
    moved = {str(path) for path in Path("out").rglob("*") if path.is_file()}
    expected_moved = {record["moved_to"] for record in records if "moved_to" in record}
    assert {path for path in moved if "marker" not in path} == expected_moved


def test_command_gives_each_overwrite_of_one_name_a_line(model, draw_image):
    defective = draw_image("anomaly")
    with Running("watch", "in", "--move-to", "out", ready="watching") as watch:
        for data in [defective] * 24 + [draw_image("ok")]:
            Path("in/frame.bmp").write_bytes(data)
            time.sleep(0.05)
        until(lambda: any(record["verdict"] == "ok" for record in watch.records()))
        assert watch.stop() == 0
    verdicts = [record["verdict"] for record in watch.records()]
    assert len(verdicts) == 25
    assert set(verdicts[:24]) <= {"anomaly", "error"}
    assert [path.read_bytes() == defective for path in Path("out/ok").iterdir()] == [False]
    assert len(os.listdir("out/anomaly")) == verdicts.count("anomaly")


def test_command_waits_for_preallocated_files_to_be_closed(model, draw_image):
    data = draw_image("anomaly")

    def preallocate_file(name):
        file = open_without_truncating(f"in/{name}.bmp")
        file.write(draw_image("ok"))
        return file

    def fill_file(file, line_count):
        Path(f"in/{line_count}.bmp").write_bytes(draw_image("ok"))
        watch.records(line_count)
        with file:
            file.seek(0)
            file.write(data)
        watch.records(line_count + 1)

    file = preallocate_file("before")
    with Running("watch", "in", "--move-to", "out", "--settle", SETTLE, ready="watching") as watch:
        fill_file(file, 1)
        file = preallocate_file("chmod")
        os.fchmod(file.fileno(), 0o600)
        fill_file(file, 3)
        shutil.rmtree("in")
        os.mkdir("in")
        fill_file(preallocate_file("recreated"), 5)
        assert watch.stop() == 0
    assert sorted(os.listdir("out/ok")) == ["1.bmp", "3.bmp", "5.bmp"]
    assert sorted(os.listdir("out/anomaly")) == ["before.bmp", "chmod.bmp", "recreated.bmp"]
    assert {path.read_bytes() for path in Path("out/anomaly").iterdir()} == {data}
    assert len(watch.records()) == 6


def test_command_scores_or_reports_every_file(model, good):
    os.makedirs("camera/day")
    os.makedirs("in/.hidden")
    os.mkdir("in/real")
    for link, target in [("linked", "../camera"), ("alias", "real"), ("parent", "..")]:
        os.symlink(target, f"in/{link}")
    os.symlink("..", "camera/day/cycle")
    with Running("watch", "in", "--settle", SETTLE, ready="watching") as watch:
        Path("in/notes.txt").write_text("text")
        for path in ("in/x.part.png", "in/door.lock.png", "camera/day/a.png", "in/real/b.png"):
            shutil.copy(good, path)
        os.symlink("missing.png", "in/dangling.png")
        until(lambda: "x.part.png" in watch.err)
        watch.records(4)
        assert watch.stop() == 0
    assert sorted(get_verdicts(watch.records())) == [
        ("dangling.png", "error"),
        ("door.lock.png", "ok"),
        ("linked/day/a.png", "ok"),
        ("real/b.png", "ok"),
    ]
    assert all(name in watch.err for name in ("notes.txt", ".hidden", "in/parent"))


def test_command_polls_without_inotify_and_retries_a_full_destination(model, bad):
    Path("full").touch()
    prelude = NO_INOTIFY_INSTANCES + FULL_DESTINATION
    with Running("watch", "in", "--move-to", "out", prelude=prelude, ready="watching") as watch:
        shutil.copy(bad, "in/x.png")
        watch.records(1)
        os.remove("full")
        until(lambda: "moved in/x.png to out/anomaly/x.png" in watch.err)
        assert watch.stop() == 0
    assert get_verdicts(watch.records()) == [("x.png", "anomaly")]
    assert all(text in watch.err for text in ("max_user_instances", "No space left on device"))
    assert "permission" not in watch.err
    assert Path("out/anomaly/x.png").read_bytes() == bad.read_bytes()
    assert not os.listdir("in")


def test_failed_move_is_retried_after_restart_unless_the_file_changed(run_watcher, draw_image):
    os.makedirs("out/ok")
    Path("out/ok/sub").write_text("A file where the directory must be.")
    os.mkdir("in/sub")
    with run_watcher("out") as records:
        for name in ("kept", "changed"):
            Path(f"in/sub/{name}.bmp").write_bytes(draw_image("ok"))
        wait_for_records(records, 2)
    assert not any("moved_to" in record for record in records)
    os.remove("out/ok/sub")
    Path("in/sub/changed.bmp").write_bytes(draw_image("anomaly"))
    with run_watcher("out") as records:
        until(lambda: not os.listdir("in/sub"))
    assert get_verdicts(records) == [("sub/changed.bmp", "anomaly")]
    assert os.listdir("out/ok/sub") == ["kept.bmp"]


@pytest.mark.parametrize("suffix", ["bmp", "mkv"])
def test_file_overwritten_during_its_move_is_not_sorted_as_ok(
    run_watcher, good, bad, monkeypatch, suffix
):
    contents = []
    for image in (good, bad):
        if suffix == "mkv":
            write_video("frame.mkv", [pixels_of(image)], "ffv1", "bgr0")
        else:
            Image.open(image).save("frame.bmp")
        contents.append(Path(f"frame.{suffix}").read_bytes())
    pending = contents[1:]
    open_path = Path.open

    def overwrite_before_copy(path, *arguments, **options):
        if path.suffix == ".partial" and pending:
            Path(f"in/x.{suffix}").write_bytes(pending.pop())
        return open_path(path, *arguments, **options)

    monkeypatch.setattr(Path, "open", overwrite_before_copy)
    with run_watcher("out") as records:
        Path(f"in/x.{suffix}").write_bytes(contents[0])
        wait_for_records(records, 2)
    assert [record["verdict"] for record in records] == ["ok", "anomaly"]
    assert {path.read_bytes() for path in Path("out/ok").iterdir()} <= {contents[0]}
    assert Path(f"out/anomaly/x.{suffix}").read_bytes() == contents[1]


@pytest.mark.parametrize("pause", [0, SETTLE / 2])
def test_write_gets_its_line_while_the_next_write_is_in_progress(run_watcher, draw_image, pause):
    with run_watcher() as records:
        Path("in/x.bmp").write_bytes(draw_image("anomaly"))
        time.sleep(pause)
        with open("in/x.bmp", "wb") as file:
            wait_for_records(records, 1)
            file.write(draw_image("ok"))
        wait_for_marker(records, draw_image("ok"))
    assert [record["verdict"] for record in records] in (["anomaly", "ok"], ["error", "ok"])


def test_empty_file_and_named_pipe_are_moved_to_error(run_watcher):
    Path("in/empty.png").touch()
    os.mkfifo("in/pipe.png")
    with run_watcher("out") as records:
        wait_for_records(records, 2)
    assert sorted(os.listdir("out/error")) == ["empty.png", "pipe.png"]
    assert not os.listdir("in")


def test_sparse_file_that_is_reopened_and_filled_gets_one_line(run_watcher, draw_image):
    data = draw_image("anomaly")
    with open_without_truncating("in/x.bmp") as file:
        file.write(data[:1000])
        file.truncate(len(data))
    with run_watcher("out", settle=0.2) as records:
        wait_for_marker(records, draw_image("ok"))
        with open_without_truncating("in/x.bmp") as file:
            file.write(data)
        wait_for_marker(records, draw_image("ok"))
    assert get_verdicts(records) == [("x.bmp", "anomaly")]


@pytest.mark.parametrize("is_share", [False, True])
def test_attribute_changes_give_no_line_and_a_rewrite_gives_one(
    run_watcher, draw_image, disable_events, disable_leases, is_share
):
    if is_share:
        disable_events()
        disable_leases()
    path = Path("in/x.bmp")
    with run_watcher() as records:
        path.write_bytes(draw_image("ok"))
        wait_for_records(records, 1)
        path.chmod(0o600)
        wait_for_marker(records, draw_image("ok"))
        status = path.stat()
        Path("new.bmp").write_bytes(draw_image("anomaly"))
        os.utime("new.bmp", ns=(status.st_atime_ns, status.st_mtime_ns))
        os.replace("new.bmp", path)
        wait_for_marker(records, draw_image("ok"))
    assert get_verdicts(records) == [("x.bmp", "ok"), ("x.bmp", "anomaly")]


def test_polling_counts_each_rewrite_that_it_reads(
    run_watcher, draw_image, disable_events, monkeypatch
):
    disable_events()
    versions = set()
    add_snapshot = WriteQueue.add_snapshot

    def record_version(queue, name, snapshot, has_attribute_event):
        add_snapshot(queue, name, snapshot, has_attribute_event)
        versions.add(snapshot.version)

    monkeypatch.setattr(WriteQueue, "add_snapshot", record_version)
    path = Path("in/x.bmp")
    with run_watcher(settle=600) as records:
        for data in [draw_image("anomaly")] * 3 + [draw_image("ok")]:
            path.write_bytes(data)
            until(lambda: version_of(path) in versions)
    assert get_verdicts(records) == [("x.bmp", "anomaly")] * 3


def test_renamed_directory_keeps_its_results_and_its_events(run_watcher, draw_image):
    os.makedirs("in/old/sub")
    with run_watcher() as records:
        Path("in/old/sub/x.bmp").write_bytes(draw_image("ok"))
        wait_for_records(records, 1)
        os.rename("in/old", "in/new")
        for _ in range(5):
            Path("in/new/sub/y.bmp").write_bytes(draw_image("anomaly"))
        wait_for_records(records, 6)
        os.rename("in/new", "in/.hidden")
        Path("in/.hidden/sub/z.bmp").write_bytes(draw_image("ok"))
        wait_for_marker(records, draw_image("ok"))
    assert [name for name, _ in get_verdicts(records)] == ["old/sub/x.bmp", *["new/sub/y.bmp"] * 5]


def test_stop_reports_overwritten_writes_and_restart_scores_the_last(run_watcher, draw_image):
    with run_watcher(settle=600) as records:
        for verdict in ("anomaly", "anomaly", "ok"):
            Path("in/x.bmp").write_bytes(draw_image(verdict))
    assert [record["verdict"] in ("anomaly", "error") for record in records] == [True, True]
    with run_watcher() as records:
        wait_for_records(records, 1)
    assert get_verdicts(records) == [("x.bmp", "ok")]


def test_full_buffer_scores_from_disk_and_reports_lost_writes(run_watcher, draw_image, monkeypatch):
    monkeypatch.setattr("patchcore_cli.service.writes.MAX_BUFFERED_BYTES", 0)
    data = draw_image("anomaly")
    with run_watcher("out") as records:
        with open_without_truncating("in/x.bmp") as file:
            file.write(draw_image("ok"))
            Path("new.bmp").write_bytes(data)
        os.replace("new.bmp", "in/x.bmp")
        wait_for_records(records, 2)
    assert records[0]["verdict"] in ("ok", "error")
    assert Path(records[1]["moved_to"]).read_bytes() == data
    assert data not in [path.read_bytes() for path in Path("out/ok").iterdir()]


def test_event_queue_overflow_gives_an_error_line(model, draw_image):
    max_event_count = int(Path("/proc/sys/fs/inotify/max_queued_events").read_text())
    with Running("watch", "in", "--settle", SETTLE, ready="watching") as watch:
        paths = [Path("in/a.txt"), Path("in/b.txt")]
        for path in paths:
            path.touch()
        watch.process.send_signal(signal.SIGSTOP)
        os.waitpid(watch.process.pid, os.WUNTRACED)
        for index in range(max_event_count + 1):
            paths[index % 2].chmod(0o600)
        Path("in/x.bmp").write_bytes(draw_image("anomaly"))
        watch.process.send_signal(signal.SIGCONT)
        records = watch.records(2)
    assert sorted(get_verdicts(records)) == [(".", "error"), ("x.bmp", "anomaly")]
    assert any("overflowed" in record.get("error", "") for record in records)
