"""The names of a model's blocks and layers, for the pages that divide a model among ranks."""

from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase

from torch import nn

from ..core.errors import UsageError, unknown

Patterns = Mapping[str, str | Sequence[str]]
Layers = dict[str, list[str]]

ROLES = {
    "blocks": "the ModuleList or Sequential that holds the model's blocks",
    "colwise": "the Linear layers whose outputs tensor parallelism divides",
    "rowwise": "the Linear layers whose inputs tensor parallelism divides",
    "attention": "each block's attention module",
    "mlp": "each block's feed-forward module",
    "before_blocks": "the modules with weights that run before the blocks",
    "after_blocks": "the modules with weights that run after the blocks",
}
MAY_BE_EMPTY = ("before_blocks", "after_blocks")


def require_valid(patterns: object) -> None:
    if not isinstance(patterns, Mapping):
        raise UsageError('Workload.layers must be a dict, such as {"blocks": "transformer.h"}.')
    for role, given in patterns.items():
        if role not in ROLES:
            raise unknown("key of Workload.layers", role, ROLES)
        is_list = isinstance(given, list | tuple) and all(isinstance(one, str) for one in given)
        if not (isinstance(given, str) or is_list):
            raise UsageError(f"Workload.layers[{role!r}] must be a name or a list of names.")


def find_layers(model: nn.Module, patterns: Patterns) -> Layers:
    """Return the names of the modules in each role.

    A role that `patterns` leaves out is inferred from the model's structure. Attention never is,
    because dividing it depends on how the model counts its heads.
    """
    named = {role: _matches(model, role, given) for role, given in patterns.items()}
    blocks = named.get("blocks") or _largest_list(model)
    if blocks[1:] or not all(_is_list(model.get_submodule(name)) for name in blocks):
        raise UsageError(f"Workload.layers['blocks'] must name one list of blocks, not {blocks}.")
    found: Layers = {role: [] for role in ROLES} | {"blocks": blocks}
    attention = named.get("attention", [])
    for name, (*firsts, last) in _feed_forward_modules(model, blocks[0] if blocks else ""):
        if name not in attention:
            found["colwise"] += firsts
            found["rowwise"].append(last)
            is_a_block = bool(blocks) and name.rpartition(".")[0] == blocks[0]
            found["mlp"] += [] if is_a_block or not name else [name]
    if blocks:
        outside = list(_around(model, blocks[0]))
        middle = outside.index(blocks[0])
        found["before_blocks"], found["after_blocks"] = outside[:middle], outside[middle + 1 :]
    return found | named


def has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _is_list(module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleList | nn.Sequential)


def _join(parent: str, name: str) -> str:
    return f"{parent}.{name}" if parent else name


def _matches(model: nn.Module, role: str, given: str | Sequence[str]) -> list[str]:
    """Match as `parallelize_module` does, where `*` stands for one part of a name."""
    names, found = [name for name, _ in model.named_modules()], []
    for pattern in [given] if isinstance(given, str) else given:
        parts = pattern.split(".")
        matching = [
            name
            for name in names
            if name.count(".") == pattern.count(".")
            and all(map(fnmatchcase, name.split("."), parts))
        ]
        if not matching:
            raise UsageError(f"Workload.layers[{role!r}] has {pattern!r}, which names no module.")
        found += matching
    return found


def _largest_list(model: nn.Module) -> list[str]:
    """Name the list of two or more modules that holds the most weights, if there is one."""
    sizes = {
        name: sum(parameter.numel() for parameter in module.parameters())
        for name, module in model.named_modules()
        if _is_list(module) and sum(map(has_weights, module.children())) > 1
    }
    return [max(sizes, key=sizes.__getitem__)] if sizes else []


def _feed_forward_modules(model: nn.Module, inside: str) -> Iterator[tuple[str, list[str]]]:
    """Yield each module that is an MLP, with the names of its Linear layers.

    An MLP has no weights apart from one Linear layer, or two if it is gated, and then a last one
    that takes their outputs.
    """
    for name, module in model.get_submodule(inside).named_modules(prefix=inside):
        children = {key: child for key, child in module.named_children() if has_weights(child)}
        layers = {key: one for key, one in children.items() if isinstance(one, nn.Linear)}
        others = [one for key, one in children.items() if key not in layers]
        if name == inside != "" or len(layers) not in (2, 3):
            continue
        # A gated MLP may define its layers in any order, and their sizes tell them apart.
        for last in reversed(layers) if len(layers) == 3 else list(layers)[-1:]:
            hidden, width = layers[last].in_features, layers[last].out_features
            firsts = [key for key in layers if key != last]
            # Three square layers are more likely to be attention than a gated MLP.
            is_plain = len(layers) == 2 or hidden != width
            # A norm of the block's own width may sit beside the layers, but none between them.
            fits = all(p.shape == (width,) != (hidden,) for one in others for p in one.parameters())
            if is_plain and fits and all(layers[key].out_features == hidden for key in firsts):
                yield name, [_join(name, key) for key in (*firsts, last)]
                break


def _around(module: nn.Module, blocks: str, prefix: str = "") -> Iterator[str]:
    """Yield the outermost modules with weights, in order, opening those that hold the blocks."""
    if not blocks:
        yield ""
        return
    for key, child in module.named_children():
        name = _join(prefix, key)
        if blocks.startswith(f"{name}."):
            yield from _around(child, blocks, name)
        elif has_weights(child):
            yield name
