import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from models import LOOKS, StepCounter, classifier, on_tensorflow
from support import KILLED, Pairs, run_script

import genloader as gl


def values(model):
    return [variable.numpy().tolist() for variable in (*model.variables, *model.optimizer.variables)]


def loader(source=None, **options):
    return gl.Loader(source or Pairs(), 8, **{"shuffle": True, "workers": 0} | options)


@pytest.mark.slow
def test_a_killed_run_ends_with_the_weights_of_an_unbroken_one(tmp_path):
    code = """
        import os, keras, genloader as gl
        from models import classifier
        from support import Pairs
        model = classifier()

        class Kill(keras.callbacks.Callback):
            def on_train_batch_end(self, batch, logs):
                if self.model.optimizer.iterations == 22:
                    os.kill(os.getpid(), 9)

        loader = gl.Loader(Pairs(), 8, shuffle=True, workers=2)
        gl.fit(model, loader, checkpoint="saved", save_every=4, epochs=3, callbacks=[Kill()])
    """
    run_script(tmp_path, code, status=KILLED)
    resumed, counter = classifier(), StepCounter()
    gl.fit(resumed, loader(workers=1), checkpoint=tmp_path / "saved", save_every=4, epochs=3, callbacks=[counter])
    # Keras' own fit makes more iterators, and on torch each takes a draw from the generator that Dropout uses.
    fit = gl.fit if keras.backend.backend() == "torch" else keras.Model.fit
    fit(unbroken := classifier(), loader(), epochs=3, verbose=0, shuffle=False)
    assert counter.steps == [6, 13]
    assert values(resumed) == values(unbroken)


def test_a_packed_mix_resumes_through_fit(tmp_path):
    def run(folder, *callbacks):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.layers.Embedding(9, 4), keras.layers.Dense(9)])
        model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True), run_eagerly=True)
        texts = [gl.sources.Arrays({"tokens": [np.arange(1 + n % 8) for n in range(size)]}) for size in (12, 5)]
        pair = gl.Map(lambda batch: (batch["tokens"], batch["positions"]), (gl.Field((8,), "int64"),) * 2)
        data = gl.Loader(gl.mix(texts, unit="sample"), 4, shuffle=True, pack=8, batch_transforms=[pair], workers=0)
        gl.fit(model, data, tmp_path / folder, 1, epochs=2, verbose=0, callbacks=callbacks)
        return values(model)

    with pytest.raises(ZeroDivisionError):
        run("broken", Crash(5))
    assert run("broken") == run("whole")


class Crash(keras.callbacks.Callback):
    def __init__(self, step):
        super().__init__()
        self.step = step

    def on_train_batch_begin(self, batch, logs=None):
        if self.model.optimizer.iterations >= self.step:
            raise ZeroDivisionError


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "model_arguments", "step"),
    [
        (Pairs(), {"is_built": False}, 17),
        (Pairs(), {"steps_per_execution": 3}, 17),
        (Pairs().pipe(gl.Filter(lambda x, y: True)), {}, 13),  # saved at an epoch's last batch, not known to be so
    ],
)
def test_resuming_with_a_schedule_and_validation(source, model_arguments, step, tmp_path):
    def run(*callbacks, **arguments):
        model = classifier(**model_arguments)
        schedule = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.5)
        history = gl.fit(
            model, loader(source), epochs=3, validation_data=loader(), callbacks=[schedule, *callbacks], **arguments
        )
        return values(model), history.history["val_loss"][-1]

    with pytest.raises(ZeroDivisionError):
        run(Crash(step), checkpoint=tmp_path, save_every=1)
    assert run(checkpoint=tmp_path, save_every=1) == run()


def test_a_finished_or_stopped_run_does_not_train_again(tmp_path):
    stop = keras.callbacks.EarlyStopping("loss", min_delta=100, restore_best_weights=True)
    for folder, callbacks in ("finished", []), ("stopped", [stop]):
        first, second, counter = classifier(), classifier(), StepCounter()
        gl.fit(first, loader(), tmp_path / folder, epochs=3, callbacks=callbacks, verbose=0)
        assert gl.fit(second, loader(), tmp_path / folder, epochs=3, callbacks=[counter]).history == {}
        assert counter.steps == []
        assert values(second) == values(first)


def test_callbacks_see_the_state_after_the_trained_step():
    data, seen = loader(workers=1), []
    watch = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: seen.append(data.state_dict()["batch"]))
    gl.fit(classifier(), data, epochs=2, callbacks=[watch], class_weight={0: 1, 1: 2}, verbose=0)
    assert seen == list(range(1, 14)) * 2


