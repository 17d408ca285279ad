"""A fit's arguments are obeyed or refused, in `model.fit` as in `gl.fit`."""

import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from models import StepCounter
from packaging.version import Version

import genloader as gl
from genloader.sources import Arrays, FromGenerator

pytestmark = pytest.mark.filterwarnings("ignore:`shuffle=True` was passed", "error::genloader.GenloaderWarning")

ROWS = list(range(12))
ROW = gl.Field((1,), "float32"), gl.Field((), "float32")


@pytest.fixture(params=["model.fit", "gl.fit"])
def fit(request):
    call = keras.Model.fit if request.param == "model.fit" else gl.fit
    return lambda model, data, **arguments: call(model, data, verbose=0, **arguments)


class Recorder(keras.Model):
    """Keeps the rows that it is trained on."""

    def __init__(self):
        super().__init__()
        self.dense, self.rows = keras.layers.Dense(1), Rows()
        self.compile(keras.optimizers.SGD(0.0), "mse", run_eagerly=True)

    def call(self, x):
        return self.dense(x) * 0 + x

    def train_step(self, *state_and_batch):
        self.rows.seen += keras.ops.convert_to_numpy(state_and_batch[-1][0]).ravel().astype(int).tolist()
        return super().train_step(*state_and_batch)


class Rows:
    def __init__(self):
        self.seen = []


def numbers():
    return Arrays(np.float32(ROWS)[:, None], np.zeros(12, "float32"))


def loader(source=None, batch_size=4, **options):
    return gl.Loader(source or numbers(), batch_size, **{"workers": 0} | options)


def trained_on(fit, data, **arguments):
    fit(model := Recorder(), data, **arguments)
    return model.rows.seen


def rows_of(data, epochs=1):
    return [int(row[0]) for _ in range(epochs) for x, _ in data for row in np.asarray(x)]


def shuffled(epoch=0, epochs=1, source=None, **options):
    (data := loader(source, shuffle=True, **options)).set_epoch(epoch)
    return rows_of(data, epochs)


def serial():
    return FromGenerator(lambda: (([n], 0) for n in ROWS), ROW)


@pytest.mark.parametrize("options", [{}, {"steps": 2}, {"workers": 1, "backend": "threads"}])
def test_a_loader_that_states_no_order_is_shuffled_for_training(fit, options):
    assert trained_on(fit, loader(**options), epochs=2) == shuffled(epochs=2, **options)


def test_a_mix_by_sample_is_shuffled_for_training(fit):
    mixed = gl.mix([numbers(), numbers()], unit="sample")
    assert trained_on(fit, loader(mixed)) == shuffled(source=mixed)


def test_a_loader_behind_map_is_shuffled_for_training():
    assert trained_on(keras.Model.fit, loader().map(lambda x, y: (x, y)).prefetch(1), verbose=0) == shuffled()


def test_a_loader_behind_take_stays_in_order_so_that_the_rest_is_held_out():
    assert trained_on(keras.Model.fit, loader().take(2).prefetch(1), epochs=2, verbose=0) == ROWS[:8] * 2


@pytest.mark.parametrize(
    ("make", "arguments"),
    [(loader, {"shuffle": False}), (lambda: loader(shuffle=False), {}), (lambda: loader(serial()), {})],
    ids=["the fit says so", "the loader says so", "one item"],
)
def test_training_is_in_order_if_it_is_asked_to_be_or_has_one_item(fit, make, arguments):
    assert trained_on(fit, make(), **arguments) == ROWS


def zipped(data):
    """The loader's rows, each with a target from another dataset that equals it as long as both are in order."""
    targets = tf.data.Dataset.from_tensor_slices(np.float32(ROWS)).batch(4)
    return tf.data.Dataset.zip(data.map(lambda x, y: x), targets)


@pytest.mark.parametrize("make", [zipped, lambda data: data.apply(zipped)], ids=["zip", "zip within apply"])
def test_a_zipped_loader_stays_in_order_so_that_its_rows_keep_their_partners(make):
    assert trained_on(keras.Model.fit, make(loader()), epochs=2, verbose=0) == ROWS * 2


def test_a_zipped_loader_goes_on_from_its_own_epoch():
    (data := loader(shuffle=True)).set_epoch(3)
    (model := Recorder())(np.zeros((1, 1)))
    model.train_on_batch(np.zeros((1, 1)), np.zeros(1))  # It is built now, so Keras need not look at a batch.
    model.rows.seen.clear()
    model.fit(zipped(data), initial_epoch=3, epochs=5, verbose=0)
    assert model.rows.seen == shuffled(3, epochs=2)


