"""The service beside other servers, and with a free model beside decoding alone, in interleaved rounds.

It needs Linux, wrk, h2load for gRPC, and `pip install litserve mosec nvidia-pytriton onnxruntime pillow "numpy<2"` in
the Python given as --peer-python. Each peer runs in several settings; a short trial picks its best one for each load.
"""

import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from benchmarks.servers import BPLAT, CLASSIFY, ON_CPU, Round, Route, Running, infer_request, photograph, started
from bplat import pretrained
from bplat.benchmark import describe_machine
from bplat.machine import usable_cores
from bplat.timing import Spread

TRITON = Route("/v2/models/classify/infer", {"Inference-Header-Content-Length": "0"}, may_pause=False)
PEERS = {"fastapi": CLASSIFY, "litserve": CLASSIFY, "mosec": CLASSIFY, "triton": TRITON}
FREE_MODEL = [sys.executable, "-m", "benchmarks.free_model", "serve", *ON_CPU]
AUTO, SINGLE = "bplat, workers auto", "bplat, one worker"
IMAGES = {"small": (320, 240), "large": (4000, 3000)}
# It decodes as the bundled model takes it.
DECODE = """
import pathlib, sys, time
from bplat.card import Geometry
from bplat.images.fit import to_input
body, count = pathlib.Path(sys.argv[1]).read_bytes(), 0
to_input(body, Geometry(32))
start, cpu_start = time.perf_counter(), time.process_time()
while (elapsed := time.perf_counter() - start) < float(sys.argv[2]):
    to_input(body, Geometry(32))
    count += 1
print(count, count / elapsed, time.process_time() - cpu_start)
"""

Loads = Annotated[list[str], typer.Option(help="small or large, then :CONNECTIONS:SECONDS. May be repeated.")]

app = typer.Typer(pretty_exceptions_enable=False)


@app.command()
def peers(
    model: Annotated[Path, typer.Option(help="For bplat, at 32 px.")] = pretrained.GRAPH,
    peer_model: Annotated[Path | None, typer.Option(show_default="the same file")] = None,
    backend: str = "onnxruntime",
    peer_python: Path = Path(sys.executable),
    load: Loads = ["small:1:1", "small:64:3", "large:8:2"],  # noqa: B006
    rounds: int = 5,
) -> None:
    """A real model in every server."""
    command: list[str | Path] = [*BPLAT, "--model", model, "--backend", backend, "--device", "cpu"]
    with ExitStack() as stack:
        bplat = {AUTO: _start(stack, [*command, "--workers", "auto"]), SINGLE: _start(stack, command)}
        print({name: f"ready in {server.ready_seconds:.1f} s" for name, server in bplat.items()})
        others = {peer: _start_peer(stack, peer_python, peer, peer_model or model) for peer in PEERS}

        for body, connections, seconds in _cases(load, rounds):
            servers = dict(bplat)
            for variants in others.values():
                servers |= _fastest(variants, body, connections)
            turns = {name: partial(server.load_alone, body, connections, seconds) for name, server in servers.items()}
            _compare(turns, servers, rounds)


@app.command()
def grpc(peer_python: Path = Path(sys.executable), connections: int = 64, seconds: int = 3, rounds: int = 5) -> None:
    """The bundled model over gRPC, beside Triton's gRPC and our own HTTP."""
    body = photograph(*IMAGES["small"])
    ours = infer_request(pretrained.GRAPH.stem, "image", "BYTES", [1], len(body).to_bytes(4, "little") + body)
    theirs = infer_request("classify", "file", "UINT8", [1, len(body)], body)
    with ExitStack() as stack:
        servers = {
            AUTO: _start(stack, [*BPLAT, *ON_CPU, "--workers", "auto"], with_grpc=True),
            SINGLE: _start(stack, [*BPLAT, *ON_CPU], with_grpc=True),
        }
        turns = {name: partial(each.load_alone, ours, connections, seconds, True) for name, each in servers.items()}
        for name, server in list(servers.items()):
            turns[f"HTTP, {name.removeprefix('bplat, ')}"] = partial(server.load_alone, body, connections, seconds)
        tritons = _start_peer(stack, peer_python, "triton", pretrained.GRAPH, with_grpc=True)
        for name, server in _fastest(tritons, theirs, connections, over_grpc=True).items():
            servers[name], turns[name] = server, partial(server.load_alone, theirs, connections, seconds, True)
        print(f"{describe_machine()}; {usable_cores()} cores, shared with the load; {rounds} rounds")
        _compare(turns, servers, rounds)


