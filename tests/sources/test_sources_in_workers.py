import contextlib
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image
from sources.foreign_datasets import ROW, Noisy, Shuffling
from support import frozen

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


@pytest.fixture
def listed(tmp_path):
    """Writes a number of files for each source, and gives sources that name them by relative paths."""

    def listed(count, value=0):
        for suffix, save in WRITERS.values():
            for n in range(count):
                save(Path(f"{n}{suffix}"), value)
        Path("list.txt").write_text("image,audio\n" + "".join(f"{n}.png,{n}.wav\n" for n in range(count)))
        Path("a.fa").write_text(f">r\n{'AC'[value]}\n" * count)
        streamed = Sequences("a.fa", stream=True)
        return [*(kind(".") for kind in WRITERS), Manifest("list.txt"), Sequences("a.fa"), streamed]

    with contextlib.chdir(tmp_path):
        yield listed


def test_relative_paths_keep_their_files_after_a_change_of_folder(listed):
    def epochs():
        return [list(gl.Batches(source, workers=0)) for source in sources]

    for name in "ab":
        os.mkdir(name)
    os.chdir("a")
    sources = listed(2)
    expected = epochs()
    os.chdir("../b")
    listed(3, value=1)
    np.testing.assert_equal(epochs(), expected)


def test_no_source_takes_its_items_to_the_workers(listed):
    def sizes(count):
        sources = listed(count)
        assert {len(list(source.items())) for source in sources} == {count}
        return [len(pickle.dumps(source)) for source in sources]

    assert sizes(2) == sizes(20)


@pytest.mark.parametrize(
    "make", [lambda: gl.sources.FromIndexable(Noisy(), ROW), lambda: gl.sources.FromPyDataset(Shuffling(), ROW)]
)
def test_a_wrapped_dataset_gives_the_same_on_any_workers_and_resumes_from_every_batch(make):
    def rest(batches):
        return [(frozen([batch]), batches.state_dict()) for _ in range(3) for batch in batches]

    options = {"batch_size": 3, "shuffle": True, "shuffle_buffer": 6, "seed": 4}
    with gl.Batches(make(), workers=0, **options) as batches:
        expected = rest(batches)
    with gl.Batches(make(), workers=2, **options) as in_workers:
        assert rest(in_workers) == expected
        for done, (_, state) in enumerate(expected[:-1], 1):
            for batches in gl.Batches(make(), workers=0, **options), in_workers:
                batches.load_state_dict(state)
                assert rest(batches)[: len(expected) - done] == expected[done:]
