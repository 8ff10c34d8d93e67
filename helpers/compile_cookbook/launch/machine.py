"""The cores, memory and GPUs of this machine, and whether they are enough for a request."""

import os
import platform
import shutil
import socket
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path

import psutil

from ..core.errors import UsageError
from ..core.settings import Settings
from . import cuda

# A rank uses about this much memory once it has imported torch and compiled a small model.
_RANK_BYTES = 600 * 2**20
_RANKS_PER_CORE = 8


@dataclass(frozen=True)
class Machine:
    cores: int
    free_memory: int
    gpus: int
    has_nccl: bool
    cpp_compiler: str | None
    gpu_memory: int = 0
    # If the driver lists GPUs on which CUDA does not start, this says why, and `gpus` is 0.
    cuda_problem: str | None = None

    @classmethod
    def detect(cls) -> "Machine":
        import torch

        listed = torch.cuda.device_count()
        probe = cuda.probe() if listed else cuda.Probe()
        return cls(
            cores=_cores(),
            free_memory=_free_memory(),
            gpus=0 if probe.problem else listed,
            has_nccl=torch.distributed.is_nccl_available(),
            cpp_compiler=shutil.which(cpp_compiler_name()),
            gpu_memory=probe.memory,
            cuda_problem=probe.problem,
        )

    def require_carry(self, ranks: int) -> None:
        """Raise UsageError if this machine has too few cores or too little memory for `ranks`."""
        most = max(1, min(self.cores * _RANKS_PER_CORE, self.free_memory // _RANK_BYTES))
        if ranks > most:
            raise UsageError(
                f"world_size={ranks} is more than this machine can carry, with {self.cores} cores "
                f"and {self.free_memory / 2**30:.1f} GiB of free memory. Valid values: 1 to {most}."
            )

    def place(self, settings: Settings) -> Settings:
        """Replace each `auto` in `settings`. Raise UsageError if they cannot run here."""
        ranks, asked = settings.world_size, settings.dist_backend
        self.require_carry(ranks)
        device = settings.device
        if self.cuda_problem and (device == "cuda" or asked == "nccl"):
            raise UsageError(f"CUDA does not start here: {self.cuda_problem}. {cuda.fix()}")
        if device == "auto":
            device = "cuda" if self.gpus >= ranks else "cpu"
        if device == "cuda" and self.gpus < (1 if asked == "gloo" else ranks):
            fewer = f", world_size up to {self.gpus}, or dist_backend=gloo to share GPUs"
            raise UsageError(
                f"device=cuda needs a GPU for each of {ranks} ranks, and this machine has "
                f"{self.gpus}. Use device=cpu or device=auto{fewer if self.gpus else ''}."
            )
        can_use_nccl = device == "cuda" and self.has_nccl
        if asked == "nccl" and not can_use_nccl:
            raise UsageError(
                f"dist_backend=nccl needs a torch built with NCCL and a GPU for each of {ranks} "
                f"ranks; this run is on {device}, with {self.gpus} GPUs present. Use gloo or auto."
            )
        for name in ("backend", "variant_backend"):
            if getattr(settings, name) == "inductor" and not self.cpp_compiler:
                raise UsageError(
                    f"{name}=inductor needs a C++ compiler, and {cpp_compiler_name()} was not "
                    f"found. Install it, point CXX at another, or use {name}=aot_eager."
                )
        chosen = ("nccl" if can_use_nccl else "gloo") if asked == "auto" else asked
        return replace(settings, device=device, dist_backend=chosen)

    def require_room(self, settings: Settings, model_bytes: int) -> None:
        """Raise UsageError if the replicas do not fit in memory, or the recorded steps on disk."""
        # A rank holds the weights, the gradients, DDP's buckets and the optimizer's two moments.
        rank_bytes = _RANK_BYTES + 5 * model_bytes
        if settings.device == "cpu" and settings.world_size * rank_bytes > self.free_memory:
            raise UsageError(
                f"world_size={settings.world_size} needs about {rank_bytes / 2**30:.1f} GiB a rank "
                f"for this model, and {self.free_memory / 2**30:.1f} GiB are free: enough for "
                f"{self.free_memory // rank_bytes} ranks."
            )
        # The eager run and the compiled run each record the gradients and the weights.
        needed = 4 * settings.steps * model_bytes
        if needed > (free := shutil.disk_usage(tempfile.gettempdir()).free):
            raise UsageError(
                f"Recording steps={settings.steps} of this model takes {needed / 2**30:.1f} GiB, "
                f"and {tempfile.gettempdir()} has {free / 2**30:.1f} GiB free. Use fewer steps, "
                f"or point TMPDIR at a larger disk."
            )

    def reference_device(self, settings: Settings, model_size: int, moments: int) -> str:
        """Return the device on which the float64 reference fits, or raise UsageError.

        `moments` is the number of state tensors that the optimizer keeps for each parameter. A
        second copy of the model runs at the recipe's precision. That copy must use the recipe's own
        kernels, so it stays on the GPU even if the reference moves to the CPU.
        """
        needed, second_copy = (32 + 12 * moments) * model_size, 20 * model_size
        # The rest of the GPU's memory is left for activations.
        on_gpu, usable = settings.device == "cuda", 0.85 * self.gpu_memory
        if on_gpu and needed <= usable:
            return "cuda"
        if needed <= self.free_memory and (not on_gpu or second_copy <= usable):
            return "cpu"
        about_the_gpu = ""
        if on_gpu:
            about_the_gpu = (
                f" On a GPU it needs that much too, or {second_copy / 2**30:.1f} GiB beside the "
                f"host's, and {usable / 2**30:.1f} GiB are usable."
            )
        raise UsageError(
            f"The float64 reference for {model_size / 1e6:,.0f}M parameters needs about "
            f"{needed / 2**30:.1f} GiB of memory, and {self.free_memory / 2**30:.1f} GiB are free."
            f"{about_the_gpu} Check the model with fewer layers."
        )

    def require_ranks(self, ranks: int, what: str) -> None:
        """Raise UsageError if `ranks` do not fit in memory.

        This is for ranks that take turns to run, so the number of cores does not limit them.
        """
        if ranks * _RANK_BYTES > self.free_memory:
            raise UsageError(
                f"{what} keeps {ranks} ranks alive, which takes {ranks * _RANK_BYTES / 2**30:.1f} "
                f"GiB or more, and {self.free_memory / 2**30:.1f} GiB are free."
            )

    def describe(self, settings: Settings, gpu: str | None = None) -> str:
        if settings.device == "cuda":
            return f"{min(self.gpus, settings.world_size)} × {gpu or 'GPU'}"
        return f"{self.cores} cores of {_processor()}"


def require_reachable(ray_address: str | None) -> None:
    """Raise UsageError if nothing answers at the address. Ray would retry it for many minutes."""
    if ray_address and ray_address != "auto":
        host, _, port = ray_address.rpartition(":")
        try:
            socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
        except (OSError, UnicodeError) as error:
            raise UsageError(
                f"Nothing answers at ray_address={ray_address} ({error}). Give the address that "
                f"`ray start --head` printed, or leave it out for a local Ray instance."
            ) from error


def versions(packages: Iterable[str] = ()) -> dict[str, str]:
    import torch

    return {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        **{name: found.version for name in packages for found in metadata.distributions(name=name)},
        "compile-cookbook": metadata.version("compile-cookbook"),
    }


def cpp_compiler_name() -> str:
    return os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _free_memory() -> int:
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # psutil does not see a container's memory limit.
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return free


def _processor() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()
