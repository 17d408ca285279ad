"""Wrote the files beside it, with datasets 5.2.0, webdataset 1.0.2 and TensorFlow 2.22, under `tests/isolation.py`.

The pins of `tests/released` hold the size of datasets.parquet, so keep that file as it is.
"""

import os
from pathlib import Path

import datasets
import numpy as np
import tensorflow as tf
import webdataset
from PIL import Image

os.chdir(Path(__file__).parent)
images = [Image.new("RGB", (3 + n, 2), (n, 2 * n, 3 * n)) for n in range(3)]
rows = {
    "text": ["a", "é/\N{LINE SEPARATOR}", "two\nlines"],
    "tokens": [[1, 2], [], [3]],
    "label": [0, 1, 0],
    "objects": [[{"box": [0.5, 1, 2, 3], "kind": 4}], [], [{"box": [0, 0, 1, 1], "kind": 5}] * 2],
    "grid": [[[n, 1], [2, 3]] for n in range(3)],
}
features = {
    "text": datasets.Value("string"),
    "tokens": datasets.List(datasets.Value("int32")),
    "label": datasets.ClassLabel(names=["no", "yes"]),
    "objects": datasets.List({"box": datasets.List(datasets.Value("float32"), 4), "kind": datasets.Value("int64")}),
    "grid": datasets.Array2D((2, 2), "uint8"),
}
datasets.Dataset.from_dict(rows, datasets.Features(features)).remove_columns("grid").to_json("datasets.jsonl")
with_images = datasets.Dataset.from_dict(
    rows | {"image": images}, datasets.Features(features | {"image": datasets.Image()})
)
with_images.to_parquet("datasets.parquet", batch_size=2)

with webdataset.TarWriter("webdataset.tar.gz") as shard:
    for n, image in enumerate(images):
        mask = np.full((2, 3 + n), n, "uint8")
        shard.write({"__key__": f"v1.0/é{n}", "png": image, "seg.png": mask, "cls": n, "json": {"n": n}})

with tf.io.TFRecordWriter("tensorflow.tfrecord") as writer:
    for n in range(7):
        example = tf.train.Example(features={"feature": {"n": {"int64_list": {"value": [50 * n]}}}})
        writer.write(example.SerializeToString())
