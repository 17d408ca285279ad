"""A resumed run ends as an unbroken one does. These fail if Keras renames what its callbacks remember."""

import json
import shutil
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import callbacks as C
from models import StepCounter
from support import Pairs

import genloader as gl
from genloader.keras import checkpoint
from genloader.keras.saving import _put_back_rows

pytestmark = pytest.mark.filterwarnings("error::genloader.GenloaderWarning", "error:Your input ran out")

SCORES = [5, 1, 3, 4, 2, 6, 7, 8, 9]  # by epoch


def tiny(steps_per_execution=1, **optimizer):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dropout(0.3), keras.layers.Dense(1)])
    eagerly = keras.backend.backend() == "tensorflow" and steps_per_execution == 1
    optimizer = keras.optimizers.SGD(0.1, **optimizer)
    model.compile(optimizer, "mse", metrics=["mae"], run_eagerly=eagerly, steps_per_execution=steps_per_execution)
    return model


def loader(is_known=True, n=12, **options):
    source = Pairs(n) if is_known else Pairs(n).pipe(gl.Filter(lambda x, y: True))
    return gl.Loader(source, 4, **{"shuffle": True, "workers": 0} | options)


def weights(model):
    return [weight.tolist() for weight in model.get_weights()]


class Crash(C.Callback):
    def __init__(self, hook=None, epoch=None, batch=None):
        super().__init__()
        self.at, self.epoch = (hook, epoch, batch), None

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_begin(self, batch, logs=None):
        1 / (self.at != ("step", self.epoch, batch))

    def on_epoch_end(self, epoch, logs=None):
        1 / (self.at != ("epoch", epoch, None))

    def on_train_end(self, logs=None):
        1 / (self.at[0] != "end")


class Score(C.Callback):
    def on_epoch_end(self, epoch, logs=None):
        logs["score"] = SCORES[epoch]


class Diary(C.Callback):
    async_safe = True

    def __init__(self, name=""):
        super().__init__()
        self.name = name

    def on_train_begin(self, logs=None):
        self.lines = [self.name]

    def on_epoch_begin(self, epoch, logs=None):
        self.lines.append(f"epoch {epoch}")

    def on_train_batch_begin(self, batch, logs=None):
        self.lines.append(batch)

    def on_train_batch_end(self, batch, logs=None):
        self.lines.append(logs["mae"])

    def state_dict(self):
        return {"lines": self.lines}

    def load_state_dict(self, state):
        self.lines = state["lines"]


def stopping():
    return C.EarlyStopping("score", mode="min", patience=3, restore_best_weights=True)


def run_with_every_callback(folder, *more, is_known=True, append=False):
    """Stops early after epoch 4, with the weights of epoch 1."""
    model, diaries = tiny(), [Diary("first"), Diary("second")]
    best = C.ModelCheckpoint(folder / "best.weights.h5", "score", 0, True, True, "min")
    slower = C.ReduceLROnPlateau("score", mode="min", patience=2, cooldown=1)
    log = C.CSVLogger(folder / "log.csv", append=append)
    theirs = [Score(), stopping(), slower, best, log, *diaries, *more]
    arguments = {"epochs": 9, "validation_data": loader(n=4), "validation_freq": 2, "verbose": 0}
    gl.fit(model, loader(is_known), folder, 1, callbacks=theirs, **arguments)
    assert log.append == append
    last = weights(model)
    model.load_weights(best.filepath)
    return last, weights(model), (folder / "log.csv").read_text(), [diary.lines for diary in diaries]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    last, best, rows, diaries = result = run_with_every_callback(tmp_path_factory.mktemp("unbroken"))
    assert (last, len(rows.split()), len(diaries[0])) == (best, 6, 1 + 5 * 7)
    return result


