"""Entering a private Linux namespace, with or without root."""

import ctypes
import os
import sys
from collections.abc import Callable
from pathlib import Path

MOUNT, NETWORK, _USER = 0x00020000, 0x40000000, 0x10000000


def unshare(kind: int) -> None:
    """The process keeps its user and group."""
    call, user, group = ctypes.CDLL(None, use_errno=True).unshare, os.geteuid(), os.getegid()
    if call(kind):  # Only root may do that alone.
        if call(_USER | kind):
            raise OSError(ctypes.get_errno(), "no namespace")
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")


def join(pid: int) -> None:
    """Enter the user and mount namespaces of another process, where they differ from our own."""
    paths = [Path(f"/proc/{pid}/ns", name) for name in ("user", "mnt")]
    others = [path for path in paths if not path.samefile(f"/proc/self/ns/{path.name}")]
    for handle in [os.open(path, os.O_RDONLY) for path in others]:
        if ctypes.CDLL(None, use_errno=True).setns(handle, 0):
            raise OSError(ctypes.get_errno(), "the sandbox's namespace cannot be entered")
        os.close(handle)


def allowed(enter: Callable[[], object]) -> bool:
    """Try `enter` in a child: AppArmor can grant a namespace and then refuse all that is done in
    it, and there is no way back."""
    if sys.platform != "linux" or len(os.listdir("/proc/self/task")) > 1:
        return False
    if (child := os.fork()) == 0:
        try:
            enter()
            os._exit(0)
        finally:
            os._exit(1)
    return not os.waitpid(child, 0)[1]
