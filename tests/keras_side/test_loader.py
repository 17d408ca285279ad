import collections
import gc
import itertools
import os
import sys
import threading
import time
import traceback
import warnings
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from models import IS_OLDEST, LOOKS, StepCounter, classifier, never_runs_out, on_tensorflow
from support import (
    INT,
    Does,
    Draws,
    Fails,
    Numbers,
    Pairs,
    Refused,
    epochs,
    eventually,
    first_time,
    flat,
    frozen,
    is_running,
    press_ctrl_c_after,
    run_script,
    workers_of,
)

import genloader as gl

Pair = collections.namedtuple("Pair", "left right")


@pytest.mark.parametrize("options", [{"workers": 0}, {"workers": 2}, {"batch_size": None, "workers": 0}])
@pytest.mark.parametrize("source", [Pairs(), Draws([0, 1, 90])])
def test_a_loader_gives_the_bytes_of_batches(source, options):
    options = {"batch_size": 8, "shuffle": True} | options
    with gl.Loader(source, **options) as loader:
        assert isinstance(loader, tf.data.Dataset)
        assert isinstance(loader, gl.Loader)
        assert [frozen(loader), frozen(loader)] == epochs(source, count=2, **options | {"workers": 0})


def test_tensor_specs_strings_and_the_element_spec():
    class Words(Numbers):
        signature = {"word": tf.TensorSpec((), tf.string), "codes": tf.TensorSpec((None,), tf.int32)}  # noqa: RUF012

        def sample(self, item, rng):
            return {"word": "é" * item + "\0", "codes": range(item)}

    with warnings.catch_warnings(action="error", category=gl.GenloaderWarning):
        loader = gl.Loader(Words(3), 2, drop_remainder=True, workers=1)
        (batch,) = loader
    rows = None if keras.backend.backend() == "jax" else 2
    specs = {"word": tf.TensorSpec((rows,), tf.string), "codes": tf.TensorSpec((rows, None), tf.int32)}
    assert loader.element_spec == specs
    assert batch["word"].numpy().tolist() == [b"\0", "é\0".encode()]
    words = gl.sources.Arrays(["a", "b\0", ""])
    assert [word.numpy() for word in gl.Loader(words, None, workers=0)] == [b"a", b"b\0", b""]


@pytest.mark.parametrize(
    "structure", [lambda x: x, lambda x: (x,), lambda x: {"b": x, "a": (x, x)}, lambda x: Pair(x, x)]
)
def test_large_batches_keep_their_structure(structure):
    rows = np.arange(50 << 12).reshape(50, -1)
    source = gl.sources.Arrays(rows).pipe(gl.Map(structure, structure(gl.Field((1 << 12,), "int64"))))
    batches = list(gl.Loader(source, 4, workers=2, backend="threads"))
    tf.nest.assert_same_structure(batches[0], structure(0))
    np.testing.assert_array_equal(np.concatenate([tf.nest.flatten(batch)[-1] for batch in batches]), rows)


def test_kept_tensors_never_change(transport):
    source = Numbers(200).pipe(gl.Map(lambda n: np.full(1 << 16, n), gl.Field((1 << 16,), "int64")))
    with gl.Loader(source, 4, workers=2, memory_limit=32 << 20) as loader:
        kept = list(loader)
        assert sum(1 for _ in loader) == 50
    assert (np.concatenate(kept) == np.arange(200)[:, None]).all()


def test_a_loader_serves_dataset_methods_and_a_tf_function():
    loader = gl.Loader(Numbers(), 10, workers=1)
    assert flat(loader.map(lambda x: x * 2).take(2)) == list(range(0, 40, 2))
    assert flat(loader.repeat(2)) == list(range(100)) * 2
    assert flat(loader.as_numpy_iterator()) == list(range(100))

    @tf.function
    def total(dataset):
        result = tf.constant(0, tf.int64)
        for batch in dataset:
            result += tf.reduce_sum(batch)
        return result

    assert total(loader) == total(loader) == 4950


