"""Trying a workload in one process, so that a mistake in it is not blamed on a recipe."""

import hashlib
import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from ..core import torch_private
from ..core.seeding import python_random_state, seeded, torch_random_state
from ..core.store import raw_bytes
from ..workloads.experts import MixtureOfExperts
from ..workloads.layers import Layers, find_layers
from ..workloads.plan import ModelInterface, Plan


@dataclass(frozen=True)
class WorkloadFacts:
    model_bytes: int
    model_size: int
    random: bool  # The forward pass draws from torch's generator.
    draws: bool  # The forward pass draws from Python's or NumPy's generator.
    stateful: bool  # The model keeps a counter or a generator of its own, outside its buffers.
    has_buffers: bool
    moments: int  # How many tensors of state the optimizer keeps for each parameter.
    gpu: str | None
    interface: ModelInterface


def try_workload(plan: Plan) -> WorkloadFacts:
    """Run the workload's forward pass twice, and raise if it is not fit for a check."""
    device = plan.claim_device()
    model = plan.build_model()
    if not isinstance(model, nn.Module):
        raise TypeError(f"model() returned a {type(model).__name__}, not an nn.Module")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ValueError("the model has no parameter to train")
    if _digest(model.state_dict()) != _digest(plan.build_model().state_dict()):
        raise ValueError("model() gives other weights each time, even with the generators seeded")
    batch = plan.micro_batches(1, 0, device)[0]
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        raise TypeError("batch(index, size) must return a pair, (inputs, targets)")
    if _digest(batch) != _digest(plan.micro_batches(1, 0, device)[0]):
        raise ValueError("batch(index, size) gives other data each time for the same index")
    model.to(device)
    interface = ModelInterface(_unpacks_inputs(plan, batch[0], device), _layers(plan, model))
    plan = replace(plan, interface=interface)
    options = plan.workload.optimizer(model.parameters()).defaults
    with seeded("survey"):
        states = torch_random_state(), python_random_state()
        first = _loss(plan, model, device)
        random, draws = states[0] != torch_random_state(), states[1] != python_random_state()
    with seeded("survey"):
        second = _loss(plan, model, device)
    return WorkloadFacts(
        model_bytes=sum(parameter.nbytes for parameter in model.parameters()),
        model_size=sum(parameter.numel() for parameter in model.parameters()),
        random=random,
        draws=draws,
        stateful=not (math.isnan(first) or math.isclose(first, second, rel_tol=1e-5)),
        has_buffers=any(True for _ in model.buffers()),
        moments=2 if "betas" in options else int(options.get("momentum", 1) > 0),
        gpu=torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        interface=interface,
    )


def _layers(plan: Plan, model: nn.Module) -> Layers:
    plain = plan.build_model(adapted=False) if plan.loop.adapt else model
    found = find_layers(plain, plan.workload.layers)
    mixtures = [name for name, one in plain.named_modules() if isinstance(one, MixtureOfExperts)]
    return found | {"mlp": mixtures or found["mlp"]}


def _unpacks_inputs(plan: Plan, inputs: object, device: torch.device) -> bool:
    """Return whether the model needs the items of its inputs as separate arguments.

    A signature cannot tell, because `forward(input_ids=None, ...)` and `forward(batch)` both accept
    one argument. So a model that runs on the whole dict or tuple gets it whole.
    """
    if not isinstance(inputs, Mapping | tuple | list):
        return False
    model = plan.build_model(adapted=False).to(device)
    args, kwargs = ((), inputs) if isinstance(inputs, Mapping) else (inputs, {})
    try:
        inspect.signature(model.forward).bind(*args, **kwargs)
    except TypeError as error:
        if _needs_several_arguments(model):
            raise TypeError(f"the batch's inputs do not fit the model's forward: {error}") from None
        return False
    try:
        _loss(plan, model, device)
    except Exception:
        return True
    return False


def _needs_several_arguments(model: nn.Module) -> bool:
    try:
        inspect.signature(model.forward).bind(None)
    except TypeError:
        return True
    return False


def _loss(plan: Plan, model: nn.Module, device: torch.device) -> float:
    """Return the loss of the first batch, and leave the model's buffers as they were."""
    saved = {name: buffer.clone() for name, buffer in model.named_buffers()}
    inputs, targets = plan.micro_batches(1, 0, device)[0]
    with plan.autocast():
        loss = plan.workload.loss(plan.interface.forward(model, inputs), targets)
    if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
        raise TypeError("loss(outputs, targets) must return one number that has a gradient")
    for name, buffer in model.named_buffers():
        buffer.data = saved.get(name, buffer)
    return loss.item()


def _digest(tree: object) -> bytes:
    digest = hashlib.sha256()
    for tensor in torch_private.tensors_in(tree):
        digest.update(raw_bytes(tensor))
    return digest.digest()
