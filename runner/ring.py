"""Finds out that a neighbouring rank is gone, where MLX's ring backend does not.

After a lost connection the ring fails the exchange in hand, and then waits for ever on those queued behind it, so a
step never returns. It also waits for ever on a machine that vanished without closing its connections.
"""

import os
import socket
import sys
import threading
import time
from collections.abc import Callable

import psutil

_LOOK_SECONDS = 0.1


def watch_ring(on_loss: Callable[[str], None]) -> None:
    """Call once the ranks have joined, while the ring's connections are the only ones that this process has."""
    if "MLX_HOSTFILE" not in os.environ:  # another backend
        return
    links = [(socket.fromfd(c.fd, c.family, c.type), c.raddr) for c in psutil.Process().net_connections("tcp")]
    for link, _ in links:
        _end_on_silence(link)

    def watch() -> None:
        while not (lost := [address for link, address in links if _closed(link)]):
            time.sleep(_LOOK_SECONDS)
        on_loss(f"a rank stopped or cannot be reached (the connection to {lost[0][0]} ended)")

    threading.Thread(target=watch, name="ring", daemon=True).start()


def _end_on_silence(link: socket.socket) -> None:
    """After 30 s. The neighbour's kernel answers the probes, so a slow rank is not taken for a dead one."""
    if sys.platform == "darwin":
        idle = socket.TCP_KEEPALIVE
    else:
        idle = socket.TCP_KEEPIDLE
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in ((idle, 10), (socket.TCP_KEEPINTVL, 5), (socket.TCP_KEEPCNT, 4)):
        link.setsockopt(socket.IPPROTO_TCP, option, value)


def _closed(link: socket.socket) -> bool:
    try:
        return not link.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
