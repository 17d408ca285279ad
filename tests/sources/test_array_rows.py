"""Arrays that are sparse or on disk are read by row."""

import io
import os
import pickle
import sys

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import genloader as gl
from genloader.caching.source_key import source_key
from genloader.snapshot.pickling import Shipment
from genloader.sources import Arrays, TimeSeries, array_rows

pytestmark = pytest.mark.filterwarnings("error")

X = np.arange(300 * 80, dtype="float32").reshape(300, 80)


def epoch(source, workers=0, **options):
    with gl.Batches(source, 300, workers=workers, **options) as batches:
        return next(iter(batches))


def shipped_bytes(source):
    """Without the large arrays, which workers share."""
    return len(Shipment().pickle_job(source, (gl.Source,)).body)


@pytest.mark.parametrize("form", ["csr_matrix", "csc_array", "coo_matrix", "lil_matrix", "dok_array", "bsr_array"])
def test_a_sparse_matrix_gives_dense_rows(read, form):
    dense = X[:9, :5] * (X[:9, :5] % 3 == 0)
    source = Arrays(getattr(scipy.sparse, form)(dense), np.arange(9))
    rows, numbers = epoch(source, shuffle=True)
    np.testing.assert_array_equal(rows, dense[numbers], strict=True)
    np.testing.assert_array_equal([row for row, _ in read(source)], dense)


@pytest.mark.parametrize(
    "item", [X[:, 0] > 20_000, (3, 5), (3, slice(2)), (slice(4), 1), ([1, 1, -2], [0, 5, 6]), np.uint8([255, 2])]
)
def test_a_subclasss_items_may_be_any_index(tmp_path, item):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        source = Arrays(file.create_dataset("x", data=X))
    np.testing.assert_array_equal(source.sample(item, None), X[item], strict=True)


def test_it_stays_sparse_and_sums_repeated_entries():
    matrix = scipy.sparse.csr_array(([1, 2], [3, 3], np.r_[0, np.full(10**5, 2)]), shape=(10**5, 10**6))
    assert Arrays(matrix).sample(0, None)[:5].tolist() == [0, 0, 0, 3, 0]
    assert matrix.nnz == 2
    assert epoch(Arrays(scipy.sparse.coo_array(np.array([0, 2, 0])))).tolist() == [0, 2, 0]


