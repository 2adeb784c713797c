"""Which videos are complete, which are damaged, and which files are videos."""

import mimetypes
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from patchcore_cli import ImageError
from patchcore_cli.images.decode import read_image
from patchcore_cli.images.find import find_images
from patchcore_cli.images.video import with_frames

FRAME_COUNT = 40
CODECS = {
    "a.mkv": "libx264",
    "b.mkv": "mjpeg",
    "a.webm": "libvpx",
    "a.mp4": "libx264",
    "a.ts": "libx264",
    "b.ts": "mpeg2video",
    "a.m2ts": "libx264",
    "a.flv": "flv",
    "a.avi": "mjpeg",
    "a.wmv": "wmv2",
    "a.mpg": "mpeg2video",
}


def add_stream(container, codec, **options):
    stream = container.add_stream(codec, 25, {"g": "8", **options})
    stream.cctx.width = 64
    stream.cctx.height = 48
    stream.cctx.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
    return stream


def encode_frames(stream, timestamps):
    texture = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
    packets = []
    for index, timestamp in enumerate(timestamps):
        frame = av.VideoFrame.from_ndarray(np.roll(texture, index, axis=1))
        frame.pts = timestamp
        frame.time_base = Fraction(1, 25)
        packets += stream.encode(frame)
    return packets + stream.encode()


def write_clip(name, codec="libx264", timestamps=range(FRAME_COUNT), muxer_options=None, **options):
    with av.open(name, "w", container_options=muxer_options) as container:
        container.mux(encode_frames(add_stream(container, codec, **options), timestamps))
    return Path(name).read_bytes()


def read_clip(name, data=None):
    """Return the times of the decoded frames, and the error message or None."""
    if data is not None:
        Path(name).write_bytes(data)
    frames = list(with_frames([name], 1))
    error = str(frames.pop().picture) if isinstance(frames[-1].picture, ImageError) else None
    return [frame.time for frame in frames], error


def assert_complete(name, data=None, frame_count=FRAME_COUNT):
    times, error = read_clip(name, data)
    assert (len(times), error) == (frame_count, None)


@pytest.mark.parametrize("name", CODECS)
def test_zeroed_removed_or_truncated_data_is_an_error(name):
    data = write_clip(name, CODECS[name])
    assert_complete(name)
    length = len(data) // 5
    # Never at a packet boundary, where a truncated transport stream is valid.
    for start in np.random.default_rng(0).integers(length, 3 * length, 5) // 8 * 8 + 5:
        head = data[:start]
        tail = data[start + length :]
        for damaged in (head + bytes(length) + tail, head + tail, head):
            assert read_clip(name, damaged)[1] is not None


@pytest.mark.parametrize("name", ["a.mkv", "a.ts", "a.m2ts", "a.flv", "a.avi", "a.h264"])
def test_zeroed_group_of_pictures_is_an_error(name):
    """No decoder notices this loss: every remaining frame is intact."""
    data = write_clip(name)
    with av.open(name) as container:
        offsets = [packet.pos for packet in container.demux() if packet.is_keyframe]
    start, end = offsets[1:3]
    end += 4 * name.endswith("h264")  # Intact start codes would make the zeros valid padding.
    assert read_clip(name, data[:start] + bytes(end - start) + data[end:])[1] is not None
    if name != "a.h264":
        assert read_clip(name, data[:start] + data[end:])[1] is not None


def test_flv_truncated_between_tags_is_an_error():
    data = write_clip("a.flv", "flv")
    with av.open("a.flv") as container:
        offset = [packet.pos for packet in container.demux()][-3]
    assert "cut short" in read_clip("a.flv", data[:offset])[1]


@pytest.mark.parametrize("name", ["a.mkv", "a.mp4", "a.ts", "a.flv", "a.wmv", "b.mkv", "a.avi"])
def test_variable_frame_rate_with_a_late_start_is_complete(name):
    timestamps = [3, 4, 5, 6, 40, 41, 43, 44, 45, 46, 200, 201, 260]
    write_clip(name, CODECS[name], timestamps)
    times, error = read_clip(name)
    assert (len(times), error) == (len(timestamps), None)
    if name != "a.avi":  # AVI has no start time.
        assert times == pytest.approx([(timestamp - 3) / 25 for timestamp in timestamps])


@pytest.mark.parametrize("name", ["a.mkv", "a.mp4", "a.flv"])
def test_long_last_frame_is_complete(name):
    with av.open(name, "w") as container:
        packets = encode_frames(add_stream(container, "libx264", bf="0"), range(FRAME_COUNT))
        packets[-1].duration = 25
        container.mux(packets)
    assert_complete(name)