@pytest.mark.parametrize(("is_known", "append"), [(True, False), (False, True)])
def test_callbacks_logs_and_metrics_come_through_crashes_at_every_kind_of_moment(unbroken, is_known, append, tmp_path):
    for moment in ("epoch", 0), ("step", 1, 2), ("step", 3, 0), ("epoch", 3), ("end",):
        with pytest.raises(ZeroDivisionError):
            run_with_every_callback(tmp_path, Crash(*moment), is_known=is_known, append=append)
    for _ in range(2):  # to end it, and when it has ended
        assert run_with_every_callback(tmp_path, is_known=is_known, append=append) == unbroken


def test_raising_epochs_after_an_early_stop_trains_on_with_fresh_patience(tmp_path):
    def trained(epochs):
        model, stop = tiny(), stopping()
        history = gl.fit(model, loader(n=4), tmp_path, epochs=epochs, callbacks=[Score(), stop], verbose=0)
        return list(getattr(history, "epoch", [])), weights(model), stop.best_epoch

    (first, best, _), again, raised = trained(8), trained(8), trained(9)
    assert (first, again, raised) == ([0, 1, 2, 3, 4], ([], best, 1), ([5, 6, 7], best, 1))


def test_raising_epochs_goes_on_from_the_weights_that_the_moving_average_replaced(tmp_path):
    def trained(epochs, folder=None):
        gl.fit(model := tiny(use_ema=True), loader(n=8), folder, epochs=epochs, verbose=0)
        return weights(model)

    assert trained(1, tmp_path) == trained(1, tmp_path)
    assert trained(2, tmp_path) == trained(2)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["swapped averages", "grouped steps", "class weights", "saves by step"])
def test_a_run_that_crashed_within_an_epoch_ends_as_an_unbroken_one_does(case, tmp_path):
    def run(folder, crash):
        model = tiny(2 if case == "grouped steps" else 1, use_ema=case == "swapped averages")
        theirs = {
            "swapped averages": [C.SwapEMAWeights(swap_on_epoch=True)],
            "saves by step": [
                C.ModelCheckpoint(folder / "{epoch}-{batch}.weights.h5", save_weights_only=True, save_freq=4)
            ],
        }
        more = {"class_weight": {0: 1, 1: 2}} if case == "class weights" else {}
        data = loader(n=20, drop_remainder=True)
        history = gl.fit(model, data, folder, 1, epochs=2, callbacks=[crash, *theirs.get(case, [])], verbose=0, **more)
        return weights(model), history.history["mae"][-1], sorted(path.name for path in folder.iterdir())

    for batch in 0, 2:
        with pytest.raises(ZeroDivisionError):
            run(tmp_path / "broken", Crash("step", 1, batch))
    assert run(tmp_path / "broken", Crash()) == run(tmp_path / "whole", Crash())


def test_a_resumed_run_validates_on_the_batches_that_an_unbroken_one_does(tmp_path):
    def losses(folder, epochs):
        validation = loader(workers=1, backend="threads").map(lambda x, y: (x, y))
        arguments = {"validation_data": validation, "validation_steps": 1, "initial_epoch": 3, "verbose": 0}
        return gl.fit(tiny(), loader(n=4), folder, epochs=epochs, **arguments).history["val_loss"]

    assert losses(tmp_path, 4) + losses(tmp_path, 6) == losses(None, 6)


def test_a_checkpoints_epoch_holds_over_initial_epoch(tmp_path):
    histories = [gl.fit(tiny(), loader(n=4), tmp_path, initial_epoch=3, epochs=last, verbose=0) for last in (4, 6)]
    assert [history.epoch for history in histories] == [[3], [4, 5]]


@pytest.mark.parametrize("name", ["steps_per_epoch", "validation_split", "sample_weight", "y"])
def test_an_argument_that_a_loader_cannot_take_says_what_to_do(name):
    with pytest.raises(ValueError, match=f"does not take {name}. "):
        gl.fit(tiny(), loader(), **{name: 0.5})


