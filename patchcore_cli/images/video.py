"""The frames of video files. Wherever a path is taken, `clip.mp4#12` names one frame."""

import functools
import logging
import mimetypes
import os
import re
import struct
import threading
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import cv2
import numpy as np

from patchcore_cli.errors import ImageError, first_line
from patchcore_cli.files import Version, open_regular, version_of
from patchcore_cli.forking import fork_guard
from patchcore_cli.images.containers import SEVERAL_STREAMS, VideoFile, check_container
from patchcore_cli.images.samples import DAMAGED, MAX_PIXELS, STILL_MAGIC
from patchcore_cli.text import counted

log = logging.getLogger(__name__)

T = TypeVar("T")

# These identify a video that is too damaged for the demuxer to open.
VIDEO_MAGIC = rb"RIFF....AVI |\0\0..ftyp|\x1aE\xdf\xa3|G@[\0\x11][\x10-\x3f]\0"
# A fixed list, because playlists and some other formats name further files and hosts to open.
READ_DEMUXERS = "mov,matroska,avi,mpegts,mpeg,asf,flv,live_flv,h264,hevc,m4v,mpegvideo"
# These are only identified and reported, because `check_container` cannot validate them.
REPORTED_DEMUXERS = "mxf,nut,ogg,rm,dv,dhav,ivf,obu,vvc,yuv4mpegpipe,mpjpeg"
DEMUXERS = f"{READ_DEMUXERS},{REPORTED_DEMUXERS}"
OPENING = {"format_whitelist": DEMUXERS, "protocol_whitelist": "none"}
DECODING: dict[str, Any] = {"max_pixels": str(MAX_PIXELS), "err_detect": "explode"}
H264_IDR_START = rb"\0\0\x01[\x25\x45\x65]"
MIN_PROBE_SCORE = 25  # Of 100. FFmpeg calls anything lower a possible misdetection.
REMUX = "save it as MP4, MKV or AVI"
ADDRESS = re.compile(r"(.+)#(\d{1,9})", re.DOTALL)
IDLE_READERS = 8


@dataclass(frozen=True, eq=False)
class Frame:
    path: str
    number: int
    """From 0."""
    time: float | None
    """Seconds from the first frame."""
    picture: Any
    """PyAV's frame; or, where the video cannot be read on, the `ImageError`."""

    def pixels(self) -> np.ndarray:
        if isinstance(self.picture, ImageError):
            raise self.picture
        is_deep = self.picture.format.components[0].bits > 8
        pixels = self.picture.to_ndarray(format="rgb48le" if is_deep else "rgb24")
        return _apply_display_matrix(pixels, self.picture)


def _apply_display_matrix(pixels: np.ndarray, frame: Any) -> np.ndarray:
    """Rotate by the nearest multiple of 90 degrees and mirror, as a player would."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return pixels
    # The matrix maps (x, y) to (xx * x + yx * y, xy * x + yy * y).
    xx, xy, _, yx, yy = struct.unpack_from("=5i", matrix)
    x_scale, y_scale = xx, yy
    if abs(xy) + abs(yx) > abs(xx) + abs(yy):
        pixels = pixels.swapaxes(0, 1)
        x_scale, y_scale = yx, xy
    return pixels[:: -1 if y_scale < 0 else 1, :: -1 if x_scale < 0 else 1]


def is_video(source: object) -> bool:
    """Whether the file holds a video. The name decides only if the content is not recognized."""
    if not isinstance(source, str | os.PathLike):
        return False
    try:
        with open_regular(Path(source)) as file:
            start = file.read(32)
    except (OSError, ValueError):
        return False
    if not start or re.match(STILL_MAGIC, start, re.DOTALL):
        return False
    path = Path(source)
    return bool(
        re.match(VIDEO_MAGIC, start, re.DOTALL)
        or has_video_suffix(path)
        or _probe_video(path.absolute(), version_of(path))
    )


def has_video_suffix(path: Path) -> bool:
    return get_media_type(path).startswith("video/") or path.suffix[1:].lower() in _list_suffixes()


def get_media_type(path: Path) -> str:
    """Look up the suffix in Python's built-in table, which is the same on every system."""
    return _load_media_types().get(path.suffix.lower(), "")


@functools.cache
def _load_media_types() -> dict[str, str]:
    return mimetypes.MimeTypes().types_map[True]


