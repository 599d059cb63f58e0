"""What can be checked without a Docker engine or a cluster."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from bplat.runtime.onnxruntime.kernels import libraries
from bplat.serve.settings import Settings
from tests.images import CAT, ROOT
from tests.serve.process import serving
from tests.tools import program

DOCKER = ROOT / "docker"


def instructions(name, root):
    """The last value of each instruction, with the image's folders moved under `root`. RUN has all but apt's."""
    text = re.sub("/src|/opt/bplat", lambda found: f"{root}{found[0]}", (DOCKER / name).read_text().replace("\\\n", ""))
    steps = [line.split(None, 1) for line in text.splitlines() if line[:1].isupper()]
    return dict(steps) | {"RUN": " && ".join(step for kind, step in steps if kind == "RUN" and "apt-get" not in step)}


def environment(steps):
    return dict(pair.split("=") for pair in shlex.split(steps["ENV"]))


@pytest.mark.parametrize("name", ["cpu.Dockerfile", "gpu.Dockerfile"])
def test_the_dockerfile_passes_hadolint(name):
    done = subprocess.run([Path(sys.executable).with_name("hadolint"), DOCKER / name], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_the_gpu_image_is_built_by_the_cpu_images_steps_with_their_compiler():
    def steps(name):
        return re.findall(r"(?m)^(?:FROM|RUN|COPY| +&&) .*", (DOCKER / name).read_text().partition("\nENV")[0])

    cpu = [step.replace(" cpu ", ' "$TENSORRT" ') for step in steps("cpu.Dockerfile")]
    assert steps("gpu.Dockerfile")[: len(cpu)] == cpu and "gcc" in cpu[1]


def test_the_compose_file_is_valid_and_reserves_the_gpu():
    plugin = (
        shutil.which("docker") and not subprocess.run(["docker", "compose", "version"], capture_output=True).returncode
    )
    command = ["docker", "compose"] if plugin else [program("docker-compose")]
    resolved = yaml.safe_load(subprocess.check_output([*command, "-f", DOCKER / "compose.yaml", "config"]))
    assert resolved["services"]["gpu"]["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]


def test_the_gpu_images_settings_refuse_to_serve_from_the_cpu(no_gpu):
    env = environment(instructions("gpu.Dockerfile", "")) | {"BPLAT_HOST": "127.0.0.1", "BPLAT_PORT": "0"}
    env["BPLAT_CONTAINER_ROOT"] = "."
    done = subprocess.run(
        [sys.executable, "-m", "bplat", "serve"], env=env, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 1
    assert "--gpus all" in done.stderr


def test_the_cpu_images_steps_build_a_wheel_that_serves_without_the_checkout(tmp_path, eager):
    steps, source = instructions("cpu.Dockerfile", tmp_path), tmp_path / "src"
    for name in re.findall("(?m)^!(.+)", (ROOT / ".dockerignore").read_text()):
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    for built in source.rglob("*.so"):
        built.unlink()
    subprocess.run(steps["RUN"], shell=True, check=True, capture_output=True)
    shutil.rmtree(source)
    installed = {path.name for path in tmp_path.glob("opt/bplat/lib/*/site-packages/*")}
    assert not installed & {
        "torch",
        "timm",
        "matplotlib",
        "watchfiles",
        "websockets",
        "model",
        "serve",
        "export",
        "training",
    }
    assert len(list(tmp_path.glob("opt/bplat/lib/*/site-packages/bplat/runtime/onnxruntime/kernels/*.so"))) >= len(
        libraries()
    )

    env = environment(steps) | {"BPLAT_HOST": "127.0.0.1", "HOME": "/nonexistent", "BPLAT_CONTAINER_ROOT": "."}
    with serving(command=json.loads(steps["ENTRYPOINT"]) + json.loads(steps["CMD"]), env=env) as server:
        best = server.post("/classify", content=CAT.read_bytes()).json()["predictions"][0]
        assert best["score"] == pytest.approx(eager.classify(CAT)[0].score, abs=1e-5)
        assert server.post("/explain", content=CAT.read_bytes()).is_success
        assert server.get("/page/page.js").is_success
        assert subprocess.run(["bplat", "explain", CAT, "--out", "maps.png"], env=env).returncode == 0
        health = json.loads(steps["HEALTHCHECK"].partition("CMD")[2])
        env["BPLAT_PORT"] = server.url.rpartition(":")[2]
        assert subprocess.run(health, env=env).returncode == 0
        server.process.terminate()
        assert server.process.wait(30) == 0
        assert subprocess.run(health, env=env).returncode == 1


def test_the_manifest_fits_the_schema_and_its_grace_period_fits_the_drain():
    documents = list(yaml.safe_load_all((DOCKER / "kubernetes.yaml").read_text()))
    for document in documents:
        kubernetes_validate.validate(document, kubernetes_validate.utils.latest_version(), strict=True)
    pod = documents[0]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    drain = float({item["name"]: item["value"] for item in container["env"]}["BPLAT_DRAIN_SECONDS"])
    assert drain > container["readinessProbe"]["periodSeconds"] * container["readinessProbe"]["failureThreshold"]
    assert pod["terminationGracePeriodSeconds"] > drain + Settings.upload_seconds + Settings.deadline_seconds + 6


def test_a_rolling_update_needs_no_spare_gpu():
    deployment = next(yaml.safe_load_all((DOCKER / "kubernetes.yaml").read_text()))
    assert deployment["spec"]["strategy"]["rollingUpdate"] == {"maxSurge": 0, "maxUnavailable": 1}


def test_the_gpu_images_settings_find_a_driver_that_is_mounted_as_on_gke(no_gpu, null_gpu, tmp_path):
    shutil.copytree(null_gpu.env["LD_LIBRARY_PATH"], "usr/local/nvidia/lib64", symlinks=True)
    path = environment(instructions("gpu.Dockerfile", ""))["LD_LIBRARY_PATH"]
    code = "from bplat.runtime.gpu import require_gpu; print(require_gpu(0))"
    assert null_gpu.run("-c", code, LD_PRELOAD="", LD_LIBRARY_PATH=f"{tmp_path}{path}").stdout == "Null GPU\n"
