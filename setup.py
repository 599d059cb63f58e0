"""What pyproject.toml cannot say: the packages, the parts in C, and how an editable install is found."""

import sysconfig
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.editable_wheel import editable_wheel

FOLDERS = {"bplat": "bplat"} | {f"bplat.{name}": name for name in ("export", "model", "serve", "training")}
KERNELS = Path("bplat/runtime/onnxruntime/kernels")
BUILDS = {"avx2": ["-mavx2", "-mfma"], "avx512": ["-mavx2", "-mfma", "-mavx512f"]}  # one for each vector size


class EditableWheel(editable_wheel):
    """Lets a script that lies beside a clone called `bplat` import the package.

    Python takes that clone for an empty namespace package before it asks setuptools' finder, so that one goes first.
    """

    def _install_namespaces(self, installation_dir: str, pth_prefix: str) -> None:
        super()._install_namespaces(installation_dir, pth_prefix)
        line = "import sys; sys.meta_path.sort(key=lambda finder: '__editable___bplat' not in finder.__module__)\n"
        Path(installation_dir, "bplat-editable.pth").write_text(line)


kernels = [
    Extension(
        ".".join([*KERNELS.parts, name]),
        sorted(map(str, KERNELS.glob("*.c"))),
        depends=sorted(map(str, KERNELS.glob("*.h"))),
        extra_compile_args=["-O3", "-g0", "-fno-math-errno", "-fvisibility=hidden", *flags],
        optional=True,  # without a compiler, ONNX Runtime runs the graph as it is
    )
    for name, flags in BUILDS.items()
]
bicubic = Extension(
    "bplat.images.bicubic",
    ["bplat/images/bicubic.c"],
    extra_compile_args=["-O3", "-g0", "-ffp-contract=off"],
    optional=True,  # without a compiler, Pillow resizes
)
subpackages = [f"{package}.{name}" for package, folder in FOLDERS.items() for name in find_packages(folder)]
setup(
    packages=[*FOLDERS, *subpackages],
    package_dir=FOLDERS,
    ext_modules=[*kernels, bicubic] if sysconfig.get_platform() == "linux-x86_64" else [],
    cmdclass={"editable_wheel": EditableWheel},
)
