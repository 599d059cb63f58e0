"""The bundled model in our service and in other servers, over HTTP and gRPC, in interleaved rounds.

It needs Linux, h2load, and `pip install mosec nvidia-pytriton fastapi uvicorn onnxruntime pillow "numpy<2"` in the
Python given as --peer-python. Each peer runs in several settings; a short trial picks its best one for each load.
"""

import statistics
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from tritonclient.grpc.service_pb2 import ModelInferRequest

from benchmarks.servers import Round, Running, photograph, started
from bplat import pretrained
from bplat.benchmark import Spread, describe_machine
from bplat.machine import usable_cores

PEERS = {"fastapi": "/classify", "mosec": "/classify", "triton": "/v2/models/classify/infer"}
SERVE = ["serve", "--backend", "onnxruntime", "--device", "cpu", "--workers"]
OURS = {
    "bplat": ["-m", "bplat", *SERVE, "auto"],
    "bplat, one worker": ["-m", "bplat", *SERVE, "1"],
    "bplat, free model": ["-m", "benchmarks.free_model", *SERVE, "auto"],
}
IMAGES = {"small": (320, 240), "large": (4000, 3000)}

Turn = Callable[[int], Round]  # loads one server for so many seconds
Loads = Annotated[list[str], typer.Option(help="small or large, then :CONNECTIONS. May be repeated.")]


def main(
    peer_python: Path = Path(sys.executable),
    load: Loads = ["small:1", "small:64", "large:8"],  # noqa: B006
    seconds: int = 2,
    rounds: int = 5,
) -> None:
    print(f"{describe_machine()}; {usable_cores()} cores, shared with h2load; {rounds} rounds of {seconds} s")
    with ExitStack() as stack:
        ours = {name: stack.enter_context(started([sys.executable, *words])) for name, words in OURS.items()}
        peers = {peer: _start_peer(stack, peer_python, peer) for peer in PEERS}
        for case in load:
            image, count = case.split(":")
            body, connections = photograph(*IMAGES[image]), int(count)
            our_call = _call(pretrained.GRAPH.stem, "image", "BYTES", [1], len(body).to_bytes(4, "little") + body)
            tritons_call = _call("classify", "file", "UINT8", [1, len(body)], body)

            turns: dict[str, Turn] = {"bplat, gRPC": partial(ours["bplat"].load_grpc, our_call, connections)}
            turns |= {name: partial(server.load, body, connections) for name, server in ours.items()}
            for peer, servers in peers.items():
                turns[peer] = _fastest([partial(server.load, body, connections) for server in servers])
            tritons = peers["triton"]
            turns["triton, gRPC"] = _fastest([partial(each.load_grpc, tritons_call, connections) for each in tritons])
            print(f"{case} ({len(body) // 1000} kB)")
            _compare(turns, seconds, rounds)


def _start_peer(stack: ExitStack, python: Path, peer: str) -> list[Running]:
    """In each of its settings: for latency, and for throughput."""
    cores, command, servers = usable_cores(), [python, Path(__file__).with_name("peer.py")], []
    settings = [(1, cores, 1), (cores, 1, 8)] + [(cores, 1, 32)] * (peer == "triton")
    for workers, threads, batch in settings:
        variables = {"WORKERS": str(workers), "THREADS": str(threads), "BATCH": str(batch)}
        server = started(command, PEERS[peer], PEER=peer, MODEL=str(pretrained.GRAPH), **variables)
        servers.append(stack.enter_context(server))
    return servers


def _call(model: str, name: str, datatype: str, shape: list[int], raw: bytes) -> bytes:
    tensor = {"name": name, "datatype": datatype, "shape": shape}
    return ModelInferRequest(model_name=model, inputs=[tensor], raw_input_contents=[raw]).SerializeToString()


def _fastest(turns: list[Turn]) -> Turn:
    return max(turns, key=lambda turn: turn(1).per_second)


def _compare(turns: dict[str, Turn], seconds: int, rounds: int) -> None:
    results = [{name: turn(seconds) for name, turn in turns.items()} for _ in range(rounds)]

    def ratio(above: str, below: str) -> Spread:
        return Spread.of([result[above].per_second / result[below].per_second for result in results])

    for name in turns:
        its = [result[name] for result in results]
        print(
            f"  {name:<18} {statistics.median(each.per_second for each in its):7.1f}/s"
            f"  p99 {statistics.median(each.p99_ms for each in its):7.1f} ms  failed {sum(each.failed for each in its)}"
            f"  bplat over it: {ratio('bplat', name)}  by gRPC: {ratio('bplat, gRPC', name)}"
        )


if __name__ == "__main__":
    typer.run(main)
