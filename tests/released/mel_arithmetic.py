"""Tells whether this machine would have given `LogMel` and `MFCC` the cache keys that were recorded.

The release hashes their windows, filters and cosines, down to the last bit and to the attributes of SciPy's sparse
array. Where those differ, the release itself would not find the recorded entries.
"""

import math

import numpy as np
from released.digests import digest


def is_in_key(name):
    return name.startswith(("LogMel", "MFCC"))


def fingerprint():
    import scipy.fft
    import scipy.sparse

    x = np.linspace(0.01, 4, 1000)
    arrays = [
        np.hanning(2049),
        np.hamming(101),
        np.exp(x),
        np.sin(x),
        np.log10(x),
        10**x,
        np.interp(x, x[::7], x[::7] ** 2),
    ]
    arrays += [scipy.fft.dct(np.eye(size), norm="ortho") for size in (10, 26, 128)]
    sparse = vars(scipy.sparse.csr_array(np.eye(3)))
    layout = {name: str(getattr(value, "dtype", value)) for name, value in sparse.items()}
    return digest([[array.tobytes().hex() for array in arrays], [math.log(value) for value in x], layout])
