"""Clips from video files, decoded by PyAV.

A clip's frames are chosen from a list of all frames' times, and are recognised by those times. So a seek only saves
work, and never decides which frames come. The list is made in the first of three ways that leads to the clip:

1. From the header of an MP4 file that has a constant rate.
2. From the file's packets, without decoding them.
3. By decoding the whole file. The clip's frames are then counted from its start.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from genloader.arguments import optional_whole, positive, whole
from genloader.extras import require
from genloader.sources.files import bad_file, refuse_empty
from genloader.sources.folders.folder import FileFolder, FolderItem
from genloader.spec.field import Field

MAX_FRAME_PIXELS = 2**26  # twice those of 8K video
MAX_CLIP_BYTES = 2**31

VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".ts", ".mts", ".m2ts", ".wmv", ".flv"),
    *(".3gp", ".ogv"),
)

# FFmpeg goes by a file's contents. Without this list, a playlist named "a.mp4" could make it open other files or URLs.
_CONTAINERS = "mov,matroska,avi,mpeg,mpegvideo,mpegts,asf,flv,ogg,gif,h264,hevc,m4v"
_TIMED_CONTAINERS = "mov", "matroska", "flv", "mpegts"  # They store when each frame is shown.
_ROUNDING_S = 0.001  # Matroska and FLV keep times in whole milliseconds.
_SHORTFALL_S = 0.25  # by which a whole file may end before the duration that it states


class VideoFolder(FileFolder):
    """Clips from the videos in a folder, as RGB uint8, labelled by subfolder.

    A sample is `(clip, label)`, or the clip alone if there are no subfolders. A clip has shape
    `(frames, height, width, 3)`, and is upright. A video that is too short repeats its last frame.

    Args:
        root: The folder.
        frames: The number of frames in a clip.
        fps: A clip's frames a second. Each is the frame that the video shows at that time. By default a clip has
            consecutive frames, whatever the video's rate.
        clips: So many evenly spaced clips of each video, from its start to its end. One is the middle clip. By default
            each video gives one clip in each epoch, from a random place.
        class_names: The classes in the order of their labels; by default the sorted subfolders. `[]` gives no labels.
        ignore: Patterns of the files and folders to leave out, such as `["*.gif", "/trailers"]`.
    """

    _suffixes = VIDEO_SUFFIXES
    _unread_suffixes = (".3g2", ".asf", ".dv", ".f4v", ".gif", ".h264", ".h265", ".hevc", ".mxf", ".rm", ".vob", ".y4m")

    def __init__(
        self,
        root: str | Path,
        frames: int,
        *,
        fps: float | None = None,
        clips: int | None = None,
        class_names: Sequence[str | int] | None = None,
        ignore: Sequence[str] | None = None,
    ) -> None:
        self.frames, self.clips = whole("frames", frames), optional_whole("clips", clips)
        self.fps = None if fps is None else positive("fps", fps)
        require("av", "video")
        super().__init__(root, class_names, ignore)
        self._declare(Field((self.frames, None, None, 3), "uint8", meta={"kind": "video"}))

    def generate(self, item: FolderItem, rng: np.random.Generator) -> Iterator[Any]:
        if self.clips in (None, 1):
            yield self.sample(item, rng)
            return
        for place in even_places(self.count(item)):
            yield self._labelled(self._read(item.path, place), item)

    def sample(self, item: FolderItem, rng: np.random.Generator) -> Any:
        return self._labelled(self._read(item.path) if self.clips else self._read(item.path, rng.random()), item)

    def count(self, item: FolderItem) -> int:
        return self.clips or 1

    @property
    def _samples_per_item(self) -> int | None:
        """Tells a loader that it can shuffle the files, and need not keep a buffer of clips."""
        return (self.clips or 1) if type(self).generate is VideoFolder.generate else None

    def _read(self, path: Path, place: float = 0.5) -> np.ndarray:
        return read_clip(path, self.frames, self.fps, place)


def even_places(clips: int) -> list[float]:
    return np.linspace(0, 1, clips).tolist() if clips > 1 else [0.5]


def read_clip(path: Path, frames: int, fps: float | None, place: float) -> np.ndarray:
    """The clip at `place`, which runs from 0 for the first clip that fits to 1 for the last."""
    refuse_empty(path)
    status = path.stat()
    version = status.st_size, status.st_mtime_ns
    if _is_mp4(path):
        with _opened(path, frames, needs_probing=False) as stream:
            if not (known := _header_indexes(path, version)):
                known.append(_header_index(stream, status.st_size))
            if index := known[0]:
                wanted = _chosen_frames(index.seconds, frames, fps, place)
                if found := _decode_after_seek(stream, index, wanted):
                    return _as_clip(path, found, wanted)
    if index := _packet_index(path, version):
        with _opened(path, frames, index.needs_probing) as stream:
            wanted = _chosen_frames(index.seconds, frames, fps, place)
            found = _decode_after_seek(stream, index, wanted)
        if found:
            return _as_clip(path, found, wanted)
    wanted = _chosen_frames(_decoded_seconds(path, version), frames, fps, place)
    with _opened(path, frames) as stream:
        numbered = zip(range(wanted[-1] + 1), stream.container.decode(stream))
        return _as_clip(path, {number: frame for number, frame in numbered if number in wanted}, wanted)


class _Index(NamedTuple):
    """The sorted time stamps of all frames and of the key frames, and each frame's time after the first."""

    stamps: np.ndarray
    key_stamps: np.ndarray
    seconds: np.ndarray
    needs_probing: bool  # whether a frame must be decoded to learn what the header leaves out


