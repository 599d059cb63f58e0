import pytest

from tests.serve.process import serving


@pytest.fixture(scope="session")
def server():
    with serving("--threads", 2) as running:
        yield running
