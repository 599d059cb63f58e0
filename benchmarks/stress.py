"""Bounded load tests of the service, on loopback. Linux only; they need wrk."""

import asyncio
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import typer

from benchmarks.growth import memory_mb
from benchmarks.servers import BPLAT, ON_CPU, photograph, started

app = typer.Typer()


async def open_loop(port: int, body: bytes, rate: float, seconds: int) -> list[tuple[str, float]]:
    """Send at a fixed rate, whatever comes back. Each request's status, and when it came."""
    head = f"POST /classify HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n"
    start = time.monotonic()

    async def one(delay: float) -> tuple[str, float]:
        await asyncio.sleep(delay)
        try:
            async with asyncio.timeout(90):
                reader, writer = await asyncio.open_connection("127.0.0.1", port)
                writer.write(head.encode() + body)
                status = (await reader.read())[9:12].decode()
                writer.close()
        except OSError as error:
            status = type(error).__name__
        return status, time.monotonic() - start

    return await asyncio.gather(*(one(index / rate) for index in range(int(rate * seconds))))


@app.command()
def overload(seconds: int = 60) -> None:
    """S at five times its capacity."""
    from bplat.export.exporter import to_graph
    from bplat.export.weights import untrained

    body = photograph(320, 240)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "s.onnx").write_bytes(to_graph(*untrained("s", 32)).content)
        with started([*BPLAT, "--model", f"{folder}/s.onnx", *ON_CPU, "--workers", "auto"]) as server:
            peak = server.load(body, 8, 8).per_second
            replies = asyncio.run(open_loop(server.port, body, 5 * peak, seconds))
    kept = sum(status == "200" and at <= seconds for status, at in replies) / seconds
    print(
        f"peak {peak:.1f}/s; offered {5 * peak:.1f}/s; kept {kept / peak:.0%}; {dict(Counter(s for s, _ in replies))}"
    )


@app.command()
def soak(requests: int = 100_000) -> None:
    """Memory after many requests to the bundled model."""
    body = photograph(320, 240)
    with started([*BPLAT, *ON_CPU, "--workers", "auto"]) as server:
        server.load(body, 64, 5)
        warm, answered, failed, end = server.memory_mb(), 0, 0, time.monotonic() + 3600
        while answered < requests and time.monotonic() < end:
            result = server.load(body, 64, 5)
            answered, failed = answered + result.answered, failed + result.failed
        print(f"warm {warm:.0f} MB; after {answered} requests ({failed} failed) {server.memory_mb():.0f} MB")


@app.command()
def giants() -> None:
    """Ten progressive 48-megapixel JPEGs at once, with a decoding thread for each."""
    body = photograph(8000, 6000, progressive=True)
    with started([*BPLAT, *ON_CPU, "--threads", "10"]) as server, ThreadPoolExecutor(10) as pool:
        replies = pool.map(lambda _: httpx.post(server.url, content=body, timeout=120, trust_env=False), range(10))
        statuses = dict(Counter(reply.status_code for reply in replies))
        print(f"{len(body) / 1e6:.0f} MB each; {statuses}; peak memory {memory_mb('VmHWM', server.pid):.0f} MB")


if __name__ == "__main__":
    app()
