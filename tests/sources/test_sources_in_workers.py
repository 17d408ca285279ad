import numpy as np
import pytest
import soundfile
from PIL import Image

import genloader as gl
from genloader.sources import AudioFolder, ImageFolder, Manifest, Sequences, SignalFolder

WRITERS = {
    ImageFolder: (".png", lambda path, n: Image.new("L", (4, 4), n).save(path)),
    AudioFolder: (".wav", lambda path, n: soundfile.write(path, np.full(80, float(n)), 8000, "FLOAT")),
    SignalFolder: (".csv", lambda path, n: path.write_text(f"x,y\n{n},{n}\n")),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_only_the_broken_file_is_skipped(tmp_path, kind):
    suffix, save = WRITERS[kind]
    for n in range(6):
        (tmp_path / "ab"[n // 3]).mkdir(exist_ok=True)
        save(tmp_path / "ab"[n // 3] / f"{n}{suffix}", n)
    broken = tmp_path / "a" / f"0{suffix}"
    broken.write_bytes(broken.read_bytes()[:-3] if suffix == ".csv" else broken.read_bytes()[:44])
    with gl.Batches(kind(tmp_path), 8, workers=2, on_error="skip") as batches:
        with pytest.warns(gl.GenloaderWarning):
            [(data, labels)] = list(batches)
        assert [sample.max() for sample in data] == [1, 2, 3, 4, 5]
        assert labels.tolist() == [0, 0, 1, 1, 1]
        assert len(batches.skipped) == 1
        assert broken.name in str(batches.skipped)


def test_a_manifest_is_split_by_a_column(tmp_path, write):
    for n in range(8):
        Image.new("L", (2, 2), n).save(tmp_path / f"{n}.png")
    path = write("list.csv", "image,label,Owner\n" + "".join(f"{n}.png,{n % 2},o{n // 4}\n" for n in range(8)))
    seen = []
    for part in gl.split(Manifest(path), {"train": 0.5, "test": 0.5}, group="owner").values():
        with gl.Batches(part, 8, workers=1) as batches:
            [(images, labels)] = list(batches)
        assert (images[:, 0, 0, 0] % 2).tolist() == labels.tolist()
        seen.append(sorted(images[:, 0, 0, 0]))
    assert sorted(seen) == [[0, 1, 2, 3], [4, 5, 6, 7]]


@pytest.mark.parametrize("stream", [False, True])
def test_shuffled_sequences_arrive_once_each_epoch(write, stream):
    sequences = [b"A" * n for n in range(1, 41)]
    source = Sequences(write("a.fa", b"".join(b">r\n%b\n" % sequence for sequence in sequences)), stream=stream)
    with gl.Batches(source, 16, shuffle=True, workers=2) as batches:
        first, second = (np.concatenate(list(batches)).tolist() for _ in range(2))
    assert first != second
    assert sorted(first) == sorted(second) == sequences
