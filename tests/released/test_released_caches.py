"""What every built-in stored under release 1.0.0 can be adopted."""

import cv2
import pytest
from released import entries
from released.cases.caches import CASES


@pytest.mark.usefixtures("among_inputs")
@pytest.mark.parametrize("name", CASES)
def test_released_entries_are_adopted(name):
    if name.startswith(("RandomAffine", "RandomRotation")) and cv2.__version__.startswith("4."):
        pytest.skip("The entries were warped by OpenCV 5, and OpenCV 4 may give other pixels.")
    entries.check_entries_are_adopted(name, CASES[name])
