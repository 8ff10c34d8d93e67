"""A check's batches as a data set, for a framework that distributes them to the ranks itself."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import Dataset

from ..workloads.plan import Plan, Stage


class MicroBatches(Dataset[tuple[Any, Any]]):
    """A data set in which each item is a whole micro-batch.

    If the items are handed to the ranks in turn, without shuffling, every rank gets the batches
    that the reference expects.
    """

    def __init__(self, plan: Plan, stage: Stage, on_read: Callable[[], None]) -> None:
        self._plan, self._on_read = plan, on_read
        self._places = [
            (step, micro, rank)
            for step in stage.steps
            for micro in range(plan.loop.accumulate)
            for rank in range(plan.data_size(step))
        ]

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        step, micro, rank = self._places[index]
        batch = self._plan.micro_batches(step, rank, torch.device("cpu"))[micro]
        self._on_read()
        return batch
