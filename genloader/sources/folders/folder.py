"""What the folder sources share: finding the files, and labelling them by subfolder."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, ClassVar, NamedTuple

import numpy as np

from genloader.arguments import require
from genloader.errors import brief, printable
from genloader.pipeline.source import Source
from genloader.progress_bar import progress_bar
from genloader.sources.files import bad_file, compression_of, format_suffix, full_path
from genloader.sources.labels import composed, doubt_about_classes, given_class_names, label_field, whole_number

# Left by editors, archivers and file servers, and often full of thumbnails that look like data.
_CLUTTER_PREFIXES = (".", "~$")
_CLUTTER_NAMES = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "lost+found", "System Volume Information"}
_CLUTTER_NAMES |= {"Thumbs.db", "desktop.ini"}


class FolderItem(NamedTuple):
    """A file, and the index of its class in `class_names` (None in an unlabelled folder)."""

    path: Path
    label: int | None


class Entries(NamedTuple):
    """The sorted names in a folder: of its subfolders, of the files to read, and of the other files."""

    folders: list[str]
    files: list[str]
    others: list[str]


class FileFolder(Source):
    """A source with one sample to a file. It keeps no list of files, so its copy in a worker stays small.

    No file of data is left out unless `ignore` names it. One that has no class or cannot be read is an error.
    """

    _suffixes: Sequence[str]
    _unread_suffixes: ClassVar[Sequence[str]] = ()  # other formats of the same kind of data
    class_names: list[str]

    def __init__(
        self, root: str | Path, class_names: Sequence[str | int] | None, ignore: Sequence[str] | None = None
    ) -> None:
        self.root, self.ignore = full_path(root), _checked_patterns(ignore)
        names = self._find_classes() if class_names is None else given_class_names(class_names)
        self._is_labelled = bool(names)
        if names:
            self.class_names = names
        if next(self._walk(), None) is None:
            where = "the class folders of " if names else ""
            raise FileNotFoundError(f"No file in {where}{brief(self.root)} ends in {', '.join(self._suffixes)}.")

    def items(self) -> list[FolderItem]:
        with progress_bar(f"Listing {printable(self.root.name)}", unit="file") as bar:
            items = []
            for item in self._walk():
                items.append(item)
                bar.update()
        return items

    def sample(self, item: FolderItem, rng: np.random.Generator) -> Any:
        return self._labelled(self._read(item.path), item)

    def _read(self, path: Path) -> Any:
        raise NotImplementedError

    def _labelled(self, data: Any, item: FolderItem) -> Any:
        return (data, item.label) if self._is_labelled else data

    def _declare(self, data: Any) -> None:
        self.signature = (data, label_field(self.class_names)) if self._is_labelled else data

    def _find_classes(self) -> list[str]:
        """The subfolders in the order of their labels. There are no classes if no subfolder holds data."""
        names = in_order_of_labels(self._entries(self.root).folders)
        if not any(self._has_data(self.root / name) for name in names):
            return []
        if doubt := doubt_about_classes(names):
            raise bad_file(self.root, f"{doubt}. To read every file without labels, pass class_names=[]")
        if len(names) == 1 and not (inner := self._entries(self.root / names[0])).files and len(inner.folders) > 1:
            cause = f"its one subfolder, {brief(names[0])}, would be the only class, but has subfolders of its own"
            raise bad_file(self.root, f"{cause}. Pass that folder as the root, or class_names={brief(names)}")
        return names

    def _walk(self) -> Iterator[FolderItem]:
        if not self._is_labelled:
            yield from (FolderItem(path, None) for path in self._files(self.root))
            return
        for name, label in self._class_folders().items():
            is_empty = True
            for path in self._files(self.root / name):
                is_empty = False
                yield FolderItem(path, label)
            if is_empty and (others := self._entries(self.root / name).others):
                cause = f"the class {brief(name)} has no file that ends in {', '.join(self._suffixes)}"
                cure = f"Convert its files, or pass ignore={brief(['/' + name])} if it is no class"
                raise bad_file(self.root, f"{cause}, but has {brief(others[0])}. {cure}")

    def _class_folders(self) -> dict[str, int]:
        """The label of each subfolder that is a class. The folder "07" is of the class "7" too."""
        labels = {composed(name): label for label, name in enumerate(self.class_names)}
        folders, loose, _ = self._entries(self.root)
        found = {}
        for name in folders:
            is_other_spelling = name not in labels and name.isdigit()
            found[name] = labels.get(str(whole_number(name)) if is_other_spelling else composed(name))
        if unknown := [name for name, label in found.items() if label is None and self._has_data(self.root / name)]:
            cure = "Add them to it, or leave them out with ignore="
            raise ValueError(f"{brief(self.root)} has subfolders that class_names lacks: {brief(unknown)}. {cure}.")
        if loose:
            patterns = sorted({f"/*{Path(name).suffix}" for name in loose})
            raise bad_file(
                self.root,
                f"{len(loose):,} file(s) beside the class folders have no label, such as {brief(loose[0])}. Pass "
                f"ignore={brief(patterns)} to leave them out, or class_names=[] to read every file without labels",
            )
        return {name: label for name, label in found.items() if label is not None}

    def _has_data(self, folder: Path) -> bool:
        return next(self._files(folder), None) is not None

    def _files(self, folder: Path) -> Iterator[Path]:
        return files_in(folder, self._readable_entries)

    def _entries(self, folder: Path) -> Entries:
        """The names in a folder, without those that `ignore` matches."""
        entries = entries_of(folder, self._suffixes)
        if not self.ignore:
            return entries
        patterns = list(map(composed, self.ignore))
        place = PurePosixPath("/", composed(folder.relative_to(self.root).as_posix()))

        def without_ignored(names: list[str]) -> list[str]:
            return [name for name in names if not any(map((place / composed(name)).match, patterns))]

        return Entries(*map(without_ignored, entries))

    def _readable_entries(self, folder: Path) -> Entries:
        """As `_entries`, but a file of data in a format that is not read is an error."""
        entries = self._entries(folder)
        if path := first_unread(entries, [*self._suffixes, *self._unread_suffixes]):
            cause = f"files of this type are not read, but only {', '.join(self._suffixes)}"
            cure = f"Convert or unpack them, or pass ignore={brief(['*' + path.suffix])} to leave them out"
            raise bad_file(folder / path, f"{cause}. {cure}")
        return entries


class Folder(FileFolder):
    """Files of any type from a folder, read by a function of yours and labelled by subfolder.

    A sample is `(read(path), label)`, or `read(path)` alone if there are no subfolders.

    Args:
        root: The folder.
        read: A function from a file's `Path` to its data. It runs in the workers.
        signature: What `read` returns, without the label.
        extensions: The endings of the files to read, in any letter case, such as `[".npy"]`.
        class_names: The classes in the order of their labels; by default the sorted subfolders. `[]` gives no labels.
        ignore: Patterns of the files and folders to leave out, such as `["/calibration"]`.
    """

    def __init__(
        self,
        root: str | Path,
        read: Callable[[Path], Any],
        signature: Any,
        *,
        extensions: str | Sequence[str],
        class_names: Sequence[str | int] | None = None,
        ignore: Sequence[str] | None = None,
    ) -> None:
        require(callable(read), "read", "a function that takes the path of a file", read)
        self.read = read
        self.extensions = self._suffixes = _checked_extensions(extensions)
        super().__init__(root, class_names, ignore)
        self._declare(signature)

    def _read(self, path: Path) -> Any:
        return self.read(path)


def in_order_of_labels(names: Iterable[str]) -> list[str]:
    """The names of classes, sorted by their numbers if all are numbers, and as text otherwise."""
    ordered = sorted(names)
    if all(whole_number(name) is not None for name in ordered):
        ordered.sort(key=lambda name: whole_number(name) or 0)
    return ordered


def _checked_extensions(extensions: Any) -> list[str]:
    """Each extension in lower case and with its dot, whether it was written as "npy", ".npy" or "*.npy"."""
    given = [extensions] if isinstance(extensions, str) or not np.iterable(extensions) else list(extensions)
    suits = given and all(isinstance(one, str) and one.lstrip("*.") for one in given)
    require(suits, "extensions", "a list of the endings of files, such as ['.npy']", extensions)
    return sorted({"." + one.lstrip("*.").lower() for one in given})


def first_unread(entries: Entries, suffixes_of_data: Sequence[str]) -> Path | None:
    """The first file of data that is not read. A raw photo does not count if a JPEG of the same stem lies beside it."""
    unread = [path for path in map(Path, entries.others) if format_suffix(path) in suffixes_of_data]
    stems = {os.path.splitext(name)[0] for name in entries.files} if unread else set()
    return next((path for path in unread if stem_of(path) not in stems), None)


def stem_of(path: Path) -> str:
    """A file's name without its extension, and without any such suffix as `.gz`."""
    return Path(path.stem).stem if compression_of(path) else path.stem


