"""The edits that add torch.compile to a script, change its arguments, or take it out."""

import ast
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ..core.placements import Blocks, CompileSites, Site, Target
from .source import CannotEdit, Edit, Source, Sources, callee_name

Arguments = Mapping[str, str]  # The source text of each keyword argument of torch.compile.

# Without this setting, Dynamo cannot trace a checkpointed block that changes something outside
# itself. See "Mutating a variable from outside the scope of this HOP" in docs/troubleshooting.md.
_SIDE_EFFECTS = "torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True"
_NO_NAME = "no statement of your code builds the model, or gives it a name"


def as_text(arguments: Arguments, *first: str) -> str:
    return ", ".join([*first, *(f"{name}={value}" for name, value in arguments.items())])


def targets_of_all_ranks(by_rank: Sequence[CompileSites]) -> tuple[Target, ...]:
    """Merge the ranks' targets. One statement may build a different stage on each rank."""
    alike = defaultdict[tuple[Site, str], list[Target]](list)
    for target in (target for sites in by_rank for target in sites.targets):
        alike[target.site, target.name].append(target)

    def merged(found: list[Target]) -> Target:
        if len({target.blocks for target in found}) == 1:
            return found[0]
        blocks = {one.kind: replace(one, path="") for target in found for one in target.blocks}
        return replace(found[0], blocks=tuple(blocks.values()))

    return tuple(map(merged, alike.values()))


def _assigns(statements: Sequence[ast.stmt], name: str) -> bool:
    nodes = (node for statement in statements for node in ast.walk(statement))
    stored = (node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store))
    return any(ast.unparse(node) == name for node in stored)


def _branches(node: ast.If) -> list[list[ast.stmt]]:
    rest = node.orelse
    if len(rest) == 1 and isinstance(rest[0], ast.If):
        return [node.body, *_branches(rest[0])]
    return [node.body, rest] if rest else [node.body]


def _always_builds(source: Source, chain: ast.If, name: str) -> bool:
    """Return whether `name` holds a model after the chain of branches, whichever one was taken."""
    branches = _branches(chain)
    taken = [branch for branch in branches if not isinstance(branch[-1], ast.Raise)]
    assignments = (node for node in ast.walk(chain) if isinstance(node, ast.Assign | ast.AnnAssign))
    if any(_assigns([one], name) and isinstance(one.value, ast.Constant) for one in assignments):
        return False
    if len(branches) < 2 or not all(_assigns(branch, name) for branch in taken):
        return False
    tests = (node for node in ast.walk(chain) if isinstance(node, ast.If))
    if not any(node.body is branches[-1] for node in tests):  # The chain ends with an `else`.
        return True
    # Otherwise, the script must go on to use the model without asking whether it exists.
    block = source.block_of(chain)
    later = (one for one in block[block.index(chain) :] if isinstance(one, ast.Assign | ast.Expr))
    uses = (node for one in later for node in ast.walk(one) if isinstance(node, ast.Attribute))
    return any(ast.unparse(node.value) == name for node in uses)


def _own_condition(sources: Sources, sites: CompileSites, built: ast.stmt, file: str) -> str:
    """If an option turns the script's compile on, return its test, so that it stays in charge."""
    source = sources[file]
    for own_source, call in _own_calls(sources, sites):
        if own_source is source and source.scope(call) is source.scope(built):
            tests = (node.test for node in source.ancestors(call) if isinstance(node, ast.If))
            if found := next((t for t in map(ast.unparse, tests) if "compile" in t.lower()), ""):
                return found
    return ""


def _where_it_is_built(source: Source, target: Target, training: Sequence[Site]) -> ast.stmt:
    """Return the statement after which the model exists, whichever way the script built it.

    That is the whole `with` block or chain of `if` branches around the statement that really ran.
    """
    statement = source.statement_at(target.site)
    assert statement is not None
    busy = [site.span[0] for site in training if site.file == source.file]
    found = statement
    for outer in source.ancestors(statement):
        if not isinstance(outer, ast.If | ast.With):
            break
        block = source.block_of(statement)
        later = block[block.index(statement) + 1 :]
        trains_inside = any(outer.lineno <= line <= (outer.end_lineno or 0) for line in busy)
        returns = any(isinstance(node, ast.Return) for node in ast.walk(outer))
        if trains_inside or returns or _assigns(later, target.name):
            break
        statement = outer
        if isinstance(outer, ast.If):
            if source.text.startswith("elif", source.start(outer)):
                continue
            if not _always_builds(source, outer, target.name):
                break
        found = outer
    return found


