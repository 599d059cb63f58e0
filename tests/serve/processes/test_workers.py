"""Several workers are still one service."""

import json
import os
import re
import shutil
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import onnx
import pytest

from bplat import pretrained
from bplat.card import PhotoTest, Tolerance
from bplat.export.exporter import with_card
from bplat.runtime.artifact import read_artifact
from bplat.serve.workers.worker import workers_in_container, workers_on_gpu
from tests.images import drawn_png
from tests.serve.process import STEERED, serving, steering, until

PICTURE = drawn_png(1)
GIB = 2**30


def pids(server):
    return {server.afresh("GET", "/inside").json()["pid"] for _ in range(6)}


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def classify(server):
    return server.afresh("POST", "/classify", content=PICTURE)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("three")


@pytest.fixture(scope="module")
def three(folder):
    flags = "--workers 3 --max-pending-images 4 --max-pending-mib 1 --max-body-mib 1"
    with serving(*flags.split(), command=STEERED, cwd=folder) as server:
        yield server


def test_connections_are_dealt_to_every_worker_and_the_metrics_add_up(three):
    before = three.metric("bplat_requests_total", route="/classify", status="200")
    ids = [classify(three).headers["x-request-id"] for _ in range(9)]
    assert sorted(three.logged(each)["worker"] for each in ids) == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    assert three.metric("bplat_requests_total", route="/classify", status="200") == before + 9
    resident = [
        int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") for pid in pids(three)
    ]
    assert three.metric("process_resident_memory_bytes") == pytest.approx(sum(resident), rel=0.1)
    assert len(three.all_logged("ready on")) == len(three.all_logged("no --model given")) == 1


def test_the_limits_hold_in_total_and_one_request_may_take_all_of_them(three, folder):
    with steering(folder / "hold"), ExitStack() as stack:
        for _ in range(4):
            stack.enter_context(three.begin(len(PICTURE), PICTURE))
        until(lambda: three.metric("bplat_pending_images") == 4)
        assert [classify(three).status_code for _ in range(3)] == [429] * 3
    until(lambda: three.metric("bplat_pending_images") == 0)
    assert three.post("/classify/batch", files=[("file", PICTURE.ljust(250_000))] * 4).status_code == 200


def test_a_worker_that_dies_is_replaced_and_what_it_held_is_free_again(three):
    before = pids(three)
    with ExitStack() as stack:
        for _ in range(3):  # one on each worker
            stack.enter_context(three.begin(100, b"12345"))
        until(lambda: three.metric("bplat_pending_bytes") == 15)
        os.kill(victim := min(before), signal.SIGKILL)
        assert three.logged("a worker ended")["pid"] == victim
        assert [classify(three).status_code for _ in range(3)] == [200] * 3
        assert "bplat_pending_bytes 10.0" in three.afresh("GET", "/metrics").text
    replacement = three.logged("a worker is ready")["pid"]
    assert pids(three) == before - {victim} | {replacement}


def test_sighup_reaches_every_worker_under_load_and_a_replacement_serves_what_the_others_do(tiny_graph):
    shutil.copy(pretrained.GRAPH, "m.onnx")
    stop = threading.Event()

    def load():
        statuses = set()
        while not stop.wait(0.02):
            statuses.add(classify(server).status_code)
        return statuses

    def served():
        return {(reply["model"], reply["artifact"]) for reply in (classify(server).json() for _ in range(4))}

    with serving("--workers", 2, "--model", "m.onnx", command=STEERED) as server, ThreadPoolExecutor() as pool:
        ((name, first),) = served()
        callers = [pool.submit(load) for _ in range(2)]
        try:
            shutil.copy(tiny_graph, "m.onnx")
            server.process.send_signal(signal.SIGHUP)
            until(lambda: len(server.all_logged('"reloaded"')) == 2)
        finally:
            stop.set()
        assert [caller.result() for caller in callers] == [{200}, {200}]
        assert served() == {(name, server.logged('"reloaded"')["artifact"])} != {(name, first)}

        Path("m.onnx").write_bytes(b"damaged")
        os.kill(min(pids(server)), signal.SIGKILL)
        server.logged("trying again")
        assert len(served()) == 1
        shutil.copy(pretrained.GRAPH, "m.onnx")
        until(lambda: len(server.all_logged('"reloaded"')) == 3)
        assert served() == {(name, first)}


