"""A checkpoint, or a state that is taken under TensorFlow, fits its data or is refused."""

import errno
import os

import keras
import numpy as np
import pytest
import tensorflow as tf
from models import StepCounter, classifier

import genloader as gl
from genloader.sources import Arrays, FromDataset

X = np.random.default_rng(0).random((16, 4), np.float32)


def loader(label=0, **options):
    return gl.Loader(Arrays(X, np.full(16, label)), 4, workers=0, **options)


def crashed(folder, data, **arguments):
    """Leaves a checkpoint from the middle of epoch 1."""
    model = classifier()
    crash = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda *_, **__: 1 / (6 - model.optimizer.iterations.numpy().item())
    )
    with pytest.raises(ZeroDivisionError):
        gl.fit(model, data, folder, 1, epochs=3, callbacks=[crash], verbose=0, **arguments)


def resumed_steps(folder, data, model=None, **arguments):
    gl.fit(model or classifier(), data, folder, epochs=3, callbacks=[counter := StepCounter()], verbose=0, **arguments)
    return counter.steps


def test_corrected_data_is_refused_until_strict_is_false(tmp_path):
    crashed(tmp_path, loader())
    with pytest.raises(ValueError, match=r"arrays have changed.*strict=False") as refusal:
        resumed_steps(tmp_path, loader(1))
    assert str(tmp_path) in str(refusal.value)
    assert resumed_steps(tmp_path, loader(1), model := classifier(), strict=False) == [4, 4]
    assert model.optimizer.iterations == 6 + 8


def from_dataset(labels):
    noisy = tf.data.Dataset.from_tensor_slices((X, labels)).map(lambda x, y: (x + tf.random.uniform(()), y))
    return gl.Loader(FromDataset(noisy.shuffle(16)), 4, workers=0)


def test_a_finished_checkpoint_refuses_a_dataset_whose_last_label_was_corrected(tmp_path):
    labels = np.zeros(16, int)
    resumed_steps(tmp_path, from_dataset(labels))
    labels[-1] = 1
    with pytest.raises(ValueError, match=r"arrays have changed.*strict=False"):
        resumed_steps(tmp_path, from_dataset(labels))


def test_a_finished_checkpoint_fits_the_same_dataset_though_it_draws_and_shuffles(tmp_path):
    resumed_steps(tmp_path, from_dataset(np.zeros(16, int)))
    assert resumed_steps(tmp_path, from_dataset(np.zeros(16, int))) == []


def test_a_state_fits_a_dataset_from_a_directory_that_is_listed_in_another_order(tmp_path):
    for number in range(8):
        (folder := tmp_path / str(number % 2)).mkdir(exist_ok=True)
        (folder / f"{number}.txt").write_text(str(number))
    datasets = (keras.utils.text_dataset_from_directory(tmp_path, batch_size=None, seed=seed) for seed in (1, 2))
    first, second = (gl.Batches(FromDataset(dataset), 8, workers=0) for dataset in datasets)
    second.load_state_dict(first.state_dict())
    assert sorted(next(iter(second))[0]) == [b"%d" % number for number in range(8)]


def test_a_checkpoint_that_fits_resumes_exactly_though_strict_is_false(tmp_path):
    crashed(tmp_path, loader())
    assert resumed_steps(tmp_path, loader(), strict=False) == [2, 4]


def test_other_metrics_within_an_epoch_are_refused_until_strict_is_false(tmp_path):
    crashed(tmp_path, loader())
    model = keras.Sequential([keras.Input((4,)), *classifier().layers])
    model.compile(keras.optimizers.Adam(0.05), "sparse_categorical_crossentropy")
    with pytest.raises(ValueError, match=r"other metrics.*strict=False"):
        resumed_steps(tmp_path, loader(), model)
    assert resumed_steps(tmp_path, loader(), model, strict=False) == [4, 4]


def test_a_checkpoint_settles_the_order_unless_the_fit_states_another(tmp_path):
    crashed(tmp_path, loader(shuffle=False))
    with pytest.raises(ValueError, match="shuffle=False gives the state's order"):
        resumed_steps(tmp_path, loader(), shuffle=True)
    assert resumed_steps(tmp_path, data := loader()) == [2, 4]
    assert data.state_dict()["loader"]["shuffle"] is False


def test_a_loader_is_in_order_after_it_has_resumed_a_shuffled_run(tmp_path):
    crashed(tmp_path, loader())
    resumed_steps(tmp_path, data := loader())
    np.testing.assert_array_equal(np.concatenate([x for x, _ in data]), X)


def test_two_runs_cannot_share_a_folder(tmp_path):
    second = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_, **__: gl.fit(classifier(), loader(), tmp_path))
    with pytest.raises(ValueError, match="Another run is using"):
        gl.fit(classifier(), loader(), tmp_path, callbacks=[second], verbose=0)
    assert resumed_steps(tmp_path, loader()) == [4, 4, 4]


def test_a_failed_save_names_the_folder_and_leaves_nothing(tmp_path, monkeypatch):
    def fill_disk(file, *arrays):
        file.write(b"PK")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(np, "savez", fill_disk)
    with pytest.raises(OSError, match="No space left") as failure:
        gl.fit(classifier(), loader(), tmp_path, verbose=0)
    assert (str(tmp_path) in str(failure.value), failure.value.errno, os.listdir(tmp_path)) == (True, errno.ENOSPC, [])


def test_a_state_behind_a_prefetch_is_refused_until_the_loop_ends():
    data = loader()
    for _ in data.prefetch(8):
        with pytest.raises(ValueError, match="read ahead"):
            data.state_dict()
    assert [data.state_dict()[key] for key in ("epoch", "batch")] == [1, 0]


def test_a_state_in_a_graph_is_refused_until_the_epoch_is_set():
    data = loader()
    tf.function(lambda batches: next(batches))(iter(data))
    with pytest.raises(ValueError, match="set_epoch"):
        data.state_dict()
    data.set_epoch(1)
    assert data.state_dict()["epoch"] == 1


def test_a_state_between_keras_epochs_is_right_behind_a_prefetch():
    data, states = loader(), []
    saves = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_, **__: states.append(data.state_dict()))
    classifier().fit(data, class_weight={0: 2.0}, epochs=2, callbacks=[saves], shuffle=False, verbose=0)
    assert [(state["epoch"], state["batch"]) for state in states] == [(1, 0), (2, 0)]


def test_resuming_a_dataset_that_shuffles_itself_loses_no_record(tmp_path):
    for number in range(40):
        (tmp_path / f"{number}.txt").write_text("".join(f"{number}-{line}\n" for line in range(5)))

    def batches():
        files = tf.data.Dataset.list_files(str(tmp_path / "*.txt"))
        return gl.Batches(FromDataset(files.flat_map(tf.data.TextLineDataset)), 10, workers=0)

    state = [first.state_dict() for first in [batches()] for _ in first][4]
    with pytest.raises(ValueError, match=r"shuffles itself.*strict=False"):
        batches().load_state_dict(state)
    (third := batches()).load_state_dict(state, strict=False)
    assert len(set(np.concatenate(list(third)))) == 200
