"""Text files, a line at a time."""

from collections.abc import Iterator, Mapping
from typing import Any

from genloader.pipeline.failures import Failed
from genloader.sources.records.line_pieces import LinePieces
from genloader.sources.records.patterns import Paths
from genloader.sources.records.stored import Piece
from genloader.spec.field import Field


class TextLines(LinePieces):
    """Each line of some text files, as a string without its ending. Blank lines are samples too.

    A large file is cut into many items, unless it is compressed or in UTF-16 or UTF-32.

    Args:
        paths: A path, a glob, a range such as `"part-{000..099}.txt.gz"`, an fsspec URL, or a list of those.
        encoding: Of the files.
        storage_options: What fsspec needs to reach the URLs, such as credentials.
    """

    signature = Field((), "string")

    def __init__(
        self, paths: Paths, *, encoding: str = "utf-8", storage_options: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__(paths, encoding, storage_options)

    def _blocks(self, piece: Piece) -> Iterator[list | Failed]:
        return (run if isinstance(run, Failed) else [run[1]] for run in self._lines(piece))
