"""Accepts connections and deals them to the workers in turn.

Left to race for one socket, the quickest worker would take most of a load balancer's long-lived connections.
"""

import socket
from collections.abc import Sequence

from bplat.serve.worker_process import WorkerProcess

BACKLOG = 2048
ACCEPTS_AT_ONCE = 256  # so that a flood of connections cannot hold up a signal


class Acceptor:
    def __init__(self, listener: socket.socket) -> None:
        self.listener, self.listening = listener, False
        self.waiting: socket.socket | None = None  # accepted, but no worker could take it yet
        self._turn = 0

    def listen(self) -> None:
        self.listener.listen(BACKLOG)
        self.listener.setblocking(False)
        self.listening = True

    def deal(self, workers: Sequence[WorkerProcess], limit: int = ACCEPTS_AT_ONCE) -> None:
        for _ in range(limit if self.listening else 0):
            try:
                self.waiting = self.waiting or self.listener.accept()[0]
            except OSError:  # nobody is there, or the caller has already left
                return
            if not self._hand_over(self.waiting, workers):
                return
            self.waiting.close()
            self.waiting = None

    def close(self) -> None:
        self.listening = False
        self.listener.close()
        if self.waiting:
            self.waiting.close()
            self.waiting = None

    def _hand_over(self, connection: socket.socket, workers: Sequence[WorkerProcess]) -> bool:
        for _ in workers:
            self._turn += 1
            if workers[self._turn % len(workers)].hand_over(connection):
                return True
        return False