@app.command()
def free(
    baseline: Annotated[Path | None, typer.Option(help="A clone of another release, with its own .venv.")] = None,
    load: Loads = ["small:64:2", "large:8:2"],  # noqa: B006
    rounds: int = 5,
) -> None:
    """The front end alone, as a GPU would find it."""
    auto = [*FREE_MODEL, "--workers", "auto"]
    with ExitStack() as stack:
        servers = {AUTO: _start(stack, auto), SINGLE: _start(stack, FREE_MODEL)}
        if baseline:
            python = baseline.absolute() / ".venv/bin/python"
            servers["baseline, workers auto"] = _start(stack, [python, *auto[1:]], folder=baseline)

        for body, connections, seconds in _cases(load, rounds):
            turns = {name: partial(server.load_alone, body, connections, seconds) for name, server in servers.items()}
            _compare(turns | {"decoding alone": partial(_decode_alone, body, seconds)}, servers, rounds)


def _start_peer(stack: ExitStack, python: Path, peer: str, model: Path, with_grpc: bool = False) -> dict[str, Running]:
    """In each of its settings, which are its workers, the threads of each, and its batch."""
    cores, command, servers = usable_cores(), [python, Path(__file__).with_name("peer.py")], {}
    settings = {"latency": (1, cores, 1), "batches of 8": (cores, 1, 8)}
    if peer == "triton":
        settings["batches of 32"] = (cores, 1, 32)
    for setting, values in settings.items():
        env = dict(zip(("WORKERS", "THREADS", "BATCH"), map(str, values), strict=True))
        env |= {"PEER": peer, "MODEL": str(model)}
        servers[f"{peer}, {setting}"] = _start(stack, command, env=env, route=PEERS[peer], with_grpc=with_grpc)
    return servers


def _fastest(servers: dict[str, Running], body: bytes, connections: int, over_grpc: bool = False) -> dict[str, Running]:
    best = max(servers, key=lambda name: servers[name].load_alone(body, connections, 1, over_grpc).per_second)
    return {best: servers[best]}


def _start(stack: ExitStack, command: Sequence[str | Path], **options: Any) -> Running:
    server = stack.enter_context(started(command, **options))
    server.load_alone(photograph(*IMAGES["small"]), 8, 1)  # so that every worker is up and warm
    return server


def _cases(loads: list[str], rounds: int) -> Iterator[tuple[bytes, int, int]]:
    print(f"{describe_machine()}; {usable_cores()} cores, shared with wrk; {rounds} rounds")
    for case in loads:
        image, connections, seconds = case.split(":")
        body = photograph(*IMAGES[image])
        print(f"{case} ({len(body) // 1000} kB)")
        yield body, int(connections), int(seconds)


def _decode_alone(body: bytes, seconds: int) -> Round:
    """In one process for each core."""
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(body)
        command = [sys.executable, "-c", DECODE, file.name, str(seconds)]
        processes = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(usable_cores())]
        rows = [map(float, process.communicate()[0].split()) for process in processes]
    count, rate, cpu_seconds = map(sum, zip(*rows, strict=True))
    return Round(round(count), 0, rate, float("nan"), 1e3 * cpu_seconds / count)


def _compare(turns: dict[str, partial[Round]], servers: dict[str, Running], rounds: int) -> None:
    results: dict[str, list[Round]] = {name: [] for name in turns}
    for _ in range(rounds):
        for name, turn in turns.items():
            results[name].append(turn())
    for name, its in results.items():
        print(
            f"  {name:<22} {statistics.median(r.per_second for r in its):7.1f}/s"
            f"  p99 {statistics.median(r.p99_ms for r in its):7.1f} ms"
            f"  CPU {statistics.median(r.cpu_ms for r in its):6.3f} ms"
            f"  failed {sum(r.failed for r in its)}"
            f"  {servers[name].memory_mb() if name in servers else float('nan'):4.0f} MB"
            f"  auto over it: {_ratio(results[AUTO], its)}  one worker over it: {_ratio(results[SINGLE], its)}",
            flush=True,
        )


def _ratio(above: list[Round], below: list[Round]) -> Spread:
    ratios = [a.per_second / b.per_second for a, b in zip(above, below, strict=True) if b.answered]
    return Spread.of(ratios or [float("nan")])


if __name__ == "__main__":
    app()