@functools.cache
def _list_suffixes() -> frozenset[str]:
    """Return the suffixes that FFmpeg registers for `DEMUXERS` and for their muxers."""
    import av

    suffixes: set[str] = set()
    for name in DEMUXERS.split(","):
        with suppress(ValueError):  # Not every build has every format.
            container_format = av.ContainerFormat(name)
            for variant in filter(None, (container_format.input, container_format.output)):
                suffixes |= variant.extensions
    return frozenset(suffixes)


@functools.lru_cache(maxsize=4096)
def _probe_video(path: Path, version: Version | None) -> bool:
    """Let FFmpeg identify the content. `version` is part of the cache key."""
    try:
        with _open_video(path) as (_, container):
            return container.probe_score >= MIN_PROBE_SCORE and bool(_list_video_streams(container))
    except Exception:  # Demuxers raise nearly anything on a file of another format.
        return False


def address(path: str | os.PathLike[str], frame: int | None) -> str:
    return os.fspath(path) if frame is None else f"{os.fspath(path)}#{frame}"


def locate(path: str | os.PathLike[str]) -> tuple[Path, int | None]:
    """The file that a path names, and the frame if it names one."""
    match = ADDRESS.fullmatch(os.fspath(path))
    if match and not os.path.lexists(path) and is_video(match[1]):
        return Path(match[1]), int(match[2])
    return Path(path), None


def with_frames(sources: Iterable[T], every: int) -> Iterator[T | Frame]:
    """Replace each video by its frames, decoded as they are asked for. A failure always comes."""
    for source in sources:
        if isinstance(source, str | os.PathLike) and is_video(source):
            for frame in _read_frames(str(source)):
                if frame.number % every == 0 or isinstance(frame.picture, ImageError):
                    yield frame
        else:
            yield source


def with_addresses(paths: Iterable[str | Path], every: int) -> list[Any]:
    """Replace each video by paths that name its frames, for work that reads an image twice."""
    return [
        type(path)(address(each.path, each.number)) if isinstance(each, Frame) else path
        for path in paths
        for each in with_frames([path], every)
    ]


def frame_as_file(video: Path, number: int) -> bytes:
    """The frame as the bytes of a PPM file."""
    pixels = _readers.read(video, number).pixels()
    return cv2.imencode(".ppm", pixels[..., ::-1])[1].tobytes()


class _Readers:
    """Decoders that stay open where they stopped, as frames are mostly asked for in order."""

    def __init__(self) -> None:
        self._idle: list[tuple[object, int, Iterator[Frame]]] = []
        self._lock = threading.Lock()

    def read(self, video: Path, number: int) -> Frame:
        status = video.stat()
        identity = (video.resolve(), status.st_size, status.st_mtime_ns)
        with self._lock:
            before = [each for each in self._idle if each[0] == identity and each[1] <= number]
            reader = max(before, key=lambda each: each[1], default=(0, 0, _read_frames(str(video))))
            self._idle = [each for each in self._idle if each is not reader]
        _, position, frames = reader
        frame = next(islice(frames, number - position, None), None)
        if frame is None:
            raise ImageError(f"the video has no frame {number}; they are numbered from 0")
        with self._lock:
            self._idle = [*self._idle, (identity, number + 1, frames)][-IDLE_READERS:]
        return frame

    def close_idle(self) -> None:
        with self._lock:
            self._idle = []


_readers = _Readers()
fork_guard.add_cleanup(_readers.close_idle)  # A child would share the file offsets.


@contextmanager
def _open_video(path: Path) -> Iterator[tuple[BinaryIO, Any]]:
    import av

    with (
        open_regular(path) as file,
        av.open(file, "r", container_options=OPENING, options=DECODING) as container,
    ):
        yield file, container


def _list_video_streams(container: Any) -> list[Any]:
    """Return the video streams other than cover art and thumbnails, the preferred one first."""
    from av.stream import Disposition

    excluded = Disposition.attached_pic | Disposition.timed_thumbnails
    streams = [stream for stream in container.streams.video if not stream.disposition & excluded]
    best_stream = container.streams.best("video")
    return sorted(streams, key=lambda stream: (_has_image_codec(stream), stream is not best_stream))


def _has_image_codec(stream: Any) -> bool:
    """Cover art may be stored as an ordinary track, with one frame in such a codec."""
    return stream.codec_context is not None and stream.codec_context.name in ("mjpeg", "png")


