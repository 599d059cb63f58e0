"""BPLAT whole, with the methods that timm expects of a model."""

from collections.abc import Sequence

import torch
from timm.models._features import feature_take_indices
from torch import Tensor, nn

from bplat.model.block import Block
from bplat.model.config import Config
from bplat.model.routing import Router
from bplat.model.stem import Stem


class BPLAT(nn.Module):
    """Normalised float images [B, 3, height, width] to logits. Any height and width will do."""

    def __init__(
        self,
        config: Config,
        num_classes: int = 1000,
        drop_rate: float = 0.0,
        drop_path_rate: float = 0.0,
        global_pool: str = "avg",
    ) -> None:
        super().__init__()
        self.config = config
        self.num_features = self.head_hidden_size = self.embed_dim = config.width
        self.feature_info = [
            {"module": f"blocks.{index}", "num_chs": config.width, "reduction": config.patch_size}
            for index in range(config.depth)
        ]
        self.stem = Stem(config.width, config.patch_size)
        rates = torch.linspace(0, drop_path_rate, config.depth, device="cpu").tolist()
        self.blocks = nn.ModuleList(Block(config, index, rate) for index, rate in enumerate(rates))
        self.norm: nn.Module = nn.LayerNorm(config.width)
        self.head_drop = nn.Dropout(drop_rate)
        self.blocks.apply(_initialise)
        self.reset_classifier(num_classes, global_pool)

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(x))

    def forward_features(self, x: Tensor) -> Tensor:
        """Tokens, [B, N, C]."""
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return self.norm(x).flatten(1, 2)

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        x = x.mean(1) if self.global_pool else x
        return x if pre_logits else self.head(self.head_drop(x))

    def centroid_loss(self) -> Tensor:
        """The last training batch's mean L1 distance to the nearest centroid. The paper weights it by 1e-4."""
        losses = [module.loss for module in self.modules() if isinstance(module, Router)]
        return torch.stack(losses).mean() if losses else torch.zeros(())

    def get_classifier(self) -> nn.Module:
        return self.head

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        if global_pool not in (None, "", "avg"):
            raise ValueError(f"global_pool must be 'avg' or '', not {global_pool!r}")
        if global_pool is not None:
            self.global_pool = global_pool
        self.num_classes = num_classes
        head = nn.Linear(self.num_features, num_classes) if num_classes else nn.Identity()
        self.head: nn.Module = head.apply(_initialise).to(self.stem.after.weight)

    def no_weight_decay(self) -> set[str]:
        return {name for name, _ in self.named_parameters() if name.endswith("bias_table")}

    def forward_intermediates(
        self,
        x: Tensor,
        indices: int | list[int] | None = None,
        norm: bool = False,
        stop_early: bool = False,
        output_fmt: str = "NCHW",
        intermediates_only: bool = False,
    ) -> list[Tensor] | tuple[Tensor, list[Tensor]]:
        """The outputs of the blocks in `indices` (an int n means the last n), as NCHW or NLC."""
        if output_fmt not in ("NCHW", "NLC"):
            raise ValueError(f"output_fmt must be NCHW or NLC, not {output_fmt!r}")
        wanted, last = feature_take_indices(len(self.blocks), indices)
        x, taken = self.stem(x), []
        for index, block in enumerate(self.blocks):
            if stop_early and index > last:
                break
            x = block(x)
            if index in wanted:
                tokens = self.norm(x) if norm else x
                taken.append(tokens.permute(0, 3, 1, 2).contiguous() if output_fmt == "NCHW" else tokens.flatten(1, 2))
        return taken if intermediates_only else (self.norm(x).flatten(1, 2), taken)

    def prune_intermediate_layers(
        self, indices: int | list[int] = 1, prune_norm: bool = False, prune_head: bool = True
    ) -> Sequence[int]:
        wanted, last = feature_take_indices(len(self.blocks), indices)
        del self.blocks[last + 1 :]
        if prune_norm:
            self.norm = nn.Identity()
        if prune_head:
            self.reset_classifier(0, "")
        return wanted


def _initialise(module: nn.Module) -> None:
    if isinstance(module, nn.Linear):
        nn.init.trunc_normal_(module.weight, std=0.02)
        if module.bias is not None:
            nn.init.zeros_(module.bias)
