"""Keeping a framework's sockets on this machine.

torch's rendezvous store listens on every interface, and torchrun, Lightning, Accelerate, Ray and
DeepSpeed each start one. In a network namespace of their own, loopback is the only interface.
"""

import fcntl
import socket
import struct
from typing import TYPE_CHECKING

from ..sandbox import namespaces

if TYPE_CHECKING:
    from torch.distributed import TCPStore

_SIOCSIFFLAGS, _IFF_UP = 0x8914, 0x1


def _enter_namespace() -> None:
    namespaces.unshare(namespaces.NETWORK)
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def isolate() -> bool:
    """Move this process into a new network namespace, and return whether that was allowed."""
    if allowed := namespaces.allowed(_enter_namespace):
        _enter_namespace()
    return allowed


def loopback_store() -> "TCPStore":
    """Start a TCPStore on a free loopback port. By default it would listen on every interface."""
    from torch.distributed import TCPStore

    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    return TCPStore(
        "127.0.0.1",
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