def _read_frames(path: str) -> Generator[Frame]:
    count = 0
    try:
        with _open_video(Path(path)) as (file, container):
            if container.format.name in REPORTED_DEMUXERS.split(","):
                raise ImageError(
                    f"the format {container.format.long_name} is not supported; {REMUX}"
                )
            streams = _list_video_streams(container)
            if not streams:
                raise ImageError("holds no video")
            frame_interval = float(1 / (streams[0].guessed_rate or 25))
            first_timestamp = None
            for frame in _decode_stream(path, file, container, streams):
                timestamp = count * frame_interval if frame.time is None else frame.time
                first_timestamp = timestamp if first_timestamp is None else first_timestamp
                yield Frame(path, count, round(timestamp - first_timestamp, 6), frame)
                count += 1
            if not count:
                raise ImageError(DAMAGED)
    except ImageError as error:
        yield Frame(path, count, None, error)
    except Exception as error:  # Decoders raise nearly anything on a broken file.
        cause = f"the video cannot be decoded ({first_line(error)}); {REMUX}"
        yield Frame(path, count, None, ImageError(cause))


def _decode_stream(path: str, file: BinaryIO, container: Any, streams: list[Any]) -> Iterator[Any]:
    """Yield the frames of `streams[0]`, then raise `ImageError` if the file held further frames."""
    stream, *other_streams = streams
    packet_counts: Counter[int] = Counter()
    positions: list[tuple[int, int]] = []  # The byte offset and decoding timestamp of each packet.
    has_keyframe = False
    is_interlaced = False
    leading_count = 0
    frame_count = 0
    for packet in container.demux(*streams):
        packet_counts[packet.stream.index] += packet.size > 0 and not packet.is_discard
        if packet.stream.index != stream.index:
            continue
        if packet.pos is not None and packet.dts is not None:
            positions.append((packet.pos, packet.dts))
        # A capture that starts between keyframes lacks the references of its first frames.
        if not has_keyframe:
            if not packet.is_keyframe:
                leading_count = packet_counts[stream.index]
                continue
            has_keyframe = True
            stream.codec_context.options = _select_decoder_options(packet)
        for frame in packet.decode():
            if frame.is_corrupt or frame.decode_error_flags:
                raise ImageError(DAMAGED)
            is_interlaced |= frame.interlaced_frame
            frame_count += 1
            yield frame
    # An interlaced frame may take two packets.
    skipped_count = leading_count if is_interlaced else packet_counts[stream.index] - frame_count
    size = os.fstat(file.fileno()).st_size
    check_container(VideoFile(file, size, container, stream, _find_timestamp_gaps(positions)))
    if frame_count and skipped_count > 0:
        log.warning(
            "%s: skipped %s with no decodable frame, such as those before the first keyframe",
            path,
            counted(skipped_count, "packet"),
        )
    for other in other_streams:
        if packet_counts[other.index] > _has_image_codec(other):
            raise ImageError(SEVERAL_STREAMS)
        if packet_counts[other.index]:
            log.info("%s: skipped stream %d, a single image such as cover art", path, other.index)


def _select_decoder_options(keyframe: Any) -> dict[str, Any]:
    """Choose the options for a stream that is decoded from the packet `keyframe` on.

    H.264 that starts at a recovery point, not at an IDR frame, validly refers to earlier frames.
    Strict decoding would stop there, so only each frame's error flags are checked.
    """
    import av

    if keyframe.stream.codec_context.name != "h264":
        return DECODING
    annex_b_filter = av.BitStreamFilterContext("h264_mp4toannexb", keyframe.stream)
    data = b"".join(map(bytes, annex_b_filter.filter(av.Packet(bytes(keyframe)))))
    return DECODING if re.search(H264_IDR_START, data) else DECODING | {"err_detect": "0"}


def _find_timestamp_gaps(positions: list[tuple[int, int]]) -> list[range]:
    """Return the byte ranges across which timestamps advance by over 1.5 median intervals."""
    intervals = np.diff([timestamp for _, timestamp in positions])
    limit = 1.5 * np.median(intervals) if intervals.size else 0
    return [
        range(start, end + 8)  # In M2TS, a packet's position is that of its timecode.
        for ((start, _), (end, _)), interval in zip(pairwise(positions), intervals, strict=True)
        if interval > limit
    ]
