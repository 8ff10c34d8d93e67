"""The registry of patches: their order, and that nothing in a rank is patched without it."""

import inspect
import itertools
import sys
from types import SimpleNamespace

import pytest

from compile_cookbook.core import patches
from compile_cookbook.core.patches import Layer
from user_scripts import check, write


@pytest.mark.parametrize("layers", itertools.permutations(Layer))
def test_the_order_of_patches_does_not_depend_on_who_came_first(layers):
    owner, callers = SimpleNamespace(trace=lambda: []), []
    for layer in layers:

        @patches.around(owner, "trace", layer)
        def add(original, layer=layer):
            callers.append(patches.caller())
            return [layer, *original()]

    assert owner.trace() == [Layer.OBSERVER, Layer.CHANGE, Layer.ENVIRONMENT]
    assert callers == [inspect.currentframe()] * 3
    patches.undo(owner, "trace")
    assert owner.trace() == []


def test_a_patch_of_the_jobs_own_is_kept():
    owner = SimpleNamespace(word=lambda: "a")
    patches.around(owner, "word", Layer.CHANGE)(lambda original: original() + "b")
    ours = owner.word
    owner.word = lambda: ours() + "c"
    patches.around(owner, "word", Layer.OBSERVER)(lambda original: original() + "d")
    assert owner.word() == "abcd"


def unregistered_patches():
    """Our functions and classes that stand in another package's modules or classes."""

    def is_ours(value):
        value = value.__func__ if isinstance(value, staticmethod) else value
        if type(value) is type(is_ours):
            return "/compile_cookbook/" in value.__code__.co_filename
        return issubclass(type(value), type) and "compile_cookbook." in str(value.__module__)

    registered = {(id(owner), name) for owner, name in patches.installed()}
    originals = {id(vars(owner)[name]) for owner, name in patches.installed()}
    found = set()
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in ("torch", "numpy", *sys.stdlib_module_names):
            classes = (value for value in vars(module).values() if issubclass(type(value), type))
            for owner in (module, *(one for one in classes if not is_ours(one))):
                for key, value in list(vars(owner).items()):
                    # A module that is imported later gets the patched object by itself.
                    known = (id(owner), key) in registered or id(value) in originals
                    if is_ours(value) and not known:
                        found.add(f"{name}: {key}")
    return sorted(found), len(registered)


def test_every_patch_in_a_rank_is_in_the_registry(tmp_path):
    source = inspect.getsource(unregistered_patches)
    start = f"from compile_cookbook.core import patches\n{source}\n"
    start += "print('unregistered:', *unregistered_patches())\ndist.init_process_group('nccl')"
    result = check(write(tmp_path, start=start), device="cpu")
    lines = [log.splitlines()[-1] for log in result.logs.values()]
    assert result.verdict == "pass" and len(lines) == 4, repr(result)
    for line in lines:
        assert line.startswith("unregistered: [] ") and int(line.split()[-1]) > 50