def _has_a_known_class(source: Source, target: Target, built: ast.stmt) -> bool:
    """Return whether every configuration builds this class, so that its attributes will exist."""
    assignments = (node for node in ast.walk(built) if isinstance(node, ast.Assign | ast.AnnAssign))
    return all(
        any(getattr(part, "id", getattr(part, "attr", "")) == target.kind for part in ast.walk(one))
        for one in assignments
        if _assigns([one], target.name)
    )


def _for_each_block(
    source: Source, blocks: Sequence[Blocks], model: str, arguments: Arguments, *, by_path: bool
) -> list[str]:
    call = f"compile({as_text(arguments)})"
    is_public = all(one.path and "._" not in one.path for one in blocks)
    if by_path and is_public and len(blocks) <= 2:
        name = source.unused_name("block")
        loops = ([f"for {name} in {one.path}:", f"    {name}.{call}"] for one in blocks)
        return [line for loop in loops for line in loop]
    name, kinds = source.unused_name("submodule"), [f'"{k}"' for k in {b.kind: 0 for b in blocks}]
    test = f"== {kinds[0]}" if len(kinds) == 1 else f"in ({', '.join(kinds)})"
    return [
        f"for {name} in {model}.modules():",
        f"    if type({name}).__name__ {test}:",
        f"        {name}.{call}",
    ]


def _in_configure_model(source: Source, target: Target, lines: list[str]) -> Edit:
    """Add the lines to the end of a LightningModule's hook, and define the hook if needed."""
    classes = (node for node in ast.walk(source.tree) if isinstance(node, ast.ClassDef))
    if not (owner := next((node for node in classes if node.name == target.kind), None)):
        raise CannotEdit(f"the class {target.kind} is not defined in {source.name}")
    methods = {node.name: node for node in owner.body if isinstance(node, ast.FunctionDef)}
    hook, own = "configure_model", methods.get("configure_model")
    if own and any(isinstance(node, ast.Return) for node in ast.walk(own)):
        hook = "on_fit_start"  # The end of configure_model may never be reached.
    if method := methods.get(hook):
        return source.lines_after(method.body[-1], lines)
    body = (f"    {line}" for line in [f"super().{hook}()", *lines])
    return source.lines_after(owner.body[-1], ["", f"def {hook}(self):", *body])


def _given_a_name(source: Source, target: Target, name: str, lines: list[str]) -> list[Edit]:
    """Move the call that builds the model into a statement of its own, as for `DDP(Net())`."""
    call, statement = source.call_at(target.site), source.statement_at(target.site)
    if call is None or not isinstance(statement, ast.Assign | ast.Return | ast.Expr):
        raise CannotEdit(_NO_NAME)
    between = (node for node in source.ancestors(call) if not isinstance(node, ast.stmt | ast.mod))
    if not all(isinstance(n, ast.Call | ast.Attribute | ast.keyword | ast.Tuple) for n in between):
        raise CannotEdit(_NO_NAME)
    named = source.lines_before(statement, [f"{name} = {ast.unparse(call)}", *lines])
    return [named, source.replace(call, name)]


def in_place(
    sources: Sources, sites: CompileSites, arguments: Arguments, *, each_block: bool
) -> Iterator[Edit]:
    """Compile each model, or each of its repeated blocks, right after the script has built it."""
    if not sites.targets:
        raise CannotEdit(_NO_NAME)
    if each_block and not any(target.blocks for target in sites.targets):
        raise CannotEdit("the model has no list of two or more modules of one class")
    for target in sites.targets:
        source = sources[target.site.file]
        name = target.name or source.unused_name("plain_model")
        is_assigned = target.name and not target.networks
        built = _where_it_is_built(source, target, sites.during_step) if is_assigned else None
        lines = [f"{model}.compile({as_text(arguments)})" for model in target.networks or [name]]
        if each_block and target.blocks:
            by_path = _has_a_known_class(source, target, built) if built else bool(target.networks)
            lines = _for_each_block(source, target.blocks, name, arguments, by_path=by_path)
        if target.has_side_effects:
            lines.insert(0, _SIDE_EFFECTS)
            yield from source.imports("import torch", "torch")
        if built and (test := _own_condition(sources, sites, built, source.file)):
            lines = [f"if {test}:", *(f"    {line}" for line in lines)]
        if built:
            yield source.lines_after(built, lines)
        elif target.networks:
            yield _in_configure_model(source, target, lines)
        else:
            yield from _given_a_name(source, target, name, lines)