@pytest.mark.parametrize("workers", [0, 1])
def test_hdf5_is_read_by_row_whether_the_file_is_open_or_closed(tmp_path, monkeypatch, workers):
    monkeypatch.chdir(tmp_path)
    names = [b"%0200d" % number for number in range(300)]
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("train/x", data=X, chunks=(16, 80), compression="gzip")
        file["train/n"], file["train/name"] = np.arange(300), np.array(names, h5py.string_dtype())
        ragged = file.create_dataset("train/ragged", (300,), h5py.vlen_dtype("int16"))
        for number in range(300):
            ragged[number] = np.full(1 + number // 100, number)
        if sys.platform == "linux":  # which alone can still find the file. Elsewhere it would be read into memory.
            os.mkdir("elsewhere")
            monkeypatch.chdir("elsewhere")
        source = Arrays(file["train"])
        while_open = epoch(source, workers, shuffle=True)
    assert len(pickle.dumps(source)) < 10_000
    for batch in while_open, epoch(source):
        np.testing.assert_array_equal(batch["x"], X[batch["n"]], strict=True)
        assert batch["name"].tolist() == [names[number] for number in batch["n"]]
        assert batch["ragged"].sum(axis=1).tolist() == (batch["n"] * (1 + batch["n"] // 100)).tolist()
    assert source.sample(250, None)["ragged"].tolist() == [250] * 3
    h5py.File(tmp_path / "a.h5", "w").close()  # nothing holds it open
    with pytest.raises(ValueError, match="no longer has the array '/train/"):
        epoch(source)


def test_hdf5_that_has_no_path_is_held_and_a_closed_one_is_refused():
    with h5py.File(io.BytesIO(), "w") as file:
        source = Arrays(dataset := file.create_dataset("x", data=X))
    np.testing.assert_array_equal(epoch(source), X)
    with pytest.raises(ValueError, match="file is closed"):
        Arrays(dataset)


def test_a_series_reads_its_windows_from_hdf5(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = X
        options = {"horizon": 1}, {"horizon": [1, 3], "columns": [2, 0], "targets": 1}
        sources = [TimeSeries(file["x"], 4, **given) for given in options]
    for source, given in zip(sources, options):
        assert len(pickle.dumps(source)) < 10_000
        for found, expected in zip(epoch(source), epoch(TimeSeries(X, 4, **given)), strict=True):
            np.testing.assert_array_equal(found, expected, strict=True)


def test_the_cache_key_follows_the_data_and_not_the_process(tmp_path):
    def keys():
        with h5py.File(tmp_path / "a.h5") as file:
            return source_key(Arrays(file["x"]), None, False), source_key(Arrays(file["small"]), None, False)

    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"], file["small"] = X, X[:5]
    os.utime(tmp_path / "a.h5", (0, 0))
    large, small = keys()
    assert small == source_key(Arrays(X[:5]), None, False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "getpid", lambda: 1)
        assert keys()[0] == large
    with h5py.File(tmp_path / "a.h5", "r+") as file:
        file["x"][0] = -1
    assert keys()[0] != large
    one, same, other = (source_key(Arrays(scipy.sparse.csr_array(X * n)), None, False) for n in (1, 1, 2))
    assert one == same != other


def test_zarr_is_read_by_row(tmp_path, monkeypatch):
    zarr = pytest.importorskip("zarr")
    monkeypatch.chdir(tmp_path)
    array = zarr.open_array("a.zarr", path="x", mode="w", shape=X.shape, chunks=(50, 80), dtype=X.dtype)
    array[:] = X
    source = Arrays(array, np.arange(300))
    monkeypatch.chdir("a.zarr")
    assert len(pickle.dumps(source)) < 10_000
    rows, numbers = epoch(source, shuffle=True)
    np.testing.assert_array_equal(rows, X[numbers], strict=True)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_npz_file_is_mapped_unless_it_is_compressed(tmp_path, monkeypatch, save):
    monkeypatch.setattr(array_rows, "_SMALL_NPZ_BYTES", 10_000)
    save(tmp_path / "a.npz", x=X, turned=np.asfortranarray(X), n=np.arange(300))
    with np.load(tmp_path / "a.npz") as file:
        source = Arrays(file)
        assert isinstance(array_rows.npz_member(file, "x"), np.memmap) == (save is np.savez)
    batch = epoch(source, shuffle=True)
    assert batch["x"].tolist() == batch["turned"].tolist() == X[batch["n"]].tolist()


@pytest.mark.parametrize("kind", [str, os.fsencode])
def test_workers_share_many_paths(kind):
    paths = [kind(f"photos/é/{number}.jpg") for number in range(20_000)]
    source = Arrays(paths)
    assert shipped_bytes(source) < 2000
    copy = pickle.loads(pickle.dumps(source, 5))
    assert [copy.sample(19_999, None), *copy.sample_many([7, 3, 7], None)] == [paths[n] for n in (19_999, 7, 3, 7)]
    assert epoch(source, workers=int(kind is str)).tolist() == list(map(os.fsencode, paths[:300]))


@pytest.mark.parametrize("library", ["zarr", "h5py"])
def test_a_group_gives_a_dict_of_its_arrays(tmp_path, library):
    module = pytest.importorskip(library)
    group = module.open_group(tmp_path / "a", mode="w") if library == "zarr" else module.File(tmp_path / "a", "w")
    group["x"], group["more/y"] = np.arange(3.0), np.arange(3)
    (batch,) = gl.Batches(Arrays(group), workers=0)
    assert batch["x"].tolist() == batch["more"]["y"].tolist() == [0, 1, 2]


def test_integers_that_become_floats_are_refused():
    table = pd.DataFrame({"id": [2**60 + 1, 2**60 + 2], "x": [0.5, 1e30]})
    for value in table, pd.Series([2**60 + 1, None], dtype="Int64"), [[2**60 + 1, 0.5]]:
        with pytest.raises(gl.SignatureError, match=r"cannot hold its integers.*dict\(table\)"):
            Arrays(value)
    assert epoch(Arrays(dict(table)))["id"].tolist() == table["id"].tolist()
    assert epoch(Arrays(table.assign(id=[1, 2]))).tolist() == [[1, 0.5], [2, 1e30]]
