"""Validate the structure of video containers.

FFmpeg's demuxers resynchronize after damage and stop at a truncation, both with no error. A gap in
the timestamps is no evidence by itself, since a variable frame rate has the same gaps.
"""

import io
import re
import struct
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from patchcore_cli.errors import ImageError
from patchcore_cli.images.samples import DAMAGED

READ_SIZE = 2**20
EBML_HEADER = 0x1A45DFA3
EBML_CRC = 0xBF
MATROSKA_SEGMENT = 0x18538067
MATROSKA_CLUSTER = 0x1F43B675
TS_PACKET_SIZE = 188
TS_STRIDES = (188, 192, 204)  # Plain, with a timecode (M2TS), and with error correction.
TS_SYNC_BYTE = 0x47
TS_NULL_PID = 0x1FFF
ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
ASF_INDEX = bytes.fromhex("90080033b1e5cf1189f400a0c90349cb")
PS_PACK_START = b"\0\0\1\xba"
MAX_PS_PADDING = 32  # Video CDs have 20 zero bytes after audio packs.
SEVERAL_STREAMS = (
    "holds several video streams, and only one was read; extract each into a file of its own"
)


@dataclass(frozen=True)
class VideoFile:
    file: BinaryIO
    size: int
    container: Any
    stream: Any
    timestamp_gaps: list[range]
    """The byte ranges across which the stream's timestamps skip at least one frame."""

    def read_at(self, offset: int, count: int) -> bytes:
        self.file.seek(offset)
        return self.file.read(count)

    def read_chunks(self, start: int, end: int) -> Iterator[bytes]:
        for offset in range(start, end, READ_SIZE):
            yield self.read_at(offset, min(READ_SIZE, end - offset))

    def search(self, pattern: bytes, start: int = 0) -> int | None:
        """Return the offset of the first match of `pattern`, which spans at most 16 bytes."""
        for offset in range(start, self.size, READ_SIZE):
            if match := re.search(pattern, self.read_at(offset, READ_SIZE + 16)):
                return offset + match.start()
        return None


def check_container(video: VideoFile) -> None:
    """Raise `ImageError` if the container shows that the demuxer did not return every frame."""
    find_damage = DAMAGE_FINDERS.get(video.container.format.name.split(",")[0])
    offset = find_damage(video) if find_damage else None
    if offset is not None:
        raise ImageError(
            f"{DAMAGED}, or has another file appended "
            f"(at byte {min(offset, video.size):,} of {video.size:,})"
        )


def _find_matroska_damage(video: VideoFile) -> int | None:
    """Walk the EBML elements down to the blocks, and verify each cluster's checksum."""
    offset = 0
    segment_end = None
    cluster_end = None
    while offset < (segment_end or video.size):
        header = video.read_at(offset, 12).ljust(12, b"\0")
        id_length = 9 - header[0].bit_length()
        size_length = 9 - header[id_length].bit_length()
        if id_length > 4 or size_length > 8:
            return offset
        element_id = int.from_bytes(header[:id_length])
        unknown_size = 2 ** (7 * size_length) - 1  # As a live recording writes it.
        size = int.from_bytes(header[id_length : id_length + size_length]) & unknown_size
        start = offset + id_length + size_length
        end = None if size == unknown_size else start + size
        if (end or start) > video.size:
            return video.size
        if element_id == MATROSKA_SEGMENT:
            segment_end = end if size else None
            end = start
        elif element_id == MATROSKA_CLUSTER:
            cluster_end = end
            end = start
        elif end is None:
            return offset
        elif cluster_end and offset < cluster_end:
            if end > cluster_end:
                return offset
            if element_id == EBML_CRC:
                checksum = 0
                for chunk in video.read_chunks(end, cluster_end):
                    checksum = zlib.crc32(chunk, checksum)
                if checksum.to_bytes(4, "little") != video.read_at(start, 4):
                    return offset
        offset = end
    return video.search(EBML_HEADER.to_bytes(4), offset)


