"""`Loader`, `fit` and `predict`. They import TensorFlow when called, so that `import genloader` does not."""

import functools
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any, Literal

from genloader.arguments import choice, flag
from genloader.errors import brief
from genloader.loading.batches import Batches, Feeder
from genloader.pipeline.source import Source

Combine = Literal["stitch", "mean"]


class Loader(Feeder):
    """The batches of a source as a `tf.data.Dataset`. Each pass over it is the next epoch.

    ```python
    model.fit(gl.Loader(source, batch_size=32, shuffle=True), epochs=5)
    ```

    It takes the same options as `Batches`, and gives the same data. Workers start with the first batch, and stay
    until `close()` or until the loader is dropped.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> "Loader":
        return object.__new__(_as_dataset(cls))  # type: ignore[arg-type]

    def __init__(self, source: Source, batch_size: int | None = 32, **options: Any) -> None:
        from genloader.keras import devices
        from genloader.keras.dataset import LoaderDataset
        from genloader.keras.passes import PlainPasses

        devices.hide_gpus_from_tensorflow_unless_it_trains()
        super().__init__(source, batch_size, **options)
        devices.prepare_for_several_processes(self._settings.shard)
        epochs = self._epochs
        epochs.feeds.must_keep_length = True
        passes = PlainPasses(epochs)
        length = passes.length()
        if epochs.can_follow_a_fit and (self._settings.shard or (0, 1))[1] > 1:
            length = None  # A shard may have another length once a fit shuffles it, and a graph cannot follow that.
        LoaderDataset.__init__(self, epochs.feeds, passes, length)  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "`shuffle=True` was passed", _UntrueShuffleWarning)

    def __iter__(self) -> Iterator[Any]:
        """This is here only for type checkers, which cannot see the base class that `__new__` adds."""
        return super().__iter__()  # type: ignore[misc]


class _MatchesWhileKerasOpensShuffledLoaders(type):
    def __subclasscheck__(cls, category: type) -> bool:
        dataset = sys.modules.get("genloader.keras.dataset")  # Some libraries copy the filters to their own workers.
        return category is UserWarning and hasattr(dataset, "is_fit_shuffled") and dataset.is_fit_shuffled()  # type: ignore[union-attr]


class _UntrueShuffleWarning(UserWarning, metaclass=_MatchesWhileKerasOpensShuffledLoaders):
    """Keras warns of every dataset that a fit's `shuffle=True` "will be ignored". A filter for this category hides
    that warning where the data is shuffled after all, and leaves it for every other dataset, where it is true.
    """


@functools.cache
def _as_dataset(kind: type) -> Any:
    """Keras takes only instances of `tf.data.Dataset`, which cannot be a base class until TensorFlow is imported."""
    from genloader.keras.dataset import LoaderDataset

    if issubclass(kind, LoaderDataset):
        return kind
    return type(kind.__name__, (kind, LoaderDataset), {"__module__": kind.__module__, "__doc__": kind.__doc__})


def fit(
    model: Any,
    loader: Loader,
    checkpoint: str | os.PathLike | None = None,
    save_every: int | None = None,
    *,
    strict: bool = True,
    **fit_arguments: Any,
) -> Any:
    """`model.fit` that continues from its last saved step when it is run again. Returns this run's `History`.

    Epochs may differ in length, and lose no batch. A fresh run starts at the loader's next epoch, or `initial_epoch`.

    Args:
        model: A compiled Keras 3 model, on any back end.
        loader: The training data.
        checkpoint: A folder for the state of the model, the callbacks and the data. With None, nothing is saved.
        save_every: Steps between saves. The end of each epoch is always saved.
        strict: With `False`, a checkpoint that was made with other data or loader options is taken too. The model and
            the callbacks are restored, and the interrupted epoch starts again.
        **fit_arguments: Such as `epochs`, `validation_data` and `callbacks`, as `model.fit` takes them.
    """
    if not isinstance(loader, Loader):
        raise TypeError(f"fit takes a Loader itself, with no .map() or the like after it; got {brief(loader)}.")
    from genloader.keras.fit import train

    return train(model, loader, checkpoint, save_every, flag("strict", strict), fit_arguments)


def predict(
    model: Any, loader: Loader | Batches, *, trim: bool = False, combine: Combine | None = None
) -> Iterator[tuple[Any, Any]]:
    """Yields `(item, prediction)` for each sample of one epoch. Labels in the samples are ignored.

    Args:
        trim: Outputs for each step or pixel lose the part that stands for the batch's padding, and packed rows are
            taken apart into their samples.
        combine: `"mean"` yields one prediction for each item, the mean over its samples, when the epoch is over.
            `"stitch"` yields a whole output for each image or volume that `Tiles` has cut, blended where tiles overlap.
    """
    if not isinstance(loader, Feeder):
        raise TypeError(f"predict takes a Loader itself, with no .map() or the like after it; got {brief(loader)}.")
    from genloader.keras.predict import predictions

    return predictions(
        model, loader, flag("trim", trim), None if combine is None else choice("combine", combine, Combine)
    )
