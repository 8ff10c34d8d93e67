"""Seeding every generator that a model or a data set is likely to draw from."""

import hashlib
import pickle
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from .seeds import seed_for


def seed_all(*key: object) -> None:
    """Seed Python, NumPy and torch from `key`. Different keys give unrelated streams."""
    seed = seed_for(*key)
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


def torch_random_state() -> list[bytes]:
    states = [torch.get_rng_state()]
    if torch.cuda.is_initialized():
        states.append(torch.cuda.get_rng_state())
    return [state.numpy().tobytes() for state in states]


def set_torch_random_state(states: Sequence[bytes]) -> None:
    for restore, state in zip(
        (torch.set_rng_state, torch.cuda.set_rng_state), states, strict=False
    ):
        restore(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def numpy_random_state() -> bytes:
    state: Any = np.random.get_state()
    return hashlib.sha256(state[1].tobytes() + repr(state[2:]).encode()).digest()


def python_random_state() -> bytes:
    """Return bytes that change with each draw from Python's or NumPy's global generator."""
    return pickle.dumps(random.getstate()) + numpy_random_state()


@contextmanager
def seeded(*key: object) -> Iterator[None]:
    """Run a block under `seed_all(*key)`, then put every generator back as it was."""
    python, numpy, state = random.getstate(), np.random.get_state(), torch_random_state()
    seed_all(*key)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        set_torch_random_state(state)
