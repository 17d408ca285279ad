"""Cuts each (3712, 128, 6) array of some TFRecord files into 29 windows, and batches them as (5, 128, 128, 6).

FOLDER holds *.tfrecord files. Each record is a tf.train.Example whose feature "array" is the bytes of an int16 array.
"""

import argparse
from pathlib import Path

import numpy as np
import tensorflow as tf

import genloader as gl
from genloader.sources import FromDataset
from genloader.transforms import Window

SHAPE = 3712, 128, 6


def write_random_arrays(path, count):
    rng = np.random.default_rng(0)
    with tf.io.TFRecordWriter(str(path)) as writer:
        for _ in range(count):
            example = tf.train.Example()
            example.features.feature["array"].bytes_list.value.append(rng.integers(-999, 999, SHAPE, "int16").tobytes())
            writer.write(example.SerializeToString())


def parse(record):
    features = tf.io.parse_single_example(record, {"array": tf.io.FixedLenFeature((), tf.string)})
    return tf.reshape(tf.io.decode_raw(features["array"], tf.int16), SHAPE)


def make_loader(paths):
    arrays = tf.data.TFRecordDataset([str(path) for path in paths]).map(parse)
    return gl.Loader(FromDataset(arrays).pipe(Window(128)), batch_size=5, drop_remainder=True)


def main(folder, generate):
    paths = sorted(folder.glob("*.tfrecord"))
    if not paths and not generate:
        raise SystemExit(f"{folder} has no *.tfrecord files. Add --generate to write one.")
    if not paths:
        folder.mkdir(parents=True, exist_ok=True)
        paths = [folder / "random.tfrecord"]
        write_random_arrays(paths[0], count=5)
    loader = make_loader(paths)
    peaks = [int(tf.reduce_max(batch)) for batch in loader]
    print(f"{len(peaks)} batches of {loader.element_spec.shape}, with values up to {max(peaks)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--generate", action="store_true", help="write a file of random arrays if FOLDER has none")
    main(**vars(parser.parse_args()))