def at_ddp(
    sources: Sources, sites: CompileSites, arguments: Arguments, *, inside: bool
) -> Iterator[Edit]:
    """Put `torch.compile(...)` around each call of DDP, or around the model that it is given."""
    if not sites.wrappers:
        raise CannotEdit("the script does not use DDP")
    for wrapper in sites.wrappers:
        if not (wrapper.site and (call := sources[wrapper.site.file].call_at(wrapper.site))):
            raise CannotEdit("your code does not call DDP itself")
        source = sources[wrapper.site.file]
        given = [*call.args, *(one.value for one in call.keywords if one.arg == "module")]
        if inside and not given:
            raise CannotEdit("the call of DDP does not name its model")
        yield from source.imports("import torch", "torch")
        ending = f"{as_text(arguments, '')})"
        yield from source.surround(given[0] if inside else call, "torch.compile(", ending)


def _own_calls(sources: Sources, sites: CompileSites) -> Iterator[tuple[Source, ast.expr]]:
    """Yield the script's calls of compile, each of which may be a decorator without brackets."""
    for own in sites.own_compiles:
        source, line = sources[own.site.file], own.site.span[0]
        definitions = (n for n in ast.walk(source.tree) if isinstance(n, ast.FunctionDef))
        decorators = (one for node in definitions for one in node.decorator_list)
        node = next((one for one in decorators if one.lineno == line), source.call_at(own.site))
        is_call = isinstance(node, ast.Call) and callee_name(node) == "compile"
        if not (node and own.is_direct and (is_call or getattr(node, "attr", "") == "compile")):
            raise CannotEdit(f"the compile at {source.name}:{line} is not a call of your own")
        yield source, node


def with_arguments(sources: Sources, sites: CompileSites, arguments: Arguments) -> Iterator[Edit]:
    """Add arguments to the calls of compile that the script already has."""
    for source, node in _own_calls(sources, sites) if arguments else ():
        if isinstance(node, ast.Call) and (node.args or node.keywords):
            yield from source.set_keywords(node, arguments)
        else:
            function = source.text_of(node.func if isinstance(node, ast.Call) else node)
            yield source.replace(node, f"{function}({as_text(arguments)})")


def without_own_compiles(sources: Sources, sites: CompileSites) -> Iterator[Edit]:
    removed = defaultdict[Source, list[ast.stmt]](list)
    for source, node in _own_calls(sources, sites):
        _require_no_use_of_the_wrapper(sources, sites)
        parent = next(source.ancestors(node))
        if isinstance(parent, ast.FunctionDef):
            yield source.remove_lines(node.lineno, node.end_lineno or 0)
        elif isinstance(parent, ast.Expr):
            removed[source].append(parent)
        elif not (isinstance(node, ast.Call) and node.args):
            raise CannotEdit(f"the compile at {source.name}:{node.lineno} cannot be taken out")
        elif isinstance(parent, ast.Assign) and _assigns([parent], ast.unparse(node.args[0])):
            removed[source].append(parent)
        else:
            yield Edit(source.file, source.start(node), source.start(node.args[0]), "")
            yield Edit(source.file, source.end(node.args[0]), source.end(node), "")
    for source, statements in removed.items():
        yield from source.remove(statements)


def _require_no_use_of_the_wrapper(sources: Sources, sites: CompileSites) -> None:
    for source in (sources[file] for file in sites.files):
        for node in ast.walk(source.tree):
            if isinstance(node, ast.Attribute) and node.attr == "_orig_mod":
                raise CannotEdit(f"{source.name}:{node.lineno} needs the script's own compile")
