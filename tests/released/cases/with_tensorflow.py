"""The cases that need TensorFlow, which is imported only when one is built."""

import dataclasses
from functools import partial

import numpy as np
from released import user_code as user
from released.cases import streams
from released.cases.case import case

import genloader as gl
from genloader.sources import FromDataset


def sized():
    import tensorflow as tf

    return FromDataset(tf.data.Dataset.from_tensor_slices(np.arange(33).reshape(11, 3)))


def unsized():
    import tensorflow as tf

    numbers = tf.data.Dataset.range(12).filter(lambda n: n != 4)
    return FromDataset(numbers.map(lambda n: {"run": tf.range(n % 4 + 1), "text": tf.strings.as_string(n)}))


CASES = {
    "FromDataset": dataclasses.replace(
        case(lambda: sized().pipe(gl.Map(user.redraw))), built_in=partial(FromDataset, None)
    ),
    "FromDataset, unsized": case(unsized, shuffle=True, shuffle_buffer=5, buckets=[3]),
    "Loader": dataclasses.replace(streams.CASES["global draws, small buffer"], loader="Loader"),
    "Loader, steps": dataclasses.replace(streams.CASES["buckets, steps"], loader="Loader"),
}

CACHES = {"FromDataset": lambda directory: gl.cache(sized(), directory)}
