"""Probes record each module's inputs and outputs, and their gradients, inside compiled code.

A hook that reads a tensor would cause a graph break. A custom operator that copies it does not.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ...core import torch_private
from ...core.observations import OUTSIDE_THE_MODEL, Probe
from ...core.projection import projection
from ...launch.in_rank.worker import own_rank
from ..compiler import dynamo
from ..compiler.graphs import Activity
from ..model import structure
from ..model.models import live_modules
from ..recorder import OpenStep, Recorder

# Each module keeps its index in this attribute. The index is a tensor and not an int, so that
# identical blocks still share one graph.
_KEY = "_compile_cookbook_probe"


def _probed(value: Any, key: Tensor, slot: int) -> Any:
    """Pass a dense floating-point tensor through the probe, and return anything else unchanged.

    Input number `i` has slot `2 * i`, and output number `i` has slot `2 * i + 1`.
    """
    if type(value) is Tensor and value.is_floating_point() and not value.is_sparse:
        return torch.ops.compile_cookbook.probe(value, key, slot, False)
    return value


def _enter(module: nn.Module, args: Any, kwargs: Any) -> Any:
    key = getattr(module, _KEY)
    return (
        tuple([_probed(value, key, 2 * i) for i, value in enumerate(args)]),
        {n: _probed(v, key, 2 * i) for i, (n, v) in enumerate(kwargs.items(), start=len(args))},
    )


def _leave(module: nn.Module, args: Any, output: Any) -> Any:
    key = getattr(module, _KEY)
    if type(output) is tuple:
        return tuple([_probed(value, key, 2 * i + 1) for i, value in enumerate(output)])
    return _probed(output, key, 1)


class Probes:
    def __init__(self, recorder: Recorder, last_step: int) -> None:
        self._recorder, self._last_step, self._step = recorder, last_step, 0
        self._modules: list[nn.Module] = []
        self._seen: list[tuple[int, int, bool, bytes]] = []
        self._define_operator()
        dynamo.before_compiled_call(self._attach)
        recorder.on_end.append(self._save)
        for limit in ("recompile_limit", "accumulated_recompile_limit"):
            torch_private.configure("torch._dynamo.config", limit, 1024)

    def _define_operator(self) -> None:
        @torch.library.custom_op("compile_cookbook::probe", mutates_args=())
        def probe(tensor: Tensor, key: Tensor, slot: int, backward: bool) -> Tensor:
            recomputed = not backward and torch_private.in_backward()
            if (step := self._recorder.number) <= self._last_step and not recomputed:
                # The list is cleared only now, so that a second optimizer's step, which has no
                # forward or backward pass of its own, stores the same probes again.
                if step != self._step:
                    self._step, self._seen = step, []
                self._seen.append((int(key), slot, backward, projection(tensor).numpy().tobytes()))
            return tensor.clone()

        def remember(ctx: Any, inputs: Any, output: Tensor) -> None:
            ctx.save_for_backward(inputs[1])
            ctx.slot = inputs[2]

        def gradient(ctx: Any, incoming: Tensor) -> tuple[Tensor, None, None, None]:
            return probe(incoming, ctx.saved_tensors[0], ctx.slot, True), None, None, None

        probe.register_fake(lambda tensor, *_: tensor.clone())
        probe.register_autograd(gradient, setup_context=remember)

    def _attach(self) -> None:
        """Add the hooks to each module that does not have them yet."""
        if self._modules and self._recorder.losses:
            return
        for module in live_modules():
            # An in-place layer is skipped, because it would modify the probe's copy of its input
            # instead of the original.
            skip = vars(module).get("inplace") or isinstance(module, torch.jit.ScriptModule)
            if not (skip or _KEY in vars(module) or structure.wrapped_under(module)):
                vars(module)[_KEY] = torch.tensor(len(self._modules), device="cpu")
                self._modules.append(module)
                module.register_forward_pre_hook(_enter, with_kwargs=True)
                module.register_forward_hook(_leave)

    def _save(self, number: int, step: OpenStep, activity: Activity) -> None:
        names = {id(m): name for name, m in self._recorder.models.named_modules().items()}
        found = []
        for index, slot, backward, values in self._seen:
            module = self._modules[index]
            name = names.get(id(module), type(module).__name__ + OUTSIDE_THE_MODEL)
            found.append(
                Probe(name, "output" if slot % 2 else "input", slot // 2, backward, values)
            )
        self._recorder.store.put("probes", own_rank(), number, found)
