import pytest

pytest.register_assert_rewrite("released.checks")


@pytest.fixture(scope="session")
def input_folder(tmp_path_factory):
    from released import inputs

    inputs.write_files(folder := tmp_path_factory.mktemp("inputs"))
    return folder


@pytest.fixture
def among_inputs(input_folder):
    from released import running

    with running.quietly_in(input_folder):
        yield
