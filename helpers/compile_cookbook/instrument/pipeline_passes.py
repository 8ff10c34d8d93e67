"""This module notes the order in which a rank runs the passes of a pipeline schedule."""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch

from ..core import patches, torch_private
from ..core.formats.outline import PassKind, PipelinePass
from ..core.system.imports import when_imported

_METHODS: dict[str, PassKind] = {
    "forward_one_chunk": "forward",
    "backward_one_chunk": "backward",
    "backward_weight_one_chunk": "backward_weight",
}


class PassWatcher:
    def __init__(self) -> None:
        self._passes: list[PipelinePass] = []

    def install(self) -> None:
        """Watch every pipeline stage, if the job ever imports torch.distributed.pipelining."""
        when_imported("torch.distributed.pipelining.stage", self._patch)

    def take(self) -> list[PipelinePass]:
        """Return the passes since the last call."""
        passes, self._passes = self._passes, []
        return passes

    def _patch(self, module: Any) -> None:
        for name, kind in _METHODS.items():
            watch = partial(self._watched, kind)
            patches.wrap(module.PipelineStage.__base__, name, watch, patches.Layer.OBSERVER)

    def _watched(self, kind: PassKind, run: Callable[..., Any]) -> Callable[..., Any]:
        signature = inspect.signature(run)

        @wraps(run)
        def watched(*args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling():
                given = signature.bind(*args, **kwargs).arguments
                stage, micro_batch, *_ = given.values()
                if stage.has_backward:  # It is False while a schedule only evaluates.
                    ran = kind if given.get("full_backward", True) else "backward_input"
                    self._passes.append(PipelinePass(ran, stage.stage_index, micro_batch))
            return run(*args, **kwargs)

        return torch_private.untraced(watched)
