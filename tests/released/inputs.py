"""Small inputs for the built-ins.

They are made with whole numbers and written without compression, so that every machine and library version gives
the same values and the same file sizes, which cache entries record.
"""

import gzip
import io
import json
import os
import struct
import tarfile
import wave
import zlib
from pathlib import Path

import numpy as np

_MODIFIED_NS = 1_700_000_000 * 10**9


def image(number, height=8, width=10):
    """Smooth, so that OpenCV's versions, which round positions differently, give nearly the same pixels."""
    y, x = np.mgrid[:height, :width]
    planes = 9 * x + 5 * y, 130 - 4 * x - 8 * y + x * y // 2, (x - 4) ** 2 + 2 * (y - 3) ** 2
    return (np.dstack(planes) + 13 * number).astype("uint8")


def mask(number, height=8, width=10):
    y, x = np.mgrid[:height, :width]
    return ((x + number) // 4 + 3 * (y // 3)).astype("int32")


def noise(number, *shape):
    """16-bit values."""
    steps = np.arange(np.prod(shape), dtype="int64") + 101 * number + 7
    return (steps**3 * 7919 % 20011 - 10005).astype("int16").reshape(shape)


def _png(pixels):
    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    colour = 0 if pixels.ndim == 2 else {3: 2, 4: 6}[pixels.shape[2]]
    header = struct.pack(">IIBBBBB", pixels.shape[1], pixels.shape[0], 8 * pixels.itemsize, colour, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in pixels), level=0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR" + header) + chunk(b"IDAT" + rows) + chunk(b"IEND")


def _table(header, rows, separator=","):
    return "".join(separator.join(map(str, row)) + "\n" for row in [header, *rows])


def _contents():
    yield "images/cat/a.png", _png(image(0))
    yield "images/cat/more/b.ppm", b"P6 9 7 255\n" + image(1, 7, 9).tobytes()
    yield "images/dog/c.PNG", _png(np.dstack([image(2), image(0)[..., 0]]))
    yield "images/dog/d.png", _png((image(3, 9, 8)[..., 0].astype(int) * 257).astype(">u2"))
    for number, size in enumerate([(8, 10), (7, 9), (8, 10), (9, 8)]):
        yield f"masks/{number}.png", _png(mask(number, *size).astype("uint8"))
    for number, name in enumerate(["run/a", "run/b", "walk/c"]):
        rows = (noise(number, 12 + 3 * number, 3) / 8).tolist()
        yield f"signals/{name}.csv", _table("xyz", rows).encode()
        yield f"gaps/{name}.tsv", _table("xéz", [*rows[:3], [1, "NA", 2]], "\t").encode("cp1252")
    reads = ["ACGTTGCA", "ggatcCAT", "TTNACGRA", "CATGCATG", "AAACCCGT"]
    fasta = "".join(f">r{number} read\n{read[:5]}\n{read[5 : 8 - number % 3]}\n" for number, read in enumerate(reads))
    fastq = "".join(f"@r{number}\n{read}\n+\n{'I' * len(read)}\n" for number, read in enumerate(reads))
    yield "reads.fasta", fasta.encode()
    yield "reads.fastq.gz", gzip.compress(fastq.encode(), compresslevel=0, mtime=0)
    yield "sites.csv", _table(["name", "sequence", "label"], zip("abcde", reads, ["ei", "ie", "n"] * 2)).encode()
    yield "other.csv", _table(["dna", "kind"], zip(reads, ["é", "b"] * 3)).encode("cp1252")
    images = "images/cat/a.png", "images/cat/more/b.ppm", "images/dog/c.PNG", "images/dog/d.png"
    rows = [(path, f"masks/{n}.png", path[7:10], n / 4, n * 3) for n, path in enumerate(images)]
    yield "photos.csv", _table(["image", "mask", "label", "age", "weight"], rows).encode()
    rows = [(f"sounds/{name}.wav", "éb"[n % 2], n, n / 2) for n, name in enumerate(["no/0", "no/1", "yes/2"])]
    yield "ids.txt", b"0,a b\n1,c\n2,\n3,b c\n"
    yield "clips.csv", _table(["audio", "speaker", "x", "y"], rows).encode("cp1252")


def _records():
    yield "rows.jsonl", "".join(f'{{"n": {n}, "t": "{"é" * 9000 * n}"}}\n' for n in range(5)).encode()
    yield "rows.parquet", (Path(__file__).parents[1] / "sources/written_by_peers/datasets.parquet").read_bytes()
    yield "shard.tar", _shard()
    yield "numbers.tfrecord", (Path(__file__).parents[1] / "sources/written_by_peers/tensorflow.tfrecord").read_bytes()
    for number in range(4):
        yield f"scenes/{number}.png", _png(image(number, *[(8, 10), (7, 9), (8, 10), (9, 8)][number]))
    objects = [{"id": n, "image_id": n % 3, "category_id": 7 - n % 2, "bbox": [n, 1, 2.5, n]} for n in range(6)]
    images = [{"id": number, "file_name": f"{number}.png"} for number in range(4)]
    categories = [{"id": 7, "name": "cat"}, {"id": 6, "name": "dog"}]
    yield "coco.json", json.dumps({"images": images, "annotations": objects, "categories": categories}).encode()


def _media():
    for number in range(3):
        yield f"videos/{['down', 'up'][number % 2]}/{number}.avi", _video(number)
        yield f"scans/{number}.nii", _nifti(noise(number, 3, 4, 5))
        yield f"organs/{number}_mask.nii", _nifti(noise(number, 3, 4, 5) % 3)
        yield f"voc/images/{number}.png", _png(image(number))
        yield f"voc/labels/{number}.txt", f"{number % 2} 0.5 0.25 0.{number + 1} 0.5\n".encode()
        box = f"<bndbox><xmin>{number + 1}</xmin><ymin>2</ymin><xmax>7</xmax><ymax>5</ymax></bndbox>"
        one = f"<object><name>{['cat', 'dog'][number % 2]}</name>{box}</object>"
        yield f"voc/annotations/{number}.xml", f"<annotation>{one}</annotation>".encode()
    yield "voc/ImageSets/Main/val.txt", b"2\n1\n"
    yield "yolo.yaml", b"path: voc\ntrain: images\nval: [images]\nnames: [cat, dog]\n"
    shapes = [{"segmentation": [[n, 1, 8, 2, 4, 6]], "keypoints": [n, 1, 2, 0, 0, 0]} for n in range(3)]
    objects = [{"id": n, "image_id": n % 2, "category_id": 1, "bbox": [n, 1, 8 - n, 5], **shapes[n]} for n in range(3)]
    images = [{"id": number, "file_name": f"{number}.png"} for number in range(3)]
    categories = [{"id": 1, "name": "kite", "keypoints": ["nose", "tail"]}]
    yield "shapes.json", json.dumps({"images": images, "annotations": objects, "categories": categories}).encode()


def _video(number):
    """Its frames are PNG files, which every decoder reads alike."""
    import av

    with av.open(file := io.BytesIO(), "w", "avi") as container:
        stream = container.add_stream("png", 4, height=8, width=10, pix_fmt="rgb24")
        for frame in range(6):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image(number + frame), "rgb24")))
        container.mux(stream.encode())
    return file.getvalue()


