"""A plan is a place for compile together with further changes. This module makes its patch."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Self

from ..core.formats.advice import Candidate, is_for_debugging
from ..core.placements import CompileSites
from ..core.stacks import Stack, page_for
from . import placements, settings
from .source import CannotEdit, Edit, Patch, Sources

# With about this many buckets, little is left to reduce when the backward pass ends, and
# DDPOptimizer's pieces are still large. docs/speed.md has the measurements.
_BUCKETS = 8
_COMPILE_ARGUMENTS = {
    Candidate.DYNAMIC: ("dynamic", "True"),
    Candidate.FULLGRAPH: ("fullgraph", "True"),
    Candidate.REDUCE_OVERHEAD: ("mode", '"reduce-overhead"'),
    Candidate.MAX_AUTOTUNE: ("mode", '"max-autotune-no-cudagraphs"'),
}
NEED_COMPILE = frozenset({*_COMPILE_ARGUMENTS, Candidate.LOSS, Candidate.COMPILED_OPTIMIZER})


@dataclass(frozen=True)
class Plan:
    placement: Candidate
    changes: tuple[Candidate, ...] = ()

    def plus(self, change: Candidate) -> Self:
        if change is Candidate.NO_COMPILE:
            kept = tuple(one for one in self.changes if one not in NEED_COMPILE)
            return replace(self, placement=change, changes=kept)
        return replace(self, changes=(*self.changes, change))


@dataclass
class Script:
    """What the eager run showed about a script, from which the patch of any plan can be made."""

    sites: CompileSites
    stack: Stack
    backend: str
    emulates_cuda: bool = False
    # A script that compiles only a small function of its own keeps that call in every plan.
    keeps_own_compiles: bool = False
    sources: Sources = field(default_factory=Sources)

    @property
    def bucket_megabytes(self) -> int:
        """DDPOptimizer refuses a size below 1 MiB."""
        size = max((wrapper.gradient_bytes for wrapper in self.sites.wrappers), default=0)
        return max(1, round(size / 2**20 / _BUCKETS))

    def placements(self) -> list[Candidate]:
        """Return the places that are always tried. The one that we recommend comes first."""
        page = page_for(self.stack)
        found = [Candidate.MODEL, Candidate.BLOCKS]
        if self.sites.shards or (page and page.compiles_blocks):
            found.reverse()
        if self.stack in (Stack.TRAINER, Stack.DEEPSPEED):
            found.insert(0, Candidate.FRAMEWORK)
        return [Candidate.AS_WRITTEN, *found] if self.sites.own_compiles else found

    def switches(self) -> list[str]:
        """Name the ways to turn compile on that the framework or the script already has."""
        page = page_for(self.stack)
        found = [page.switch] if page and page.switch and not self.sites.own_compiles else []
        ran = {(own.site.file, own.site.span[2]) for own in self.sites.own_compiles}
        for source in (self.sources[file] for file in self.sites.files):
            calls = (call for call in source.calls() if ast.unparse(call.func) == "torch.compile")
            for call in (call for call in calls if (source.file, call.end_lineno) not in ran):
                tests = (node.test for node in source.ancestors(call) if isinstance(node, ast.If))
                if test := next((t for t in map(ast.unparse, tests) if "compile" in t.lower()), ""):
                    found.append(
                        f"The script has a switch of its own, which was off in these runs: "
                        f"{source.name}:{call.lineno} calls torch.compile if `{test}` is true. To "
                        f"measure that call, run advise again with the switch on."
                    )
        return found

    def patch(self, plan: Plan) -> Patch:
        """Raise CannotEdit if a part of the plan has no place in this script."""
        edits: list[Edit] = []
        if Candidate.ATTENTION in plan.changes:  # Its line goes above the call of compile.
            edits += settings.plain_attention(self.sources, self.sites)
        return Patch(self.sources, [*edits, *self._placement(plan), *self._changes(plan)])

    def _backend(self) -> dict[str, str]:
        is_named = self.backend != "inductor" and not is_for_debugging(self.backend)
        return {"backend": f'"{self.backend}"'} if is_named else {}

    def _placement(self, plan: Plan) -> Iterator[Edit]:
        sources, sites, placement = self.sources, self.sites, plan.placement
        asked = dict(_COMPILE_ARGUMENTS[one] for one in plan.changes if one in _COMPILE_ARGUMENTS)
        if placement is Candidate.AS_WRITTEN:
            if not sites.own_compiles:
                raise CannotEdit("the script does not call torch.compile")
            yield from placements.with_arguments(sources, sites, asked)
            return
        if self.keeps_own_compiles:
            sites = replace(sites, own_compiles=())
        yield from placements.without_own_compiles(sources, sites)
        arguments = self._backend() | asked
        if placement in (Candidate.MODEL, Candidate.BLOCKS):
            each_block = placement is Candidate.BLOCKS
            yield from placements.in_place(sources, sites, arguments, each_block=each_block)
        elif placement in (Candidate.INSIDE_DDP, Candidate.AROUND_DDP):
            inside = placement is Candidate.INSIDE_DDP
            yield from placements.at_ddp(sources, sites, arguments, inside=inside)
        elif placement is Candidate.FRAMEWORK:
            yield from self._frameworks_switch(arguments)

    def _frameworks_switch(self, arguments: dict[str, str]) -> Iterator[Edit]:
        if self.stack is Stack.TRAINER:
            if unknown := arguments.keys() - {"backend", "mode"}:
                raise CannotEdit(f"TrainingArguments has no argument for {min(unknown)}")
            named = {f"torch_compile_{name}": value for name, value in arguments.items()}
            calls = settings.calls_named(self.sources, self.sites, "TrainingArguments")
            if not calls:
                raise CannotEdit("your code does not call TrainingArguments itself")
            for source, call in calls:
                yield from source.set_keywords(call, {"torch_compile": "True", **named})
        elif self.stack is Stack.DEEPSPEED:
            yield from self._engine_compile(arguments)
        else:
            raise CannotEdit("only Trainer and DeepSpeed have a switch that a patch can turn on")

    def _engine_compile(self, arguments: dict[str, str]) -> list[Edit]:
        passed = {name: value for name, value in arguments.items() if name == "backend"}
        if rest := [f'"{name}": {arguments[name]}' for name in arguments if name != "backend"]:
            passed["compile_kwargs"] = f"{{{', '.join(rest)}}}"
        edits = []
        for source, call in settings.calls_named(self.sources, self.sites, "initialize"):
            statement = next(source.ancestors(call))
            if "deepspeed" in ast.unparse(call.func) and isinstance(statement, ast.Assign):
                engine = ast.unparse(getattr(statement.targets[0], "elts", statement.targets)[0])
                line = f"{engine}.compile({placements.as_text(passed)})"
                edits.append(source.lines_after(statement, [line]))
        if not edits:
            raise CannotEdit("your code does not call deepspeed.initialize itself")
        return edits

    def _changes(self, plan: Plan) -> Iterator[Edit]:
        sources, sites, for_ddp = self.sources, self.sites, {}
        if Candidate.LOSS in plan.changes:
            yield from settings.compiled_loss(sources, sites, self._backend())
        if Candidate.FUSED in plan.changes:
            yield from settings.fused_optimizer(sources, sites)
        if Candidate.COMPILED_OPTIMIZER in plan.changes:
            yield from settings.compiled_optimizer(sources, sites, self._backend())
        if Candidate.BUCKETS in plan.changes:
            for_ddp["bucket_cap_mb"] = str(self.bucket_megabytes)
        if Candidate.BUCKET_VIEWS in plan.changes:
            for_ddp["gradient_as_bucket_view"] = "True"
        if for_ddp:
            yield from settings.ddp_arguments(sources, sites, self.stack, for_ddp)
