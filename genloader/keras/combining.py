"""Makes one prediction of many: the mean over an item's samples, or a whole image from its tiles.

A model's outputs may be a structure of arrays. Each array is combined by itself.
"""

import dataclasses
import functools
import pickle
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from genloader.errors import brief
from genloader.loading.batches import Batches, Feeder
from genloader.pipeline.source import Pipe, Source
from genloader.pipeline.transform import Transform
from genloader.transforms.image.tiles import KeepingPlace, PlacedTiles, Tiles

# These options would reorder tiles or leave some out, or have no use among tiles of one size.
_IN_ORDER = {
    "shuffle": False,
    "shuffle_buffer": None,
    "steps": None,
    "drop_remainder": False,
    "buckets": None,
    "batch_budget": None,
    "pad_to_multiple_of": None,
    "pack": None,
    "pack_split": False,
}


def averaged(predictions: Iterable[tuple[Any, Any]]) -> Iterator[tuple[Any, Any]]:
    """The mean for each item. A shuffle scatters an item's samples, so nothing is yielded before the epoch's end."""
    means: dict[Hashable, _Mean] = {}
    for item, outputs in predictions:
        if (key := _key_of(item)) not in means:
            means[key] = _Mean(item, outputs)
        means[key].add(outputs)
    for mean in means.values():
        yield mean.item, mean.result()


class _Mean:
    def __init__(self, item: Any, outputs: Any) -> None:
        self.item, self._count = item, 0
        self._sums = keras.tree.map_structure(lambda one: np.zeros(np.shape(one), _precision(one, "mean")), outputs)

    def add(self, outputs: Any) -> None:
        self._count += 1
        for total, output in zip(keras.tree.flatten(self._sums), keras.tree.flatten(outputs)):
            if total.shape != np.shape(output):
                raise ValueError(
                    f"combine='mean' needs outputs of one shape for each item, but {brief(self.item)} has "
                    f"{total.shape} and {np.shape(output)}. Give its samples one size."
                )
            total += output

    def result(self) -> Any:
        return keras.tree.map_structure(lambda total: total / self._count, self._sums)


def placed_tiles(loader: Feeder) -> tuple[Batches, tuple[int, ...]]:
    """A second loader, whose samples are the first one's tiles in order, each with its place. Also the tiles' size.

    The user's own samples hold no places, as a model is trained on them too.
    """
    source: Source = loader.source
    steps: list[Transform] = []
    while isinstance(source, Pipe) and not any(isinstance(step, Tiles) for step in steps):
        steps = [*source.transforms, *steps]
        source = source.source
    for number, tiles in reversed(list(enumerate(steps))):
        if isinstance(tiles, Tiles):
            placed = source.pipe(*steps[:number], PlacedTiles(tiles), *map(KeepingPlace, steps[number + 1 :]))
            options = dataclasses.replace(loader._settings, **_IN_ORDER)  # type: ignore[arg-type]
            batches = Batches(placed, **vars(options))
            if batches._epochs.feeds.plan.lanes:
                raise ValueError(
                    "combine='stitch' cannot read a mix that weighs samples, as that repeats some tiles and leaves out "
                    "others. Mix the sources without weights."
                )
            return batches, tiles.size
    raise ValueError(
        "combine='stitch' needs a loader whose source ends in a pipe with Tiles. If the source is split, mixed, "
        "cached or wrapped, add Tiles after that, as in gl.cache(source, folder).pipe(T.Tiles(256))."
    )


def stitched(tiles: Iterable[tuple[Any, np.ndarray, Any]], size: Sequence[int]) -> Iterator[tuple[Any, Any]]:
    """Takes the item, the place and the outputs of each tile, and yields each image as soon as it is whole."""
    # A pixel weighs more the further it lies from its tile's edges, where a model sees least. So no seam shows.
    ramps = [np.minimum(np.arange(1, side + 1), np.arange(side, 0, -1)).astype("float32") for side in size]
    weights = functools.reduce(np.multiply.outer, ramps)
    canvas = None
    for item, (start, whole), outputs in tiles:
        if not start.any():
            canvas = _Canvas(_key_of(item), tuple(whole), weights, outputs)
        # The image has no canvas of its own if its first tile was skipped after an error.
        if canvas and canvas.key == _key_of(item):
            canvas.add(start, outputs)
            if (start + size >= whole).all():
                if canvas.is_whole():
                    yield item, canvas.result()
                canvas = None


class _Canvas:
    """The weighted sums of the outputs for one image."""

    def __init__(self, key: Hashable, size: tuple[int, ...], tile_weights: np.ndarray, outputs: Any) -> None:
        self.key, self._tile_weights, self._weights = key, tile_weights, np.zeros(size, "float32")
        self._sums = keras.tree.map_structure(self._zeros_for, outputs)

    def _zeros_for(self, output: np.ndarray) -> np.ndarray:
        tile = self._tile_weights.shape
        if output.shape[: len(tile)] != tile:
            raise ValueError(
                f"combine='stitch' needs an output for each pixel of a tile of {tile}, but the model gave "
                f"{output.shape} for a tile. For one output for each item, pass combine='mean'."
            )
        return np.zeros(self._weights.shape + output.shape[len(tile) :], _precision(output, "stitch"))

    def add(self, start: np.ndarray, outputs: Any) -> None:
        place = tuple(map(slice, start, start + self._tile_weights.shape))
        unpadded = tuple(map(slice, self._weights[place].shape))
        weights = self._tile_weights[unpadded]
        self._weights[place] += weights
        for total, output in zip(keras.tree.flatten(self._sums), keras.tree.flatten(outputs)):
            total[place] += output[unpadded] * _with_axes_of(weights, output)

    def is_whole(self) -> bool:
        """Whether every pixel has an output. Some have none if a tile was skipped after an error."""
        return bool(self._weights.all())

    def result(self) -> Any:
        for total in keras.tree.flatten(self._sums):
            total /= _with_axes_of(self._weights, total)
        return self._sums


def _with_axes_of(weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.expand_dims(weights, tuple(range(weights.ndim, values.ndim)))


def _precision(output: Any, combine: str) -> np.dtype:
    """The dtype of the sums, and of the result."""
    if (dtype := np.asarray(output).dtype).kind in "biuOSU":
        raise ValueError(
            f"combine={combine!r} cannot blend the model's output of {dtype}. Let the model give probabilities or "
            "logits, and choose the class afterwards."
        )
    return np.promote_types(dtype, "float32")


def _key_of(item: Any) -> Hashable:
    """Equal items get equal keys, even if they are lists, dicts or arrays."""
    try:
        hash(item)
    except TypeError:
        return pickle.dumps(item)
    return item
