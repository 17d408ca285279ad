"""How long a model on an NVIDIA GPU waits for randomly cropped JPEGs, and what each loader takes of the GPU's memory.

Set KERAS_BACKEND to choose the back end. A loader whose library is not installed is left out. The wait is the time
that a step of `model.fit` takes over one whose batch is on the GPU already, so it includes the copy.
"""

import functools
import importlib.util
import itertools
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jobs
import native
from timing import CORES, add_selection, command_line, epoch_seconds, in_turns, method

import genloader as gl
from genloader import transforms as T

MODELS = ["ResNet50", "MobileNetV3Small"]
EPOCHS = 3
READY = "A batch on the GPU"


def with_genloader(kind: Callable, root: Path, batch_size: int) -> Iterable:
    return kind(gl.sources.ImageFolder(root).pipe(T.RandomResizedCrop(224), T.RandomFlip()), batch_size, shuffle=True)


def with_tf_data(root: Path, batch_size: int) -> Iterable:
    photos: Any = native.files(sorted(root.glob("*/*")), lambda path: (native.cropped_and_flipped(path), 0))
    return photos.batch(batch_size).prefetch(2)


def with_torch(root: Path, batch_size: int) -> Iterable:
    import keras
    import torch
    from torchvision import datasets, io
    from torchvision.transforms import v2

    steps = v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), lambda image: image.permute(1, 2, 0)])
    options = {"num_workers": CORES, "persistent_workers": True, "pin_memory": keras.backend.backend() == "torch"}
    return torch.utils.data.DataLoader(
        datasets.ImageFolder(root, steps, loader=io.decode_image), batch_size, shuffle=True, **options
    )


# Each with the library that it needs. Ours come first, so that no other has set the GPU up before them.
LOADERS = {
    "Batches": ("numpy", functools.partial(with_genloader, gl.Batches)),
    "Loader": ("tensorflow", functools.partial(with_genloader, gl.Loader)),
    "tf.data": ("tensorflow", with_tf_data),
    "DataLoader": ("torchvision", with_torch),
}


def used_megabytes() -> int:
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.check_output(query).split()))


def compiled(name: str) -> Any:
    import keras

    keras.config.set_dtype_policy("mixed_bfloat16")
    model = getattr(keras.applications, name)(weights=None, input_shape=(224, 224, 3))
    model.compile(keras.optimizers.SGD(1e-3), "sparse_categorical_crossentropy")
    return model


def step_seconds(model: Any, loader: Iterable, steps: int) -> float:
    """The first epoch is not timed: it compiles the model, and uses up what was read ahead."""
    import keras

    ends: list[float] = []
    clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(time.perf_counter()))
    data = {"x": loader}
    if isinstance(loader, list | gl.Batches):  # which Keras takes only as a generator
        data = {"x": (batch for _ in itertools.count() for batch in loader), "steps_per_epoch": steps}
    model.fit(**data, epochs=1 + EPOCHS, shuffle=False, callbacks=[clock], verbose=0)
    return (ends[-1] - ends[0]) / (EPOCHS * steps)


def main() -> None:
    parser = command_line(__doc__, rounds=3)
    add_selection(parser, "--models", MODELS)
    parser.add_argument("--batch-size", type=int, default=256)
    options = parser.parse_args()
    steps = max(1, round(40 * options.scale))
    import keras

    print(f"{method(options.rounds)}, Keras on {keras.backend.backend()}\n")
    with tempfile.TemporaryDirectory() as folder:
        jobs.write_data(Path(folder))
        (root := Path(folder, "photos")).mkdir()
        native.copies(sorted(Path(folder).glob("*.jpg")), root / "class", steps * options.batch_size)

        print("| Loader | MB taken on the GPU | Samples a second, alone |\n|---|--:|--:|")
        loaders = {}
        for name, (library, make) in LOADERS.items():
            if importlib.util.find_spec(library):
                before, loaders[name] = used_megabytes(), make(root, options.batch_size)
                seconds = [epoch_seconds(loaders[name]) for _ in range(1 + EPOCHS)][1:]
                rate = EPOCHS * steps * options.batch_size / sum(seconds)
                print(f"| {name} | {used_megabytes() - before} | {rate:,.0f} |", flush=True)

        ready = [tuple(map(keras.ops.convert_to_tensor, next(iter(loaders["Batches"]))))]
        print("\n| Model | Input | ms a step | Wait |\n|---|---|--:|--:|")
        for model_name in options.models:
            model = compiled(model_name)
            measures = {
                name: functools.partial(step_seconds, model, loader, steps)
                for name, loader in ({READY: ready} | loaders).items()
            }
            times = in_turns(measures, options.rounds)
            for name, step in times.items():
                print(f"| {model_name} | {name} | {1000 * step:.1f} | {1 - times[READY] / step:.1%} |", flush=True)


if __name__ == "__main__":
    main()
