"""The files that `formats.py` reads. Every record has a number, by which to check that it arrives once."""

import functools
import io
import json
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import cv2
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

FILES, ROWS_IN_A_GROUP, FEATURES = 8, 1000, 16


@functools.cache
def vocabulary() -> np.ndarray:
    rng, letters = np.random.default_rng(0), np.array(list("etaoinshr"))
    return np.array(["".join(letters[rng.integers(9, size=size)]) for size in rng.integers(2, 9, 2000)], object)


def records(numbers: range, length: int = 40) -> pa.Table:
    """Texts of about so many words, with some numbers."""
    rng, words = np.random.default_rng(numbers.start), vocabulary()
    sizes = rng.integers(length // 4, length * 7 // 4, len(numbers))
    texts = [" ".join(words[rng.integers(len(words), size=size)]) for size in sizes]
    features = rng.normal(size=(len(numbers), FEATURES)).round(4)
    return pa.table(
        {"id": np.array(numbers), "text": texts, "features": list(features), "label": np.array(numbers) % 5}
    )


def json_lines(table: pa.Table) -> bytes:
    return "".join(f"{json.dumps(row)}\n" for row in table.to_pylist()).encode()


def write_parquet(path: Path, tables: Iterable[pa.Table]) -> None:
    with pq.ParquetWriter(path, records(range(1)).schema) as writer:
        for table in tables:
            writer.write_table(table, ROWS_IN_A_GROUP)


def write_tfrecords(path: Path, table: pa.Table) -> None:
    import tensorflow as tf

    with tf.io.TFRecordWriter(str(path)) as writer:
        for row in table.to_pylist():
            features = {name: {"int64_list": {"value": [row[name]]}} for name in ("id", "label")}
            features["text"] = {"bytes_list": {"value": [row["text"].encode()]}}
            features["features"] = {"float_list": {"value": row["features"]}}
            writer.write(tf.train.Example(features={"feature": features}).SerializeToString())


def write_many(path: Path, count: int) -> None:
    """One file of so many short records, with a label to split by."""
    if path.suffix == ".parquet":
        numbers = np.arange(count)
        pq.write_table(pa.table({"id": numbers, "label": numbers % 5}), path)
    else:
        with path.open("w") as file:
            file.writelines(f'{{"id": {number}, "label": {number % 5}}}\n' for number in range(count))


def photos() -> Iterator[bytes]:
    """Of ImageNet's usual size, without end."""
    rng, made = np.random.default_rng(0), []
    for _ in range(32):
        shapes = cv2.resize(rng.uniform(30, 225, (12, 16, 3)), (500, 375), interpolation=cv2.INTER_CUBIC)
        pixels = np.clip(shapes + rng.normal(0, 5, shapes.shape), 0, 255).astype(np.uint8)
        made.append(cv2.imencode(".jpg", pixels)[1].tobytes())
    while True:
        yield from made


def write_shard(path: Path, numbers: Iterable[int], jpegs: Iterator[bytes]) -> None:
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as shard:
        for number, jpeg in zip(numbers, jpegs):
            for extension, data in ("cls", b"%d" % number), ("jpg", jpeg):
                (member := tarfile.TarInfo(f"{number:07}.{extension}")).size = len(data)
                shard.addfile(member, io.BytesIO(data))


def write_parts(folder: Path, suffix: str, count: int) -> None:
    """Several files, as the peers give each worker whole ones."""
    jpegs = photos()
    for part in range(FILES):
        path, numbers = folder / f"{part}.{suffix}", range(part * count // FILES, (part + 1) * count // FILES)
        if suffix == "tar":
            write_shard(path, numbers, jpegs)
        elif suffix == "tfrecord":
            write_tfrecords(path, records(numbers))
        elif suffix == "parquet":
            write_parquet(path, [records(numbers)])
        else:
            path.write_bytes(json_lines(records(numbers)))


def write_large(path: Path, size: int) -> None:
    """One file of about so many bytes, whose records repeat."""
    if path.suffix == ".tar":
        jpegs = photos()
        write_shard(path, range(size // len(next(jpegs))), jpegs)
    elif path.suffix == ".parquet":
        write_parquet(path, [table := records(range(ROWS_IN_A_GROUP), length=600)])
        write_parquet(path, [table] * max(1, size // path.stat().st_size))
    else:
        lines = json_lines(records(range(ROWS_IN_A_GROUP), length=600))
        with path.open("wb") as file:
            file.writelines([lines] * max(1, size // len(lines)))