def is_said_to_be_unshuffled(make):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        Recorder().fit(make(), verbose=0)
    return any("will be ignored" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("make", [loader, lambda: loader(shuffle=True), lambda: loader().prefetch(1)])
def test_keras_does_not_warn_of_a_loader_that_is_shuffled(make):
    assert not is_said_to_be_unshuffled(make)


@pytest.mark.parametrize("make", [lambda: loader(serial()), lambda: loader().take(2), lambda: zipped(loader())])
def test_keras_warns_of_a_loader_in_order_as_it_does_of_other_datasets(make):
    def plain():
        loader()
        return tf.data.Dataset.from_tensors((np.ones((2, 1)), np.ones(2)))

    if not is_said_to_be_unshuffled(plain):
        assert Version(keras.__version__) < Version("3.16"), "Keras has changed its warning."
        pytest.skip("This version of Keras has no such warning for datasets.")
    assert is_said_to_be_unshuffled(make)


def test_the_loaders_own_shuffle_holds(fit):
    assert trained_on(fit, loader(shuffle=True), shuffle=False) == shuffled()


@pytest.mark.parametrize("make", [lambda: loader(shuffle=False), lambda: loader(serial())])
def test_a_shuffle_that_cannot_be_obeyed_is_refused(make):
    with pytest.raises(ValueError, match="Give shuffle=True to the loader"):
        gl.fit(Recorder(), make(), shuffle=True)


def test_the_training_loader_is_in_order_everywhere_else(fit):
    model, data, read = Recorder(), loader(), []
    reads = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_, **__: read.append(rows_of(data)))
    fit(model, data, validation_data=data, callbacks=[reads], epochs=2)
    assert ROWS not in (model.rows.seen[:12], model.rows.seen[12:])
    assert [*read, model.predict(data, verbose=0).ravel().tolist(), rows_of(data)] == [ROWS] * 4


@pytest.mark.parametrize("ending", ["plain", "steps", "stopped"])
@pytest.mark.parametrize("source", [numbers(), numbers().pipe(gl.Filter(lambda x, y: True))], ids=["known", "unknown"])
def test_the_loader_is_in_order_inside_another_dataset_after_a_fit(source, ending):
    model, data = Recorder(), loader(source)
    stop = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: setattr(model, "stop_training", True))
    model.fit(
        data, verbose=0, **{"plain": {}, "steps": {"steps_per_epoch": 2}, "stopped": {"callbacks": [stop]}}[ending]
    )
    assert rows_of(batch for batch, _ in tf.data.Dataset.zip(data, tf.data.Dataset.range(9))) == ROWS


def test_a_model_that_was_stopped_before_is_still_given_shuffled_data():
    (model := Recorder()).stop_training = True
    model.fit(loader(steps=2), verbose=0)
    assert model.rows.seen == shuffled(steps=2)


def test_validation_is_in_order(fit):
    scores = fit(Recorder(), loader(), validation_data=loader(), validation_steps=1).history["val_loss"]
    assert scores == [np.mean(np.square(ROWS[:4]))]


def test_the_state_after_a_prediction_resumes_shuffled(fit):
    model, first, second = Recorder(), loader(), loader()
    fit(model, first)
    model.predict(first, verbose=0)
    second.load_state_dict(first.state_dict())
    assert trained_on(fit, second) == shuffled(epoch=2)


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_loaded_state_settles_the_order(fit, shuffle):
    first, second = loader(shuffle=shuffle), loader()
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert trained_on(fit, second, epochs=2) == rows_of(loader(shuffle=shuffle), 2)[4:]


def test_a_shard_has_the_steps_of_the_order_that_it_trains_in(fit):
    options = {"batch_size": 1, "shard": (0, 5)}
    history = fit(model := Recorder(), loader(**options))
    assert model.rows.seen == shuffled(**options)
    assert history.params["steps"] == len(model.rows.seen)


def test_initial_epoch_chooses_the_data(fit):
    assert trained_on(fit, loader(), initial_epoch=3, epochs=5) == shuffled(epoch=3, epochs=2)


def test_initial_epoch_keeps_a_loaded_state(fit):
    first, second = loader(shuffle=True), loader()
    first.set_epoch(3)
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert trained_on(fit, second, initial_epoch=3, epochs=4) == shuffled(epoch=3)[4:]


def test_the_epoch_of_keras_own_backup_chooses_the_data(tmp_path):
    def run(epochs):
        (model := Recorder())(np.ones((1, 1), "float32"))
        backup = keras.callbacks.BackupAndRestore(str(tmp_path), delete_checkpoint=False)
        model.fit(loader(), epochs=epochs, callbacks=[backup], verbose=0)
        return model.rows.seen

    assert run(2) + run(3) == shuffled(epochs=3)


@pytest.mark.parametrize(("taken", "steps"), [(2, [1, 3]), (3, [3, 3])])
def test_the_rest_of_a_resumed_epoch_of_unknown_length_cuts_no_later_one_short(fit, taken, steps):
    first, second = (loader(numbers().pipe(gl.Filter(lambda x, y: True))) for _ in range(2))
    second.load_state_dict([first.state_dict() for _ in first][taken - 1])
    fit(Recorder(), second, epochs=2, callbacks=[counter := StepCounter()])
    assert counter.steps == steps


@pytest.mark.parametrize("name", ["batch_size", "validation_batch_size"])
def test_another_batch_size_is_refused(fit, name):
    with pytest.raises(ValueError, match=f"{name}=2 cannot be obeyed.*batches of 4"):
        fit(Recorder(), loader(), validation_data=loader(), **{name: 2})