@never_runs_out
@pytest.mark.parametrize("is_known", [True, False])
def test_fit_evaluate_and_predict_lose_no_batch(is_known):
    source = Pairs() if is_known else Pairs().pipe(gl.Filter(lambda x, y: True))
    model, counter = classifier(), StepCounter()
    with gl.Loader(source, 8, shuffle=True, workers=2) as train, gl.Loader(source, 8, workers=1) as validation:
        history = model.fit(train, validation_data=validation, epochs=3, callbacks=[counter], verbose=0, shuffle=False)
        assert counter.steps == [13] * 3
        assert counter.params["steps"] == (13 if is_known else None)
        assert history.history["val_accuracy"][-1] > 0.9
        state = train.state_dict()  # JAX and torch do not ask beyond a known length, and so leave it at the last batch
        assert (state["epoch"], state["batch"]) == ((2, 13) if is_known and LOOKS else (3, 0))
        assert train.stats().samples == 300 + 8 * LOOKS
        assert validation.stats().samples == 300
        assert model.evaluate(validation, verbose=0)[1] > 0.9
        assert model.predict(validation, verbose=0).shape == (100, 2)
        model.fit(train, class_weight={0: 1, 1: 2}, callbacks=[counter], verbose=0, shuffle=False)
        assert counter.steps == [13] * 4


@pytest.mark.parametrize("workers", [0, 1])
@on_tensorflow
def test_steps_continue_from_one_epoch_of_fit_to_the_next(workers):
    seen = []

    class Records(keras.Model):
        def train_step(self, data):
            seen.extend(data.numpy().tolist())
            return {"loss": 0.0}  # as Keras 3.10 cannot take an empty dict

    model = Records()
    model.compile(run_eagerly=True)
    live = itertools.count()  # which cannot be read again
    endless = type("Endless", (Numbers,), {"items": lambda self: live})()
    model.fit(gl.Loader(endless, 4, steps=5, workers=workers, backend="threads"), epochs=3, verbose=0, shuffle=False)
    assert seen == list(range(60))


def test_the_items_may_change_in_number_but_the_batches_may_not():
    loader = gl.Loader(source := Numbers(3), 2, workers=0)
    source.n = 4
    assert flat(loader) == [0, 1, 2, 3]
    source.n = 5
    with pytest.raises(ValueError, match="was 2 batches, and is now 3"):
        flat(loader)


class Varies(Pairs):
    def generate(self, item, rng):
        return itertools.repeat(self.sample(item, rng), rng.integers(1, 30))


def test_neither_fit_cuts_short_an_epoch_that_grows():
    lengths = [len(epoch) for epoch in epochs(Varies(2), 2, seed=2, workers=0, count=10)]
    assert min(max(lengths[:5]), max(lengths[5:])) > lengths[0] + 1
    counter, plain = StepCounter(), StepCounter()
    with warnings.catch_warnings(action="error", category=UserWarning):
        loader = gl.Loader(Varies(2), 2, seed=2, workers=0)
        classifier().fit(loader, epochs=5, verbose=0, shuffle=False, callbacks=[plain])
        loader = gl.Loader(Varies(2), 2, seed=2, workers=0)
        gl.fit(
            classifier(),
            loader,
            validation_data=gl.Loader(Varies(2), 2, seed=2, workers=0),
            epochs=5,
            verbose=0,
            callbacks=[counter],
        )
        assert [sum(1 for _ in loader) for _ in range(5)] == lengths[5:]
    assert counter.steps == plain.steps == lengths[:5]


