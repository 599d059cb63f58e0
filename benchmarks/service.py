"""The service beside FastAPI, LitServe and mosec, and with a free model beside decoding alone, in interleaved rounds.

It needs Linux, wrk, and `pip install litserve mosec onnxruntime pillow` in the Python given as --peer-python. Each peer
runs in two settings, one for latency and one for throughput; a short trial picks its better one for each load.
"""

import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.servers import BPLAT, ON_CPU, Round, Running, photograph, started
from bplat import pretrained
from bplat.benchmark import describe_machine
from bplat.images.fit import to_input
from bplat.machine import usable_cores
from bplat.timing import Spread

PEERS = ("fastapi", "litserve", "mosec")
FREE_MODEL = [sys.executable, "-m", "benchmarks.free_model", "serve", *ON_CPU]
AUTO, SINGLE = "bplat, workers auto", "bplat, one worker"
PICTURES = {"small": (320, 240), "large": (4000, 3000)}

Loads = Annotated[list[str], typer.Option(help="small:N or large:N connections. May be repeated.")]

app = typer.Typer()


@app.command()
def peers(
    model: Annotated[Path, typer.Option(help="For bplat, at 32 px.")] = pretrained.GRAPH,
    peer_model: Annotated[Path | None, typer.Option(show_default="the same file")] = None,
    backend: str = "onnxruntime",
    peer_python: Path = Path(sys.executable),
    load: Loads = ["small:1", "small:64", "large:8"],  # noqa: B006
    rounds: int = 7,
    seconds: int = 2,
) -> None:
    """A real model in every server."""
    cores = usable_cores()
    settings = {"latency": (1, cores, 1), "throughput": (cores, 1, 8)}
    command: list[str | Path] = [*BPLAT, "--model", model, "--backend", backend, "--device", "cpu"]
    with ExitStack() as stack:
        bplat = {AUTO: _start(stack, [*command, "--workers", "auto"]), SINGLE: _start(stack, command)}
        print({name: f"ready in {server.ready_seconds:.1f} s" for name, server in bplat.items()})
        others = {}
        for peer in PEERS:
            for setting, values in settings.items():
                env = dict(zip(("WORKERS", "THREADS", "BATCH"), map(str, values), strict=True))
                env |= {"PEER": peer, "MODEL": str(peer_model or model)}
                others[f"{peer}, {setting}"] = _start(stack, [peer_python, Path(__file__).with_name("peer.py")], env)

        for body, connections in _cases(load, rounds, seconds):
            trial = {name: server.load_alone(body, connections, seconds).per_second for name, server in others.items()}
            best = [max((f"{peer}, {setting}" for setting in settings), key=trial.__getitem__) for peer in PEERS]
            servers = bplat | {name: others[name] for name in best}
            turns = {name: partial(server.load_alone, body, connections, seconds) for name, server in servers.items()}
            _compare(turns, servers, rounds)


@app.command()
def free(load: Loads = ["small:64", "large:8"], rounds: int = 7, seconds: int = 2) -> None:  # noqa: B006
    """The front end alone, as a GPU would find it."""
    cores = usable_cores()
    with ExitStack() as stack:
        pool = stack.enter_context(ProcessPoolExecutor(cores))
        servers = {
            AUTO: _start(stack, [*FREE_MODEL, "--workers", "auto"]),
            SINGLE: _start(stack, FREE_MODEL),
            "without the fast path": _start(stack, [*FREE_MODEL, "--workers", "auto"], {"WITHOUT_FAST_PATH": "1"}),
        }

        def decode_alone(body: bytes) -> Round:
            rate = sum(pool.map(_decodes_a_second, [body] * cores, [seconds] * cores))
            return Round(round(rate * seconds), 0, rate, float("nan"), 1e3 * cores / rate)

        for body, connections in _cases(load, rounds, seconds):
            turns = {name: partial(server.load_alone, body, connections, seconds) for name, server in servers.items()}
            _compare(turns | {"decoding alone": partial(decode_alone, body)}, servers, rounds)


def _start(stack: ExitStack, command: Sequence[str | Path], env: dict[str, str] | None = None) -> Running:
    server = stack.enter_context(started(command, env))
    server.load_alone(photograph(*PICTURES["small"]), 8, 1)  # so that every worker is up and warm
    return server


def _cases(loads: list[str], rounds: int, seconds: int) -> Iterator[tuple[bytes, int]]:
    print(f"{describe_machine()}; {usable_cores()} cores, shared with wrk; {rounds} rounds of {seconds} s")
    for case in loads:
        picture, _, connections = case.partition(":")
        body = photograph(*PICTURES[picture])
        print(f"{case} ({len(body) // 1000} kB)")
        yield body, int(connections)


def _decodes_a_second(body: bytes, seconds: int) -> float:
    count, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        to_input(body, 32, "squash")  # as the bundled model takes it
        count += 1
    return count / elapsed


def _compare(turns: dict[str, partial[Round]], servers: dict[str, Running], rounds: int) -> None:
    results: dict[str, list[Round]] = {name: [] for name in turns}
    for _ in range(rounds):
        for name, turn in turns.items():
            results[name].append(turn())
    for name, its in results.items():
        print(
            f"  {name:<22} {statistics.median(r.per_second for r in its):7.1f}/s"
            f"  p99 {statistics.median(r.p99_ms for r in its):7.1f} ms"
            f"  CPU {statistics.median(r.cpu_ms for r in its):6.2f} ms"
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
