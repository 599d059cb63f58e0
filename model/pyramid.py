"""BPLAT as a detector's backbone: a simple feature pyramid, made from the last block alone as in ViTDet."""

from timm.layers import LayerNorm2d
from torch import Tensor, nn

from bplat.model.network import BPLAT


class FeaturePyramid(nn.Module):
    """Images to maps "0", "1", ... of `out_channels` each, at `strides`: what torchvision's detectors expect."""

    def __init__(self, body: BPLAT, out_channels: int = 256, strides: tuple[int, ...] = (4, 8, 16, 32)) -> None:
        super().__init__()
        if any(stride < 1 or stride & (stride - 1) for stride in strides):
            raise ValueError(f"strides must be powers of two, not {strides}")
        body.reset_classifier(0)
        self.body, self.out_channels = body, out_channels
        patch = body.config.patch_size
        self.levels = nn.ModuleList(_level(body.num_features, out_channels, patch, stride) for stride in strides)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        _, (tokens,) = self.body.forward_intermediates(images, 1, norm=True)
        return {str(index): level(tokens) for index, level in enumerate(self.levels)}


def _level(width: int, out_channels: int, patch: int, stride: int) -> nn.Sequential:
    level = nn.Sequential()
    if stride > patch:
        level.append(nn.MaxPool2d(stride // patch, ceil_mode=True))
    for _ in range((patch // stride).bit_length() - 1):
        level.extend([nn.ConvTranspose2d(width, width // 2, 2, 2), LayerNorm2d(width // 2), nn.GELU()])
        width //= 2
    level.extend([nn.Conv2d(width, out_channels, 1, bias=False), LayerNorm2d(out_channels)])
    return level.extend([nn.Conv2d(out_channels, out_channels, 3, padding=1, bias=False), LayerNorm2d(out_channels)])
