"""An emulated link: the loopback device of a private network namespace, behind a token bucket."""

import os
import shutil
import subprocess

from ..core.formats.timings import UNSHAPED
from ..launch import network


class Link:
    """Making one moves this process, which must have a single thread, into a new namespace."""

    def __init__(self, megabits: int) -> None:
        self.names = [UNSHAPED]
        self.obstacle: str | None = None  # Why there is no shaped link, if one was asked for.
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
        if (shaped := name != UNSHAPED) == self._shaped:
            return
        bucket = f"tbf rate {self._megabits}mbit burst 256kb latency 200ms"
        change = f"add dev lo root {bucket}" if shaped else "del dev lo root"
        command = [str(self._tc), "qdisc", *change.split()]
        subprocess.run(command, check=True, capture_output=True, text=True, timeout=60)
        self._shaped = shaped
