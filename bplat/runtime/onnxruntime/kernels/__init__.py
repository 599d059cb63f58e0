"""BPLAT's own CPU operators for ONNX Runtime. pip compiles them on x86-64 Linux, if it finds a C compiler."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from bplat.card import Card

STEP = 16  # every width must be a multiple of this
COLUMNS = 64  # in one panel of the VNNI product's weights
AVX2 = {"avx2", "fma"}
BUILDS = {"avx512": AVX2 | {"avx512f"}, "avx2": AVX2}  # the fastest first, with the CPU flags that it needs


@cache
def _flags() -> set[str]:
    return set(re.findall(r"\w+", Path("/proc/cpuinfo").read_text()))


@cache
def libraries() -> dict[str, str]:
    """The path of each build that is installed and that this CPU can run."""
    built = {name: spec.origin for name in BUILDS if (spec := find_spec(f"{__name__}.{name}")) and spec.origin}
    return {name: path for name, path in built.items() if BUILDS[name] <= _flags()}


def library() -> str | None:
    return next(iter(libraries().values()), None)


def product(library: str) -> str | None:
    """The library's int8 product for this CPU. None where ONNX Runtime's own has instructions that ours lack."""
    if "amx_int8" in _flags():
        return None
    if "avx512_vnni" in _flags() and library == libraries().get("avx512"):
        return "VnniProduct"
    return None if _flags() & {"avx512bw", "avx_vnni"} else "Avx2Product"


def apply_to(card: Card) -> bool:
    """Whether this is a graph of the kind that they speed up."""
    return card.export is not None and bool(card.export.blocks) and card.export.precision != "fp16"
