"""Compares a case with its pin."""

import numpy as np
from released import running, store


def check_start(name, case):
    summary, values, _ = running.from_the_start(case)
    assert summary == store.read_json("streams.json")[name]["start"]
    released = store.to_arrays(store.read_archive("values.npz").get(name, {}))
    assert values.keys() == released.keys()
    for field, expected in released.items():
        if expected.dtype == "int32":
            assert np.mean(values[field] != expected) <= case.tolerance.masks, field
        else:
            is_pixels = expected.dtype == "uint8"
            limit = case.tolerance.pixels if is_pixels else case.tolerance.floats * np.abs(expected).max()
            np.testing.assert_allclose(values[field].astype(float), expected, rtol=0, atol=limit, err_msg=field)


def check_resuming(name, case):
    pin = store.read_json("streams.json")[name]
    assert running.resumed(case, pin["state"]) == pin["resumed"]
