"""The sources that a source is made of."""

from collections.abc import Iterator

from genloader.pipeline.mixing import Mix
from genloader.pipeline.source import Pipe, Source
from genloader.pipeline.wrapper import SourceWrapper


def within(source: Source) -> Iterator[Source]:
    """The source, and then each that it pipes, wraps or mixes, at any depth."""
    yield source
    if isinstance(source, Mix):
        for inner in source.sources:
            yield from within(inner)
    elif isinstance(source, Pipe | SourceWrapper):
        yield from within(source.source)
