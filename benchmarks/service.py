"""Our default settings beside FastAPI, LitServe and mosec, over HTTP, in interleaved rounds.

It needs wrk, and `pip install litserve mosec` in the Python given as --peer-python. Each peer runs in two settings,
one for latency and one for throughput; a short trial picks its better one for each load.
"""

import statistics
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.servers import BPLAT, Round, Running, photograph, started
from bplat import Classifier, pretrained
from bplat.benchmark import describe_machine
from bplat.machine import usable_cores
from bplat.timing import Spread, race

PEERS = ("fastapi", "litserve", "mosec")


def compare(
    servers: dict[str, Running], direct: Classifier, body: bytes, connections: int, rounds: int, seconds: int
) -> None:
    results: dict[str, list[Round]] = {name: [] for name in servers}
    floors = []  # seconds to decode and classify with no HTTP at all, which no server can beat with one caller
    for _ in range(rounds):
        for name, server in servers.items():
            results[name].append(server.load(body, connections, seconds))
        if connections == 1:
            floors += race({"direct": lambda: direct.classify(body)}, 1, seconds / 4)["direct"].seconds
    if floors:
        share = Spread.of([ours.per_second * floor for ours, floor in zip(results["bplat"], floors, strict=True)])
        print(f"  {'no HTTP':<20} {1 / statistics.median(floors):7.1f}/s  bplat over it: {share}")
    for name, theirs in results.items():
        pairs = [(ours, their) for ours, their in zip(results["bplat"], theirs, strict=True) if their.answered]
        speed = Spread.of([ours.per_second / their.per_second for ours, their in pairs] or [float("nan")])
        print(
            f"  {name:<20} {statistics.median(r.per_second for r in theirs):7.1f}/s"
            f"  p99 {statistics.median(r.p99_ms for r in theirs):7.1f} ms  failed {sum(r.failed for r in theirs):4}"
            f"  {servers[name].memory_mb():5.0f} MB  bplat over it: {speed}",
            flush=True,
        )


def main(
    model: Annotated[Path, typer.Option(help="Ours, at 32 px.")] = pretrained.GRAPH,
    peer_model: Annotated[Path | None, typer.Option(show_default="the same file")] = None,
    backend: str = "onnxruntime",
    peer_python: Path = Path(sys.executable),
    load: Annotated[list[str] | None, typer.Option(help="small:N or large:N connections.", show_default="all")] = None,
    rounds: int = 10,
    seconds: int = 2,
) -> None:
    cores = usable_cores()
    settings = {"latency": (1, cores, 1), "throughput": (cores, 1, 8)}
    bodies = {"small": photograph(320, 240), "large": photograph(4000, 3000)}
    print(f"{describe_machine()}; {cores} cores, shared with wrk; {rounds} rounds of {seconds} s")
    direct = Classifier(model, backend=backend, device="cpu")
    with ExitStack() as stack:
        ours = stack.enter_context(started([*BPLAT, "--model", model, "--backend", backend, "--device", "cpu"]))
        print(f"bplat was ready in {ours.ready_seconds:.1f} s")
        peers = {}
        for peer in PEERS:
            for name, values in settings.items():
                env = dict(zip(("WORKERS", "THREADS", "BATCH"), map(str, values), strict=True))
                env |= {"PEER": peer, "MODEL": str(peer_model or model)}
                peers[peer, name] = stack.enter_context(
                    started([peer_python, Path(__file__).with_name("peer.py")], env)
                )

        for case in load or [f"{kind}:{connections}" for kind in bodies for connections in (1, 16, 64)]:
            body, connections = bodies[case.partition(":")[0]], int(case.partition(":")[2])
            print(f"{case} ({len(body) // 1000} kB)")
            trial = {key: server.load(body, connections, seconds).per_second for key, server in peers.items()}
            best = [max(((peer, name) for name in settings), key=trial.__getitem__) for peer in PEERS]
            servers = {"bplat": ours} | {" ".join(key): peers[key] for key in best}
            compare(servers, direct, body, connections, rounds, seconds)


if __name__ == "__main__":
    typer.run(main)
