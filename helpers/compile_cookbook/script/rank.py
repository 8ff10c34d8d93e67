"""A rank that the check starts itself, as torchrun would, and that runs the user's script.

In a new interpreter this module must leave it to the script to import torch.
"""

import builtins
import os
import sys
from collections.abc import Callable
from typing import Any

from ..core import patches
from ..core.errors import ObserverError
from ..core.recording import Event
from ..core.seeds import seed_script
from ..core.system.imports import when_imported
from ..launch.in_rank.as_main import run_as_main, run_module_as_main
from ..launch.in_rank.main import finish
from ..launch.in_rank.worker import own_rank
from ..sandbox import adapters
from .instructions import PARENT, RunInstructions


def _require_unchanged_environment(instructions: RunInstructions) -> None:
    """End the run if the script changes an environment variable before it imports torch.

    A forked rank has imported torch already, and torch reads many variables only at import, so
    the change would have no effect. The check then starts the script again in new interpreters.
    """
    before = dict(os.environ)

    @patches.around(builtins, "__import__", patches.Layer.ENVIRONMENT)
    def watched_import(original: Callable[..., Any], name: str, *args: Any, **kwargs: Any) -> Any:
        if name.partition(".")[0] == "torch":
            patches.undo(builtins, "__import__")
            if os.environ != before:
                instructions.end_run(Event.SETS_VARIABLES)
        return original(name, *args, **kwargs)


def run_on_rank(instructions: RunInstructions) -> None:
    """Run the user's script in this process, and install the instruments once torch is imported."""
    layer, request, end_callbacks = instructions.layer, instructions.request, []
    is_forked = "torch" in sys.modules

    def instrument(torch: object) -> None:
        try:
            from .attach.children import watch_children
            from .instruments import install_instruments

            _, script_ended = install_instruments(instructions)
            end_callbacks.append(script_ended)
            watch_children(instructions)
        except Exception as error:  # The script's own `except ImportError` must not hide this.
            raise ObserverError(f"{type(error).__name__}: {error}") from error

    adapters.install(layer.directory, layer.stop, copies_mapped_files=layer.copies_mapped_files)
    os.environ |= instructions.variables(os.environ) | {PARENT: "alone"}
    os.environ |= instructions.spec.variables
    when_imported("torch", instrument)
    seed_script(own_rank())
    if is_forked:
        _require_unchanged_environment(instructions)
    if request.form == "module":
        run_module_as_main(request.argv)
    else:
        run_as_main(request.path, request.argv)
    for script_ended in end_callbacks:
        script_ended()
    finish(leave=True)