def _checked_patterns(ignore: Any) -> list[str] | None:
    if ignore is not None:
        suits = isinstance(ignore, list | tuple) and all(isinstance(one, str) and one.strip("/.") for one in ignore)
        require(suits, "ignore", "a list of patterns, such as ['*.psd', '/cover.png']", ignore)
    return list(ignore) if ignore else None


def files_in(folder: Path, list_entries: Callable[[Path], Entries]) -> Iterator[Path]:
    """The files at any depth, in sorted order. Links are followed, except those that lead back up."""
    if folder.is_symlink() and folder.resolve() in {parent.resolve() for parent in folder.parents}:
        return
    folders, files, _ = list_entries(folder)
    is_folder = set(folders)
    for name in sorted(folders + files):
        if name in is_folder:
            yield from files_in(folder / name, list_entries)
        else:
            yield folder / name


def entries_of(folder: Path, suffixes: Sequence[str]) -> Entries:
    """The names in a folder, without clutter. The files to read are those that end in one of the suffixes."""
    found, endings = Entries([], [], []), tuple(suffixes)
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith(_CLUTTER_PREFIXES) or entry.name in _CLUTTER_NAMES:
                continue
            if entry.is_dir():
                found.folders.append(entry.name)
            else:
                (found.files if entry.name.lower().endswith(endings) else found.others).append(entry.name)
    return Entries(*map(sorted, found))
