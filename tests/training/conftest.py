import pytest
import timm
import torch
from timm.models._hub import save_for_hf

from bplat.training.api import train


@pytest.fixture(scope="session")
def first_run(colours, tmp_path_factory):
    """A checkpoint that knows `colours`, and held 12 of them out."""
    settings = {"model.width": 32, "model.depth": 1, "keep": "best"}
    out = tmp_path_factory.mktemp("runs") / "first"
    return train(colours, out, epochs=3, batch_size=8, lr=0.005, set=settings, threads=1, device="cpu")


@pytest.fixture(scope="session")
def parent(tmp_path_factory):
    """A random ViT, 32 wide and 2 deep, whose sublayers move the stream as much as a trained one's do."""
    arguments = {"embed_dim": 32, "depth": 2, "num_heads": 2, "patch_size": 4, "init_values": 0.5, "reg_tokens": 1}
    torch.manual_seed(0)
    model = timm.create_model("test_vit.r160_in1k", **arguments)
    for weight in model.blocks.parameters():
        if weight.ndim == 2:
            torch.nn.init.normal_(weight, std=weight.shape[1] ** -0.5)
    folder = tmp_path_factory.mktemp("parent")
    save_for_hf(model, folder, model_args=arguments, safe_serialization=True)
    return f"local-dir:{folder}"
