"""What an ONNX file's card asks of a backend: which answers on the self-test's images, and how closely."""

from dataclasses import replace

import numpy as np
import onnx
from torch import nn

from bplat.card import Card
from bplat.export.exporter import with_card
from bplat.export.gate.checks import Check, at_most
from bplat.export.gate.gpu_rounding import rounding_session
from bplat.images.drawn import drawn_images
from bplat.runtime.artifact import Artifact
from bplat.runtime.backend import Backend, BackendOptions
from bplat.runtime.onnxruntime.cpu import CpuSession
from bplat.runtime.rounding import fp32_self_test_bound
from bplat.runtime.selftest import SelfTestError, median_bound, median_difference, run_self_test, spread

FP16_HEADROOM = 3  # over our imitation of a GPU's rounding
WIDEST_FP16_SHARE = 0.15  # of the spread
INT8_SHARE = 0.1  # of the spread. One activation that rounds to the next step soon moves all that follow it
RECHECK_HEADROOM = 4  # another CPU derives another fp32 bound


def with_self_test(artifact: Artifact, model: nn.Module, threads: int) -> Artifact:
    card, export = artifact.card, artifact.card.export
    assert export and card.self_test
    images, eager = drawn_images(card.self_test.seeds, card.size), np.array(card.self_test.logits, np.float32)
    if export.precision == "fp32":
        export = replace(export, self_test_bound=fp32_self_test_bound(model, card))
    elif export.precision == "fp16":
        error = median_difference(rounding_session(artifact, threads).run(images).logits, eager)
        bound = max(median_bound(eager, "fp16"), FP16_HEADROOM * error)
        export = replace(export, self_test_bound=min(bound, WIDEST_FP16_SHARE * spread(eager)))
    else:
        # Its scales fit the user's pictures, so on drawings it may be far from eager. The gate judges it on the former.
        own = CpuSession(artifact, BackendOptions("cpu", threads)).run(images).logits
        export = replace(export, self_test_logits=own.tolist(), self_test_bound=INT8_SHARE * spread(own))
    return with_card(onnx.load_from_string(artifact.content), replace(card, export=export))


def check_self_test(name: str, backend: Backend, card: Card) -> Check:
    try:
        run_self_test(backend, card)
    except SelfTestError as error:
        return Check(name, False, str(error))
    return Check(name, True, "passed")


def check_bound(card: Card, model: nn.Module) -> list[Check]:
    """A card whose bound is too wide would let any backend pass."""
    export = card.export
    assert export and card.self_test
    if export.self_test_bound is None:
        return []
    if export.precision == "fp32":
        widest = RECHECK_HEADROOM * fp32_self_test_bound(model, card)
    else:
        expected = np.array(export.self_test_logits or card.self_test.logits, np.float32)
        widest = spread(expected) * (INT8_SHARE if export.precision == "int8" else WIDEST_FP16_SHARE)
    return [at_most("the self-test's bound", export.self_test_bound, widest)]