def _chosen_frames(seconds: np.ndarray, frames: int, fps: float | None, place: float) -> list[int]:
    """The numbers of a clip's frames."""
    if fps is None:
        starts = max(len(seconds) - frames + 1, 1)
        first = min(int(place * starts), starts - 1)
        return np.minimum(first + np.arange(frames), len(seconds) - 1).tolist()
    offsets = np.arange(frames) / fps
    starts = max(int(seconds.searchsorted(seconds[-1] - offsets[-1] + _ROUNDING_S, "right")), 1)
    usual_gap = seconds[-1] / max(len(seconds) - 1, 1)
    first = int(seconds[:starts].searchsorted(place * (seconds[starts - 1] + usual_gap), "right")) - 1
    return (seconds.searchsorted(seconds[first] + offsets + _ROUNDING_S, "right") - 1).tolist()


@contextlib.contextmanager
def _opened(path: Path, frames: int = 1, needs_probing: bool = True) -> Iterator[Any]:
    """The file's video stream. Whatever FFmpeg raises meanwhile becomes an error that names the file."""
    av = require("av", "video")
    limit = {"max_pixels": str(MAX_FRAME_PIXELS)}  # for a file whose frames are larger than its header says
    allowed = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "file"}
    probing = limit
    if not needs_probing:  # FFmpeg then reads as little as it will on opening the file, and decodes nothing.
        allowed, probing = allowed | {"probesize": "32"}, {"skip_frame": "all"}
    # Before version 19, PyAV refuses a title that is not UTF-8. Python 3.11 can have no later version.
    lenient = {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
    try:
        with av.open(str(path), container_options=allowed, options=probing, **lenient) as container:
            stream = container.streams.best("video")
            if stream is None or stream.disposition & av.stream.Disposition.attached_pic:
                raise bad_file(path, "the file holds no video")
            if (decoder := stream.codec_context) is None:
                raise bad_file(path, "the video's codec cannot be decoded. Convert it to H.264")
            _check_size(path, frames, decoder.height, decoder.width)
            decoder.thread_count = 1  # The workers already use every core.
            # Decoders paint over damage unless they are told to raise. That of H.264 marks such frames instead, and
            # would also raise after a seek to a key frame that is not the start of a closed group.
            decoder.options = limit if decoder.name == "h264" else {**limit, "err_detect": "explode"}
            yield stream
    except av.FFmpegError as error:
        if isinstance(error, FileNotFoundError | PermissionError):
            raise
        raise bad_file(path, f"it is truncated or damaged, or is no video ({error.strerror})") from None


def _check_size(path: Path, frames: int, height: int, width: int) -> None:
    if not 0 < height * width <= MAX_FRAME_PIXELS:
        raise bad_file(path, f"it is damaged, or its frames are over the limit of {MAX_FRAME_PIXELS:,} pixels")
    if frames * height * width * 3 > MAX_CLIP_BYTES:
        cause = f"{frames:,} frames of {width} x {height} are over the limit of {MAX_CLIP_BYTES:,} bytes for a clip"
        raise bad_file(path, f"{cause}. Take fewer frames, or scale the video down")


def _is_mp4(path: Path) -> bool:
    """Whether it is an MP4 file or a QuickTime file, which is laid out alike."""
    with open(path, "rb") as file:
        return file.read(8)[4:] == b"ftyp"


@functools.lru_cache(1024)
def _header_indexes(path: Path, version: tuple) -> list[_Index | None]:
    """A place to keep the file's `_header_index`, which takes as long to make as ten frames do to decode."""
    return []


def _header_index(stream: Any, file_bytes: int) -> _Index | None:
    """Lists the frames of a whole file that hides none, if they are decoded at a constant rate.

    They are then shown at that rate too, and each key frame in its turn. Decoding notices a file in which they are not.
    """
    entries = list(stream.index_entries)
    if not 1 < len(entries) == stream.frames or stream.start_time is None:
        return None
    gaps = np.diff([entry.timestamp for entry in entries])
    is_whole = entries[-1].pos + entries[-1].size <= file_bytes and not any(entry.is_discard for entry in entries)
    if not (is_whole and entries[0].is_keyframe and gaps[0] > 0 and (gaps == gaps[0]).all()):
        return None
    ticks = gaps[0] * np.arange(len(entries))
    stamps = stream.start_time + ticks
    keys = [number for number, entry in enumerate(entries) if entry.is_keyframe]
    return _Index(stamps, stamps[keys], ticks * float(stream.time_base), needs_probing=False)


@functools.lru_cache(1024)
def _packet_index(path: Path, version: tuple) -> _Index | None:
    """Lists the frames without decoding them, if the packets tell their times. A new `version` is listed again."""
    stamps, key_stamps, last_packets = [], [], {}
    with _opened(path) as stream:
        container, number = stream.container, stream.index
        for packet in container.demux():
            if not packet.size:
                continue
            last_packets[packet.stream_index] = packet
            if packet.stream_index == number:
                if packet.is_corrupt:
                    raise bad_file(path, "the video is truncated or damaged")
                if packet.is_keyframe:
                    key_stamps.append(packet.pts)
                if not packet.is_discard:  # An editor may trim a file by hiding frames.
                    stamps.append(packet.pts)
        container_name, decoder = container.format.name.split(",")[0], stream.codec_context
        is_timed = container_name in _TIMED_CONTAINERS or not decoder.has_b_frames
        has_hidden_frames = decoder.name == "vp8"
        if not (stamps and key_stamps) or None in stamps or None in key_stamps:
            return None
        ordered, keys = np.unique(stamps), np.unique(key_stamps)
        seconds = (ordered - ordered[0]) * float(stream.time_base)
        if container_name in ("mov", "matroska") and container.duration:
            longest_gap = np.diff(seconds).max(initial=0)
            _check_duration(path, container.duration / 1e6 - longest_gap, seconds[-1], last_packets.values())
    if not is_timed or has_hidden_frames or len(ordered) < len(stamps) or ordered[0] < keys[0]:
        return None
    return _Index(ordered, keys, seconds, needs_probing=container_name not in ("mov", "matroska"))


def _check_duration(path: Path, stated_s: float, video_s: float, last_packets: Iterable[Any]) -> None:
    """The stated duration is that of the longest stream, which may be the sound."""
    ends = [((packet.pts or 0) + (packet.duration or 0)) * packet.time_base for packet in last_packets]
    if (end := float(max(video_s, *ends))) < stated_s - _SHORTFALL_S:
        raise bad_file(path, f"the video is truncated: it ends after {end:.1f} s, but states {stated_s:.1f} s")


@functools.lru_cache(1024)
def _decoded_seconds(path: Path, version: tuple) -> np.ndarray:
    """Each frame's time after the first, from decoding them all."""
    with _opened(path) as stream:
        times: list[Any] = []
        for frame in stream.container.decode(stream):
            if frame.is_corrupt:
                raise bad_file(path, f"the video is damaged, at frame {len(times):,}")
            times.append(frame.time)
        rate = float(stream.guessed_rate or stream.average_rate or 25)  # FFmpeg's own rate for a bare stream
    if not times:
        raise bad_file(path, "the video has no frames")
    if None in times or len(set(times)) < len(times):
        return np.arange(len(times)) / rate
    return np.sort(times) - min(times)


def _decode_after_seek(stream: Any, index: _Index, wanted: list[int]) -> dict[int, Any] | None:
    """The wanted frames by their numbers, or None if the seek did not lead to them all unharmed."""
    numbers = dict(zip(index.stamps[wanted].tolist(), wanted))
    key = int(index.key_stamps.searchsorted(min(numbers), "right")) - 1
    key_stamp, last_stamp = int(index.key_stamps[key]), max(numbers)
    if key:
        # A transport stream has no index, and a seek in it may land after its aim.
        aim = int(index.key_stamps[key - 1]) if stream.container.format.name == "mpegts" else key_stamp
        stream.container.seek(aim, stream=stream)
    decoder, found, has_begun = stream.codec_context, {}, False
    may_skip = decoder.name == "h264"  # In HEVC, frames of a higher temporal layer may refer to such a frame.
    for packet in stream.container.demux(stream):
        has_begun = has_begun or packet.pts == key_stamp
        if not has_begun:
            if packet.is_keyframe and (packet.pts or 0) > key_stamp:
                return None
            continue
        if may_skip:  # A frame that no other refers to need be decoded only if it is wanted.
            decoder.skip_frame = "DEFAULT" if packet.pts in numbers else "NONREF"
        for frame in decoder.decode(packet):
            if frame.is_corrupt and (frame.pts or 0) >= key_stamp:
                return None
            if frame.pts in numbers:
                found[numbers[frame.pts]] = frame
            elif min(numbers) < (frame.pts or 0) < last_stamp and frame.pts not in index.stamps:
                return None
            if frame.pts is None or frame.pts >= last_stamp:
                return found if len(found) == len(numbers) else None
    return None


def _as_clip(path: Path, frames: dict[int, Any], wanted: list[int]) -> np.ndarray:
    if not frames.keys() >= set(wanted):
        raise bad_file(path, "the video is damaged")
    first = frames[wanted[0]]
    if any((frame.height, frame.width) != (first.height, first.width) for frame in frames.values()):
        raise bad_file(path, "the size of its frames changes within a clip. Convert it to one size")
    _check_size(path, len(wanted), first.height, first.width)
    clip = np.empty((len(wanted), first.height, first.width, 3), np.uint8)
    converter = require("av", "video").video.reformatter.VideoReformatter()
    for at, number in enumerate(wanted):
        clip[at] = converter.reformat(frames[number], format="rgb24", threads=1).to_ndarray()
    return np.ascontiguousarray(_upright(clip, first))


def _upright(clip: np.ndarray, frame: Any) -> np.ndarray:
    """Turns and mirrors the clip as a player would. The display matrix takes (x, y) to (ax + cy, bx + dy)."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return clip
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    if abs(b) > abs(a):
        clip, a, d = clip.swapaxes(1, 2), c, b
    return clip[:, :: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
