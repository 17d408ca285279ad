"""Batches and states are those of the release. A failure here means that users' data has changed."""

import pytest
from released import checks
from released.cases import built_ins, streams

CASES = streams.CASES | built_ins.CASES

pytestmark = [pytest.mark.usefixtures("among_inputs"), pytest.mark.parametrize("name", CASES)]


@pytest.fixture
def case(name):
    if name.startswith("Albumentations"):
        pytest.importorskip("albumentations")
    return CASES[name]


def test_two_epochs_are_as_released(name, case):
    checks.check_start(name, case)


def test_a_released_state_resumes_as_released(name, case):
    checks.check_resuming(name, case)
