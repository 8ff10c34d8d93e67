"""This module makes `torch.cuda` and `torch.accelerator` answer as if the machine had GPUs."""

import contextlib
import re
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import psutil
import torch

from ...core import patches
from .tensors import is_gpu

_LAYER = patches.Layer.ENVIRONMENT
# These packages get the real answers, because they would otherwise load a driver or build a GPU
# kernel. Each has its own code path for the CPU. The exceptions in brackets only count the GPUs, or
# refuse to go on without one.
_SEES_REAL_HARDWARE = re.compile(
    r"(torch(?!\.distributed\.(run|launch)$)|compile_cookbook|triton|deepspeed(?!\.launcher)"
    r"|ray(?!\.train\..*train_loop_utils$)|torchao|kernels|bitsandbytes)(\.|$)"
)
_NO_OP_FUNCTIONS = """synchronize empty_cache ipc_collect init reset_peak_memory_stats
reset_max_memory_allocated reset_max_memory_cached reset_accumulated_memory_stats
set_rng_state_all manual_seed manual_seed_all set_stream set_per_process_memory_fraction
set_sync_debug_mode seed seed_all reset_accumulated_host_memory_stats
reset_peak_host_memory_stats caching_allocator_enable"""
_USAGE_FUNCTIONS = """memory_allocated max_memory_allocated memory_reserved max_memory_reserved
memory_cached max_memory_cached utilization memory_usage device_memory_used temperature power_draw
clock_rate get_per_process_memory_fraction current_blas_handle current_solver_handle"""
_STATISTICS_FUNCTIONS = """memory_stats memory_stats_as_nested_dict host_memory_stats
host_memory_stats_as_nested_dict"""


class _Event:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._time = 0.0

    def record(self, stream: object = None) -> None:
        if not torch.compiler.is_compiling():
            self._time = time.perf_counter()

    def elapsed_time(self, end: "_Event") -> float:
        return max(1e-3, 1e3 * (end._time - self._time))

    def query(self) -> bool:
        return True

    def wait(self, *args: Any) -> None:
        pass

    synchronize = wait


class _Stream(_Event):
    cuda_stream = stream_id = device_index = priority = 0
    device = torch.device("cpu")
    wait_stream = wait_event = __exit__ = _Event.wait

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -1

    def __enter__(self) -> "_Stream":
        return self

    def record_event(self, event: _Event | None = None) -> _Event:
        return event or _Event()


class _DeviceProperties(SimpleNamespace):
    """These are the properties of an A100, apart from its name and its memory."""

    major, minor, multi_processor_count, warp_size = 8, 0, 1, 32
    gcnArchName, uuid, is_integrated, is_multi_gpu_board = "", "0", 0, 0
    pci_bus_id = pci_device_id = pci_domain_id = 0
    L2_cache_size, regs_per_multiprocessor = 2**20, 65536
    max_threads_per_block, max_threads_per_multi_processor = 1024, 2048
    shared_memory_per_block, shared_memory_per_block_optin = 49152, 166912
    shared_memory_per_multiprocessor = 167936


def _or_emulated(real: Any, emulated: type) -> type:
    """Return a substitute for `torch.Stream` or `torch.Event` that is emulated for a GPU."""

    class AnyInstance(type):
        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, real | emulated)

    class Either(metaclass=AnyInstance):
        def __new__(cls, device: Any = None, *args: Any, **kwargs: Any) -> Any:
            is_emulated = is_gpu(device) or (device is None and "stream_id" not in kwargs)
            given = args if device is None else (device, *args)
            return emulated() if is_emulated else real(*given, **kwargs)

    return Either


class _Scope(contextlib.ContextDecorator, contextlib.nullcontext):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()


