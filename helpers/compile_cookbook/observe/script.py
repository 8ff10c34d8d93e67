"""Recording a script that knows nothing of this project, through torch's global hooks."""

import gc
import os
import runpy
import signal
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from .recorder import Recorder


def outermost_module(optimizer: torch.optim.Optimizer) -> nn.Module:
    """The largest live module that holds the optimizer's parameters."""
    stepped = {id(p) for group in optimizer.param_groups for p in group["params"]}
    modules = [found for found in gc.get_objects() if issubclass(type(found), nn.Module)]
    holders = [module for module in modules if stepped <= set(map(id, module.parameters()))]
    if not holders:
        raise RuntimeError("No one module holds all of the optimizer's parameters.")
    return max(holders, key=lambda module: len(list(module.modules())))


def run_script(path: Path, recorder: Recorder, die_in_step: int | None) -> None:
    """Run `path` as `__main__`, with the arguments that the launcher gave after it.

    The loss of a step is the sum of what `backward` was called on. With `die_in_step`, this process
    is killed as that step's backward pass begins, counting from this process's first.
    """
    losses: list[Tensor] = []
    model, steps, backward = None, 0, torch.autograd.backward

    def watched_backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
        if steps + 1 == die_in_step:
            os.kill(os.getpid(), signal.SIGKILL)
        if isinstance(tensors, Tensor) and tensors.numel() == 1:
            losses.append(tensors.detach().clone())
        backward(tensors, *args, **kwargs)

    @torch.compiler.disable
    def after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
        nonlocal model, steps
        model, steps = outermost_module(optimizer) if model is None else model, steps + 1
        recorder.record(model, sum(map(float, losses)))
        losses.clear()
        recorder.begin_training()

    given = [i for i, text in enumerate(sys.argv) if Path(text).absolute() == path]
    if not given:
        raise RuntimeError(f"The launcher was not told to run {path.name}.")
    sys.argv = sys.argv[given[0] :]
    sys.path.insert(0, str(path.parent))
    torch.autograd.backward = watched_backward
    register_optimizer_step_post_hook(after_step)
    recorder.begin_training()
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as ending:
        if ending.code:
            raise
