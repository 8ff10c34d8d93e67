"""This module notes the largest device mesh that a rank builds."""

from contextlib import suppress
from typing import Any

from torch.distributed.device_mesh import DeviceMesh

from ..core import patches
from ..core.formats.outline import Mesh

# A new mesh calls this method, and a slice of an existing mesh does not.
_SET_UP = "_setup_world_group_and_device"


class MeshWatcher:
    """This class describes each mesh as it is built, since a job may keep only its process groups.

    It holds no reference to the mesh, which would keep those groups alive.
    """

    def __init__(self) -> None:
        self.largest: Mesh | None = None
        if not hasattr(DeviceMesh, _SET_UP):  # No verdict depends on the mesh.
            return

        @patches.around(DeviceMesh, _SET_UP, patches.Layer.OBSERVER)
        def watched(set_up: Any, mesh: DeviceMesh, *args: Any, **kwargs: Any) -> Any:
            with suppress(RuntimeError):  # The ranks cannot be read from a fake tensor.
                self._note(mesh)
            return set_up(mesh, *args, **kwargs)

    def _note(self, mesh: DeviceMesh) -> None:
        ranks = mesh.mesh
        new = Mesh(list(mesh.mesh_dim_names or ()), list(ranks.shape), ranks.flatten().tolist())
        self.largest = max(self.largest or new, new, key=lambda m: (len(m.ranks), len(m.shape)))
