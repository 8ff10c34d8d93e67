"""This module looks at the keys of the state dicts that a job saves."""

import os
from collections.abc import Iterable, Iterator

import torch

from ...core.errors import observing
from ...core.observations import Save
from ...core.system.paths import current_line, portable
from ...core.training import SavedFile
from ...launch.in_rank.worker import own_rank
from ..model import structure
from ..model.models import outermost_modules
from ..recorder import Recorder
from ..saving import file_name, watch_saving
from ..summary import readable
from .loads import is_tensor, plain_name
from .names import state_dicts_in


def _plain_keys(model: torch.nn.Module) -> set[str]:
    """Return the keys that the model's state dict would have without any wrapper."""
    return {
        prefix + name
        for prefix, module in structure.plain_modules(model)
        for name, _ in (
            *module.named_parameters(recurse=False),
            *module.named_buffers(recurse=False),
        )
    }


def _addresses(tensors: Iterable[torch.Tensor]) -> set[int]:
    return {values.data_ptr() for values in map(readable, tensors) if values is not None}


def _describe(saved: object, file: object) -> Iterator[Save]:
    """Yield an entry for each state dict in `saved` that has a model's weights."""
    models = [(_plain_keys(one), _addresses(one.parameters())) for one in outermost_modules()]
    # A script may save one part of a model, whose keys are then the last parts of the model's.
    parts = (key.split(".") for keys, _ in models for key in keys)
    endings = {".".join(words[start:]) for words in parts for start in range(len(words))}
    # PEFT leaves the adapter's name out of each key that it saves.
    in_adapter_files = {key.replace(".default.", ".") for key in endings}
    for state in state_dicts_in(saved):
        keys = [key for key, value in state.items() if isinstance(key, str) and is_tensor(value)]
        # A model can have a child that is called `module`, as an EMA often has. So the keys are
        # held against the model that the tensors belong to, unless they are copies.
        addresses = _addresses(state[key] for key in keys)
        owners = [own for own, held in models if held & addresses]
        fits = any(set(keys) <= own for own in owners or [own for own, _ in models])
        # PEFT renames an adapter's keys, so those match no model's even without their prefix.
        known = (key for key in keys if "_orig_mod." in key or plain_name(key) in endings)
        prefixed = [key for key in known if not fits and key != plain_name(key)]
        if prefixed or owners or not (endings | in_adapter_files).isdisjoint(keys):
            yield Save(portable(file_name(file)), current_line(), len(keys), tuple(prefixed))


def watch_saves(recorder: Recorder) -> None:
    """Record what is saved after the first step. An earlier save cannot hold trained weights."""
    saves: dict[tuple[str, int, bool], Save] = {}
    files: list[SavedFile] = []

    def note(saved: object, file: object) -> None:
        if recorder.losses:
            with observing():
                for save in _describe(saved, file):
                    key = save.where, save.keys, bool(save.prefixed)
                    saves[key] = save if save.file else saves.get(key, save)
                    path = file_name(file) and os.path.abspath(file_name(file))
                    files.append(SavedFile(path, save.where, len(recorder.losses)))
                recorder.store.put("saved_files", own_rank(), 0, files)
                recorder.store.put("saves", own_rank(), 0, list(saves.values()))

    watch_saving(note)
