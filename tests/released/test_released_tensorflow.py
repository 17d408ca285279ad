"""The pins that need TensorFlow."""

import pytest
from released import checks, entries
from released.cases.with_tensorflow import CACHES, CASES

pytestmark = pytest.mark.usefixtures("among_inputs")


@pytest.mark.parametrize("name", CASES)
def test_two_epochs_are_as_released(name):
    checks.check_start(name, CASES[name])


@pytest.mark.parametrize("name", CASES)
def test_a_released_state_resumes_as_released(name):
    checks.check_resuming(name, CASES[name])


@pytest.mark.parametrize("name", CACHES)
def test_released_entries_are_adopted(name):
    entries.check_entries_are_adopted(name, CACHES[name])
