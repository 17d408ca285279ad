"""Run by `in_two_processes.py`. Starts itself twice, and each copy reports what it saw."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

way, stage, folder = sys.argv[1], sys.argv[2], Path(sys.argv[3])

if len(sys.argv) == 4:
    pair = [subprocess.Popen([sys.executable, *sys.argv, str(index)]) for index in range(2)]
    _, status = os.wait()  # the namespace ends with this process, and takes a survivor along
    if stage == "killed":
        sys.exit(os.waitstatus_to_exitcode(status) != -signal.SIGKILL)
    sys.exit(bool(status or os.wait()[1]))

index, addresses = int(sys.argv[4]), ["127.0.0.1:20001", "127.0.0.1:20002"]
os.environ.update(KERAS_BACKEND=way, JAX_CPU_COLLECTIVES_IMPLEMENTATION="gloo", GLOO_SOCKET_IFNAME="lo")
os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": addresses}, "task": {"type": "worker", "index": index}})

import keras  # noqa: E402
import numpy as np  # noqa: E402
import tensorflow as tf  # noqa: E402
from keras.src.trainers.data_adapters.tf_dataset_adapter import TFDatasetAdapter  # noqa: E402

import genloader as gl  # noqa: E402
from genloader.keras import checkpoint, saving  # noqa: E402

SOURCE = gl.sources.Arrays(np.eye(25, dtype="float32"), np.ones((25, 1), "float32"))


def loader(shard=(index, 2)):
    return gl.Loader(SOURCE, 4, shuffle=True, shard=shard, workers=0)


# JAX and torch allow a loader to be made before the processes have met.
early = loader() if stage == "resumed" and way != "tensorflow" else None

if way == "tensorflow":
    spread = tf.distribute.MultiWorkerMirroredStrategy()
else:
    keras.distribution.initialize(addresses[0], 2, index)
    if stage == "divided":
        layout = keras.distribution.LayoutMap(
            keras.distribution.DeviceMesh((1, 2), ["batch", "model"], keras.distribution.list_devices())
        )
        layout[".*kernel"] = None, "model"
        spread = keras.distribution.ModelParallel(layout_map=layout)
    else:
        spread = keras.distribution.DataParallel()
    keras.distribution.set_distribution(spread)


class Steps(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.steps = []

    def on_epoch_begin(self, epoch, logs=None):
        self.steps.append(0)

    def on_train_batch_end(self, batch, logs=None):
        self.steps[-1] += 1


def trained(fit, data, *arguments, epochs=2, shuffle=False):
    """With this loss and rate, each meeting with a sample in a step of eight adds 1 to that sample's weight."""
    with spread.scope():
        model = keras.Sequential(
            [keras.Input((25,)), keras.layers.Dense(2, use_bias=False, kernel_initializer="zeros")]
        )
        model.compile(keras.optimizers.SGD(8.0), lambda y, guess: -guess[:, 0], metrics=["mae"])
    history = fit(model, data, *arguments, epochs=epochs, callbacks=[steps := Steps()], verbose=0, shuffle=shuffle)
    weights = saving.values_of(model.weights)[0][:, 0].tolist()  # JAX must gather them
    return {"steps": steps.steps, "met": weights, "mae": history.history["mae"][-1]}


def refusal(*arguments):
    try:
        trained(*arguments)
    except ValueError as error:
        return str(error)
    return ""


def rows_in_a_step(dataset):
    """That this process gets."""
    if way == "tensorflow":
        return len(spread.experimental_local_results(next(iter(spread.experimental_distribute_dataset(dataset))))[0][0])
    return len(next(TFDatasetAdapter(dataset, distribution=spread).get_numpy_iterator())[0])


def write(report):
    (folder / f"{stage}-{index}.json").write_text(json.dumps(report))


if stage == "killed":
    shards = [gl.Batches(SOURCE, 4, shuffle=True, shard=(n, 2), workers=0) for n in range(2)]
    other = tf.data.Dataset.from_tensor_slices((np.eye(25, dtype="float32")[:8], np.ones((8, 1), "float32"))).batch(8)
    write(
        {
            "expected": sum(x.sum(0) for batches in shards for _ in range(2) for x, _ in batches).tolist(),
            "no shard": refusal(keras.Model.fit, loader(None)),
            "wrong shard": refusal(gl.fit, loader((1 - index, 2))),
            "plain": trained(keras.Model.fit, loader()),
            "mapped": trained(keras.Model.fit, loader().map(lambda x, y: (x, y))),
            "followed": trained(keras.Model.fit, gl.Loader(SOURCE, 4, shard=(index, 2), workers=0), shuffle=True),
            "whole": trained(gl.fit, loader(), folder / f"whole-{index}", 1),
            "other dataset": rows_in_a_step(other),
        }
    )

    def save_unless_killed(into, saved, keeps_previous, save=checkpoint.save):
        """The second process dies when the first has made a save that it has not."""
        while index and saved.step == 5:
            time.sleep(0.2)
            if (theirs := checkpoint.load(folder / "run-0")) and theirs.step == 5:
                os.kill(os.getpid(), signal.SIGKILL)
        save(into, saved, keeps_previous)

    checkpoint.save = save_unless_killed
    trained(gl.fit, loader(), folder / f"run-{index}", 1)
elif stage == "divided":

    def whole(kind):
        return kind(SOURCE, 8, shuffle=True, drop_remainder=True, workers=0)

    batches, run = whole(gl.Batches), folder / f"run-{index}"
    trained(gl.fit, whole(gl.Loader), run, epochs=1)
    write(
        {
            "expected": sum(x.sum(0) for _ in range(2) for x, _ in batches).tolist(),
            "halved": refusal(gl.fit, loader()),
            "plain": trained(keras.Model.fit, whole(gl.Loader)),
            "resumed": trained(gl.fit, whole(gl.Loader), run),
        }
    )
else:
    write(
        {
            "early": trained(keras.Model.fit, early or loader()),
            "resumed": trained(gl.fit, loader(), folder / f"run-{index}", 1),
            "lost folder": refusal(gl.fit, loader(), folder / ("lost" if index else "run-0")),
        }
    )

if way == "torch":
    # Gloo's thread may still be freeing a collective's tensors, and aborts the process if Python is shutting down.
    os._exit(0)
