"""What every built-in stored under release 1.0.0 can be adopted."""

import pytest
from released import entries
from released.cases.caches import CASES


@pytest.mark.usefixtures("among_inputs")
@pytest.mark.parametrize("name", CASES)
def test_released_entries_are_adopted(name):
    entries.check_entries_are_adopted(name, CASES[name])
