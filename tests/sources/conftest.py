import numpy as np
import pytest

import genloader as gl


@pytest.fixture(scope="session")
def read():
    """Every sample of a source, by the plain nested loop."""
    rng = np.random.default_rng(0)
    return lambda source: [sample for item in source.items() for sample in source.generate(item, rng)]


@pytest.fixture(scope="session")
def told():
    """Every sample of a source of records, with the message in the place of each bad record."""

    def samples_or_messages(source):
        for item in source.items():
            try:
                for sample in source.generate(item, None):
                    yield str(sample.error) if isinstance(sample, gl.Failed) else sample
            except ValueError as error:
                yield str(error)

    return lambda source: list(samples_or_messages(source))


@pytest.fixture(params=[False, True], ids=["indexed", "streamed"])
def stream(request):
    return request.param


@pytest.fixture(scope="session")
def outcomes():
    """Each item's sample, or its error, in order."""

    def attempt(source, item):
        try:
            return source.sample(item, None)
        except (ValueError, OSError) as error:
            return error

    return lambda source: [attempt(source, item) for item in source.items()]


@pytest.fixture
def write(tmp_path):
    """Writes text or bytes under the test's folder, exactly as given."""

    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write
