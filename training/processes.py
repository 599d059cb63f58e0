"""The processes of a run, which are one or those that torchrun started, and the signals that ask them to stop."""

import os
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from bplat.runtime.torch_backend import torch_device

SIGNALS = (signal.SIGINT, signal.SIGTERM)


@dataclass(frozen=True)
class Processes:
    device: torch.device
    rank: int = 0
    count: int = 1

    @property
    def leader(self) -> bool:
        """Only the leader writes."""
        return self.rank == 0

    def total(self, values: Tensor) -> Tensor:
        values = values.to(self.device, copy=True)
        if self.count > 1:
            dist.all_reduce(values)
        return values.cpu()

    def any(self, condition: bool) -> bool:
        return bool(self.total(torch.tensor(float(condition)))) if self.count > 1 else condition

    def send(self, values: Tensor) -> Tensor:
        """To the device, without waiting for it: a copy from memory that is not pinned would."""
        return values.pin_memory().to(self.device, non_blocking=True) if self.device.type == "cuda" else values

    def share(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite each with the leader's. Two machines may round the same sum differently."""
        if self.count > 1:
            for tensor in tensors:
                dist.broadcast(tensor, 0)

    def wait(self) -> None:
        self.total(torch.zeros(()))


@contextmanager
def join(device: str) -> Iterator[Processes]:
    chosen, count = torch_device(device), int(os.environ.get("WORLD_SIZE", 1))
    if chosen.type == "cuda":
        chosen = torch_device(f"cuda:{os.environ['LOCAL_RANK']}") if count > 1 else chosen
        torch.cuda.set_device(chosen)
    if count == 1:
        yield Processes(chosen)
        return
    dist.init_process_group("cpu:gloo,cuda:nccl" if chosen.type == "cuda" else "gloo")
    try:
        yield Processes(chosen, dist.get_rank(), count)
    finally:
        dist.destroy_process_group()


class Stopped(Exception):
    """Ctrl-C or SIGTERM, raised between two steps."""


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """The first Ctrl-C or SIGTERM only sets the event, so that the run can be saved. A second Ctrl-C stops at once."""
    stop = threading.Event()

    def request(number: int, _frame: object) -> None:
        if stop.is_set() and number == signal.SIGINT and not dist.is_initialized():
            raise KeyboardInterrupt  # not under torchrun, which passes on a Ctrl-C that its workers already got
        stop.set()

    handled = SIGNALS if threading.current_thread() is threading.main_thread() else ()  # Python allows no other
    before = {number: signal.signal(number, request) for number in handled}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
