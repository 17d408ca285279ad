"""Arrays that are not held as NumPy's: sparse matrices, and those in HDF5 files and Zarr folders."""

import contextlib
import importlib
import math
import os
import struct
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from genloader.snapshot.shared_data import PackedList
from genloader.sources.files import bad_file

_SMALL_BYTES = 2**16  # A stored array up to this size, such as one of labels, is quicker to hold than to read by row.
_SMALL_NPZ_BYTES = 2**26


class RowReader:
    """Is indexed like an array, but reads whole rows from where they are kept, and always gives a copy."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> Any:
        if isinstance(rows, tuple):
            first, *others = rows
            if isinstance(first, slice):
                return self[first][:, *others]
            numbers = np.arange(len(self))[first] if np.ndim(first) else first
            places = np.arange(np.size(numbers)).reshape(np.shape(numbers))
            return self[np.ravel(numbers)][places[()], *others]
        rows = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else np.asarray(rows)
        if rows.dtype == bool:
            rows = np.arange(len(self))[rows]
        if not rows.ndim:
            return self._read(np.array([range(len(self))[rows]]))[0]
        if not rows.size:
            return np.empty((*rows.shape, *self.shape[1:]), self.dtype)
        rows = rows.astype(np.intp, casting="same_kind")
        distinct, places = np.unique(np.where(rows < 0, rows + len(self), rows), return_inverse=True)
        if not 0 <= distinct[0] <= distinct[-1] < len(self):
            raise IndexError(f"There are {len(self)} rows, but {rows.min()} to {rows.max()} are asked for.")
        return self._read(distinct)[places.reshape(rows.shape)]

    def facts(self) -> tuple:
        """What the rows depend on, for the cache."""
        raise NotImplementedError

    def _cache_facts(self) -> dict[str, Any]:
        return {"rows": self.facts()}

    def _read(self, rows: np.ndarray) -> np.ndarray:
        """The rows with these numbers. The numbers rise, and there is at least one."""
        raise NotImplementedError


def reader_for(value: Any) -> RowReader | None:
    """A reader for a sparse matrix or a large stored array. It is None for any value that NumPy should read whole."""
    if (sparse := sys.modules.get("scipy.sparse")) and sparse.issparse(value):
        return SparseRows(value)
    if (h5py := sys.modules.get("h5py")) and isinstance(value, h5py.Dataset):
        if not value:
            raise ValueError("The HDF5 dataset's file is closed. Make the source while it is open, and close it then.")
        return HdfRows.of(value) if _is_large(value) else None
    if (zarr := sys.modules.get("zarr")) and isinstance(value, zarr.Array):
        return ZarrRows.of(value) if _is_large(value) else None
    return None


def npz_member(archive: Any, key: str) -> np.ndarray:
    """A large array that `np.savez` stored is mapped from the file. NumPy reads any other whole."""
    name, members = f"{key}.npy", archive.zip
    if name in members.namelist() and (path := _path_of(members.filename, members.fp)):
        info = members.getinfo(name)
        if info.compress_type == zipfile.ZIP_STORED and info.file_size > _SMALL_NPZ_BYTES:
            with path.open("rb") as file:
                file.seek(info.header_offset + 26)  # the sizes of the name and the extra field, which follow
                file.seek(sum(struct.unpack("<HH", file.read(4))), os.SEEK_CUR)
                if np.lib.format.read_magic(file) == (1, 0):
                    shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(file)
                    if not dtype.hasobject:
                        return np.memmap(path, dtype, "r", file.tell(), shape, "F" if is_fortran else "C")
    return archive[key]


def _is_large(array: Any) -> bool:
    if not array.shape or not array.size:
        return False
    if array.dtype == object:  # Its elements have free lengths, so only the size of its file is known.
        is_text = (array.dtype.metadata or {}).get("vlen") in (str, bytes)
        return hasattr(array, "file") and (is_text or array.ndim == 1) and array.file.id.get_filesize() > _SMALL_BYTES
    return array.size * array.dtype.itemsize > _SMALL_BYTES


def _path_of(name: Any, file: Any) -> Path | None:
    """Where an open file lies, even if it was opened by a relative name in another working folder."""
    with contextlib.suppress(OSError, AttributeError, TypeError):
        descriptor = file if isinstance(file, int) else file.fileno()
        for path in map(Path, map(os.path.realpath, (name, f"/proc/self/fd/{descriptor}"))):
            if path.is_file() and os.path.samestat(path.stat(), os.fstat(descriptor)):
                return path
    return None


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


class SparseRows(RowReader):
    """Keeps the three arrays of the CSR form, which workers share, and read without importing SciPy."""

    def __init__(self, matrix: Any) -> None:
        self.shape, self.dtype = tuple(map(int, matrix.shape)), matrix.dtype
        if len(self.shape) != 2:
            matrix = matrix.tocoo().reshape(self.shape[0], math.prod(self.shape[1:]))
        if not (csr := matrix.tocsr()).has_canonical_format:
            csr = csr.copy()
            csr.sum_duplicates()
        self._values, self._places, self._ends = csr.data, csr.indices, csr.indptr

    def facts(self) -> tuple:
        return "sparse", self.shape, self._values, self._places, self._ends

    def _read(self, rows: np.ndarray) -> np.ndarray:
        dense = np.zeros((len(rows), math.prod(self.shape[1:])), self.dtype)
        for row, start, end in zip(dense, self._ends[rows].tolist(), self._ends[rows + 1].tolist()):
            row[self._places[start:end]] = self._values[start:end]
        return dense.reshape(len(rows), *self.shape[1:])


class _StoredRows(RowReader):
    """An array that is found again by its path. Another process opens it once, and keeps it open."""

    def __init__(self, path: Path, name: str, array: Any) -> None:
        self.path, self.name, self.shape, self.dtype = path, name, tuple(array.shape), array.dtype
        self._home, self._opened = os.getpid(), None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_opened": None}

    def _checked(self, array: Any) -> Any:
        if (
            array is None
            or array.shape[1:] != self.shape[1:]
            or array.shape[0] < len(self)
            or array.dtype != self.dtype
        ):
            cause = f"it no longer has the array {self.name!r} of shape {self.shape} and dtype {self.dtype}"
            raise bad_file(self.path, f"{cause}. Make the source again")
        return array


class HdfRows(_StoredRows):
    _opened: Any

    def __init__(self, path: Path, dataset: Any) -> None:
        super().__init__(path, dataset.name, dataset)
        self._modules = [name for name in ("hdf5plugin",) if name in sys.modules]  # Its import adds compressions.

    @classmethod
    def of(cls, dataset: Any) -> "HdfRows | None":
        """A reader for the dataset, or None if a worker could not find this very dataset by its file's path."""
        file = dataset.file
        if dataset.name is None or dataset.dtype.shape or file.driver not in ("sec2", "windows"):
            return None
        if (path := _path_of(file.filename, file.id.get_vfd_handle())) is None:
            return None
        file.flush()  # Workers would otherwise miss what was just written.
        rows = cls(path, dataset)
        with contextlib.suppress(OSError, ValueError), rows._dataset() as found:
            return rows if found == dataset else None
        return None

    def facts(self) -> tuple:
        with self._dataset() as dataset:
            dataset.file.flush()
            names = [source.file_name for source in dataset.virtual_sources()] if dataset.is_virtual else []
            others = [self.path.parent / name for name in names + [part[0] for part in dataset.external or ()]]
        stamps = [_stamp(path) for path in (self.path, *others) if path.is_file()]
        return "HDF5", self.path, self.name, self.shape, stamps

    def _read(self, rows: np.ndarray) -> np.ndarray:
        # Each run of neighbouring rows is one slice, as HDF5 is very slow to select scattered rows.
        block = np.empty((len(rows), *self.shape[1:]), self.dtype)
        edges = [0, *(np.flatnonzero(np.diff(rows) > 1) + 1).tolist(), len(rows)]
        with self._dataset() as dataset:
            for start, end, first in zip(edges, edges[1:], rows[edges[:-1]].tolist()):
                if self.dtype == object:  # h5py would join rows of free length that happen to be equally long
                    for place in range(start, end):
                        block[place] = dataset[first + place - start]
                else:
                    block[start:end] = dataset[first : first + end - start]
        return block

    @contextlib.contextmanager
    def _dataset(self) -> Iterator[Any]:
        if os.getpid() == self._home:  # The user could not open the file for writing if it stayed open here.
            with self._file(None, False) as file:
                yield self._checked(file.get(self.name))
            return
        if self._opened is None:
            self._opened = self._checked(self._file(False, None).get(self.name))
        yield self._opened

    def _file(self, locking: bool | None, other: bool | None) -> Any:
        """Opens the file with HDF5's option `locking`, or else with the `other` value of that option.

        Another process may hold the file's lock, and all who open the file within one process must agree on locking.
        """
        import h5py

        for name in self._modules:
            importlib.import_module(name)
        try:
            return h5py.File(self.path, "r", locking=locking)
        except OSError:
            return h5py.File(self.path, "r", locking=other)