def _find_mp4_damage(video: VideoFile) -> int | None:
    """Compare the sample table with the file size, and walk the top-level boxes."""
    if any(entry.pos + entry.size > video.size for entry in video.stream.index_entries):
        return video.size
    offset = 0
    has_movie_box = False
    while offset + 8 <= video.size:
        header = video.read_at(offset, 16).ljust(16, b"\0")
        size, box_type, large_size = struct.unpack(">I4sQ", header)
        size = {0: video.size - offset, 1: large_size}.get(size, size)
        if size < 8 or not re.fullmatch(rb"[ -~\xa9]{4}", box_type):
            return None if video.search(b"moo[fv]", offset) is None else offset
        # The demuxer ignores a second movie box, as in concatenated files.
        if (box_type == b"moov" and has_movie_box) or (
            box_type in (b"moof", b"mdat") and offset + size > video.size
        ):
            return offset
        has_movie_box |= box_type == b"moov"
        offset += size
    return None


def _find_avi_damage(video: VideoFile) -> int | None:
    """Walk the RIFF chunks. The demuxer skips invalid ones and renumbers the later frames."""
    offset = 0
    riff_end = None
    while offset < video.size:
        header = video.read_at(offset, 12).ljust(12, b"\0")
        chunk_id, size, list_type = struct.unpack("<4sI4s", header)
        if chunk_id == b"RIFF":
            riff_end = offset + 8 + size if 4 < size < 2**32 - 1 else None  # Unset in a stream.
            if (offset and list_type == b"AVI ") or (riff_end or 0) > video.size + 8:
                return offset or video.size
        elif riff_end and offset >= riff_end:
            return video.search(b"RIFF", offset)
        if chunk_id == b"RIFF" or (chunk_id == b"LIST" and list_type in (b"movi", b"rec ")):
            offset += 12
        elif re.fullmatch(rb"[ -~]{4}", chunk_id) and offset + 8 + size <= video.size:
            offset += 8 + size + size % 2
        else:
            return offset
    return None


def _find_flv_damage(video: VideoFile) -> int | None:
    """Walk the tags, and compare the file size with the one in the metadata."""
    offset = int.from_bytes(video.read_at(5, 4)) + 4
    while offset < video.size:
        header = video.read_at(offset, 11)
        end = offset + 11 + int.from_bytes(header[1:4])
        if header[0] & 31 not in (8, 9, 18) or end > video.size:
            return offset
        offset = end + 4
    stated_size = re.search(rb"(?s)\0\x08filesize\0(.{8})", video.read_at(0, 4096))
    is_truncated = stated_size and struct.unpack(">d", stated_size[1])[0] > video.size
    return video.size if is_truncated else None


def _find_asf_damage(video: VideoFile) -> int | None:
    """Check each data packet. They have a fixed size and a stated count."""
    header_size = int.from_bytes(video.read_at(16, 8), "little")
    header = video.read_at(0, min(header_size, READ_SIZE))
    _, _, properties = header.partition(ASF_FILE_PROPERTIES)
    if len(properties) < 80:
        return None
    packet_count, flags, packet_size = struct.unpack_from("<40xQ24xII", properties)
    start = header_size + 50
    is_broadcast = flags & 1  # Then the packet count is not valid.
    if is_broadcast:
        packet_count = (video.size - start) // packet_size
    end = start + packet_count * packet_size
    if end > video.size:
        return video.size
    for offset in range(start, end, packet_size):
        packet = video.read_at(offset, packet_size)
        if packet.startswith(ASF_INDEX):
            break
        if not _is_valid_asf_packet(packet):
            return offset
    return video.search(re.escape(header[:16]), end)


def _is_valid_asf_packet(packet: bytes) -> bool:
    """Whether each payload names a stream and ends within the packet."""
    reader = io.BytesIO(packet)

    def read_field(length_type: int) -> int:
        return int.from_bytes(reader.read((0, 1, 2, 4)[length_type & 3]), "little")

    if packet[0] & 0x80:  # Error correction data.
        reader.seek(1 + (packet[0] & 15))
    packet_flags = read_field(1)
    field_types = read_field(1)
    for shift in (5, 1, 3):  # Packet length, sequence and padding length.
        read_field(packet_flags >> shift)
    reader.read(6)  # Send time and duration.
    payload_flags = read_field(1) if packet_flags & 1 else 1
    for _ in range(payload_flags & 63):
        if read_field(1) & 127 == 0:  # Stream number.
            return False
        for shift in (4, 2):  # Media object number and offset.
            read_field(field_types >> shift)
        reader.seek(read_field(field_types), io.SEEK_CUR)  # Replicated data.
        reader.seek(read_field(payload_flags >> 6), io.SEEK_CUR)
    return payload_flags & 63 > 0 and reader.tell() <= len(packet)


