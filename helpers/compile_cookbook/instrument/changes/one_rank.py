"""Making a job that decides its own number of ranks start only one."""

from __future__ import annotations

import importlib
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


def _one_device(name: str, module: Any) -> None:
    @patches.around(getattr(module, name), "__init__", _LAYER)
    def connect(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs | {"devices": 1, "num_nodes": 1})


@dataclass(frozen=True)
class OneRank(RankChange):
    """The job starts one rank, if torchrun or Lightning decides how many.

    `accelerate launch` and most shell scripts go through torchrun's code. If the number is decided
    in any other way, the run ends as soon as its ranks meet.
    """

    def apply(self, rank: Rank) -> None:
        import torch.distributed as dist

        self.apply_in_a_launcher()
        for module, name in _CONNECTORS.items():
            when_imported(module, partial(_one_device, name))
        aliases = dist.distributed_c10d, dist.device_mesh

        @patches.around(dist, "init_process_group", _LAYER, aliases)
        def init_process_group(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            original(*args, **kwargs)
            if dist.get_world_size() > 1:
                rank.store.note(Event.STARTS_RANKS)
                raise RuntimeError("The job started several ranks, and not only one.")

    def apply_in_a_launcher(self) -> None:
        torchrun = importlib.import_module("torch.distributed.launcher.api")

        @patches.around(torchrun, "launch_agent", _LAYER)
        def launch_agent(original: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
            return original(replace(config, nproc_per_node=1), *args, **kwargs)
