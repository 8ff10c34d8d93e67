"""This module tracks whether a job keeps running compiled code, and when recompiles stop."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from ..core import torch_private
from ..core.formats.results import GaveUp
from ..core.observations import Compilation, LateHook
from ..core.recording import Event
from ..core.system.paths import is_torchs, portable
from ..launch.in_rank.worker import own_rank
from .compiler import dynamo
from .compiler.fx_graph import CompiledGraph
from .compiler.graphs import Activity
from .model import stack, structure
from .recorder import OpenStep, Recorder

# Compilation has settled after this many steps without a recompile, or after three times the
# longest gap between two recompiles if that is more.
QUIET_STEPS = 10


class CompilationWatcher:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._graphs = recorder, recorder.graphs
        # These are the sizes of the parameters that take part in training.
        self._sizes: dict[str, int] = {}
        # For these parameters, a compiled graph has trained since their last update.
        self._compiled_since_update: set[str] = set()
        # These parameters went through a compiled graph earlier, but not for their latest update.
        self._back_in_eager: set[str] = set()
        self._eager_fallback: GaveUp | None = None
        # Hooks with this id or a higher one were added after the first graph ran.
        self._first_handle: int | None = None
        self._last_pass: tuple[int, int] | None = None
        self._cache_hits = self._graph_count = 0
        self._late_hooks: dict[int, LateHook] = {}
        self.state = Compilation()
        recorder.on_end.append(self._end_step)
        self._graphs.on_call.append(self._on_call)

    def _on_call(self, graph: CompiledGraph) -> None:
        self._note_cache_hit()
        if self._first_handle is None:
            self._first_handle = RemovableHandle.next_id
        # A hook may be removed again before the step ends, so look once in each forward pass.
        this_pass = len(self._recorder.losses), self._graphs.activity.backward_calls
        if self._last_pass != this_pass:
            self._last_pass = this_pass
            self._find_late_hooks()

    def _note_cache_hit(self) -> None:
        if self._cache_hits < (hits := dynamo.cache_hits()):
            self._cache_hits = hits
            self._recorder.store.note(Event.CACHE_HIT)

    def _find_late_hooks(self) -> None:
        """Note the module hooks, other than torch's own, that were added after a graph first ran.

        Dynamo does not guard on module hooks by default, so such a hook may never run:
        https://github.com/pytorch/pytorch/issues/117758. This search can go once it does.
        """
        first = self._first_handle
        for name, module in self._recorder.models.named_modules().items():
            for key, hook in torch_private.module_hooks(module).items():
                function: Any = hook.func if isinstance(hook, partial) else hook
                code = getattr(function, "__code__", getattr(function.__call__, "__code__", None))
                if first is not None and key >= first and code and not is_torchs(code.co_filename):
                    where = portable(f"{code.co_filename}:{code.co_firstlineno}")
                    self._late_hooks.setdefault(key, LateHook(name, where))

    def _end_step(self, number: int, step: OpenStep, activity: Activity) -> None:
        self._find_late_hooks()
        self._note_cache_hit()
        trained = step.with_gradient
        for name in trained | activity.parameters:
            self._sizes[name] = math.prod(step.parameters[name].layout.shape)
        # A parameter that this rank's graphs leave out may still get a gradient from its peers.
        if activity.used_a_module:
            self._compiled_since_update = set(step.parameters)
        self._back_in_eager |= trained & self._graphs.compiled_parameters
        self._back_in_eager -= self._compiled_since_update
        self._compiled_since_update -= step.updated.keys()
        self._track_eager_fallback(number)
        if len(self._recorder.losses) == 1:
            self._describe_stack()
        if self._graph_count < len(self._graphs.seen):
            self._graph_count = len(self._graphs.seen)
            self.state = replace(self.state, last_graph_step=number)
        self.state = replace(
            self.state,
            sizes=self._sizes,
            compiled=frozenset(self._graphs.compiled_parameters),
            vocabulary=self._vocabulary(step),
            limits=tuple(self._graphs.limits),
            late_hooks=tuple(self._late_hooks.values()),
        )
        self._recorder.store.put("compilation", own_rank(), number, self.state)

    def _describe_stack(self) -> None:
        roots = self._recorder.models.roots
        models = (structure.plain_modules(root)[0][1] for root in roots)
        blocks = (path for model in models for path, _, _ in stack.repeated_blocks(model, "model"))
        self.state = Compilation(stack=stack.find_stack(roots), blocks=next(blocks, ""))

    def _size(self, names: Iterable[str]) -> int:
        return sum(self._sizes.get(name, 0) for name in names)

    def _track_eager_fallback(self, number: int) -> None:
        """Note whether more than half of the compiled weights now train in eager mode.

        A single eager step may be intended, for example for logging. After two in a row, the run
        counts as having given up on compilation until compiled code runs again.
        """
        graphs = self._graphs
        if 2 * self._size(self._back_in_eager) <= self._size(graphs.compiled_parameters):
            if graphs.gave_up is self._eager_fallback:
                graphs.gave_up = None
            self._eager_fallback = None
        elif self._eager_fallback is None:
            self._eager_fallback = GaveUp(number)
        elif not graphs.gave_up:
            graphs.gave_up = graphs.limits[-1] if graphs.limits else self._eager_fallback

    def _vocabulary(self, step: OpenStep) -> frozenset[str]:
        """Return the names of the embedding weights, and of the output layer that matches them."""
        modules = self._recorder.models.named_modules().items()
        tables = {n: m for n, m in modules if isinstance(m, nn.Embedding | nn.EmbeddingBag)}
        rows = {table.num_embeddings for table in tables.values()}
        shapes = {name: one.layout.shape for name, one in step.parameters.items()}
        heads = [name for name, shape in shapes.items() if len(shape) == 2 and shape[0] in rows]
        return frozenset([*(f"{name}.weight" for name in tables), *heads[-1:]])

    def is_settled(self) -> bool:
        """Return whether more steps are unlikely to change what is compiled."""
        graphs, steps = self._graphs, len(self._recorder.losses)
        if graphs.gave_up and graphs.gave_up.limit:
            return True
        if self._eager_fallback:
            return steps - self._eager_fallback.step >= QUIET_STEPS
        recompiled = sorted({1, *(found.step for found in graphs.recompiles)})
        gaps = [later - earlier for earlier, later in itertools.pairwise(recompiled)]
        return not gaps or steps - recompiled[-1] >= max(QUIET_STEPS, 3 * max(gaps))
