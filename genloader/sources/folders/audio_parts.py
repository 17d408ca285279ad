"""Finds the parts of a sound file that was made by joining files, as radio recorders and `cat` do.

The decoders stop at the end of the first part without a word, so each part is given to them as a file of its own.
"""

import itertools
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from genloader.sources.files import warn_of

LEAST_PART_BYTES = 44  # a WAV header

_HEAD_BYTES = 256
_CONTAINER = re.compile(rb"(?:RIFF|RIFX|RF64)....WAVE|FORM....AIF[FC]", re.DOTALL)
_OTHER_CHUNK = re.compile(rb"\0?(?:ID3|TAG|APETAGEX|[A-Za-z_][\w ]{3}...\0)", re.DOTALL)
_FLAC = re.compile(rb"fLaC[\0\x80]\0\0\x22")
_OGG_HEADER_BYTES, _OGG_FIRST_PAGE = 27, 2
_ID3 = rb"ID3[\2-\4]\0.[\0-\x7f]{4}"
_MP3_FRAME = rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb][\x10-\xef]."  # of layer III
_ID3_OR_FRAME = re.compile(_ID3 + b"|" + _MP3_FRAME, re.DOTALL)
_KILOBITS = {
    True: (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),  # MPEG-1
    False: (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160),
}
_LEAST_MP3_FRAMES = 3  # encoders differ by a frame or two in what they count
_ID3V1_BYTES = 128


def joined_parts(path: Path) -> list[bytes]:
    """Each part as a file, or nothing if there is only one."""
    with path.open("rb") as file:
        if (find_starts := _search_for(file)) is None:
            return []
        file.seek(0)
        data = file.read()
    starts = [0, *itertools.islice(find_starts(data), 1, None)]
    parts = [data[start:end] for start, end in itertools.pairwise([*starts, len(data)])]
    if _CONTAINER.match(last := parts[-1]):
        rest = last[max(container_bytes(last), _end_of_samples(last)) :]
        if len(rest.strip(b"\0")) > _HEAD_BYTES and not _OTHER_CHUNK.match(rest):
            cause = f"{len(rest):,} bytes lie past the end that its header states, and are left out"
            warn_of(path, f"{cause}. If sound was joined to it, re-encode it with a program that ignores that length")
    return parts if len(parts) > 1 else []


def container_bytes(head: bytes) -> int:
    """The size that a WAV or AIFF file states."""
    if head.startswith(b"RF64"):
        return 8 + int.from_bytes(head[20:28], "little")
    return 8 + int.from_bytes(head[4:8], "little" if head.startswith(b"RIFF") else "big")


def id3_bytes(head: bytes) -> int:
    """The size of the tag at the start, if there is one."""
    return 10 + sum(byte << shift for byte, shift in zip(head[6:10], (21, 14, 7, 0))) if head[:3] == b"ID3" else 0


def _end_of_samples(wav: bytes) -> int:
    """libsndfile goes by this, and recorders that were cut off often state a wrong size for the whole."""
    if not wav.startswith(b"RIFF") or (at := wav.find(b"data", 12)) < 0:
        return 0
    size = int.from_bytes(wav[at + 4 : at + 8], "little")
    return at + 8 + size if size else len(wav)  # without one, it reads all or nothing


def _search_for(file: BinaryIO) -> Callable[[bytes], Iterator[int]] | None:
    """What finds the start of each part, or None if the header shows that there is one."""
    head, size = file.read(_HEAD_BYTES), file.seek(0, os.SEEK_END)
    if _CONTAINER.match(head):
        return _container_starts if size - container_bytes(head) >= LEAST_PART_BYTES else None
    if head.startswith(b"OggS"):
        return _ogg_starts
    file.seek(tag := id3_bytes(head))
    head = file.read(_HEAD_BYTES)
    if head.startswith(b"fLaC"):
        return _flac_starts
    is_mp3 = tag or re.match(_MP3_FRAME, head, re.DOTALL)
    return _mp3_starts if is_mp3 and size - tag - _stated(head)[1] > _ID3V1_BYTES else None


def _container_starts(data: bytes) -> Iterator[int]:
    at = 0
    while match := _CONTAINER.search(data, at):
        yield match.start()
        at = match.start() + container_bytes(data[match.start() : match.start() + _HEAD_BYTES])
        at = max(at - 8, match.end())  # some writers count the first eight bytes too


def _flac_starts(data: bytes) -> Iterator[int]:
    return (match.start() for match in _FLAC.finditer(data))


def _ogg_starts(data: bytes) -> Iterator[int]:
    """Streams that play together have their first pages side by side. One that begins later is a new part."""
    at, was_first = 0, False
    while 0 <= (at := data.find(b"OggS\0", at)) <= len(data) - _OGG_HEADER_BYTES:
        is_first = bool(data[at + 5] & _OGG_FIRST_PAGE)
        if is_first and not was_first:
            yield at
        was_first, at = is_first, at + _OGG_HEADER_BYTES  # not to the page's stated end, as a part may be cut short


def _mp3_starts(data: bytes) -> Iterator[int]:
    """A part ends after the frames that it states, or where the rate or the channels change."""
    form, left, start, count = None, -1, 0, 0
    for at, frame_form in _mp3_frames(data):
        stated = _stated(data[at : at + 64])[0]
        if frame_form != form or not left or (stated and left > 0):
            form, left, start, count = frame_form, stated + 1 if stated else -1, at, 0
        elif stated and count < _LEAST_MP3_FRAMES:  # those were the last part's surplus
            left, start, count = stated + 1, at, 0
        left, count = left - 1, count + 1
        if count == _LEAST_MP3_FRAMES:
            yield start


def _mp3_frames(data: bytes) -> Iterator[tuple[int, tuple[int, bool]]]:
    """Where each frame starts, with its rate and whether it is mono."""
    at = 0
    while match := _ID3_OR_FRAME.search(data, at):
        head, start = match[0], match.start()
        if head.startswith(b"ID3"):
            at = start + id3_bytes(head)
            continue
        version = head[1] >> 3 & 3
        rate = (44100, 48000, 32000, 0)[head[2] >> 2 & 3] // {3: 1, 2: 2, 0: 4}[version]
        bits = 1000 * _KILOBITS[version == 3][head[2] >> 4]
        end = start + (144 if version == 3 else 72) * bits // (rate or 1) + (head[2] >> 1 & 1)
        # After a gap, such as a picture, it may be chance unless the next frame follows.
        if rate and (start == at or data.startswith(head[:2], end)):
            yield start, (rate, head[3] >> 6 == 3)
            at = end
        else:
            at = start + 1


def _stated(frame: bytes) -> tuple[int, int]:
    """The frames and bytes that an MP3's Xing or Info frame states, or zeros."""
    match = re.search(rb"(?:Xing|Info)\0\0\0(.)(.{4})(.{4})", frame[:64], re.DOTALL)
    if not match or not match[1][0] & 1:
        return 0, 0
    return int.from_bytes(match[2]), int.from_bytes(match[3]) if match[1][0] & 2 else 0