def _nifti(values):
    import nibabel

    return nibabel.Nifti1Image(values, np.diag([-1, 2, 1, 1])).to_bytes()


def _shard():
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for number in range(4):
            with wave.open(sound := io.BytesIO(), "wb") as writer:
                writer.setparams((1, 2, 8000, 0, "NONE", ""))
                writer.writeframes(noise(number, 150).tobytes())
            for extension, data in {"png": _png(image(number)), "wav": sound.getvalue(), "cls": b"%d" % number}.items():
                (member := tarfile.TarInfo(f"{number}.{extension}")).size = len(data)
                archive.addfile(member, io.BytesIO(data))
    return file.getvalue()


def write_files(folder):
    def place(name):
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    for name, content in [*_contents(), *_records(), *_media()]:
        place(name).write_bytes(content)
    for number, name in enumerate(["no", "no", "yes", "yes"]):
        with wave.open(str(place(f"sounds/{name}/{number}.wav")), "wb") as sound:
            channels = 1 + number % 2
            sound.setparams((channels, 2, 8000, 0, "NONE", ""))
            sound.writeframes(noise(number, 150 + 130 * number, channels).tobytes())
    np.save(place("signals/walk/d.npy"), noise(3, 14, 3) / 8)
    np.save(place("rows.npy"), noise(0, 5, 3))
    for path in Path(folder).rglob("*"):
        os.utime(path, ns=(_MODIFIED_NS, _MODIFIED_NS))
