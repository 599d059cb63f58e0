"""The installed TensorRT, which is `tensorrt` or `tensorrt-rtx`, and its log."""

import importlib
from collections import deque
from functools import cache
from importlib.util import find_spec
from typing import Any

from bplat.errors import BplatError, OutOfMemoryError, UnavailableError, first_line
from bplat.runtime.gpu import compute_capability, describe_gpu, reports_no_memory

OLDEST_GPU = (7, 5)  # compute capabilities
RTX_GPUS, ALL_RTX_GPUS_FROM = {(8, 0), (8, 6), (8, 9)}, (12, 0)  # those that tensorrt-rtx builds for

_errors: deque[str] = deque(maxlen=8)


@cache
def tensorrt() -> Any:
    name = next((name for name in ("tensorrt", "tensorrt_rtx") if find_spec(name)), None)
    if name is None:
        raise UnavailableError("TensorRT is not installed: in bplat's checkout, run pip install '.[tensorrt]'")
    try:
        return importlib.import_module(name)
    except (ImportError, OSError) as error:
        raise UnavailableError(f"{name} does not load ({first_line(error)}): reinstall it") from error


def name_and_version() -> str:
    return f"{tensorrt().__name__} {tensorrt().__version__}"


def is_rtx() -> bool:
    return bool(tensorrt().__name__ == "tensorrt_rtx")


def require_support(index: int) -> None:
    """tensorrt-rtx would build an engine whatever the GPU, and only then fail to load it."""
    capability = compute_capability(index)
    if capability < OLDEST_GPU:
        raise UnavailableError(f"TensorRT does not support {describe_gpu(index)}")
    if is_rtx() and capability not in RTX_GPUS and capability < ALL_RTX_GPUS_FROM:
        raise UnavailableError(
            f"tensorrt-rtx's engines do not run on {describe_gpu(index)}: "
            "in bplat's checkout, run pip install '.[tensorrt]'"
        )


@cache
def logger() -> Any:
    """Keeps errors for `failure` and prints nothing, since a build that succeeds logs some too.

    TensorRT keeps the first logger that it is given, for the life of the process.
    """
    base = tensorrt().ILogger

    class Logger(base):  # type: ignore[misc, valid-type]
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(base.ERROR):
                _errors.append(" ".join(message.split()))

    return Logger()


def forget_errors() -> None:
    _errors.clear()


def failure(message: str, kind: type[BplatError] = UnavailableError) -> BplatError:
    """The error to raise after a call has returned None or False, with the cause that TensorRT logged."""
    logged = list(_errors)
    forget_errors()
    if any(map(reports_no_memory, logged)):
        return OutOfMemoryError("TensorRT ran out of GPU memory: lower --max-batch, or free some (see nvidia-smi)")
    return kind(f"{message} (TensorRT logged: {logged[-1][:300]})" if logged else message)