@pytest.mark.parametrize(("number", "drain"), [(signal.SIGTERM, 2), (signal.SIGTERM, 0), (signal.SIGINT, 0)])
def test_a_signal_to_stop_loses_no_request_and_leaves_no_worker(number, drain):
    flags = ["--workers", 2, "--drain-seconds", drain]
    with serving(*flags, command=STEERED, process_group=0) as server, ExitStack() as stack:
        workers = pids(server)
        uploads = [stack.enter_context(server.begin(len(PICTURE), PICTURE[:10])) for _ in range(2)]
        until(lambda: server.metric("bplat_pending_bytes") == 20)
        (os.killpg if number == signal.SIGINT else os.kill)(server.process.pid, number)  # Ctrl-C reaches the group
        if drain:
            until(lambda: len(server.all_logged("draining")) == 2)
            assert [server.afresh("GET", "/v2/health/ready").status_code for _ in range(2)] == [503, 503]
            assert classify(server).status_code == 200
        until(server.refuses_connections)
        for upload in uploads:
            upload.sendall(PICTURE[10:])
            assert upload.recv(100).startswith(b"HTTP/1.1 200")
        assert server.process.wait(30) == 0
        assert not any(map(alive, workers))


def test_workers_need_no_room_in_dev_shm():
    isolated = ("unshare", "--map-root-user", "--mount", "sh", "-c")
    fill = "mount -t tmpfs -o size=4k full /dev/shm && head -c 4096 /dev/zero > /dev/shm/full"
    if not shutil.which("unshare") or subprocess.run([*isolated, fill], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    command = (*isolated, f'{fill} && exec "$@"', "sh", *STEERED)
    with serving("--workers", 2, command=command) as server:
        assert [classify(server).status_code for _ in range(2)] == [200, 200]
        assert server.metric("bplat_requests_total", route="/classify") == 2


def test_one_workers_device_fault_ends_the_whole_service():
    with serving("--workers", 2, command=STEERED) as server, steering("fault"):
        workers = pids(server)
        assert classify(server).status_code == 503
        assert server.process.wait(30) == 3
        assert not any(map(alive, workers))


def test_auto_follows_the_cores_and_no_worker_outlives_a_killed_supervisor():
    with serving("--workers", "auto", "--threads", 3, command=STEERED) as server:
        workers = pids(server)
        assert len(workers) == server.logged("ready on")["workers"] == 3
        server.process.kill()
        until(lambda: not any(map(alive, workers)), 30)


@pytest.fixture
def lenient_model():
    """The null GPU computes nothing, so only a card that accepts any answer passes its self-test there."""
    bundled = read_artifact(pretrained.GRAPH)
    test = PhotoTest([0], [[0.0] * 10], None, Tolerance([1e30, 1e30], [1e30, 1e30]))
    card = replace(bundled.card, export=replace(bundled.export, self_test=test))
    Path("lenient.onnx").write_bytes(with_card(onnx.load_from_string(bundled.content), card).content)
    return "--model lenient.onnx"


@pytest.mark.parametrize(("free_mib", "workers", "reason"), [("5000 4000", 2, "memory"), ("80000 79000", 4, "turns")])
def test_auto_starts_only_a_few_workers_on_a_gpu(null_gpu, lenient_model, free_mib, workers, reason):
    flags = f"{lenient_model} --workers auto --threads 6 --backend onnxruntime --device cuda --max-batch 1"
    with serving(*flags.split(), command=STEERED, env=null_gpu.env | {"NULL_GPU_FREE_MIB": free_mib}) as server:
        assert len(pids(server)) == server.logged("ready on")["workers"] == workers
        assert server.all_logged(f"starting {workers} workers, not 6") == server.all_logged(reason) != []


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_workers_that_cannot_open_the_gpu_are_left_out_and_none_serves_from_the_cpu(null_gpu, lenient_model, device):
    flags = f"{lenient_model} --workers 3 --device {device} --max-batch 1"
    env = null_gpu.env | {"NULL_GPU_EXCLUSIVE": "gpu.lock"}
    with serving(*flags.split(), command=STEERED, env=env) as server:
        assert [server.logged("ready on")[key] for key in ("device", "workers")] == ["cuda:0", 1]
        assert "exclusive mode" in server.logged("going on with 1")["cause"]
        assert len(pids(server)) == 1 and classify(server).status_code == 200


def test_forked_workers_each_start_cuda_and_answer(null_gpu, lenient_model):
    flags = f"{lenient_model} --workers auto --threads 2 --backend onnxruntime --device cuda --max-batch 2"
    with serving(*flags.split(), command=STEERED, env=null_gpu.env) as server:
        assert [server.logged("ready on")[key] for key in ("device", "workers")] == ["cuda:0", 2]
        assert [classify(server).status_code for _ in range(2)] == [200, 200]
        assert all(json.loads(line)["level"] for line in server.lines)


@pytest.mark.parametrize(("before", "after", "workers"), [(79, 78, 30), (15, 11, 1), (2, 0, 1)])
def test_each_worker_on_a_gpu_has_room_for_a_reload(before, after, workers):
    assert workers_on_gpu(before * GIB, after * GIB) == workers


def test_a_containers_memory_limit_bounds_the_workers(tmp_path):
    own = int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    for limit, workers in [(7 * own, 3), (own, 1), ("max", 256)]:
        (tmp_path / "memory.max").write_text(f"{limit}\n")
        assert workers_in_container(tmp_path) == workers
