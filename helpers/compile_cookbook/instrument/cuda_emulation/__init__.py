"""This package emulates CUDA on the CPU, so that a script for GPUs runs on CPU ranks over gloo.

runtime.py tells the script and its frameworks that there are GPUs. tensors.py keeps on the CPU
whatever they move to a GPU. wrappers.py gives torch's wrappers the arguments of a CPU run.
collectives.py makes gloo accept what NCCL does. torch itself still sees the real hardware, so
Dynamo and Inductor compile for the CPU.
"""

from ...core import torch_private
from . import collectives, runtime, tensors, wrappers


def install(gpus: int, *, compiles: bool = True) -> None:
    replaced = runtime.install(gpus)
    wrappers.install(gpus)
    collectives.install()
    tensors.install()
    if compiles:
        torch_private.trace_as_python([*replaced, "torch.cuda.device"])
        tensors.prepare_dynamo()
        runtime.replace_classes(gpus)
        torch_private.edit_traced_nodes(tensors.node_on_cpu)
