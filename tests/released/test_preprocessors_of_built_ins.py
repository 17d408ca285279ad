"""Every built-in case that draws nothing has a preprocessor, which can be saved and loaded."""

import pytest
from released import user_code
from released.cases import built_ins

import genloader as gl

CASES = {name: case for name, case in built_ins.CASES.items() if not name.startswith("Albumentations")}


@pytest.mark.usefixtures("among_inputs")
@pytest.mark.parametrize("name", CASES)
def test_it_is_saved_or_refused_for_its_draws(name, tmp_path):
    case = CASES[name]
    try:
        preprocessor = gl.Preprocessor(gl.Batches(case.source(), **case.options))
    except ValueError as error:
        assert "draws random numbers" in str(error)
        return
    preprocessor.save(tmp_path)  # It compares the results of the saved form with its own.
    assert gl.Preprocessor.load(tmp_path, imports=[user_code, "numpy"]).signature == preprocessor.signature
