"""Which backend runs an artifact, and why."""

import copy
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from pkgutil import resolve_name

from bplat.errors import BplatError, NoGpuError, UnavailableError, first_line
from bplat.runtime.artifact import Artifact
from bplat.runtime.backend import Backend, BackendOptions, OptimisationError
from bplat.runtime.onnxruntime import kernels
from bplat.runtime.selftest import SelfTestError, run_self_test

# In order of preference: a backend, the kind of device that it runs on, and what opens it there.
OPENERS = {
    ("tensorrt", "cuda"): "tensorrt.backend:open_backend",
    ("onnxruntime", "cuda"): "onnxruntime.cuda:CudaSession",
    ("openvino", "cpu"): "openvino_backend:OpenVino",
    ("onnxruntime", "cpu"): "onnxruntime.cpu:CpuSession",
    ("torch", "cuda"): "torch_backend:open_backend",
    ("torch", "cpu"): "torch_backend:open_backend",
}
BACKENDS = {"onnx": ["tensorrt", "onnxruntime", "openvino"], "engine": ["tensorrt"], "checkpoint": ["torch"]}
KINDS = {"onnx": "an ONNX file", "engine": "an engine", "checkpoint": "a checkpoint"}


def candidates(artifact: Artifact, backend: str, device: str) -> list[tuple[str, str]]:
    choices = ["auto", *sorted({name for name, _ in OPENERS})]
    if backend not in choices:
        raise BplatError(f"unknown backend {backend!r}: use {', '.join(choices)}")
    able = [(name, kind) for name, kind in OPENERS if name in BACKENDS[artifact.kind] and backend in ("auto", name)]
    if not able:
        runners = " or ".join(BACKENDS[artifact.kind])
        raise BplatError(f"{artifact.path} is {KINDS[artifact.kind]}, which runs in {runners}, not in {backend}")
    if backend == "auto" and not find_spec("openvino"):
        able = [(name, kind) for name, kind in able if name != "openvino"]
    if kernels.apply_to(artifact.card) and kernels.library():  # with them, ONNX Runtime is the faster on a CPU
        able.sort(key=lambda candidate: candidate[0] == "openvino")
    if device == "auto":
        return [(name, "cpu" if kind == "cpu" else "cuda:0") for name, kind in able]
    if found := [(name, device) for name, kind in able if device.startswith(kind)]:
        return found
    if device == "cpu":
        raise UnavailableError("TensorRT needs a GPU: pass --device cuda, or serve the ONNX file in another --backend")
    raise UnavailableError("OpenVINO runs on the CPU only: pass --device cpu or another --backend")


def open_unchecked(artifact: Artifact, name: str, options: BackendOptions) -> Backend:
    """Only for the parity gate, which runs the self-test itself and reports it."""
    opener = OPENERS[name, options.device.partition(":")[0]]
    return resolve_name(f"bplat.runtime.{opener}")(artifact, options)


def open_checked(artifact: Artifact, name: str, options: BackendOptions, notes: list[str]) -> Backend:
    """A backend that has passed the self-test. If only a slower path does, `notes` gets a line that says so."""
    try:
        return _self_tested(open_unchecked(artifact, name, options), artifact)
    except OptimisationError as error:
        line = f"running without {error.optimisation}: {error}"
    plain = replace(options, optimise=False)
    try:
        backend = _self_tested(open_unchecked(artifact, name, plain), artifact)
    except SelfTestError as error:
        if name != "onnxruntime" or artifact.export.precision != "fp16":
            raise
        from bplat.runtime.onnx_file import widened

        line = f"computing in fp32: {error}"  # on a GPU, that is still far quicker than a CPU
        backend = _self_tested(open_unchecked(widened(artifact), name, plain), artifact)
    notes.append(line)
    return backend


def choose_backend(artifact: Artifact, backend: str, options: BackendOptions, notes: list[str]) -> Backend:
    """The first that works and passes the self-test. `notes` gets the reason for each one that was passed over."""
    failures: dict[str, BplatError] = {}
    for name, device in candidates(artifact, backend, options.device):
        try:
            return open_checked(artifact, name, replace(options, device=device), notes)
        except (UnavailableError, SelfTestError) as error:
            if not isinstance(error, NoGpuError):
                notes.append(f"passed over {name} on {device}: {first_line(error)}")
            failures[name] = copy.copy(error)  # without its traceback, which holds the failed backend's GPU memory
    # ONNX Runtime is always installed, so its reason is the one that says most about the file.
    raise failures.get("onnxruntime", failures[name])


def _self_tested(backend: Backend, artifact: Artifact) -> Backend:
    try:
        if artifact.kind == "checkpoint":
            _test_checkpoint(backend, artifact)
        else:
            run_self_test(backend, artifact.card)
    except SelfTestError as error:
        if backend.optimisation:
            raise OptimisationError(backend.optimisation, str(error)) from error
        raise
    return backend


def _test_checkpoint(backend: Backend, checkpoint: Artifact) -> None:
    """Its card records no tolerance. Measuring one takes a while, and in fp32 most models pass the default."""
    from bplat.runtime.eager import card_with_self_test

    if backend.precision == "fp32":
        with suppress(SelfTestError):
            run_self_test(backend, checkpoint.card)
            return
    run_self_test(backend, card_with_self_test(checkpoint, backend.precision))