class ZarrRows(_StoredRows):
    _opened: Any

    @classmethod
    def of(cls, array: Any) -> "ZarrRows | None":
        """A reader for the array, or None if the array does not lie in a local folder."""
        attribute = {"LocalStore": "root", "DirectoryStore": "path"}.get(type(array.store).__name__)
        if attribute is None:
            return None
        rows = cls(Path(getattr(array.store, attribute)).absolute(), array.path, array)
        rows._array()  # It raises if a relative path leads nowhere by now, where Zarr would read zeros.
        return rows

    def facts(self) -> tuple:
        files = sorted(path for path in (self.path / self.name).rglob("*") if path.is_file())
        return "Zarr", self.path, self.name, self.shape, np.array([_stamp(path) for path in files])

    def _read(self, rows: np.ndarray) -> np.ndarray:
        if not (self.path / self.name).is_dir():
            raise FileNotFoundError(f"The Zarr array {os.fspath(self.path / self.name)!r} is gone.")
        return self._array().oindex[rows]

    def _array(self) -> Any:
        if self._opened is None:
            zarr = importlib.import_module("zarr")
            self._opened = self._checked(zarr.open_array(store=os.fspath(self.path), path=self.name, mode="r"))
        return self._opened


class PackedText(RowReader):
    """Strings as one array of bytes, which workers share. As objects, each worker would have its own."""

    def __init__(self, strings: np.ndarray) -> None:
        self.shape, self.dtype, self._strings = strings.shape, strings.dtype, PackedList.of(strings)

    def _read(self, rows: np.ndarray) -> np.ndarray:
        assert self._strings
        return np.array([self._strings[row] for row in rows.tolist()], object)
