"""Compile the null GPU with gcc, against the CUDA headers in NVIDIA's wheels."""

import re
import shutil
import subprocess
import sysconfig
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).parent
WHEEL_LIBRARIES = ["libcudart.so.13", "libcublas.so.13", "libcublasLt.so.13", "libcudnn.so.9"]
DRIVER = "libcuda.so.1"


def from_wheels(pattern):
    nvidia = find_spec("nvidia")
    roots = nvidia.submodule_search_locations if nvidia else []
    return next((path for root in roots for path in Path(root).glob(pattern)), None)


def missing():
    """What the build needs and this machine lacks."""
    lacking = [] if sysconfig.get_platform() == "linux-x86_64" else ["x86-64 Linux"]
    lacking += [tool for tool in ("gcc", "nm") if not shutil.which(tool)]
    files = ["include/cuda.h", "include/crt/host_defines.h", *(f"lib/{name}" for name in WHEEL_LIBRARIES)]
    return lacking + [file for file in files if not from_wheels(f"*/{file}")]


def build(folder):
    """Return the environment variables under which a program runs on it."""
    include = from_wheels("cu13/include")
    functions = set(re.findall(r"\b(cu[A-Z]\w+(?=\()|cu[A-Z]\w+_v\d)\b", (include / "cuda.h").read_text()))
    for name in WHEEL_LIBRARIES:
        symbols = subprocess.check_output(["nm", "-D", "--defined-only", from_wheels(f"*/lib/{name}")], text=True)
        functions |= set(re.findall(r" T (_*cu\w+)", symbols))
    # Every function that no C file defines is counted and succeeds.
    others = [f'__attribute__((weak)) int {name}() {{ return count_call("{name}"); }}\n' for name in sorted(functions)]
    (folder / "others.c").write_text('#include "calls.h"\n' + "".join(others))

    def link(name, *inputs):
        flags = ["-shared", "-fPIC", "-D_GNU_SOURCE", f"-I{include}", f"-I{HERE}", f"-Wl,-soname,{name}"]
        subprocess.run(["gcc", *flags, "-o", name, *inputs], cwd=folder, check=True)

    link("libnullgpu.so", *HERE.glob("*.c"), "others.c")
    # Programs also ask for each library by its name and version. These are empty, and lead to the one above.
    for name in [DRIVER, *WHEEL_LIBRARIES]:
        (folder / "version").write_text(name + " { global: *; };")
        link(name, "-Wl,--version-script=version,--no-as-needed,-rpath,$ORIGIN", "libnullgpu.so")
    (folder / "libcuda.so").symlink_to(DRIVER)  # Triton links against it
    preload = " ".join(str(folder / name) for name in ["libnullgpu.so", DRIVER, *WHEEL_LIBRARIES])
    return {"LD_PRELOAD": preload, "LD_LIBRARY_PATH": str(folder), "TRITON_LIBCUDA_PATH": str(folder)}
