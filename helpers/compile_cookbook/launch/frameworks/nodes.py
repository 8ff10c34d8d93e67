"""Emulating two hosts as network namespaces that are joined by a veth pair.

Each host has its own copy of the scratch folder.

Everything is made inside a new user namespace, so it needs no root and touches nothing outside.
"""

import getpass
import os
import shlex
import shutil
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from ...core.errors import Unsupported
from .mirror import Mirror

ADDRESSES = ("192.0.2.1", "192.0.2.2")  # This range is reserved for documentation.

_UNSHARE = ("unshare", "--user", "--map-root-user", "--net", "--mount", "sh", "-ec")
_NETWORK_SETUP = f"""
mount -t tmpfs none /run
ip netns add node0
ip netns add node1
ip link add eth0 netns node0 type veth peer name eth0 netns node1
ip -n node0 address add {ADDRESSES[0]}/24 dev eth0
ip -n node1 address add {ADDRESSES[1]}/24 dev eth0
for node in node0 node1; do ip -n $node link set lo up; ip -n $node link set eth0 up; done
"""


def _environment() -> dict[str, str]:
    return os.environ | {
        "PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin",
        # Inductor names its cache after the user, who would be root inside the namespace.
        "USER": getpass.getuser(),
        "GLOO_SOCKET_IFNAME": "eth0",
        "NCCL_SOCKET_IFNAME": "eth0",
    }


def obstacle() -> str | None:
    """Return why two hosts cannot be emulated here, or None if they can."""
    if not shutil.which(_UNSHARE[0]):
        return "unshare is not installed"
    tried = subprocess.run(
        [*_UNSHARE, _NETWORK_SETUP], env=_environment(), capture_output=True, text=True
    )
    return (tried.stderr.strip() or "the set-up failed") if tried.returncode else None


def _on_node(node: int, command: Sequence[object], copy: Path, folder: Path) -> str:
    """Return a shell line that runs `command` on a host, with `copy` mounted over `folder`."""
    mount = shlex.join(["mount", "--bind", str(copy), str(folder)])
    inside = f"{mount}; exec {shlex.join(map(str, command))}"
    return f"(ip netns exec node{node} sh -ec {shlex.quote(inside)} || kill $$) &\n"


def run(commands: Sequence[Sequence[object]], folder: Path, workspace: Path) -> None:
    """Run one command on each host. What they write in `folder` is copied back as it appears."""
    if why := obstacle():
        raise Unsupported(
            f"Emulating two nodes needs user namespaces and iproute2's ip command ({why})."
        )
    home, copies = Mirror(folder), [Mirror(workspace / f"node{node}") for node in range(2)]
    for copy in copies:
        copy.root.mkdir()
        if workspace.is_relative_to(folder):  # Each host gets an empty one of its own.
            (copy.root / workspace.relative_to(folder)).mkdir(parents=True)
    for name, data in home.changes():
        for copy in copies:
            copy.receive(name, data)
            shutil.copymode(folder / name, copy.root / name)
    script = _NETWORK_SETUP + "".join(
        _on_node(n, commands[n], copies[n].root, folder) for n in range(2)
    )
    process = subprocess.Popen([*_UNSHARE, f"{script}wait"], env=_environment())
    status = None
    while status is None:
        time.sleep(0.2)
        status = process.poll()
        for copy in copies:
            for name, data in copy.changes():
                home.receive(name, data)
    if status:
        raise RuntimeError("The command on one of the two nodes failed.")
