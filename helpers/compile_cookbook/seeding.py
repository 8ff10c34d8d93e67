"""Seeding every generator that a model or a data set is likely to draw from."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_all(*key: object) -> None:
    """Seed Python, NumPy and torch from `key`. Different keys give unrelated streams."""
    seed = int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:4])
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


def torch_random_state() -> list[torch.Tensor]:
    states = [torch.get_rng_state()]
    if torch.cuda.is_initialized():
        states.append(torch.cuda.get_rng_state())
    return states


@contextmanager
def seeded(*key: object) -> Iterator[None]:
    """Run a block under `seed_all(*key)`, then put every generator back as it was."""
    python, numpy, (cpu, *cuda) = random.getstate(), np.random.get_state(), torch_random_state()
    seed_all(*key)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
        if cuda:
            torch.cuda.set_rng_state(cuda[0])
