"""Where a corrected default has changed a stream, a released state still loses no sample, or is refused."""

import pytest
from released import store
from released.cases.streams import CORRECTED
from support import flat

import genloader as gl

MIXES = [name for name in CORRECTED if "mix" in name]


def loader_and_state(name):
    case = CORRECTED[name]
    return gl.Batches(case.source(), **case.options), store.read_json("streams.json")[name]["state"]


@pytest.mark.parametrize("name", [name for name in CORRECTED if name not in MIXES])
def test_a_released_state_goes_on_where_it_was(name):
    loader, state = loader_and_state(name)
    whole = [flat([batch]) for batch in loader]
    loader.load_state_dict(state)
    assert flat(loader) == [value for batch in whole[state["batch"] :] for value in batch]


@pytest.mark.parametrize("name", MIXES)
def test_the_state_of_a_mix_that_is_dealt_otherwise_is_refused(name):
    loader, state = loader_and_state(name)
    with pytest.raises(ValueError, match="dealing of a mix to shards"):
        loader.load_state_dict(state)
