"""Peak memory of a whole two-rank check, over every process, as the model grows."""

import threading
from contextlib import suppress

import psutil

from common import publish, train
from compile_cookbook import Cookbook
from compile_cookbook.workloads import small_transformer

WIDTH, DEPTHS = 1024, (2, 4, 8)


def in_use() -> int:
    """Proportional set size, so that pages shared after a fork count once."""
    total, this = 0, psutil.Process()
    for process in (this, *this.children(recursive=True)):
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


def measure(depth: int) -> dict[str, float]:
    workload = small_transformer(width=WIDTH, depth=depth, heads=16)
    samples, done = [in_use()], threading.Event()

    def sample() -> None:
        while not done.wait(0.1):
            samples.append(in_use())

    threading.Thread(target=sample, daemon=True).start()
    book = Cookbook(backend="aot_eager", device="cpu", model=workload, batch_size=2)
    result = book.check("memory", train)
    done.set()
    parameters = sum(bucket.bytes for bucket in result.ranks[0].ddp_buckets) // 4
    return {
        "million_parameters": round(parameters / 1e6, 1),
        "peak_gb": round(max(samples) / 1e9, 2),
        "seconds": result.seconds,
    }


if __name__ == "__main__":
    publish("memory", {"sizes": [measure(depth) for depth in DEPTHS]})