def test_a_model_of_another_keras_is_refused():
    with pytest.raises(TypeError, match=r"does not work with tf_keras; got tf_keras\.src\.Model"):
        gl.fit(type("Model", (), {"__module__": "tf_keras.src"})(), loader())


def test_a_state_that_is_more_than_json_and_arrays_is_refused(tmp_path):
    with pytest.raises(TypeError, match="state of Diary cannot be saved"):
        gl.fit(tiny(), loader(n=8), tmp_path, 1, callbacks=[Diary(Path("a"))], verbose=0)


def test_the_best_of_another_metric_is_not_taken_over_and_other_runs_keep_their_rows(tmp_path):
    log = tmp_path / "log.csv"
    for epochs, monitor in (1, "loss"), (2, "score"):
        theirs = [Score(), stop := C.EarlyStopping(monitor, mode="min"), C.CSVLogger(log, append=True)]
        gl.fit(tiny(), loader(n=4), tmp_path, epochs=epochs, callbacks=theirs, verbose=0)
        log.write_text(log.read_text() + "7,other\n")
    assert stop.best == 1
    assert [row.split(",")[0] for row in log.read_text().split()] == ["epoch", "0", "7", "1", "7"]


@pytest.mark.parametrize("end", [b"\r\n", b"\r\r\n"], ids=["Linux", "Windows"])
def test_a_row_written_just_before_a_crash_is_taken_back(end, tmp_path):
    saved = b"epoch,loss" + end + b"0,1.5" + end
    (log := tmp_path / "log.csv").write_bytes(saved + b"1,1.2" + end)
    _put_back_rows(C.CSVLogger(str(log), append=True), saved, 1)
    assert log.read_bytes() == saved


def test_values_come_back_with_their_types():
    arrays = [np.ones((2, 0)), np.arange(6).reshape(2, 3).T, np.array(["é"]), np.array(1, "bfloat16"), np.float64(2)]
    value = {1: (None, True, float("inf"), "x"), ("a", "array"): [*arrays, np.datetime64("2020")], "dict": {}}
    parts = []
    assert repr(checkpoint.decode(json.loads(json.dumps(checkpoint.encode(value, parts))), parts)) == repr(value)
    assert keras.ops.is_tensor(checkpoint.copied(keras.ops.ones(2)))
    endless = []
    endless.append(endless)
    for bad in {1}, np.array([None]), np.ma.array([1]), endless:
        with pytest.raises(checkpoint.NotStorable):
            checkpoint.copied(bad)


FIXTURE = Path(__file__).parent / "checkpoint_v2"


def recorded_run(folder, *more):
    model, diary, stop = tiny(), Diary("kept"), stopping()
    theirs = [Score(), stop, diary, C.CSVLogger(folder / "log.csv"), *more]
    gl.fit(model, loader(), folder, 1, epochs=3, callbacks=theirs, verbose=0)
    return model, diary


def test_a_version_2_checkpoint_still_resumes(tmp_path):
    shutil.copy(FIXTURE / "checkpoint.npz", tmp_path)
    assert json.loads(np.load(tmp_path / "checkpoint.npz")["arr_0"].tobytes())["version"] == 2
    model, diary = recorded_run(tmp_path, counter := StepCounter())
    assert (counter.steps, diary.lines[:2], len(diary.lines)) == ([2], ["kept", "epoch 0"], 1 + 3 * 7)
    assert len((tmp_path / "log.csv").read_text().split()) == 4
    np.testing.assert_allclose(model.get_weights()[0], json.loads((FIXTURE / "best.json").read_text()), atol=1e-6)
    assert checkpoint.load(tmp_path).stage == "ended"


if __name__ == "__main__":  # how the fixture was made, in the folder that is named
    made = Path(sys.argv[1])
    (made / "best.json").write_text(json.dumps(weights(recorded_run(made / "whole")[0])[0]) + "\n")
    with pytest.raises(ZeroDivisionError):
        recorded_run(made, Crash("step", 2, 1))
