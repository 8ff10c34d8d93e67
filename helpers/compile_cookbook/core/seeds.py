"""Seeding a job's generators from outside, without importing torch before the job does."""

import hashlib
import random
from typing import Any

from . import patches
from .system.imports import when_imported


def seed_for(*key: object) -> int:
    """Different keys give unrelated seeds."""
    return int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:4])


def seed_script(rank: int | str) -> None:
    """Use the same seed in every run, and another one on every rank.

    The ranks of a script that seeds nothing also start differently in a plain launch.
    """
    seed = seed_for("script", rank)

    def seed_numpy(numpy: Any) -> None:
        numpy.random.seed(seed)
        # A NumPy generator that is given no seed gets one from this function.
        bits = random.Random(rank).getrandbits
        patches.replace(numpy.random.bit_generator, "randbits", bits, patches.Layer.CHANGE)

    random.seed(seed)
    when_imported("numpy", seed_numpy)
    when_imported("torch", lambda torch: torch.manual_seed(seed))
