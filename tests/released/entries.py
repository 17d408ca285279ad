"""Cache entries as the release wrote them, but with their samples in the wrong order.

A loader gives that order only if it finds and reads the entries. So the test holds whatever folder and key a later
version would choose for new entries, and whether or not it moves old ones there.
"""

import contextlib
import struct
import tempfile
import zlib
from pathlib import Path
from unittest import mock

from released.digests import data_digest

import genloader as gl

_FRAME = struct.Struct("<QI")
_SIZE = struct.Struct("<Q")


def read_through(build, entries):
    """The digest of an epoch through a cache that starts with the entries, and the entries that it ends with."""
    with tempfile.TemporaryDirectory() as directory, relative_paths():
        for name, content in entries.items():
            Path(directory, name).parent.mkdir(parents=True, exist_ok=True)
            Path(directory, name).write_bytes(content)
        with gl.Batches(build(directory), batch_size=None, workers=0) as samples:
            digest = data_digest(samples)
        files = sorted(path for path in Path(directory).rglob("*") if path.is_file())
        return digest, {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}


@contextlib.contextmanager
def relative_paths():
    """Keys hold the absolute paths of files, which would tie the pins to one folder."""
    with mock.patch.object(Path, "absolute", lambda path: path):
        yield


def reordered(entries):
    """Valid entries with the same names, keys and counts. Within each source's folder, the samples are rotated."""
    result = {}
    for folder in sorted({name.split("/")[1] for name in entries}):
        frames = {name: list(_frames(content)) for name, content in entries.items() if name.split("/")[1] == folder}
        records = [record for _, *own in frames.values() for record in own]
        rotated = iter(records[1:] + records[:1])
        for name, (header, *own) in frames.items():
            body = b"".join(_framed(next(rotated)) for _ in own)
            before, _, after = header.rpartition(_SIZE.pack(sum(len(_framed(record)) for record in own)))
            result[name] = _framed(before + _SIZE.pack(len(body)) + after) + body
    return result


def _frames(content):
    while content:
        end = _FRAME.size + _FRAME.unpack_from(content)[0]
        yield content[_FRAME.size : end]
        content = content[end:]


def _framed(content):
    return _FRAME.pack(len(content), zlib.crc32(content, 1)) + content
