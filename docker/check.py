#!/usr/bin/env python3
"""Build the images, and take each through a container's life: start, health check, a photograph, SIGTERM.

It uses Docker, or buildah where no Docker engine runs. Without a GPU, the GPU image must stop and say why.
"""

import argparse
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
PHOTOGRAPH = ROOT / "export/photos/chelsea.jpg"
START_SECONDS = 900  # a GPU's first start builds an engine


def output(*command: str) -> str:
    return subprocess.check_output(command, text=True).strip()


def succeeds(*command: str) -> bool:
    return bool(shutil.which(command[0])) and subprocess.run(command, capture_output=True).returncode == 0


class Docker:
    """A container with the restrictions that compose.yaml gives it."""

    build = ("docker", "build")

    def __init__(self, image: str, model: Path, port: int, gpu: bool) -> None:
        flags = ["--read-only", "--tmpfs=/tmp", "--cap-drop=ALL", f"--publish=127.0.0.1:{port}:8000"]
        flags += [f"--volume={model.parent}:/models:ro", f"--env=BPLAT_MODEL=/models/{model.name}"]
        self.id = output("docker", "create", *flags, *["--gpus=all"] * gpu, image)
        self.process = subprocess.Popen(["docker", "start", "--attach", self.id], stderr=subprocess.PIPE, text=True)
        self.size = int(output("docker", "image", "inspect", "--format={{.Size}}", image))

    def run(self, *command: str) -> str:
        return output("docker", "exec", self.id, *command)

    def is_healthy(self) -> bool:
        return output("docker", "inspect", "--format={{with .State.Health}}{{.Status}}{{end}}", self.id) == "healthy"

    def terminate(self) -> None:
        output("docker", "kill", "--signal=TERM", self.id)

    def remove(self) -> None:
        output("docker", "rm", "--force", "--volumes", self.id)


class Buildah:
    """It runs the image's own commands as the image's user, but on the host's network and with no GPU."""

    build = ("buildah", "bud", "--format=docker")

    def __init__(self, image: str, model: Path, port: int, gpu: bool) -> None:
        self.id = output("buildah", "from", "--pull-never", image)
        self._config = json.loads(output("buildah", "inspect", "--type=image", image))["Docker"]["config"]
        variables = ["BPLAT_HOST=127.0.0.1", f"BPLAT_PORT={port}", f"BPLAT_MODEL=/models/{model.name}"]
        flags = ["--network=host", f"--volume={model.parent}:/models:ro", *(f"--env={pair}" for pair in variables)]
        self._run = ["buildah", "run", *flags, self.id, "--"]
        kilobytes = output("du", "--summarize", "--apparent-size", output("buildah", "mount", self.id)).split()[0]
        self.size = 1024 * int(kilobytes)
        command = self._config["Entrypoint"] + self._config["Cmd"]
        self.process = subprocess.Popen([*self._run, *command], stderr=subprocess.PIPE, text=True)

    def run(self, *command: str) -> str:
        return output(*self._run, *command)

    def is_healthy(self) -> bool:
        return succeeds(*self._run, *self._config["Healthcheck"]["Test"][1:])

    def terminate(self) -> None:
        """buildah answers SIGTERM by killing the container, so the signal goes to the container's first process."""
        process = Path("/proc", str(self.process.pid))
        while (process / "comm").read_text().strip() != self._config["Entrypoint"][0]:
            (child,) = (pid for children in process.glob("task/*/children") for pid in children.read_text().split())
            process = Path("/proc", child)
        os.kill(int(process.name), signal.SIGTERM)

    def remove(self) -> None:
        self.process.terminate()
        output("buildah", "rm", self.id)


def classify(port: int) -> dict[str, Any]:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}/classify?top_k=2", PHOTOGRAPH.read_bytes(), timeout=60) as reply:
        return json.load(reply)


def check_service(container: Docker | Buildah, port: int) -> None:
    deadline = time.monotonic() + START_SECONDS
    while not container.is_healthy():
        if container.process.poll() is not None:
            sys.exit(f"the container stopped before it was healthy:\n{container.process.communicate()[1]}")
        if time.monotonic() > deadline:
            sys.exit(f"the container was not healthy after {START_SECONDS} s")
        time.sleep(2)
    user = container.run("id", "-u")
    if user == "0":
        sys.exit("the container runs as root")
    print(f"healthy, as user {user}; {PHOTOGRAPH.name} gets {json.dumps(classify(port))}")
    container.terminate()
    log = container.process.communicate(timeout=90)[1]
    print(log, end="")
    if container.process.returncode:
        sys.exit(f"after SIGTERM the container exited with {container.process.returncode}")
    print("after SIGTERM it exited with 0")


def check_refusal(container: Docker | Buildah) -> None:
    log = container.process.communicate(timeout=300)[1]
    if not container.process.returncode or "NVIDIA driver" not in log:
        sys.exit(f"without a GPU, the container should stop and name the driver, but it said:\n{log}")
    print(f"there is no GPU here, and it stopped as it should: {log.strip()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image", choices=["cpu", "gpu"], action="append", help="default: both")
    parser.add_argument("--model", type=Path, default=ROOT / "bplat/pretrained/bplat-n-cifar10.onnx")
    parser.add_argument("--build-arg", action="append", default=[], help="such as TENSORRT=tensorrt-rtx or BASE=...")
    parser.add_argument("--no-build", action="store_true", help="check the images that are already built")
    options = parser.parse_args()
    if not options.model.is_file():
        sys.exit(f"no such model file: {options.model}")
    tool = Docker if succeeds("docker", "info") else Buildah
    if tool is Buildah and not shutil.which("buildah"):
        sys.exit("this needs a running Docker engine, or buildah")
    has_gpu = tool is Docker and succeeds("nvidia-smi", "-L")

    for kind in options.image or ["cpu", "gpu"]:
        image, arguments = f"bplat:{kind}", [f"--build-arg={pair}" for pair in options.build_arg]
        build = [*tool.build, *arguments, f"--file=docker/{kind}.Dockerfile", f"--tag={image}", "."]
        if not options.no_build and subprocess.run(build, cwd=ROOT).returncode:
            sys.exit(f"{image} did not build")
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        container = tool(image, options.model.resolve(), port, gpu=kind == "gpu" and has_gpu)
        try:
            print(f"{image}: {container.size / 1e6:.0f} MB")
            if kind == "cpu" or has_gpu:
                check_service(container, port)
            else:
                check_refusal(container)
        finally:
            container.remove()


if __name__ == "__main__":
    main()
