#!/usr/bin/env python3
"""Build the images, and start them as Docker and each platform would: probes, a photograph, SIGTERM.

A container gets no network, and is called from inside. Without a GPU, the GPU image must stop and say why.
"""

import argparse
import base64
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PHOTOGRAPH = (ROOT / "export/photos/chelsea.jpg").read_bytes()
INSTANCES = json.dumps({"instances": [{"b64": base64.b64encode(PHOTOGRAPH).decode()}]}).encode()
START_SECONDS = 900  # a GPU's first start builds an engine
STOP_SECONDS = 30  # what SageMaker allows

# Programs for the image's own Python.
HAS_RESIZER = "import importlib.util as util; assert util.find_spec('bplat.images.bicubic')"
CALL = "import sys, urllib.request as r; print(r.urlopen(sys.argv[1], sys.stdin.buffer.read() or None).read().decode())"
GRPC_IS_READY = """
import grpc, sys
assert grpc.insecure_channel(sys.argv[1]).unary_unary("/grpc.health.v1.Health/Check")(b"") == bytes([8, 1])
"""


@dataclass(frozen=True)
class Platform:
    flags: str  # of docker run
    folder: str  # where the model is mounted
    address: str  # 127.0.0.2 is answered only by a server that listens on every address
    health: str
    predict: str
    body: bytes = PHOTOGRAPH
    grpc: str | None = None


LOCKED = "--read-only --tmpfs=/tmp --cap-drop=ALL"  # as in compose.yaml
IPV6_OFF = "--sysctl=net.ipv6.conf.all.disable_ipv6="
NAMED = "-e BPLAT_MODEL=/models"
VERTEX = "/v1/endpoints/1/deployedModels/2"
PLATFORMS = {
    "Docker": Platform(f"{LOCKED} {NAMED} {IPV6_OFF}1", "/models", "127.0.0.2:8000", "/v2/health/ready", "/classify"),
    "SageMaker": Platform("--user=0", "/opt/ml/model", "127.0.0.2:8080", "/ping", "/invocations"),
    "Vertex AI": Platform(
        f"{NAMED} -e AIP_HTTP_PORT=7080 -e AIP_STORAGE_URI= -e AIP_HEALTH_ROUTE={VERTEX}"
        f" -e AIP_PREDICT_ROUTE={VERTEX}:predict",
        "/models",
        "127.0.0.2:7080",
        VERTEX,
        f"{VERTEX}:predict",
        INSTANCES,
    ),
    "KServe, by IPv6": Platform(
        f"{LOCKED} {IPV6_OFF}0 --user=1000 -e STORAGE_URI=/mnt/models -e PORT=8080 -e BPLAT_NAME=mine",
        "/mnt/models",
        "[::1]:8080",
        "/v1/models/mine",
        "/v1/models/mine:predict",
        INSTANCES,
        grpc="[::1]:8081",
    ),
    "Hugging Face": Platform("", "/repository", "127.0.0.2:8000", "/ping", "/classify"),
}


def docker(*arguments: str, given: bytes = b"", check: bool = True) -> subprocess.CompletedProcess[bytes]:
    done = subprocess.run(["docker", *arguments], input=given, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    if check and done.returncode:
        sys.exit(f"docker {arguments[0]} failed:\n{done.stdout.decode()}")
    return done


def output(*arguments: str, given: bytes = b"") -> str:
    return docker(*arguments, given=given).stdout.decode().strip()


@contextmanager
def running(image: str, flags: list[str]) -> Iterator[str]:
    container = output("run", "--detach", "--network=none", *flags, image, "serve").splitlines()[-1]
    try:
        yield container
    finally:
        docker("rm", "--force", "--volumes", container)


def check_service(container: str, platform: Platform) -> str:
    """Returns the answer to the photograph."""
    python, url = ("exec", "--interactive", container, "python", "-c"), f"http://{platform.address}"
    deadline = time.monotonic() + START_SECONDS
    while docker(*python, CALL, url + platform.health, check=False).returncode:
        if output("inspect", "--format={{.State.Running}}", container) != "true" or time.monotonic() > deadline:
            sys.exit(f"the container did not become ready:\n{output('logs', container)}")
        time.sleep(1)
    answer = output(*python, CALL, url + platform.predict, given=platform.body)
    if platform.grpc:
        docker(*python, GRPC_IS_READY, platform.grpc)
    _, *health_check = json.loads(output("inspect", "--format={{json .Config.Healthcheck.Test}}", container))
    docker("exec", container, *health_check)

    docker("stop", "-t", str(STOP_SECONDS), container)
    status, log = output("wait", container), output("logs", container)
    if '"label"' not in answer or "using the bundled" in log or status != "0":
        sys.exit(f"it should answer with the mounted model and exit 0, and gave {answer} and {status}:\n{log}")
    return answer


def check_refusal(image: str, flags: list[str], cause: str) -> None:
    with running(image, flags) as container:
        status = subprocess.check_output(["docker", "wait", container], timeout=START_SECONDS)
        log = output("logs", container)
    if not int(status) or cause not in log:
        sys.exit(f"the container should stop and say {cause!r}, but it said:\n{log}")
    print(f"  stops as it should: {log}")


def check_image(image: str, model: Path, device_flags: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        check_refusal(image, [*device_flags, f"--volume={folder}:/opt/ml/model:ro"], "holds no model")
        check_refusal(image, [*device_flags, "--env=AIP_STORAGE_URI=gs://bucket/model"], "no remote storage")
        Path(shutil.copy(model, folder)).chmod(0o644)
        for name, platform in PLATFORMS.items():
            flags = [*device_flags, *platform.flags.split(), f"--volume={folder}:{platform.folder}:ro"]
            with running(image, flags) as container:
                print(f"  {name}: {check_service(container, platform)[:160]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image", choices=["cpu", "gpu"], action="append", help="default: both")
    parser.add_argument("--model", type=Path, default=ROOT / "bplat/pretrained/bplat-n-cifar10.onnx")
    parser.add_argument("--build-arg", action="append", default=[], help="such as TENSORRT=tensorrt-rtx or BASE=...")
    parser.add_argument("--network", default="default", help="of the build, such as host")
    parser.add_argument("--no-build", action="store_true", help="check the images that are already built")
    options = parser.parse_args()
    if not options.model.is_file():
        sys.exit(f"no such model file: {options.model}")
    if not shutil.which("docker"):
        sys.exit("this needs Docker")
    has_gpu = shutil.which("nvidia-smi") and not subprocess.run(["nvidia-smi", "-L"], capture_output=True).returncode

    for kind in options.image or ["cpu", "gpu"]:
        image = f"bplat:{kind}"
        flags = [f"--network={options.network}", *(f"--build-arg={pair}" for pair in options.build_arg)]
        build = ["docker", "build", *flags, f"--file=docker/{kind}.Dockerfile", f"--tag={image}", "."]
        if not options.no_build and subprocess.run(build, cwd=ROOT).returncode:
            sys.exit(f"{image} did not build")
        print(f"{image}: {int(output('image', 'inspect', '--format={{.Size}}', image)) / 1e6:.0f} MB")
        docker("run", "--rm", "--network=none", "--entrypoint=python", image, "-c", HAS_RESIZER)
        if kind == "gpu" and not has_gpu:
            check_refusal(image, [], "NVIDIA driver")
        else:
            check_image(image, options.model, ["--gpus=all"] if kind == "gpu" else [])


if __name__ == "__main__":
    main()
