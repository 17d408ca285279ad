from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import genloader as gl

torch = pytest.importorskip("torch")


@pytest.mark.parametrize(
    ("value", "advice"),
    [
        ([1, 2], "FromIndexable(dataset, signature)"),
        (["a.csv", "b.csv"], "FromIndexable(dataset, signature)"),
        (torch.utils.data.TensorDataset(torch.ones(2)), "FromIndexable(dataset, signature)"),
        (torch.utils.data.DataLoader([1]), "FromIndexable(loader.dataset, signature)"),
        (torch.utils.data.ChainDataset([]), "FromGenerator(lambda: iter(dataset), signature)"),
        (type("WebDataset", (torch.utils.data.ChainDataset,), {"__module__": "webdataset"})([]), "TarShards(urls)"),
        (pd.DataFrame({"a": [1]}), "Manifest(table)"),
        (pa.table({"a": [1]}), "FromIndexable(table.to_pylist(), signature)"),
        (np.ones(3), "Arrays(array)"),
        ((np.ones(3), np.ones(3)), "Arrays(x, y)"),
        ({"x": [1]}, "Arrays(columns)"),
        ((n for n in range(2)), "FromGenerator(function, signature)"),
        ("v1.2/train.JSONL", "JsonLines(paths, signature)"),
        (["a.jsonl.gz", "b.jsonl.gz"], "JsonLines(paths, signature)"),
        (Path("data/*.parquet"), "Parquet(paths)"),
        ("memory://shards/{000..099}.tar", "TarShards(paths)"),
        ("shard.tar.gz", "TarShards(paths)"),
        ("book.txt", "TextLines(paths)"),
        ("list.csv", "Manifest(path)"),
        (".", "ImageFolder(root)"),
        ("digits.yaml", "Loader.from_config(path)"),
        (gl.Source, "Add ()."),
        (3, "Subclass Source"),
        ("no such thing", "Subclass Source"),
    ],
)
def test_what_is_no_source_is_told_its_wrapper(value, advice):
    with pytest.raises(TypeError, match="Expected a Source") as caught:
        gl.Batches(value)
    assert advice in str(caught.value)
