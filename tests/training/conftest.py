import pytest

from bplat.training.api import train


@pytest.fixture(scope="session")
def first_run(colours, tmp_path_factory):
    """A checkpoint that knows `colours`, and held 12 of them out."""
    settings = {"model.width": 32, "model.depth": 1, "keep": "best"}
    out = tmp_path_factory.mktemp("runs") / "first"
    return train(colours, out, epochs=3, batch_size=8, lr=0.005, set=settings, threads=1, device="cpu")
