"""This module finds the class of module in whose code each graph break happened."""

import inspect
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from traceback import FrameSummary
from types import CodeType, FunctionType

from torch import nn

from ...core.formats.results import GraphBreak

# Every model runs through the code of these classes, so a frame in them says nothing.
_GENERAL = (object, nn.Module, nn.Sequential, nn.ModuleList, nn.ModuleDict)


def _methods(kind: type) -> Iterator[CodeType]:
    for value in vars(kind).values():
        method = value.__func__ if type(value) in (staticmethod, classmethod) else value
        if type(method) is FunctionType and type(inner := inspect.unwrap(method)) is FunctionType:
            yield inner.__code__


def breaks_by_class(
    modules: Iterable[nn.Module], stacks: Mapping[GraphBreak, list[FrameSummary]]
) -> Counter[type]:
    """Count each break for the innermost frame of its stack that is in one of these modules.

    A stack starts at the frame that Dynamo was compiling, which can be a helper such as contextlib.
    Such a break counts for the class whose method its reason names, if there is one.
    """
    kinds = dict.fromkeys(type(module) for module in modules)
    bases = dict.fromkeys(base for kind in kinds for base in kind.__mro__ if base not in _GENERAL)
    in_file = defaultdict[str, list[tuple[range, type]]](list)
    for base in bases:
        for code in _methods(base):
            last = max((line or 0 for _, _, line in code.co_lines()), default=0)
            in_file[code.co_filename].append((range(code.co_firstlineno, last + 1), base))
    counts = Counter[type]()
    for graph_break, stack in stacks.items():
        owners = (
            owner
            for frame in reversed(stack)
            for lines, owner in in_file[frame.filename]
            if frame.lineno in lines
        )
        named = (base for base in bases if f"`{base.__name__}." in graph_break.reason)
        if found := next(owners, None) or next(named, None):
            counts[found] += 1
    return counts
