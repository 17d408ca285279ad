"""Parts an image's pixels from its metadata, of which only the orientation is wanted.

Cameras and editors write metadata that is malformed or very large, and Pillow then warns, or refuses the pixels too.
"""

import contextlib
import re
import struct
import zlib
from collections.abc import Iterator

JPEG_START, PNG_START = b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n"

_ORIENTATION = 274
_EXIF, _XMP = b"Exif\0\0", b"http://ns.adobe.com/xap/1.0/\0"
_XMP_ORIENTATION = re.compile(rb'tiff:Orientation(?:="|>)([0-9])')
_TAG_FORMATS = {3: "H", 4: "I", 6: "b", 8: "h", 9: "i"}
_MARKER = re.compile(rb"\xff[\xc0-\xcf\xda-\xfe]")  # those that begin a segment
_APP1, _SCAN = 0xE1, 0xDA
_OF_COLOURS = {0xE0: (b"JFIF\0", 14), 0xEE: (b"Adobe", 12)}  # how such a segment begins, and its least size
_OF_PIXELS = (b"IHDR", b"PLTE", b"IDAT", b"IEND")
_MOST_TEXT_BYTES = 2**20


def orientation(exif: bytes | None, xmp: bytes | str | None) -> int:
    """As EXIF numbers them, with 1 for upright."""
    exif = (exif or b"").removeprefix(_EXIF).removeprefix(_EXIF)
    if order := {b"II": "<", b"MM": ">"}.get(exif[:2]):
        with contextlib.suppress(struct.error):
            (start,) = struct.unpack_from(order + "I", exif, 4)
            for place in range(struct.unpack_from(order + "H", exif, start)[0]):
                tag, kind, count, value = struct.unpack_from(order + "HHI4s", exif, start + 2 + 12 * place)
                if tag == _ORIENTATION and count:
                    return struct.unpack_from(order + _TAG_FORMATS[kind], value)[0] if kind in _TAG_FORMATS else 1
    match = _XMP_ORIENTATION.search(xmp.encode() if isinstance(xmp, str) else xmp) if xmp else None
    return int(match[1]) if match else 1


def jpeg_orientation(jpeg: bytes) -> int:
    found = [jpeg[start + 4 : end] for marker, start, end in _segments(jpeg) if marker == _APP1]
    exif = b"".join(segment[len(_EXIF) :] for segment in found if segment.startswith(_EXIF))
    return orientation(exif, next((segment for segment in reversed(found) if segment.startswith(_XMP)), None))


def bare_jpeg(jpeg: bytes) -> bytes:
    kept, view, copied = [], memoryview(jpeg), 0
    for marker, start, end in _segments(jpeg):
        opening, least = _OF_COLOURS.get(marker, (None, 0))
        if marker >= 0xE0 and not (opening and jpeg.startswith(opening, start + 4) and end - start - 4 >= least):
            kept.append(view[copied:start])
            copied = end
    return b"".join([*kept, view[copied:]])


def _segments(jpeg: bytes) -> Iterator[tuple[int, int, int]]:
    """The marker, start and end of each segment before the pixels."""
    end = 2
    while (match := _MARKER.search(jpeg, end)) and (marker := match[0][1]) != _SCAN:
        start = match.start()
        end = start + 2 + int.from_bytes(jpeg[start + 2 : start + 4])
        yield marker, start, end


def bare_png(png: bytes) -> tuple[bytes, int]:
    """The file without its metadata, and its orientation."""
    view, at = memoryview(png), len(PNG_START)
    kept, exif, xmp = [view[:at]], None, None
    name = b""
    while at < len(png) and name != b"IEND":
        name, end = png[at + 4 : at + 8], at + 12 + int.from_bytes(png[at : at + 4])
        if name in _OF_PIXELS:
            kept.append(view[at:end])
        elif name == b"eXIf":
            exif = png[at + 8 : end - 4]
        elif name in (b"tEXt", b"zTXt", b"iTXt"):
            key, _, text = png[at + 8 : min(end - 4, at + _MOST_TEXT_BYTES)].partition(b"\0")
            with contextlib.suppress(ValueError, IndexError, zlib.error):
                if key == b"XML:com.adobe.xmp":
                    xmp = _text(name, text)
                elif key == b"exif":
                    exif = _text(name, text)
                elif key == b"Raw profile type exif":  # ImageMagick's: three lines, and then hexadecimal digits
                    exif = exif or bytes.fromhex(_text(name, text).split(b"\n", 3)[3].decode())
        at = end
    return b"".join(kept), orientation(exif, xmp)


def _text(chunk: bytes, body: bytes) -> bytes:
    if chunk == b"tEXt":
        return body
    is_compressed, text = (True, body[1:]) if chunk == b"zTXt" else (body[0], body[2:].split(b"\0", 2)[2])
    return zlib.decompressobj().decompress(text, _MOST_TEXT_BYTES) if is_compressed else text
