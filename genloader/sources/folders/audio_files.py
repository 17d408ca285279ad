"""Finds the sound that libsndfile would leave out without a word.

It reads what there is of a file that was cut short, and raises an error only for FLAC. And of a file that was made by
joining files, as radio recorders and `cat` do, it reads only the first part. So here a cut becomes an error, and each
part is found, for libsndfile to decode as a file of its own.
"""

import itertools
import os
import re
import struct
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

from genloader.extras import require
from genloader.sources.files import File, bad_file

WAV_HEADER_BYTES = 44

_HEAD_BYTES = 256

# WAV and AIFF
_CONTAINER = re.compile(rb"(?:RIFF|RIFX|RF64)....WAVE|FORM....AIF[FC]", re.DOTALL)
_CHUNK = struct.Struct("<4sI")  # its name and size
_WAV_FORMAT = struct.Struct("<HHI6xH")  # the encoding, which is 1 for integers, the channels, the rate and the bits
_TAG_OR_CHUNK = re.compile(rb"\0?(?:ID3|TAG|APETAGEX|[A-Za-z_][\w ]{3}...\0)", re.DOTALL)
_SIZE_MISMATCH = re.compile(r"^ *(?:data|SSND|Riff size) *: (\d+) \(should be (\d+)\)", re.MULTILINE)  # in its log
# A program that writes to a pipe cannot know the size yet, and states one of these.
_PLACEHOLDER_SIZES = range(0x7F000000, 0x80000001), range(0xFFFF0000, 0x100000000)

_FLAC_START = re.compile(rb"fLaC[\0\x80]\0\0\x22")

_OGG_PAGE_START = b"OggS\0"
_OGG_HEADER_BYTES, _OGG_MOST_PAGE_BYTES, _OGG_FIRST_PAGE_FLAG = 27, 65307, 2

# Encoders begin an MP3 with a silent frame named Xing or Info, which states the number of frames and of bytes.
_MP3_FRAME = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb][\x10-\xef].", re.DOTALL)
_MP3_LENGTH_FRAME = re.compile(_MP3_FRAME.pattern + rb"..\0{7,32}(?:Xing|Info)\0\0\0(.).{4}(.{4})", re.DOTALL)
_MP3_STATES_BOTH = 3  # the flags for the two numbers
_MP3_SLACK_BYTES = 2048  # a last frame and a short tag
_ID3V1_BYTES = 128


def why_incomplete(file: BinaryIO, sound: Any, frames_read: int) -> str | None:
    """Why libsndfile has not given all of a file's sound, or None if it has. `sound` is the file in soundfile."""
    if sound.format == "MP3" and frames_read and not _mp3_states_length(file):
        if _is_mp3_read_to_end(file):
            return None
        return (
            "this MP3 does not state its length, and has a variable bit rate or changes its format, so only its start "
            "can be decoded. Convert it to WAV or FLAC"
        )
    if sound.format == "OGG":
        is_cut = not _ends_with_whole_page(file)
    else:
        is_cut = frames_read < sound.frames or any(
            int(stated) > int(present) and not any(int(stated) in sizes for sizes in _PLACEHOLDER_SIZES)
            for stated, present in _SIZE_MISMATCH.findall(sound.extra_info)
        )
    return f"the file is truncated, after {frames_read / sound.samplerate:.2f} s" if is_cut else None


def joined_parts(path: File) -> list[bytes]:
    """Each part of a joined file as a file of its own, or an empty list if there is only one part."""
    with path.open("rb") as file:
        if (find_starts := _choose_search(file)) is None:
            return []
        file.seek(0)
        data = file.read()
    starts = sorted({0, *find_starts(data)})
    parts = [data[start:end] for start, end in itertools.pairwise([*starts, len(data)])]
    if _CONTAINER.match(parts[-1]):
        _refuse_sound_past_end(path, parts[-1])
    return parts if len(parts) > 1 else []


def _choose_search(file: BinaryIO) -> Callable[[bytes], Iterator[int]] | None:
    """The function that finds where later parts start, or None if the header shows that there are none."""
    head, size = file.read(_HEAD_BYTES), file.seek(0, os.SEEK_END)
    if _CONTAINER.match(head):
        return _container_starts if size - stated_size(head) >= WAV_HEADER_BYTES else None
    if head.startswith(_OGG_PAGE_START):
        return _ogg_starts
    tag_bytes = file.seek(_id3_size(head))
    head = file.read(_HEAD_BYTES)
    if _FLAC_START.match(head):
        return _flac_starts
    is_mp3 = tag_bytes or _MP3_FRAME.match(head)
    return _mp3_starts if is_mp3 and size - tag_bytes - _mp3_stated_size(head, 0) > _ID3V1_BYTES else None


def stated_size(head: bytes) -> int:
    """The size that a WAV or AIFF file states in its first bytes."""
    if head.startswith(b"RF64"):
        return 8 + int.from_bytes(head[20:28], "little")
    return 8 + int.from_bytes(head[4:8], "little" if head.startswith(b"RIFF") else "big")


