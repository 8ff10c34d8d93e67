"""This module emulates a slow network by rate-limiting loopback in a private network namespace."""

import os
import shutil
import subprocess

from ..core.formats.timings import UNSHAPED
from ..launch import network


class Link:
    """Creating a rate-limited link moves this process into a new network namespace.

    The process must have only one thread at that time.
    """

    def __init__(self, megabits: int) -> None:
        self.names = [UNSHAPED]
        # This says why the bandwidth could not be limited, if a limit was requested.
        self.obstacle: str | None = None
        self._megabits, self._shaped = megabits, False
        self._tc = shutil.which(
            "tc", path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin", "/sbin"])
        )
        if not megabits:
            return
        if not self._tc:
            self.obstacle = "tc is not installed (it comes with iproute2)"
        elif not network.isolate():
            self.obstacle = "this machine allows no private network namespace"
        else:
            name = f"{megabits / 1000:g} Gbit" if megabits >= 1000 else f"{megabits} Mbit"
            try:
                self.use(name)
                self.use(UNSHAPED)
                self.names.insert(0, name)
            except subprocess.CalledProcessError as error:
                self.obstacle = f"tc failed: {error.stderr.strip().rstrip('.')}"

    def use(self, name: str) -> None:
        """Turn the bandwidth limit on or off. `name` is one of `self.names`."""
        if (shaped := name != UNSHAPED) == self._shaped:
            return
        bucket = f"tbf rate {self._megabits}mbit burst 256kb latency 200ms"
        change = f"add dev lo root {bucket}" if shaped else "del dev lo root"
        command = [str(self._tc), "qdisc", *change.split()]
        subprocess.run(command, check=True, capture_output=True, text=True, timeout=60)
        self._shaped = shaped
