"""The CPU kernels, one build for each vector size. All else is in pyproject.toml."""

import sysconfig
from pathlib import Path

from setuptools import Extension, setup

FOLDER = Path("bplat/runtime/onnxruntime/kernels")
BUILDS = {"avx2": ["-mavx2", "-mfma"], "avx512": ["-mavx2", "-mfma", "-mavx512f"]}

kernels = [
    Extension(
        f"bplat.runtime.onnxruntime.kernels.{name}",
        sorted(map(str, FOLDER.glob("*.c"))),
        depends=sorted(map(str, FOLDER.glob("*.h"))),
        extra_compile_args=["-O3", "-g0", "-fno-math-errno", "-fvisibility=hidden", *flags],
        optional=True,  # without a compiler, ONNX Runtime runs the graph as it is
    )
    for name, flags in BUILDS.items()
]
setup(ext_modules=kernels if sysconfig.get_platform() == "linux-x86_64" else [])
