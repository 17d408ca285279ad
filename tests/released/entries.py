"""Cache entries as release 1.0.0 wrote them, in version 1 of the format."""

import contextlib
import tempfile
from pathlib import Path
from unittest import mock

from released import store
from released.digests import data_digest

import genloader as gl
from genloader.caching.cached import Cached
from genloader.pipeline.source import within


@contextlib.contextmanager
def relative_paths():
    """Items hold the absolute paths of files, which would tie the pins to one folder."""
    with mock.patch.object(Path, "absolute", lambda path: path):
        yield


def check_entries_are_adopted(name, build):
    """`adopt` compares them with the source, and afterwards no item is computed."""
    with tempfile.TemporaryDirectory() as directory, relative_paths():
        for file, content in store.read_archive("entries.zip")[name].items():
            Path(directory, file).parent.mkdir(parents=True, exist_ok=True)
            Path(directory, file).write_bytes(content)
        (folder,) = Path(directory, "v1").iterdir()
        source = build(directory)
        next(one for one in within(source) if isinstance(one, Cached)).adopt(folder)
        with mock.patch.object(Cached, "_computed_and_stored", side_effect=AssertionError):
            assert data_digest(gl.Batches(source, batch_size=None, workers=0))
