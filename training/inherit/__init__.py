"""How a BPLAT takes its first weights from a pretrained ViT. Start at `convert.py`."""
