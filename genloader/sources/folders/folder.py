"""What the folder sources share: finding the files, and labelling them by subfolder."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from genloader.errors import brief
from genloader.pipeline.source import Source
from genloader.sources.files import full_path, warn_of
from genloader.sources.labels import doubt_about_order, given_class_names, label_field
from genloader.spec.field import Field

# Left by editors, archivers and file servers, and often full of thumbnails that look like data.
_CLUTTER_PREFIXES = (".", "~$")
_CLUTTER_NAMES = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "lost+found", "System Volume Information"}


class FolderItem(NamedTuple):
    """A file, and the index of its class in `class_names` (None in an unlabelled folder)."""

    path: Path
    label: int | None


class Folder(Source):
    """A source with one sample to a file. It keeps no list of files, so its copy in a worker stays small."""

    _suffixes: ClassVar[Sequence[str]]
    class_names: list[str]

    def __init__(self, root: str | Path, class_names: Sequence[str | int] | None) -> None:
        self.root = full_path(root)
        folders, loose = _entries(self.root, self._suffixes)
        if class_names is not None:
            names = given_class_names(class_names)
        elif any(next(self._files(self.root / name), None) for name in folders):
            names = folders
        else:
            names = []
        self._is_labelled = bool(names)
        if names:
            self.class_names = names
            if unknown := [name for name in folders if name not in names and next(self._files(self.root / name), None)]:
                raise ValueError(f"{brief(self.root)} has subfolders that class_names lacks: {brief(unknown)}.")
        if next(self._walk(), None) is None:
            where = "the class folders of " if names else ""
            raise FileNotFoundError(f"No file in {where}{brief(self.root)} ends in {', '.join(self._suffixes)}.")
        if class_names is None and (doubt := doubt_about_order(names)):
            warn_of(self.root, doubt)
        if names and loose:
            cause = f"{len(loose)} file(s) beside the class folders have no label and are left out"
            warn_of(
                self.root, f"{cause}, such as {brief(loose[0])}. To read every file without labels, pass class_names=[]"
            )

    def items(self) -> list[FolderItem]:
        return list(self._walk())

    def sample(self, item: FolderItem, rng: np.random.Generator) -> Any:
        data = self._read(item.path)
        return (data, item.label) if self._is_labelled else data

    def _read(self, path: Path) -> np.ndarray:
        raise NotImplementedError

    def _declare(self, data: Field) -> None:
        self.signature = (data, label_field(self.class_names)) if self._is_labelled else data

    def _walk(self) -> Iterator[FolderItem]:
        if not self._is_labelled:
            yield from (FolderItem(path, None) for path in self._files(self.root))
            return
        labels = {name: label for label, name in enumerate(self.class_names)}
        for name in _entries(self.root, self._suffixes)[0]:
            if name in labels:
                yield from (FolderItem(path, labels[name]) for path in self._files(self.root / name))

    def _files(self, folder: Path) -> Iterator[Path]:
        return files_in(folder, self._suffixes)


def files_in(folder: Path, suffixes: Sequence[str]) -> Iterator[Path]:
    """The files at any depth, in sorted order. Links are followed, except those that lead back up."""
    if folder.is_symlink() and folder.resolve() in {parent.resolve() for parent in folder.parents}:
        return
    folders, files = _entries(folder, suffixes)
    is_folder = set(folders)
    for name in sorted(folders + files):
        if name in is_folder:
            yield from files_in(folder / name, suffixes)
        else:
            yield folder / name


def _entries(folder: Path, suffixes: Sequence[str]) -> tuple[list[str], list[str]]:
    """The sorted names of a folder's subfolders, and of its files that have one of the suffixes."""
    folders, files, endings = [], [], tuple(suffixes)
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith(_CLUTTER_PREFIXES) or entry.name in _CLUTTER_NAMES:
                continue
            if entry.is_dir():
                folders.append(entry.name)
            elif entry.name.lower().endswith(endings):
                files.append(entry.name)
    return sorted(folders), sorted(files)
