"""BPLAT's own CPU operators for ONNX Runtime. pip compiles them on x86-64 Linux, if it finds a C compiler."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from bplat.card import Card
from bplat.families import family_of

STEP = 16  # every width must be a multiple of this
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


def multiply_bytes_faster() -> bool:
    """Whether our int8 product is the better one. ONNX Runtime's own uses AVX-512 and VNNI, where a CPU has them."""
    return not _flags() & {"avx512bw", "avx_vnni"}


def apply_to(card: Card) -> bool:
    """Whether this is a graph of the kind that they speed up."""
    static = family_of(card.architecture).graph_writer == "static"
    return static and card.export is not None and card.export.precision != "fp16"
