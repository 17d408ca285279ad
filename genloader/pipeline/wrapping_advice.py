"""Which source takes a value that was passed in the place of one. Libraries are known by name, and not imported."""

import inspect
import os
import re
from collections.abc import Mapping
from typing import Any

_INDEXABLE = "FromIndexable(dataset, signature)"
_IN_TURN = "FromGenerator(lambda: iter(dataset), signature)"
_BY_CLASS = {
    ("keras", "PyDataset"): "FromPyDataset(dataset, signature)",
    ("tensorflow", "DatasetV2"): "FromDataset(dataset)",
    ("webdataset", "WebDataset"): "TarShards(urls)",
    ("torch", "DataLoader"): "FromIndexable(loader.dataset, signature)",
    ("torch", "IterableDataset"): _IN_TURN,
    ("datasets", "IterableDataset"): _IN_TURN,
    ("datasets", "DatasetDict"): "FromIndexable(dataset['train'], signature)",
    ("datasets", "IterableDatasetDict"): "FromGenerator(lambda: iter(dataset['train']), signature)",
    ("pandas", "DataFrame"): "Manifest(table) if it names files, or else Arrays(dict(table))",
    ("pandas", "Series"): "Arrays(column)",
    ("pyarrow", "Table"): "FromIndexable(table.to_pylist(), signature), or Parquet(paths) for its files",
    ("numpy", "ndarray"): "Arrays(array)",
}
_BY_EXTENSION = {
    "jsonl ndjson": "JsonLines(paths, signature)",
    "parquet pq": "Parquet(paths)",
    "tar tgz": "TarShards(paths)",
    "txt": "TextLines(paths)",
    "csv tsv": "Manifest(path)",
    "fa fasta fna faa fq fastq": "Sequences(path)",
    "npy npz": "Arrays(np.load(path))",
}
_EXTENSION = re.compile(r"\.(\w+?)(?:\.(?:gz|bz2|xz|zst|lz4))?(?:\?.*)?$")
_ANY = "Subclass Source, or wrap it in Arrays, FromIndexable, FromGenerator or FromDataset from genloader.sources."


def wrapping_advice(value: Any) -> str:
    if isinstance(value, type):
        return "Add ()."
    if _extension(value) in ("yaml", "yml", "toml", "json"):
        return "If it is a config, use Loader.from_config(path). For JSON lines, use genloader.sources.JsonLines."
    call = _call_for(value)
    return f"Wrap it in a source from genloader.sources: {call}." if call else _ANY


def _call_for(value: Any) -> str | None:
    for kind in type(value).__mro__:
        if call := _BY_CLASS.get((kind.__module__.partition(".")[0], kind.__name__)):
            return call
    is_list = isinstance(value, list | tuple) and len(value) > 0
    extension = _extension(value[0] if is_list else value)
    if call := next((call for known, call in _BY_EXTENSION.items() if extension in known.split()), None):
        return call if "paths" in call or not is_list else _INDEXABLE
    if isinstance(value, str | os.PathLike):
        return "ImageFolder(root), AudioFolder(root) or SignalFolder(root)" if os.path.isdir(value) else None
    if isinstance(value, Mapping):
        return "Arrays(columns)"
    if is_list and isinstance(value, tuple) and all(hasattr(part, "shape") for part in value):
        return "Arrays(x, y)"
    if inspect.isgeneratorfunction(value) or inspect.isgenerator(value):
        return "FromGenerator(function, signature)"
    return _INDEXABLE if hasattr(type(value), "__len__") and hasattr(type(value), "__getitem__") else None


def _extension(value: Any) -> str | None:
    found = isinstance(value, str | os.PathLike) and _EXTENSION.search(os.fsdecode(value)[-4096:].lower())
    return found[1] if found else None
