"""Making a job that decides its own number of ranks start only one."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from ...core import patches
from ...core.recording import Event
from ...core.spec import RankChange
from ...core.system.imports import when_imported

if TYPE_CHECKING:
    from ..rank import Rank

_LAYER = patches.Layer.ENVIRONMENT
# Lightning's Trainer and its Fabric each pass their `devices` argument on to one of these classes.
_CONNECTORS = {
    f"{package}.{module}": name
    for packages, module, name in (
        (
            ("lightning.pytorch", "pytorch_lightning"),
            "trainer.connectors.accelerator_connector",
            "_AcceleratorConnector",
        ),
        (("lightning.fabric", "lightning_fabric"), "connector", "_Connector"),
    )
    for package in packages
}


def _first(devices: Any) -> object:
    """A list names the GPUs that the job may use, so the one that is left must be among them."""
    if isinstance(devices, str) and "," in devices:
        return [int(devices.partition(",")[0])]
    return 1 if devices is None or isinstance(devices, int | str) else list(devices)[:1]


def _one_device(name: str, module: Any) -> None:
    @patches.around(getattr(module, name), "__init__", _LAYER)
    def connect(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs | {"devices": _first(kwargs.get("devices")), "num_nodes": 1})


@dataclass(frozen=True)
class OneRank(RankChange):
    """The job starts one rank, if torchrun or Lightning decides how many.

    `accelerate launch` and most shell scripts go through torchrun's code. If the number is decided
    in any other way, the run ends before its ranks meet.
    """

    def apply(self, rank: Rank) -> None:
        import torch.distributed as dist

        self.apply_in_a_launcher()
        for module, name in _CONNECTORS.items():
            when_imported(module, partial(_one_device, name))
        aliases = dist.distributed_c10d, dist.device_mesh

        @patches.around(dist, "init_process_group", _LAYER, aliases)
        def init_process_group(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            # A script that is told its size by an argument would wait for the other ranks.
            size = args[3] if args[3:] else kwargs.get("world_size", -1)
            if int(size if size != -1 else os.environ.get("WORLD_SIZE", 1)) > 1:
                rank.store.note(Event.STARTS_RANKS)
                raise RuntimeError("The job started several ranks, and not only one.")
            original(*args, **kwargs)

    def apply_in_a_launcher(self) -> None:
        torchrun = importlib.import_module("torch.distributed.launcher.api")

        @patches.around(torchrun, "launch_agent", _LAYER)
        def launch_agent(original: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
            return original(replace(config, nproc_per_node=1), *args, **kwargs)
