"""Two replicas on a local Ray, one of them killed under load. Prints what the callers saw."""

import json
import os
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # loopback only

import httpx
import ray
from ray import serve

from bplat import pretrained
from bplat.serve.ray_serve import application


def replicas():
    """The names of their actors, once both are running."""
    names = {actor["name"] for actor in ray.util.list_named_actors(all_namespaces=True) if "Bplat" in actor["name"]}
    states = serve.status().applications["default"].deployments["Bplat"].replica_states
    return names if states.get("RUNNING") == 2 else set()


def load():
    while not stop.is_set():
        reply = client.post("/classify", content=Path(sys.argv[1]).read_bytes())
        seen.append(reply.json()["predictions"][0]["label"] if reply.is_success else reply.status_code)
        time.sleep(0.05)


def wait_for(condition):
    end = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < end and not any(caller.done() for caller in callers), seen[-10:]
        time.sleep(0.2)


if __name__ == "__main__":
    # Without this file, Ray asks the clouds' metadata addresses where it runs, even with usage statistics off.
    os.environ["HOME"] = str(Path.cwd())
    Path("ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=10**8, log_to_driver=False)
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    models = {"model": [pretrained.GRAPH, f"second={pretrained.GRAPH}"], "backend": "onnxruntime", "device": "cpu"}
    serve.run(application(models | {"replicas": "2", "cpus": "0.5", "keep_unsure": "kept", "unsure_below": "1"}))
    client, seen, stop = (
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False),
        [],
        threading.Event(),
    )
    with ThreadPoolExecutor() as pool:
        callers = [pool.submit(load) for _ in range(4)]
        try:
            wait_for(lambda: len(seen) > 20)
            victim = min(replicas())
            ray.kill(ray.get_actor(victim, namespace="serve"))
            wait_for(lambda: len(replicas() - {victim}) == 2)
            count = len(seen)
            wait_for(lambda: len(seen) > count + 20)
        finally:
            stop.set()
    found = {
        "answers": seen,
        "refusal": client.post("/classify").json(),
        "models": [model["name"] for model in client.get("/models").json()],
        "second": client.post("/classify?model=second&x=1", content=Path(sys.argv[1]).read_bytes()).json(),
        "statuses": [client.get(path).status_code for path in ("/docs/swagger-ui.css", "/metrics", "/v2/models/third")],
    }
    Path("seen.json").write_text(json.dumps(found))
    ray.shutdown()
