import pytest

from bplat.export.exporter import to_graph
from tests.models import TINY, lively
from tests.serve.process import serving


@pytest.fixture(scope="session")
def server():
    with serving("--threads", 2) as running:
        yield running


@pytest.fixture(scope="session")
def tiny_graph(tmp_path_factory):
    """An ONNX file unlike the bundled one: another name and size, untrained, and without clusters."""
    path = tmp_path_factory.mktemp("graph") / "tiny.onnx"
    path.write_bytes(to_graph(*lively("n", 16, cluster_heads=0, **TINY)).content)
    return path
