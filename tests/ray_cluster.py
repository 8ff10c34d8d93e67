"""One of two emulated hosts: `python ray_cluster.py head|worker DIRECTORY`.

Each has room for one Ray worker. The head runs the Ray page's first check against the cluster, with
no wrapper around the model, and leaves the result in DIRECTORY.
"""

import os
import socket
import subprocess
import sys
import time

from compile_cookbook.launch.frameworks.nodes import ADDRESSES

role, directory = sys.argv[1:]
address = f"{ADDRESSES[0]}:6379"
os.environ |= {
    "TMPDIR": directory,  # Each host has its own copy.
    "RAY_TMPDIR": "/run",
    "RAY_AUTH_TOKEN": "a" * 64,
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_worker_niceness": "0",
}
for name in list(os.environ):  # What the test's own launcher set, for a rank on loopback.
    if name.startswith(("RAY_ENABLE_WINDOWS", "TORCHELASTIC", "MASTER")) or name.endswith("RANK"):
        del os.environ[name]
RAY = """
from compile_cookbook.launch.frameworks import ray_usage
ray_usage.start_api_server_only_for_a_dashboard()
from ray.scripts.scripts import main
main()
"""
start = [sys.executable, "-Pc", RAY, "start", "--num-cpus=1"]
start += ["--object-store-memory=200000000", "--disable-usage-stats"]


def head_is_up():
    with socket.socket() as probe:
        return probe.connect_ex((ADDRESSES[0], 6379)) == 0


if role == "worker":
    while not head_is_up():
        time.sleep(0.2)
    subprocess.run(
        [*start, f"--address={address}", f"--node-ip-address={ADDRESSES[1]}"], check=True
    )
else:
    options = ["--head", "--include-dashboard=false", f"--node-ip-address={ADDRESSES[0]}"]
    subprocess.run([*start, *options], check=True)
    from pages import first_check

    unwrapped = ('parallel_strategy_kwargs={"bucket_cap_mb": 1}', "parallel_strategy=None")
    first_check("ray_train", directory, [unwrapped], ray_address=address, model="training:tiny")