def _for_the_script(real: Callable[..., Any], pretend: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that calls `pretend`, or `real` if its caller sees the real hardware."""

    def either(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            caller = sys._getframe(1).f_globals
            name = getattr(caller.get("__spec__"), "name", caller.get("__name__", ""))
            if _SEES_REAL_HARDWARE.match(name):
                return real(*args, **kwargs)
        return pretend(*args, **kwargs)

    return either


def _constant(value: object) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


def _set_rng_state(new_state: torch.Tensor, device: object = None) -> None:
    # A real GPU's state, which may come from a checkpoint, has another shape and is ignored.
    if new_state.shape == torch.get_rng_state().shape:
        torch.set_rng_state(new_state)


def _emulated_functions(gpus: int) -> dict[str, Callable[..., Any]]:
    """Return the replacements for the functions of `torch.cuda`, by name.

    The emulated GPU resembles an A100, so that a script chooses bf16 but no newer kernels.
    """
    name, memory, current = "CPU in place of a GPU", psutil.virtual_memory().total, [0]
    properties = _DeviceProperties(name=name, total_memory=memory)

    def set_device(device: Any) -> None:
        current[0] = device if isinstance(device, int) else torch.device(device).index or 0

    constants: dict[str, object] = {
        **dict.fromkeys(_NO_OP_FUNCTIONS.split()),
        **dict.fromkeys(_USAGE_FUNCTIONS.split(), 1),
        **dict.fromkeys(
            ("is_available", "is_bf16_supported", "is_tf32_supported", "can_device_access_peer"),
            True,
        ),
        **dict.fromkeys(("current_stream", "default_stream"), _Stream()),
        "is_current_stream_capturing": False,
        "device_count": gpus,
        "get_device_name": name,
        "get_device_capability": (8, 0),
        "get_device_properties": properties,
        "mem_get_info": (memory, memory),
        "memory_summary": "",
        "list_gpu_processes": "",
        "memory_snapshot": [],
        "get_sync_debug_mode": 0,
        "get_allocator_backend": "native",
        "get_rng_state_all": [],
        "current_accelerator": torch.device("cuda"),
    }
    return {
        **{key: _constant(value) for key, value in constants.items()},
        **dict.fromkeys(("set_device", "set_device_index", "set_device_idx"), set_device),
        **dict.fromkeys(("current_device", "current_device_index"), lambda: current[0]),
        **dict.fromkeys(("stream", "device_index"), lambda *_, **__: contextlib.nullcontext()),
        **dict.fromkeys(_STATISTICS_FUNCTIONS.split(), lambda *args, **kwargs: defaultdict(int)),
        "initial_seed": lambda: torch.initial_seed(),
        "set_rng_state": _set_rng_state,
        "get_rng_state": lambda *args, **kwargs: torch.get_rng_state(),
    }


def replace_classes(gpus: int) -> None:
    """Replace CUDA's classes. Import Dynamo first, because it needs the real ones to load."""
    scope = _for_the_script(torch.cuda.device, lambda *_, **__: contextlib.nullcontext())
    for name, value in {"Event": _Event, "Stream": _Stream, "device": scope}.items():
        patches.replace(torch.cuda, name, value, _LAYER)
    for name in ("StreamContext", "device_of"):
        patches.replace(torch.cuda, name, _Scope, _LAYER)
    patches.replace(torch.cuda, "default_generators", (torch.default_generator,) * gpus, _LAYER)
    for name, emulated in {"Event": _Event, "Stream": _Stream}.items():
        patches.wrap(torch, name, partial(_or_emulated, emulated=emulated), _LAYER)
    for name in (
        "Short",
        "Char",
        "Float",
        "Double",
        "Half",
        "BFloat16",
        "Long",
        "Int",
        "Byte",
        "Bool",
    ):
        patches.replace(torch.cuda, f"{name}Tensor", getattr(torch, f"{name}Tensor"), _LAYER)


def install(gpus: int) -> list[str]:
    """Replace the functions that report on GPUs, and return their qualified names."""
    replaced, answers = [], _emulated_functions(gpus)
    unwrapped = torch.get_device_module.__wrapped__
    quiet = dict.fromkeys(("range_push", "range_pop", "mark", "range_start"), _constant(0))
    history = dict.fromkeys(("_record_memory_history", "_dump_snapshot"), _constant(None))
    for module, table in (
        (torch.cuda, answers),
        (torch.accelerator, answers),
        (torch.cuda.random, answers),
        (torch.cuda.memory, answers | history),
        (torch.cuda.nvtx, quiet | {"range": _Scope, "range_end": _constant(None)}),
        (torch.cuda.profiler, dict.fromkeys(("start", "stop"), _constant(None))),
        (torch.distributed, {"is_nccl_available": _constant(True)}),
        (torch, {"get_device_module": _constant(torch.cuda)}),
    ):
        for name in table.keys() & vars(module).keys():
            patches.wrap(module, name, partial(_for_the_script, pretend=table[name]), _LAYER)
            replaced.append(f"{module.__name__}.{name}")
    # Dynamo expects this attribute to be the original function.
    vars(torch.get_device_module)["__wrapped__"] = unwrapped
    return replaced