def test_edit_lists_fragments_and_live_recordings_are_complete(caplog):
    write_clip("edited.mp4", timestamps=range(-5, FRAME_COUNT), bf="2")
    assert_complete("edited.mp4")
    for name, muxer_options in (
        ("fragmented.mp4", {"movflags": "frag_keyframe+empty_moov"}),
        ("live.mkv", {"live": "1"}),
    ):
        data = write_clip(name, muxer_options=muxer_options)
        assert_complete(name)
        assert read_clip(name, data[: len(data) // 2])[1] is not None
    assert not caplog.records


@pytest.mark.parametrize(
    ("codec", "options"),
    [
        ("libx264", {}),
        ("libx264", {"x264-params": "open-gop=1:bframes=2:b-adapt=0:scenecut=0"}),
        ("mpeg2video", {"bf": "2"}),
    ],
)
def test_transport_stream_that_starts_between_keyframes_is_read(codec, options, caplog):
    data = write_clip("a.ts", codec, **options)
    with av.open("a.ts") as container:
        offset = [packet.pos for packet in container.demux()][3]
    for start in (offset, offset - 50):
        caplog.clear()
        times, error = read_clip("a.ts", data[start:])
        assert (len(times) >= FRAME_COUNT - 10, error) == (True, None)
        assert f"skipped {FRAME_COUNT - 3 - len(times)} packets" in caplog.text


@pytest.mark.parametrize("name", CODECS)
def test_concatenated_videos_are_read_completely_or_are_an_error(name):
    times, error = read_clip(name, write_clip(name, CODECS[name]) * 2)
    if name.endswith(("ts", "mpg")):
        assert (len(times), error) == (2 * FRAME_COUNT, None)
    else:
        assert error is not None


@pytest.mark.parametrize("name", ["a.mkv", "a.mp4", "a.ts", "a.avi"])
def test_second_video_stream_is_an_error(name):
    with av.open(name, "w") as container:
        for stream in [add_stream(container, "libx264") for _ in range(2)]:
            container.mux(encode_frames(stream, range(10)))
    times, error = read_clip(name)
    assert (len(times), "several video streams" in error) == (10, True)


def test_second_stream_that_starts_late_is_an_error():
    first = write_clip("a.ts")
    second = write_clip("a.ts", muxer_options={"mpegts_start_pid": "400"})
    assert "several video streams" in read_clip("a.ts", first + second)[1]


@pytest.mark.parametrize("name", ["a.mkv", "a.mp4"])
def test_cover_art_is_not_a_second_video(name):
    with av.open(name, "w") as container:
        cover = add_stream(container, "mjpeg")
        cover.disposition = av.stream.Disposition.attached_pic
        video = add_stream(container, "libx264")
        container.mux(encode_frames(cover, [0]) + encode_frames(video, range(FRAME_COUNT)))
    assert_complete(name)


@pytest.mark.parametrize("name", ["a.mov", "a.mkv"])
@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_display_matrix_rotates_and_mirrors(name, degrees, is_mirrored):
    pixels = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
    with av.open(name, "w") as container:
        stream = add_stream(container, "libx264rgb", qp="0")
        stream.cctx.pix_fmt = "rgb24"
        stream.set_display_rotation(degrees, hflip=is_mirrored)  # Counterclockwise, then the flip.
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(pixels)), *stream.encode()])
    expected = np.rot90(pixels, degrees // 90)
    expected = expected[:, ::-1] if is_mirrored else expected
    np.testing.assert_array_equal(read_image(f"{name}#0"), expected)


def test_directory_search_recognizes_content_and_reports_unreadable_names(monkeypatch):
    monkeypatch.setattr(mimetypes, "guess_type", lambda *_: (None, None))
    Path("input").mkdir()
    codecs = {**CODECS, "a.MTS": "libx264", "a.h264": "libx264", "a.m2v": "mpeg2video"}
    for index, (name, codec) in enumerate(codecs.items()):
        data = write_clip(name, codec)
        assert_complete(f"input/{name}", data)
        assert_complete(f"input/{index}.dat", data)
    for name in ("broken.MTS", "broken.wmv", "broken.flv", "broken.h264", "broken.pcx"):
        Path("input", name).write_text("not a recording")
    Path("input/empty.m2ts").touch()
    Image.new("RGB", (8, 8)).save("input/unsupported_image", "SGI")
    _, error = read_clip("input/unsupported_video", write_clip("a.nut"))
    assert "NUT is not supported" in error
    expected = sorted(Path("input").iterdir())
    Path("input/notes.txt").write_text("Good parts\n" * 100)
    Path("input/playlist").write_text("ffconcat version 1.0\nfile a.ts\n")
    Path("input/random.bin").write_bytes(np.random.default_rng(0).bytes(50_000))
    assert list(find_images(Path("input"))) == expected
