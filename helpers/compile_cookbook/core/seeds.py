"""Seeding a job's generators from outside, without importing torch before the job does."""

import hashlib
import random
from typing import Any

from . import patches
from .system.imports import when_imported


def seed_for(*key: object) -> int:
    """Derive a 32-bit seed from `key`. Different keys give unrelated seeds."""
    return int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:4])


def seed_script(rank: int | str) -> None:
    """Give each rank a seed of its own, which is the same in every run.

    The seeds differ between ranks because the ranks of an unseeded script also start differently
    when it is launched without a check.
    """
    seed = seed_for("script", rank)

    def seed_numpy(module: Any) -> None:
        module.seed(seed)
        # A NumPy generator that is given no seed gets one from this function.
        bits = random.Random(rank).getrandbits
        patches.replace(module.bit_generator, "randbits", bits, patches.Layer.CHANGE)

    random.seed(seed)
    # NumPy itself may be imported lazily, as wandb does, and is then not yet usable when it loads.
    when_imported("numpy.random", seed_numpy)
    when_imported("torch", lambda torch: torch.manual_seed(seed))
