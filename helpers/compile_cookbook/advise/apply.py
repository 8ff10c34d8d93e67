"""This module runs on a rank, and makes the script behave as if it had a placement's lines."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from ..core import patches
from ..core.placements import Insertion, Placement
from . import sites


class _Applier:
    def __init__(self, placement: Placement) -> None:
        self._placement, self._in_added_lines = placement, False
        # These are the ids of the LightningModules that have already been handled.
        self._configured: set[int] = set()

    def leave_uncompiled(self, model: Any, where: str, compile: Callable[[], Any]) -> Any:
        """Ignore the script's own calls to compile, and carry out those of the placement."""
        if self._in_added_lines:
            return compile()
        # `Module.compile()` stores what is returned here. If the placement has already compiled the
        # module in place, that compiled function must be kept.
        in_place = getattr(model, "__name__", "") == "_call_impl"
        return (in_place and model.__self__._compiled_call_impl) or model

    def _as_added_lines(self, action: Callable[[], Any]) -> Any:
        self._in_added_lines = True
        try:
            return action()
        finally:
            self._in_added_lines = False

    def _execute(self, insertion: Insertion, names: dict[str, Any]) -> None:
        code = compile("\n".join(insertion.lines), "<the added lines>", "exec")
        self._as_added_lines(lambda: exec(code, names))

    def insert(self, ddp: DDP | None) -> None:
        """Execute the lines that belong at a call on the current stack, or in a LightningModule."""
        frames = {sites.site_of(frame): frame for frame in reversed(sites.users_frames())}
        for insertion in self._placement.insertions:
            if frame := frames.get(insertion.site):
                self._execute(insertion, {**frame.f_globals, **frame.f_locals})
        for module in sites.lightning_modules():
            names = {base.__name__ for base in type(module).__mro__}
            if id(module) in self._configured:
                continue
            for insertion in self._placement.insertions:
                if insertion.site.in_class in names:
                    self._execute(insertion, {"self": module, "torch": torch})
            self._configured.add(id(module))

    def wrap_at_ddp(self) -> None:
        """Turn the chosen DDP calls into `DDP(compile(model))` or `compile(DDP(model))`."""
        placement = self._placement

        def compiled(module: nn.Module) -> Any:
            return self._as_added_lines(lambda: torch.compile(module, backend=placement.backend))

        def is_meant() -> bool:
            return sites.site_of(patches.caller()) in placement.ddp_calls

        def init(construct: Any, ddp: DDP, module: nn.Module, *args: Any, **kwargs: Any) -> None:
            construct(ddp, compiled(module) if is_meant() else module, *args, **kwargs)

        def new(original: Any, cls: Any, *args: Any, **kwargs: Any) -> Any:
            ddp = object.__new__(cls)
            if not is_meant():
                return ddp
            ddp.__init__(*args, **kwargs)
            # The result is not a DDP instance, so Python does not call `__init__` again.
            return compiled(ddp)

        name, method = ("__init__", init) if placement.wrap == "inside" else ("__new__", new)
        patches.around(DDP, name, patches.Layer.CHANGE)(method)


def apply_placement(placement: Placement) -> None:
    applier = _Applier(placement)
    sites.on_own_compile(applier.leave_uncompiled)
    sites.before_wrapper_or_optimizer(applier.insert)
    if placement.wrap:
        applier.wrap_at_ddp()
