"""Running a script that was written for CUDA on CPU ranks over gloo.

The script and its frameworks are told that there are GPUs (`runtime`), what they ask to have on
one stays on the CPU (`tensors`), and torch's wrappers get a CPU's arguments (`wrappers`). torch
itself knows the truth, so Dynamo and Inductor compile for the CPU.
"""

from ...core import torch_private
from . import runtime, tensors, wrappers


def install(gpus: int, *, compiles: bool = True) -> None:
    replaced = runtime.install(gpus)
    wrappers.install()
    tensors.install()
    if compiles:
        torch_private.trace_as_python([*replaced, "torch.cuda.device"])
        runtime.replace_classes()
        torch_private.edit_traced_nodes(tensors.node_on_cpu)