def plain_wav_layout(head: bytes, file_bytes: int) -> tuple[int, int, int, int] | None:
    """Where the samples of a 16-bit WAV start, and its frames, channels and rate. None if it is cut, joined or odd."""
    end = stated_size(head)
    if head[:4] != b"RIFF" or head[8:16] != b"WAVEfmt " or len(head) < WAV_HEADER_BYTES:
        return None
    encoding, channels, rate, bits = _WAV_FORMAT.unpack_from(head, 20)
    if encoding != 1 or bits != 16 or not channels or not rate or file_bytes - end >= WAV_HEADER_BYTES:
        return None
    at = 12
    while (start := at + _CHUNK.size) <= len(head):
        name, size = _CHUNK.unpack_from(head, at)
        if name == b"data":
            frames = size // (2 * channels)
            return (start, frames, channels, rate) if frames and start + size <= min(end, file_bytes) else None
        at = start + size + size % 2
    return None


def _container_starts(data: bytes) -> Iterator[int]:
    at = 0
    while match := _CONTAINER.search(data, at):
        yield match.start()
        end = match.start() + stated_size(data[match.start() : match.start() + _HEAD_BYTES])
        at = max(end - 8, match.end())  # Some writers count the first eight bytes twice.


def _refuse_sound_past_end(path: File, container: bytes) -> None:
    """A recorder that is cut off may never update the header. What follows its stated end must be a tag or zeros."""
    end = stated_size(container)
    if container.startswith(b"RIFF") and (at := container.find(b"data", 12)) >= 0:
        # libsndfile goes by the size of the samples' own chunk. If that is 0, it reads everything or nothing.
        size = int.from_bytes(container[at + 4 : at + 8], "little")
        end = max(end, at + 8 + size) if size else len(container)
    rest = container[end:]
    if len(rest.strip(b"\0")) > _HEAD_BYTES and not _TAG_OR_CHUNK.match(rest):
        cause = f"{len(rest):,} bytes lie past the end that its header states"
        raise bad_file(path, f"{cause}. Re-encode it, with a program that ignores that length if they are sound")


def _flac_starts(data: bytes) -> Iterator[int]:
    return (match.start() for match in itertools.islice(_FLAC_START.finditer(data), 1, None))


def _ogg_starts(data: bytes) -> Iterator[int]:
    """Streams that play together have their first pages side by side. A stream that begins later is a new part."""
    at, was_first = 0, False
    while 0 <= (at := data.find(_OGG_PAGE_START, at)) <= len(data) - _OGG_HEADER_BYTES:
        is_first = bool(data[at + len(_OGG_PAGE_START)] & _OGG_FIRST_PAGE_FLAG)
        if is_first and not was_first:
            yield at
        was_first = is_first
        at += _OGG_HEADER_BYTES  # It does not skip to the page's stated end, as a part may be cut short.


def _ends_with_whole_page(ogg: BinaryIO) -> bool:
    ogg.seek(max(0, ogg.seek(0, os.SEEK_END) - 2 * _OGG_MOST_PAGE_BYTES))
    tail = ogg.read()
    page = tail[tail.rfind(_OGG_PAGE_START) :]
    if len(page) < _OGG_HEADER_BYTES:
        return False
    body = _OGG_HEADER_BYTES + page[_OGG_HEADER_BYTES - 1]  # The header ends in the number of segment sizes after it.
    return len(page) >= body + sum(page[_OGG_HEADER_BYTES:body])


def _id3_size(head: bytes) -> int:
    """The size of the tag at the start, or 0 if there is none."""
    return 10 + sum(byte << shift for byte, shift in zip(head[6:10], (21, 14, 7, 0))) if head[:3] == b"ID3" else 0


def _mp3_starts(data: bytes) -> Iterator[int]:
    """A part starts at each frame that states a length, and wherever more frames follow the end of that length."""
    first_frame = _MP3_FRAME.search(data, _id3_size(data))
    for match in _MP3_LENGTH_FRAME.finditer(data):
        if first_frame and match.start() > first_frame.start():
            yield match.start()
        if size := _mp3_stated_size(data, match.start()):
            end = match.start() + size
            end += _ID3V1_BYTES if data.startswith(b"TAG", end) else 0
            end += _id3_size(data[end : end + 10])
            # Encoders differ by a frame or two in what they count, and those are no part of their own.
            more = data[end : end + _MP3_SLACK_BYTES]
            if _MP3_FRAME.match(more) and len(more) == _MP3_SLACK_BYTES and not _MP3_LENGTH_FRAME.search(more):
                yield end


def _mp3_stated_size(data: bytes, at: int) -> int:
    """The number of bytes that the frame at this place states, or 0."""
    match = _MP3_LENGTH_FRAME.match(data, at)
    return int.from_bytes(match[2]) if match and match[1][0] & _MP3_STATES_BOTH == _MP3_STATES_BOTH else 0


def _mp3_states_length(mp3: BinaryIO) -> bool:
    mp3.seek(0)
    mp3.seek(_id3_size(mp3.read(10)))
    return re.search(b"Xing|Info", mp3.read(64)) is not None


def _is_mp3_read_to_end(mp3: BinaryIO) -> bool:
    """Without a stated length, libsndfile stops at the one that it estimates from the bit rate of the first frame."""
    mp3.seek(0)
    with require("soundfile", "audio").SoundFile(mp3) as sound:
        sound.read(sound.frames, dtype="int16")
        rest = mp3.read()
    return len(rest.partition(b"APETAGEX")[0]) <= _MP3_SLACK_BYTES  # Such a tag may hold a picture.