@pytest.mark.parametrize("call", ["evaluate", "predict"])
def test_another_batch_size_is_refused_outside_training(call):
    with pytest.raises(ValueError, match="batch_size=2 cannot be obeyed"):
        getattr(Recorder(), call)(loader().prefetch(1), batch_size=2)


def test_the_loaders_own_batch_size_may_be_repeated(fit):
    assert len(trained_on(fit, loader(), batch_size=4, validation_data=loader(batch_size=6))) == 12


@pytest.mark.parametrize("make", [loader, lambda: loader(serial())], ids=["known length", "unknown length"])
def test_steps_per_epoch_that_would_cut_an_epoch_short_is_refused(make):
    with pytest.raises(ValueError, match="give the loader steps="):
        Recorder().fit(make(), steps_per_epoch=2, epochs=2, verbose=0)


@pytest.mark.parametrize(("repeats", "steps", "epochs"), [(1, 3, 2), (1, 1, 4), (1, 2, 1), (None, 2, 3)])
def test_steps_per_epoch_that_cuts_no_epoch_short_is_obeyed(repeats, steps, epochs):
    data = loader() if repeats else loader().repeat()
    seen = trained_on(keras.Model.fit, data, steps_per_epoch=steps, epochs=epochs, verbose=0)
    assert seen == shuffled(epochs=2)[: 4 * steps * epochs]


def undecided(loss):
    model = keras.Sequential([keras.layers.Dense(2, "softmax", kernel_initializer="zeros")])
    model.compile(keras.optimizers.SGD(0.0), loss)
    return model


MASKS = np.int32([[[0, 0], [0, 1]]] * 2)


@pytest.mark.parametrize(
    ("labels", "loss"),
    [
        (MASKS, "sparse_categorical_crossentropy"),
        (MASKS.reshape(2, 4), keras.losses.SparseCategoricalCrossentropy()),
        (MASKS[..., None], "sparse_categorical_crossentropy"),
        (np.eye(2, dtype="float32")[MASKS], "categorical_crossentropy"),
    ],
    ids=["masks", "steps", "masks with a channel", "one-hot masks"],
)
def test_class_weight_weighs_each_pixel_and_step(fit, labels, loss):
    if keras.backend.backend() == "torch" and labels.ndim > 2 and labels.dtype == "int32":
        pytest.skip("Keras' sparse loss fails on these masks on torch, with plain arrays too")
    x = np.ones((*labels.shape[:3], 3), "float32")
    history = fit(undecided(loss), loader(Arrays(x, labels)), class_weight={0: 1.0, 1: 9.0})
    assert history.history["loss"] == [pytest.approx(np.log(2) * (0.75 + 0.25 * 9), rel=1e-4)]


def test_class_weight_for_several_labels_in_a_row_is_refused(fit):
    data = loader(Arrays(np.ones((2, 3), "float32"), np.ones((2, 2), "float32")))
    with pytest.raises(tf.errors.OpError, match=r"class_weight.*not one-hot"):
        fit(undecided("binary_crossentropy"), data, class_weight={0: 1.0, 1: 9.0})


def with_classes(names, where="attribute"):
    source = numbers()
    if where == "attribute":
        source.class_names = names
    else:
        source.signature = ROW[0], gl.Field((), "float32", meta={where: names})
    return source


@pytest.mark.parametrize("where", ["attribute", "class_names", "categories"])
@pytest.mark.parametrize(("names", "words"), [(["cat", "fox"], "Only one has.*dog"), (["fox", "dog", "cat"], "orders")])
def test_loaders_that_disagree_on_their_classes_are_refused(fit, where, names, words):
    training, validation = (loader(with_classes(one, where)) for one in (["cat", "dog", "fox"], names))
    with pytest.raises(ValueError, match=f"disagree on their classes.*{words}"):
        fit(Recorder(), training, validation_data=validation.prefetch(1))


def test_evaluating_with_other_labels_than_those_of_the_fit_is_refused(fit):
    fit(model := Recorder(), loader(with_classes(["cat", "dog", "fox"])))
    with pytest.raises(ValueError, match=r"label 2 for 'fox', but this loader gives it 1.*class_names="):
        model.evaluate(loader(with_classes(["cat", "fox"])), verbose=0)
    for names in ["cat", "dog"], ["ant", "bee"]:
        model.evaluate(loader(with_classes(names)), verbose=0)


def test_loaders_that_encode_an_accent_differently_agree_on_their_classes(fit):
    training, validation = (loader(with_classes([name])) for name in ("caf\u00e9", "cafe\u0301"))
    assert len(trained_on(fit, training, validation_data=validation)) == 12


def test_classes_do_not_matter_once_the_labels_are_dropped(fit):
    image = gl.Field((1, 1), "float32")
    unlabelled = gl.Map(lambda x, y: (x[None], x[None]), (image, image))
    training, validation = (loader(with_classes(names).pipe(unlabelled)) for names in (["good"], ["bad", "good"]))
    assert len(trained_on(fit, training, validation_data=validation)) == 12
