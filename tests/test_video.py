import json
import socket
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image
from support import pixels_of, write_video

from patchcore_cli import ImageError, fit
from patchcore_cli.images.decode import read_image


@pytest.fixture
def frames(good, bad):
    return [pixels_of(path) for path in (good, good, bad, good, good, bad, good)]


def lossless(path, frames):
    return write_video(path, frames, "ffv1", "bgr0")


def test_each_frame_gets_the_line_that_its_photo_would(cli, model, detector, frames, good):
    outcome = cli("score", lossless("line.mkv", frames), good)
    *records, photo = outcome.records
    assert [(r["path"], r["frame"], r["time"]) for r in records] == [
        ("line.mkv", number, number / 10) for number in range(7)
    ]
    assert [r["score"] for r in records] == pytest.approx([detector.score(f).score for f in frames])
    assert (outcome.code, "frame" in photo) == (1, False)
    assert [r["frame"] for r in cli("score", "line.mkv", "--every", 3).records] == [0, 3, 6]
    assert cli("score", "line.mkv", "--format", "csv").out.splitlines()[3].endswith(",2,0.2")
    for style in ("table", "junit"):
        assert "line.mkv#5" in cli("score", "line.mkv", "--format", style).out
    assert [result.frame for result in detector.score_many(["line.mkv"])] == [*range(7)]
    with pytest.raises(ImageError, match="score_many"):
        detector.score("line.mkv")


@pytest.mark.parametrize("name", ["line.mp4", "line.avi", "line.ts", "line.mov"])
def test_a_frame_has_a_path_whatever_the_order_of_reading(name):
    write_video(name, [np.full((32, 48, 3), 10 * n, np.uint8) for n in range(20)])
    order = np.random.default_rng(0).permutation(20)
    assert [round(read_image(f"{name}#{n}").mean() / 10) for n in order] == order.tolist()
    with pytest.raises(ImageError, match="no frame 20"):
        read_image(f"{name}#20")


def test_deep_frames_keep_their_bits_and_turned_ones_are_upright():
    deep = np.random.default_rng(0).integers(0, 2**16, (16, 24, 3), np.uint16)
    write_video("deep.mkv", [deep], "ffv1", "gbrp16le")
    np.testing.assert_array_equal(read_image("deep.mkv#0"), deep)
    picture = np.zeros((32, 48, 3), np.uint8)
    picture[:16, :16] = 255
    with av.open("phone.mp4", "w") as container:
        stream = container.add_stream("libx264", 10)
        stream.cctx.height, stream.cctx.width = picture.shape[:2]
        stream.set_display_rotation(90)  # Counterclockwise.
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(picture)), *stream.encode()])
    np.testing.assert_allclose(read_image("phone.mp4#0"), np.rot90(picture), atol=30)


@pytest.mark.parametrize("name", ["cut.mp4", "cut.mkv", "cut.avi"])
def test_a_video_that_is_cut_short_ends_in_an_error(cli, model, frames, name):
    whole = write_video(name, frames * 3, "mjpeg", "yuvj444p").read_bytes()
    assert "error" not in [record["verdict"] for record in cli("score", name, "--every", 9).records]
    Path(name).write_bytes(whole[: len(whole) // 2])
    outcome = cli("score", name, "--every", 100)
    assert (outcome.code, outcome.records[-1]["verdict"]) == (2, "error")


def test_a_video_cannot_name_other_files_or_hosts(cli, model, frames):
    write_video("other.ts", frames)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/other.ts"
        lists = ["ffconcat version 1.0\nfile other.ts\n"] + [
            f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{name}\n#EXT-X-ENDLIST\n"
            for name in ("other.ts", url)
        ]
        for text in lists:
            Path("list.mp4").write_text(text)
            assert [record["verdict"] for record in cli("score", "list.mp4").records] == ["error"]
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_neighbouring_frames_are_one_part_in_a_fit(parts, tiny, cli, good, bad):
    random, photos = np.random.default_rng(0), sorted(parts.glob("train/good/*"))[:12]
    frames = [
        (pixels_of(photo) + random.normal(0, 0.7, (128, 128, 1))).clip(0, 255).astype(np.uint8)
        for photo in photos
        for _ in range(4)
    ]
    model = fit(lossless("line.mkv", frames), config=tiny.replace(every=2))
    assert [image.part for image in model.images] == [n - n % 2 for n in range(24)]
    records = cli("score", good, bad, "--explain").records
    assert [record["verdict"] for record in records] == ["ok", "anomaly"]
    assert read_image(records[1]["similar"][0]).shape == (128, 128, 3)


def test_the_other_commands_take_videos(cli, model, frames, parts):
    lossless("line.mkv", frames)
    drawn = [record["heatmap"] for record in cli("heatmap", "line.mkv").records]
    assert len({Image.open(path).tobytes() for path in drawn}) == 2
    assert len(set(drawn)) == 7
    assert cli("report", "line.mkv").code == 0
    assert "line.mkv#5" in Path("report.html").read_text()
    lossless("good.mkv", [pixels_of(path) for path in sorted(parts.glob("test/good/*"))])
    figures = cli("evaluate", "--good", "good.mkv", "--bad", "line.mkv#2", "--format", "json")
    assert [json.loads(figures.out)[key] for key in ("good", "caught")] == [4, 1]
    assert cli("update", "good.mkv", "--bad", "line.mkv#2").code == 0
    facts = cli("info", "--format", "json").json
    assert (len(facts["added"]), facts["taught"][0].endswith("line.mkv#2")) == (4, True)
