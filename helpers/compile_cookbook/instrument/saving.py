"""This module sees a job save and load with torch, safetensors or distributed checkpoints."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ..core import patches
from ..core.system.imports import when_imported
from ..core.system.paths import is_torchs


def file_name(file: object) -> str:
    """Return the name of a path or an open file. A buffer has none."""
    name = file if isinstance(file, str | os.PathLike) else getattr(file, "name", "")
    return str(name) if isinstance(name, str | os.PathLike) else ""


def watch_saving(listener: Callable[[object, object], None]) -> None:
    """Call `listener` with what is about to be saved, and with the file that it goes to."""

    def save_to(names: tuple[str, str], save: Callable[..., Any], /, *args: Any, **kw: Any) -> Any:
        given = dict(zip(names, args, strict=False)) | kw
        if not is_torchs(patches.caller().f_code.co_filename):
            listener(given.get(names[0]), given.get(names[1]))
        return save(*args, **kw)

    def watch_safetensors(module: Any) -> None:
        patches.around(module, "save_file", layer)(partial(save_to, ("tensors", "filename")))

    def watch_distributed_checkpoints(module: Any) -> None:
        @patches.around(module, "_save_state_dict", layer)  # Every way of saving ends here.
        def save(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            given = dict(zip(("state_dict", "storage_writer"), args, strict=False)) | kwargs
            listener(given["state_dict"], getattr(given["storage_writer"], "path", ""))
            return original(*args, **kwargs)

    def watch_lightning(module: Any) -> None:
        """Lightning saves into a buffer, so only this method knows the file's name."""

        @patches.around(module.TorchCheckpointIO, "save_checkpoint", layer)
        def save(
            original: Any, self: Any, checkpoint: Any, path: Any, *args: Any, **kw: Any
        ) -> Any:
            listener(checkpoint, path)
            return original(self, checkpoint, path, *args, **kw)

    layer = patches.Layer.OBSERVER
    for package in ("lightning.fabric", "lightning_fabric"):
        when_imported(f"{package}.plugins.io.torch_io", watch_lightning)
    patches.around(torch, "save", layer, [torch.serialization])(partial(save_to, ("obj", "f")))
    when_imported("safetensors.torch", watch_safetensors)
    when_imported("torch.distributed.checkpoint.state_dict_saver", watch_distributed_checkpoints)


def watch_loading(listener: Callable[[object], None]) -> None:
    """Call `listener` with each file or folder that a checkpoint is about to be read from."""

    def load(key: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        listener(args[0] if args else kwargs.get(key))
        return original(*args, **kwargs)

    def watch_safetensors(module: Any) -> None:
        patches.around(module, "load_file", layer)(partial(load, "filename"))

    def watch_distributed_checkpoints(module: Any) -> None:
        @patches.around(module, "_load_state_dict", layer)
        def load_shards(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            listener(getattr(args[1] if args[1:] else kwargs["storage_reader"], "path", ""))
            return original(*args, **kwargs)

    layer = patches.Layer.OBSERVER
    patches.around(torch, "load", layer, [torch.serialization])(partial(load, "f"))
    when_imported("safetensors.torch", watch_safetensors)
    when_imported("torch.distributed.checkpoint.state_dict_loader", watch_distributed_checkpoints)