@pytest.mark.parametrize("workers", [0, 1])
def test_the_users_exception_arrives_without_op_noise(workers, capfd):
    """This fails if TensorFlow's iterator can no longer be subclassed, or Keras reads in another way."""
    loader, seen = gl.Loader(Fails(), 10, workers=workers), []
    with pytest.raises(Refused, match="item 50"):
        seen.extend(loader)
    assert len(seen) == 5
    reads_in_a_graph = IS_OLDEST and keras.backend.backend() == "tensorflow"
    for fit in [gl.fit] + [lambda model, *a, **k: model.fit(*a, shuffle=False, **k)] * (not reads_in_a_graph):
        with pytest.raises(Refused, match="item 50") as caught:
            fit(classifier(), loader, verbose=0)
        text = "".join(traceback.format_exception(caught.value))
        assert 'raise Refused("bad", "row")' in text
        assert "IteratorGetNext" not in text
    assert reads_in_a_graph or "bad row" not in capfd.readouterr().err


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="it is about TensorFlow's graphs")
def test_inside_a_graph_the_message_gets_through():
    loader = gl.Loader(Fails(), 10, workers=1)
    with pytest.raises(tf.errors.OpError, match=r"(?s)bad row.*item 50"):
        list(loader.map(lambda x, y: x))
    running, step = iter(loader), tf.function(lambda iterator: next(iterator))
    with pytest.raises(tf.errors.OpError, match="bad row"):
        [step(running) for _ in range(10)]
    running = iter(loader)
    next(running)
    time.sleep(0.3)
    with pytest.raises((Refused, tf.errors.OpError), match="bad row"):
        [step(running) for _ in range(10)]
    model = classifier(steps_per_execution=3)
    with pytest.raises(Refused):
        gl.fit(model, loader, verbose=0)


@never_runs_out
@pytest.mark.filterwarnings("ignore::genloader.GenloaderWarning")
def test_fit_finishes_every_epoch_when_skipping():
    counter, loader = StepCounter(), gl.Loader(Fails(), 9, workers=1, on_error="skip")
    classifier().fit(loader, epochs=3, verbose=0, callbacks=[counter], shuffle=False)
    assert (counter.steps, [item for item, _ in loader.skipped]) == ([11] * 3, [50])


@pytest.mark.parametrize("workers", [0, 2])
def test_the_state_is_exact_after_each_batch_of_a_python_loop(workers):
    (whole,) = epochs(Pairs(), 8, shuffle=True, workers=0)
    loader, other = (gl.Loader(Pairs(), 8, shuffle=True, workers=n) for n in (workers, 0))
    for done, _ in enumerate(loader, 1):
        other.load_state_dict(loader.state_dict())
        assert frozen(other) == whole[done:]
    assert other.state_dict() == loader.state_dict()


def test_a_loop_left_early_does_not_wait_for_a_stuck_item():
    with gl.Loader(Does(lambda item: item and time.sleep(1000)), 1, workers=1) as loader:
        assert flat(itertools.islice(loader, 1)) == [0]


def test_ctrl_c_stops_a_wait_for_a_stuck_item(tmp_path):
    def hangs(item):
        if item == 20 and first_time(tmp_path / "once"):
            time.sleep(1000)

    press_ctrl_c_after(tmp_path / "once", 0.5)
    with gl.Loader(Does(hangs), workers=1) as loader:
        with pytest.raises(KeyboardInterrupt):
            list(loader)
        assert flat(loader) == list(range(100))


def test_dropping_a_loader_stops_its_workers():
    earlier = set(workers_of())
    loader = gl.Loader(Numbers(), workers=1)
    assert flat(loader.take(1)) and flat(loader)
    ours = set(workers_of()) - earlier
    del loader
    gc.collect()
    assert ours
    assert eventually(lambda: not any(map(is_running, ours)), 5)


def test_an_iterator_over_a_graph_is_not_left_to_the_collector(no_collections):
    """A collection on the iterator's own thread would wait for that thread, and there would never be another."""
    with gl.Loader(Numbers(10_000), workers=1, backend="threads") as loader:
        running = iter(loader.map(abs))
        next(running)
        dropped = weakref.ref(running)
        del running
        assert eventually(lambda: dropped() is None)


@pytest.mark.slow
def test_fifty_epochs_after_the_parent_has_run_native_threads():
    import cv2

    cv2.GaussianBlur(np.zeros((2000, 2000), np.uint8), (9, 9), 0)
    blurred = Pairs(16).pipe(gl.Map(lambda x, y: (cv2.blur(x, (1, 1)).ravel(), y)))
    train, validation = gl.Loader(blurred, 8, workers=2), gl.Loader(blurred, 8, workers=1)
    history = classifier().fit(train, validation_data=validation, epochs=50, verbose=0, shuffle=False)
    assert len(history.history["val_loss"]) == 50