def _find_program_stream_damage(video: VideoFile) -> int | None:
    """Walk the pack headers and packets of an MPEG program stream, from the first one on."""
    offset = max(video.read_at(0, READ_SIZE).find(PS_PACK_START), 0)
    while offset < video.size:
        data = video.read_at(offset, MAX_PS_PADDING + 14)
        match = re.match(rb"\0{2,%d}\x01[\xb9-\xff]" % MAX_PS_PADDING, data)
        if match is None:
            return None if video.search(PS_PACK_START, offset) is None else offset
        fields = data[match.end() :].ljust(10, b"\0")
        offset += match.end()
        if match[0][-1] == 0xBA:
            offset += 10 + (fields[9] & 7) if fields[0] >> 6 == 1 else 8  # MPEG-2 or MPEG-1.
        elif match[0][-1] != 0xB9:
            offset += 2 + int.from_bytes(fields[:2])
    return video.size if offset > video.size else None


def _find_transport_stream_damage(video: VideoFile) -> int | None:
    """Check each packet's sync byte and error flag, and its continuity counter."""
    head = video.read_at(0, READ_SIZE)
    # A capture may start within a packet, so take the phase that has the most sync bytes.
    start, stride = max(
        ((phase, stride) for stride in TS_STRIDES for phase in range(stride)),
        key=lambda grid: head[grid[0] :: grid[1]][:64].count(TS_SYNC_BYTE),
    )
    last_counters: dict[int, int] = {}
    for offset in range(start, video.size, stride * 4096):
        data = video.read_at(offset, stride * 4096)
        packets = np.frombuffer(data + bytes(-len(data) % stride), np.uint8).reshape(-1, stride)
        offsets = offset + stride * np.arange(len(packets))
        is_truncated = offsets + TS_PACKET_SIZE > video.size
        is_invalid = (packets[:, 0] != TS_SYNC_BYTE) | (packets[:, 1] > 127) | is_truncated
        if is_invalid.any():
            return int(offsets[is_invalid.argmax()])
        pids = (packets[:, 1].astype(int) & 31) << 8 | packets[:, 2]
        has_payload = packets[:, 3] & 0x10 > 0
        is_unit_start = has_payload & (packets[:, 1] & 0x40 > 0)
        has_adaptation = packets[:, 3] & 0x20 > 0
        is_selected = pids == video.stream.id
        # PyAV returns no packets of a stream that starts after the demuxer's probe.
        for index in np.flatnonzero(is_unit_start & ~is_selected):
            payload = packets[index, 4 + has_adaptation[index] * (1 + int(packets[index, 4])) :]
            if re.match(rb"\0\0\x01[\xe0-\xef]", payload.tobytes()):
                raise ImageError(SEVERAL_STREAMS)
        for pid in set(pids[has_payload].tolist()) - {TS_NULL_PID}:
            indices = np.flatnonzero((pids == pid) & has_payload)
            counters = packets[indices, 3].astype(int)
            steps = np.diff(counters, prepend=last_counters.get(pid, counters[0])) % 16
            last_counters[pid] = counters[-1]
            for index in indices[steps > 1]:  # A repeated packet is valid.
                # Concatenation also restarts the counter, but between frames and with no gap.
                position = int(offsets[index])
                is_within_frame = is_selected[index] and not is_unit_start[index]
                if is_within_frame or any(position in gap for gap in video.timestamp_gaps):
                    return position
    return None


def _find_annex_b_damage(video: VideoFile) -> int | None:
    """In raw H.264 and H.265, three zero bytes can only be followed by a start code."""
    return video.search(rb"\0\0\0[\x02-\xff]")


# By demuxer name. Each function returns the byte offset of the first damage, or None.
DAMAGE_FINDERS: dict[str, Callable[[VideoFile], int | None]] = {
    "matroska": _find_matroska_damage,
    "mov": _find_mp4_damage,
    "avi": _find_avi_damage,
    "flv": _find_flv_damage,
    "live_flv": _find_flv_damage,
    "asf": _find_asf_damage,
    "mpeg": _find_program_stream_damage,
    "mpegts": _find_transport_stream_damage,
    "h264": _find_annex_b_damage,
    "hevc": _find_annex_b_damage,
}
