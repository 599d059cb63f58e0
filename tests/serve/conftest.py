import pytest

from bplat import Classifier
from tests.serve.process import serving


@pytest.fixture(scope="session")
def server():
    with serving("--threads", 2) as running:
        yield running


@pytest.fixture(scope="session")
def eager():
    return Classifier(backend="torch", device="cpu", threads=1)
