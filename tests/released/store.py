"""The files in `pins/`. Each holds a dict by the name of the case."""

import functools
import io
import json
import zipfile
from pathlib import Path

import numpy as np

_FOLDER = Path(__file__).with_name("pins")


@functools.cache
def read_json(name):
    path = _FOLDER / name
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}


def write_json(name, pins):
    """A line to a case, so that a diff names the cases that changed."""
    lines = [f"{json.dumps(case)}: {json.dumps(pins[case], separators=(',', ':'))}" for case in sorted(pins)]
    (_FOLDER / name).write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


@functools.cache
def read_archive(name):
    """Each case's files, as a dict of their contents."""
    pins = {}
    if (_FOLDER / name).exists():
        with zipfile.ZipFile(_FOLDER / name) as archive:
            for member in archive.namelist():
                case, _, file = member.partition("/")
                pins.setdefault(case, {})[file] = archive.read(member)
    return pins


def write_archive(name, pins):
    """Without dates, so that the same pins give the same file."""
    with zipfile.ZipFile(_FOLDER / name, "w") as archive:
        for case in sorted(pins):
            for file, content in pins[case].items():
                archive.writestr(zipfile.ZipInfo(f"{case}/{file}"), content, zipfile.ZIP_DEFLATED)


def to_files(arrays):
    def saved(array):
        np.save(file := io.BytesIO(), array)
        return file.getvalue()

    return {f"{name}.npy": saved(array) for name, array in arrays.items()}


def to_arrays(files):
    return {name.removesuffix(".npy"): np.load(io.BytesIO(content)) for name, content in files.items()}