@pytest.mark.slow
def test_a_source_in_a_module_that_imports_tensorflow_works_and_warns_once():
    class Here(Numbers):
        def sample(self, item, rng):
            return len(tf.config.list_physical_devices("GPU")) + int(os.environ["CUDA_VISIBLE_DEVICES"])

    with pytest.warns(gl.GenloaderWarning, match="have imported TensorFlow") as warned:
        assert flat(gl.Loader(Here(4), workers=2)) == [-1] * 4
    assert sum("have imported TensorFlow" in str(warning.message) for warning in warned) == 1


@on_tensorflow
@pytest.mark.slow
def test_mirrored_strategy_and_a_quiet_exit_in_the_middle_of_a_pass(tmp_path):
    code = """
        import time, tensorflow as tf, genloader as gl
        from models import IS_OLDEST, LOOKS, StepCounter, classifier
        from support import Does, Pairs
        tf.config.set_logical_device_configuration(
            tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
        )
        with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
            model, counter = classifier(), StepCounter()
        loader = gl.Loader(Pairs(), 8, shuffle=True, workers=2)
        model.fit(loader, epochs=2, verbose=0, shuffle=False, callbacks=[counter])
        print(loader.state_dict()["epoch"])
        for epochs in 1, 2:
            gl.fit(model, loader, checkpoint="saved", save_every=5, epochs=epochs, verbose=0, callbacks=[counter])
        print(counter.steps, loader.state_dict()["epoch"])
        running = iter(gl.Loader(Does(lambda item: item and time.sleep(1000)), 1, workers=1))
        next(running)
    """
    out, err = run_script(tmp_path, code)
    assert out == "2\n[13, 13, 13, 13] 4\n"
    assert "Traceback" not in err
    assert "genloader" not in err


def test_a_subclass_of_loader_is_a_dataset_too():
    class Small(gl.Loader):
        def __init__(self, n):
            super().__init__(gl.sources.FromGenerator(range, INT, [n]), 2, workers=0)

    assert flat(Small(3).map(lambda x: x + 1)) == [1, 2, 3]


def test_a_function_that_numpy_function_has_seen_does_not_bring_tensorflow_along():
    """This fails if TensorFlow renames the attribute that it leaves on the function."""

    def is_imported(_):
        return "tensorflow" in sys.modules

    tf.data.Dataset.range(1).map(lambda n: tf.numpy_function(is_imported, [n], tf.bool))
    assert flat(gl.Batches(Numbers(1).pipe(gl.Map(is_imported)), workers=1)) == [0]


def test_tensorflows_own_end_of_data_error_does_not_end_the_epoch_quietly():
    def runs_out(_):
        raise tf.errors.OutOfRangeError(None, None, "end of file")

    with pytest.raises(gl.WorkerError, match="end of file"):
        list(gl.Loader(Does(runs_out), workers=0))


def test_keras_moves_on_from_a_state_taken_at_the_last_batch():
    loader, counter = gl.Loader(Pairs(), 50, workers=0), StepCounter()
    loader.load_state_dict([loader.state_dict() for _ in loader][-1])
    classifier().fit(loader, epochs=2, callbacks=[counter], verbose=0, shuffle=False)
    assert counter.steps == [2, 2]


def test_abandoned_passes_leave_no_threads():
    """Asking `threading` about one of TensorFlow's threads would register it there for good."""
    before = set(threading.enumerate())
    with gl.Loader(Numbers(10**6), workers=1) as loader:
        for _ in range(5):
            assert flat(loader.take(1)) == flat(itertools.islice(loader, 1))
    with gl.Loader(Fails(), workers=1) as loader, pytest.raises(Refused):
        list(loader)
    assert eventually(lambda: set(threading.enumerate()) <= before), threading.enumerate()
