"""The BPLAT network. Importing this package registers bplat_n, bplat_t, bplat_s and bplat_b with timm."""

from bplat.model import registry  # noqa: F401
from bplat.model.checkpoint import load_checkpoint
from bplat.model.network import BPLAT
from bplat.model.pyramid import FeaturePyramid

__all__ = ["BPLAT", "FeaturePyramid", "load_checkpoint"]
