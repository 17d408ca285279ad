import keras
import numpy as np
import pytest
import scipy.fft
import scipy.integrate
import soundfile
import tensorflow as tf
from support import INT, flat

import genloader as gl
from genloader.sources import FromDataset

RNG = np.random.default_rng(0)


def whole(source, batch_size=32):
    return tf.nest.map_structure(lambda *parts: np.concatenate(parts), *gl.Loader(source, batch_size, workers=2))


def test_scipy_on_keras_windows():
    x, y = RNG.random((100, 5)), np.arange(100)
    windows = keras.utils.timeseries_dataset_from_array(x, y, 10, sequence_stride=3, batch_size=None)

    def areas(window, label):
        return np.apply_along_axis(scipy.integrate.trapezoid, 0, window), label

    features, labels = whole(FromDataset(windows).pipe(gl.Map(areas, (gl.Field((5,), "float64"), INT))))
    np.testing.assert_allclose(features, [x[n : n + 10].sum(0) - (x[n] + x[n + 9]) / 2 for n in range(0, 91, 3)])
    assert labels.tolist() == list(range(0, 91, 3))


def test_windows_of_tfrecord_elements(tmp_path):
    data = RNG.integers(-99, 99, (3, 3712, 128, 6), dtype=np.int16)
    with tf.io.TFRecordWriter(str(tmp_path / "a.tfrecord")) as writer:
        for element in data:
            writer.write(element.tobytes())
    records = tf.data.TFRecordDataset(tmp_path / "a.tfrecord").map(
        lambda raw: tf.reshape(tf.io.decode_raw(raw, tf.int16), (3712, 128, 6))
    )
    source = FromDataset(records).pipe(
        gl.FlatMap(lambda element: np.split(element, 29), gl.Field((128, 128, 6), "int16"))
    )
    np.testing.assert_array_equal(whole(source, 5), data.reshape(87, 128, 128, 6))


def test_numpy_mfcc_of_wav_paths(tmp_path):
    paths = [str(tmp_path / f"é{n}.wav") for n in range(5)]
    for path in paths:
        soundfile.write(path, RNG.uniform(-1, 1, 800), 8000)

    def mfcc(path):
        frames = soundfile.read(path.decode())[0].reshape(4, 200)
        return scipy.fft.dct(np.log(abs(np.fft.rfft(frames))))[:, :13]

    source = FromDataset(tf.data.Dataset.from_tensor_slices(paths)).pipe(gl.Map(mfcc, gl.Field((None, 13), "float64")))
    np.testing.assert_allclose(whole(source), [mfcc(path.encode()) for path in paths])


def test_the_users_own_one_hot():
    codes = RNG.integers(0, 4, (3000, 250))
    reads = [bytes(row) for row in np.frombuffer(b"ACGT", np.uint8)[codes]]

    def one_hot(read, label):
        return (np.frombuffer(read, np.uint8)[:, None] == list(b"ACGT")).ravel(), label

    source = FromDataset(tf.data.Dataset.from_tensor_slices((reads, np.arange(3000))))
    encoded, labels = whole(source.pipe(gl.Map(one_hot, (gl.Field((1000,), "float32"), INT))))
    np.testing.assert_array_equal(encoded, np.eye(4)[codes].reshape(3000, 1000))
    assert labels.tolist() == list(range(3000))
    assert len(gl.Batches(source, 100)) == 30


def test_dicts_of_free_shapes():
    dataset = tf.data.Dataset.range(4).map(lambda n: {"z": tf.fill([n, 2], n), "a": (tf.fill([n], "x"), n > 1)})
    samples = list(gl.Batches(FromDataset(dataset), None, workers=0))
    assert [(s["z"].tolist(), s["a"][0].tolist(), s["a"][1]) for s in samples] == [
        ([[n, n]] * n, [b"x"] * n, n > 1) for n in range(4)
    ]


def test_several_loaders_over_datasets_do_not_starve_tensorflows_threads():
    dataset = tf.data.Dataset.range(100).map(lambda n: n + 1, num_parallel_calls=2)
    loaders = tuple(gl.Loader(FromDataset(dataset), 10, workers=n % 2, backend="threads") for n in range(6))
    assert flat(tf.data.Dataset.zip(loaders).map(lambda *parts: sum(parts))) == list(range(6, 606, 6))


def test_what_has_no_numpy_form_is_refused():
    with pytest.raises(gl.SignatureError, match="dense"):
        FromDataset(tf.data.Dataset.from_tensors(tf.ragged.constant([[1], [2, 3]])))


def test_the_batches_before_a_failing_element_arrive():
    dataset, seen = tf.data.Dataset.range(2000).map(lambda n: n + 0 * (1 // (n - 1500))), []
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"items\(\) of FromDataset"):
        seen.extend(gl.Batches(FromDataset(dataset), 10, workers=0))
    assert flat(seen) == list(range(1500))
