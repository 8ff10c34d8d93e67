"""On a rank: running a script as if an order's lines stood in it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from ..core import patches
from ..core.placements import Insertion, Placement
from . import sites


class _Applier:
    def __init__(self, order: Placement) -> None:
        self._order, self._is_ours = order, False
        self._configured: set[int] = set()  # LightningModules, by id.

    def leave_uncompiled(self, model: Any, where: str, compile: Callable[[], Any]) -> Any:
        if self._is_ours:
            return compile()
        in_place = getattr(model, "__name__", "") == "_call_impl"  # It must not undo the order's.
        return (in_place and model.__self__._compiled_call_impl) or model

    def _ours(self, action: Callable[[], Any]) -> Any:
        self._is_ours = True
        try:
            return action()
        finally:
            self._is_ours = False

    def _execute(self, insertion: Insertion, names: dict[str, Any]) -> None:
        code = compile("\n".join(insertion.lines), "<the added lines>", "exec")
        self._ours(lambda: exec(code, names))

    def insert(self, ddp: DDP | None) -> None:
        frames = {sites.site_of(frame): frame for frame in reversed(sites.users_frames())}
        for insertion in self._order.insertions:
            if frame := frames.get(insertion.site):
                self._execute(insertion, {**frame.f_globals, **frame.f_locals})
        for module in sites.lightning_modules():
            names = {base.__name__ for base in type(module).__mro__}
            for insertion in self._order.insertions if id(module) not in self._configured else []:
                if insertion.site.in_class in names:
                    self._execute(insertion, {"self": module, "torch": torch})
            self._configured.add(id(module))

    def wrap_at_ddp(self) -> None:
        order = self._order

        def compiled(module: nn.Module) -> Any:
            return self._ours(lambda: torch.compile(module, backend=order.backend))

        def is_meant() -> bool:
            return sites.site_of(patches.caller()) in order.ddp_calls

        def init(construct: Any, ddp: DDP, module: nn.Module, *args: Any, **kwargs: Any) -> None:
            construct(ddp, compiled(module) if is_meant() else module, *args, **kwargs)

        def new(original: Any, cls: Any, *args: Any, **kwargs: Any) -> Any:
            ddp = object.__new__(cls)
            if not is_meant():
                return ddp
            ddp.__init__(*args, **kwargs)
            return compiled(ddp)  # It is no DDP, so Python does not initialise it again.

        name, method = ("__init__", init) if order.wrap == "inside" else ("__new__", new)
        patches.around(DDP, name, patches.Layer.CHANGE)(method)


def apply_placement(order: Placement) -> None:
    applier = _Applier(order)
    sites.on_own_compile(applier.leave_uncompiled)
    sites.before_wrapper_or_optimizer(applier.insert)
    if order.wrap:
        applier.wrap_at_ddp()
