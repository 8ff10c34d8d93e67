"""The edits that change a script's attention, its loss, its optimizer and its DDP settings."""

import ast
import re
from collections.abc import Iterator, Mapping

from ..core.placements import CompileSites, Site
from ..core.stacks import Stack
from .placements import Arguments, as_text
from .source import CannotEdit, Edit, Source, Sources, callee_name

_LOSS = re.compile(r"loss|criterion|cross_entropy", re.IGNORECASE)
# The class through which each framework takes DDP's arguments.
_DDP_ARGUMENTS = {
    Stack.ACCELERATE: "DistributedDataParallelKwargs",
    Stack.LIGHTNING: "DDPStrategy",
    Stack.FABRIC: "DDPStrategy",
    Stack.TRAINER: "TrainingArguments",
}


def plain_attention(sources: Sources, sites: CompileSites) -> Iterator[Edit]:
    """The line stays in the branch that ran, because another may build another kind of model."""
    if not (targets := [target for target in sites.targets if target.has_sdpa and target.name]):
        raise CannotEdit("your code names no transformers model that uses sdpa")
    if any("attn_implementation" in sources[file].text for file in sites.files):
        raise CannotEdit('your code chooses attn_implementation itself. Try "eager" there')
    for target in targets:
        source = sources[target.site.file]
        statement = source.statement_at(target.site)
        assert statement is not None
        yield source.lines_after(statement, [f'{target.name}.set_attn_implementation("eager")'])


def _compile_callee(source: Source, call: ast.Call, name: str, arguments: Arguments) -> list[Edit]:
    """Compile the function that `call` calls, once before the loop if it stays the same in it."""
    compiled = f"torch.compile({as_text(arguments, source.text_of(call.func))})"
    needed = {ast.unparse(node) for node in ast.walk(call.func) if isinstance(node, ast.expr)}
    outermost = None
    for outer in source.ancestors(call):
        # The function may exist only where the condition holds.
        if outer is source.scope(call) or isinstance(outer, ast.If | ast.IfExp | ast.Try):
            break
        if isinstance(outer, ast.For | ast.While):
            stored = (n for n in ast.walk(outer) if isinstance(getattr(n, "ctx", 0), ast.Store))
            if needed & set(map(ast.unparse, stored)):
                break
            outermost = outer
    edits = source.imports("import torch", "torch")
    if outermost is None:
        return [*edits, source.replace(call.func, compiled)]
    name = source.unused_name(name)
    named = source.lines_before(outermost, [f"{name} = {compiled}"])
    return [*edits, named, source.replace(call.func, name)]


def _loss_call(source: Source, backward: Site) -> ast.Call | None:
    """Find the last call of a loss function before the backward pass, in the same function.

    A call that is given the model, or that calls it, would put compile around the wrapper.
    """
    if not (statement := source.statement_at(backward)):
        return None
    scope = source.scope(statement)
    found = (
        call
        for call in source.calls()
        if _LOSS.search(callee_name(call))
        and callee_name(call)[0].islower()
        and len(call.args) + len(call.keywords) > 1
        and call.lineno <= backward.span[2]
        and source.scope(call) is scope
        and not any(
            re.search("model|net", ast.unparse(a)) for a in call.args if type(a) is ast.Name
        )
        and not any(isinstance(a, ast.Name) and a.id.endswith("optimizer") for a in call.args)
    )
    return max(found, key=lambda call: call.lineno, default=None)


def compiled_loss(sources: Sources, sites: CompileSites, arguments: Arguments) -> list[Edit]:
    for site in sites.during_backward:
        if call := _loss_call(sources[site.file], site):
            return _compile_callee(sources[site.file], call, "compiled_loss", arguments)
    raise CannotEdit("no call of a loss function was found beside the backward pass")


def compiled_optimizer(sources: Sources, sites: CompileSites, arguments: Arguments) -> list[Edit]:
    edits = []
    for index, optimizer in enumerate(sites.optimizers):
        call = optimizer.step and sources[optimizer.step.file].call_at(optimizer.step)
        if not (optimizer.step and call) or callee_name(call) != "step" or call.args:
            raise CannotEdit("your code does not call the optimizer's step() itself")
        name = f"compiled_step_{index + 1}" if len(sites.optimizers) > 1 else "compiled_step"
        edits += _compile_callee(sources[optimizer.step.file], call, name, arguments)
    return edits


