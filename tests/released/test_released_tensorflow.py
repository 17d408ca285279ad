"""The pins that need TensorFlow."""

import pytest
from released import checks
from released.cases.with_tensorflow import CASES

pytestmark = pytest.mark.usefixtures("among_inputs")


@pytest.mark.parametrize("name", CASES)
def test_two_epochs_are_as_released(name):
    checks.check_start(name, CASES[name])


@pytest.mark.parametrize("name", CASES)
def test_a_released_state_resumes_as_released(name):
    checks.check_resuming(name, CASES[name])
