"""Which backend runs an artifact, and why."""

import importlib
from dataclasses import replace

from bplat.errors import BplatError, UnavailableError, first_line
from bplat.runtime import kernels
from bplat.runtime.artifact import Artifact
from bplat.runtime.backend import Backend, Demand
from bplat.runtime.selftest import SelfTestError, run_self_test

MODULES = {"tensorrt": "tensorrt", "onnxruntime": "ort", "openvino": "openvino", "torch": "torch"}
# In order of preference: a backend, and the kind of device that it is tried on.
CANDIDATES = {
    "onnx": [("tensorrt", "cuda"), ("onnxruntime", "cuda"), ("openvino", "cpu"), ("onnxruntime", "cpu")],
    "engine": [("tensorrt", "cuda")],
    "checkpoint": [("torch", "cuda"), ("torch", "cpu")],
}
KINDS = {"onnx": "an ONNX file", "engine": "an engine", "checkpoint": "a checkpoint"}


def candidates(artifact: Artifact, backend: str, device: str) -> list[tuple[str, str]]:
    if backend not in ("auto", *MODULES):
        raise BplatError(f"unknown backend {backend!r}: use auto, {', '.join(MODULES)}")
    able = [(name, kind) for name, kind in CANDIDATES[artifact.kind] if backend in ("auto", name)]
    if not able:
        runners = " or ".join(dict(CANDIDATES[artifact.kind]))
        raise BplatError(f"{artifact.path} is {KINDS[artifact.kind]}, which runs in {runners}, not in {backend}")
    if kernels.suit(artifact.card) and kernels.library():  # with them, ONNX Runtime is the faster on a CPU
        able.sort(key=lambda candidate: candidate[0] == "openvino")
    if device == "auto":
        return [(name, "cpu" if kind == "cpu" else "cuda:0") for name, kind in able]
    # With no match, the backend itself says why it cannot use this device.
    return [(name, device) for name, kind in able if device.startswith(kind)] or [(able[0][0], device)]


def open_unchecked(artifact: Artifact, name: str, demand: Demand) -> Backend:
    return importlib.import_module(f"bplat.runtime.{MODULES[name]}_backend").open_backend(artifact, demand)


def open_checked(artifact: Artifact, name: str, demand: Demand) -> Backend:
    backend = open_unchecked(artifact, name, demand)
    run_self_test(backend, artifact.card)
    return backend


def choose_backend(artifact: Artifact, backend: str, demand: Demand) -> tuple[Backend, list[str]]:
    """The first that works and passes the self-test, and why each one before it was passed over."""
    passed_over, failures = list[str](), dict[str, BplatError]()
    for name, device in candidates(artifact, backend, demand.device):
        try:
            return open_checked(artifact, name, replace(demand, device=device)), passed_over
        except (UnavailableError, SelfTestError) as error:
            passed_over.append(f"{name} on {device}: {first_line(error)}")
            failures[name] = error
    # ONNX Runtime is always installed, so its reason is the one that says most about the file.
    raise failures.get("onnxruntime", failures[name])