def test_an_interrupted_save_leaves_the_last_checkpoint_whole(tmp_path, monkeypatch):
    gl.fit(classifier(), loader(), tmp_path, verbose=0)
    before = (tmp_path / "checkpoint.npz").read_bytes()
    monkeypatch.setattr(np, "savez", lambda file, *_: (file.write(b"PK"), 1 / 0))
    with pytest.raises(ZeroDivisionError):
        gl.fit(classifier(), loader(), tmp_path, epochs=2, verbose=0)
    assert (tmp_path / "checkpoint.npz").read_bytes() == before


def test_a_checkpoint_of_something_else_is_refused(tmp_path):
    gl.fit(classifier(), loader(), tmp_path, verbose=0)
    with pytest.raises(ValueError, match="seed was 0"):
        gl.fit(classifier(), loader(seed=1), tmp_path)
    other = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
    other.compile("adam", "mse")
    with pytest.raises(ValueError, match="another model"):
        gl.fit(other, loader(), tmp_path)
    (tmp_path / "checkpoint.npz").write_bytes((tmp_path / "checkpoint.npz").read_bytes()[:500])
    with pytest.raises(ValueError, match="damaged"):
        gl.fit(classifier(), loader(), tmp_path)


def test_a_version_1_checkpoint_still_resumes(tmp_path):
    fixture = Path(__file__).parent / "checkpoint_v1"
    shutil.copy(fixture / "checkpoint.npz", tmp_path)
    model, counter = classifier(), StepCounter()
    gl.fit(model, loader(), tmp_path, epochs=2, callbacks=[counter], verbose=0)
    assert counter.steps == [6]
    if keras.backend.backend() == "tensorflow":  # as Dropout draws differently on the others
        np.testing.assert_allclose(model.get_weights()[0], json.loads((fixture / "kernel.json").read_text()), atol=1e-3)


@pytest.mark.parametrize("batch_size", [8, None])
def test_predictions_come_with_their_items(batch_size):
    model, x = classifier(), np.random.default_rng(0).random((20, 4), np.float32)
    twice = gl.sources.Arrays(x, np.zeros(20)).pipe(gl.FlatMap(lambda *sample: [sample] * 2))
    items, predictions = zip(*gl.predict(model, gl.Loader(twice, batch_size, shuffle=True, workers=1)))
    assert sorted(items) == np.repeat(range(20), 2).tolist() != list(items)
    np.testing.assert_allclose(predictions, keras.ops.convert_to_numpy(model(x))[list(items)], atol=1e-6)


def test_predict_refuses_batch_transforms():
    with pytest.raises(ValueError, match="batch_transforms"):
        gl.predict(classifier(), loader(batch_transforms=[gl.Map(lambda x, y: (x, y))]))


def test_a_doubled_batch_trains():
    doubled = gl.Map(lambda x, y: (np.append(x, x[:, ::-1], axis=0), np.append(y, y)))
    data = loader(batch_transforms=[doubled], drop_remainder=True, workers=2)
    assert classifier().fit(data, epochs=3, verbose=0, shuffle=False).history["accuracy"][-1] > 0.9
    assert data.stats().samples == (3 * 12 + LOOKS) * 16


@pytest.mark.slow
def test_callbacks_that_read_the_loader_change_nothing(tmp_path):
    plain, data = classifier(), loader()
    gl.fit(plain, loader(), epochs=3, verbose=0)
    reads = keras.callbacks.LambdaCallback(lambda *_, **__: next(iter(data)), lambda *_, **__: list(data))
    for epochs in 2, 3:
        gl.fit(watched := classifier(), data, tmp_path, epochs=epochs, callbacks=[reads], verbose=0)
    assert values(watched) == values(plain)


@on_tensorflow
def test_a_model_with_its_own_train_step_and_optimizers_resumes(tmp_path):
    class Custom(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = keras.layers.Dense(1, kernel_initializer="ones")
            self.own_optimizer = keras.optimizers.Adam(0.1)
            self.compile()

        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(self.dense(data[0]) ** 2)
            self.own_optimizer.apply(tape.gradient(loss, self.dense.weights), self.dense.weights)
            return {"loss": loss}

    gl.fit(unbroken := Custom(), loader(), epochs=2, verbose=0)
    for epochs in 1, 2:
        gl.fit(resumed := Custom(), loader(), tmp_path, epochs=epochs, verbose=0)
    assert values(resumed) == values(unbroken)
