"""Keeping a framework's sockets on this machine.

torch's rendezvous store listens on every interface, and torchrun, Lightning, Accelerate, Ray and
DeepSpeed each start one. In a network namespace of their own, loopback is the only interface.
"""

import ctypes
import fcntl
import os
import socket
import struct
import sys
from pathlib import Path

from torch.distributed import TCPStore

_CLONE_NEWUSER, _CLONE_NEWNET = 0x10000000, 0x40000000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 0x1


def _enter_namespace() -> None:
    unshare, user, group = ctypes.CDLL(None, use_errno=True).unshare, os.geteuid(), os.getegid()
    if unshare(_CLONE_NEWNET):  # Only root may do that alone.
        if unshare(_CLONE_NEWUSER | _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), "no network namespace")
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def isolate() -> bool:
    """Move this process into a new network namespace. False where that is not allowed."""
    if sys.platform != "linux" or len(os.listdir("/proc/self/task")) > 1:
        return False
    # A child tries first: AppArmor can grant the namespace and then refuse to bring loopback up,
    # and there is no way back.
    if (child := os.fork()) == 0:
        try:
            _enter_namespace()
            os._exit(0)
        finally:
            os._exit(1)
    if os.waitpid(child, 0)[1]:
        return False
    _enter_namespace()
    return True


def loopback_store() -> TCPStore:
    """A store on a port of its own. Left to itself, TCPStore listens on every interface."""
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
