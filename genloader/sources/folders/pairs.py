"""Pairing the files of two folders by their names, such as images with their masks."""

import itertools
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from genloader.errors import brief
from genloader.sources.files import bad_file
from genloader.sources.folders.folder import Entries, entries_of, files_in, first_unread, stem_of
from genloader.sources.labels import composed

_MOST_NAMED = 10  # of the files that have no partner
_WORD_START = re.compile(r"(?<=.)[-_. ]|(?<=\d)[^\W\d]")


def data_files(root: Path, suffixes: Sequence[str], unread: Sequence[str], other: Path | None = None) -> list[Path]:
    """The files under `root`, without those of the `other` folder if that lies within it.

    A file of data that ends in one of the `unread` suffixes is an error.
    """

    def readable_entries(folder: Path) -> Entries:
        entries = entries_of(folder, suffixes)
        if path := first_unread(entries, [*suffixes, *unread]):
            raise bad_file(folder / path, "files of this type are not read. Convert them, or move them away")
        return entries

    paths = list(files_in(root, readable_entries))
    if other is not None and other.is_relative_to(root):
        paths = [path for path in paths if not path.is_relative_to(other)]
    if not paths:
        raise FileNotFoundError(f"No file in {brief(root)} ends in {', '.join(suffixes)}.")
    return paths


def paired_files(
    images: Path, masks: Path, suffixes: Sequence[str], unread: Sequence[str], cure: str
) -> list[tuple[Path, Path]]:
    """Each image with its mask. A file that has no partner is an error, whose message ends in `cure`."""
    files = {images: data_files(images, suffixes, unread, masks), masks: data_files(masks, suffixes, unread, images)}
    stems_repeat = any(len(set(map(stem_of, paths))) < len(paths) for paths in files.values())
    by_image, by_mask = _without_suffixes(*(by_name(root, paths, stems_repeat) for root, paths in files.items()))
    lonely = {
        "image(s) have no mask": [path.relative_to(images) for name, path in by_image.items() if name not in by_mask],
        "mask(s) have no image": [path.relative_to(masks) for name, path in by_mask.items() if name not in by_image],
    }
    if faults := [f"{len(paths):,} {fault}: {name_some(paths)}" for fault, paths in lonely.items() if paths]:
        raise ValueError(
            f"In {brief(images)} and {brief(masks)}, {'; and '.join(faults)}. Partners have the same name but for the "
            f"extension, and for a suffix that all the files of a folder share. {cure}."
        )
    return [(path, by_mask[name]) for name, path in by_image.items()]


def by_name(root: Path, paths: list[Path], with_folders: bool) -> dict[str, Path]:
    """The files by their names without extension, which start from `root` if `with_folders` is true."""
    found: dict[str, Path] = {}
    for path in paths:
        name = (path.parent.relative_to(root) / stem_of(path)).as_posix() if with_folders else stem_of(path)
        if (twin := found.setdefault(composed(name), path)) != path:
            raise ValueError(f"{brief(twin)} and {brief(path)} have one stem, so neither can be paired. Remove one.")
    return found


def name_some(paths: list[Path]) -> str:
    return ", ".join(map(brief, paths[:_MOST_NAMED])) + (" and more" if len(paths) > _MOST_NAMED else "")


def _without_suffixes(images: dict[str, Path], masks: dict[str, Path]) -> tuple[dict[str, Path], dict[str, Path]]:
    """Takes from each folder's names the common suffix that pairs the most files, unless some are paired already."""
    best = images, masks
    if images.keys() & masks.keys():
        return best
    for endings in itertools.product(_common_suffixes(images), _common_suffixes(masks)):
        if all(endings) and len({re.sub(r"\d+", "", ending) for ending in endings}) == 1:
            continue  # "a_1" and "a_2" are two pictures of a series, and not partners.
        shorter_images, shorter_masks = (
            {name.removesuffix(ending): path for name, path in files.items()}
            for files, ending in zip((images, masks), endings)
        )
        if len(shorter_images.keys() & shorter_masks.keys()) > len(best[0].keys() & best[1].keys()):
            best = shorter_images, shorter_masks
    return best


def _common_suffixes(names: Collection[str]) -> list[str]:
    """The whole words in which all the names end, from none to the most."""
    first = next(iter(names)).rpartition("/")[2]
    endings = [first[match.start() :] for match in _WORD_START.finditer(first)]
    return ["", *(ending for ending in reversed(endings) if all(name.endswith(ending) for name in names))]