def fused_optimizer(sources: Sources, sites: CompileSites) -> Iterator[Edit]:
    if not (unfused := [one for one in sites.optimizers if one.can_be_fused and not one.is_fused]):
        kinds = " and ".join(dict.fromkeys(one.kind for one in sites.optimizers))
        is_fused = any(one.is_fused for one in sites.optimizers)
        raise CannotEdit(f"{kinds} {'is fused already' if is_fused else 'has no fused form'}")
    for optimizer in unfused:
        call = optimizer.site and sources[optimizer.site.file].call_at(optimizer.site)
        # A call that chooses the class at run time may also make one that takes no such argument.
        if not (optimizer.site and call) or callee_name(call) != optimizer.kind:
            raise CannotEdit(
                f"your code does not call {optimizer.kind} by its name. If you can give the "
                f"optimizer arguments through an option, try fused=True there"
            )
        source = sources[optimizer.site.file]
        if any(keyword.arg == "foreach" for keyword in call.keywords):
            yield from _in_place_of_foreach(source, call)
        else:
            yield from source.set_keywords(call, {"fused": "True"})


def _in_place_of_foreach(source: Source, call: ast.Call) -> list[Edit]:
    """An optimizer refuses `foreach=True` together with `fused=True`."""
    if any(keyword.arg in ("fused", None) for keyword in call.keywords):
        return source.set_keywords(call, {"foreach": "None", "fused": "True"})
    (old,) = (keyword for keyword in call.keywords if keyword.arg == "foreach")
    return [Edit(source.file, source.start(old), source.end(old), "fused=True")]


def calls_named(sources: Sources, sites: CompileSites, name: str) -> list[tuple[Source, ast.Call]]:
    found = (sources[file] for file in sites.files)
    return [(one, call) for one in found for call in one.calls() if callee_name(call) == name]


def _new_handler(source: Source, accelerator: ast.Call, values: Mapping[str, str]) -> list[Edit]:
    name = _DDP_ARGUMENTS[Stack.ACCELERATE]
    handler = f"{name}({as_text(values)})"
    edits = source.imports(f"from accelerate.utils import {name}", name)
    handlers = next((k.value for k in accelerator.keywords if k.arg == "kwargs_handlers"), None)
    if handlers is None:
        return edits + source.set_keywords(accelerator, {"kwargs_handlers": f"[{handler}]"})
    if isinstance(handlers, ast.List) and handlers.elts:
        end = source.end(handlers.elts[-1])
        return [*edits, Edit(source.file, end, end, f", {handler}")]
    return edits + source.surround(handlers, "[*(", f" or []), {handler}]")


def ddp_arguments(
    sources: Sources, sites: CompileSites, stack: Stack, values: Mapping[str, str]
) -> list[Edit]:
    """Pass these arguments to DDP, through the framework's own switch if a framework calls DDP."""
    if not sites.wrappers:
        raise CannotEdit("the script does not use DDP")
    own = (wrapper.site for wrapper in sites.wrappers if wrapper.site)
    calls = [(sources[s.file], call) for s in own if (call := sources[s.file].call_at(s))]
    if not calls and (switch := _DDP_ARGUMENTS.get(stack)):
        if stack is Stack.TRAINER:
            if "gradient_as_bucket_view" in values:
                raise CannotEdit("Trainer has no argument for it")
            values = {f"ddp_{name}": value for name, value in values.items()}
        calls = calls_named(sources, sites, switch)
        accelerators = calls_named(sources, sites, "Accelerator")
        if not calls and stack is Stack.ACCELERATE and accelerators:
            return [edit for pair in accelerators for edit in _new_handler(*pair, values)]
        if not calls:
            raise CannotEdit(f"{stack} calls DDP for you. Try {switch}({as_text(values)})")
    if not calls:
        raise CannotEdit(f"your code does not call DDP itself. Try to pass it {as_text(values)}")
    return [edit for source, call in calls for edit in source.set_keywords(call, values)]
