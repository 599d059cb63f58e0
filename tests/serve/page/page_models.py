"""Variants of the bundled model for the page's tests. Only the card differs, so making one takes no export."""

from dataclasses import replace

import onnx

from bplat import pretrained
from bplat.card import CARD_KEY, Card


def variant(path, **changes):
    graph = onnx.load(pretrained.GRAPH)
    (entry,) = (entry for entry in graph.metadata_props if entry.key == CARD_KEY)
    card = replace(Card.from_json(entry.value, path), name=path.stem, **changes)
    entry.value = card.to_json()
    onnx.save(graph, path)
    return path
